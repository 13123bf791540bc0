"""Flash attention within shifted windows, on tokens that stay in grid order.

The kernels compute each window's row indices and seam masks, so no tensor is rolled or permuted. A head is
stored as a `low` and a `high` part whose widths are powers of two (96 = 64 + 32).
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from otter.kernels import launch
from otter.kernels.launch import Kernel
from otter.kernels.rope import compute_rotation, rotate_pairs
from otter.kernels.rows import next_power_of_two
from otter.model.attention import WindowAttention

# Tokens per program (outer block), tokens per loop iteration (inner block), warps, and pipeline stages.
FORWARD, QUERY_GRADIENT, KEY_GRADIENT = (128, 64, 8, 3), (64, 32, 4, 2), (64, 64, 4, 3)
# For all three kernels on Hopper, if a head is at most NARROW_HEAD wide and a window fills the outer block.
NARROW_TUNING, NARROW_HEAD = (128, 32, 4, 3), 32
LOG2_E, MASKED_SCORE = tl.constexpr(1.4426950408889634), tl.constexpr(-1e30)


class Sizes(NamedTuple):
    """The compile-time constants of a kernel."""

    window: int
    token_count: int  # per window
    heads: int
    head_dim: int
    width: int
    low: int
    high: int
    scale: float
    outer_block: int
    inner_block: int
    rope: bool
    masked_axis_count: int


@triton.jit
def _locate_tokens(indices, grid, S: tl.constexpr):
    """Return the tokens at `indices` of this program's window, and a code for the masked seams that they
    wrapped across. Indices past the end repeat the last token, so that no load needs a mask."""
    height, width, shift = grid
    indices, window_columns = tl.minimum(indices, S.token_count - 1), width // S.window
    y = tl.program_id(1) // window_columns * S.window + indices // S.window - shift
    x = tl.program_id(1) % window_columns * S.window + indices % S.window - shift
    wrapped = (y < 0).to(tl.int32) + (x < 0).to(tl.int32) * (2 * S.masked_axis_count - 2)
    return tl.where(y < 0, y + height, y) * width + tl.where(x < 0, x + width, x), wrapped


@triton.jit
def _locate_program(grid, S: tl.constexpr):
    """Return this program's window indices and its offsets into QKV, the output and the statistics."""
    block_count: tl.constexpr = (S.token_count + S.outer_block - 1) // S.outer_block
    head_index, sample = tl.program_id(0) // block_count, tl.program_id(2).to(tl.int64)
    start = sample * grid[0] * grid[1] * S.width
    stats_offset = ((sample * tl.num_programs(1) + tl.program_id(1)) * S.heads + head_index) * S.token_count
    indices = tl.program_id(0) % block_count * S.outer_block + tl.arange(0, S.outer_block)
    return indices, 3 * start + head_index * S.head_dim, start + head_index * S.head_dim, stats_offset


@triton.jit
def _load_part(Rows, FIRST: tl.constexpr, COUNT: tl.constexpr, S: tl.constexpr):
    columns = FIRST + tl.arange(0, COUNT)[None, :]
    if S.head_dim < FIRST + COUNT:
        part = tl.load(Rows[:, None] + columns, columns < S.head_dim, 0.0)
    else:
        part = tl.load(Rows[:, None] + columns)
    return part


@triton.jit
def _load_head(Rows, S: tl.constexpr):
    low = _load_part(Rows, 0, S.low, S)
    high = low
    if S.high:
        high = _load_part(Rows, S.low, S.high, S)
    return low, high


