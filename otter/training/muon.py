"""Muon, batched over matrices of one shape. It follows `torch.optim.Muon` with `match_rms_adamw`."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from otter.kernels.cpu import muon as cpu_muon
from otter.kernels.references import MUON_REFERENCES, find_edit
from otter.kernels.selfcheck import Comparisons, find_defect

logger = logging.getLogger(__name__)

A, B, C = 3.4445, -4.7750, 2.0315  # the coefficients of the quintic Newton-Schulz step
MIN_NORM = 1e-7
BATCH_ELEMENTS = 2**27  # limits the temporary memory to about 1 GB


class Matrix(NamedTuple):
    weight: Tensor
    gradient: Tensor
    momentum: Tensor


def compute_directions(
    matrices: Sequence[Matrix], clip: Tensor, momentum: float, cpu_dtype: torch.dtype = torch.float32
) -> Tensor:
    """Update each momentum with its clipped gradient. Return the stacked Nesterov directions, of norm 1."""
    gradients = torch.stack([matrix.gradient for matrix in matrices]).mul_(clip)
    momenta = [matrix.momentum for matrix in matrices]
    torch._foreach_lerp_(momenta, gradients.unbind(), 1 - momentum)
    directions = gradients.lerp_(torch.stack(momenta), momentum)
    directions /= torch.linalg.matrix_norm(directions, keepdim=True).clamp(min=MIN_NORM)
    return directions.half() if directions.is_cuda else directions.to(cpu_dtype)


def multiply_symmetric(
    left: Tensor, right: Tensor, alpha: float = 1, beta: float = 0, diagonal: float = 0
) -> Tensor:
    """Return alpha * left @ right + beta * left + diagonal * I, where the product is symmetric."""
    product = torch.baddbmm(left, left, right, beta=beta, alpha=alpha) if beta else left.bmm(right)
    if diagonal:
        product.diagonal(dim1=1, dim2=2).add_(diagonal)
    return product


def apply_updates(matrices: Sequence[Matrix], updates: Tensor, rate: float, decay: float) -> None:
    weights = [matrix.weight for matrix in matrices]
    torch._foreach_mul_(weights, 1 - decay)
    torch._foreach_add_(weights, updates.float().unbind(), alpha=-rate)


class MuonOps(NamedTuple):
    """The routines that `otter.kernels` can replace, and the maximum element count of one call."""

    compute_directions: Callable[[Sequence[Matrix], Tensor, float], Tensor] = compute_directions
    multiply_symmetric: Callable[..., Tensor] = multiply_symmetric
    apply_updates: Callable[[Sequence[Matrix], Tensor, float, float], None] = apply_updates
    batch_elements: int = BATCH_ELEMENTS


def orthogonalise_batch(x: Tensor, multiply: Callable[..., Tensor] = multiply_symmetric) -> Tensor:
    """Apply five Newton-Schulz steps X <- P(X X^T) X to a stack of matrices, with P(R) = A + B R + C R^2.

    For an aspect ratio of 2 or more, several steps run on the small Gram matrix R <- P R P, and their product
    is applied to X once. Rounding gives R negative eigenvalues, which each step amplifies twelvefold, so R
    is recomputed after two steps, and in bf16 after every step.
    """
    rows, columns = x.shape[1:]
    use_gram = max(rows, columns) >= 2 * min(rows, columns) and x.dtype != torch.bfloat16
    for step_count in (2, 3) if use_gram else (1,) * 5:
        gram = multiply(x.mT, x) if rows > columns else multiply(x, x.mT)
        total = polynomial = multiply(gram, gram.mT, C, B, A)
        for _ in range(step_count - 1):
            gram = multiply(multiply(polynomial, gram.mT), polynomial.mT)
            polynomial = multiply(gram, gram.mT, C, B, A)
            total = multiply(polynomial, total.mT)
        x = x.bmm(total) if rows > columns else total.bmm(x)
    return x


def _compare_ops(fast_ops: MuonOps, shape: tuple[int, int], device: torch.device) -> Comparisons:
    """Give each routine the same input as its eager version, so that no error hides another."""
    inputs = torch.randn(3, *shape, device=device, generator=torch.Generator(device).manual_seed(0))
    fast, eager = Matrix(*(x.clone() for x in inputs)), Matrix(*inputs)
    clip = inputs.new_tensor(0.5)
    directions = compute_directions([eager], clip, 0.75)
    yield "the direction", fast_ops.compute_directions([fast], clip, 0.75).float(), directions.float()
    yield "the momentum", fast.momentum, eager.momentum
    updates = orthogonalise_batch(directions, fast_ops.multiply_symmetric)
    yield (
        "the orthogonalisation",
        updates.float(),
        orthogonalise_batch(directions.float(), multiply_symmetric),
    )
    fast_ops.apply_updates([fast], updates, math.sqrt(max(shape)), 0.5)  # both terms then have the same size
    apply_updates([eager], updates, math.sqrt(max(shape)), 0.5)
    yield "the updated weight", fast.weight, eager.weight


def select_muon_ops(
    shapes: Sequence[torch.Size], device: torch.device, fused: bool, cpu_dtype: torch.dtype | None
) -> MuonOps:
    """Return the fastest routines that compute what this module's do, for matrices of `shapes`.

    `fused` and `cpu_dtype` come from the `Engine`.
    """
    batch_elements = cpu_muon.BATCH_ELEMENTS if cpu_dtype else BATCH_ELEMENTS
    eager_ops = MuonOps(compute_directions, multiply_symmetric, apply_updates, batch_elements)
    if cpu_dtype == torch.bfloat16:
        return eager_ops._replace(compute_directions=partial(compute_directions, cpu_dtype=cpu_dtype))
    if not shapes or not (fused or cpu_dtype):
        return eager_ops
    rows, columns = max(shapes, key=torch.Size.numel)
    if fused:
        from otter.kernels import muon  # imports Triton

        ops = MuonOps(muon.compute_directions, muon.multiply_symmetric, muon.apply_updates)
    else:
        ops = eager_ops._replace(multiply_symmetric=cpu_muon.multiply_symmetric)
        rows, columns = (min(size, 2 * cpu_muon.STRIP_ROWS) for size in (rows, columns))
    compare = partial(_compare_ops, ops, (rows, columns), device)
    if defect := find_edit(MUON_REFERENCES) or find_defect(compare, "muon" if fused else "float32"):
        logger.warning("Muon's kernels %s. Its update runs in eager torch, which is slower.", defect)
    return eager_ops if defect else ops


def apply_muon_step(
    matrices: Sequence[Matrix],
    clip: Tensor,
    learning_rate: float,
    momentum: float,
    weight_decay: float,
    ops: MuonOps,
) -> None:
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.weight.shape].append(matrix)
    for shape, group in by_shape.items():
        rate = learning_rate * 0.2 * math.sqrt(max(shape))  # matches the typical RMS of AdamW's update
        for batch in batched(group, max(1, ops.batch_elements // shape.numel())):
            updates = orthogonalise_batch(
                ops.compute_directions(batch, clip, momentum), ops.multiply_symmetric
            )
            ops.apply_updates(batch, updates, rate, learning_rate * weight_decay)
