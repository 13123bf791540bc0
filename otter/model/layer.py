"""The transformer layer, and a stage of layers at one resolution."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otter.config.run import ModelSettings
from otter.model.attention import WindowAttention
from otter.model.randomness import Dropout, RandomState


class Layer(nn.Module):
    def __init__(self, model: ModelSettings, attention: WindowAttention, index: int) -> None:
        super().__init__()
        self.attention, self.index, self.gated = attention, index, model.ffn == "swiglu"
        self.tokens = attention.grid[0] * attention.grid[1]
        self.norm1 = nn.LayerNorm(model.width)
        self.qkv = nn.Linear(model.width, 3 * model.width, bias=False)
        self.out = nn.Linear(model.width, model.width)
        self.norm2 = nn.LayerNorm(model.width)
        self.ffn_in = nn.Linear(model.width, (1 + self.gated) * model.hidden_width)  # gate rows come first
        self.ffn_out = nn.Linear(model.hidden_width, model.width)
        # The fused backward pass bypasses autograd's hooks. It calls this after each use of the matrices.
        self.after_backward: Callable[[], None] = lambda: None
        self.modulation = None
        if model.noise_channels:  # zero-initialised, so that fine-tuning starts from the parent's function
            self.modulation = nn.Parameter(torch.zeros(4 * model.width, model.noise_channels))

    def modulate_norms(self, noise: Tensor) -> Tensor:
        """Return AdaLN's (B, 4, D): each sample's weight and bias for norm1, then for norm2."""
        assert self.modulation is not None
        scale, shift = F.linear(noise, self.modulation).float().view(len(noise), 2, 2, -1).unbind(2)
        weight = torch.stack([self.norm1.weight, self.norm2.weight]) * (1 + scale)
        bias = torch.stack([self.norm1.bias, self.norm2.bias]) * (1 + scale) + shift
        return torch.stack([weight, bias], dim=2).flatten(1, 2)

    def forward(self, x: Tensor, call: "LayerCall") -> Tensor:
        """Map float32 (B, N, D) to the same shape and dtype."""
        mixed = self.out(self.attention(self._apply_norm(x, 0, call.norms), self.qkv))
        x = torch.add(x, call.attention_dropout(mixed), alpha=call.scale / (1 - call.attention_dropout.rate))
        normed = self._apply_norm(x, 1, call.norms)
        if self.gated:
            halves = zip(self.ffn_in.weight.chunk(2), self.ffn_in.bias.chunk(2))
            gate, value = (F.linear(normed, weight, bias) for weight, bias in halves)
            hidden = F.silu(gate) * value
        else:
            hidden = F.gelu(self.ffn_in(normed))
        # The dropout scale is applied to the weight, which is smaller than the activations.
        weight = self.ffn_out.weight / (1 - call.ffn_dropout.rate)
        return torch.add(x, F.linear(call.ffn_dropout(hidden), weight, self.ffn_out.bias), alpha=call.scale)

    def _apply_norm(self, x: Tensor, index: int, norms: Tensor | None) -> Tensor:
        if norms is None:
            return (self.norm1, self.norm2)[index](x)
        return F.layer_norm(x, x.shape[-1:]) * norms[:, None, 2 * index] + norms[:, None, 2 * index + 1]


class LayerCall(NamedTuple):
    """The arguments of one pass through a layer that DropPath did not skip."""

    layer: Layer
    scale: float  # of both residual branches
    attention_dropout: Dropout
    ffn_dropout: Dropout
    norms: Tensor | None  # from `Layer.modulate_norms`


def run_eager(x: Tensor, calls: Sequence[LayerCall], dtype: torch.dtype) -> Tensor:
    x = x.float()
    for call in calls:
        x = call.layer(x, call)
    return x.to(dtype)


class Stage(nn.Module):
    """Layers that alternate between unshifted and shifted windows. `otter.kernels` replaces `run`."""

    def __init__(self, model: ModelSettings, grid: tuple[int, int], window: int, indices: range) -> None:
        super().__init__()
        self.model = model
        attentions = [WindowAttention(model, grid, window, shifted) for shifted in (False, True)]
        self.layers = nn.ModuleList(Layer(model, attentions[index % 2], index) for index in indices)
        self.run: Callable[[Tensor, Sequence[LayerCall], torch.dtype], Tensor] = run_eager

    def select_layers(self, state: RandomState | None) -> list[Layer]:
        layers, rate = [layer for layer in self.layers if isinstance(layer, Layer)], self.model.drop_path
        return [layer for layer in layers if state is None or state.keeps_layer(rate, layer.index)]

    def forward(
        self, x: Tensor, state: RandomState | None, noise: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Map (B, N, D) to the same shape in `dtype`, summed in float32. Deterministic if `state` is None."""
        calls = [self.create_call(layer, x, state, noise) for layer in self.select_layers(state)]
        return self.run(x.contiguous(), calls, dtype) if calls else x.to(dtype)

    def create_call(
        self, layer: Layer, x: Tensor, state: RandomState | None, noise: Tensor | None
    ) -> LayerCall:
        if state is None:
            return LayerCall(layer, 1.0, Dropout(0.0, 0, x), Dropout(0.0, 0, x), None)
        scale = 1.0 if state.group is None else 1 / (1 - self.model.drop_path)
        rate, index = self.model.dropout, layer.index
        first, second = (state.create_dropout(rate, index, site) for site in ("attention", "ffn"))
        return LayerCall(layer, scale, first, second, None if noise is None else layer.modulate_norms(noise))
