"""`otter.forecast` and `otter forecast`: validate the request, then roll out and write the forecast."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import xarray as xr
from tqdm import tqdm

from otter import __version__
from otter.config.load import load_config
from otter.core.task import Task
from otter.data.io.catalogue import format_time
from otter.data.io.files import FORECAST_MARKER, is_url
from otter.data.io.reader import NETCDF_LOCK, Reader
from otter.data.io.times import Start
from otter.data.io.writer import SUFFIXES, check_output_path
from otter.data.store import check_free_space
from otter.data.windows import EPOCH
from otter.inference import request
from otter.inference.history import History, read_histories, read_history
from otter.inference.model import Model
from otter.inference.output import Output, build_coordinates
from otter.inference.plausibility import RangeMonitor
from otter.inference.request import Lead, Location, to_list
from otter.kernels.device import get_available_memory, get_device_name
from otter.runtime.allocator import reuse_large_blocks
from otter.runtime.errors import OtterError
from otter.runtime.files import redact_credentials
from otter.runtime.temporary import create_temporary_directory

logger = logging.getLogger(__name__)
Input = Location | xr.Dataset | xr.DataArray
OPEN_DATA, WEATHERBENCH = "ecmwf-open-data", "weatherbench2"
NEVER_NEGATIVE = ("specific_humidity", "relative_humidity", "total_column_water_vapour")
SIMULATED = "SIMULATED DATA: the model was trained on a simulated atmosphere, so this is no weather forecast"


def forecast(
    model: Model | Location | Iterable[Location],
    inputs: Input | Iterable[Input],
    lead: Lead = "10d",
    *,
    members: int | None = None,
    seed: int = 0,
    start: Start | Iterable[Start] | None = None,
    variables: str | Iterable[str] | None = None,
    levels: int | Iterable[int | str] | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    member: int | None = None,
    mirror: str = "ecmwf",
    cache: Location | None = None,
    code: Location | Iterable[Location] | None = None,
) -> xr.Dataset:
    """Forecast from the latest complete history in `inputs`, or from `start`.

    model: the result of `otter.load`, or its arguments.
    inputs: xarray objects; netCDF, GRIB or zarr paths, globs or URLs; "weatherbench2"; or "ecmwf-open-data".
    start: one time, or for a hindcast several, or a range such as "2020-01-01..2020-01-31/12h".
    members: the total, divided equally among the runs. The default is one per run.
    variables, levels: the fields to output. Levels are in hPa.
    out: a .nc or .zarr path to write step by step and then open lazily. Without it, the result is in memory.
    member: the member to read from an input that is an ensemble.
    mirror, cache: the source of open data ("ecmwf", "aws", "google" or a URL), and its cache directory.
    code: as for `otter.load`, the Python file of a custom network.

    An invalid request raises `otter.OtterError`.
    """
    times = None if start is None else request.parse_start_times(start)
    model = model if isinstance(model, Model) else Model.open(to_list(model), code=code)
    task, sources = model.task, to_list(inputs)
    steps, run_members = request.count_lead_steps(lead, task.step_hours), model.count_members_per_run(members)
    member_count = run_members * len(model.paths)
    indices = request.select_channels(task.channels, variables, levels, "The model")
    channels = [task.channels[index] for index in indices]
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise OtterError(f"seed must be an integer from 0 to {2**32 - 1}, not {seed!r}.")
    target = None if out is None else Path(out).expanduser()
    if target:
        check_output_path(target, SUFFIXES, overwrite)

    def create_output(starts: np.ndarray, **attributes: Any) -> Output:
        coordinates = build_coordinates(task, channels, model.static, starts, steps, member_count)
        return Output(coordinates.assign_attrs(attributes), channels)

    _check_capacity(
        model,
        member_count,
        create_output(np.array([EPOCH])).nbytes * (1 if times is None else len(times)),
        target,
    )
    with create_temporary_directory() as directory:
        is_live = any(isinstance(source, str) and source == OPEN_DATA for source in sources)
        if is_live and len(sources) > 1:
            raise OtterError(f"{OPEN_DATA} cannot be mixed with other inputs.")
        if is_live:
            reader = _fetch_open_data(model, times, mirror, Path(cache).expanduser() if cache else None)
        else:
            reader = Reader.from_inputs([_resolve_store(source, task) for source in sources], directory)
        if target:
            check_output_path(target, SUFFIXES, overwrite, list(reader.paths.values()))
        with reuse_large_blocks():
            if times is None:
                first, later = read_history(reader, task, model.history, None, member), iter(list[History]())
                times = np.array([first.start])
            else:
                first, later = read_histories(reader, task, model.history, times, member)
        warnings = [SIMULATED] * model.simulated + list(first.warnings)
        for warning in warnings:
            logger.warning("%s.", warning)

        output = create_output(times, **_build_attributes(model, first, times, int(seed), warnings, is_live))
        histories = tqdm(chain([first], later), "Starts", len(times), disable=len(times) == 1 or None)
        monitor = RangeMonitor(task.channels)
        states = (
            ((start_index, step), state)
            for start_index, history in enumerate(histories)
            for step, state in enumerate(
                _roll_out(model, history, steps, run_members, int(seed), indices, monitor)
            )
        )
        build_final_attributes = partial(
            monitor.build_attributes, output.coordinates.attrs.get("comment", "")
        )
        if not target:
            result = output.allocate_dataset()
            _write_states(states, output, {str(k): x.values for k, x in result.items()}, is_netcdf=False)
            return result.assign_attrs(build_final_attributes())
        with output.create_file(target, overwrite, build_final_attributes) as arrays:
            _write_states(states, output, arrays, is_netcdf=target.suffix == ".nc")
    return xr.open_dataset(target, engine="zarr" if target.is_dir() else "netcdf4", decode_timedelta=True)


def _fetch_open_data(model: Model, times: np.ndarray | None, mirror: str, cache: Path | None) -> Reader:
    from otter.inference.open_data import fetch_analyses

    paths: dict[str, str] = {}
    for time in [None] if times is None else times:
        paths |= fetch_analyses(model.task, model.history, time, mirror, cache)
    return Reader(paths)


def _resolve_store(source: Input, task: Task) -> Input:
    """Resolve "weatherbench2" to its ERA5 on the model's grid if a preset has it, else at 0.25 degrees."""
    if not isinstance(source, str) or source != WEATHERBENCH:
        return source
    presets = [load_config(name).dataset for name in ("paper", "small")]
    urls = {dataset.grid: dataset.sources["ready"] for dataset in presets}
    return str(urls.get("{1}x{0}".format(*task.shape), presets[0].sources["native"]))


