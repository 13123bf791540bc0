"""A stage's CPU kernels. They work in place, to minimise memory traffic.

Only matmul operands and results are in `dtype`. The residual stream, its gradient, the norms and attention
are in float32.
"""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otter.kernels.cpu.attention import HeadLayout
from otter.kernels.cpu.matmul import CpuMatmul
from otter.kernels.cpu.processor import select_matmul_backend
from otter.kernels.int8 import Int8Matmul
from otter.kernels.matmul import Matmul
from otter.kernels.operands import Affine, Branch, Rows, SavedNorm, Stream
from otter.model.attention import WindowAttention
from otter.model.layer import LayerCall
from otter.model.randomness import Dropout, derive_odd_keys

EPSILON = 1e-5  # torch's default


@lru_cache(64)  # the backward pass needs the same keys
def _derive_keys(dropout: Dropout, row_count: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the row keys (B * N, 1) and column keys (D,). NumPy has less call overhead than torch."""
    samples = dropout.samples.numpy()
    tokens, columns = np.arange(row_count // len(samples), dtype=np.int32), np.arange(width, dtype=np.int32)
    keys = derive_odd_keys(np.concatenate(dropout.derive_seeds(samples, tokens, columns), axis=None))
    return torch.from_numpy(keys[:row_count, None]), torch.from_numpy(keys[row_count:])


def apply_dropout_(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Apply `dropout` to `x` (B * N, D) in place. Multiplying as integers avoids converting the mask."""
    if dropout is None or not dropout.rate:
        return x
    keep_mask = torch.mul(*_derive_keys(dropout, *x.shape)).ge_(dropout.threshold)
    if x.dtype == torch.float32:
        x.view(torch.int32).mul_(keep_mask)
    else:
        x.view(torch.int16).mul_(keep_mask.short())
    return x


def _accumulate_rows(total: Tensor | None, rows: Tensor) -> None:
    assert total is not None
    total += rows.sum(0)


def _norm_forward(x: Tensor, affine: Affine) -> tuple[Tensor, Tensor, Tensor]:
    """Return the norm of `x` (B, N, D), and its means and reciprocal standard deviations (B, N, 1)."""
    if affine.weight.ndim == 1:
        return torch.native_layer_norm(x, x.shape[-1:], *affine, EPSILON)
    x_hat, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], None, None, EPSILON)
    return x_hat.mul_(affine.weight[:, None]).add_(affine.bias[:, None]), mean, rstd


def _norm_backward(dy: Tensor, x: Tensor, moments: Tensor, affine: Affine, d_affine: Affine) -> Tensor:
    if affine.weight.ndim == 2:
        per_sample = zip(dy, x, moments.unbind(1), map(Affine, *affine), map(Affine, *d_affine))
        return torch.stack([_norm_backward(*sample) for sample in per_sample])
    dx, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward.default(
        dy, x, x.shape[-1:], moments[0], moments[1], *affine, (True, True, True)
    )
    d_affine.weight.add_(d_weight)
    d_affine.bias.add_(d_bias)
    return dx


