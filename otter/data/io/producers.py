"""Conventions of particular producers: the names of their fields, and times that their files omit."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr

from otter.config.variables import VARIABLES, Variable, find_variable
from otter.data.io import dates, times
from otter.data.io.missing import find_unwritten_times

AURORA_STEP = np.timedelta64(6 * 3600, "s")
AURORA_NOTE = "Aurora's files do not give the model's step, so 6 h is assumed"
# Smaller numbers after a name are heights in metres, as in `t2` and `u10`.
NAMED_LEVELS = {20, 30, 70, *range(50, 1001, 25)}
# An upper-air variable at this height in metres is a surface variable.
NEAR_SURFACE = {
    ("temperature", 2): "2m_temperature",
    ("u_component_of_wind", 10): "10m_u_component_of_wind",
    ("v_component_of_wind", 10): "10m_v_component_of_wind",
}
_IMPLICIT_COORDS = {*times.STARTS, *times.VALID_TIMES, *times.LEADS, "latitude", "longitude", "rollout_step"}
_IMPLICIT_COORDS |= dates.NAMES


def _load_coordinate(name: str, variable: xr.Variable) -> xr.Variable:
    coord = variable.to_base_variable().load()
    is_time = " since " in str(coord.attrs.get("units")) or name.lower() in times.LEADS
    if not is_time or (unwritten := find_unwritten_times(name, coord)) is None or unwritten.all():
        return times.decode_coordinate(name, coord)
    coord = coord.copy(data=np.where(unwritten, coord.values[~unwritten][0], coord.values))
    coord = times.decode_coordinate(name, coord)
    if coord.dtype.kind not in "mM":
        return coord
    return coord.copy(data=np.where(unwritten, np.array("NaT", coord.dtype), coord.values))


def load_coordinates(dataset: xr.Dataset, climatology: bool = False) -> dict[str, xr.Variable]:
    """Return the coordinates of `dataset`, declared or not, in memory and with decoded times."""
    coords = {
        str(name): _load_coordinate(str(name), variable)
        for name, variable in dataset.variables.items()
        if (name in dataset.coords and not find_variable(str(name)))
        or name in dataset.dims
        or (str(name).lower() in _IMPLICIT_COORDS and variable.ndim <= 2)
    }
    if not climatology:
        coords = dates.join_dates(coords)
    # FuXi names its channels along `level`, and its `step` is in hours without saying so.
    step = coords.get("step")
    is_fuxi = "level" in coords and coords["level"].dtype.kind in "OSUT"
    is_plain = step is not None and step.dtype.kind in "iuf" and not step.attrs.get("units")
    if step is not None and is_fuxi and is_plain and not (step.values % 6).any():
        coords["step"] = times.decode_coordinate("step", xr.Variable(step.dims, step.values, {"units": "h"}))
    time = coords.get("time")
    if time is None or time.dtype.kind != "M" or not time.size:
        return coords
    if "rollout_step" in coords and "history" in dataset.dims:
        del coords["time"]
        return coords | _resolve_aurora(dataset, time, coords["rollout_step"])
    # anemoi-inference files without CF coordinates count seconds from the start.
    units = str((dataset["time"].encoding | dataset["time"].attrs).get("units", ""))
    if "values" in dataset.dims and units.startswith("seconds since") and "forecast_period" not in coords:
        start = times.decode_coordinate("start", xr.Variable((), 0, {"units": units}))
        if start.dtype.kind == "M" and time.values.min() - start.values <= np.timedelta64(1, "D"):
            coords.setdefault("forecast_reference_time", start)
    return coords


def _resolve_aurora(dataset: xr.Dataset, time: xr.Variable, steps: xr.Variable) -> dict[str, xr.Variable]:
    """Return valid times and leads. `Batch.to_netcdf` stores only each sample's last time, and no step."""
    if time.size == dataset.sizes.get("batch") and not any("time" in x.dims for x in dataset.values()):
        time = xr.Variable("batch", time.values.ravel())
    steps_back = xr.Variable("history", np.arange(dataset.sizes["history"])[::-1])
    lead = (steps - steps_back).clip(0) * AURORA_STEP
    if steps.values.any() or steps_back.size > 1:
        lead.attrs["assumed"] = AURORA_NOTE
    return {"valid_time": time - steps_back * AURORA_STEP, "lead_time": lead}


def _match_name_with_level(name: str) -> tuple[Variable, int] | None:
    """Parse `z500` (earth2studio, MERRA-2), `z_500` (anemoi) or `HGT_500mb` (wgrib2)."""
    match = re.fullmatch(r"(.*?[a-z])(_?)(\d+)(?:hpa|mb)?", name)
    variable = match and _match_short_name(match[1])
    if not match or not variable or variable.kind != "upper":
        return None
    level, min_level = int(match[3]), 1 if match[1] in VARIABLES else 11
    return (variable, level) if level in NAMED_LEVELS or (match[2] and min_level <= level <= 1100) else None


def _match_short_name(name: str) -> Variable | None:
    return VARIABLES["geopotential"] if name == "h" else find_variable(name)  # GRIB's `h` is geometric height


def match_field_name(name: str, other_names: Collection[str]) -> tuple[Variable, int | None] | None:
    """Return the variable, and its level if `name` has one. `other_names` are those in the same file."""
    name = name.lower()
    if name == "static_z":
        return VARIABLES["geopotential_at_surface"], None
    name = re.sub("^(var|surf|atmos|static)_", "", name)  # NCAR's ERA5, and Aurora
    if variable := _match_short_name(name):
        return variable, None
    # ECMWF's `u100` is at 100 m and earth2studio's at 100 hPa. Only the latter has names like `z500`.
    wind = re.compile("[uv][12]00")
    if wind.fullmatch(name) and not any(
        other == "lead_time" or (_match_name_with_level(other) and not wind.fullmatch(other))
        for other in map(str.lower, other_names)
    ):
        return None
    return _match_name_with_level(name)


def match_field_attributes(attributes: Mapping[str, Any]) -> Variable | None:
    """Return the variable that `attributes` identify, for a field with an unknown name."""
    hints = (str(attributes.get(key, "")) for key in ("GRIB_shortName", "short_name", "standard_name"))
    if (attributes.get("var_desc"), attributes.get("level_desc")) == ("Pressure", "Surface"):  # NCEP's `pres`
        return VARIABLES["surface_pressure"]
    return next(filter(None, map(find_variable, hints)), None)


def is_height(coord: xr.Variable) -> bool:
    """Return whether `coord` is a single height in metres."""
    is_metres = str(coord.attrs.get("units")).removesuffix("s") in ("m", "meter", "metre")
    return coord.size == 1 and coord.dtype.kind in "iuf" and is_metres


def match_near_surface(
    variable: Variable, attributes: Mapping[str, Any], coords: times.Coordinates
) -> Variable | None:
    """Return the surface variable for `variable` at a height, such as NCEP's `air` at 2 m, or None."""
    if attributes.get("GRIB_typeOfLevel", "heightAboveGround") != "heightAboveGround":
        return None
    heights = [float(coord.values.item()) for coord in coords.values() if is_height(coord)]
    text = f"{attributes.get('level_desc', '')} {attributes.get('long_name', '')}"
    heights += map(float, re.findall(r"(?<![\d.])(\d+) ?m\b", text))
    names = (NEAR_SURFACE.get((variable.name, round(height))) for height in heights if height.is_integer())
    return next((VARIABLES[name] for name in names if name), None)
