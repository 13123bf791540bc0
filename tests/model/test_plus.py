"""The parts of the recipe `plus`, expand against its definition."""

from datetime import datetime, timedelta

import numpy as np
import pytest
import torch

from otter.core.batch import Batch
from otter.core.task import Statistics, Task
from otter.data.synthetic.noise import create_synthetic_task
from otter.model.encoding import Clock
from otter.model.forecaster import Forecaster
from otter.weights.checkpoint import Checkpoint
from tests import tiny

TASK = create_synthetic_task((5, 8), 2, 0)[0]
MEAN, STD, INCREMENT_STD = np.array([1e5, 2.7e-6]), np.array([1e3, 4e-7]), np.array([250, 1.4e-8])
STATISTICS = Statistics(MEAN, STD, INCREMENT_STD, np.zeros(0), np.ones(0))
SOLAR = tiny.create_settings({"clock": "solar"}).model


def create_random_walk(frames=3):
    """Return a random walk in physical units, (1, T, C, H, W)."""
    rng, expand = np.random.default_rng(0), (slice(None), None, None)
    first = MEAN[expand] + STD[expand] * rng.normal(size=(2, 5, 8))
    return (first + INCREMENT_STD[expand] * rng.normal(size=(1, frames, 2, 5, 8)).cumsum(1)).astype("f4")


def forecast_one_step(forecaster, history):
    frames_tensor = torch.tensor(history)
    batch = Batch(frames_tensor, torch.zeros(1, 0, 5, 8), torch.zeros(1).double(), frames_tensor[:, :0])
    with torch.no_grad():
        return forecaster.denormalise(next(forecaster.rollout(batch, 1)))[0, 0].numpy()


def convert_to_hours(*time):
    return torch.tensor([(datetime(*time) - datetime(1979, 1, 1)) / timedelta(hours=1)], dtype=torch.float64)


def test_a_scaled_output_starts_as_persistence_and_is_in_units_of_the_increment_std():
    forecaster, history = (
        Forecaster(tiny.create_settings({"scaled_output": True}).model, TASK, STATISTICS),
        create_random_walk(),
    )
    np.testing.assert_allclose(forecast_one_step(forecaster, history), history[0, -1], rtol=1e-6)
    torch.nn.init.constant_(forecaster.network.head.bias, 2)
    change = (forecast_one_step(forecaster, history) - history[0, -1]) / INCREMENT_STD[:, None, None]
    np.testing.assert_allclose(change, 2, atol=1e-3)


def test_the_increment_of_a_constant_field_is_capped():
    """Its increment's std is stored as 1, in physical units."""
    constant_statistics = Statistics(MEAN, STD, np.array([250, 1.0]), np.zeros(0), np.ones(0))
    assert Forecaster(SOLAR, TASK, constant_statistics).increment.flatten().tolist() == [0.25, 2]


def test_history_reaches_the_network_as_changes_and_the_newest_frame():
    model, history, network_inputs = (
        tiny.create_settings({"history_differences": True, "history": 3}).model,
        create_random_walk(),
        [],
    )
    forecaster = Forecaster(model, TASK, STATISTICS)
    forecaster.network.register_forward_pre_hook(
        lambda _, inputs: network_inputs.append(inputs[0][0].numpy())
    )
    forecast_one_step(forecaster, history)
    changes = np.diff(history[0].astype(float), axis=0) / INCREMENT_STD[:, None, None]
    newest = (history[0, -1] - MEAN[:, None, None]) / STD[:, None, None]
    np.testing.assert_allclose(network_inputs[0][:6], np.concatenate([*changes, newest]), atol=1e-3)


def test_the_solar_clock_gives_local_time_after_forty_years():
    clock = Clock(SOLAR, TASK, seasons=True)
    # At 18 UTC it is midnight at 90 E, 06 at 180 and noon at 270 E.
    sines, cosines = clock(convert_to_hours(2020, 7, 1, 18))[0, :, 0].chunk(2)
    np.testing.assert_allclose(cosines[:2, [2, 4, 6]], [[1, 0, -1], [1, -1, 1]], atol=1e-6)
    np.testing.assert_allclose(sines[0, [2, 4, 6]], [0, 1, 0], atol=1e-6)
    assert cosines[2].tolist() == pytest.approx([-1] * 8, abs=1e-3)  # midsummer, at every longitude
    assert clock(convert_to_hours(2021, 1, 1))[0, 5].min() > 0.999


def test_a_task_without_a_calendar_has_no_clock():
    assert Clock(SOLAR, Task.create_planar(TASK.channels, (), (4, 4)), seasons=True).channels == 0


@pytest.mark.parametrize("seasons", [False, True])
def test_a_checkpoint_keeps_its_clock(tmp_path, seasons):
    run = tiny.create_settings(tiny.PLUS)
    forecaster = Forecaster(run.model, TASK, STATISTICS, seasons)
    torch.nn.init.normal_(forecaster.network.head.weight)
    weights, static = forecaster.network.state_dict(), np.zeros((0, 5, 8), "f4")
    Checkpoint(run, TASK, STATISTICS, static, weights, {}, seasons).save(tmp_path)
    loaded = Checkpoint.load(tmp_path).build_forecaster(torch.device("cpu"))
    assert loaded.clock.channels == (6 if seasons else 4)
    assert np.array_equal(
        forecast_one_step(loaded, create_random_walk()), forecast_one_step(forecaster, create_random_walk())
    )
