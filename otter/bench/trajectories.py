"""Time loading random training windows from files in The Well's format, at the published 256 x 256."""

import time
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import h5py
import numpy as np
import torch

from otter.config.tasks import CELLS, AcousticSimulation
from otter.data.loader import iterate_batches
from otter.data.opening import open_dataset
from otter.data.synthetic.acoustics import write_acoustics
from otter.data.well.trajectories import index_trajectories
from otter.kernels.device import synchronise_device
from otter.runtime.temporary import create_temporary_directory

DATASET = "acoustic_scattering_inclusions"
SIMULATION = AcousticSimulation(cells=CELLS, trajectories=(4, 1, 1))
BATCH_SIZE, BATCH_COUNT, HISTORY = 16, 20, 4


def measure_loader_acoustics(device: torch.device) -> dict[str, Any]:
    """Time a batch of 16 from the page cache. The reference reads and stacks windows sequentially."""

    def time_batches(batches: Iterable[Any]) -> float:
        start_time = time.perf_counter()
        count = sum(1 for _ in batches)
        synchronise_device(device)
        return (time.perf_counter() - start_time) / count

    with create_temporary_directory() as root:
        directory, dataset_path = root / DATASET, root / "index" / "trajectories.json"
        write_acoustics(DATASET, SIMULATION, directory)
        start_time = time.perf_counter()
        index_trajectories(directory, ["density"], dataset_path)
        size = sum(path.stat().st_size for path in directory.rglob("*.hdf5"))
        record = {"index_gb_per_second": size / 1e9 / (time.perf_counter() - start_time)}
        dataset = open_dataset(dataset_path)
        starts = dataset.find_starts("train", HISTORY, 1)
        groups = np.random.default_rng(0).integers(len(starts), size=(BATCH_COUNT, BATCH_SIZE))
        requests = [(starts[group].tolist(), 1) for group in groups]
        record["seconds"] = time_batches(iterate_batches(dataset, requests, HISTORY, device))
        with h5py.File(next(directory.glob("data/train/*")), locking=False) as file:
            reference = (_read_batch(file, starts[group], device) for group in groups)
            record["plain_seconds"] = time_batches(reference)
        if find_spec("the_well"):
            from the_well.data import WellDataset

            well = WellDataset(path=str(directory / "data/train"), n_steps_input=HISTORY, n_steps_output=1)
            loader = torch.utils.data.DataLoader(well, batch_sampler=groups.tolist())
            record["the_well_seconds"] = time_batches(loader)
    return record


def _read_batch(file: h5py.File, starts: np.ndarray, device: torch.device) -> list[torch.Tensor]:
    pressure, velocity = file["t0_fields/pressure"], file["t1_fields/velocity"]
    windows, statics = [], []
    for index, newest in zip(*np.divmod(starts, pressure.shape[1])):
        frames = slice(newest - HISTORY + 1, newest + 2)
        windows.append(np.stack([pressure[index, frames], *np.moveaxis(velocity[index, frames], -1, 0)], 1))
        statics.append([np.log(file["t0_fields/density"][index]), file["t0_fields/speed_of_sound"][index]])
    return [torch.from_numpy(np.array(fields)).to(device) for fields in (windows, statics)]
