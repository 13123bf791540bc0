"""Read named fields from any mix of netCDF, GRIB and zarr, in otter's units and on one grid."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from otter.config.variables import MIN_HUMIDITY_PEAK, VARIABLES, create_unknown_variable
from otter.core.task import Channel
from otter.data.io import netcdf
from otter.data.io.catalogue import Catalogue, Part, Query, SkippedField
from otter.data.io.defects import DefectKind, FieldDefect
from otter.data.io.files import is_url, list_files
from otter.data.io.grid import Grid
from otter.data.io.members import resolve_members
from otter.data.io.merging import FieldMerger
from otter.data.io.opening import DEFAULT_ATTEMPTS, decode_values, is_grib, open_lazy_dataset
from otter.data.io.regrid import Regridder
from otter.data.io.starts import resolve_open_times
from otter.runtime.errors import OtterError
from otter.runtime.files import redact_credentials

READ_BYTES, MAX_READ_BYTES = 2**24, 2**28  # of one read from a file
BLOCK_BYTES, MAX_BLOCK_BYTES = 2**25, 2**29  # of the frames that a caller requests at once
FILL_THRESHOLD = 1e15  # below netCDF's 9.97e36 and CMIP's 1e20, and above all physical values
MIN_MOIST_LEVEL = 50  # hPa. Higher up, relative humidity in percent may look like a fraction
MISSING = FieldDefect(DefectKind.MISSING, "is missing")
CONFLICT = FieldDefect(DefectKind.CONFLICT, "is given twice, and the copies differ")
NETCDF_LOCK = threading.Lock()  # the netCDF library is not thread-safe


@dataclass(frozen=True)
class Frames:
    values: np.ndarray  # (times, C, H, W) float32; NaN where the files have no value
    defects: dict[tuple[int, int], FieldDefect]  # by (time index, channel index)


def resolve_locations(
    locations: Sequence[str], download_directory: Path, attempts: int = DEFAULT_ATTEMPTS
) -> dict[str, str]:
    """Return the path or zarr URL of each file or store at `locations`, by a name without credentials."""
    paths: dict[str, str] = {}
    for location in locations:
        if is_url(location):
            from otter.data.io.download import resolve_url

            for url, path in resolve_url(location, download_directory, attempts).items():
                name = redact_credentials(url)  # not unique if two URLs differ only in their queries
                paths[name if paths.get(name, path) == path else f"{name}#{len(paths)}"] = path
        else:
            paths |= {str(path): str(path) for path in list_files(location)}
    return paths


def _format_files(names: Sequence[str]) -> str:
    return "".join(names[:1]) + f" (and {len(names) - 1} more)" * (len(names) > 1)


class Reader:
    """`sources` maps each name to a path, a zarr store's URL or an xarray dataset."""

    def __init__(
        self,
        sources: Mapping[str, str | xr.Dataset],
        attempts: int = DEFAULT_ATTEMPTS,
        threads: int = 4,
        crop: bool = False,
    ) -> None:
        self.paths = {name: source for name, source in sources.items() if isinstance(source, str)}
        self.datasets = {name: decode_values(x) for name, x in sources.items() if not isinstance(x, str)}
        self.attempts, self.threads = attempts, threads
        self._open_dataset = lru_cache(32)(partial(open_lazy_dataset, attempts=attempts))
        self._get_regridder = cache(partial(Regridder, crop=crop))
        self._cache_lock = threading.Lock()
        self._humidity_scales: dict[tuple[str, str | None], int] = {}  # by file and array

    @classmethod
    def from_inputs(cls, inputs: Any, download_directory: Path, crop: bool = False) -> "Reader":
        """Create a reader of `inputs`: one or several files, directories, globs, URLs and xarray objects."""
        is_single = isinstance(inputs, str | xr.Dataset | xr.DataArray) or not isinstance(inputs, Iterable)
        locations, datasets = [], {}
        for number, item in enumerate([inputs] if is_single else inputs, 1):
            if isinstance(item, xr.DataArray):
                item = item.to_dataset(name=item.name or "unnamed")
            if isinstance(item, xr.Dataset):
                datasets[f"xarray input {number}"] = item
            elif isinstance(item, str | PathLike):
                locations.append(fspath(item))
            else:
                raise OtterError(f"An input is a path, URL or xarray object, not a {type(item).__name__}.")
        if not locations and not datasets:
            raise OtterError("Name an input: a file, directory, glob or URL.")
        return cls({**resolve_locations(locations, download_directory), **datasets}, crop=crop)

    def __str__(self) -> str:
        return _format_files([*self.paths, *self.datasets])

    def read_attributes(self, file: str) -> Mapping[Any, Any]:
        if file in self.datasets:
            return self.datasets[file].attrs
        return {} if is_grib(self.paths[file]) else self._open_dataset(self.paths[file]).attrs

    def scan(self, member: int | None = None, **options: Any) -> Catalogue:
        """List the fields of all files. `member` and `options` are the fields of `Query`."""
        query, parts, skipped = Query(member, **options), [], set()
        for file in tqdm([*self.paths, *self.datasets], "Listing", unit="file", delay=5, mininterval=5):
            for item in self._handle_errors(partial(self._scan_file, file, query), file):
                if isinstance(item, SkippedField):
                    skipped.add(item)
                elif len(item.entries):
                    parts.append(item)
        # The name of a file of training data is its digest.
        origin = _format_files(
            [n if is_url(n) else path for n, path in self.paths.items()] + [*self.datasets]
        )
        parts = resolve_members(resolve_open_times(parts, query), query, skipped, origin, self._read_field)
        return Catalogue(tuple(parts), tuple(sorted(skipped, key=str)))

    def _read_field(self, part: Part, level: int | None, grid: Grid) -> np.ndarray:
        """Return the field of `part` at `level` and at its first entry, on `grid`."""
        channel = Channel(variable=part.variable, level=level, units=part.units)
        return np.asarray(self.read([part], [channel], part.entries["time"][:1], grid).values[0, 0])

    def _scan_file(self, file: str, query: Query) -> list[Part | SkippedField]:
        if file in self.datasets:
            return list(netcdf.Scanner(self.datasets[file], file, file, query))
        path = self.paths[file]
        if is_grib(path):
            from otter.data.io import grib

            return [] if query.deviation else list(grib.scan_file(path, file, query))
        return list(netcdf.Scanner(self._open_dataset(path), file, file if is_url(file) else path, query))

    def read(
        self,
        parts: Sequence[Part],
        channels: Sequence[Channel],
        times: np.ndarray,
        grid: Grid,
        skip_nan: bool = False,
    ) -> Frames:
        """Return `channels` at the ascending `times` on `grid`, and the defects of those fields."""
        shape = len(times), len(channels)
        merger = FieldMerger(shape, grid.shape, np.full(shape, MISSING, object))
        channel_indices = {(channel.variable, channel.level): n for n, channel in enumerate(channels)}

        def read_variable(variable: str) -> None:
            # A variable's parts are read in a fixed order, so threads cannot change which copy is kept.
            variable_parts = [part for part in parts if part.variable == variable]
            for part in sorted(variable_parts, key=lambda part: part.entries["rank"][0]):
                levels = [n for n, level in enumerate(part.levels) if (variable, level) in channel_indices]
                columns = np.array([channel_indices[variable, part.levels[n]] for n in levels], int)
                for entries in _split_entries(part, times) if levels else ():
                    indices = np.ix_(np.searchsorted(times, entries["time"]), columns)
                    if (merger.ranks[indices] < entries["rank"][:, None]).all():
                        continue
                    raw = self.read_raw(part, {"time": entries["position"], "level": np.array(levels)})
                    defects = _find_defects(part, raw, levels)  # before regridding averages them away
                    values = self.convert_fields(part, raw, grid, skip_nan)
                    ranks = np.where(defects == MISSING, np.inf, entries["rank"][:, None])
                    merger.add_copies(indices, values, defects, ranks, defects.astype(bool))

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(read_variable, dict.fromkeys(channel.variable for channel in channels)))
        merger.values[np.isinf(merger.ranks)], merger.metadata[merger.conflicts] = np.nan, CONFLICT
        defective = np.argwhere(merger.metadata).tolist()
        return Frames(merger.values, {(row, col): merger.metadata[row, col] for row, col in defective})

    def create_series_reader(
        self, parts: Sequence[Part], channels: Sequence[Channel], grid: Grid, skip_nan: bool = False
    ) -> Callable[[np.ndarray], Frames]:
        """Return `read` as a function of the times. It visits only the `parts` that overlap them."""
        spans = np.array([(part.entries["time"].min(), part.entries["time"].max()) for part in parts])

        def read_times(times: np.ndarray) -> Frames:
            overlapping = np.flatnonzero((spans[:, 0] <= times[-1]) & (spans[:, 1] >= times[0]))
            return self.read([parts[n] for n in overlapping.tolist()], channels, times, grid, skip_nan)

        return read_times

    def read_blocks(
        self,
        parts: Sequence[Part],
        channels: Sequence[Channel],
        blocks: Iterable[np.ndarray],
        grid: Grid,
        skip_nan: bool = False,
    ) -> Iterator[Frames]:
        return map(self.create_series_reader(parts, channels, grid, skip_nan), blocks)

    def read_static(
        self, parts: Sequence[Part], names: Sequence[str], grid: Grid, skip_nan: bool = False
    ) -> Frames:
        """Return the static fields `names` as one frame. Of several copies, the first is used."""
        first_parts = {part.variable: part for part in reversed(parts) if part.variable in names}
        channels = [Channel(variable=name, units=VARIABLES[name].units) for name in names]
        return self.read(list(first_parts.values()), channels, np.zeros(1, "datetime64[s]"), grid, skip_nan)

    def convert_fields(self, part: Part, raw: np.ndarray, grid: Grid, skip_nan: bool = False) -> np.ndarray:
        """Regrid `raw` to `grid`, and convert it to otter's units."""
        with self._cache_lock:
            regridder = self._get_regridder(part.grid, grid)
        values = regridder(raw, skip_nan)
        if (part.scale, part.offset) != (1, 0):
            values = (values * np.float64(part.scale) + part.offset).astype(np.float32)
        return values

    def read_raw(self, part: Part, selection: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return a writable (*selection, H, W) array of the stored values. See `netcdf.read_fields`."""
        values = self._handle_errors(partial(self._read_part, part, selection), part.file)
        if part.may_be_fraction and (scale := self._find_humidity_scale(part, selection)) != 1:
            return values * np.float32(scale)
        return np.require(values, requirements="W")

    def _find_humidity_scale(self, part: Part, selection: Mapping[str, np.ndarray]) -> int:
        """Return 100 if the relative humidity `part`, which has no unit, is a fraction, and 1 if percent."""
        if (key := (part.file, part.name)) not in self._humidity_scales:
            levels = np.flatnonzero([level != 0 for level in part.levels])
            values = self._handle_errors(
                partial(self._read_part, part, {**selection, "level": levels}), part.file
            )
            if not (peak := values.max(initial=0, where=np.abs(values) < FILL_THRESHOLD)):
                return 1  # these fields are missing, so a later read decides
            if peak < MIN_HUMIDITY_PEAK and max(level or 0 for level in part.levels) < MIN_MOIST_LEVEL:
                raise OtterError(f"In {part.file}, '{part.name}' has no unit. Set its units to '%' or '1'.")
            self._humidity_scales[key] = 100 if peak < MIN_HUMIDITY_PEAK else 1
        return self._humidity_scales[key]

    def _read_part(self, part: Part, selection: Mapping[str, np.ndarray]) -> np.ndarray:
        if part.file in self.datasets:
            with NETCDF_LOCK:
                return netcdf.read_fields(self.datasets[part.file], part, selection).copy()
        path = self.paths[part.file]
        if part.name is None:
            from otter.data.io import grib

            values = grib.read_fields(path, part, selection["time"])
            return values.reshape(*map(len, selection.values()), *part.grid.stored_shape)
        if is_url(path) or Path(path).is_dir():
            with self._cache_lock:
                store = self._open_dataset(path)
            return netcdf.read_fields(store, part, selection)
        with NETCDF_LOCK:
            return netcdf.read_fields(self._open_dataset(path), part, selection)

    def _handle_errors[T](self, action: Callable[[], T], file: str) -> T:
        """Call `action`, with retries if `file` is remote, and raise its failure as an OtterError."""
        path = self.paths.get(file, file)
        if is_url(path):
            from otter.data.io.remote import retry_request

            return retry_request(action, path, self.attempts)
        try:
            return action()
        except (OSError, RuntimeError, ValueError) as error:
            # Decoders raise all three types. Only the operating system's errors have a positive errno.
            is_decoding_error = file in self.paths and (getattr(error, "errno", None) or 0) <= 0
            hint = ", which may be corrupt or truncated" * is_decoding_error
            raise OtterError(f"Cannot read {path}{hint}: {error}") from None


def describe_implausible(low: float, high: float, bounds: np.ndarray) -> str:
    """Return why a field that spans `low` to `high` is implausible, given its variable's `bounds`."""
    if bounds[0] <= low and high <= bounds[1]:
        return "as if it were a fraction"
    return f"outside the plausible {bounds[0]:.6g} to {bounds[1]:.6g}"


def _find_defects(part: Part, raw: np.ndarray, levels: list[int]) -> np.ndarray:
    """Return a FieldDefect or None for each field of `raw` (times, levels, H, W). Set fill values to NaN."""
    low, high = (extreme * part.scale + part.offset for extreme in (raw.min((2, 3)), raw.max((2, 3))))
    variable = VARIABLES.get(part.variable) or create_unknown_variable(part.variable, part.units)
    bounds = np.array([variable.get_bounds(part.levels[n]) for n in levels])
    peaks = np.array([variable.get_min_peak(part.levels[n]) for n in levels])
    defects = np.full(low.shape, None, object)
    for time, level in np.argwhere(
        ~((low >= bounds[:, 0]) & (high <= bounds[:, 1]) & (high >= peaks))
    ).tolist():
        missing = ~(np.abs(raw[time, level]) < FILL_THRESHOLD)
        if missing.any():
            raw[time, level][missing] = np.nan
            message = f"has NaN or a fill value at {missing.sum()} of {missing.size} points"
            defect = MISSING if missing.all() else FieldDefect(DefectKind.PARTLY_MISSING, message)
        else:
            message = f"spans {low[time, level]:.6g} to {high[time, level]:.6g} {variable.units}, "
            message += describe_implausible(low[time, level], high[time, level], bounds[level])
            defect = FieldDefect(DefectKind.OUT_OF_RANGE, message)
        defects[time, level] = defect
    return defects


def compute_block_edges(parts: Sequence[Part], times: np.ndarray, frame_bytes: int) -> np.ndarray:
    """Return block boundaries in `times`, aligned with the source's chunks so that none is read twice."""
    part = max(parts, key=lambda part: len(part.entries) * len(part.levels))
    size = part.chunk * max(1, BLOCK_BYTES // (frame_bytes * part.chunk))
    size = min(size, max(1, MAX_BLOCK_BYTES // frame_bytes))
    chunk_starts = part.entries["time"][part.entries["position"] % part.chunk == 0]
    first_edge = np.argmax(np.isin(times, chunk_starts)) % size
    return np.unique([0, *range(first_edge, len(times), size), len(times)])


def _split_entries(part: Part, times: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the entries of `part` at `times`, in groups of bounded size that share no stored chunk."""
    entries = part.entries[(part.entries["time"] >= times[0]) & (part.entries["time"] <= times[-1])]
    entries = entries[np.isin(entries["time"], times)]
    size = 4 * len(part.levels) * part.grid.shape[0] * part.grid.shape[1]
    count = min(part.chunk * max(1, READ_BYTES // (size * part.chunk)), max(1, MAX_READ_BYTES // size))
    if len(entries):
        yield from np.split(entries, np.flatnonzero(np.diff(entries["position"] // count)) + 1)