@triton.jit
def _store_part(Rows, x, indices, UNROTATE: tl.constexpr, FIRST: tl.constexpr, S: tl.constexpr):
    columns = FIRST + tl.arange(0, x.shape[1])[None, :]
    if UNROTATE:
        cos, sin = compute_rotation(indices // S.window, indices % S.window, FIRST, x.shape[1], S.head_dim)
        x = rotate_pairs(x, cos, -sin)
    mask = indices[:, None] < S.token_count
    if FIRST + x.shape[1] > S.head_dim:
        mask &= columns < S.head_dim
    tl.store(Rows[:, None] + columns, x, mask)


@triton.jit
def _store_head(Rows, x, factor, indices, UNROTATE: tl.constexpr, S: tl.constexpr):
    _store_part(Rows, x[0] * factor, indices, UNROTATE, 0, S)
    if S.high:
        _store_part(Rows, x[1] * factor, indices, UNROTATE, S.low, S)


@triton.jit
def _create_zeros(template):
    return tl.zeros(template[0].shape, tl.float32), tl.zeros(template[1].shape, tl.float32)


@triton.jit
def _dot_heads(a, b, S: tl.constexpr):
    dots = tl.dot(a[0], tl.trans(b[0]))
    if S.high:
        dots = tl.dot(a[1], tl.trans(b[1]), dots)
    return dots


@triton.jit
def _accumulate_dot(weights, b, total, S: tl.constexpr):
    weights = weights.to(b[0].dtype)
    low, high = tl.dot(weights, b[0], total[0]), total[1]
    if S.high:
        high = tl.dot(weights, b[1], high)
    return low, high


@triton.jit
def _compute_scores(outer, inner, outer_wrapped, wrapped, indices, S: tl.constexpr):
    allowed = indices[None, :] < S.token_count
    if S.masked_axis_count:
        allowed &= outer_wrapped[:, None] == wrapped[None, :]
    return tl.where(allowed, _dot_heads(outer, inner, S), MASKED_SCORE)


@triton.jit
def _load_keys_values(Qkv, token, S: tl.constexpr):
    Keys = Qkv + token * (3 * S.width) + S.width
    return _load_head(Keys, S), _load_head(Keys + S.width, S)


@Kernel
def _attention_forward(Qkv, Out, LogSum, height, width, shift, S: tl.constexpr):
    grid = (height, width, shift)
    indices, qkv_offset, out_offset, stats_offset = _locate_program(grid, S)
    outer, outer_wrapped = _locate_tokens(indices, grid, S)
    q = _load_head(Qkv + qkv_offset + outer * (3 * S.width), S)
    context = _create_zeros(q)
    # `row_max` starts far above MASKED_SCORE, so that a fully masked block gets zero weight.
    row_max, total = tl.full([S.outer_block], -1e20, tl.float32), tl.zeros([S.outer_block], tl.float32)
    for start in range(0, S.token_count, S.inner_block):
        keys = start + tl.arange(0, S.inner_block)
        token, wrapped = _locate_tokens(keys, grid, S)
        k, v = _load_keys_values(Qkv + qkv_offset, token, S)
        scores = _compute_scores(q, k, outer_wrapped, wrapped, keys, S)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * (LOG2_E * S.scale))
        weights, rescale = tl.exp2(scores * (LOG2_E * S.scale) - new_max[:, None]), tl.exp2(row_max - new_max)
        context = _accumulate_dot(
            weights, v, (context[0] * rescale[:, None], context[1] * rescale[:, None]), S
        )
        row_max, total = new_max, total * rescale + tl.sum(weights, 1)
    _store_head(Out + out_offset + outer * S.width, context, (1 / total)[:, None], indices, False, S)
    tl.store(LogSum + stats_offset + indices, row_max + tl.log2(total), indices < S.token_count)


@Kernel
def _query_backward(Qkv, Out, LogSum, DOut, Delta, DQkv, height, width, shift, S: tl.constexpr):
    grid = (height, width, shift)
    indices, qkv_offset, out_offset, stats_offset = _locate_program(grid, S)
    outer, outer_wrapped = _locate_tokens(indices, grid, S)
    q = _load_head(Qkv + qkv_offset + outer * (3 * S.width), S)
    d_out = _load_head(DOut + out_offset + outer * S.width, S)
    out = _load_head(Out + out_offset + outer * S.width, S)
    delta = tl.sum(out[0].to(tl.float32) * d_out[0].to(tl.float32), 1)
    if S.high:
        delta += tl.sum(out[1].to(tl.float32) * d_out[1].to(tl.float32), 1)
    tl.store(Delta + stats_offset + indices, delta, indices < S.token_count)
    log_sum, dq = tl.load(LogSum + stats_offset + indices, indices < S.token_count, 0.0), _create_zeros(q)
    for start in range(0, S.token_count, S.inner_block):
        keys = start + tl.arange(0, S.inner_block)
        token, wrapped = _locate_tokens(keys, grid, S)
        k, v = _load_keys_values(Qkv + qkv_offset, token, S)
        scores = _compute_scores(q, k, outer_wrapped, wrapped, keys, S)
        weights = tl.exp2(scores * (LOG2_E * S.scale) - log_sum[:, None])
        dq = _accumulate_dot(weights * (_dot_heads(d_out, v, S) - delta[:, None]), k, dq, S)
    _store_head(DQkv + qkv_offset + outer * (3 * S.width), dq, S.scale, indices, S.rope, S)


