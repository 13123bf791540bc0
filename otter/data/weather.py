"""A weather dataset: one time series with a calendar, in the prepared store."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from otter.config.record import Period
from otter.core.task import Statistics, Task
from otter.data.climatology import DEVIATION_NAME, find_climatology_frames, write_climatology
from otter.data.dataset import Dataset
from otter.data.io.catalogue import format_time
from otter.data.store import FORMAT, FrameArray, open_task_array, read_arrays
from otter.data.windows import Split, Timeline
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, remove_partial_files, write_record


class WeatherDataset(Dataset):
    def __init__(self, dataset_path: Path) -> None:
        record, directory = read_record(dataset_path, FORMAT), dataset_path.resolve().parent
        _, arrays = read_arrays(directory / "arrays.npz")
        self.task, self.simulated = Task.model_validate(record["task"]), record["simulated"]
        periods = {name: Period.model_validate(period) for name, period in record["periods"].items()}
        self.timeline = Timeline(arrays.pop("times"), arrays.pop("good"), self.task.step_hours, periods)
        self.static, self.statistics = arrays.pop("static"), Statistics(**arrays)
        store = (directory / record["store"]).resolve()
        path = store.with_name("moments.npz")
        means = read_arrays(path, "states")[1]["states"][:, 0].copy() if path.exists() else None
        self._state = open_task_array(store, "state", self.task, means)
        self._climatology = self._open_climatology(directory / "climatology.zarr", "climatology")
        self._calendar = record["climatology"]

    def _open_climatology(self, store: Path, name: str) -> FrameArray:
        path = store.with_suffix(".npz")  # optional: without it the frames are not verified
        means = read_arrays(path, "means")[1]["means"] if path.exists() else None
        return open_task_array(store, name, self.task, means)

    def read(self, first: int, count: int, out: np.ndarray | None = None) -> np.ndarray:
        if count and not 0 <= first <= len(self.times) - count:
            raise IndexError(f"frames {first} to {first + count - 1} are outside range({len(self.times)})")
        return self._state.read(range(first, first + count), out)

    def describe_missing_window(self, split: Split, window: str, period: Period | None) -> str:
        narrowed = f", narrowed to {period}," if period else ""
        return (
            f"The {split} period ({self.timeline.periods[split]}){narrowed} has no window of {window} "
            f"without a gap or a bad frame. The data covers {format_time(self.times[0])} to "
            f"{format_time(self.times[-1])}. Change dataset.split, or use fewer steps."
        )

    def read_climatology(self, times: np.ndarray) -> np.ndarray:
        """Read the training period's climatology at `times`, as (len(times), C, H, W) float32."""
        return self._climatology.read(find_climatology_frames(self._calendar, np.asarray(times)))

    def write_deviation(self, record_path: Path, threads: int) -> None:
        """Write the climatology's standard deviation to a store beside `record_path`, then that record."""
        timeline, store = self.timeline, record_path.with_suffix(".zarr")
        training = np.flatnonzero(timeline.mask_period(timeline.periods["train"]) & timeline.valid_frames)
        remove_partial_files(record_path.parent)
        calendar = write_climatology(store, self._state, self.task, self.times, training, threads, True)
        write_record(record_path, FORMAT, calendar)

    def open_deviation(self, record_path: Path) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function like `read_climatology` for the output of `write_deviation`."""
        calendar = read_record(record_path, FORMAT)
        frames = self._open_climatology(record_path.with_suffix(".zarr"), DEVIATION_NAME)

        def read_deviation(times: np.ndarray) -> np.ndarray:
            try:
                return frames.read(find_climatology_frames(calendar, times))
            except OtterError:
                raise OtterError(f"{record_path.parent} is corrupt. Delete it, and run again.") from None

        return read_deviation
