"""Estimate the factors that calibrate an ensemble's spread, from its errors on the validation split."""

import torch
from torch import Tensor

from otter.config.run import TrainingSettings
from otter.data.dataset import Dataset
from otter.data.loader import iterate_batches
from otter.model.forecaster import Forecaster
from otter.model.randomness import RandomState, derive_member_keys, hash_int32
from otter.training.distributed import DistributedContext

MEMBER_COUNT, MAX_STARTS = 4, 32
# Combining two members can at most halve their variance. Ten times the spread would have no skill.
VARIANCE_FACTOR_RANGE = (0.5, 100.0)


@torch.no_grad()
def estimate_spread_factors(
    forecaster: Forecaster, training: TrainingSettings, dataset: Dataset, distributed: DistributedContext
) -> Tensor:
    """Return (K, C): the RMSE of the mean of infinitely many members, over their standard deviation.

    K is `calibration_leads`, reduced if a short validation period would lose over half of its starts.
    """
    history, device, leads = forecaster.model.history, forecaster.device, training.calibration_leads
    min_count = len(dataset.find_starts("validation", history, 1)) / 2
    while leads > 1 and len(dataset.timeline.find_starts("validation", history, leads, None)) < min_count:
        leads -= 1
    starts = dataset.select_validation_starts(history, leads, min(training.validation_starts, MAX_STARTS))
    requests = (([start], leads) for start in starts[distributed.rank :: distributed.world_size])
    area = torch.tensor(dataset.task.area_weights, dtype=torch.float32, device=device)
    sums = torch.zeros(2, leads, len(dataset.task.channels), dtype=torch.float64, device=device)
    for batch in iterate_batches(dataset, requests, history, device):
        state = RandomState(hash_int32("calibration"), derive_member_keys(batch.hours, range(MEMBER_COUNT)))
        for lead, (members,) in enumerate(forecaster.rollout(batch, leads, state)):
            mean = members.mean(0)
            squares = [(mean - forecaster.normalise(batch.target[0, lead])).square()]
            squares.append((members - mean).square().sum(0) / (MEMBER_COUNT - 1))
            sums[:, lead] += (torch.stack(squares).mean(-1) * area).mean(-1)
    error, variance = distributed.all_reduce(sums)
    return (error / variance - 1 / MEMBER_COUNT).nan_to_num(1).clamp(*VARIANCE_FACTOR_RANGE).sqrt().float()
