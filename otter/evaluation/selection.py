"""Select a subset of starts or trajectories. The planner uses it too, so it does not import torch."""

import numpy as np


def select_evenly(values: np.ndarray, max_count: int | None) -> np.ndarray:
    count = min(max_count or len(values), len(values))
    return values[np.linspace(0, len(values) - 1, count).round().astype(int)]
