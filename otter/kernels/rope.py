"""RoPE in registers. Angles are recomputed, since a table would cost as much bandwidth as the data."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from otter.kernels.launch import Kernel
from otter.kernels.rows import next_power_of_two
from otter.model.attention import ROPE_BASE, WindowAttention

LOG2_BASE = tl.constexpr(math.log2(ROPE_BASE))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def compute_rotation(y, x, start, COUNT: tl.constexpr, HEAD: tl.constexpr):
    """Return cosines and sines (tokens, COUNT / 2) of `COUNT` channels from `start`, at window (y, x)."""
    pair = (start // 2 + tl.arange(0, COUNT // 2)) % (HEAD // 2)
    frequency = tl.exp2((pair % (HEAD // 4)).to(tl.float32) * (-LOG2_BASE / (HEAD // 4)))
    row_frequency = tl.where(pair < HEAD // 4, frequency, 0.0)
    y_angle = y.to(tl.float32)[:, None] * row_frequency[None, :]
    angle = y_angle + x.to(tl.float32)[:, None] * (frequency - row_frequency)[None, :]
    if INTERPRETED:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:  # one instruction each, accurate to 1e-5 for the small angles within a window
        cos, sin = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    return cos, sin


@triton.jit
def compute_token_rotation(
    token, width, shift, start, COUNT: tl.constexpr, HEAD: tl.constexpr, WINDOW: tl.constexpr
):
    y, x = (token // width + shift) % WINDOW, (token % width + shift) % WINDOW
    return compute_rotation(y, x, start, COUNT, HEAD)


@triton.jit
def rotate_pairs(x, cos, sin):
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@Kernel
def _rotate_qk(
    Qkv, width, shift, D: tl.constexpr, HEAD: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr
):
    token, start = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * BLOCK
    columns = start + tl.arange(0, BLOCK)[None, :]
    Q = Qkv + tl.program_id(0).to(tl.int64) * (3 * D) + columns
    q, k = tl.load(Q, columns < D).to(tl.float32), tl.load(Q + D, columns < D).to(tl.float32)
    cos, sin = compute_token_rotation(token, width, shift, start, BLOCK, HEAD, WINDOW)
    tl.store(Q, rotate_pairs(q, cos, sin), columns < D)
    tl.store(Q + D, rotate_pairs(k, cos, sin), columns < D)


def apply_rope(qkv: Tensor, windows: WindowAttention) -> None:
    """Rotate Q and K of `qkv` (B * N, 3 D) in place."""
    width = qkv.shape[1] // 3
    block = min(512, next_power_of_two(width))
    sizes = (windows.grid[1], windows.shift, width, width // windows.heads, windows.window, block)
    _rotate_qk((len(qkv), -(-width // block), 1), qkv, *sizes, warps=1)
