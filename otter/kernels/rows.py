"""Shared parts of the row-wise kernels: launch sizes, and storing matmul operands."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from otter.kernels import int8, operands
from otter.kernels.launch import Kernel
from otter.kernels.operands import Rows

FP8_MAX, INT8_MAX = tl.constexpr(448.0), tl.constexpr(int8.INT8_MAX)
MIN_MAGNITUDE = tl.constexpr(operands.MIN_MAGNITUDE)


def split_tokens(batch_size: int, token_count: int, program_count: int) -> tuple[int, int]:
    """Return tokens per program and programs per sample, for about `program_count` programs in total."""
    span = -(-batch_size * token_count // program_count)
    return span, -(-token_count // span)


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@triton.jit
def compute_scale(magnitudes, Quantised):
    limit: tl.constexpr = INT8_MAX if Quantised.dtype.element_ty == tl.int8 else FP8_MAX
    return tl.maximum(tl.max(magnitudes), MIN_MAGNITUDE) / limit


@triton.jit
def round_to_int8(x):
    """Round to the nearest integer, ties to even. Adding 1.5 * 2^23 leaves it in the low mantissa bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def store_part(x, offsets, mask, scale, Values, Quantised):
    if Values is not None:
        tl.store(Values + offsets, x, mask)
    if Quantised is not None:
        if Quantised.dtype.element_ty == tl.int8:
            tl.store(Quantised + offsets, round_to_int8(x * (1 / scale)), mask)
        else:
            tl.store(Quantised + offsets, (x * (1 / scale)).to(Quantised.dtype.element_ty), mask)


@triton.jit
def store_row(x, row, offsets, mask, Values, Quantised, Scales):
    """With `Quantised`, `x` must be the whole row, and zero outside `mask`."""
    scale = 1.0
    if Quantised is not None:
        scale = compute_scale(tl.abs(x), Quantised)
        tl.store(Scales + row, scale)
    store_part(x, offsets, mask, scale, Values, Quantised)


@Kernel
def _quantise_rows(X, Quantised, Scales, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, mask = row * WIDTH + columns, columns < WIDTH
    store_row(tl.load(X + offsets, mask, 0.0).to(tl.float32), row, offsets, mask, None, Quantised, Scales)


def create_rows(x: Tensor, quantised_dtype: torch.dtype | None) -> Rows:
    if quantised_dtype is None:
        return Rows(x)
    row_count, width = x.shape
    _, quantised, scales = Rows.allocate(row_count, width, x, quantised_dtype, save=False)
    warps = 2 if width <= 2048 else 4
    _quantise_rows((row_count, 1, 1), x, quantised, scales, width, next_power_of_two(width), warps=warps)
    return Rows(x, quantised, scales)
