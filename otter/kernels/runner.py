"""Fused `run_eager`: a stage's layers as kernels and matmuls, forward and backward.

A whole stage is one autograd function, so that each residual sum fuses with the following norm. Parameter
gradients bypass autograd and are accumulated directly in `.grad`, which must exist. The kernels are in
`stage.py` (GPU) and `cpu/kernels.py` (CPU).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from otter.kernels.matmul import Matmul
from otter.kernels.operands import Affine, Branch, Rows, SavedNorm, Stream, skip_view_tracking
from otter.model.attention import WindowAttention
from otter.model.layer import Layer, LayerCall, Stage
from otter.model.unet import UNet

SAVED_PER_LAYER = 20  # tensors saved for the backward pass: 8, then 3 for the input of each matmul


class RefreshWeights(Protocol):
    def __call__(self, layers: Sequence[Layer] | None = None) -> None:
        """Update the low-precision copies of the weights of `layers`, or of all layers."""


class FusedLayer(NamedTuple):
    qkv: Matmul
    out: Matmul
    ffn_in: Matmul
    ffn_out: Matmul


def _get_affine(call: LayerCall, norm_index: int, norms: Tensor | None, gradient: bool = False) -> Affine:
    if norms is not None:
        return Affine(norms[:, 2 * norm_index], norms[:, 2 * norm_index + 1])
    norm = call.layer.norm2 if norm_index else call.layer.norm1
    if gradient:
        return Affine(_get_gradient(norm.weight), _get_gradient(norm.bias))
    return Affine(norm.weight, norm.bias)


def _get_gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def _get_attn_branch(call: LayerCall) -> Branch:
    return Branch(call.scale / (1 - call.attention_dropout.rate), call.attention_dropout, call.layer.out.bias)


def _get_ffn_branch(call: LayerCall) -> Branch:
    return Branch(call.scale, None, call.layer.ffn_out.bias)


class Kernels(Protocol):
    """With `save`, a kernel also returns tensors that only its backward pass reads."""

    def create_matmul(self, linear: nn.Linear) -> Matmul: ...

    def create_rows(self, x: Tensor) -> Rows:
        """Wrap `x` as a matmul operand."""

    def add_norm(
        self, stream: Stream, affine: Affine | None, save: bool, dtype: torch.dtype = torch.float32
    ) -> tuple[Stream, Rows, Tensor | None, Tensor | None]:
        """Return `stream` with its branches added or still pending, its norm, and two tensors to save."""

    def add_norm_backward(
        self, d_sum: Tensor, norm: SavedNorm | None, branch: Branch | None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Rows]:
        """Return the gradients of the stream before `norm`, and of the `branch` that was added there."""

    def attention_forward(
        self, x: Tensor, normed: Rows, qkv: Matmul, windows: WindowAttention, save: bool
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """Return Q, K and V to save, the attention output (B * N, D), and the softmax state to save."""

    def attention_backward(
        self, qkv: Tensor, context: Tensor, softmax: Tensor, d_context: Tensor, windows: WindowAttention
    ) -> Tensor:
        """Return the gradient of the QKV matmul's output."""

    def activation_forward(
        self, x: Tensor, normed: Rows, ffn_in: Matmul, call: LayerCall, save: bool
    ) -> tuple[Tensor | None, Rows]:
        """Return the pre-activation to save, and the activation after dropout."""

    def activation_backward(
        self, projected: Tensor, d_hidden: Tensor, d_bias: Tensor, call: LayerCall
    ) -> Rows:
        """Return the gradient of `projected`, and add its sum over tokens to `d_bias`."""


