"""Moments of each frame in float64, and their exact merge into the statistics of a period."""

import numpy as np

from otter.core.task import Statistics

CONSTANT_TOLERANCE = 1e-6  # a std / |mean| up to this is float32 rounding error: the field is constant


def compute_moments(frame: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """Return the spatial mean and variance (2, C) of `frame` (C, H, W), or of `frame - previous`."""
    moments = np.empty((2, len(frame)))
    group_size = max(1, 2**16 // max(1, frame.shape[1] * frame.shape[2]))  # channels that fit the CPU cache
    for first in range(0, len(frame), group_size):
        channels = slice(first, first + group_size)
        values = frame[channels].astype(np.float64)
        if previous is not None:
            values -= previous[channels]
        values = values.reshape(len(values), -1)
        moments[0, channels] = values.mean(1)
        values -= moments[0, channels, None]
        moments[1, channels] = np.einsum("ij,ij->i", values, values) / values.shape[1]
    return moments


def _merge_moments(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge (N, 2, C) into mean and std. Total variance = mean of the variances + variance of the means."""
    return moments[:, 0].mean(0), np.sqrt(moments[:, 1].mean(0) + moments[:, 0].var(0))


def _sanitise_std(std: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.where(std > CONSTANT_TOLERANCE * np.abs(mean), std, 1.0)


def merge_statistics(states: np.ndarray, increments: np.ndarray, statics: np.ndarray) -> Statistics:
    """Merge the moments of frames, of steps and of static fields. A constant field gets a std of 1."""
    (mean, std), (static_mean, static_std) = _merge_moments(states), _merge_moments(statics)
    std, increment_std = _sanitise_std(std, mean), _sanitise_std(_merge_moments(increments)[1], mean)
    return Statistics(mean, std, increment_std, static_mean, _sanitise_std(static_std, static_mean))
