"""One forecast's contribution to every metric, summed along longitude, with no host synchronisation."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor

EARTH_RADIUS_M = 6_367_500  # as in WeatherBench 2
# Up to this size, comparing all pairs of members takes less time than sorting them.
MAX_PAIRWISE_MEMBERS = 64


def compute_zonal_sums(
    forecast: Tensor, truth: Tensor, climatology: Tensor | None, dither: Tensor, workspace: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the moments (B, C, Q, H), as in `Layout.moments`, and rank counts (B, C, H, M + 1) if M > 1.

    `forecast` is (B, M, C, H, W), and the references are (B, C, H, W). `workspace` has three rows of at least
    the forecast's size: on a CPU, allocating memory for each step can cost more than the arithmetic.
    """
    members = forecast.shape[1]
    errors, buffer, anomalies = (row[: forecast.numel()].view(forecast.shape) for row in workspace)
    # Subtract first: a float32 mean of geopotential itself would round away part of a small error.
    torch.sub(forecast, truth[:, None], out=errors)
    error, ranks, member_sums = errors[:, 0], None, []
    if members > 1:
        error, ranks = errors.mean(1), _count_ranks(errors, dither, buffer)
        skill = torch.abs(errors, out=buffer).sum(-1).mean(1)
        deviations = errors.sub_(error[:, None])
        crps = skill - _sum_pair_distances(deviations, buffer) / (members * (members - 1))
        member_sums = [crps, deviations.square_().sum(-1).sum(1) / (members - 1)]

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return torch.mul(left, right, out=buffer[:, 0]).sum(-1)

    sums = [error.sum(-1), torch.abs(error, out=buffer[:, 0]).sum(-1), dot(error, error)]
    if climatology is not None:
        observed = torch.sub(truth, climatology, out=anomalies[:, 0])
        predicted = error.add_(observed)
        sums += [dot(predicted, observed), dot(predicted, predicted), dot(observed, observed)]
    return torch.stack(sums + member_sums, 2), ranks


def compute_brier_sums(
    forecast: Tensor, truth: Tensor, mean: Tensor, std: Tensor, quantiles: Sequence[float], workspace: Tensor
) -> Tensor:
    """Return sums (B, C, Q, H) as in `Layout.brier_names`. The event is exceeding a Gaussian quantile."""
    members, sums = forecast.shape[1], []
    above, buffer, outcome = (row[: forecast.numel()].view(forecast.shape) for row in workspace)
    threshold, outcome, mean, spread = buffer[:, 0], outcome[:, 0], mean.double(), std.double()
    exact = torch.empty_like(mean)
    for quantile in quantiles:
        threshold.copy_(_round_down(torch.add(mean, spread, alpha=NormalDist().inv_cdf(quantile), out=exact)))
        fraction = torch.gt(forecast, threshold[:, None], out=above).mean(1)
        brier = torch.gt(truth, threshold, out=outcome).sub_(fraction).square_().sum(-1)
        # Debiasing subtracts the sampling variance of `fraction` among M members.
        sums += [brier, brier - fraction.addcmul_(fraction, fraction, value=-1).sum(-1) / (members - 1)]
    # Propagate NaN from `std`, which a comparison hides. The other moments propagate the other fields' NaN.
    return torch.stack(sums, 2) + 0 * std.sum(-1)[:, :, None]


def _round_down(exact: Tensor) -> Tensor:
    """Round `exact` down to float32's precision in place, which preserves `x > exact` for float32 x."""
    bits, low_mask = exact.view(torch.int64), 2**29 - 1  # clearing these bits rounds towards zero
    bits.add_((bits >> 63).bitwise_and_(low_mask)).bitwise_and_(~low_mask)
    return exact


def _sum_pair_distances(deviations: Tensor, buffer: Tensor) -> Tensor:
    """Return the sum over i < j and over W of |x_i - x_j|, for `deviations` whose member mean is zero."""
    members = deviations.shape[1]
    if members > MAX_PAIRWISE_MEMBERS:
        # The i-th smallest member is the larger one in i pairs and the smaller in M - 1 - i.
        weights = torch.arange(1 - members, members, 2, device=deviations.device)
        return (deviations.sort(1).values.sum(-1) * weights[:, None, None]).sum(1)
    # |a - b| = 2 max(a, b) - a - b, and the last two terms cancel over all pairs.
    maxima = [
        torch.maximum(deviations[:, offset:], deviations[:, :-offset], out=buffer[:, offset:]).sum(-1)
        for offset in range(1, members)
    ]
    return 2 * torch.cat(maxima, 1).sum(1)


def _count_ranks(errors: Tensor, dither: Tensor, buffer: Tensor) -> Tensor:
    """Count along W how many members are below the truth. `dither` (H, W) in [0, 1) breaks ties."""
    members = errors.shape[1]
    signs = torch.sign(errors, out=buffer)
    sign_sum = signs.sum(1)
    unequal = signs.abs_().sum(1)
    below = sign_sum.sub_(unequal).div_(-2)
    rank = below.add_(unequal.neg_().add_(members + 1).mul_(dither).floor_()).long()
    counts = errors.new_zeros(*rank.shape[:-1], members + 1)
    return counts.scatter_add_(-1, rank, errors.new_ones(()).expand_as(rank))


def compute_zonal_spectrum(fields: Tensor, latitude: Tensor) -> Tensor:
    """Return WeatherBench 2's energy by zonal wavenumber, (..., H, W // 2 + 1), in units^2 x metres."""
    amplitude = torch.fft.rfft(fields.double(), norm="forward")
    energy = amplitude.real.square() + amplitude.imag.square()
    energy[..., 1:] *= 2
    return energy * (2 * math.pi * EARTH_RADIUS_M * latitude.deg2rad().cos())[:, None]
