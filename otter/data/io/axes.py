"""Find a field's grid, pressure levels and channels among its coordinates."""

import re
from collections.abc import Callable
from functools import cache

import numpy as np
import xarray as xr

from otter.config.variables import find_unit_conversion
from otter.data.io.catalogue import UnusableFieldError
from otter.data.io.grid import Grid
from otter.data.io.times import Coordinates, strip_counter
from otter.runtime.errors import OtterError

MEMBER_NAMES = (
    *("number", "realization", "member", "ensemble", "ensemble_member", "members", "ens", "sample"),
    *("realisation", "member_id", "ens_member", "ensemble_number", "perturbationnumber"),
)
# For each role, its names, CF standard names and units, in lower case and in order of preference.
ROLES = {
    "latitude": ("latitude", "lat", "degrees_north"),
    "longitude": ("longitude", "lon", "degrees_east"),
    "level": (
        *("pressure_level", "isobaricinhpa", "isobaricinpa", "level", "plev", "lev", "air_pressure"),
        *("pressure", "levels", "levelist", "isobaric", "hpa", "millibar", "millibars", "mbar", "mb", "pa"),
    ),
    "member": MEMBER_NAMES,
    "expver": ("expver",),
}
# A grid has the first two axes, or is flattened along one axis in row-major or column-major order.
PLANE_ROLES = ("latitude", "longitude", "rows", "columns")


@cache
def _find_alias_index(role: str, name: str, standard_name: str, units: str) -> int | None:
    """Return the lowest index among the aliases of `role` of a coordinate's name, standard name and units."""
    aliases = {strip_counter(name), standard_name.lower(), units.lower()}
    indices = (index for index, alias in enumerate(ROLES[role]) if alias in aliases)
    return None if "grid_" in standard_name else next(indices, None)  # a rotated pole has no role


def list_coordinates(coords: Coordinates, role: str) -> list[str]:
    """Return the names of the `coords` that have `role`, in order of preference: an axis comes first."""
    ranks = {}
    for name, coord in coords.items():
        attributes, ndim = coord.attrs, len(coord.dims)
        # A scalar in Pa may be a model's reference pressure.
        is_labelled = ndim == 1 or str(attributes.get("long_name")).lower().startswith("pres")
        units = str(attributes.get("units")) if is_labelled else ""
        if (index := _find_alias_index(role, name, str(attributes.get("standard_name")), units)) is not None:
            ranks[name] = coord.size == 1, ndim == 0, index
    return sorted(ranks, key=ranks.__getitem__)


def find_coordinate(coords: Coordinates, role: str) -> str | None:
    return next(iter(list_coordinates(coords, role)), None)


def find_level_coordinate(coords: Coordinates) -> str | None:
    """Return the vertical coordinate. Raise UnusableFieldError if scalar ones give different pressures."""
    names = list_coordinates(coords, "level")
    is_scalar = names and not coords[names[0]].dims
    if is_scalar and len({parse_pressure_levels(coords[name]) for name in names} - {None}) > 1:
        raise UnusableFieldError(
            f"{' and '.join(map(repr, names))} give it different pressure levels. "
            "Name only its own in its attribute `coordinates`"
        )
    return names[0] if names else None


def list_named_coordinates(array: xr.Variable) -> list[str] | None:
    """Return the names in the attribute `coordinates` of `array`, or None if it has none."""
    text = array.encoding.get("coordinates", array.attrs.get("coordinates"))
    return None if text is None else str(text).split()


def select_field_coordinates(array: xr.Variable, coords: Coordinates, claimed: set[str]) -> Coordinates:
    """Return the `coords` of `array`: its axes, those it names, and those that no field has `claimed`."""
    coords = {name: coord for name, coord in coords.items() if set(coord.dims) <= set(array.dims)}
    named = list_named_coordinates(array)
    if named is None and not array.encoding:  # created in memory, where all coordinates are shared
        return coords
    foreign = (claimed & coords.keys()) - {*(named or ()), *array.dims}
    # A grid belongs to its dimensions, and a file's only time is that of a field that has none.
    for role in ("latitude", "longitude") if foreign else ():
        if set(names := list_coordinates(coords, role)) <= foreign:
            foreign -= set(names)
    if not any(coord.dtype.kind == "M" for name, coord in coords.items() if name not in foreign):
        foreign = {name for name in foreign if coords[name].dtype.kind not in "mM"}
    return {name: coord for name, coord in coords.items() if name not in foreign}


