"""Scan and read the fields of a GRIB 1 or 2 file, message by message.

Each message states its grid, level type and valid time, so the messages need not form a hypercube.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import eccodes
import numpy as np

from otter.config.variables import GRAVITY, VARIABLES, Variable, find_unit_conversion, find_variable
from otter.data.io import aggregates, catalogue
from otter.data.io.catalogue import (
    HEIGHT_RANK,
    PRELIMINARY_RANK,
    Part,
    Query,
    SkippedField,
    UnusableFieldError,
)
from otter.data.io.grid import Grid
from otter.data.io.producers import NEAR_SURFACE
from otter.runtime.errors import OtterError

MAX_FIELDS = 256  # per message; position = MAX_FIELDS * message offset + index in the message
_ECCODES_LOCK = threading.Lock()  # ecCodes keeps its position in a multi-field message in global state
_GRIDS: dict[tuple[str, bool], Grid] = {}  # by the digest of their section: an archive's files share one
# ecCodes decodes the other packings to float64 only.
_FLOAT32_PACKINGS = ("grid_simple", "grid_ccsds", "grid_complex", "grid_complex_spatial_differencing")
_UNSUPPORTED_ERRORS = (eccodes.FunctionalityNotEnabledError, eccodes.FunctionNotImplementedError)


def _iterate_fields(path: str, offset: int = 0) -> Iterator[int]:
    """Yield a handle for each field from byte `offset` on. NCEP packs u and v into one message."""
    eccodes.codes_grib_multi_support_on()
    with Path(path).open("rb", buffering=0) as file:
        file.seek(offset)
        try:
            while True:
                with _ECCODES_LOCK:
                    handle = eccodes.codes_grib_new_from_file(file)
                if handle is None:
                    return
                try:
                    yield handle
                finally:
                    eccodes.codes_release(handle)
        finally:
            with _ECCODES_LOCK:
                eccodes.codes_grib_multi_support_reset_file(file)


def _get_key(handle: int, key: str) -> Any:
    return eccodes.codes_get(handle, key) if eccodes.codes_is_defined(handle, key) else None


def _identify_field(handle: int, name: str) -> tuple[Variable, int | None] | SkippedField:
    """Return the field's variable and level, or the reason to skip it."""
    variable, kind = find_variable(name), _get_key(handle, "typeOfLevel")
    if variable is None:
        return SkippedField(name)
    if _get_key(handle, "stepType") != "instant":
        return SkippedField(name, aggregates.OVER_TIME)
    if variable.name == "geopotential" and kind == "surface":
        return VARIABLES["geopotential_at_surface"], None
    if variable.kind != "upper":
        return variable, None
    level = _get_key(handle, "level")
    if kind == "isobaricInhPa":
        return variable, int(level)
    if kind == "heightAboveGround" and (variable.name, level) in NEAR_SURFACE:
        return VARIABLES[NEAR_SURFACE[variable.name, level]], None
    return SkippedField(name, "where it is not on pressure levels")


def _read_grid(handle: int, path: str, regional: bool) -> Grid:
    kind = _get_key(handle, "gridType")
    if kind in ("reduced_gg", "reduced_ll"):
        points = (eccodes.codes_get_array(handle, key, float) for key in ("latitudes", "longitudes"))
        return Grid.from_reduced_points(next(points), next(points), path)
    if kind not in ("regular_ll", "regular_gg"):
        raise OtterError(
            f"{path} has a grid of type '{kind}'. Otter needs a latitude-longitude or Gaussian grid, not a "
            "spectral or projected one: ask the provider for a grid such as 0.25/0.25."
        )
    latitude = _read_plane(handle, "latitudes")[:, 0]
    longitude = _read_plane(handle, "longitudes")[0]
    first, last = (_get_key(handle, f"longitudeOf{end}GridPointInDegrees") for end in ("First", "Last"))
    if first == last and _get_key(
        handle, "alternativeRowScanning"
    ):  # the last row ends where the first began
        step = _get_key(handle, "iDirectionIncrementInDegrees") * (
            1 - 2 * _get_key(handle, "iScansNegatively")
        )
        longitude = first + step * np.arange(len(longitude))
    return Grid.from_coordinates(latitude, longitude, path, regional)


def _read_array(handle: int, key: str) -> np.ndarray:
    is_float32 = key == "values" and _get_key(handle, "packingType") in _FLOAT32_PACKINGS
    return np.asarray(eccodes.codes_get_array(handle, key, np.float32 if is_float32 else float))


