"""Dropout in Triton, with the same masks as `otter.model.randomness`."""

import triton
import triton.language as tl
from torch import Tensor

from otter.model import randomness

MIX_1, MIX_2 = tl.constexpr(randomness.MIX_1), tl.constexpr(randomness.MIX_2)
ROW_STEP, COLUMN_STEP = tl.constexpr(randomness.ROW_STEP), tl.constexpr(randomness.COLUMN_STEP)


def unpack_dropout(dropout: randomness.Dropout | None) -> tuple[Tensor | None, int, int]:
    return (dropout.samples, dropout.site, dropout.threshold) if dropout and dropout.rate else (None, 0, 0)


@triton.jit
def mix_bits(x):
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def hash_columns(columns, site):
    return mix_bits((columns * COLUMN_STEP) ^ site) | 1


@triton.jit
def apply_dropout(x, Samples, sample, token, keys, site, threshold):
    """Compute `Dropout.__call__` for one token."""
    if Samples is not None:
        row_key = mix_bits(tl.load(Samples + sample) + site + tl.cast(token, tl.int32) * ROW_STEP) | 1
        x = tl.where(row_key * keys >= threshold, x, 0.0)
    return x
