"""Muon's `multiply_symmetric` in float32, with about half of the operations."""

from itertools import pairwise

import torch
from torch import Tensor

STRIP_ROWS = 128  # thinner strips skip more of the matmul, but run less efficiently
BATCH_ELEMENTS = 2**20  # a stack of this size stays in the cache for all Newton-Schulz steps


def multiply_symmetric(a: Tensor, b: Tensor, alpha: float = 1, beta: float = 0, shift: float = 0) -> Tensor:
    """Return `alpha * a @ b + beta * a + shift * I`, computing the upper triangle in strips of rows."""
    size = a.shape[1]
    if (strip_count := size // STRIP_ROWS) < 2:
        result = torch.baddbmm(a, a, b, beta=beta, alpha=alpha) if beta else a.bmm(b)
    else:
        result = a.new_empty(len(a), size, size)
        for start, end in pairwise(size * strip // strip_count for strip in range(strip_count + 1)):
            rows, out = a[:, start:end], result[:, start:end, start:]
            addend = rows[:, :, start:] if beta else out
            torch.baddbmm(addend, rows, b[:, :, start:], beta=beta, alpha=alpha, out=out)
            result[:, end:, start:end] = result[:, start:end, end:].mT
    if shift:
        result.diagonal(dim1=1, dim2=2).add_(shift)
    return result