def _read_plane(handle: int, key: str) -> np.ndarray:
    """Return the array `key` of a regular grid as (Nj, Ni)."""
    is_transposed = _get_key(handle, "jPointsAreConsecutive")
    lines = _read_array(handle, key).reshape(-1, _get_key(handle, "Nj" if is_transposed else "Ni"))
    # ecCodes returns the values as stored, and the coordinates as if all lines ran one way.
    if key == "values" and _get_key(handle, "alternativeRowScanning"):
        lines[1::2] = lines[1::2, ::-1].copy()
    return lines.T if is_transposed else lines


def _read_member(handle: int, variable: Variable) -> catalogue.Label:
    """Return the member's number, which is 0 for a control or a single run, or ENSEMBLE_MEAN."""
    get_key = cache(partial(_get_key, handle))
    if variable.kind != "static" and aggregates.is_grib_time_statistic(get_key):
        raise UnusableFieldError(aggregates.OVER_TIME)
    return aggregates.classify_grib_product(get_key) or int(get_key("number") or 0)


def _read_time(handle: int, prefix: str) -> np.datetime64:
    text = f"{_get_key(handle, prefix + 'Date'):08d}{_get_key(handle, prefix + 'Time'):04d}"
    return np.datetime64(datetime.strptime(text, "%Y%m%d%H%M"), "s")


def scan_file(path: str, file: str, query: Query) -> Iterator[Part | SkippedField]:
    """Yield a part for each variable, level, grid and member, and each skipped field."""
    groups: dict[tuple[Any, ...], list[tuple[Any, ...]]] = defaultdict(list)
    position = -MAX_FIELDS
    try:
        for handle in _iterate_fields(path):
            offset = int(_get_key(handle, "offset"))
            position = position + 1 if offset == position // MAX_FIELDS else offset * MAX_FIELDS
            name = _get_key(handle, "shortName")
            identity = _identify_field(handle, name)
            if isinstance(identity, SkippedField):
                yield identity
                continue
            (variable, level), units = identity, _get_key(handle, "units")
            factors = find_unit_conversion(variable.units, units, name)
            if factors is None:
                yield SkippedField(name, f"its unit is '{units}', and otter needs '{variable.units}'")
                continue
            try:
                member = _read_member(handle, variable)
            except UnusableFieldError as reason:
                yield SkippedField(name, str(reason))
                continue
            section = _get_key(handle, "md5GridSection"), query.any_field
            if section not in _GRIDS:
                _GRIDS[section] = _read_grid(handle, path, query.any_field)
            time = _read_time(handle, "validity")
            lead = time - _read_time(handle, "data")
            rank = lead / np.timedelta64(1, "h")
            is_preliminary = _get_key(handle, "expver") == "0005"
            rank += PRELIMINARY_RANK * is_preliminary + HEIGHT_RANK * (factors[0] == GRAVITY)
            entry = (np.datetime64(0, "s") if variable.kind == "static" else time, position, rank, lead)
            groups[variable, level, section, factors, member].append(entry)
    except eccodes.CodesInternalError as error:
        raise OtterError(f"{path} is corrupt or truncated ({error}). Download it again.") from None
    if position < 0:
        raise OtterError(f"{path} is not a netCDF or GRIB file.")
    for (variable, level, section, (scale, offset), member), entries in groups.items():
        if variable.kind == "static":
            del entries[1:]
        elif query.climatology:
            yield SkippedField(variable.name, "it has dates, not a climatology's dayofyear, month or hour")
            continue
        rows = np.array(entries, catalogue.ENTRY_DTYPE)
        part = Part(file, variable.name, (level,), _GRIDS[section], scale, offset, rows)
        yield replace(part, members=(member,), units=variable.units)


def read_fields(path: str, part: Part, positions: np.ndarray) -> np.ndarray:
    """Return the fields at `positions` as (times, 1, H, W), in the file's units and on its grid."""
    values = np.empty((len(positions), 1, *part.grid.stored_shape), np.float32)
    try:
        for field, position in zip(values, positions.tolist()):
            with closing(_iterate_fields(path, position // MAX_FIELDS)) as fields:  # type: ignore[type-var]
                handle = next(islice(fields, position % MAX_FIELDS, None))
                eccodes.codes_set(handle, "missingValue", 1e36)  # the default, 9999, is a plausible value
                field[0] = (_read_array if part.grid.rows else _read_plane)(handle, "values")
    except _UNSUPPORTED_ERRORS as error:
        raise OtterError(
            f"This build of ecCodes cannot decode the packing of {path} ({error}). Repack it with one that "
            "can: grib_set -r -s packingType=grid_simple IN OUT."
        ) from None
    except (eccodes.CodesInternalError, StopIteration) as error:
        raise OtterError(f"{path} is corrupt or truncated ({error}). Download it again.") from None
    return values
