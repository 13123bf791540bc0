"""Fused `tokenise`: patches, position and bias in one fp16 matmul with a float32 result."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from otter.model.unet import UNet

ALIGNMENT = 16  # of the matmul's inner dimension


def _multiply_to_float32(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)


class _Embed(torch.autograd.Function):
    """The inputs are z-scores, which fit fp16. Gradients need the range of bf16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, harmonics: Tensor | None, patch: int) -> Tensor:
        windows = x.unfold(2, patch + 1, patch).unfold(3, patch, patch).permute(1, 4, 5, 0, 2, 3)
        ctx.size, ctx.shape, ctx.patch = windows.shape[:3].numel(), x.shape, patch
        # One row per feature, so that the copy reads and writes contiguously along longitude.
        dtype = torch.half if x.is_cuda else None
        features = x.new_empty(weight.shape[1], len(x), windows.shape[4:].numel(), dtype=dtype)
        features[: ctx.size].view(windows.shape).copy_(windows)
        end = ctx.size
        if harmonics is not None:
            end += harmonics.shape[1]
            features[ctx.size : end] = harmonics.T[:, None]
        features[end:] = 1
        ctx.save_for_backward(features, weight)
        tokens = _multiply_to_float32(features.flatten(1).T, weight.to(features.dtype).T)
        return tokens.unflatten(0, features.shape[1:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        compute_dtype = torch.bfloat16 if dy.is_cuda else dy.dtype
        features, weight = (saved.to(compute_dtype) for saved in ctx.saved_tensors)
        dy, dx = dy.to(compute_dtype), None
        if ctx.needs_input_grad[0]:
            patches = (weight.T.expand(len(dy), -1, -1) @ dy.mT)[:, : ctx.size].float()
            dx = F.fold(patches, ctx.shape[2:], (ctx.patch + 1, ctx.patch), stride=ctx.patch)
        return dx, _multiply_to_float32(dy.flatten(0, 1).T, features.flatten(1).T), None, None


def tokenise(network: UNet, x: Tensor) -> Tensor:
    columns, bias = [network.embed.weight.flatten(1)], network.embed.bias
    assert bias is not None
    if network.position is not None:
        columns, bias = [*columns, network.position.weight], bias + network.position.bias
    padding = -(sum(part.shape[1] for part in columns) + 1) % ALIGNMENT
    weight = torch.cat([*columns, F.pad(bias[:, None], (0, padding))], dim=1)
    return _Embed.apply(x, weight, network.harmonics, network.model.patch)
