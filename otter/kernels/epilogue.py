"""Matmuls with a RoPE or SwiGLU epilogue in registers, which saves a round trip through memory.

They use Hopper's tensor memory accelerator (TMA). Other GPUs use cuBLAS and a separate kernel.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from otter.kernels import launch
from otter.kernels.dropout import ROW_STEP, hash_columns, mix_bits, unpack_dropout
from otter.kernels.matmul import Matmul
from otter.kernels.operands import Rows
from otter.kernels.rope import compute_token_rotation, rotate_pairs
from otter.model.attention import WindowAttention
from otter.model.randomness import Dropout

# A program computes TILE rows of two blocks of TILE columns, reading K_BLOCK_BYTES of each row at a time.
TILE, K_BLOCK_BYTES = tl.constexpr(128), 128
GROUP = tl.constexpr(8)  # row tiles that run concurrently and share the weights in cache
MIN_ROW_COUNT = 4096  # below this, the last wave of tiles and the launch cost more than fusion saves


def can_fuse_epilogue(x: Tensor) -> bool:
    """Return whether layers with input `x` (B, N, D) should use these matmuls."""
    row_count, width = x.shape[:2].numel(), x.shape[2]
    return row_count >= MIN_ROW_COUNT and width % (2 * TILE.value) == 0 and launch.is_hopper(x.device)


@triton.jit
def _locate_tile(tile, row_count, COLUMN_TILES: tl.constexpr):
    tile = tl.cast(tile, tl.int32)
    first_tile = tile // (GROUP * COLUMN_TILES) * GROUP
    group_size = tl.minimum(tl.cdiv(row_count, TILE) - first_tile, GROUP)
    return (first_tile + tile % group_size) * TILE, tile % (GROUP * COLUMN_TILES) // group_size * TILE


@triton.jit
def _multiply_tile(
    X, W, RowScales, WeightScales, row_count, tile, epilogue_tile,
    HALF: tl.constexpr, DEPTH: tl.constexpr, K_BLOCK: tl.constexpr,
):  # fmt: skip
    """Return a tile of each half of the result, and its position. `epilogue_tile` equals `tile`, but as a
    separate counter it lets the compiler start the next tile's loads before this tile is stored."""
    row, column = _locate_tile(tile, row_count, HALF // TILE)
    total = tl.zeros([TILE, 2 * TILE], tl.int32 if X.dtype == tl.int8 else tl.float32)
    for start in range(0, DEPTH, K_BLOCK):
        x, weight = X.load([row, start]), W.load([0, column, start]).reshape(2 * TILE, K_BLOCK)
        total = tl.dot(x, weight.T, total, out_dtype=total.dtype)
    epilogue_tile += tl.num_programs(0)
    row, column = _locate_tile(epilogue_tile, row_count, HALF // TILE)
    left, right = tl.split(tl.permute(tl.reshape(total, (TILE, 2, TILE)), (0, 2, 1)))
    if RowScales is not None:
        rows, columns = row + tl.arange(0, TILE), column + tl.arange(0, TILE)
        # The mask is always true. With it, Triton 3.6 compiles an INT8 forecast that is 5 % faster.
        Scales, mask = WeightScales + columns, columns < HALF
        row_scales = tl.load(RowScales + rows, rows < row_count, 0.0)[:, None]
        left = left.to(tl.float32) * (row_scales * tl.load(Scales, mask, 0.0)[None, :])
        right = right.to(tl.float32) * (row_scales * tl.load(Scales + HALF, mask, 0.0)[None, :])
    return left, right, row, column, epilogue_tile


@triton.jit(do_not_specialize=["row_count", "token_count", "site", "threshold"])
def _matmul_swiglu(
    X, W, RowScales, WeightScales, row_count, Bias, Projected, Hidden, scale, Samples, site, threshold,
    token_count, HALF: tl.constexpr, DEPTH: tl.constexpr, K_BLOCK: tl.constexpr,
):  # fmt: skip
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    tile_count = tl.cdiv(row_count, TILE) * (HALF // TILE)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        gate, value, row, column, epilogue_tile = _multiply_tile(
            X, W, RowScales, WeightScales, row_count, tile, epilogue_tile, HALF, DEPTH, K_BLOCK
        )
        columns = column + tl.arange(0, TILE)
        gate += tl.load(Bias + columns)[None, :].to(tl.float32)
        value += tl.load(Bias + HALF + columns)[None, :].to(tl.float32)
        if Projected is not None:
            Projected.store([row, column], gate.to(Projected.dtype))
            Projected.store([row, HALF + column], value.to(Projected.dtype))
        hidden = tl.fdiv(gate * value, 1 + tl.exp(-gate))
        if Samples is not None:
            rows = tl.minimum(row + tl.arange(0, TILE), row_count - 1)
            row_seeds = tl.load(Samples + rows // token_count) + site + rows % token_count * ROW_STEP
            row_keys = mix_bits(row_seeds) | 1
            keep_mask = row_keys[:, None] * hash_columns(columns, site)[None, :] >= threshold
            hidden = tl.where(keep_mask, hidden * scale, 0.0)
        Hidden.store([row, column], hidden.to(Hidden.dtype))


@triton.jit(do_not_specialize=["row_count", "width", "shift"])
def _matmul_rope(
    X, W, RowScales, WeightScales, row_count, Out, width, shift, WINDOW: tl.constexpr, HEAD: tl.constexpr,
    HALF: tl.constexpr, DEPTH: tl.constexpr, K_BLOCK: tl.constexpr,
):  # fmt: skip
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    tile_count = tl.cdiv(row_count, TILE) * (HALF // TILE)
    for tile in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        q, k, row, column, epilogue_tile = _multiply_tile(
            X, W, RowScales, WeightScales, row_count, tile, epilogue_tile, HALF, DEPTH, K_BLOCK
        )
        if WINDOW:
            rows = row + tl.arange(0, TILE)
            cos, sin = compute_token_rotation(rows, width, shift, column, TILE, HEAD, WINDOW)
            q, k = rotate_pairs(q, cos, sin), rotate_pairs(k, cos, sin)
        Out.store([row, column], q.to(Out.dtype))
        Out.store([row, HALF + column], k.to(Out.dtype))


def _describe_tiles(x: Tensor | None) -> TensorDescriptor | None:
    return None if x is None else TensorDescriptor.from_tensor(x, [TILE.value, TILE.value])


def _run_kernel(kernel: triton.JITFunction, x: Rows, matmul: Matmul, part: slice, *arguments: object) -> None:
    source, weight = x.operand, matmul.transposed.T[part]
    (row_count, depth), half, k_block = source.shape, len(weight) // 2, K_BLOCK_BYTES // source.itemsize
    tile_count = -(-row_count // TILE.value) * (half // TILE.value)
    weight_scales = None if matmul.output_scales is None else matmul.output_scales[:, part]
    kernel[(min(tile_count, launch.count_sms(source.device)),)](
        TensorDescriptor.from_tensor(source, [TILE.value, k_block]),
        TensorDescriptor(weight, [2, half, depth], [half * depth, depth, 1], [2, TILE.value, k_block]),
        x.scales, weight_scales, row_count, *arguments, half, depth, k_block, num_warps=8, num_stages=4,
    )  # fmt: skip


def multiply_gated(
    x: Rows, matmul: Matmul, dropout: Dropout, token_count: int, save: bool
) -> tuple[Tensor | None, Tensor]:
    """Return the gate and value (None unless `save`), and their SwiGLU after `dropout`."""
    bias, row_count = matmul.bias, len(x.operand)
    assert bias is not None
    projected = bias.new_empty(row_count, len(bias)) if save else None
    hidden = bias.new_empty(row_count, len(bias) // 2)
    dropout_args = (1 / (1 - dropout.rate), *unpack_dropout(dropout), token_count)
    outputs = (_describe_tiles(projected), _describe_tiles(hidden))
    _run_kernel(_matmul_swiglu, x, matmul, slice(None), bias, *outputs, *dropout_args)
    return projected, hidden


def multiply_rotated(x: Rows, matmul: Matmul, windows: WindowAttention) -> Tensor:
    """Return Q and K rotated by RoPE, and V, which uses the same kernel with window 0 (no rotation)."""
    row_count, width = x.operand.shape
    out = x.operand.new_empty(row_count, 3 * width, dtype=matmul.dtype)
    for part, window in ((slice(2 * width), windows.window), (slice(2 * width, None), 0)):
        geometry = (windows.grid[1], windows.shift, window, width // windows.heads)
        _run_kernel(_matmul_rope, x, matmul, part, _describe_tiles(out[:, part]), *geometry)
    return out
