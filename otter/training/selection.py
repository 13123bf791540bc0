"""Select the best trial of a sweep."""

import logging
from collections.abc import Sequence
from pathlib import Path

from otter.core import run_directory as runs
from otter.runtime.errors import OtterError
from otter.runtime.files import copy_file, link_file, read_record

logger = logging.getLogger(__name__)


def copy_best_run(trials: Sequence[Path], target: Path) -> None:
    """Copy the run directory in `trials` with the lowest validation loss to `target`."""
    divergences = list(filter(None, map(runs.read_divergence, trials)))
    if len(divergences) == len(trials):
        raise OtterError("\n  ".join(["The sweep has no best trial, since all diverged:", *divergences]))
    for divergence in divergences:
        logger.warning("%s", divergence)
    best = min(trials, key=lambda trial: runs.rank_trial(runs.read_cost(trial)))
    runs.verify_run(best)
    link_file(best / runs.WEIGHTS_FILE, target / runs.WEIGHTS_FILE)
    copy_file(best / runs.CURVES_FILE, target / runs.CURVES_FILE)
    runs.copy_code(best, target)
    runs.finalise_run(target, read_record(best / runs.SETTINGS_FILE, runs.FORMAT), runs.read_cost(best))
