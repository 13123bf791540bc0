"""CPU versions of `tokenise` and `untokenise`: one copy and one float32 matmul each."""

from typing import Any

import torch
from torch import Tensor

from otter.model.unet import UNet


def _view_patches(fields: Tensor, patch: int) -> Tensor:
    """View `fields` (B, C, H, W) as (C, patch + 1, patch, B, rows, columns). Patches overlap by one row."""
    return fields.unfold(2, patch + 1, patch).unfold(3, patch, patch).permute(1, 4, 5, 0, 2, 3)


def _unfold_patches(fields: Tensor, patch: int) -> Tensor:
    """Return one row per feature, so that the copy reads and writes along longitude.

    NumPy copies such short, strided rows twice as fast as torch.
    """
    windows = _view_patches(fields.detach(), patch)
    features = fields.new_empty(windows.shape)
    features.numpy()[:] = windows.numpy()
    return features.view(windows.shape[:3].numel(), -1)


def _fold_patches(features: Tensor, shape: tuple[int, ...], patch: int) -> Tensor:
    fields = features.new_empty(shape)
    windows = _view_patches(fields, patch).numpy()
    patches = features.detach().reshape(windows.shape).numpy()
    for column in range(patch):  # keeps the innermost loop along a grid row instead of across a patch
        windows[:, :patch, column] = patches[:, :patch, column]
    fields[:, :, -1] = 0
    for column in range(patch):
        windows[:, patch, column] += patches[:, patch, column]
    return fields


class _Unfold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fields: Tensor, patch: int) -> Tensor:
        ctx.shape, ctx.patch = fields.shape, patch
        return _unfold_patches(fields, patch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _fold_patches(gradient, ctx.shape, ctx.patch), None


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, shape: tuple[int, ...], patch: int) -> Tensor:
        ctx.patch = patch
        return _fold_patches(features, shape, patch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _unfold_patches(gradient, ctx.patch), None, None


def tokenise(network: UNet, x: Tensor) -> Tensor:
    features, embed = _Unfold.apply(x, network.model.patch), network.embed
    tokens = embed.weight.flatten(1).mm(features).T.contiguous().unflatten(0, (len(x), -1))
    if network.position is None:
        return tokens + embed.bias
    return tokens + (network.position(network.harmonics) + embed.bias)


def untokenise(network: UNet, x: Tensor) -> Tensor:
    weight = network.head.weight
    features = weight.flatten(1).T.mm(x.flatten(0, 1).T)
    return _Fold.apply(features, (len(x), weight.shape[1], *network.tiling.padded), network.model.patch)
