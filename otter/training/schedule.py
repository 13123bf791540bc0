"""The learning rate, rollout length and samples as pure functions of the step, so that resuming is exact."""

import logging
import math
from functools import lru_cache

import numpy as np

from otter.config.run import ParameterGroup, TrainingSettings, fit_warmup

logger = logging.getLogger(__name__)


@lru_cache(maxsize=2)
def _shuffle_windows(seed: int, epoch: int, windows: int) -> np.ndarray:
    # NumPy guarantees RandomState's stream across versions, so an upgrade cannot reorder a running job.
    return np.random.RandomState([seed, epoch]).permutation(windows)


class Schedule:
    """Steps count from 0. `windows` is the number of training samples."""

    def __init__(self, training: TrainingSettings, windows: int) -> None:
        self.training, self.windows = training, windows
        self.steps = training.length.count_steps(windows, training.batch)

    def log_shortened_warmups(self) -> None:
        groups = {"training": self.training, "training.noise_branch": self.training.noise_branch}
        for name, group in groups.items():
            if group and (warmup := fit_warmup(group.warmup_steps, self.steps)) != group.warmup_steps:
                message = "%s.warmup_steps (%d) is over 2/3 of the run's %d steps, so it is reduced to %d."
                logger.warning(message, name, group.warmup_steps, self.steps, warmup)

    def get_learning_rate(self, step: int, group: ParameterGroup | None = None) -> float:
        """Return the rate of `group`, or of the backbone. A peak below the final rate does not decay."""
        settings = group or self.training
        peak, warmup = settings.learning_rate, fit_warmup(settings.warmup_steps, self.steps)
        final = min(peak, self.training.final_learning_rate)
        if step < warmup:
            return peak * (step + 1) / warmup
        progress = (step - warmup) / max(1, self.steps - warmup - 1)
        if self.training.decay == "late":
            return final + (peak - final) * min(1, 2 * (1 - progress))
        return final + (peak - final) * (1 + math.cos(math.pi * progress)) / 2

    def get_lead_count(self, step: int) -> int:
        """Rollout lengths divide the steps equally, unless `rollout_from` sets the fraction of the first."""
        first, last = self.training.rollout
        if self.training.rollout_from:
            initial_steps = round(self.training.rollout_from * self.steps)
            if step < initial_steps or first == last:
                return first
            return first + 1 + (step - initial_steps) * (last - first) // (self.steps - initial_steps)
        return first + step * (last - first + 1) // self.steps

    def get_sample_indices(self, step: int) -> list[int]:
        """Return the window indices of the batch at `step`. Each epoch visits every window once."""
        batch, seed = self.training.batch, self.training.seed
        positions = (divmod(index, self.windows) for index in range(step * batch, (step + 1) * batch))
        return [int(_shuffle_windows(seed, epoch, self.windows)[index]) for epoch, index in positions]

    def validates_after(self, step: int) -> bool:
        count = self.training.validations
        return (step + 1) * count // self.steps > step * count // self.steps