@Kernel
def _key_backward(Qkv, Out, LogSum, DOut, Delta, DQkv, height, width, shift, S: tl.constexpr):
    grid = (height, width, shift)
    indices, qkv_offset, out_offset, stats_offset = _locate_program(grid, S)
    outer, outer_wrapped = _locate_tokens(indices, grid, S)
    k, v = _load_keys_values(Qkv + qkv_offset, outer, S)
    dk, dv = _create_zeros(k), _create_zeros(v)
    for start in range(0, S.token_count, S.inner_block):
        queries = start + tl.arange(0, S.inner_block)
        token, wrapped = _locate_tokens(queries, grid, S)
        q = _load_head(Qkv + qkv_offset + token * (3 * S.width), S)
        d_out = _load_head(DOut + out_offset + token * S.width, S)
        log_sum = tl.load(LogSum + stats_offset + queries, queries < S.token_count, 0.0)
        delta = tl.load(Delta + stats_offset + queries, queries < S.token_count, 0.0)
        scores = _compute_scores(k, q, outer_wrapped, wrapped, queries, S)
        weights = tl.exp2(scores * (LOG2_E * S.scale) - log_sum[None, :])
        d_scores = weights * (_dot_heads(v, d_out, S) - delta[None, :])
        dk, dv = _accumulate_dot(d_scores, q, dk, S), _accumulate_dot(weights, d_out, dv, S)
    DKeys = DQkv + qkv_offset + outer * (3 * S.width) + S.width
    _store_head(DKeys, dk, S.scale, indices, S.rope, S)
    _store_head(DKeys + S.width, dv, 1.0, indices, False, S)


@cache
def _get_sizes(window: int, heads: int, dim: int, rope: bool, axes: int, outer: int, inner: int) -> Sizes:
    """`dim` is the head width, `axes` the number of masked axes, and `outer` and `inner` are block sizes."""
    token_count, low = window**2, max(16, next_power_of_two(dim + 1) // 2)
    high = max(16, next_power_of_two(dim - low)) if dim > low else 0
    if dim > 128:  # larger tiles would overflow shared memory
        outer, inner = min(outer, 64), min(inner, 32)
    outer, inner = (min(count, max(16, next_power_of_two(token_count))) for count in (outer, inner))
    return Sizes(window, token_count, heads, dim, heads * dim, low, high, dim**-0.5, outer, inner, rope, axes)


@cache
def _make_constexpr(sizes: Sizes) -> Sizes:
    return Sizes._make(map(tl.constexpr, sizes))


def _run_kernel(kernel: Kernel, tuning: tuple[int, ...], windows: WindowAttention, *tensors: Tensor) -> None:
    (row_count, column_count), (height, width), heads = tensors[0].shape, windows.grid, windows.heads
    head_dim, rope = column_count // (3 * heads), windows.rope is not None
    is_narrow = head_dim <= NARROW_HEAD and windows.window**2 >= NARROW_TUNING[0]
    outer, inner, warps, stages = (
        NARROW_TUNING if is_narrow and launch.is_hopper(tensors[0].device) else tuning
    )
    sizes = _get_sizes(windows.window, heads, head_dim, rope, windows.masked_axis_count, outer, inner)
    window_count, batch_size = height * width // sizes.token_count, row_count // (height * width)
    grid = (heads * -(-sizes.token_count // sizes.outer_block), window_count, batch_size)
    warps = max(1, warps * sizes.outer_block // outer)
    kernel(grid, *tensors, height, width, windows.shift, _make_constexpr(sizes), warps=warps, stages=stages)


def attention_forward(qkv: Tensor, windows: WindowAttention) -> tuple[Tensor, Tensor]:
    """Map `qkv` (B * N, 3 D), after RoPE, to the output (B * N, D) and the softmax's log-sum-exp."""
    row_count, width = len(qkv), qkv.shape[1] // 3
    out = qkv.new_empty(row_count, width)
    log_sum = qkv.new_empty(row_count * windows.heads, dtype=torch.float32)
    _run_kernel(_attention_forward, FORWARD, windows, qkv, out, log_sum)
    return out, log_sum


def attention_backward(
    qkv: Tensor, out: Tensor, log_sum: Tensor, d_out: Tensor, windows: WindowAttention
) -> Tensor:
    """Return the gradient of `qkv` before RoPE."""
    d_qkv = torch.empty_like(qkv)
    tensors = (qkv, out, log_sum, d_out, torch.empty_like(log_sum), d_qkv)
    _run_kernel(_query_backward, QUERY_GRADIENT, windows, *tensors)
    _run_kernel(_key_backward, KEY_GRADIENT, windows, *tensors)
    return d_qkv
