"""Random fields of a preset's size. The duration of a step does not depend on the values."""

import numpy as np
import torch

from otter.core.batch import Batch
from otter.core.task import Channel, Statistics, Task


def create_synthetic_task(shape: tuple[int, int], channels: int, statics: int) -> tuple[Task, Statistics]:
    task = Task(
        channels=tuple(Channel(variable="field", level=level + 1, units="1") for level in range(channels)),
        statics=tuple(f"static_{index}" for index in range(statics)),
        latitude=tuple(np.linspace(-90, 90, shape[0])),
        longitude=tuple(np.linspace(0, 360, shape[1], endpoint=False)),
        step_hours=6,
    )
    ones = np.ones(channels)
    return task, Statistics(0 * ones, ones, ones, np.zeros(statics), np.ones(statics))


def create_random_batch(task: Task, samples: int, history: int, leads: int, device: torch.device) -> Batch:
    frames = torch.randn(samples, history + leads, len(task.channels), *task.shape, device=device)
    static = torch.randn(samples, len(task.statics), *task.shape, device=device)
    hours = 350_000 + 6 * torch.arange(samples, dtype=torch.float64, device=device)
    return Batch(frames[:, :history], static, hours, frames[:, history:])
