"""A linear layer's three matmuls, on low-precision weight copies refreshed once per optimiser step."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from otter.kernels.operands import Rows


class Matmul:
    """16-bit matmuls. The weight gradient is accumulated in float32 within the matmul."""

    output_scales: Tensor | None = None  # (1, outputs), of a quantised `transposed`

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        self.master_weight, self.dtype = linear.weight, dtype
        self.weight = torch.empty_like(linear.weight, dtype=dtype)
        self.transposed = self.weight.T
        self.bias = None if linear.bias is None else torch.empty_like(linear.bias, dtype=dtype)
        self.copies = [(self.weight, linear.weight), (self.bias, linear.bias)][: 1 + (self.bias is not None)]

    @staticmethod
    def refresh_weights(matmuls: Sequence["Matmul"]) -> None:
        if pairs := [pair for matmul in matmuls for pair in matmul.copies]:
            copies, sources = zip(*pairs)
            torch._foreach_copy_(copies, sources)

    def forward(self, x: Rows) -> Tensor:
        assert x.values is not None
        if self.bias is None:
            return x.values @ self.transposed
        return torch.addmm(self.bias, x.values, self.transposed)

    def compute_input_gradient(self, dy: Rows) -> Tensor:
        assert dy.values is not None
        return dy.values @ self.weight

    def backward(self, x: Rows, dy: Rows) -> Tensor:
        """Accumulate the weight gradient, and return the input gradient."""
        d_weight, dx = self.master_weight.grad, self.compute_input_gradient(dy)
        assert d_weight is not None and x.values is not None and dy.values is not None
        if x.values.dtype == d_weight.dtype:
            d_weight.addmm_(dy.values.T, x.values)
        else:
            torch.addmm(d_weight, dy.values.T, x.values, out_dtype=d_weight.dtype, out=d_weight)
        return dx
