"""The operands that a stage's kernels exchange, on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from otter.model.randomness import Dropout

FP8, INT8 = torch.float8_e4m3fn, torch.int8
QUANTISED_DTYPES = {"fp8": FP8, "int8": INT8}  # by precision
MIN_MAGNITUDE = 1e-30  # of a row's largest value, so that a row of zeros has a scale


@contextmanager
def skip_view_tracking() -> Iterator[None]:
    """Skip autograd's view and version tracking, which `no_grad` retains and which slows small steps.

    `inference_mode` also skips it, but its tensors cannot be saved for a backward pass.
    """
    with torch._C._AutoDispatchBelowADInplaceOrView():
        yield


class Rows(NamedTuple):
    """A (row_count, width) operand. In 8 bits, `quantised * scales` approximates `values`. Each row has its
    own scale, so that no row depends on another row or on earlier steps."""

    values: Tensor | None
    quantised: Tensor | None = None
    scales: Tensor | None = None  # (row_count, 1)

    @property
    def operand(self) -> Tensor:
        """The tensor that the forward matmul reads."""
        operand = self.values if self.quantised is None else self.quantised
        assert operand is not None
        return operand

    def select_saved(self) -> "Rows":
        """Return only the tensors that the weight gradient reads."""
        if self.quantised is None:
            return self
        return self._replace(values=None) if self.quantised.dtype == INT8 else Rows(self.values)

    @classmethod
    def allocate(
        cls, row_count: int, width: int, template: Tensor, quantised_dtype: torch.dtype | None, save: bool
    ) -> "Rows":
        """With `save`, include what the weight gradient reads. With FP8, that is the 16-bit values."""
        if quantised_dtype is None:
            return cls(template.new_empty(row_count, width))
        values = template.new_empty(row_count, width) if save and quantised_dtype == FP8 else None
        quantised = template.new_empty(row_count, width, dtype=quantised_dtype)
        return cls(values, quantised, template.new_empty(row_count, 1, dtype=torch.float32))


class Branch(NamedTuple):
    """How a branch's output is added to the residual stream."""

    scale: float
    dropout: Dropout | None
    bias: Tensor  # of the branch's last matmul; the backward pass accumulates its gradient


class Stream(NamedTuple):
    """The residual stream `x` (B, N, D), and the branch outputs that are not yet added to it.

    Reading attention's 16-bit output twice is cheaper than storing the float32 sum in mid-layer.
    """

    x: Tensor
    attention: tuple[Tensor, Branch] | None = None
    ffn: tuple[Tensor, Branch] | None = None


class Affine(NamedTuple):
    """A LayerNorm's weight and bias, or their gradients: (D,), or (B, D) if they differ by sample."""

    weight: Tensor
    bias: Tensor

    @property
    def stride(self) -> int:
        return self.weight.stride(0) if self.weight.ndim == 2 else 0


# Inputs of a norm's backward pass: the output gradient, two saved tensors, the affine and its gradient.
SavedNorm = tuple[Tensor, Tensor, Tensor, Affine, Affine]
