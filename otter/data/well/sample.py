"""A dataset of three trajectories, extracted from one file, for a rehearsal."""

from contextlib import closing
from pathlib import Path

import h5py

from otter.config.tasks import SPLIT_DIRECTORIES
from otter.data.well.file import WellFile
from otter.runtime.files import write_atomically


def write_sample(source_path: Path, output_directory: Path) -> None:
    with closing(WellFile(source_path)) as source, write_atomically(output_directory) as temporary_path:
        for index, split in enumerate(SPLIT_DIRECTORIES.values()):
            (temporary_path / "data" / split).mkdir(parents=True)
            with h5py.File(temporary_path / "data" / split / source_path.name, "w") as file:
                _copy_trajectory(source.file, file, index % source.trajectory_count)
                file.attrs["n_trajectories"] = 1


def _copy_trajectory(source: h5py.Group, target: h5py.Group, trajectory: int) -> None:
    target.attrs.update(source.attrs)
    for name, item in source.items():
        if isinstance(item, h5py.Group):
            _copy_trajectory(item, target.create_group(name), trajectory)
        else:
            values = item[trajectory : trajectory + 1] if item.attrs.get("sample_varying") else item[()]
            target.create_dataset(name, data=values).attrs.update(item.attrs)
