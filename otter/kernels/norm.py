"""Fused dropout, residual sum and next LayerNorm: one pass over memory, forward and backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from otter.kernels.dropout import apply_dropout, hash_columns, unpack_dropout
from otter.kernels.launch import Kernel
from otter.kernels.operands import Affine, Branch, Rows, SavedNorm, Stream
from otter.kernels.rows import next_power_of_two, split_tokens, store_row

EPSILON = tl.constexpr(1e-5)  # torch's default
# Programs per launch, elements per thread, and prefetched rows.
FORWARD, BACKWARD = (2**20, 16, 1), (528, 8, 3)


@triton.jit
def _arange_columns(BLOCK: tl.constexpr):
    """Four columns per thread in every dtype, which avoids layout conversions through shared memory."""
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, BLOCK), 4), 4)


@Kernel
def _norm_forward(
    X, Attention, scale, Samples, site, threshold, Ffn, ffn_scale, Sum, Weight, Bias, affine_stride,
    Values, Quantised, Scales, XHat, Rstd, token_count, span,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sample, first_token, columns = tl.program_id(1), tl.program_id(0) * span, _arange_columns(BLOCK)
    mask, keys = columns < WIDTH, hash_columns(columns, site)
    for token in tl.range(first_token, tl.minimum(first_token + span, token_count), num_stages=STAGES):
        row = sample.to(tl.int64) * token_count + token
        offsets = row * WIDTH + columns
        x = tl.load(X + offsets, mask, 0.0).to(tl.float32)
        if Attention is not None:
            attention = tl.load(Attention + offsets, mask, 0.0).to(tl.float32)
            x += scale * apply_dropout(attention, Samples, sample, token, keys, site, threshold)
        if Ffn is not None:
            x += ffn_scale * tl.load(Ffn + offsets, mask, 0.0).to(tl.float32)
            tl.store(Sum + offsets, x, mask)
        if Weight is not None:
            centred = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
            rstd = tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPSILON)
            x_hat = centred * rstd
            if XHat is not None:
                tl.store(XHat + offsets, x_hat, mask)
                tl.store(Rstd + row, rstd)
            affine = sample * affine_stride + columns
            normed = x_hat * tl.load(Weight + affine, mask, 0.0) + tl.load(Bias + affine, mask, 0.0)
            store_row(normed, row, offsets, mask, Values, Quantised, Scales)


@Kernel
def _norm_backward(
    DSum, DNormed, XHat, Rstd, Weight, DWeight, DBias, affine_stride, DX, scale, Samples, site, threshold,
    Values, Quantised, Scales, DBranchBias, token_count, span,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sample, first_token, columns = tl.program_id(1), tl.program_id(0) * span, _arange_columns(BLOCK)
    mask, keys, affine = (columns < WIDTH, hash_columns(columns, site), sample * affine_stride + columns)
    d_weight = tl.zeros([BLOCK], tl.float32)
    d_bias, d_branch_bias = d_weight, d_weight
    if DNormed is not None:
        weight = tl.load(Weight + affine, mask, 0.0)
    for token in tl.range(first_token, tl.minimum(first_token + span, token_count), num_stages=STAGES):
        row = sample.to(tl.int64) * token_count + token
        offsets = row * WIDTH + columns
        dx = tl.load(DSum + offsets, mask, 0.0).to(tl.float32)
        if DNormed is not None:
            d_normed = tl.load(DNormed + offsets, mask, 0.0).to(tl.float32)
            x_hat = tl.load(XHat + offsets, mask, 0.0).to(tl.float32)
            rstd = tl.load(Rstd + row)
            d_weight += d_normed * x_hat
            d_bias += d_normed
            d_x_hat = d_normed * weight
            projection = (tl.sum(d_x_hat) + x_hat * tl.sum(d_x_hat * x_hat)) / WIDTH
            dx += tl.where(mask, d_x_hat - projection, 0.0) * rstd
            tl.store(DX + offsets, dx, mask)
        if DBranchBias is not None:
            d_addend = scale * apply_dropout(dx, Samples, sample, token, keys, site, threshold)
            d_branch_bias += d_addend
            store_row(d_addend, row, offsets, mask, Values, Quantised, Scales)
    if DNormed is not None:
        tl.atomic_add(DWeight + affine, d_weight, mask, sem="relaxed")
        tl.atomic_add(DBias + affine, d_bias, mask, sem="relaxed")
    if DBranchBias is not None:
        tl.atomic_add(DBranchBias + columns, d_branch_bias, mask, sem="relaxed")


def _run_kernel(kernel: Kernel, tuning: tuple[int, int, int], x: Tensor, *arguments: object) -> None:
    batch_size, token_count, width = x.shape
    program_count, per_thread, stages = tuning
    block, (span, span_count) = next_power_of_two(width), split_tokens(batch_size, token_count, program_count)
    warps = max(1, block // (32 * per_thread))
    kernel((span_count, batch_size, 1), x, *arguments, token_count, span, width, block, stages, warps=warps)


def _unpack_branch(branch: Branch | None) -> tuple[float, Tensor | None, int, int]:
    return (branch.scale, *unpack_dropout(branch.dropout)) if branch else (1.0, None, 0, 0)


def add_norm(
    stream: Stream,
    affine: Affine | None,
    template: Tensor,
    quantised_dtype: torch.dtype | None,
    save: bool,
    dtype: torch.dtype,
) -> tuple[Stream, Rows, Tensor | None, Tensor | None]:
    """Return `stream`, summed in `dtype` if it has both branches, and its norm if `affine` is given.

    With `save`, also return the unit-variance rows and reciprocal standard deviations for the backward pass.
    """
    x = stream.x
    row_count, width = x.shape[0] * x.shape[1], x.shape[2]
    total = torch.empty_like(x, dtype=dtype) if stream.ffn else None
    normed = Rows.allocate(row_count, width, template, quantised_dtype, save) if affine else Rows(None)
    x_hat = rstd = None
    if save and affine:
        x_hat, rstd = template.new_empty(row_count, width), x.new_empty(row_count, dtype=torch.float32)
    attention_out, attention = stream.attention or (None, None)
    ffn_out, ffn = stream.ffn or (None, None)
    add_args = (attention_out, *_unpack_branch(attention), ffn_out, _unpack_branch(ffn)[0], total)
    norm_args = (*affine, affine.stride) if affine else (None, None, 0)
    _run_kernel(_norm_forward, FORWARD, x, *add_args, *norm_args, *normed, x_hat, rstd)
    return stream if total is None else Stream(total), normed, x_hat, rstd


def add_norm_backward(
    d_sum: Tensor, norm: SavedNorm | None, branch: Branch | None, template: Tensor,
    quantised_dtype: torch.dtype | None, dtype: torch.dtype,
) -> tuple[Tensor, Rows]:  # fmt: skip
    """Return the gradients of the stream before `norm`, and of the `branch` that was added there. The
    affine and branch bias gradients are accumulated in place."""
    batch_size, token_count, width = d_sum.shape
    dx = torch.empty_like(d_sum, dtype=dtype) if norm else d_sum
    row_count = batch_size * token_count
    d_branch = Rows.allocate(row_count, width, template, quantised_dtype, save=True) if branch else Rows(None)
    norm_args = (*norm[:3], norm[3].weight, *norm[4], norm[3].stride) if norm else (*[None] * 6, 0)
    d_bias = branch.bias.grad if branch else None
    _run_kernel(_norm_backward, BACKWARD, d_sum, *norm_args, dx, *_unpack_branch(branch), *d_branch, d_bias)
    return dx, d_branch
