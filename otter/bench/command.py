"""Time `otter forecast` with the full-size model, from start-up to the written file.

Run as a module, this is the reference: eager torch layers, all steps stored in memory, written by xarray.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from otter.config.load import load_config
from otter.config.run import RunConfig
from otter.config.variables import VARIABLES
from otter.core.batch import Batch
from otter.core.task import Channel, Statistics, Task
from otter.data.io.grid import Grid
from otter.data.io.regrid import Regridder
from otter.data.io.writer import PLANE
from otter.kernels.engine import accelerate_network
from otter.model.forecaster import Forecaster
from otter.runtime.temporary import create_temporary_directory
from otter.weights.checkpoint import Checkpoint

LEVELS = [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
PAPER_VARIABLES = [variable for variable in VARIABLES.values() if variable.in_paper]
GRIDS = ("1440x721", "240x121")  # of the input and of the model
STEP_COUNTS = {"cuda": 40, "cpu": 3}
# A process inherits its parent's peak memory, so a small launcher process starts the command.
LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def time_module(*arguments: object, environment: dict[str, str] | None = None) -> tuple[float, float]:
    """Run `python -m` with `arguments`. Return the seconds, and the peak memory in GiB."""
    start_time, command = time.perf_counter(), [sys.executable, "-m", *map(str, arguments)]
    peak = int(subprocess.check_output([sys.executable, "-c", LAUNCHER, *command], env=environment))
    return time.perf_counter() - start_time, peak / (2**30 if sys.platform == "darwin" else 2**20)


def _write_model(directory: Path, settings: RunConfig, grid: Grid, device: torch.device) -> Checkpoint:
    """Save random weights for the paper's channels, with a small head to keep the forecast in range."""
    task = Task(
        channels=tuple(
            Channel(variable=variable.name, level=level, units=variable.units)
            for variable in PAPER_VARIABLES
            if variable.kind != "static"
            for level in (LEVELS if variable.kind == "upper" else [None])
        ),
        statics=tuple(variable.name for variable in PAPER_VARIABLES if variable.kind == "static"),
        latitude=grid.latitude,
        longitude=grid.longitude,
        step_hours=6,
    )
    bounds = [VARIABLES[channel.variable].get_bounds(channel.level) for channel in task.channels]
    low, high = np.array(bounds).T
    std, ones = (high - low) / 50, np.ones(len(task.statics))
    statistics = Statistics((low + high) / 2, std, std, 0 * ones, ones)
    with torch.device(device):
        network = Forecaster(settings.model, task, statistics).network
    weights = {
        name: (weight * 0.01 if name.startswith("head") else weight).cpu()
        for name, weight in network.state_dict().items()
    }
    static = torch.rand(len(task.statics), *grid.shape).numpy()
    Checkpoint(settings, task, statistics, static, weights, {"simulated": True}).save(directory)
    return Checkpoint.load(directory)


def _build_dataset(task: Task, fields: np.ndarray, axis: str, **labels: Any) -> xr.Dataset:
    """Convert `fields` (axis, C, H, W) to a dataset with one array per variable."""
    data = xr.Dataset(coords={"level": LEVELS, **labels})
    for name in dict.fromkeys(channel.variable for channel in task.channels):
        x = fields[:, [channel.variable == name for channel in task.channels]]
        data[name] = ((axis, "level", *PLANE), x) if x.shape[1] > 1 else ((axis, *PLANE), x[:, 0])
    return data


def _generate_history(model: Checkpoint, grid: Grid, times: np.ndarray) -> xr.Dataset:
    fields = torch.randn(len(times), len(model.task.channels), *grid.shape).numpy()
    fields *= model.statistics.std[:, None, None].astype(np.float32)
    fields += model.statistics.mean[:, None, None].astype(np.float32)
    plane = {"latitude": list(grid.latitude), "longitude": list(grid.longitude)}
    return _build_dataset(model.task, fields, "time", time=times, **plane)


