"""A small residual convolutional network. docs/extending.md puts it into an ablation row and a sweep."""

import torch.nn.functional as F
from torch import Tensor, nn


class GlobeConv(nn.Conv2d):
    """3 x 3. Longitude wraps around, and the rows at the poles are repeated."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (1, 1, 0, 0), "circular")
        return super().forward(F.pad(x, (0, 0, 1, 1), "replicate"))


class ConvNet(nn.Module):
    """Otter gives the first three arguments. The others come from the row's `options`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        shape: tuple[int, int],
        width: int = 32,
        blocks: int = 3,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.embed = nn.Conv2d(inputs, width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, width), GlobeConv(width), nn.GELU(), nn.Dropout(dropout), GlobeConv(width)
            )
            for _ in range(blocks)
        )
        self.head = nn.Conv2d(width, outputs, 1)
        for parameter in self.head.parameters():  # so the first forecast is persistence
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        """(B, inputs, H, W) -> (B, outputs, H, W): the change of each channel over one step, in z-scores."""
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)
