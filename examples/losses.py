"""A loss at each grid point. Otter applies the area and channel weights."""

import torch.nn.functional as F
from torch import Tensor


def huber(forecast: Tensor, truth: Tensor) -> Tensor:
    """Z-scores (B, M, C, H, W) and (B, C, H, W) -> (B, C, H, W). Squared near zero, and absolute beyond."""
    return F.smooth_l1_loss(forecast.mean(1), truth, reduction="none", beta=0.1)