def _run_eager_forecast(directory: Path, step_count: int, device: torch.device) -> None:
    model, data = Checkpoint.load(directory), xr.load_dataset(directory / "input.zarr", engine="zarr")
    forecaster, task = model.build_forecaster(device), model.task
    accelerate_network(forecaster.network, model.settings.training.precision, eager=True)
    source_grid = Grid(*(tuple(data[axis].values) for axis in PLANE))
    regrid = Regridder(source_grid, Grid(task.latitude, task.longitude))
    fields = [data[c.variable].sel({"level": c.level} if c.level else {}).values for c in task.channels]
    hours = (data["time"].values[-1] - np.datetime64("1979")) / np.timedelta64(1, "h")
    inputs = (np.stack([*map(regrid, fields)], 1), model.static, hours)
    history, static, hour = (torch.tensor(x, device=device)[None] for x in inputs)
    with torch.no_grad():
        rollout = forecaster.rollout(Batch(history, static, hour, history[:, :0]), step_count)
        states = np.stack([forecaster.denormalise(state)[0, 0].cpu().numpy() for state in rollout])
    forecast = _build_dataset(task, states, "prediction_timedelta")
    forecast.to_zarr(directory / "eager.zarr", mode="w", zarr_format=2)


def write_inputs(
    directory: Path,
    device: torch.device,
    preset: str = "paper",
    grids: tuple[str, str] = GRIDS,
    patch: int | None = None,
) -> Checkpoint:
    """Write a model with random weights into `directory`, and its history as input.zarr."""
    config = load_config(preset)
    torch.manual_seed(0)
    sizes = config.model.model_copy(update={"patch": patch or config.model.patch})
    settings = RunConfig(model=sizes, training=config.training)
    model = _write_model(directory, settings, Grid.from_name(grids[1]), device)
    times = np.datetime64("2020-01-01", "s") + np.arange(settings.model.history) * np.timedelta64(6, "h")
    history = _generate_history(model, Grid.from_name(grids[0]), times)
    encoding = {name: {"chunks": (1, *field.shape[1:])} for name, field in history.items()}
    history.to_zarr(directory / "input.zarr", zarr_format=2, encoding=encoding)
    del history
    torch.cuda.empty_cache()
    return model


def measure_command(
    device: torch.device,
    preset: str = "paper",
    grids: tuple[str, str] = GRIDS,
    patch: int | None = None,
    eager: bool = True,
) -> dict[str, Any]:
    """Both paths read from the page cache. The first run on a GPU also compiles the kernels."""
    step_count = STEP_COUNTS[device.type]
    with create_temporary_directory() as directory:
        model = write_inputs(directory, device, preset, grids, patch)
        parameters = sum(weight.numel() for weight in model.weights.values())
        environment = os.environ | {"TRITON_CACHE_DIR": str(directory / "kernels")}
        run = partial(time_module, environment=environment)

        def run_fused(step_count: int) -> tuple[float, float]:
            paths = ("--input", directory / "input.zarr", "--out", directory / "fused.zarr", "--overwrite")
            return run("otter", "forecast", "--model", directory, *paths, "--lead", f"{6 * step_count}h")

        record: dict[str, Any] = {}
        if device.type == "cuda":
            record["first_run_seconds"] = run_fused(step_count)[0]
        record |= _time_steps(run_fused, step_count) | {"plain_seconds": None}
        if eager:
            timings = _time_steps(lambda step_count: run(__name__, directory, step_count, device), step_count)
            record |= {f"plain_{name}": value for name, value in timings.items()}
            record["largest_difference_in_std"] = _compute_max_difference(directory, model)
    return record | {"parameters": parameters, "lead_hours": 6 * step_count, "input_grid": grids[0]}


def _time_steps(run: Callable[[int], tuple[float, float]], step_count: int) -> dict[str, float]:
    """Time `run`. `step_seconds` is the time that each additional step adds."""
    (first, _), (seconds, memory) = run(1), run(step_count)
    step = (seconds - first) / (step_count - 1)
    return {"seconds": seconds, "one_step_seconds": first, "step_seconds": step, "host_memory_gib": memory}


def _compute_max_difference(directory: Path, model: Checkpoint, variable: str = "2m_temperature") -> float:
    fused = xr.open_dataset(directory / "fused.zarr", engine="zarr")[variable].values
    eager = xr.open_dataset(directory / "eager.zarr", engine="zarr")[variable].values
    std = model.statistics.std[[channel.variable for channel in model.task.channels].index(variable)]
    return float(np.abs(fused - eager).max() / std)


def measure_command_xl(device: torch.device, eager: bool = True) -> dict[str, Any]:
    return measure_command(device, patch=1, eager=eager)


if __name__ == "__main__":
    _run_eager_forecast(Path(sys.argv[1]), int(sys.argv[2]), torch.device(sys.argv[3]))
