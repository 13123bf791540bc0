"""The periods of data that a run's weights have seen, and the check that scoring avoids them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from otter.config.record import Period
from otter.core.run_directory import read_cost
from otter.runtime.errors import OtterError

PERIODS_KEY = "training_periods"  # in the cost record; it includes those of all ancestors
AUTHORS_PERIOD = Period.model_validate([1979, 2019])
AUTHORS_CREDIT = "by the authors of Otter Weather"


def describe_period(period: Period, simulated: bool) -> dict[str, Any]:
    """Return an entry of PERIODS_KEY. Dates of simulated and of real data are unrelated."""
    return {"period": period.to_dict(), "simulated": simulated}


def list_training_periods(cost: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the known periods of the cost record `cost`. Without PERIODS_KEY, only the authors' is."""
    is_authors = AUTHORS_CREDIT in cost.get("credit", "")
    return list(cost.get(PERIODS_KEY, [describe_period(AUTHORS_PERIOD, False)] * is_authors))


def find_overlap(cost: Mapping[str, Any], times: np.ndarray, simulated: bool) -> Period | None:
    """Return a training period of the cost record `cost` that contains any of `times` (datetime64)."""
    for entry in list_training_periods(cost):
        period = Period.model_validate(entry["period"])
        is_inside = (times >= np.datetime64(period.first)) & (times <= np.datetime64(period.last))
        if entry["simulated"] == simulated and is_inside.any():
            return period
    return None


def require_no_training_overlap(
    run_directories: Iterable[Path], valid_times: np.ndarray, simulated: bool
) -> None:
    """Raise OtterError if a run, or an ancestor, was trained on any of `valid_times` (datetime64)."""
    for cost in map(read_cost, run_directories):
        if period := find_overlap(cost, valid_times, simulated):
            first, last = np.datetime_as_string([valid_times.min(), valid_times.max()], "m")
            scored = Period.model_validate([str(first), str(last)])
            raise OtterError(
                f"The weights of '{cost['run']}' were trained on {period}, so their scores on {scored} "
                "would be too good. Set dataset.split.test to a period outside it."
            )
