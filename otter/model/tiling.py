"""Padding of a grid of any size to whole patches and windows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from otter.config.run import ModelSettings

AUTOMATIC_WINDOWS = range(4, 16)


@dataclass(frozen=True)
class Tiling:
    shape: tuple[int, int]
    patch: int
    window: int
    levels: int  # the number of times that the U-Net halves the token grid

    @classmethod
    def from_settings(cls, model: ModelSettings, shape: tuple[int, int]) -> "Tiling":
        """If `model.window` is None, use the largest of the windows that give the fewest tokens."""
        windows = [model.window] if model.window else reversed(AUTOMATIC_WINDOWS)
        options = [cls(shape, model.patch, window, len(model.depths) // 2) for window in windows]
        return min(options, key=lambda option: option.tokens[0] * option.tokens[1])

    @property
    def tokens(self) -> tuple[int, int]:
        """Patches overlap by one row, so h tokens cover h * patch + 1 rows."""
        unit = self.window * 2**self.levels
        rows, columns = max(1, self.shape[0] - 1), self.shape[1]
        return -(-rows // (unit * self.patch)) * unit, -(-columns // (unit * self.patch)) * unit

    @property
    def padded(self) -> tuple[int, int]:
        return self.tokens[0] * self.patch + 1, self.tokens[1] * self.patch

    @property
    def margins(self) -> tuple[int, int]:
        """The numbers of padding rows above the data and of padding columns to its left."""
        return (self.padded[0] - self.shape[0]) // 2, (self.padded[1] - self.shape[1]) // 2

    def compute_source_indices(self, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        """Return the data index of each padded row and column. Edge rows repeat, and longitude wraps."""
        rows, columns = (torch.arange(n, device=device) - m for n, m in zip(self.padded, self.margins))
        return rows.clamp(0, self.shape[0] - 1), columns % self.shape[1]

    def pad(self, x: Tensor) -> Tensor:
        if self.padded == self.shape:
            return x
        rows, columns = self.compute_source_indices(x.device)
        if x.is_cpu and self.padded[1] == self.shape[1]:  # copying whole rows is faster
            return x.index_select(-2, rows)
        return x[..., rows[:, None], columns]

    def crop(self, x: Tensor) -> Tensor:
        top, left = self.margins
        return x[..., top : top + self.shape[0], left : left + self.shape[1]]
