"""A linear layer's three matmuls on a CPU."""

import torch
from torch import Tensor, nn

from otter.kernels.cpu.processor import prefers_onednn
from otter.kernels.matmul import Matmul
from otter.kernels.operands import Rows


def multiply_matrices(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `a @ b + bias`, without gradients."""
    if bias is None:
        return a.mm(b)
    if prefers_onednn():  # `addmm` would first fill the result with the bias, then read it back
        return torch.ops.mkldnn._linear_pointwise.default(a, b.T, bias, "none", [], "")
    return torch.addmm(bias, a, b)


class CpuMatmul(Matmul):
    """A parameter that already has `dtype` is used in place, without a copy."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        self.master_weight, self.dtype, self.copies = linear.weight, dtype, []
        self.weight = self._cast_parameter(linear.weight)
        self.transposed = self.weight.T
        self.bias = None if linear.bias is None else self._cast_parameter(linear.bias)

    def _cast_parameter(self, parameter: Tensor) -> Tensor:
        if parameter.dtype == self.dtype:
            return parameter.detach()
        copy = torch.empty_like(parameter, dtype=self.dtype)
        self.copies.append((copy, parameter))
        return copy

    def forward(self, x: Rows) -> Tensor:
        return multiply_matrices(x.operand, self.transposed, self.bias)

    def compute_input_gradient(self, dy: Rows) -> Tensor:
        return multiply_matrices(dy.operand, self.weight)

    def backward(self, x: Rows, dy: Rows) -> Tensor:
        """A bf16 matmul sums in float32 and rounds once. Micro-batches and leads accumulate in float32."""
        d_weight, left, right = self.master_weight.grad, dy.operand.T, x.operand
        assert d_weight is not None
        if right.dtype != d_weight.dtype:
            d_weight += multiply_matrices(left, right)
        elif len(right) > d_weight.shape[0] > d_weight.shape[1]:  # MKL is faster this way round
            d_weight += right.T.mm(dy.operand).T
        else:
            d_weight.addmm_(left, right)
        return self.compute_input_gradient(dy)
