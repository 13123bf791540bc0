"""Simulated acoustic scattering, in The Well's file format."""

from collections.abc import Iterable, Sequence
from itertools import batched, count, islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from otter.config.tasks import RELEASES, SPLIT_DIRECTORIES, TRAJECTORIES_PER_FILE, AcousticSimulation
from otter.data.synthetic.media import compute_cell_centres, sample_scene
from otter.data.synthetic.waves import compute_sound_speed, propagate_waves
from otter.runtime.files import write_atomically

CONSTANT_ATTRIBUTES = {"sample_varying": False, "time_varying": False}


def write_acoustics(dataset: str, simulation: AcousticSimulation, output_directory: Path) -> None:
    """Write `dataset`. A trajectory depends only on the seed, its split and its index, not on the count."""
    release, chunks = RELEASES[dataset], count()
    times = np.arange(simulation.frames or release.frames) * release.seconds / (release.frames - 1)
    with write_atomically(output_directory) as temporary_path:
        for split, (name, total) in enumerate(zip(SPLIT_DIRECTORIES.values(), simulation.trajectories)):
            (directory := temporary_path / "data" / name).mkdir(parents=True)
            for seeds in batched(((simulation.seed, split, n) for n in range(total)), TRAJECTORIES_PER_FILE):
                with h5py.File(directory / f"{dataset}_chunk_{next(chunks)}.hdf5", "w") as file:
                    _write_metadata(file, dataset, len(seeds), times, simulation.cells)
                    _write_trajectories(file, dataset.rpartition("_")[2], seeds, times, simulation.cells)


def _encode_names(names: Iterable[str]) -> np.ndarray:
    return np.array(list(names), h5py.string_dtype())


def _write_metadata(file: h5py.File, dataset: str, size: int, times: np.ndarray, cells: int) -> None:
    file.attrs.update(dataset_name=dataset, grid_type="cartesian", simulation_parameters=_encode_names([]))
    file.attrs.update(n_spatial_dims=2, n_trajectories=size, simulated_by_otter=True)
    file.create_group("dimensions").attrs["spatial_dims"] = _encode_names("xy")
    centres = compute_cell_centres(cells)
    for name, values in (("time", times), ("x", centres), ("y", centres)):
        file.create_dataset(f"dimensions/{name}", data=values, dtype="f4").attrs.update(CONSTANT_ATTRIBUTES)
    for axis in "xy":
        for side, kind, edge in (("0", "wall", 0), ("L", "open", cells - 1)):
            group = file.create_group(f"boundary_conditions/{axis}{side}_{kind}")
            group.attrs.update(CONSTANT_ATTRIBUTES, bc_type=kind.upper())
            group.attrs.update(associated_dims=_encode_names(axis), associated_fields=_encode_names([]))
            group["mask"] = np.arange(cells) == edge
    groups = {"scalars": [], "t0_fields": ["pressure", "density", "speed_of_sound"]}
    for name, fields in (groups | {"t1_fields": ["velocity"], "t2_fields": []}).items():
        file.create_group(name).attrs["field_names"] = _encode_names(fields)


def _write_trajectories(
    file: h5py.File, variant: str, seeds: Sequence[Sequence[int]], times: np.ndarray, cells: int
) -> None:
    def create_field(name: str, by_time: bool, *components: int) -> Any:
        shape = (len(seeds), *(len(times),) * by_time, cells, cells, *components)
        values = file.create_dataset(name, shape, "f4")
        values.attrs.update(sample_varying=True, time_varying=by_time, dim_varying=[True, True])
        return values

    pressure, velocity = create_field("t0_fields/pressure", True), create_field("t1_fields/velocity", True, 2)
    densities, speeds = (create_field(f"t0_fields/{name}", False) for name in ("density", "speed_of_sound"))
    for index, seed in enumerate(seeds):
        density, initial_pressure = sample_scene(variant, cells, np.random.default_rng(seed))
        solution = islice(propagate_waves(density, initial_pressure, times[1]), len(times))
        frames = np.fromiter(solution, np.dtype(("f4", (3, cells, cells))), len(times))
        pressure[index], velocity[index] = frames[:, 0], np.moveaxis(frames[:, 1:], 1, -1)
        densities[index], speeds[index] = density, compute_sound_speed(density)
