"""Join a time that is spread over several coordinates, such as GRIB's `date` and `time`, into one."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from otter.data.io.times import LEADS, STARTS, VALID_TIMES

_DATES = ("hdate", "datadate", "date")  # `hdate` is a hindcast's date, and the `date` beside it nominal
_START_HOURS = (
    *("init_hour", "initial_hour", "start_hour", "base_hour", "reference_hour", "cycle", "cycle_hour"),
    *("run", "run_hour", "datatime", "init_time", "start_time", "base_time"),
)
_VALID_DATES, _VALID_HOURS = ("valid_date", "validitydate"), ("valid_hour", "valid_time", "validitytime")
_HOURS = ("hour", "time_of_day", "datesec")
_PREFIXES = {"": "date", "init_": "init_date", "start_": "start_date", "valid_": "valid_date"}
NAMES = {*_DATES, *_START_HOURS, *_VALID_DATES, *_VALID_HOURS} - {"run", "date"}
DAY = np.timedelta64(1, "D")


def _parse_dates(coord: xr.Variable) -> xr.Variable | None:
    """Return `coord` as dates. Numbers are YYYYMMDD or YYYYMMDDHH, and text may also be ISO 8601."""
    if coord.dtype.kind in "mM":
        return coord if coord.dtype.kind == "M" else None
    if "units" in coord.attrs or (
        coord.dtype.kind == "O" and not isinstance(coord.values.flat[0], str | bytes)
    ):
        return None
    texts = pd.Series(coord.values.ravel().astype(str)).str.removesuffix(".0")
    texts = texts.str.replace(r"^(\d{8})(\d\d)$", r"\1T\2", regex=True)
    if not texts.str.match(r"\d{4}-?\d\d-?\d\d").all():
        return None
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
    if dates.isna().all():
        return None
    return xr.Variable(coord.dims, dates.to_numpy("M8[s]").reshape(coord.shape), coord.attrs)


def _parse_time_of_day(name: str, coord: xr.Variable) -> xr.Variable | None:
    """Return `coord` as durations under a day. Plain numbers are hours, or HHMM as in GRIB."""
    values = coord.values
    if values.dtype.kind in "OSUT":
        texts = np.char.strip(np.char.replace(values.astype(str), ":", ""), "zZ")
        values = texts.astype(int) if np.char.isdigit(texts).all() else values
    if values.dtype.kind in "iuf" and np.isfinite(values).all():
        values = values.astype(float)
        if name != "datesec":
            is_hhmm = values.max() >= 24 or name in ("datatime", "validitytime")
            values = values // 100 * 3600 + values % 100 * 60 if is_hhmm else values * 3600
        values = np.asarray(values).astype("m8[s]")
    if values.dtype.kind != "m" or not ((values >= 0 * DAY) & (values < DAY)).all():
        return None
    return xr.Variable(coord.dims, np.asarray(values))


def join_dates(coordinates: Mapping[str, xr.Variable]) -> dict[str, xr.Variable]:
    """Return the decoded `coordinates` with each date and its time of day replaced by their sum."""
    coords = dict(coordinates)
    names = {name.lower(): name for name, coord in coords.items() if coord.size}
    for name in {*_DATES, *_VALID_DATES, *STARTS, *VALID_TIMES, "time"} & names.keys():
        if (dates := _parse_dates(coords[names[name]])) is not None:
            coords[names[name]] = dates
    for prefix, name in _PREFIXES.items():
        fields = [coords.get(names.get(prefix + field, "")) for field in ("year", "month", "day")]
        year, month, day = (x if x is not None and x.dtype.kind in "iu" else None for x in fields)
        if year is None or month is None or day is None:
            continue
        dates = _parse_dates(10000 * year.astype(int) + 100 * month.astype(int) + day.astype(int))
        if dates is not None and (prefix or not any(x.dtype.kind == "M" for x in coords.values())):
            names[name], coords[name] = name, dates

    def find_date(candidates: tuple[str, ...]) -> str | None:
        return next((n for n in candidates if n in names and coords[names[n]].dtype.kind == "M"), None)

    leads = [coords[names[name]] for name in LEADS if name in names]
    if date := find_date(("hdate", *STARTS, "time", *_DATES)):
        hours = _HOURS + _START_HOURS * (date != "time" or bool(leads))
        if "date" in date and "time" in names and _is_time_of_day(coords[names["time"]], date, bool(leads)):
            hours = ("time", *hours)
        lead_dims = {dim for lead in leads for dim in lead.dims} - set(coords[names[date]].dims)
        hour = _add_time_of_day(coords, names[date], [names[n] for n in hours if n in names], lead_dims)
        if date == "hdate" and "date" in names:
            del coords[names["date"]]
        # These names are those of GRIB's keys for the start.
        if date in ("hdate", "datadate") or (hour and hour.lower() in ("time", *_START_HOURS) and leads):
            coords[names[date]] = xr.Variable(
                coords[names[date]].dims, coords[names[date]].values, {"standard_name": STARTS[0]}
            )
    if date := find_date(_VALID_DATES):
        _add_time_of_day(coords, names[date], [names[n] for n in _VALID_HOURS if n in names], set())
    return coords


def _is_time_of_day(time: xr.Variable, date_name: str, has_lead: bool) -> bool:
    """Return whether `time` may be the time of day of the date `date_name`, rather than the lead."""
    if time.attrs.get("standard_name") == "forecast_period":
        return False
    if has_lead or time.dtype.kind != "m":
        return True
    return date_name == "date" and bool((time.values == 0 * DAY).any())


def _add_time_of_day(
    coords: dict[str, xr.Variable], date_name: str, hour_names: list[str], lead_dims: set[object]
) -> str | None:
    """Add the first of `hour_names` that is a time of day to `date_name`, remove it, and return its name."""
    date = coords[date_name]
    written = date.values[~np.isnat(date.values)]
    if (written != written.astype("M8[D]")).any():  # the date is complete, and any hour derives from it
        return None
    for name in hour_names:
        if name not in coords or coords[name].dtype.kind == "M" or set(coords[name].dims) & lead_dims:
            continue
        if (hours := _parse_time_of_day(name.lower(), coords[name])) is not None:
            total = date + hours
            coords[date_name] = xr.Variable(total.dims, total.values.astype("M8[s]"), date.attrs)
            del coords[name]
            return name
    return None
