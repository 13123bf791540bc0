"""The `regrid` and `loader` cases: one 82-channel frame from 0.25 degrees, and batches at 240x121."""

import time
import timeit
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from otter.config.dataset import SPLITS
from otter.data.dataset import Dataset
from otter.data.io.grid import Grid
from otter.data.io.regrid import Regridder
from otter.data.loader import iterate_batches
from otter.data.store import FIELDS_STORE, FORMAT, create_store, write_arrays
from otter.data.synthetic.noise import create_synthetic_task
from otter.data.weather import WeatherDataset
from otter.runtime.files import write_record
from otter.runtime.temporary import create_temporary_directory

CHANNEL_COUNT, HISTORY, BATCH_SIZE = 82, 4, 16
SOURCE, TARGET = Grid.from_name("1440x721"), Grid.from_name("240x121")


def _time_best_run(action: Callable[[], object]) -> float:
    return min(timeit.repeat(action, number=1, repeat=5))


def measure_regrid(device: torch.device) -> dict[str, Any]:
    """Regrid on the CPU, as the workflow does. The reference uses dense matmuls of field and NaN mask."""
    frame = np.random.default_rng(0).standard_normal((CHANNEL_COUNT, *SOURCE.shape), np.float32)
    regridder = Regridder(SOURCE, TARGET)
    rows, columns = regridder.rows.toarray(), regridder.columns.toarray().T

    def regrid_dense() -> np.ndarray:
        means = []
        for field in frame:
            valid = ~np.isnan(field)
            means.append(rows @ np.where(valid, field, 0) @ columns / (rows @ valid @ columns))
        return np.stack(means)

    result = regridder(frame, skip_nan=True)
    record = {
        "seconds": _time_best_run(lambda: regridder(frame, skip_nan=True)),
        "plain_seconds": _time_best_run(regrid_dense),
        "largest_difference": float(np.abs(result - regrid_dense()).max()),
    }
    return record | (_measure_weatherbench2(frame, result) if find_spec("weatherbench2") else {})


def _measure_weatherbench2(frame: np.ndarray, result: np.ndarray) -> dict[str, float]:
    """Time WeatherBench 2's regridder, and compare its output with `result`."""
    from weatherbench2 import regridding

    axes = [(np.array(grid.longitude), np.array(grid.latitude)) for grid in (SOURCE, TARGET)]
    regridder = regridding.ConservativeRegridder(*(regridding.Grid.from_degrees(*pair) for pair in axes))
    coords = {"latitude": list(SOURCE.latitude), "longitude": list(SOURCE.longitude)}
    fields = xr.Dataset({"state": (("channel", "latitude", "longitude"), frame)}, coords)
    return {
        "weatherbench2_difference": float(np.abs(regridder.regrid_dataset(fields).state - result).max()),
        "weatherbench2_seconds": _time_best_run(lambda: regridder.regrid_dataset(fields)),
    }


def _write_dataset(directory: Path, frame_count: int) -> Dataset:
    task, statistics = create_synthetic_task(TARGET.shape, CHANNEL_COUNT, 0)
    times = np.datetime64("2000-01-01", "s") + np.arange(frame_count) * np.timedelta64(6, "h")
    state = create_store(directory / FIELDS_STORE, "state", task, "time", {"time": times})
    frame = np.random.default_rng(0).standard_normal(state.shape, np.float32)
    for index in range(frame_count):
        state.write(index, frame + index)
    arrays = {"times": times, "good": np.ones(frame_count, bool), "static": frame[:0], **vars(statistics)}
    write_arrays(directory / "arrays.npz", {}, **arrays)
    record = {"task": task.to_dict(), "periods": dict.fromkeys(SPLITS, 2000), "climatology": {}}
    write_record(directory / "dataset.json", FORMAT, record | {"simulated": True, "store": FIELDS_STORE})
    return WeatherDataset(directory / "dataset.json")


def measure_loader(device: torch.device) -> dict[str, Any]:
    """Time a batch of 16 random windows from the page cache. The reference reads with xarray."""
    with create_temporary_directory() as directory:
        dataset = _write_dataset(directory, 100)
        starts = np.random.default_rng(0).choice(dataset.find_starts("train", HISTORY, 1), (24, BATCH_SIZE))
        start_time, start_cpu = time.perf_counter(), time.process_time()
        for batch in iterate_batches(dataset, ((indices, 1) for indices in starts), HISTORY, device):
            batch.target[-1, -1, -1, -1, -1].item()  # waits for a GPU's copy
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu

        state = xr.open_dataset(directory / FIELDS_STORE, engine="zarr", cache=False).state
        start_time = time.perf_counter()
        for indices in starts[:3]:
            windows = np.stack([state[start - HISTORY + 1 : start + 2].values for start in indices])
            torch.from_numpy(windows).to(device)[-1, -1, -1, -1, -1].item()
        xarray_seconds = (time.perf_counter() - start_time) / 3
    return {
        "seconds": seconds / len(starts),
        "plain_seconds": xarray_seconds,
        "samples_per_second": starts.size / seconds,
        "samples_per_core_second": starts.size / cpu_seconds,
    }
