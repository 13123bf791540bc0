"""The trajectories of many files as one sequence of frames. They are read in place, with no second copy."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from otter.config.record import Period
from otter.config.tasks import SPLIT_DIRECTORIES
from otter.core.task import Channel, Statistics, Task
from otter.data.dataset import Dataset
from otter.data.statistics import compute_moments, merge_statistics
from otter.data.well.file import WellFile
from otter.data.well.layout import list_split_files
from otter.data.windows import EPOCH, Split, Timeline
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record

logger = logging.getLogger(__name__)
FORMAT = 1
CHUNK_BYTES = 2**26  # of a trajectory, read at once while indexing
DIVERGENCE_FACTOR = 100  # times the amplitude of the median trajectory
TrajectoryKey = tuple[str, WellFile, int]  # split, file, and index in the file


class TrajectoryDataset(Dataset):
    def __init__(self, dataset_path: Path) -> None:
        record = read_record(dataset_path, FORMAT)
        self.task, self.simulated = Task.model_validate(record["task"]), record["simulated"]
        self.statistics = Statistics(**{name: np.array(v) for name, v in record["statistics"].items()})
        self.static = np.empty((0, *self.task.shape), np.float32)
        self.logarithmic, splits = record["logarithmic"], list[str]()
        self.trajectories: list[tuple[WellFile, int]] = []
        for entry in record["trajectory_files"]:
            path = Path(os.path.normpath(dataset_path.resolve().parent / entry["path"]))
            if not path.exists() or path.stat().st_size != entry["bytes"]:
                raise OtterError(f"{path} is missing or has changed. Delete {dataset_path}, and run again.")
            file, diverged = WellFile(path), entry.get("diverged", ())
            self.trajectories += [(file, n) for n in range(file.trajectory_count) if n not in diverged]
            splits += [entry["split"]] * (len(self.trajectories) - len(splits))
        self.splits = np.array(splits)
        # The first frame of each trajectory, then the total frame count.
        self.offsets = np.cumsum([0, *(file.frame_count for file, _ in self.trajectories)])
        self.timeline = self._create_timeline()

    def find_trajectory(self, frames: Any) -> Any:
        """Return the index of the trajectory that contains each of `frames`."""
        return np.searchsorted(self.offsets, frames, "right") - 1

    def _create_timeline(self) -> Timeline:
        """Use frame indices as hours, with a gap after each trajectory so that no window spans two."""
        indices = self.find_trajectory(frames := np.arange(self.offsets[-1]))
        times = EPOCH + (frames + indices).astype("timedelta64[h]")
        ends = {split: times[self.splits[indices] == split][[0, -1]].tolist() for split in SPLIT_DIRECTORIES}
        periods = {split: Period(first=first, last=last) for split, (first, last) in ends.items()}
        return Timeline(times, np.ones(len(times), bool), 1, periods)

    def read(self, first: int, count: int, out: np.ndarray | None = None) -> np.ndarray:
        index = min(self.find_trajectory(first), len(self.trajectories) - 1)
        if first < 0 or first + count > self.offsets[index + 1]:
            raise IndexError(f"frames {first} to {first + count - 1} are not in one trajectory")
        file, trajectory = self.trajectories[index]
        return file.read(trajectory, first - self.offsets[index], count, out)

    def describe_missing_window(self, split: Split, window: str, period: Period | None) -> str:
        return f"No {split} trajectory is long enough for {window}."

    def read_sample_static(self, frame: int) -> np.ndarray:
        file, index = self.trajectories[self.find_trajectory(frame)]
        return _read_static(file, index, self.logarithmic)


@np.errstate(invalid="ignore", divide="ignore")
def _read_static(file: WellFile, trajectory: int, logarithmic: Sequence[str]) -> np.ndarray:
    fields = file.read_static(trajectory)
    for field, name in zip(fields, file.statics):
        if name in logarithmic:
            np.log(field, out=field)
    return fields


def index_trajectories(directory: Path, logarithmic: Sequence[str], dataset_path: Path) -> None:
    """Check every value, and write the file list and the training split's statistics to `dataset_path`."""
    paths = list_split_files(directory)
    files = [(split, path, WellFile(path)) for split in paths for path in paths[split]]
    if empty := [name for split, name in SPLIT_DIRECTORIES.items() if not paths[split]]:
        raise OtterError(f"{directory / 'data' / empty[0]} contains no .hdf5 file.")
    first = files[0][2]
    for name in set(logarithmic) - set(first.statics):
        raise OtterError(
            f"{first.label} has no constant field '{name}' to take the logarithm of. Change the task's "
            f"`logarithmic`. It has: {', '.join(first.statics) or 'none'}."
        )
    for _, _, file in files:
        for name in ("shape", "channels", "statics"):
            if (actual := getattr(file, name)) != (expected := getattr(first, name)):
                raise OtterError(f"{file.label} has the {name} {actual}, and {first.label} has {expected}.")
    moments: dict[TrajectoryKey, tuple[np.ndarray, ...]] = {}
    for split, _, file in tqdm(files, "Checking", unit="file", disable=None):
        with closing(file):
            for n in range(file.trajectory_count):
                moments[split, file, n] = _measure_trajectory(file, n, logarithmic)
    diverged = _find_diverged({key: states for key, (states, *_) in moments.items()})
    for split in SPLIT_DIRECTORIES.keys() - {key[0] for key in moments if key not in diverged}:
        raise OtterError(f"Every trajectory in {directory / 'data' / SPLIT_DIRECTORIES[split]} has diverged.")
    training = [arrays for key, arrays in moments.items() if key[0] == "train" and key not in diverged]
    statistics = merge_statistics(*map(np.concatenate, zip(*training)))
    statics = (f"log_{name}" if name in logarithmic else name for name in first.statics)
    task = Task.create_planar((Channel(variable=n, units="1") for n in first.channels), statics, first.shape)
    entries = [
        {  # A file inside the store gets a relative path, so that the store can be moved.
            "path": os.path.relpath(path.absolute(), dataset_path.parent.absolute())
            if path.is_relative_to(dataset_path.parent.parent)
            else str(path.absolute()),
            "split": split,
            "trajectories": file.trajectory_count,
            "diverged": [n for n in range(file.trajectory_count) if (split, file, n) in diverged],
            "frames": file.frame_count,
            "bytes": path.stat().st_size,
        }
        for split, path, file in files
    ]
    record = {
        "task": task.to_dict(),
        "simulated": any(file.simulated for _, _, file in files),
        "statistics": {name: values.tolist() for name, values in vars(statistics).items()},
        "logarithmic": list(logarithmic),
        "trajectory_files": entries,
    }
    write_record(dataset_path, FORMAT, record)


