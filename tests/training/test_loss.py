import numpy as np
import pytest
import torch

from otter.core.task import Channel
from otter.data.synthetic.noise import create_synthetic_task
from otter.training.loss import Loss, compute_channel_weights, compute_fair_crps
from tests import tiny

CHANNELS = (
    Channel(variable="temperature", level=250, units="K"),
    Channel(variable="temperature", level=750, units="K"),
    Channel(variable="2m_temperature", units="K"),
    Channel(variable="mean_sea_level_pressure", units="Pa"),
)
WEIGHTS = [0.25, 0.75, 1, 0.1]
TASK = create_synthetic_task((5, 6), 4, 0)[0].model_copy(update={"channels": CHANNELS})
AREA = np.array([0, 0.5**0.5, 1, 0.5**0.5, 0])[:, None] * np.ones(6)


def create_loss(**training):
    return Loss(TASK, tiny.create_settings(**training).training, torch.device("cpu"))


def compute_reference_crps(members, truth):
    pairs = sum(abs(a - b) for a in members for b in members)
    return sum(abs(x - truth) for x in members) / len(members) - pairs / (
        2 * len(members) * (len(members) - 1)
    )


def test_a_variable_weight_is_split_by_pressure():
    assert compute_channel_weights(TASK, tiny.create_settings().training).tolist() == pytest.approx(WEIGHTS)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_fair_crps_equals_brute_force(count):
    members, truth = torch.randn(20, count), torch.randn(20)
    expected = [compute_reference_crps(*case) for case in zip(members.tolist(), truth.tolist())]
    assert compute_fair_crps(members, truth).tolist() == pytest.approx(expected, abs=1e-5)


def test_losses_equal_brute_force():
    x, y = torch.randn(2, 2, 4, 5, 6), torch.randn(2, 4, 5, 6)
    cases = [(w, x[b, :, c].numpy(), y[b, c].numpy()) for b in range(2) for c, w in enumerate(WEIGHTS)]
    rmse = sum(w * np.average((members[0] - truth) ** 2, weights=AREA) ** 0.5 for w, members, truth in cases)
    crps = sum(
        w * np.average(compute_reference_crps(members, truth), weights=AREA) for w, members, truth in cases
    )
    mae = sum(w * np.average(abs(members[0] - truth), weights=AREA) for w, members, truth in cases)
    assert create_loss()(x[:, :1], y) == pytest.approx(rmse, rel=1e-5)
    assert create_loss(loss="mae")(x[:, :1], y) == pytest.approx(mae, rel=1e-5)
    assert create_loss(loss="crps", members=2)(x, y) == pytest.approx(crps, rel=1e-5)


def test_gradient_is_finite_at_zero_error():
    x = torch.ones(1, 1, 4, 5, 6, requires_grad=True)
    create_loss()(x, x.detach()[:, 0]).backward()
    assert x.grad.isfinite().all()
