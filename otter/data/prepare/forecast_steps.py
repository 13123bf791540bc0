"""Exclude forecasts from a series of analyses, and count the forecast steps that remain."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from otter.core.task import Channel
from otter.data.io.catalogue import ANALYSIS_RANK_LIMIT, Part

HOUR = np.timedelta64(1, "h")
MAX_INTERVAL_HOURS = 24


def compute_max_lead(entries: np.ndarray) -> float:
    """Return the lead limit in hours for forecast steps among one variable's analyses; inf without a series.

    Steps must be shorter than the interval between analyses, as 6 h steps between 12-hourly runs are.
    """
    analysis_times = np.unique(entries["time"][entries["rank"] < ANALYSIS_RANK_LIMIT])
    if len(analysis_times) < 2:
        return np.inf
    interval = min(float(np.median(np.diff(analysis_times) / HOUR)), MAX_INTERVAL_HOURS)
    return max(ANALYSIS_RANK_LIMIT, interval - ANALYSIS_RANK_LIMIT)


def drop_otter_forecasts(parts: Sequence[Part], notes: list[str]) -> list[Part]:
    if names := sorted({Path(part.file).name for part in parts if part.is_otter}):
        listing = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
        notes.append(f"Skipped {len(names)} of otter's forecasts: {listing}.")
    return [part for part in parts if not part.is_otter]


def drop_long_steps(parts: Sequence[Part], notes: list[str]) -> list[Part]:
    mixed = {part.variable for part in parts if part.entries["rank"].max() > ANALYSIS_RANK_LIMIT}
    entries = {name: [part.entries for part in parts if part.variable == name] for name in mixed}
    limits = {name: compute_max_lead(np.concatenate(arrays)) for name, arrays in entries.items()}
    remaining, dropped_times = [], set()
    for part in parts:
        short = part.entries["rank"] < limits.get(part.variable, np.inf)
        dropped_times.update(part.entries["time"][~short].tolist())
        if short.any():
            remaining.append(part if short.all() else replace(part, entries=part.entries[short]))
    if dropped_times:
        notes.append(
            f"Skipped the forecast steps for {len(dropped_times)} times: beside analyses, "
            "only steps that bridge the time to the next analysis are used."
        )
    return remaining


def find_best_ranks(entries: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the rank of the entry that is read at each of the ascending `times`, or 0 if there is none."""
    entries = entries[np.isin(entries["time"], times)]
    ranks = np.full(len(times), np.inf)
    np.minimum.at(ranks, np.searchsorted(times, entries["time"]), entries["rank"])
    return np.where(np.isinf(ranks), 0, ranks)


def compute_lead_hours(parts_by_channel: Mapping[Channel, Sequence[Part]], times: np.ndarray) -> np.ndarray:
    """Return the longest lead among the fields at each of `times`."""
    hours = np.zeros(len(times))
    for parts in set(map(tuple, parts_by_channel.values())):
        if any(part.entries["rank"].max() > ANALYSIS_RANK_LIMIT for part in parts):
            hours = np.maximum(hours, find_best_ranks(np.concatenate([p.entries for p in parts]), times))
    return np.where(hours > ANALYSIS_RANK_LIMIT, hours, 0)


def describe_leads(hours: np.ndarray) -> list[str]:
    leads = hours[hours > 0].round(1)
    if not (count := len(leads)):
        return []
    span = " to ".join(f"{lead:g}" for lead in np.unique([leads.min(), leads.max()]))
    rest = f"The other {len(hours) - count} are analyses." if count < len(hours) else "None is an analysis."
    return [f"{count} of {len(hours)} frames come from another centre's forecast steps of {span} h. {rest}"]
