"""The interface through which training and scoring read a prepared dataset."""

from abc import ABC, abstractmethod

import numpy as np

from otter.config.record import Period
from otter.core.task import Statistics, Task
from otter.data.windows import Split, Timeline
from otter.runtime.errors import OtterError


class Dataset(ABC):
    """A sequence of frames. `WeatherDataset` and `TrajectoryDataset` implement it."""

    task: Task
    statistics: Statistics
    simulated: bool
    static: np.ndarray  # (S, H, W) float32: the static fields that all frames share; S may be 0
    timeline: Timeline

    @abstractmethod
    def read(self, first: int, count: int, out: np.ndarray | None = None) -> np.ndarray:
        """Read (count, C, H, W) float32 in physical units, into `out` if it is given."""

    @abstractmethod
    def describe_missing_window(self, split: Split, window: str, period: Period | None) -> str:
        """Return the error message for a `split` that has no window of the size `window`."""

    def read_sample_static(self, frame: int) -> np.ndarray:
        """Read the static fields that are specific to `frame`. In the task they follow those of `static`."""
        return self.static[:0]

    @property
    def times(self) -> np.ndarray:
        return self.timeline.times

    def find_starts(self, split: Split, history: int, leads: int, period: Period | None = None) -> np.ndarray:
        """Return the result of `Timeline.find_starts`, or raise OtterError if it is empty."""
        if not len(starts := self.timeline.find_starts(split, history, leads, period)):
            window = f"{history} input frames and {leads} steps"
            raise OtterError(self.describe_missing_window(split, window, period))
        return starts

    def select_validation_starts(self, history: int, leads: int, max_count: int) -> np.ndarray:
        """Return up to `max_count` starts, evenly spaced over the validation period."""
        starts = self.find_starts("validation", history, leads)
        return np.asarray(starts[np.linspace(0, len(starts) - 1, min(len(starts), max_count), dtype=int)])