def _check_capacity(model: Model, members: int, output_bytes: int, target: Path | None) -> None:
    # A member holds its history, its new state, and the copies of that state for the output.
    nbytes = 4 * members * (model.history + 4) * len(model.task.channels) * math.prod(model.task.shape)
    if nbytes > get_available_memory(model.device):
        raise OtterError(
            f"{members} members need {nbytes / 1e9:.3g} GB, more than is free on this "
            f"{get_device_name(model.device)}. Request fewer members, and vary the seed between forecasts."
        )
    if target:
        check_free_space(target.parent, output_bytes, "The forecast")
    elif output_bytes > psutil.virtual_memory().available:
        raise OtterError(
            f"The forecast takes {output_bytes / 1e9:.3g} GB, which is more than the free memory. "
            "Pass out= to write it step by step, or select variables and levels."
        )


def _roll_out(
    model: Model,
    history: History,
    steps: int,
    run_members: int,
    seed: int,
    indices: Sequence[int],
    monitor: RangeMonitor,
) -> Iterator[np.ndarray]:
    """Yield the channels `indices` (M, C, H, W) of each step. The clamp on humidity does not feed back."""
    channels, ensemble = model.task.channels, model.ensemble
    clamped = np.array([channel.variable in NEVER_NEGATIVE for channel in channels])
    floor = torch.tensor(np.where(clamped, 0, -np.inf)[indices, None, None]).float().to(model.device)
    states = ensemble.rollout(history.to_batch(model.static, model.device), steps, run_members, seed)
    for step, (state,) in enumerate(tqdm(states, "Forecast", steps, leave=False, unit="step", disable=None)):
        low, high = torch.stack([state.amin((0, 2, 3)), state.amax((0, 2, 3))]).cpu().numpy()
        model.check_shared_files()
        low = np.where(clamped & np.isfinite(low), 0, low)
        monitor.check_state(history.start, (step + 1) * model.task.step_hours, low, high)
        yield state[:, list(indices)].clamp_(min=floor).cpu().numpy()


def _write_states(
    states: Iterable[tuple[Any, np.ndarray]], output: Output, arrays: Mapping[str, Any], is_netcdf: bool
) -> None:
    """Write each state at its (start, step) index of `arrays` while the next is computed."""

    def write_state(index: tuple[int, int], state: np.ndarray) -> None:
        with NETCDF_LOCK if is_netcdf else nullcontext():  # a later start may be read from netCDF meanwhile
            output.write_state(arrays, index, state)

    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(lambda: None)
        try:
            for index, state in states:
                pending.result()
                pending = pool.submit(write_state, index, state)
        except torch.OutOfMemoryError:
            raise OtterError("The GPU ran out of memory. Request fewer members, or use the CPU.") from None
        pending.result()


def _build_attributes(
    model: Model, history: History, starts: np.ndarray, seed: int, warnings: list[str], is_live: bool
) -> dict[str, Any]:
    # Directory names are private, so only file names are recorded.
    files = [redact_credentials(file) if is_url(file) else Path(file).name for file in history.files]
    span = format_time(starts[0]) + f" to {format_time(starts[-1])}" * (len(starts) > 1)
    attributes = {
        "Conventions": "CF-1.9",
        "title": f"{'SIMULATED: ' * model.simulated}Otter forecast from {span} UTC",
        "source": f"otter-weather {__version__}, torch {torch.__version__}, {get_device_name(model.device)}",
        "history": f"{np.datetime64('now')}{FORECAST_MARKER}",
        "runs": ", ".join(model.names),
        "inputs": ", ".join(files),
        "kernels": model.ensemble.kernels,
        "seed": seed,
        "simulated": str(model.simulated).lower(),
    }
    credits = ["Contains modified ECMWF open data (CC BY 4.0), www.ecmwf.int"] * is_live + list(model.credits)
    attributes |= {"acknowledgement": ". ".join(credits)} if credits else {}
    return attributes | ({"comment": ". ".join(warnings) + "."} if warnings else {})
