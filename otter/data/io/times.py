"""Resolve a field's valid time and lead from its coordinates: by CF attributes, then by common names."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from functools import cache

import numpy as np
import xarray as xr

from otter.data.io.catalogue import CYCLE_START, OpenTimes, Query, UnusableFieldError, format_time
from otter.runtime.errors import OtterError

Coordinates = Mapping[str, xr.Variable]
Start = str | date | np.datetime64 | xr.DataArray

# Names in lower case, in order of preference. `_infer_time_role` decides what `time` is.
STARTS = (
    *("forecast_reference_time", "init_time", "initial_time", "forecast_initial_time", "initialization_time"),
    *("reference_time", "reftime", "start_time", "base_time", "init"),
    *("initialisation_time", "analysis_time", "issue_time", "run_time", "init_date", "start_date"),
)
VALID_TIMES = (
    "valid_time",
    "datetime",
    "valtime",
    "validity_time",
    "verification_time",
    "valid_date",
    "validitydate",
)
TIMES = ("time", "date")
LEADS = (
    *("prediction_timedelta", "step", "forecast_period", "lead_time", "leadtime", "lead"),
    *("forecast_hour", "lead_hours", "fhour", "forecast_time", "forecast_step"),
)
SECONDS = {
    **dict.fromkeys(("d", "day"), 86400),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("min", "minute"), 60),
    **dict.fromkeys(("s", "sec", "second"), 1),
    **{"millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9},
}
# Each axis of a climatology, with its first value and its step.
CYCLES = {"month": (1, "M"), "dayofyear": (1, "D"), "hour": (0, "h")}


@dataclass(frozen=True)
class Times:
    valid: xr.Variable
    lead: xr.Variable = field(default_factory=lambda: xr.Variable((), np.timedelta64("NaT", "s")))
    elapsed: bool = False  # the lead only counts the time since the start of a series of analyses
    cycle: tuple[str, ...] = ()
    note: str = ""
    open_times: OpenTimes | None = None


def parse_start_time(start: Start) -> np.datetime64:
    """Return `start` in UTC. A time without a zone is taken as UTC."""
    is_numpy = isinstance(start, np.datetime64 | xr.DataArray)
    text = str(np.asarray(start).astype("M8[s]") if is_numpy else start).strip().upper()
    try:
        # ECMWF writes a start as 2026010112.
        time = datetime.fromisoformat(re.sub(r"^(\d{8})(\d\d|\d{4})$", r"\1T\2", text.removesuffix(" UTC")))
    except ValueError:
        raise OtterError(f"Write the start '{start}' as in 2026-01-31T18:00, in UTC.") from None
    return np.datetime64(time.replace(tzinfo=None) - (time.utcoffset() or timedelta()), "s")


def decode_coordinate(name: str, coord: xr.Variable) -> xr.Variable:
    """Decode dates and durations, rounded to the minute as floats are inexact. Return others unchanged."""
    units, values = str(coord.attrs.get("units", "")).strip().lower(), coord.values
    if values.dtype.kind in "iuf" and " since " in units:
        try:
            with warnings.catch_warnings(action="ignore"):
                values = xr.coders.CFDatetimeCoder().decode(coord).values
        except (ValueError, OverflowError):
            return coord  # `resolve_times` reports it if a field needs it
    elif values.dtype.kind in "iuf":
        units = units or ("hours" if name.lower() in LEADS and "hour" in name.lower() else "")
        if name not in CYCLES and (seconds := SECONDS.get(units) or SECONDS.get(units.removesuffix("s"))):
            values = np.round(values * float(seconds)).astype("m8[s]")
    if values.dtype.kind in "mM":
        kind = values.dtype.kind
        values = (values + np.timedelta64(30, "s")).astype(f"{kind}8[m]").astype(f"{kind}8[s]")
        bounds = {key: coord.encoding[key] for key in ("bounds", "climatology") if key in coord.encoding}
        return xr.Variable(coord.dims, np.asarray(values), coord.attrs | bounds)
    return coord


def _get_standard_name(coord: xr.Variable) -> str:
    return str(coord.attrs.get("standard_name", ""))


@cache
def strip_counter(name: str) -> str:
    """Return `name` in lower case without the counter in iris's `time_0` or netCDF-Java's `isobaric1`."""
    return re.sub(r"_?\d$", "", name.lower())


def _find_name(coords: Coordinates, names: tuple[str, ...], standard: str | None = None) -> str | None:
    """Return the coordinate that has one of `names`, or else the CF name `standard`."""
    matches = sorted(
        (n for n in coords if strip_counter(n) in names), key=lambda n: names.index(strip_counter(n))
    )
    matches = matches or [name for name in coords if _get_standard_name(coords[name]) == standard]
    if len(matches) < 2:
        return next(iter(matches), None)
    first, *others = sorted(matches, key=lambda name: not coords[name].dims)
    for other in others:
        one, two = coords[first], coords[other]
        # A scalar beside an axis of the same name is left from another field, and a `date` may be a label.
        is_secondary = "date" in other or (
            one.dims and not two.dims and strip_counter(other) == strip_counter(first)
        )
        if one.dtype.kind == two.dtype.kind in "mM" and not is_secondary and not _are_equal(one, two):
            raise UnusableFieldError(f"'{first}' and '{other}' have the same role, and differ. Drop one")
    return first


def find_start_name(coords: Coordinates) -> str | None:
    return _find_name(coords, STARTS, "forecast_reference_time")


def resolve_times(coords: Coordinates, query: Query, origin: str) -> Times:
    """Return the times of one field, given its decoded `coords`."""
    dates = {name: coord for name, coord in coords.items() if coord.dtype.kind == "M"}
    spans = {name: coord for name, coord in coords.items() if coord.dtype.kind == "m"}
    if query.climatology:
        return _resolve_cycle(coords, dates)
    valid = _find_name(dates, VALID_TIMES)
    start = find_start_name({n: d for n, d in dates.items() if n != valid})
    time = _find_name({n: d for n, d in dates.items() if n not in (valid, start)}, TIMES, "time")
    lead = _find_name(spans, LEADS, "forecast_period") or _find_name(spans, ("time",))
    if not valid and not (start and time):
        for name, span in spans.items():
            if (
                name != lead
                and span.values.astype(np.int64).any()
                and not (lead and _are_equal(span, spans[lead]))
            ):
                raise UnusableFieldError(
                    f"its duration '{name}' has no known role. Rename a lead to lead_time, or drop it"
                )
    if not lead and not (valid and (start or time)) and not (start and time):
        unitless = _find_name({n: x for n, x in coords.items() if n not in dates}, LEADS, "forecast_period")
        if unitless and np.any(coords[unitless].values):
            raise UnusableFieldError(f"its lead '{unitless}' has no units of time. Set its units attribute")
    open_times = None
    if time and not (valid and start):
        if valid:
            start = None if lead and _are_equal(dates[time], dates[valid]) else time
        elif start or not lead or (role := _infer_time_role(time, lead, coords, origin)) == "valid":
            valid = time
        else:
            start, open_times = time, role if isinstance(role, OpenTimes) else None
    if not (valid or start):
        return _resolve_undated(coords, lead, query)

    note = str(spans[lead].attrs.get("assumed", "")) if lead else ""
    if valid and start:
        span = dates[valid] - dates[start]
        if lead and not note and not _are_equal(span, spans[lead]):
            first = [format_time(x.values.flat[0]) for x in (dates[start] + spans[lead], dates[valid])]
            raise OtterError(
                f"{origin} contradicts itself: the start '{start}' plus the lead '{lead}' is not always the "
                f"valid time '{valid}'. They begin with {first[0]} and {first[1]}. Drop the wrong one."
            )
        return Times(dates[valid], span)
    if start:
        if not lead:
            return Times(dates[start])
        return Times(dates[start] + spans[lead], spans[lead], open_times=open_times)
    assert valid
    if query.start is not None and (note or not lead):
        return Times(dates[valid], dates[valid] - query.start)
    if not lead:
        return Times(dates[valid])
    # GraphCast's inputs count `time` from their first or last frame, and its predictions from the start.
    elapsed = lead.lower() == "time" and bool((spans[lead].values <= np.timedelta64(0, "s")).any())
    if note and (spans[lead].values > np.timedelta64(0, "s")).all() and spans[lead].size == 1:
        open_times = OpenTimes("rollout", origin)
    return Times(dates[valid], spans[lead], elapsed, note=note, open_times=open_times)


def _are_equal(one: xr.Variable, other: xr.Variable) -> bool:
    difference = (one - other).values
    return not difference[~np.isnat(difference)].astype(np.int64).any()


def _infer_time_role(name: str, lead_name: str, coords: Coordinates, origin: str) -> str | OpenTimes:
    """Return whether `name`, the only date beside the lead, is the "start" or the "valid" time.

    With a single lead, return the question for all files to decide.
    """
    time, lead = coords[name], coords[lead_name]
    long_name = str(time.attrs.get("long_name", "")).lower()
    if not lead.values.astype(np.int64).any() or "valid" in long_name:
        return "valid"
    if re.search("init|reference|start", long_name):
        return "start"
    cf_time = _get_standard_name(time) == "time"
    cf_lead = "forecast_period" in (strip_counter(lead_name), _get_standard_name(lead))
    is_weatherbench = lead_name == "prediction_timedelta"  # its `time` may have kept ERA5's attributes
    is_along_time = bool(lead.dims) and set(lead.dims) <= set(time.dims)
    message = (
        f"In {origin}, '{name}' could be the start or the valid time of the lead '{lead_name}'. "
        "Rename it to init_time or valid_time."
    )
    if is_along_time:
        if len(np.unique(time.values)) == 1 < len(np.unique(lead.values)):
            return "start"
        if cf_time or len(np.unique((time - lead).values)) == 1 < time.size:
            return "valid"
    elif cf_time and cf_lead and not is_weatherbench:
        return "valid"
    elif (is_weatherbench and not (cf_time and cf_lead)) or (lead.dims and not cf_time):
        return "start" if lead.size > 1 else OpenTimes("start", message)
    if len(np.unique(lead.values)) == 1:
        return OpenTimes("valid" if cf_time else "either", message)
    raise OtterError(message)


def _resolve_undated(coords: Coordinates, lead: str | None, query: Query) -> Times:
    candidates = {name: coord for name, coord in coords.items() if name != lead}
    if name := _find_name(candidates, (*VALID_TIMES, *TIMES, *STARTS), "time"):
        attrs = coords[name].encoding | coords[name].attrs
        calendar = ", ".join(str(attrs[key]) for key in ("units", "calendar") if key in attrs) or "no unit"
        raise UnusableFieldError(f"its times '{name}' ({calendar}) are not dates of the standard calendar")
    if not lead:
        raise UnusableFieldError("it has no time coordinate")
    if query.start is None:
        raise UnusableFieldError(
            f"its '{lead}' holds leads, and nothing gives their start. Add the coordinate init_time, "
            "or give `otter score` the --start"
        )
    return Times(xr.Variable((), query.start) + coords[lead], coords[lead])


def _resolve_cycle(coords: Coordinates, dates: Coordinates) -> Times:
    cycle = tuple(name for name in CYCLES if name in coords and coords[name].dims)
    if not cycle and any(coord.size > 1 for coord in dates.values()):
        raise UnusableFieldError("it is a series in time, not indexed by dayofyear, month or hour")
    if not cycle:
        return Times(xr.Variable((), CYCLE_START))
    axes = xr.broadcast(*(xr.DataArray(coords[name]) for name in cycle))
    return Times(xr.Variable(axes[0].dims, compute_cycle_times(dict(zip(cycle, axes)))), cycle=cycle)


def compute_cycle_times(indices: Mapping[str, np.ndarray | xr.DataArray]) -> np.ndarray:
    """Return the times that represent a climatology's months, days and hours in `indices`."""
    time = np.asarray(CYCLE_START, "M8[M]")
    for name, (first, unit) in CYCLES.items():
        if name in indices:
            values = np.asarray(indices[name])
            step = values if values.dtype.kind == "m" else (values.astype(int) - first).astype(f"m8[{unit}]")
            time = time + step
    return np.asarray(time, "M8[s]")
