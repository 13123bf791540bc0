"""Write weather fields as netCDF or zarr without holding them all in memory."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from otter.config.variables import VARIABLES
from otter.core.task import Channel
from otter.data.io.files import is_url, is_zarr
from otter.runtime.errors import OtterError

LEAD, MEMBER, PLANE = "prediction_timedelta", "realization", ("latitude", "longitude")
SUFFIXES = (".nc", ".zarr")


def check_output_path(
    path: Path, suffixes: Sequence[str], overwrite: bool, inputs: Sequence[str] = ()
) -> None:
    if path.suffix not in suffixes:
        raise OtterError(f"The output's name must end in {' or '.join(suffixes)}, and '{path}' does not.")
    target = path.resolve()
    for source in (Path(location).resolve() for location in inputs if not is_url(location)):
        if source.is_relative_to(target) or target.is_relative_to(source):
            relation = "is also" if source == target else "contains, or is inside,"
            raise OtterError(f"{path} {relation} an input. Choose another output.")
    if not path.exists():
        return
    if not (is_zarr(path) if path.suffix == ".zarr" else path.is_file()):
        raise OtterError(f"{path} exists and is not a {path.suffix} output. Choose another name.")
    if not overwrite:
        raise OtterError(f"{path} exists. Choose another name, or give --overwrite (Python: overwrite=True).")


def select_variable(
    fields: np.ndarray, channels: Sequence[Channel], variable: str, levels: Sequence[int]
) -> np.ndarray:
    """Map `fields` (..., C, H, W) to `variable`: (..., H, W), or (..., levels, H, W) padded with NaN."""
    indices = {channel.level: n for n, channel in enumerate(channels) if channel.variable == variable}
    if None in indices:
        return fields[..., indices[None], :, :]
    block = fields[..., [indices.get(level, 0) for level in levels], :, :]
    block[..., [level not in indices for level in levels], :, :] = np.nan
    return block


def create_placeholder(coords: xr.Dataset, axes: Sequence[str], attributes: Mapping[str, str]) -> xr.Variable:
    """Return an all-NaN variable that uses no memory."""
    shape = [coords.sizes[axis] for axis in axes]
    return xr.Variable(axes, np.broadcast_to(np.float32("nan"), shape), attributes)


def create_series_arrays(
    path: Path, coords: xr.Dataset, names: Sequence[str], chunk: int
) -> AbstractContextManager[dict[str, Any]]:
    """Call `create_arrays` with `chunk` times per zarr chunk, and the grid axes ordered as in `coords`."""
    plane = [str(dim) for dim in coords.coords if dim in PLANE]
    time_coords = [str(name) for name in coords.coords if name != "time" and coords[name].dims == ("time",)]
    attributes = {"coordinates": " ".join(time_coords)} if time_coords else {}
    variables = {}
    for name in names:
        axes = ["time", *["level"] * (VARIABLES[name].kind == "upper"), *plane]
        variables[name] = create_placeholder(coords, axes, {"units": VARIABLES[name].units} | attributes)
    return create_arrays(path, coords, variables, {"time": chunk})


@contextmanager
def create_arrays(
    path: Path, coords: xr.Dataset, variables: Mapping[str, xr.Variable], chunks: Mapping[str, int]
) -> Iterator[dict[str, Any]]:
    """Write `coords` as netCDF or zarr, and yield an array per variable, which the caller must fill.

    `chunks` is as for `create_zarr_arrays`.
    """
    if path.suffix == ".nc":
        import netCDF4

        try:
            coords.to_netcdf(path)
            with netCDF4.Dataset(path, "a") as file:
                file.set_fill_off()  # or every byte is written twice
                for name, variable in variables.items():
                    array = file.createVariable(name, "f4", tuple(map(str, variable.dims)), fill_value=np.nan)
                    array.setncatts(variable.attrs)
                yield {name: file[name] for name in variables}
        except RuntimeError as error:
            # netCDF4 has no exception type, and the caller's block may raise a RuntimeError too.
            if "netCDF4" not in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts:
                raise
            raise OtterError(f"Cannot write {path.name} ({error}). Is the disk or your quota full?") from None
    else:
        yield create_zarr_arrays(path, coords, variables, chunks)


def create_zarr_arrays(
    path: Path,
    coords: xr.Dataset,
    variables: Mapping[str, xr.Variable],
    chunks: Mapping[str, int],
    compress: bool = False,
) -> dict[str, Any]:
    """Write `coords`, and return an array per variable. An existing array keeps its values.

    A chunk spans the whole of each axis that is not in `chunks`.
    """
    import zarr

    # Version 2 is what WeatherBench 2's stores use, and what every reader opens.
    coords.to_zarr(path, mode="a", zarr_format=2, consolidated=False)
    group = zarr.open_group(path, zarr_format=2, use_consolidated=False)
    arrays = {
        name: group[name]
        if name in group
        else group.create_array(
            name,
            shape=variable.shape,
            chunks=tuple(min(size, chunks.get(str(axis), size)) for axis, size in variable.sizes.items()),
            dtype="<f4",
            compressors="auto" if compress else None,
            fill_value=np.nan,
            attributes={"_ARRAY_DIMENSIONS": list(map(str, variable.dims)), **variable.attrs},
            config={"write_empty_chunks": True},  # detecting them costs a pass over the values
        )
        for name, variable in variables.items()
    }
    zarr.consolidate_metadata(path, zarr_format=2)
    return arrays
