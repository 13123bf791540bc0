"""The permutation of tokens into square tiles, and its inverse."""

from typing import Any

import torch
from torch import Tensor, nn


class TokenOrder(nn.Module):
    """The permutation from a grid's row-major order to tile order, after rolling both axes by `shift`."""

    order: Tensor
    inverse: Tensor

    def __init__(self, grid: tuple[int, int], side: int, shift: int = 0) -> None:
        super().__init__()
        height, width = grid
        rolled = torch.arange(height * width).view(grid).roll((shift, shift), (0, 1))
        order = rolled.view(height // side, side, width // side, side).transpose(1, 2).flatten()
        self.register_buffer("order", order, persistent=False)
        self.register_buffer("inverse", order.argsort(), persistent=False)

    def gather(self, x: Tensor) -> Tensor:
        """Permute `x` (B, N, D) from grid order to tile order."""
        return _Permute.apply(x, self.order, self.inverse)

    def scatter(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, self.inverse, self.order)


def _select_tokens(x: Tensor, order: Tensor) -> Tensor:
    # index_select reaches memory bandwidth only when it copies whole rows of a matrix.
    rows = order + torch.arange(0, len(x) * len(order), len(order), device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(x.shape)


class _Permute(torch.autograd.Function):
    """The gradient is the inverse gather, which is cheaper than autograd's scatter-add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return _select_tokens(x, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _select_tokens(gradient, ctx.inverse), None, None
