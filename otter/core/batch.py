"""The tensors that pass from the data to the model."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Float32 fields in physical units."""

    history: Tensor  # (B, T, C, H, W), oldest first
    static: Tensor  # (B, S, H, W)
    hours: Tensor  # (B,) float64 hours since 1979-01-01 at the newest frame, or its serial number
    target: Tensor  # (B, K, C, H, W); K may be 0
