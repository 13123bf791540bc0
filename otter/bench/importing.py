"""Time `otter import` of random weights in the upstream layout, and one step of `otter forecast`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
import yaml
from safetensors.torch import save_file

from otter.bench.command import LEVELS, PAPER_VARIABLES, time_module
from otter.config.load import load_config
from otter.config.run import ModelSettings
from otter.data.io.grid import Grid
from otter.data.io.writer import PLANE
from otter.runtime.temporary import create_temporary_directory
from otter.weights.example import build_upstream_config, build_upstream_shapes
from otter.weights.layout import DEFAULT_STATISTICS
from otter.weights.statistics import IN_THOUSANDS

CHANNEL_COUNT = 82


def write_example(directory: Path, model: ModelSettings, grid: str, ensemble: bool = False) -> None:
    """Write a model, its statistics and input.zarr. The head is small, to keep the forecast in range."""
    torch.manual_seed(0)
    tensors = {}
    for name, shape in build_upstream_shapes(model, CHANNEL_COUNT).items():
        scale = 0.01 * math.prod(shape[1:]) ** -0.5 if "final" in name else math.prod(shape[1:]) ** -0.5
        tensors[name] = torch.empty(shape).uniform_(-scale, scale)
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.yaml").write_text(yaml.safe_dump(build_upstream_config(model, grid, ensemble)))
    plane, times = Grid.from_name(grid), np.datetime64("2020", "s") + np.arange(4) * np.timedelta64(6, "h")
    labels = {"time": times, "level": LEVELS, "latitude": [*plane.latitude], "longitude": [*plane.longitude]}
    data, (mean, std) = xr.Dataset(coords=labels), (xr.Dataset(coords={"level": LEVELS}) for _ in range(2))
    for variable in PAPER_VARIABLES:
        upper, unit = ["level"] * (variable.kind == "upper"), 1000 if variable.name in IN_THOUSANDS else 1
        bounds = [variable.get_bounds(level) for level in LEVELS] if upper else variable.get_bounds(None)
        low, high = (xr.Variable(upper, limits) for limits in np.array(bounds, np.float32).T)
        axes = ["time"] * (variable.kind != "static") + upper + [*PLANE]
        noise = xr.Variable(axes, torch.randn([data.sizes[axis] for axis in axes]).numpy())
        data[variable.name] = noise * ((high - low) / 50) + (low + high) / 2
        mean[variable.name], std[variable.name] = (low + high) / 2 / unit, (high - low) / 50 / unit
    data.to_zarr(directory / "input.zarr", zarr_format=2)
    mean.to_netcdf(directory / f"{DEFAULT_STATISTICS}_mean.nc")
    std.to_netcdf(directory / f"{DEFAULT_STATISTICS}_std.nc")


def _measure_import(device: torch.device, grid: str, **sizes: int) -> dict[str, Any]:
    """The example has no reference forecast, so the import time excludes the reference check."""
    model = load_config("paper").model.model_copy(update=sizes)
    record: dict[str, Any] = {"grid": grid, "plain_seconds": None}
    record["parameters"] = sum(map(math.prod, build_upstream_shapes(model, CHANNEL_COUNT).values()))
    with create_temporary_directory() as directory:
        write_example(directory, model, grid)
        data, run_directory = directory / "input.zarr", directory / "run"
        options = ("--out", run_directory, "--data", data, "--statistics", directory, "--device", device)
        record["seconds"], record["host_memory_gib"] = time_module("otter", "import", directory, *options)
        files = ("--model", run_directory, "--input", data, "--out", directory / "out.nc")
        timing = time_module("otter", "forecast", *files, "--lead", "6h", "--device", device)
        record["one_step_seconds"], record["one_step_host_memory_gib"] = timing
    return record


def measure_import_xl(device: torch.device) -> dict[str, Any]:
    return _measure_import(device, "240x121", patch=1)


def measure_import_quarter_degree(device: torch.device) -> dict[str, Any]:
    return _measure_import(device, "1440x721", patch=6)
