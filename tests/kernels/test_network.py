"""The whole fused network, including the embedding, through a recomputed rollout."""

import pytest
import torch

from otter.data.synthetic.noise import create_random_batch
from otter.model.randomness import RandomState, derive_member_keys
from tests import tiny

fuse_network = pytest.importorskip(
    "otter.kernels.stage", reason="Triton is not installed", exc_type=ImportError
).fuse_network

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.03) if GPU else ("cpu", torch.float32, 1e-4)


def run_rollout(model, shape, fused):
    forecaster = tiny.create_forecaster(tiny.create_settings(model), shape, DEVICE)
    for parameter in forecaster.parameters():
        parameter.grad = torch.zeros_like(parameter)
    if fused:
        forecaster.network.activation_dtype = DTYPE
        fuse_network(forecaster.network, DTYPE)
    batch = create_random_batch(forecaster.task, 1, 2, 2, torch.device(DEVICE))
    random_state = RandomState(0, derive_member_keys(batch.hours, range(1)), group=0)
    last = list(forecaster.rollout(batch, 2, random_state, recompute=int(fused)))[-1][:, 0]
    (last - batch.target[:, -1]).square().mean().backward()
    gradients = {name: parameter.grad for name, parameter in forecaster.named_parameters()}
    return gradients | {"change": last - batch.history[:, -1]}


@pytest.mark.parametrize(
    "model",
    [{"drop_path": 0.5}, {"depths": [1], "patch": 1, "harmonics_degree": None}, tiny.PLUS | {"depths": [1]}],
    ids=str,
)
@pytest.mark.slow
def test_forecast_and_gradients_match_eager(model):
    shape = (33, 64) if GPU else (3, 4)
    eager, fused = (run_rollout(model, shape, fused) for fused in (False, True))
    errors = {name: tiny.compute_relative_error(fused[name], eager[name]) for name in eager}
    assert all(value < TOLERANCE for value in errors.values()), errors
