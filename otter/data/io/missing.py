"""Find the missing values that xarray does not mask: those outside a valid range, and unwritten ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr

# What the netCDF library returns for unwritten data if a variable has no _FillValue. Bytes have none.
_DEFAULT_FILLS: dict[str, float] = {"f4": 9.969209968386869e36, "f8": 9.969209968386869e36}
_DEFAULT_FILLS |= {"i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295, "i8": -9223372036854775806}
MIN_TILE_POINTS = 4  # fewer may equal the fill value by chance


class _Packing:
    """The mapping from the stored values of a decoded `variable` to its values."""

    def __init__(self, variable: xr.Variable) -> None:
        self.encoding = encoding = variable.encoding
        self.dtype = np.dtype(encoding.get("dtype", variable.dtype))
        self.scale = float(np.ravel(encoding.get("scale_factor", 1))[0])
        self.offset = float(np.ravel(encoding.get("add_offset", 0))[0])
        self.is_integer = self.dtype.kind in "iu"
        self.is_zarr = "compressors" in encoding

    def unpack(self, stored: float) -> float:
        if str(self.encoding.get("_Unsigned")).lower() == "true" and stored < 0:
            stored += 2 ** (8 * self.dtype.itemsize)
        return stored * self.scale + self.offset

    def match(self, values: np.ndarray, stored: float) -> np.ndarray:
        """Return the mask of `values` that were stored as `stored`."""
        if self.is_integer and values.dtype.kind == "f":
            value, margin = self.unpack(stored), abs(self.scale) / 2
            return np.asarray((values >= value - margin) & (values <= value + margin))
        return np.asarray(values == self.unpack(stored))

    def find_unwritten_value(self) -> float | None:
        """Return the stored value of unwritten data, or None if xarray reads that as NaN."""
        declared = self.encoding.get("_FillValue")
        if not self.is_zarr:
            is_netcdf = "source" in self.encoding and declared is None
            return _DEFAULT_FILLS.get(self.dtype.str[1:]) if is_netcdf else None
        fill = self.encoding.get("fill_value", declared) or 0
        return None if np.isnan(fill) or fill == declared else float(fill)


def _read_numbers(attributes: Mapping[Any, Any], name: str) -> np.ndarray:
    numbers = np.ravel(attributes.get(name, []))
    with suppress(ValueError, TypeError):
        return numbers if numbers.dtype.kind in "iuf" else numbers.astype(float)
    return np.empty(0)


def _find_valid_range(variable: xr.Variable, packing: _Packing) -> tuple[float, float] | None:
    """Return CF's valid range in the units of the decoded values, or None if there is none."""
    if not variable.attrs.keys() & {"valid_min", "valid_max", "valid_range"}:
        return None
    low, high, both = (_read_numbers(variable.attrs, f"valid_{name}") for name in ("min", "max", "range"))
    if len(both) == 2:
        low, high = both[:1], both[1:]
    if not len(limits := np.concatenate([x for x in (low, high) if len(x)] or [low])):
        return None
    bounds = [float(low[0]) if len(low) else -np.inf, float(high[0]) if len(high) else np.inf]
    magnitude = np.abs(limits.astype(float)).max()
    if not packing.is_integer:
        # A tool that unpacks a field keeps the range of its packed integers, which then means nothing.
        if "unpacked_valid_range" in variable.attrs or (limits.dtype == np.int16 and magnitude > 2**14):
            return None
        is_packed = True
        bounds = np.array(bounds).astype(packing.dtype).tolist()
    else:
        # CF gives the range in stored values. NCEP's older files give it unpacked, as floats.
        info = np.iinfo(packing.dtype)
        fits = info.min <= limits.min() and limits.max() <= info.max and not (limits % 1).any()
        encloses = bounds[0] <= packing.unpack(info.min) and packing.unpack(info.max) <= bounds[1]
        is_packed = fits and (limits.dtype.kind != "f" or (encloses and magnitude > info.max / 4))
    first, last = sorted(map(packing.unpack, bounds) if is_packed else bounds)
    margin = abs(packing.scale) / 2 * packing.is_integer
    return first - margin, last + margin


