"""A network with its task and statistics: normalisation and autoregressive rollout."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from otter.config.run import ModelSettings
from otter.core.batch import Batch
from otter.core.task import Statistics, Task
from otter.model.custom_network import CustomNetwork
from otter.model.encoding import Clock, compute_fourier_features, compute_token_harmonics
from otter.model.randomness import RandomState
from otter.model.tiling import Tiling
from otter.model.unet import UNet

# Added to a sample's mean square, in z-scores. It is below float32's resolution unless the RMS is under 1e-6.
RMS_EPSILON = 1e-20


def _build_unet(model: ModelSettings, task: Task, inputs: int) -> UNet:
    tiling = Tiling.from_settings(model, task.shape)
    degree, to_poles = model.harmonics_degree, model.harmonics_rows == "poles"
    harmonics = None
    if model.fourier_position:
        harmonics = compute_fourier_features(tiling, *model.fourier_position)
    elif degree is not None:
        harmonics = compute_token_harmonics(task, tiling, degree, to_poles)
    return UNet(model, tiling, inputs, len(task.channels), harmonics)


class Forecaster(nn.Module):
    mean: Tensor
    std: Tensor
    static_mean: Tensor
    static_std: Tensor
    increment: Tensor  # the std of the change over one step, in z-scores

    def __init__(
        self, model: ModelSettings, task: Task, statistics: Statistics, seasons: bool = True
    ) -> None:
        super().__init__()
        self.model, self.task, self.statistics, self.seasons = model, task, statistics, seasons
        self.clock = Clock(model, task, seasons)
        self.spread_factors: Tensor | None = None  # (K, C), for a calibrated ensemble
        input_count = model.history * len(task.channels) + len(task.statics) + self.clock.channels
        self.network: UNet | CustomNetwork
        if model.network:
            network = CustomNetwork(model, input_count, len(task.channels), task.shape)
            self.network = network.to(self.clock.frequencies.device)
        else:
            self.network = _build_unet(model, task, input_count)
        moments = {name: getattr(statistics, name) for name in ("mean", "std", "static_mean", "static_std")}
        # The true ratio is at most 2, but a constant field is stored with an increment_std of 1.
        moments["increment"] = np.minimum(statistics.increment_std / statistics.std, 2)
        if model.reversible_normalisation:  # z-scores are then proportional to the physical values
            moments["mean"] = np.zeros_like(statistics.mean)
        for name, values in moments.items():
            moment = torch.tensor(np.asarray(values), dtype=torch.float32)
            self.register_buffer(name, moment[:, None, None], persistent=False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def normalise(self, fields: Tensor) -> Tensor:
        return (fields - self.mean).div_(self.std)

    def denormalise(self, z_scores: Tensor) -> Tensor:
        return torch.addcmul(self.mean, z_scores, self.std)

    def calibrate_member(self, member: Tensor, auxiliary: Tensor, lead: int) -> Tensor:
        """Combine two independent members (..., C, H, W) into one whose spread is scaled for `lead`.

        With weights a and 1 - a, the variance grows by a^2 + (1 - a)^2. Scaling about the ensemble mean
        would cost half as much, but it makes the members dependent, which biases the fair CRPS low.
        """
        assert self.spread_factors is not None
        factor = self.spread_factors[min(lead, len(self.spread_factors) - 1), :, None, None]
        return torch.lerp(auxiliary, member, (1 + (2 * factor**2 - 1).clamp(min=0).sqrt()) / 2)

    def rollout(
        self, batch: Batch, leads: int, random_state: RandomState | None = None, recompute: int = 0
    ) -> Iterator[Tensor]:
        """Yield (B, M, C, H, W) z-scores for each lead. `random_state` has B * M samples; without it M is 1.

        The first `recompute` steps save no activations, and are recomputed in the backward pass.
        """
        sample_count = len(batch.history)
        members = 1 if random_state is None else len(random_state.samples) // sample_count
        history = self.normalise(batch.history[:, -self.model.history :])
        static, hours = (batch.static - self.static_mean) / self.static_std, batch.hours
        if members > 1:
            history, static, hours = (x.repeat_interleave(members, dim=0) for x in (history, static, hours))
        frames = history.unbind(1)
        if self.network.training != (is_training := random_state is not None and torch.is_grad_enabled()):
            self.network.train(is_training)
        for lead in range(leads):
            lead_state = replace(random_state, lead=lead) if random_state else None
            inputs: tuple[Any, ...] = (static, hours + lead * self.task.step_hours, lead_state, *frames)
            if lead < recompute:
                frame = checkpoint(self._step, *inputs, use_reentrant=False, context_fn=self._create_contexts)
            else:
                frame = self._step(*inputs)
            frames = (*frames[1:], frame)
            yield frame.unflatten(0, (sample_count, members))

    def _create_contexts(self) -> tuple[Any, Any]:
        """Return the context managers of a step and of its recomputation."""
        net = self.network
        return nullcontext(), net.preserve_buffers() if isinstance(net, CustomNetwork) else nullcontext()

    def _step(self, static: Tensor, hours: Tensor, state: RandomState | None, *frames: Tensor) -> Tensor:
        newest, scale = frames[-1], None
        if self.model.reversible_normalisation:
            mean_squares = torch.stack([frame.square().mean((2, 3), keepdim=True) for frame in frames])
            scale = (mean_squares.mean(0) + RMS_EPSILON).sqrt()  # (B, C, 1, 1)
            frames = tuple(frame / scale for frame in frames)
        time, earlier = self.clock(hours).expand(-1, -1, *self.task.shape), frames[:-1]
        if self.model.history_differences:
            earlier = tuple((after - before) / self.increment for before, after in pairwise(frames))
        change = self.network(torch.cat([*earlier, frames[-1], static, time], dim=1), state)
        if self.model.scaled_output:
            scale = self.increment if scale is None else scale * self.increment
        return newest + change if scale is None else torch.addcmul(newest, change, scale)