def _find_diverged(states: dict[TrajectoryKey, np.ndarray]) -> set[TrajectoryKey]:
    """Return the trajectories that diverged. A single one would dominate the statistics or the mean score."""
    centre = np.median([moments[:, 0].mean(0) for moments in states.values()], 0)
    peaks = np.array([np.sqrt((m[:, 0] - centre) ** 2 + m[:, 1]).max(0) for m in states.values()])
    median, keys = np.quantile(peaks, 0.5, 0, method="lower"), list(states)
    outliers = np.argwhere((peaks > DIVERGENCE_FACTOR * median) & (median > 0))
    diverged = {keys[row]: (row, n) for row, n in outliers[::-1]}
    for (_, file, index), (row, n) in diverged.items():
        detail = f"{file.channels[n]} reaches an amplitude of {peaks[row, n]:.3g} (median {median[n]:.3g})"
        logger.warning("skipped trajectory %d of %s, which has diverged: %s.", index, file.label, detail)
    return set(diverged)


@np.errstate(invalid="ignore")
def _measure_trajectory(file: WellFile, index: int, logarithmic: Sequence[str]) -> tuple[np.ndarray, ...]:
    """Return the moments of each frame, of each increment and of the statics of trajectory `index`."""
    states, increments, previous = [], list[np.ndarray](), None
    chunk_size = 1 + CHUNK_BYTES // (4 * len(file.channels) * file.shape[0] * file.shape[1])
    for first in range(0, file.frame_count, chunk_size):
        for frame in file.read(index, first, min(chunk_size, file.frame_count - first)):
            states.append(compute_moments(frame))
            increments += [] if previous is None else [compute_moments(frame, previous)]
            previous = frame
    static = compute_moments(_read_static(file, index, logarithmic))[None]
    for names, values in ((file.channels, np.array(states)), (file.statics, static)):
        for name in np.array(names)[~np.isfinite(values).all((0, 1))]:
            requirement = "positive" if name in logarithmic else "finite"
            raise OtterError(f"{file.label}: {name} is not {requirement} throughout trajectory {index}.")
    return np.array(states), np.array(increments), static