def _find_unwritten_regions(equal: np.ndarray, tile: Sequence[int]) -> np.ndarray:
    """Return the chunks of shape `tile`, and the bands of rows or columns, that are all True in `equal`."""
    regions = np.zeros_like(equal)
    for row, column in np.argwhere(equal[:: tile[0], :: tile[1]]) * tile:
        region = np.s_[row : row + tile[0], column : column + tile[1]]
        # A wind may be 0 all along a pole or the equator.
        is_row = len(equal) > 1 and min(equal[region].shape) == 1
        regions[region] = not is_row and equal[region].size >= MIN_TILE_POINTS and equal[region].all()
    for mask, target in ((equal, regions), (equal.T, regions.T)):
        lines = np.pad(mask.all(1), 1) & (mask.shape[1] > 1)
        target[lines[1:-1] & (lines[:-2] | lines[2:])] = True
    return regions


def mask_missing(
    values: np.ndarray, variable: xr.Variable, plane: Sequence[str], has_plateaus: bool, is_global: bool
) -> np.ndarray:
    """Return `values` (..., *`plane`), which were read from `variable`, with NaN where they are missing.

    If `has_plateaus`, as in a land-sea mask, only a whole global field of the fill value is unwritten.
    """
    packing, masks = _Packing(variable), []
    if bounds := _find_valid_range(variable, packing):
        masks.append((values < bounds[0]) | (values > bounds[1]))
    # xarray misses a marker that is text, or that is more precise than the data.
    for marker in _read_numbers(variable.encoding, "missing_value") if not packing.is_integer else ():
        if np.isfinite(marker) and np.asarray(variable.encoding["missing_value"]).dtype != packing.dtype:
            masks.append(packing.match(values, float(marker)))
    fill = packing.find_unwritten_value()
    is_plausible = packing.is_zarr or packing.is_integer  # the reader masks netCDF's huge floats
    if fill is not None and is_plausible and (equal := packing.match(values, fill)).any():
        fields = equal.reshape(-1, *[1] * (2 - len(plane)), *values.shape[-len(plane) :])
        chunks = dict(zip(variable.dims, variable.encoding.get("chunks") or ()))  # within a shard, if any
        chunks = {dim: size for dim, size in chunks.items() if isinstance(size, int)}
        tile = [1] * (2 - len(plane)) + [chunks.get(dim, variable.sizes[dim]) for dim in plane]
        has_plateaus &= not packing.is_zarr or abs(packing.unpack(fill)) <= abs(packing.scale) / 2
        unwritten = np.zeros(fields.shape, bool)
        for index in (n for n, field in enumerate(fields) if np.count_nonzero(field) >= MIN_TILE_POINTS):
            if has_plateaus:
                unwritten[index] = is_global and fields[index].all()
            elif packing.is_zarr:
                unwritten[index] = _find_unwritten_regions(fields[index], tile)
            else:  # packing may also map a field's minimum, which can be a pole, to netCDF's default fill
                interior = fields[index][1:-1, 1:-1] if len(plane) == 2 else fields[index]
                unwritten[index] = fields[index] & (interior.sum() >= max(2, interior.size / 100))
        masks.append(unwritten.reshape(values.shape))
    for mask in masks:
        if mask.any():
            values = np.where(mask, np.float32("nan"), values)
    return values


def find_unwritten_times(name: str, coord: xr.Variable) -> np.ndarray | None:
    """Return the mask of the unwritten entries of the undecoded time or lead coordinate `name`, or None."""
    packing = _Packing(coord)
    if coord.dtype.kind not in "iuf" or (fill := packing.find_unwritten_value()) is None:
        return None
    values = coord.values
    unwritten = np.array(values == coord.dtype.type(fill))
    if packing.is_zarr and unwritten.any():
        if coord.dims != (name,):
            return None
        # Zarr's fill value of 0 is also the epoch, which is often the first time or lead.
        first, others = unwritten.argmax(), values[~unwritten].astype(float)
        is_near = len(others) < 2 or np.abs(others - fill).min() <= 10 * np.ptp(others)
        unwritten[first] = not (is_near or (first == 0 and unwritten.sum() == 1))
    return unwritten if unwritten.any() else None
