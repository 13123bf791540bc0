"""The mean and standard deviation for each hour of day and day of year, as WeatherBench 2 defines them.

Each day is the mean over the years and over a 61-day window with triangular weights, wrapped at the year's
end; a year without a day 366 counts its day 365 twice. Data that does not cover all seasons gets one
mean for each hour of day.
"""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from otter.core.task import Task
from otter.data.calendar import DAYS, get_day_indices, get_hours, spans_year
from otter.data.store import FrameArray, check_free_space, create_store, write_arrays
from otter.runtime.files import write_atomically

DEVIATION_NAME = "climatology_std"  # of both the store and its array
MAX_YEARS = 30  # the last years of the training period: 1990-2019 for the paper, as in WeatherBench 2
OFFSETS = np.arange(-29, 30)  # in days; the window's two end days have weight 0
WEIGHTS = 30 - np.abs(OFFSETS)


def find_climatology_frames(calendar: dict[str, Any], times: np.ndarray) -> np.ndarray:
    """Return the frame index for each of `times`. An hour that is not in `calendar` maps to the nearest."""
    distance = np.abs((get_hours(times)[:, None] - np.array(calendar["hours"]) + 12) % 24 - 12)
    return distance.argmin(1) * calendar["days"] + get_day_indices(times) % calendar["days"]


@dataclass(frozen=True)
class _Powers:
    """Frames (2, C, H, W): the difference from `origin`, and its square. Their means give the variance."""

    state: FrameArray
    origin: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, *self.state.shape

    @property
    def frame_bytes(self) -> int:
        return 2 * self.state.frame_bytes

    def read(self, frames: np.ndarray) -> np.ndarray:
        powers = np.empty((2, len(frames), *self.state.shape), np.float32)
        self.state.read(frames, powers[0])
        np.square(np.subtract(powers[0], self.origin, out=powers[0]), out=powers[1])
        return powers.swapaxes(0, 1)


def write_climatology(
    path: Path,
    state: FrameArray,
    task: Task,
    times: np.ndarray,
    frames: np.ndarray,
    threads: int,
    deviation: bool = False,
) -> dict[str, Any]:
    """Write the mean of `frames` of `state`, or their standard `deviation`, and return its calendar."""
    years = times[frames].astype("datetime64[Y]")
    frames = frames[years > years[-1] - np.timedelta64(MAX_YEARS, "Y")]
    hours, days = get_hours(times[frames]), get_day_indices(times[frames])
    ends_short_year = (days == 364) & (get_day_indices(times[frames] + np.timedelta64(1, "D")) == 0)
    unique_hours = np.unique(hours).tolist()
    by_day = [
        [frames[(hours == hour) & ((days == day) | (ends_short_year & (day == 365)))] for day in range(DAYS)]
        for hour in unique_hours
    ]
    counts = np.array([[len(group) for group in groups] for groups in by_day])
    windows = (np.arange(DAYS)[:, None] + OFFSETS) % DAYS
    seasonal = spans_year(times[frames]) and counts[:, windows].any(2).all()
    day_count = DAYS if seasonal else 1
    total = len(unique_hours) * day_count
    check_free_space(path.parent, total * state.frame_bytes, "The climatology")
    coordinates = {"hour": np.repeat(unique_hours, day_count)}
    if seasonal:
        coordinates["dayofyear"] = np.tile(np.arange(1, DAYS + 1), len(unique_hours))
    channel_means, name = [], DEVIATION_NAME if deviation else "climatology"
    with write_atomically(path) as temporary_path, ThreadPoolExecutor(threads) as pool:
        output = create_store(temporary_path, name, task, "slot", coordinates)
        source = _Powers(state, state.read(frames[-1:])[0]) if deviation else state
        if seasonal:
            means = (mean for groups in by_day for mean in _smooth_days(source, groups, pool, threads))
        else:
            means = (_compute_mean(source, frames[hours == hour], pool, threads) for hour in unique_hours)
        if deviation:
            means = (np.sqrt((square - mean**2).clip(0)) for mean, square in means)
        for slot, mean in enumerate(tqdm(means, "Climatology", total, unit="frame", delay=5, mininterval=5)):
            output.write(slot, mean)
            channel_means.append(mean.astype(np.float32).mean((1, 2), float))
        write_arrays(path.with_suffix(".npz"), {}, means=channel_means)
    first, last = (str(times[frame]) for frame in frames[[0, -1]])
    return {"hours": unique_hours, "days": day_count, "first": first, "last": last}


def _compute_mean(data: FrameArray | _Powers, frames: np.ndarray, pool: Executor, threads: int) -> np.ndarray:
    """Average `frames` (0 if empty). The float64 sum is in order, so it does not depend on `threads`."""
    total = np.zeros(data.shape)
    group_size = threads * max(1, 2**22 // data.frame_bytes)
    for first in range(0, len(frames), group_size):
        for chunk in pool.map(data.read, np.array_split(frames[first : first + group_size], threads)):
            for frame in chunk:
                total += frame
    return total / max(1, len(frames))


def _smooth_days(
    state: FrameArray | _Powers, by_day: list[np.ndarray], pool: Executor, threads: int
) -> Iterator[np.ndarray]:
    """Yield the windowed mean of one hour for all 366 days. Only one window of daily means is in memory."""
    ring = np.zeros((len(OFFSETS), *state.shape), np.float32)
    counts = np.array([len(frames) for frames in by_day])
    base = _compute_mean(state, max(by_day, key=len), pool, threads)  # float32 then rounds only anomalies
    for newest in range(OFFSETS[0], DAYS + OFFSETS[-1]):
        ring[newest % len(ring)] = _compute_mean(state, by_day[newest % DAYS], pool, threads) - base
        if newest >= OFFSETS[-1]:
            window = newest - OFFSETS[-1] + OFFSETS
            weights = np.empty(len(ring), np.float32)
            weights[window % len(ring)] = WEIGHTS * counts[window % DAYS] / (WEIGHTS @ counts[window % DAYS])
            yield base + np.tensordot(weights, ring, 1)
