"""The calendar of a climatology. Regridding needs its size, and must not depend on its formula."""

import numpy as np

DAYS = 366


def get_hours(times: np.ndarray) -> np.ndarray:
    return times.astype("datetime64[h]").astype(np.int64) % 24


def get_day_indices(times: np.ndarray) -> np.ndarray:
    return (times.astype("datetime64[D]") - times.astype("datetime64[Y]")).astype(np.int64)


def spans_year(times: np.ndarray) -> bool:
    return bool(times[-1] - times[0] >= np.timedelta64(364, "D"))


def count_climatology_frames(times: np.ndarray) -> int:
    """Return an upper bound on the number of frames in the climatology of `times`."""
    return len(np.unique(get_hours(times))) * (DAYS if spans_year(times) else 1)
