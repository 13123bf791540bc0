"""The GPU kernels of `Int8Matmul`. Tensor cores read 8-bit operands only along the summed dimension."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from otter.kernels import launch
from otter.kernels.int8 import Int8Matmul
from otter.kernels.launch import Kernel
from otter.kernels.operands import INT8, Rows
from otter.kernels.rows import create_rows, round_to_int8

# Rows, columns and depth of a tile, its parts, warps, and pipeline stages. Except on Hopper, a loop with one
# product makes Triton carry the next operands in a register for each byte, which spills them.
DEFAULT_TUNING, HOPPER_TUNING = (128, 128, 128, 2, 4, 3), (128, 128, 128, 1, 4, 3)
ATOMIC_TUNING = (128, 128, 128, 2, 8, 3)  # only Hopper adds vectors, so the others need more registers
TRANSPOSE_TUNING = (128, 64, 4)  # rows, columns and warps
GROUP = tl.constexpr(8)  # row tiles that run concurrently and share the other operand in cache
MAX_SPAN = 2**17  # terms of magnitude 127^2 whose sum fits int32
MIN_SPAN, PROGRAMS_PER_SM = 1024, 4  # a weight gradient's sum is split until it fills the GPU
SCALE_BLOCK = tl.constexpr(4096)


@Kernel
def _multiply_int8(
    Left, Right, Out, RowScales, ColumnScales, Bias, row_count, column_count, depth, right_stride, span_depth,
    SCALE_STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, K_BLOCK: tl.constexpr,
    PARTS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Store the scaled `Left @ Right.T` in `Out` or, without `RowScales`, add a span of its sum to `Out`."""
    group_tiles = GROUP * tl.cdiv(column_count, COLUMNS)
    first_tile, tile = tl.program_id(0) // group_tiles * GROUP, tl.program_id(0) % group_tiles
    group_size = tl.minimum(tl.cdiv(row_count, ROWS) - first_tile, GROUP)
    first_row, first_column = (first_tile + tile % group_size) * ROWS, tile // group_size * COLUMNS
    first_term = tl.program_id(1) * span_depth
    # Only the tile's origin needs 64 bits. Offsets of 32 bits leave the registers to the sums.
    Left += first_row.to(tl.int64) * depth + first_term
    Right += first_column.to(tl.int64) * right_stride + first_term
    Out += first_row.to(tl.int64) * column_count + first_column
    rows, columns, k = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, K_BLOCK // PARTS)
    # Rows past the end repeat the last one, so that their loads need no mask.
    left_offsets = tl.minimum(rows, row_count - first_row - 1)[:, None] * depth + k[None, :]
    right_offsets = tl.minimum(columns, column_count - first_column - 1)[None, :] * right_stride + k[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.int32)
    for first in range(0, tl.minimum(span_depth, depth - first_term), K_BLOCK):
        for part in tl.static_range(PARTS):
            start = first + part * (K_BLOCK // PARTS)
            if MASKED:
                in_range = first_term + start + k < depth
                left = tl.load(Left + start + left_offsets, in_range[None, :], 0)
                right = tl.load(Right + start + right_offsets, in_range[:, None], 0)
            else:
                left, right = tl.load(Left + start + left_offsets), tl.load(Right + start + right_offsets)
            total = tl.dot(left, right, total, out_dtype=tl.int32)
    offsets = rows[:, None] * column_count + columns[None, :]
    rows, columns = first_row + rows, first_column + columns
    row_mask, column_mask = rows < row_count, columns < column_count
    mask = row_mask[:, None] & column_mask[None, :]
    scales = tl.load(ColumnScales + columns * SCALE_STRIDE, column_mask, 0.0)[None, :]
    if RowScales is None:
        tl.atomic_add(Out + offsets, total.to(tl.float32) * scales, mask, sem="relaxed")
    else:
        product = total.to(tl.float32) * (tl.load(RowScales + rows, row_mask, 0.0)[:, None] * scales)
        if Bias is not None:
            product += tl.load(Bias + columns, column_mask, 0.0).to(tl.float32)[None, :]
        tl.store(Out + offsets, product, mask)


@Kernel
def _transpose_int8(
    Source, Factors, Target, row_count, column_count, target_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """`Target` is int32. With four rows in each word, there are a quarter as many elements to move."""
    column_tiles = tl.cdiv(column_count, COLUMNS)
    words = (tl.program_id(0) // column_tiles * (ROWS // 4) + tl.arange(0, ROWS // 4)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    packed = tl.zeros([ROWS // 4, COLUMNS], tl.int32)
    for byte in tl.static_range(4):
        rows = 4 * words + byte
        x = tl.load(Source + rows * column_count + columns, (rows < row_count) & (columns < column_count), 0)
        x = round_to_int8(x.to(tl.float32) * tl.load(Factors + rows, rows < row_count, 0.0))
        packed |= (x.to(tl.int32) & 0xFF) << (8 * byte)
    tl.store(Target + columns * target_stride + words, packed, columns < column_count)


@triton.jit
def _load_roots(XScales, DyScales, rows, row_count):
    mask = rows < row_count
    return tl.sqrt(tl.load(XScales + rows, mask, 0.0)) * tl.sqrt(tl.load(DyScales + rows, mask, 0.0))


@Kernel
def _balance_scales(XScales, DyScales, Factors, Scale, row_count):
    """Each program finds the maximum itself, which is cheaper than a second launch."""
    maxima = tl.zeros([SCALE_BLOCK], tl.float32)
    for start in range(0, row_count, SCALE_BLOCK):
        maxima = tl.maximum(
            maxima, _load_roots(XScales, DyScales, start + tl.arange(0, SCALE_BLOCK), row_count)
        )
    max_root, rows = tl.max(maxima), tl.program_id(0) * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)
    tl.store(Factors + rows, _load_roots(XScales, DyScales, rows, row_count) / max_root, rows < row_count)
    if tl.program_id(0) == 0:
        tl.store(Scale, max_root * max_root)


def _launch_matmul(
    left: Tensor, right: Tensor, out: Tensor, row_scales: Tensor | None, scales: Tensor, bias: Tensor | None
) -> None:
    tuning = ATOMIC_TUNING if row_scales is None else DEFAULT_TUNING
    rows, columns, k_block, parts, warps, stages = HOPPER_TUNING if launch.is_hopper(out.device) else tuning
    (row_count, column_count), depth = out.shape, left.shape[1]
    tile_count, span_count = -(-row_count // rows) * -(-column_count // columns), 1
    if row_scales is None:
        program_count = PROGRAMS_PER_SM * launch.count_sms(out.device)
        span_count = max(-(-depth // MAX_SPAN), min(depth // MIN_SPAN, program_count // tile_count))
    span_depth = -(-depth // (span_count * k_block)) * k_block
    _multiply_int8(
        (tile_count, -(-depth // span_depth), 1), left, right, out, row_scales, scales, bias,
        row_count, column_count, depth, right.stride(0), span_depth,
        int(scales.ndim > 0), rows, columns, k_block, parts, depth % k_block > 0, warps=warps, stages=stages,
    )  # fmt: skip


class TritonInt8Matmul(Int8Matmul):
    @staticmethod
    def quantise_rows(x: Tensor) -> Rows:
        return create_rows(x, INT8)

    @staticmethod
    def balance_scales(x_scales: Tensor, dy_scales: Tensor) -> tuple[Tensor, Tensor]:
        factors, scale, row_count = torch.empty_like(x_scales), x_scales.new_empty(()), len(x_scales)
        grid = (-(-row_count // SCALE_BLOCK.value), 1, 1)
        _balance_scales(grid, x_scales, dy_scales, factors, scale, row_count, warps=16)
        return factors, scale

    @staticmethod
    def transpose_rows(quantised: Tensor, factors: Tensor) -> Tensor:
        (row_count, column_count), (rows, columns, warps) = quantised.shape, TRANSPOSE_TUNING
        row_tiles = -(-row_count // rows)
        target = quantised.new_empty(column_count, row_tiles * rows // 4, dtype=torch.int32)
        grid = (row_tiles * -(-column_count // columns), 1, 1)
        sizes = (row_count, column_count, target.stride(0), rows, columns)
        _transpose_int8(grid, quantised, factors, target, *sizes, warps=warps)
        return target.view(INT8)

    def multiply_rows(self, x: Rows, weight: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
        out = weight.new_empty(len(x.operand), len(weight), dtype=self.dtype)
        _launch_matmul(x.operand, weight, out, x.scales, weight_scales, bias)
        return out

    @staticmethod
    def accumulate_product(total: Tensor, left: Tensor, right: Tensor, scale: Tensor) -> None:
        _launch_matmul(left, right, total, None, scale, None)
