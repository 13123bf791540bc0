"""Scan and read the fields of a netCDF file, zarr store or xarray dataset by their coordinates."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from otter.config import variables
from otter.config.units import is_unspecified
from otter.config.variables import GRAVITY, VARIABLES, Variable
from otter.data.io import aggregates, catalogue, producers
from otter.data.io import axes as named_axes
from otter.data.io.catalogue import ENTRY_DTYPE, Part, Query, SkippedField, UnusableFieldError
from otter.data.io.files import is_otter_forecast
from otter.data.io.grid import Grid, as_slice
from otter.data.io.members import find_members
from otter.data.io.missing import mask_missing
from otter.data.io.times import Coordinates, Times, resolve_times

ScanResult = Part | SkippedField
Layout = tuple[dict[str, str], dict[str, int], np.ndarray]  # a part's axes, fixed indices and entries


class Scanner:
    """Scans one dataset. Its fields usually share their dimensions, so grids and times are cached."""

    def __init__(self, dataset: xr.Dataset, file: str, origin: str, query: Query) -> None:
        self.dataset, self.file, self.origin, self.query = dataset, file, origin, query
        self.coords = producers.load_coordinates(dataset, query.climatology)
        self.names = list(map(str, dataset.variables))
        self.is_forecast = is_otter_forecast(dataset.attrs, "prediction_timedelta" in self.coords)
        self.stems = {n: stem for n in self.names if n not in self.coords and (stem := self._strip_suffix(n))}
        self.fields = {name: self._match_name(name, stem) for name, stem in self.stems.items()}
        self._grids: dict[tuple[str, str], tuple[Grid, dict[str, str]]] = {}
        self._layouts: dict[Any, tuple[Times, list[Layout]]] = {}

    def __iter__(self) -> Iterator[ScanResult]:
        """Yield a part for each usable field, and each skipped field."""
        named_variables = {field[0] for field in self.fields.values() if field}
        lists = (named_axes.list_named_coordinates(array) for array in self.dataset.variables.values())
        claimed = {name for names in lists for name in names or ()}
        for name, field in self.fields.items():
            array = self.dataset.variables[name]
            coords = named_axes.select_field_coordinates(array, self.coords, claimed)
            # Derived fields inherit attributes, so attributes count only if no field has the variable's name.
            match = producers.match_field_attributes(array.attrs)
            if not field and match and match not in named_variables:
                field = match, None
            if not field and (name.endswith(("_bnds", "_bounds")) or not _is_spatial(array, coords)):
                continue
            try:
                if not field and (axis := named_axes.find_channel_coordinate(coords, _is_field_name)):
                    yield from self._scan_stacked(name, array, coords, axis)
                elif field or self.query.any_field:
                    units = str(array.attrs.get("units", ""))
                    unknown = variables.create_unknown_variable(self.stems[name], units), None
                    yield from self._scan_field(name, array, coords, *(field or unknown))
                else:
                    yield SkippedField(name)
            except UnusableFieldError as reason:
                yield SkippedField(name, str(reason))

    def _match_name(self, name: str, stem: str) -> tuple[Variable, int | None] | None:
        # iris numbers the fields that share a standard name: air_temperature, air_temperature_0 and so on.
        array, (prefix, _, counter) = self.dataset.variables[name], stem.rpartition("_")
        if counter.isdigit() and prefix == array.attrs.get("standard_name"):
            names = [*array.dims, *(named_axes.list_named_coordinates(array) or ())]
            own = {str(n): self.coords[str(n)] for n in names if n in self.coords}
            if named_axes.find_coordinate(own, "level") or any(map(producers.is_height, own.values())):
                stem = prefix if int(counter) < min(producers.NAMED_LEVELS) else stem
        return producers.match_field_name(stem, self.names)

    def _strip_suffix(self, name: str) -> str | None:
        """Strip a climatology's _mean or _std from `name`. Return None for the statistic not queried."""
        if not self.query.climatology:
            return name
        if name.endswith("_std") != self.query.deviation:
            return None
        if self.query.deviation:
            return name.removesuffix("_std")
        return name if name.removesuffix("_mean") in self.names else name.removesuffix("_mean")

    def _scan_stacked(
        self, name: str, array: xr.Variable, coords: Coordinates, axis: str
    ) -> Iterator[ScanResult]:
        """Scan an array with all channels along `axis`, which then serves as the level dimension."""
        names = coords[axis].values.astype(str).tolist()
        fields = [producers.match_field_name(channel, names) for channel in names]
        yield from (SkippedField(n) for n, field in zip(names, fields) if not field)
        default_units = np.full(len(names), "")
        units = coords["units"].values.astype(str) if "units" in coords else default_units
        # The channels of one variable may differ in their units, as `z500` and `gh850` do.
        groups: dict[tuple[Variable, tuple[float, float], str], dict[int, int | None]] = {}
        for index, (channel, field, unit) in enumerate(zip(names, fields, units.tolist())):
            try:
                if field and field[0].kind == "upper" and not field[1]:
                    raise UnusableFieldError("its name gives no pressure level")
                if field:
                    key = field[0], _find_factors(field[0], unit, channel), unit
                    groups.setdefault(key, {})[index] = field[1]
            except UnusableFieldError as reason:
                yield SkippedField(channel, str(reason))
        for (variable, factors, unit), group in groups.items():
            levels = tuple(group.get(index, 0) for index in range(len(names)))
            axes = {"level": str(coords[axis].dims[0])}
            yield from self._create_parts(name, array, coords, variable, levels, axes, factors, unit)

    def _scan_field(
        self, name: str, array: xr.Variable, coords: Coordinates, variable: Variable, level: int | None
    ) -> Iterator[Part]:
        plane, units = self._resolve_grid(name, coords)[1].values(), str(array.attrs.get("units", ""))
        factors = _find_factors(variable, units, name)
        levels: tuple[int | None, ...] = (level,)
        axes = {}
        if variable.kind == "upper" and not level:
            isobaric = str(array.attrs.get("GRIB_typeOfLevel", "isobaric")).startswith("isobaric")
            vertical = named_axes.find_level_coordinate(coords) if isobaric else None
            pressures = named_axes.parse_pressure_levels(coords[vertical]) if vertical else None
            if vertical and pressures and not coords[vertical].dims:
                self._check_single_level(variable, array, coords, vertical)
            heights = {vertical: coords[vertical]} if vertical else coords
            if vertical and pressures:
                levels, axes = pressures, dict(zip(["level"], map(str, coords[vertical].dims)))
            elif surface := producers.match_near_surface(variable, array.attrs, heights):
                variable = surface
            elif vertical:
                raise UnusableFieldError(f"'{vertical}' holds model levels or heights, not pressure levels")
            elif variable.name == "geopotential" and _is_orography(array, set(plane), factors[0]):
                variable = VARIABLES["geopotential_at_surface"]
            elif variable.name in VARIABLES:
                raise UnusableFieldError("it has no pressure level. Add a `level` coordinate in hPa")
        if len(usable_levels := list(filter(None, levels))) > len(set(usable_levels)):
            raise UnusableFieldError("it lists a pressure level twice")
        yield from self._create_parts(name, array, coords, variable, levels, axes, factors, units)

    def _check_single_level(
        self, variable: Variable, array: xr.Variable, coords: Coordinates, vertical: str
    ) -> None:
        """Raise UnusableFieldError if `array` is at the scalar pressure `vertical` and also near the surface.

        xarray attaches every scalar coordinate to every field, so a height may belong to another field.
        """
        surface = producers.match_near_surface(variable, array.attrs, coords)
        if surface and (surface, None) not in self.fields.values():
            raise UnusableFieldError(
                f"it has both the pressure level '{vertical}' and a height above the ground. "
                "Name only its own in its attribute `coordinates`"
            )

    def _resolve_grid(self, name: str, coords: Coordinates) -> tuple[Grid, dict[str, str]]:
        latitude, longitude = (named_axes.find_coordinate(coords, role) for role in ("latitude", "longitude"))
        if latitude is None or longitude is None:
            raise UnusableFieldError("it has no latitude and longitude coordinates")
        if (latitude, longitude) not in self._grids:
            self._grids[latitude, longitude] = named_axes.resolve_grid(
                coords[latitude], coords[longitude], self.origin, self.query.any_field
            )
        return self._grids[latitude, longitude]

    def _create_parts(
        self,
        name: str,
        array: xr.Variable,
        coords: Coordinates,
        variable: Variable,
        levels: tuple[int | None, ...],
        axes: dict[str, str],
        factors: tuple[float, float],
        units: str,
    ) -> Iterator[Part]:
        grid, plane = self._resolve_grid(name, coords)
        axes, static = plane | axes, variable.kind == "static"
        sizes = {str(dim): size for dim, size in array.sizes.items() if dim not in axes.values()}
        if empty := [dim for dim, size in sizes.items() if not size]:
            raise UnusableFieldError(f"its axis '{empty[0]}' is empty")
        members, axis, coords = find_members(coords, sizes)
        if axis:
            axes["member"] = axis
            del sizes[axis]
        # A name such as total_precipitation_6hr states the period, so it matches only the same sum.
        has_period = variable.name not in VARIABLES and re.search(r"\d+_?h(r|our)?s?$", name)
        if not (static or self.query.climatology or has_period):
            aggregates.check_instantaneous(self.dataset, array, coords)
        label = None if self.query.climatology else aggregates.classify_array(array, coords)
        if label and len(members) == 1:
            members = (label,)
        elif members == (None,) and array.attrs.get("GRIB_dataType") == "cf":
            members = (0,)

        names = tuple(name for name, coord in coords.items() if set(coord.dims) <= sizes.keys())
        key = tuple(sizes), static, factors[0] == GRAVITY, names
        if key not in self._layouts:
            if static:  # like other fields, it may have time dimensions but no unknown one
                time_coords = filter(_is_time_like, coords.values())
                dims = {str(dim): sizes[str(dim)] for x in time_coords for dim in x.dims if dim in sizes}
                times = Times(xr.Variable(tuple(dims), np.zeros(tuple(dims.values()), "M8[s]")))
            else:
                times = resolve_times(coords, self.query, self.origin)
            self._layouts[key] = times, list(_iterate_layouts(times, coords, sizes, *key[1:3]))
        times, layouts = self._layouts[key]
        chunks = array.encoding.get("preferred_chunks", {})
        unset = np.empty(0, ENTRY_DTYPE)
        part = Part(self.file, variable.name, levels, grid, *factors, unset, name, is_otter=self.is_forecast)
        part = replace(part, members=members, units=variable.units, cycle=times.cycle, note=times.note)
        may_be_fraction = variable.name == "relative_humidity" and is_unspecified(units)
        part = replace(part, open_times=times.open_times, may_be_fraction=may_be_fraction)
        for time_axes, indices, entries in layouts:
            chunk = int(chunks.get(time_axes.get("time"), 1))
            yield replace(part, entries=entries, axes=axes | time_axes, fixed=indices, chunk=chunk)


