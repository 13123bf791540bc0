"""Parse the leads, starts and channels of a forecast request."""

import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from otter.config.variables import find_variable
from otter.core.task import Channel
from otter.data.io.times import parse_start_time
from otter.runtime.errors import OtterError

Location = str | PathLike[str]
Lead = str | timedelta | np.timedelta64
HOUR = np.timedelta64(1, "h")
MAX_LEAD_DAYS = 3660
MAX_START_COUNT = 1_000_000  # more than ERA5 has hours
START_YEARS = range(1678, 2252)  # the output's times are in nanoseconds, and must hold the longest lead
_NUMBER = r"(\d+(?:\.\d+)?)"


def to_list(value: Any) -> list[Any]:
    """Return `value` as a list: empty for None, and of one item for a scalar, path or xarray object."""
    scalar = isinstance(value, str | PathLike | xr.Dataset | xr.DataArray) or not isinstance(value, Iterable)
    return [] if value is None else [value] if scalar else list(value)


def parse_lead_hours(lead: Lead) -> float:
    if isinstance(lead, timedelta | np.timedelta64):
        return float(np.timedelta64(lead) / HOUR)
    text = re.sub(r"\s", "", str(lead).lower())
    match = re.fullmatch(rf"\+?(?:{_NUMBER}d(?:ays?)?)?(?:{_NUMBER}h(?:ours?|rs?)?)?", text)
    if not match or not any(match.groups()):
        raise OtterError(f"Write the lead '{lead}' with its unit, as in 10d, 36h or 1d12h.")
    return 24 * float(match[1] or 0) + float(match[2] or 0)


def count_lead_steps(lead: Lead, step_hours: int) -> int:
    hours = parse_lead_hours(lead)
    if not 0 < hours <= 24 * MAX_LEAD_DAYS:
        raise OtterError(f"The lead must be between {step_hours}h and {MAX_LEAD_DAYS}d, and is {hours:g}h.")
    if hours % step_hours:
        raise OtterError(
            f"The model takes steps of {step_hours} h, so it cannot end at {hours:g} h. "
            f"Try the lead {-(-hours // step_hours) * step_hours:g}h."
        )
    return int(hours // step_hours)


def parse_start_times(starts: Any) -> np.ndarray:
    """Return sorted times from times and inclusive ranges such as 2020-01-01..2020-01-31/12h."""
    if isinstance(starts, np.ndarray) and starts.dtype.kind == "M" and not np.isnat(starts).any():
        return _sort_starts(starts)
    times = []
    for start in to_list(starts.values.ravel() if isinstance(starts, xr.DataArray) else starts):
        if not isinstance(start, str) or ".." not in start:
            times.append(parse_start_time(start))
            continue
        ends, _, interval = start.partition("/")
        first, last = map(parse_start_time, ends.split("..", 1))
        if (hours := parse_lead_hours(interval or "1d")) < 1 or hours % 1 or last < first:
            raise OtterError(f"Write the starts '{start}' as FIRST..LAST/STEP, with a step of whole hours.")
        count = int((last - first) / HOUR // hours) + 1
        if len(times) + count > MAX_START_COUNT:
            raise OtterError(
                f"'{start}' gives {len(times) + count:,} starts, and a forecast takes at most "
                f"{MAX_START_COUNT:,}. Use a shorter range or a longer step."
            )
        times += list(first + np.arange(count) * (int(hours) if count > 1 else 0) * HOUR)
    return _sort_starts(times)


def _sort_starts(times: Sequence[np.datetime64] | np.ndarray) -> np.ndarray:
    if not len(times):
        raise OtterError("The list of starts is empty.")
    sorted_times = np.unique(np.array(times, "M8[s]"))
    for time in sorted_times[[0, -1]]:
        if int(time.astype("M8[Y]").astype(int)) + 1970 not in START_YEARS:
            raise OtterError(f"The start {time} is outside the years {START_YEARS[0]} to {START_YEARS[-1]}.")
    return sorted_times


def select_channels(channels: Sequence[Channel], variables: Any, levels: Any, owner: str) -> list[int]:
    """Return the indices of the requested channels. `levels` restricts only the upper-air variables."""
    available = list(dict.fromkeys(channel.variable for channel in channels))
    names = {word: getattr(find_variable(word), "name", word) for word in _split_words(variables)}
    if unknown := [word for word, name in names.items() if name not in available]:
        raise OtterError(f"{owner} has no variable '{unknown[0]}'. It has {', '.join(available)}.")
    indices = [n for n, channel in enumerate(channels) if not names or channel.variable in names.values()]
    present = sorted({channels[n].level or 0 for n in indices} - {0})
    requested = [re.sub(r"(\.0*)?(hpa)?$", "", word.lower()) for word in _split_words(levels)]
    if unknown := [word for word in requested if word not in map(str, present)]:
        choices = f"{', '.join(map(str, present))} hPa" if present else "surface fields only"
        raise OtterError(f"{owner} has no level '{unknown[0]}' for these variables. It has {choices}.")
    selected = [n for n in indices if not requested or str(channels[n].level) in (*requested, "None")]
    if missing := [name for name in names.values() if all(channels[n].variable != name for n in selected)]:
        raise OtterError(f"{owner} has no {missing[0]} at {', '.join(requested)} hPa.")
    return selected


def _split_words(values: Any) -> list[str]:
    return [word for value in to_list(values) for word in re.split(r"[,\s]+", str(value)) if word]
