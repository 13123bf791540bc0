"""Recognise a stored run whose learning rate rose for most of its steps."""

import csv
from contextlib import suppress
from pathlib import Path

from otter.config.run import fit_warmup
from otter.core.run_directory import CURVES_FILE, read_cost
from otter.runtime.errors import OtterError


def has_overlong_warmup(run_directory: Path, warmup_steps: int) -> bool:
    """Return True if the finished run used `warmup_steps`, although the schedule would shorten them."""
    with suppress(OtterError, OSError):  # a job that needs a corrupt run reports it
        steps = read_cost(run_directory)["steps"]
        if (fitted := fit_warmup(warmup_steps, steps)) < warmup_steps:
            rows = csv.DictReader((run_directory / CURVES_FILE).read_text().splitlines())
            rates = [float(row["learning_rate"]) for row in rows]
            return rates.index(max(rates)) > fitted
    return False
