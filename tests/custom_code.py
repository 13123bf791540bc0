"""The source files of a custom network and of custom losses."""

from textwrap import dedent

BLOCKS = """
from torch import nn

def block(width, dropout):
    return nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.Dropout2d(dropout))
"""
NETWORK = """
from __future__ import annotations

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Sizes:
    width: int = 6
    dropout: float = 0.25


class Net(nn.Module):
    def __init__(self, inputs, outputs, shape, **options):
        from blocks import block

        super().__init__()
        self.sizes = sizes = Sizes(**options)
        self.first = nn.Conv2d(inputs, sizes.width, 1)
        self.block = self.tied = block(sizes.width, sizes.dropout)
        self.unused = nn.Linear(2, 2)
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)
        self.spectral = nn.Parameter(torch.ones(shape[1] // 2 + 1, dtype=torch.cfloat))
        self.register_buffer("unsaved", torch.randn(sizes.width, *shape), persistent=False)
        self.last = nn.Conv2d(sizes.width, outputs, 1)

    def forward(self, x):
        x = self.tied(self.block(self.first(x) + self.unsaved)) * self.frozen
        x = torch.fft.irfft(torch.fft.rfft(x) * self.spectral, x.shape[-1])
        if self.training and self.sizes.dropout:
            x = x * random.uniform(0.9, 1.1)
        return self.last(F.dropout(x, self.sizes.dropout, self.training)) / 10
"""
LOSSES = """
def mae(forecast, truth):
    forecast -= truth[:, None]
    return forecast.abs().mean(1)


def crps(forecast, truth):
    members = forecast.shape[1]
    spread = (forecast[:, :, None] - forecast[:, None]).abs().sum((1, 2)) / (2 * members * (members - 1))
    return (forecast - truth[:, None]).abs().mean(1) - spread
"""


def write_sources(parent_directory):
    """Write the files to a subdirectory of `parent_directory` whose name has a space, and return it."""
    (directory := parent_directory / "my code").mkdir(exist_ok=True)
    for name, text in {"mine.py": NETWORK, "blocks.py": BLOCKS, "losses.py": LOSSES}.items():
        (directory / name).write_text(dedent(text))
    return directory
