"""A linear layer's matmuls in FP8."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from otter.kernels.matmul import Matmul
from otter.kernels.operands import FP8, Rows
from otter.kernels.rows import FP8_MAX, MIN_MAGNITUDE

TILE = 64


@triton.jit
def _locate_tile(row_count, column_count, TILE: tl.constexpr):
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    return row, column, (row < row_count) & (column < column_count)


@triton.jit
def _quantise_weight(Master, AbsMax, Weight, Scales, row_count, column_count, TILE: tl.constexpr):
    row, column, mask = _locate_tile(row_count, column_count, TILE)
    scale = tl.maximum(tl.load(AbsMax), MIN_MAGNITUDE) / FP8_MAX
    offsets = row * column_count + column
    tl.store(
        Weight + offsets, (tl.load(Master + offsets, mask) * (1 / scale)).to(Weight.dtype.element_ty), mask
    )
    if tl.program_id(1) == 0:
        tl.store(Scales + row, scale, row < row_count)
    if tl.program_id(0) == 0:
        tl.store(Scales + row_count + column, scale, column < column_count)


@triton.jit
def _transpose_u8(Source, Target, row_count, column_count, TILE: tl.constexpr):
    """A separate kernel, because Triton 3.6 corrupts bytes that are transposed right after an FP8 cast."""
    row, column, mask = _locate_tile(row_count, column_count, TILE)
    tl.store(Target + row + column * row_count, tl.load(Source + row * column_count + column, mask), mask)


class Fp8Matmul(Matmul):
    """Compute the output and the input gradient in FP8. The weight gradient stays in 16 bits: it sums over
    rows with different scales, and the transposes that FP8 needs would cancel most of the gain."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(linear, dtype)
        row_count, column_count = linear.weight.shape
        self.copies = self.copies[1:]
        # FP8 matmuls require a column-major second operand.
        self.weight = self.master_weight.new_empty(column_count, row_count, dtype=FP8).T
        self.transposed = self.master_weight.new_empty(row_count, column_count, dtype=FP8).T
        self.scales = self.master_weight.new_empty(1, row_count + column_count)
        self.output_scales = self.scales[0, :row_count].view(1, -1)
        self.input_scales = self.scales[0, row_count:].view(1, -1)

    @staticmethod
    def refresh_weights(matmuls: Sequence[Matmul]) -> None:
        Matmul.refresh_weights(matmuls)
        abs_maxima = torch._foreach_norm([matmul.master_weight for matmul in matmuls], torch.inf)
        for matmul, abs_max in zip(matmuls, abs_maxima):
            assert isinstance(matmul, Fp8Matmul)
            row_count, column_count = matmul.master_weight.shape
            grid, sizes = (-(-row_count // TILE), -(-column_count // TILE)), (row_count, column_count, TILE)
            _quantise_weight[grid](matmul.master_weight, abs_max, matmul.transposed, matmul.scales, *sizes)
            _transpose_u8[grid](matmul.transposed.view(torch.uint8), matmul.weight.view(torch.uint8), *sizes)

    def forward(self, x: Rows) -> Tensor:
        assert self.output_scales is not None
        return self._multiply_scaled(x, self.transposed, self.output_scales, self.bias)

    def compute_input_gradient(self, dy: Rows) -> Tensor:
        return self._multiply_scaled(dy, self.weight, self.input_scales, None)

    def _multiply_scaled(self, x: Rows, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        assert x.quantised is not None and x.scales is not None
        return torch._scaled_mm(
            x.quantised, weight, x.scales, scales, bias, out_dtype=self.dtype, use_fast_accum=True
        )
