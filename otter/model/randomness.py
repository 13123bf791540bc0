"""Stateless dropout masks, DropPath and AdaLN noise, hashed from the step, sample, lead and layer.

Recomputation, resuming, the batch size and the world size therefore cannot change a random value.
"""

import hashlib
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Odd multipliers, as signed 32-bit integers. The first two are Chris Wellons's "lowbias32".
MIX_1, MIX_2 = 0x7FEB352D, 0x846CA68B - 2**32
ROW_STEP, COLUMN_STEP = 0x9E3779B1 - 2**32, 0x2545F491


def hash_int32(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def _list_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device()  # this call also populates `default_generators`
    return [torch.default_generator, torch.cuda.default_generators[index]]


@contextmanager
def fork_random_state(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore their states on exit."""
    torch_states = [(generator, generator.get_state()) for generator in _list_generators(device)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed := seed % 2**32)
    np.random.seed(seed)
    for generator, _ in torch_states:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in torch_states:
            generator.set_state(state)


def get_generator_states(device: torch.device) -> list[object]:
    """Return a comparable snapshot of the global generators, which any use of them changes."""
    _, numpy_keys, *numpy_rest = np.random.get_state()
    torch_states = [generator.get_state().tolist() for generator in _list_generators(device)]
    return [random.getstate(), list(numpy_keys), numpy_rest, *torch_states]


def mix_bits[Ints: (Tensor, np.ndarray)](x: Ints) -> Ints:
    """Apply a bijection of int32 in which each input bit affects every output bit."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


def derive_odd_keys[Ints: (Tensor, np.ndarray)](seeds: Ints) -> Ints:
    return mix_bits(seeds) | 1


def derive_member_keys(sample_ids: Tensor, members: range) -> Tensor:
    """Map integer `sample_ids` (B,) to int32 keys (B * M,), with each sample's members adjacent."""
    index = torch.arange(members.start, members.stop, dtype=torch.int32, device=sample_ids.device)
    return mix_bits(mix_bits(sample_ids.long().int())[:, None] + index).flatten()


class Dropout(NamedTuple):
    """One application of dropout, at one site in one layer."""

    rate: float
    site: int
    samples: Tensor  # (B,) int32

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**32) - 2**31

    def derive_seeds[T: (Tensor, np.ndarray)](self, samples: T, tokens: T, columns: T) -> tuple[T, T]:
        """Return the seeds of the rows (B, N) and of the columns (D,), from their indices."""
        return samples[:, None] + self.site + tokens * ROW_STEP, (columns * COLUMN_STEP) ^ self.site

    def generate_bits(self, token_count: int, width: int) -> Tensor:
        """Return (B, N, D) uniform int32. The products of random odd row and column keys are pairwise
        independent in their high bits (multiply-shift hashing), at one multiplication per element."""
        index = torch.arange(max(token_count, width), dtype=torch.int32, device=self.samples.device)
        row_seeds, column_seeds = self.derive_seeds(self.samples, index[:token_count], index[:width])
        return derive_odd_keys(row_seeds)[:, :, None] * derive_odd_keys(column_seeds)

    def __call__(self, x: Tensor) -> Tensor:
        """Zero elements of `x` (B, N, D) with probability `rate`. The caller scales by 1 / (1 - rate)."""
        if not self.rate:
            return x
        bits = self.generate_bits(*x.shape[1:])
        return x * torch.ge(bits, self.threshold, out=bits).to(x.dtype)


@dataclass(frozen=True)
class RandomState:
    """The keys that determine all random values of one forward pass."""

    key: int  # a hash of the seed and, in training, the step
    samples: Tensor  # (B,) from `derive_member_keys`
    group: int | None = None  # the DropPath group of all these samples; None disables DropPath
    lead: int = 0

    def create_dropout(self, rate: float, layer_index: int, site_name: str) -> Dropout:
        return Dropout(rate, hash_int32(self.key, self.lead, layer_index, site_name), self.samples)

    def keeps_layer(self, drop_rate: float, layer_index: int) -> bool:
        if self.group is None:
            return True
        return hash_int32(self.key, self.lead, layer_index, self.group) / 2**32 + 0.5 >= drop_rate

    def generate_noise(self, channel_count: int) -> Tensor:
        """Return (B, channel_count) standard normal values."""
        bits = mix_bits(self.create_dropout(0, -1, "noise").generate_bits(1, channel_count)[:, 0])
        return (torch.erfinv((bits.double() + 0.5) / 2**31) * math.sqrt(2)).float()
