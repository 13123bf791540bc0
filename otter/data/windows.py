"""The windows of consecutive frames that each split may use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from otter.config.record import Period

Split = Literal["train", "validation", "test"]
EPOCH = np.datetime64("1979-01-01")


@dataclass(frozen=True)
class Timeline:
    times: np.ndarray  # (N,) datetime64, ascending
    valid_frames: np.ndarray  # (N,) bool
    step_hours: int
    periods: Mapping[str, Period]

    @property
    def consecutive(self) -> np.ndarray:
        """A mask (N,) of the frames that are one step after the previous frame."""
        return np.append(False, np.diff(self.times) == np.timedelta64(self.step_hours, "h"))

    @property
    def valid_steps(self) -> np.ndarray:
        """A mask (N,) of the valid frames that are one step after a valid frame."""
        return self.consecutive & self.valid_frames & np.roll(self.valid_frames, 1)

    def mask_period(self, period: Period) -> np.ndarray:
        return (self.times >= np.datetime64(period.first)) & (self.times <= np.datetime64(period.last))

    def find_starts(self, split: Split, history: int, leads: int, period: Period | None = None) -> np.ndarray:
        """Return the ascending indices of the newest history frame of each window with no gap or bad frame.

        `split`, narrowed to `period`, contains the whole window in training, its targets in validation, and
        its start in testing. The start frame must be valid even if `history` is 0.
        """
        inside = self.mask_period(self.periods[split]) & (self.mask_period(period) if period else True)
        start = np.arange(lookback := max(history - 1, 0), len(self.times) - leads)
        first, last = start - lookback, start + leads
        breaks = np.cumsum(~self.valid_steps)
        # Periods are intervals, so it suffices to test the two ends.
        ends = {"train": (first, last), "validation": (start + min(leads, 1), last), "test": (start, start)}
        usable = self.valid_frames[first] & (breaks[first] == breaks[last])
        if split == "test":  # targets may extend beyond the test period, but not into the training period
            training_counts = np.cumsum(self.mask_period(self.periods["train"]))
            usable &= training_counts[last] == training_counts[start]
        return start[usable & inside[ends[split][0]] & inside[ends[split][1]]]
