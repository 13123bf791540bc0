"""The files of a run directory, and the operations on them that do not need torch."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otter.runtime.checksums import verify_checksums, write_checksums
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_atomically, write_record

FORMAT = 1
RUN_FILES = ("weights.safetensors", "settings.json", "curves.csv", "cost.json")
WEIGHTS_FILE, SETTINGS_FILE, CURVES_FILE, COST_FILE = RUN_FILES
PROGRESS_FILE, ERROR_FILE, LOCK_FILE = "progress.json", "error.txt", ".lock"  # for `otter status`
CODE_DIRECTORY = "code"  # the copy of a custom network and loss
RESTORE_REMEDY = "Restore it from the run's public directory or a backup, or delete the run to retrain it."


def finalise_run(directory: Path, settings: dict[str, Any], cost: dict[str, Any]) -> None:
    """Write the settings and checksums, then the cost, which is the run's completion marker."""
    write_record(directory / SETTINGS_FILE, FORMAT, settings)
    write_checksums(directory, [directory / name for name in (WEIGHTS_FILE, SETTINGS_FILE, CURVES_FILE)])
    write_record(directory / COST_FILE, FORMAT, cost)


def copy_code(directory: Path, target: Path) -> None:
    """Copy the custom code of the run in `directory`, if it has any, to the run directory `target`."""
    if (directory / CODE_DIRECTORY).exists():
        with write_atomically(target / CODE_DIRECTORY) as temporary_path:
            shutil.copytree(directory / CODE_DIRECTORY, temporary_path)


def read_cost(directory: Path) -> dict[str, Any]:
    return read_record(directory / COST_FILE, FORMAT)


def describe_divergence(cost: Mapping[str, Any]) -> str | None:
    """Return a message if the cost record `cost` is that of a sweep's trial that diverged."""
    return f"'{cost['run']}' diverged, and has no weights. {cost['diverged']}" if "diverged" in cost else None


def read_divergence(directory: Path) -> str | None:
    return describe_divergence(read_cost(directory))


def rank_trial(cost: Mapping[str, Any]) -> float:
    """Return the sort key of a trial's cost record: its validation loss, or infinity if it diverged."""
    return math.inf if "diverged" in cost else float(cost["validation_loss"])


def read_error(directory: Path) -> str | None:
    """Return the error message of the last attempt, if it failed."""
    return (directory / ERROR_FILE).read_text() if (directory / ERROR_FILE).exists() else None


def verify_run(directory: Path) -> None:
    """Verify the checksums, and that the cost in the weights' header equals the one in COST_FILE."""
    verify_checksums(directory, RESTORE_REMEDY)
    try:
        with (path := directory / WEIGHTS_FILE).open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**26)))
        header_cost = json.loads(header["__metadata__"]["otter"])["cost"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise OtterError(f"{path} is missing or corrupt. {RESTORE_REMEDY}") from None
    if header_cost != read_cost(directory):
        raise OtterError(f"{path} is not the run that {COST_FILE} beside it describes. {RESTORE_REMEDY}")
