"""The `files` case: time `otter regrid` and `otter score` on simulated files of two sizes, 1x and 10x."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import eccodes
import numpy as np
import torch
import xarray as xr

from otter.config.variables import VARIABLES
from otter.data.io.grid import Grid
from otter.runtime.installation import PACKAGE_DIRECTORY
from otter.runtime.temporary import create_temporary_directory

STEP, LEVELS, REPEATS = np.timedelta64(6, "h"), [250, 500, 700, 850], 3
VARIABLE_NAMES = ("temperature", "u_component_of_wind", "mean_sea_level_pressure")
COMMANDS = {
    "regrid_netcdf": "regrid fine.nc --out out.nc",
    "regrid_grib": "regrid fine.grib --out out.nc",
    "regrid_many_files": "regrid many --grid 64x32 --out out.nc",
    "score_ensemble_zarr": "score --forecast ensemble.zarr --truth truth.nc --out out.csv",
    "score_single_netcdf": "score --forecast single.nc --truth truth.nc --out out.csv",
}


def _generate_fields(grid_name: str, **axes: np.ndarray) -> xr.Dataset:
    """Return nine channels of noise, with latitude from north to south."""
    grid, generator = Grid.from_name(grid_name), np.random.default_rng(0)
    plane = {"latitude": list(grid.latitude[::-1]), "longitude": list(grid.longitude)}
    data = xr.Dataset(coords={**axes, "level": LEVELS, **plane})
    for variable in (VARIABLES[name] for name in VARIABLE_NAMES):
        dims = [*axes, *["level"] * (variable.kind == "upper"), *plane]
        noise = generator.random([data.sizes[dim] for dim in dims], np.float32)
        data[variable.name] = dims, (variable.low + variable.high) / 2 + noise, {"units": variable.units}
    return data


def _list_times(count: int) -> np.ndarray:
    return np.datetime64("2020-01-01", "ns") + STEP * np.arange(count)


def _write_grib(path: Path, fields: xr.DataArray) -> None:
    handle = eccodes.codes_grib_new_from_samples("regular_ll_pl_grib2")
    keys = {"Ni": 720, "Nj": 361, "iDirectionIncrement": 500_000, "jDirectionIncrement": 500_000}
    keys |= {"latitudeOfFirstGridPoint": 90_000_000, "latitudeOfLastGridPoint": -90_000_000}
    keys |= {"longitudeOfFirstGridPoint": 0, "longitudeOfLastGridPoint": 359_500_000, "bitsPerValue": 16}
    eccodes.codes_set_key_vals(handle, keys)
    with path.open("wb") as file:
        for instant, frame in zip(fields["time"].values.astype("M8[s]").tolist(), fields.values):
            for level, field in zip(LEVELS, frame):
                header = {
                    "dataDate": int(f"{instant:%Y%m%d}"),
                    "dataTime": 100 * instant.hour,
                    "level": level,
                }
                eccodes.codes_set_key_vals(handle, header)
                eccodes.codes_set_values(handle, field.ravel().astype(float))
                eccodes.codes_write(handle, file)
    eccodes.codes_release(handle)


def _write_inputs(directory: Path, size: int) -> None:
    fine = _generate_fields("720x361", time=_list_times(6 * size))
    fine.to_netcdf(directory / "fine.nc")
    _write_grib(directory / "fine.grib", fine["temperature"])
    (directory / "many").mkdir()
    many = _generate_fields("144x73", time=_list_times(20 * size))
    for index in range(20 * size):
        many.isel(time=[index]).to_netcdf(directory / "many" / f"{index}.nc")
    _generate_fields("240x121", time=_list_times(12 * size + 8)).to_netcdf(directory / "truth.nc")
    leads = STEP * np.arange(1, 9)
    single = _generate_fields("240x121", time=_list_times(12 * size)[::2], prediction_timedelta=leads)
    single.to_netcdf(directory / "single.nc")
    axes = {"time": _list_times(6 * size)[::2], "prediction_timedelta": leads, "realization": np.arange(5)}
    ensemble = _generate_fields("240x121", **axes)
    encoding = {name: {"chunks": (1, *x.shape[1:]), "compressors": None} for name, x in ensemble.items()}
    ensemble.to_zarr(directory / "ensemble.zarr", zarr_format=2, encoding=encoding)


def _time_command(command: str, directory: Path) -> float:
    (directory / "out.nc").unlink(missing_ok=True)
    arguments = [sys.executable, "-m", "otter", *command.split()]
    environment = os.environ | {"PYTHONPATH": str(PACKAGE_DIRECTORY.parent)}
    start_time = time.perf_counter()
    subprocess.run(arguments, cwd=directory, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start_time


def measure_files(device: torch.device) -> dict[str, Any]:
    """Time each command from start-up to the written file, as the best of `REPEATS` runs."""
    record = {}
    for size in (1, 10):
        with create_temporary_directory() as directory:
            _write_inputs(directory, size)
            for name, command in COMMANDS.items():
                record[f"{name}_x{size}"] = min(_time_command(command, directory) for _ in range(REPEATS))
    return {"seconds": sum(record.values()), "plain_seconds": None, **record}