def _is_field_name(name: str) -> bool:
    return len(name) > 1 and producers.match_field_name(name, ()) is not None


def _is_spatial(array: xr.Variable, coords: Coordinates) -> bool:
    """Return whether `array` may be a field, on two axes or on a flattened grid."""
    planar = [
        named_axes.find_coordinate(coords, role) for role in ("latitude", "longitude") if array.ndim == 1
    ]
    return array.ndim > 1 or (bool(planar) and all(name and coords[name].dims for name in planar))


def _is_time_like(coord: xr.Variable) -> bool:
    return coord.dtype.kind in "mMO" or "since" in str(coord.attrs.get("units"))


def _iterate_layouts(
    times: Times, coords: Coordinates, sizes: dict[str, int], static: bool, height: bool
) -> Iterator[Layout]:
    """Yield a layout along one time dimension for each index on the others, such as each lead."""
    rank = xr.Variable((), catalogue.HEIGHT_RANK * height)
    if not times.elapsed and not np.isnat(times.lead.values).all():
        rank = rank + (times.lead / np.timedelta64(1, "h")).fillna(0).clip(0)
    if expver := named_axes.find_coordinate(coords, "expver"):
        preliminary = np.isin(coords[expver].values.astype(str), ["5", "0005", "5.0"])
        rank = rank + xr.Variable(coords[expver].dims, catalogue.PRELIMINARY_RANK * preliminary)
    time_dims = list(map(str, dict.fromkeys([*times.valid.dims, *times.lead.dims])))
    if extra_dims := [dim for dim in time_dims if dim not in sizes]:
        raise UnusableFieldError(f"its time changes along '{extra_dims[0]}'")
    for dim, size in sizes.items():
        if size > 1 and dim not in (*time_dims, *rank.dims):
            raise UnusableFieldError(f"its axis '{dim}' is not time, pressure level or ensemble member")
    time_dims.sort(key=lambda dim: (sizes[dim] == 1, (dim,) == times.lead.dims, -sizes[dim]))
    axes = dict(zip(("time", "lead"), time_dims))
    other_dims = [dim for dim in sizes if dim != axes.get("time")]
    shape = {dim: sizes[dim] for dim in (*other_dims, *time_dims[:1])}
    columns = [item.set_dims(shape).values for item in (times.valid, times.lead, rank)]
    for indices in product(*(range(sizes[dim]) for dim in other_dims)):
        entries = np.empty(sizes[time_dims[0]] if time_dims else 1, ENTRY_DTYPE)
        entries["time"], entries["lead"], entries["rank"] = (column[indices] for column in columns)
        entries["position"] = np.arange(len(entries))
        if static:  # stores that are still growing are empty at their ends
            entries = entries[len(entries) // 2 :][:1]
        yield axes, dict(zip(other_dims, indices)), entries[~np.isnat(entries["time"])]


def _find_factors(variable: Variable, units: str, name: str) -> tuple[float, float]:
    stem = re.sub(r"(?<=[a-zA-Z])_?\d+(hPa|mb)?$", "", name)
    if (factors := variables.find_unit_conversion(variable.units, units, stem)) is None:
        raise UnusableFieldError(f"its unit is '{units}', and {variable.name} needs '{variable.units}'")
    return factors


def _is_orography(array: xr.Variable, plane: set[str], scale: float) -> bool:
    """Return whether a `z` without a level is orography. CDS files also omit a single pressure level.

    Only orography is near zero over the oceans and kilometres high elsewhere.
    """
    if "GRIB_typeOfLevel" in array.attrs:
        return bool(array.attrs["GRIB_typeOfLevel"] == "surface")
    if array.attrs.get("level_desc") == "Surface":
        return True
    values = array.isel({dim: 0 for dim in array.dims if dim not in plane}).values * scale
    return bool(abs(np.nanquantile(values, 0.25)) < 500 and np.nanmax(values) > 8000)


def read_fields(dataset: xr.Dataset, part: Part, selection: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return (*selection, H, W) in the file's units and grid. `selection` has ascending indices by role."""
    indexers = {part.axes[role]: as_slice(selection[role]) for role in selection if role in part.axes}
    stored = dataset.variables[part.name]
    array = stored.isel({**part.fixed, **indexers}).compute()
    plane = [part.axes[role] for role in named_axes.PLANE_ROLES if role in part.axes]
    values = array.transpose(*indexers, *plane).values
    variable = VARIABLES.get(part.variable)
    has_plateaus = not variable or variable.kind == "static" or (variable.masked and variable.low <= 0)
    values = mask_missing(values, stored, plane, has_plateaus, part.grid.is_global)
    lengths = [len(indices) for indices in selection.values()]
    if "columns" in part.axes:
        return values.reshape(*lengths, *part.grid.shape[::-1]).swapaxes(-1, -2)
    return values.reshape(*lengths, *part.grid.stored_shape)
