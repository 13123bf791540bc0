"""The weighted RMSE or MAE, the fair CRPS or a custom loss, in z-score units."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from otter.config.code import CodeReference
from otter.config.run import TrainingSettings
from otter.core.task import Task
from otter.model.custom_network import validate_output
from otter.model.file_reads import record_reads
from otter.model.user_code import load_definition, wrap_user_errors

# The derivative of sqrt is infinite at zero. An RMSE of 1e-10 is far below float32's resolution of a z-score.
MIN_MSE = 1e-20


def compute_channel_weights(task: Task, training: TrainingSettings) -> Tensor:
    """Return (C,). An upper-air variable's weight is split over its levels in proportion to pressure."""
    pressures: Counter[str] = Counter()
    for channel in task.channels:
        pressures[channel.variable] += channel.level or 0
    weights = []
    for variable, level in ((channel.variable, channel.level) for channel in task.channels):
        total = training.variable_weights.get(variable, 1 if level else training.surface_weight)
        weights.append(total * (level / pressures[variable] if level else 1))
    return torch.tensor(weights, dtype=torch.float32)


def compute_fair_crps(forecast: Tensor, truth: Tensor) -> Tensor:
    """Return the pointwise CRPS (B, ...) of `forecast` (B, M, ...) against `truth` (B, ...)."""
    members = forecast.unbind(1)
    error = sum((member - truth).abs() for member in members)
    spread = sum((a - b).abs() for index, a in enumerate(members) for b in members[:index])
    assert isinstance(error, Tensor)
    return (error - spread / (len(members) - 1)) / len(members)


class Loss:
    def __init__(self, task: Task, training: TrainingSettings, device: torch.device) -> None:
        self.kind = kind = training.loss
        self.custom_function: Any = load_definition(kind) if isinstance(kind, CodeReference) else None
        self.channel_weights = compute_channel_weights(task, training).to(device)
        self.area_weights = torch.tensor(task.area_weights, dtype=torch.float32, device=device)

    def __call__(self, forecast: Tensor, truth: Tensor) -> Tensor:
        """Return the loss of `forecast` (B, M, C, H, W) against `truth` (B, C, H, W), summed over B."""
        if isinstance(self.kind, CodeReference):
            title, function, shape = self.kind.title, self.custom_function, tuple(truth.shape)
            action = f"{title}(forecast {tuple(forecast.shape)}, truth {shape})"
            with wrap_user_errors(action, function), record_reads(self.kind):
                fields = function(forecast.clone(), truth)  # the rollout continues from `forecast`
            per_channel = self._average_area(validate_output(fields, shape, "(B, C, H, W)", title, function))
        elif self.kind == "crps":
            per_channel = self._average_area(compute_fair_crps(forecast, truth))
        elif self.kind == "mae":
            per_channel = self._average_area((forecast.squeeze(1) - truth).abs())
        else:
            per_channel = self._average_area((forecast.squeeze(1) - truth).square()).clamp(min=MIN_MSE).sqrt()
        return (per_channel * self.channel_weights).sum()

    def _average_area(self, fields: Tensor) -> Tensor:
        return (fields.mean(-1) * self.area_weights).mean(-1)
