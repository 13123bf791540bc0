"""Triton versions of `otter.training.muon`: one pass over memory each, and half of each matmul."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096
# Output tile size, inner block size, warps, and pipeline stages.
MATMUL_TUNING = (128, 64, 8, 4)
MIN_NORM = tl.constexpr(1e-7)

Matrix = tuple[Tensor, Tensor, Tensor]  # weight, gradient, momentum


@triton.jit
def _locate_block(size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets < size


@triton.jit(do_not_specialize=["index"])
def _update_momentum(Gradient, Momentum, Clip, Nesterov, Squares, index, momentum, size, BLOCK: tl.constexpr):
    offsets, mask = _locate_block(size, BLOCK)
    gradient = tl.load(Gradient + offsets, mask, 0.0) * tl.load(Clip)
    mean = tl.load(Momentum + offsets, mask, 0.0)
    mean += (1 - momentum) * (gradient - mean)
    tl.store(Momentum + offsets, mean, mask)
    nesterov = gradient + momentum * (mean - gradient)
    tl.store(Nesterov + index.to(tl.int64) * size + offsets, nesterov, mask)
    tl.atomic_add(Squares + index, tl.sum(nesterov * nesterov), sem="relaxed")


@triton.jit
def _normalise_directions(Nesterov, Squares, Out, size, BLOCK: tl.constexpr):
    offsets, mask = _locate_block(size, BLOCK)
    offsets += tl.program_id(1).to(tl.int64) * size
    norm = tl.maximum(tl.sqrt(tl.load(Squares + tl.program_id(1))), MIN_NORM)
    tl.store(Out + offsets, tl.load(Nesterov + offsets, mask).to(tl.float32) * (1 / norm), mask)


def compute_directions(matrices: Sequence[Matrix], clip: Tensor, momentum: float) -> Tensor:
    first_weight = matrices[0][0]
    size, block_count = first_weight.numel(), -(-first_weight.numel() // BLOCK)
    # An unnormalised direction needs the range of bf16. Triton's interpreter cannot round to bf16.
    dtype = torch.bfloat16 if first_weight.is_cuda else torch.float32
    nesterov = first_weight.new_empty(len(matrices), *first_weight.shape, dtype=dtype)
    squares, normalised = (
        first_weight.new_zeros(len(matrices)),
        torch.empty_like(nesterov, dtype=torch.float16),
    )
    for index, (_, gradient, mean) in enumerate(matrices):
        _update_momentum[(block_count,)](
            gradient, mean, clip, nesterov, squares, index, momentum, size, BLOCK, num_warps=8
        )
    _normalise_directions[(block_count, len(matrices))](nesterov, squares, normalised, size, BLOCK)
    return normalised


@triton.jit(do_not_specialize=["index"])
def _apply_update(Weight, Updates, index, rate, decay, size, BLOCK: tl.constexpr):
    offsets, mask = _locate_block(size, BLOCK)
    weight = tl.load(Weight + offsets, mask)
    update = tl.load(Updates + index.to(tl.int64) * size + offsets, mask).to(tl.float32)
    tl.store(Weight + offsets, weight - (decay * weight + rate * update), mask)


def apply_updates(matrices: Sequence[Matrix], updates: Tensor, rate: float, decay: float) -> None:
    size = updates[0].numel()
    for index, (weight, _, _) in enumerate(matrices):
        _apply_update[(-(-size // BLOCK),)](weight, updates, index, rate, decay, size, BLOCK, num_warps=8)


@triton.jit
def _multiply_symmetric(
    Left, Right, Out, alpha, beta, shift, SIDE: tl.constexpr, DEPTH: tl.constexpr,
    LEFT_ROW: tl.constexpr, LEFT_K: tl.constexpr, RIGHT_K: tl.constexpr, RIGHT_COLUMN: tl.constexpr,
    ADD: tl.constexpr, TILE: tl.constexpr, K_BLOCK: tl.constexpr,
):  # fmt: skip
    # Program ids enumerate the tiles on and below the diagonal, row by row.
    tile_row = ((tl.sqrt(8.0 * tl.program_id(0) + 2) - 1) / 2).to(tl.int32)
    tile_column = tl.program_id(0) - tile_row * (tile_row + 1) // 2
    rows, columns = tile_row * TILE + tl.arange(0, TILE), tile_column * TILE + tl.arange(0, TILE)
    matrix, k = tl.program_id(1).to(tl.int64), tl.arange(0, K_BLOCK)
    Left += matrix * SIDE * DEPTH
    left = Left + (rows % SIDE)[:, None] * LEFT_ROW + k[None, :] * LEFT_K
    right = Right + matrix * SIDE * DEPTH + k[:, None] * RIGHT_K + (columns % SIDE)[None, :] * RIGHT_COLUMN
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, DEPTH, K_BLOCK):
        if DEPTH % K_BLOCK:
            mask = start + k < DEPTH
            total = tl.dot(tl.load(left, mask[None, :], 0.0), tl.load(right, mask[:, None], 0.0), total)
        else:
            total = tl.dot(tl.load(left), tl.load(right), total)
        left, right = left + K_BLOCK * LEFT_K, right + K_BLOCK * RIGHT_K
    mask = (rows < SIDE)[:, None] & (columns < SIDE)[None, :]
    offsets = rows[:, None] * SIDE + columns[None, :]
    if ADD:
        total = alpha * total + beta * tl.load(Left + offsets, mask).to(tl.float32)
        total += tl.where(rows[:, None] == columns[None, :], shift, 0.0)
    result = total.to(Out.dtype.element_ty)
    Out += matrix * SIDE * SIDE
    tl.store(Out + offsets, result, mask)
    if tile_row != tile_column:
        tl.store(Out + columns[:, None] * SIDE + rows[None, :], tl.trans(result), tl.trans(mask))


def multiply_symmetric(a: Tensor, b: Tensor, alpha: float = 1, beta: float = 0, shift: float = 0) -> Tensor:
    matrix_count, side, depth = a.shape
    tile, k_block, warps, stages = MATMUL_TUNING
    out, tile_count = a.new_empty(matrix_count, side, side), -(-side // tile)
    _multiply_symmetric[(tile_count * (tile_count + 1) // 2, matrix_count)](
        a, b, out, float(alpha), float(beta), float(shift), side, depth,
        *a.stride()[1:], *b.stride()[1:], (alpha, beta, shift) != (1, 0, 0), tile, k_block,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
