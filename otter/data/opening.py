"""Open a dataset of either type from the JSON file that its preparation writes last."""

from pathlib import Path
from pkgutil import resolve_name

from otter.data.dataset import Dataset

# Imported by name, so that weather jobs do not load HDF5.
TYPES = {"dataset.json": "weather:WeatherDataset", "trajectories.json": "well.trajectories:TrajectoryDataset"}


def open_dataset(dataset_path: Path) -> Dataset:
    return resolve_name(f"otter.data.{TYPES[dataset_path.name]}")(dataset_path)