@dataclass(frozen=True)
class CpuKernels:
    dtype: torch.dtype
    int8: bool = False  # whether the matmuls round their operands as a GPU's do in INT8
    layouts: dict[tuple[WindowAttention, int], HeadLayout] = field(default_factory=dict)

    def create_matmul(self, linear: nn.Linear) -> Matmul:
        return (Int8Matmul if self.int8 else CpuMatmul)(linear, self.dtype)

    def create_rows(self, x: Tensor) -> Rows:
        return Int8Matmul.quantise_rows(x) if self.int8 else Rows(x)

    def add_norm(
        self, stream: Stream, affine: Affine | None, save: bool, dtype: torch.dtype = torch.float32
    ) -> tuple[Stream, Rows, Tensor | None, Tensor | None]:
        """Add each branch immediately, overwriting its output with the sum."""
        x = stream.x.float()
        for output, branch in filter(None, (stream.attention, stream.ffn)):
            addend = apply_dropout_(output.float(), branch.dropout).view(x.shape)
            x = torch.add(x, addend, alpha=branch.scale, out=addend)
        if affine is None:
            return Stream(x.to(dtype)), Rows(None), None, None
        normed, *moments = _norm_forward(x, affine)
        rows = self.create_rows(normed.flatten(0, 1).to(self.dtype))
        return (Stream(x), rows, x, torch.stack(moments)) if save else (Stream(x), rows, None, None)

    def add_norm_backward(
        self, d_sum: Tensor, norm: SavedNorm | None, branch: Branch | None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Rows]:
        dx = d_sum.float()
        if norm:
            dx = _norm_backward(norm[0].float().view(dx.shape), *norm[1:]).add_(dx)
        if branch is None:
            return dx.to(dtype or dx.dtype), Rows(None)
        d_addend = dx.flatten(0, 1)
        if branch.scale != 1 or (branch.dropout and branch.dropout.rate):
            d_addend = apply_dropout_(d_addend * branch.scale, branch.dropout)
        _accumulate_rows(branch.bias.grad, d_addend)
        return dx, self.create_rows(d_addend.to(self.dtype))

    def attention_forward(
        self, x: Tensor, normed: Rows, qkv: Matmul, windows: WindowAttention, save: bool
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        if (key := (windows, len(x))) not in self.layouts:
            self.layouts[key] = HeadLayout(*key)
        heads, x_qkv = self.layouts[key], qkv.forward(normed)
        with select_matmul_backend(heads.token_count**2 * x.shape[-1] // heads.heads):
            rotated, context, softmax = (
                heads.attend_block(x_qkv) if save else (None, heads.attend_all(x_qkv), None)
            )
        return rotated, heads.scatter_heads(context, 1, self.dtype), softmax

    def attention_backward(
        self, qkv: Tensor, context: Tensor, softmax: Tensor, d_context: Tensor, windows: WindowAttention
    ) -> Tensor:
        heads = self.layouts[windows, len(context) // len(windows.tiles.order)]
        with select_matmul_backend(heads.token_count**2 * qkv.shape[-1]):
            return heads.backward(qkv, softmax, d_context)

    def activation_forward(
        self, x: Tensor, normed: Rows, ffn_in: Matmul, call: LayerCall, save: bool
    ) -> tuple[Tensor | None, Rows]:
        """SwiGLU overwrites the gate with d/d(value) and the value with d/d(gate). Both include the
        dropout mask, so the backward pass needs neither the mask nor an exponential."""
        projected, dropout = ffn_in.forward(normed), call.ffn_dropout
        if not call.layer.gated:
            hidden = apply_dropout_(F.gelu(projected), dropout)
        elif save:
            gate, value = projected.chunk(2, dim=1)
            sigmoid = apply_dropout_(gate.sigmoid(), dropout)
            hidden = gate.mul_(sigmoid) * value
            torch.lerp(hidden, value, sigmoid, out=value)
        else:
            gate, value = projected.chunk(2, dim=1)
            hidden = apply_dropout_(F.silu(gate, inplace=True) * value, dropout)
        if dropout.rate:
            hidden.mul_(1 / (1 - dropout.rate))
        return projected if save else None, self.create_rows(hidden)

    def activation_backward(
        self, projected: Tensor, d_hidden: Tensor, d_bias: Tensor, call: LayerCall
    ) -> Rows:
        if call.ffn_dropout.rate:
            d_hidden.mul_(1 / (1 - call.ffn_dropout.rate))
        if call.layer.gated:
            d_projected = torch.empty_like(projected)
            for derivative, out in zip(reversed(projected.chunk(2, dim=1)), d_projected.chunk(2, dim=1)):
                torch.mul(derivative, d_hidden, out=out)
        else:
            d_projected = torch.ops.aten.gelu_backward(apply_dropout_(d_hidden, call.ffn_dropout), projected)
        _accumulate_rows(d_bias, d_projected)
        return self.create_rows(d_projected)
