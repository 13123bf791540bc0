"""Reversible normalisation against equations 7 and 8 of the paper, on a flat grid."""

import numpy as np
import pytest
import torch

from otter.core.batch import Batch
from otter.core.task import Channel, Statistics, Task
from otter.kernels.engine import accelerate_network
from otter.model.forecaster import Forecaster
from tests import tiny

SHAPE = (8, 8)
TASK = Task.create_planar([Channel(variable=name, units="1") for name in "pu"], ["density"], SHAPE)
STATISTICS = Statistics(*map(np.array, ([0.4, -0.02], [0.3, 0.05], [0.1, 0.02], [2.0], [3.0])))
MODEL = {"reversible_normalisation": True, "harmonics_degree": None, "fourier_position": [4, 0.1, 720]}
GENERATOR = torch.Generator().manual_seed(0)
STATIC = torch.rand(2, 1, *SHAPE, generator=GENERATOR)
AMPLITUDES = torch.tensor([[2.0, 0.1], [0.01, 0.3]])[:, None, :, None, None]  # by sample and channel
HISTORY = (torch.randn(2, 2, 2, *SHAPE, generator=GENERATOR) + 0.5) * AMPLITUDES


def create_forecaster(**model):
    torch.manual_seed(0)
    forecaster = Forecaster(tiny.create_settings(MODEL | model).model, TASK, STATISTICS)
    torch.nn.init.normal_(forecaster.network.head.weight, std=0.1)
    return forecaster


def compute_forecast(forecaster, history, leads=3):
    batch = Batch(history, STATIC, torch.zeros(2).double(), history[:, :0])
    return torch.cat([forecaster.denormalise(x) for x in forecaster.rollout(batch, leads)], dim=1)


@torch.no_grad()
def test_a_rollout_equals_brute_force():
    forecaster = create_forecaster()
    actual = compute_forecast(forecaster, HISTORY)
    for sample in range(2):
        frames = list(HISTORY[sample].double().numpy())
        for lead in range(3):
            context = np.array(frames[-2:])
            rms = np.array([np.sqrt(np.mean(context[:, channel] ** 2)) for channel in range(2)])[
                :, None, None
            ]
            inputs = np.concatenate([*(context / rms), (STATIC[sample].numpy() - 2) / 3])
            increment = forecaster.network(torch.tensor(inputs).float()[None])[0].numpy()
            frames.append(frames[-1] + increment * rms)
            np.testing.assert_allclose(actual[sample, lead].numpy() / rms, frames[-1] / rms, atol=1e-4)


@pytest.mark.parametrize("model", [{}, {"scaled_output": True, "history_differences": True}], ids=str)
@pytest.mark.parametrize("eager", [False, True])
@torch.no_grad()
def test_scaling_the_input_scales_the_forecast(model, eager):
    forecaster = create_forecaster(**model)
    accelerate_network(forecaster.network, "float32", eager)
    expected = compute_forecast(forecaster, HISTORY)
    for factor in (2.0**-12, 2.0**20):
        assert torch.equal(compute_forecast(forecaster, HISTORY * factor), expected * factor)
    assert tiny.compute_relative_error(compute_forecast(forecaster, HISTORY * 0.37), expected * 0.37) < 1e-5


def test_an_all_zero_channel_stays_near_zero_and_has_finite_gradients():
    forecaster = create_forecaster()
    forecast = compute_forecast(forecaster, HISTORY * torch.tensor([1, 0])[:, None, None])
    forecast.abs().mean().backward()
    assert forecast[:, :, 1].abs().max() < 1e-8 < forecast[:, :, 0].abs().mean()
    assert all(parameter.grad.isfinite().all() for parameter in forecaster.parameters())


def test_fourier_features_distinguish_all_tokens_of_the_wells_grid():
    model = tiny.create_settings(MODEL | {"window": 16, "fourier_position": [64, 0.1, 720]}).model
    task = Task.create_planar(TASK.channels, TASK.statics, (256, 256))
    features = Forecaster(model, task, STATISTICS).network.harmonics.view(128, 128, 256)
    for line in (features[0], features[:, 0]):
        assert torch.pdist(line.contiguous()).min() > 1
