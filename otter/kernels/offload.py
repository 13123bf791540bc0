"""Run a U-Net's eager passes on Apple's GPU. This has not been tried on a Mac.

That GPU has no float64, which times and scores need. The weights, the optimiser and all else therefore stay
on the CPU, which shares the GPU's memory, and autograd copies the gradients back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.func import functional_call

from otter.model.layer import Layer
from otter.model.randomness import RandomState
from otter.model.unet import UNet

MIN_WIDTH = 256  # narrower layers are too small to offset a GPU's launches
WEIGHT_COPIES = 3  # the CPU's and the GPU's, and as much again for activations


@dataclass(frozen=True)
class _OffloadedState(RandomState):
    def generate_noise(self, channel_count: int) -> Tensor:
        """Generate it on the CPU, since it needs float64."""
        host_state = RandomState(**vars(replace(self, samples=self.samples.cpu())))
        return host_state.generate_noise(channel_count).to(self.samples.device)


class OffloadedForward:
    """Replace the `forward` of `network`, whose inputs, outputs and parameters are on the CPU."""

    def __init__(self, network: UNet, device: torch.device) -> None:
        self.network, self.device, self.is_running = network, device, False
        self.forward = network.forward
        self.buffers = {name: buffer.to(device) for name, buffer in network.named_buffers()}
        self.weights: dict[str, Tensor] | None = None  # for passes without gradients

    def refresh_weights(self, layers: Sequence[Layer] | None = None) -> None:
        self.weights = None

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: weight.to(self.device) for name, weight in self.network.named_parameters()}

    def __call__(self, x: Tensor, state: RandomState | None = None) -> Tensor:
        if self.is_running:  # `functional_call` calls the network again
            return self.forward(x, state)
        if torch.is_grad_enabled():
            weights = self._copy_weights()
        else:
            weights = self.weights = self.weights or self._copy_weights()
        state = state and _OffloadedState(**vars(replace(state, samples=state.samples.to(self.device))))
        self.is_running = True
        try:
            return functional_call(self.network, (weights, self.buffers), (x.to(self.device), state)).cpu()
        finally:
            self.is_running = False