def resolve_grid(
    latitude: xr.Variable, longitude: xr.Variable, origin: str, regional: bool
) -> tuple[Grid, dict[str, str]]:
    """Return the grid, and its dimensions by role."""
    if plane := _resolve_plane(latitude, longitude):
        return Grid.from_coordinates(plane[0], plane[1], origin, regional), plane[2]
    if latitude.ndim == 1 and latitude.size and latitude.dims == longitude.dims:
        grid = Grid.from_reduced_points(latitude.values, longitude.values, origin)
        return grid, {"rows": str(latitude.dims[0])}
    raise OtterError(
        f"{origin} is a single point, or its grid is projected or unstructured. Otter needs a regular "
        "latitude-longitude or a reduced Gaussian grid: have its producer write one, such as 0.25/0.25."
    )


def _resolve_plane(
    latitude: xr.Variable, longitude: xr.Variable
) -> tuple[np.ndarray, np.ndarray, dict[str, str]] | None:
    """Return the latitudes, the longitudes and the dimensions by role of a regular grid, or None."""
    lat, lon = latitude.values, longitude.values
    if lat.ndim == lon.ndim == 1 and latitude.dims != longitude.dims:
        return lat, lon, {"latitude": str(latitude.dims[0]), "longitude": str(longitude.dims[0])}
    if lat.ndim == 2 and latitude.dims == longitude.dims:
        for north, east, dims in ((lat, lon, latitude.dims), (lat.T, lon.T, latitude.dims[::-1])):
            if (north == north[:, :1]).all() and (east == east[:1]).all():
                return north[:, 0], east[0], dict(zip(PLANE_ROLES, map(str, dims)))
    if lat.ndim == lon.ndim == 1 and lat.size:
        for role, slow, fast in (("rows", lat, lon), ("columns", lon, lat)):
            length = int(np.argmax(slow != slow[0]))
            if length > 1 and not len(slow) % length:
                slow, fast = slow.reshape(-1, length), fast.reshape(-1, length)
                if (slow == slow[:, :1]).all() and (fast == fast[:1]).all():
                    lat, lon = (slow[:, 0], fast[0]) if role == "rows" else (fast[0], slow[:, 0])
                    return lat, lon, {role: str(latitude.dims[0])}
    return None


def parse_pressure_levels(level: xr.Variable) -> tuple[int, ...] | None:
    """Return `level` in hPa, with 0 for a non-integer value, or None for model levels and heights."""
    if level.dtype.kind not in "iuf" or level.ndim > 1 or not level.size:
        return None
    values = np.atleast_1d(level.values).astype(float)
    units = str(level.attrs.get("units", ""))
    factors = find_unit_conversion("Pa", units or ("Pa" if values.max() > 1100 else "hPa"))
    # ECMWF numbers its model levels up to 137, also under the name `level`.
    is_model_level = not units and values.max() <= 137 and not set(values) <= {50, 70, 100, 125}
    description = f"{level.attrs.get('long_name')} {level.attrs.get('standard_name')}"
    if factors is None or is_model_level or re.search("model|hybrid|sigma", description):
        return None
    hectopascals = values * factors[0] / 100
    return tuple(round(value) if abs(value - round(value)) < 1e-3 else 0 for value in hectopascals)


def find_channel_coordinate(coords: Coordinates, is_field_name: Callable[[str], object]) -> str | None:
    """Return the coordinate that names the channels of a multi-channel array, as FuXi's `level` does."""
    texts = {name: x.values for name, x in coords.items() if x.ndim == 1 and x.dtype.kind in "OSUT"}
    if name := next((name for name in ("channel", "variable") if name in texts), None):
        return name
    others = (name for name in texts if name.lower() not in (*MEMBER_NAMES, "units"))
    return next((name for name in others if any(map(is_field_name, texts[name].astype(str).tolist()))), None)
