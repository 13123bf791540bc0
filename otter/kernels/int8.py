"""A linear layer's three matmuls in INT8. The torch operations here run on a CPU, and are the reference for
the GPU kernels in `int8_matmul.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from otter.kernels.matmul import Matmul
from otter.kernels.operands import INT8, MIN_MAGNITUDE, Rows

INT8_MAX = 127.0


class Int8Matmul(Matmul):
    """Each token, and each output's weights, have a scale. The sum of a gradient runs across these scales,
    so its operands are first rounded again to a common scale, as they are transposed."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        self.master_weight, self.dtype = linear.weight, dtype
        self.bias = None if linear.bias is None else torch.empty_like(linear.bias, dtype=dtype)
        self.copies = [] if self.bias is None else [(self.bias, linear.bias)]
        self.columns: tuple[Tensor, Tensor] | None = None  # the transposed weight and its scale

    @staticmethod
    def refresh_weights(matmuls: Sequence[Matmul]) -> None:
        Matmul.refresh_weights(matmuls)
        for matmul in matmuls:
            assert isinstance(matmul, Int8Matmul)
            _, quantised, scales = matmul.quantise_rows(matmul.master_weight.detach())
            assert quantised is not None and scales is not None
            matmul.transposed, matmul.output_scales, matmul.columns = quantised.T, scales.T, None

    def forward(self, x: Rows) -> Tensor:
        assert self.output_scales is not None
        return self.multiply_rows(x, self.transposed.T, self.output_scales, self.bias)

    def compute_input_gradient(self, dy: Rows) -> Tensor:
        if self.columns is None:  # a forecast never needs them
            assert self.output_scales is not None
            scale = self.output_scales.max()
            self.columns = self.transpose_rows(self.transposed.T, self.output_scales.T / scale), scale
        return self.multiply_rows(dy, *self.columns, None)

    def backward(self, x: Rows, dy: Rows) -> Tensor:
        assert x.scales is not None and dy.scales is not None and self.master_weight.grad is not None
        factors, scale = self.balance_scales(x.scales, dy.scales)
        left, right = (self.transpose_rows(rows.operand, factors) for rows in (dy, x))
        self.accumulate_product(self.master_weight.grad, left, right, scale)
        return self.compute_input_gradient(dy)

    @staticmethod
    def quantise_rows(x: Tensor) -> Rows:
        scales = x.abs().amax(1, keepdim=True).float().clamp_(min=MIN_MAGNITUDE) / INT8_MAX
        return Rows(x, (x * scales.reciprocal()).round_().to(INT8), scales)

    @staticmethod
    def balance_scales(x_scales: Tensor, dy_scales: Tensor) -> tuple[Tensor, Tensor]:
        """Return `factors` (N, 1), at most 1, and `scale`, with factors^2 * scale = x_scales * dy_scales.

        Both operands take the factors, so a token with a small gradient loses equally few bits in each.
        """
        roots = x_scales.sqrt() * dy_scales.sqrt()
        max_root = roots.max()
        return roots / max_root, max_root * max_root

    @staticmethod
    def transpose_rows(quantised: Tensor, factors: Tensor) -> Tensor:
        """Return the transpose of `quantised * factors`, rounded. Its rows may be padded with zeros."""
        return (quantised * factors).round_().to(INT8).T

    def multiply_rows(self, x: Rows, weight: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias`. `weight_scales` is (1, outputs), or a scalar."""
        assert x.scales is not None
        # Torch's integer matmul is a hundred times slower on many CPUs.
        product = x.operand.float().mm(weight.T.float()).mul_(x.scales * weight_scales)
        return (product if bias is None else product.add_(bias)).to(self.dtype)

    @staticmethod
    def accumulate_product(total: Tensor, left: Tensor, right: Tensor, scale: Tensor) -> None:
        """Add `scale * left @ right.T` to `total`."""
        total.addcmul_(left.float().mm(right.T.float()), scale)