@dataclass(frozen=True)
class StageRunner:
    layers: dict[Layer, FusedLayer]
    kernels: Kernels

    def __call__(self, x: Tensor, calls: Sequence[LayerCall], dtype: torch.dtype) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            if not torch.is_grad_enabled():
                return self.forward(x, calls, dtype, None)
            return _StageFunction.apply(self, calls, dtype, x, *(call.norms for call in calls))

    @skip_view_tracking()
    def forward(
        self, x: Tensor, calls: Sequence[LayerCall], dtype: torch.dtype, saved: list[Tensor | None] | None
    ) -> Tensor:
        kernels, save, stream = self.kernels, saved is not None, Stream(x)
        for call in calls:
            layer, fused = call.layer, self.layers[call.layer]
            stream, normed1, *norm1 = kernels.add_norm(stream, _get_affine(call, 0, call.norms), save)
            qkv, context, softmax = kernels.attention_forward(x, normed1, fused.qkv, layer.attention, save)
            mixed = kernels.create_rows(context)
            stream = Stream(stream.x, (fused.out.forward(mixed), _get_attn_branch(call)))
            stream, normed2, *norm2 = kernels.add_norm(stream, _get_affine(call, 1, call.norms), save)
            projected, hidden = kernels.activation_forward(x, normed2, fused.ffn_in, call, save)
            stream = stream._replace(ffn=(fused.ffn_out.forward(hidden), _get_ffn_branch(call)))
            if saved is not None:
                saved += [*norm1, qkv, context, softmax, *norm2, projected]
                for rows in (normed1, mixed, normed2, hidden):
                    saved += rows.select_saved()
            del normed1, qkv, context, mixed, normed2, projected, hidden
        return kernels.add_norm(stream, None, save, dtype)[0].x

    @skip_view_tracking()
    def backward(
        self, dx: Tensor, calls: Sequence[LayerCall], dtype: torch.dtype, saved: list[Tensor]
    ) -> list[Tensor | None]:
        kernels, norm = self.kernels, None
        d_norms = [None if call.norms is None else torch.zeros_like(call.norms) for call in calls]
        for call, d_layer_norms in zip(reversed(calls), reversed(d_norms)):
            layer, fused = call.layer, self.layers[call.layer]
            x_hat1, rstd1, qkv, context, softmax, x_hat2, rstd2, projected, *inputs = saved[-SAVED_PER_LAYER:]
            normed1, mixed, normed2, hidden = map(Rows._make, batched(inputs, 3))
            del saved[-SAVED_PER_LAYER:]
            dx, d_addend = kernels.add_norm_backward(dx, norm, _get_ffn_branch(call))
            d_hidden = fused.ffn_out.backward(hidden, d_addend)
            d_bias = _get_gradient(layer.ffn_in.bias)
            d_projected = kernels.activation_backward(projected, d_hidden, d_bias, call)
            d_normed = fused.ffn_in.backward(normed2, d_projected)
            del d_hidden, d_projected
            affines = _get_affine(call, 1, call.norms), _get_affine(call, 1, d_layer_norms, True)
            norm = (d_normed, x_hat2, rstd2, *affines)
            dx, d_addend = kernels.add_norm_backward(dx, norm, _get_attn_branch(call))
            d_context = fused.out.backward(mixed, d_addend)
            d_qkv = kernels.attention_backward(qkv, context, softmax, d_context, layer.attention)
            del d_context
            d_normed = fused.qkv.backward(normed1, kernels.create_rows(d_qkv))
            del d_qkv
            affines = _get_affine(call, 0, call.norms), _get_affine(call, 0, d_layer_norms, True)
            norm = (d_normed, x_hat1, rstd1, *affines)
            layer.after_backward()  # the gradients of its four matrices are complete
        return [kernels.add_norm_backward(dx, norm, None, dtype)[0], *d_norms]


class _StageFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, runner: StageRunner, calls: Sequence[LayerCall], dtype: torch.dtype, x: Tensor, *norms: Any
    ) -> Tensor:
        saved: list[Tensor | None] = []
        ctx.runner, ctx.calls, ctx.dtype = runner, calls, x.dtype
        x = runner.forward(x, calls, dtype, saved)
        ctx.save_for_backward(*saved)
        return x

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.runner.backward(dx.contiguous(), ctx.calls, ctx.dtype, list(ctx.saved_tensors))
        return None, None, None, *gradients


def install_kernels(network: UNet, kernels: Kernels) -> RefreshWeights:
    """Make the stages of `network` run on `kernels`. Return a function that refreshes the weight copies."""
    fused_layers = {
        layer: FusedLayer(*(kernels.create_matmul(getattr(layer, name)) for name in FusedLayer._fields))
        for layer in network.select_layers()
    }
    runner = StageRunner(fused_layers, kernels)
    for stage in network.stages:
        assert isinstance(stage, Stage)
        stage.run = runner

    @torch.no_grad()
    def refresh_weights(layers: Sequence[Layer] | None = None) -> None:
        selected = fused_layers if layers is None else layers
        if matmuls := [matmul for layer in selected for matmul in fused_layers[layer]]:
            matmuls[0].refresh_weights(matmuls)

    refresh_weights()
    return refresh_weights
