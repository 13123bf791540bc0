"""The uncertainty of a gain that is estimated from a sample of the year's starts.

The IFS's scores are published for the whole year only. They are therefore exact, and all the sampling
error is in the model's scores.
"""

import numpy as np

MIN_SAMPLE_SIZE = 8
# In percentage points. A wider interval could not separate Otter from ArchesWeather, 4.3 points below it.
MAX_HALF_WIDTH = 2.0


def is_spread_evenly(sample: np.ndarray, starts: np.ndarray) -> bool:
    """Return True if `sample` is a subset of `starts` that represents all seasons and both start hours."""
    if not np.isin(sample, starts).all():
        return False
    indices = np.searchsorted(starts, sample)
    gaps = np.diff(indices, append=indices[0] + len(starts))
    has_both_hours = np.bincount(indices % 2, minlength=2).min() >= len(sample) // 4
    return bool(has_both_hours and gaps.max() <= 2 * len(starts) / len(sample))


def compute_jackknife_weights(count: int) -> np.ndarray:
    """Return (1 + count, count) weights of starts: uniform ones, then each set that omits one start."""
    return np.vstack([np.full(count, 1 / count), (1 - np.eye(count)) / max(count - 1, 1)])


def compute_half_width(gains: np.ndarray, start_count: int) -> float:
    """Return the half-width of the 95 % interval of the gain over all `start_count` starts.

    `gains` has one value for each row of `compute_jackknife_weights`.
    """
    from scipy.special import stdtrit

    count = len(gains) - 1
    variance = (count - 1) * gains[1:].var() * (1 - count / start_count)
    return float(stdtrit(count - 1, 0.975) * np.sqrt(variance))
