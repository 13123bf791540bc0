"""Calibration on a random walk, whose true_std spread is known, and through a run's weights file."""

import numpy as np
import pytest
import torch

from otter.config.load import load_config
from otter.config.record import Period
from otter.core.jobs import TrainJob
from otter.data.dataset import Dataset
from otter.data.loader import iterate_batches
from otter.data.opening import open_dataset
from otter.data.synthetic.noise import create_synthetic_task
from otter.data.windows import Timeline
from otter.inference.ensemble import Ensemble
from otter.model.forecaster import Forecaster
from otter.runtime.stopping import StopSignal
from otter.training.calibration import estimate_spread_factors
from otter.training.distributed import DistributedContext
from otter.training.loop import train
from otter.training.loss import compute_fair_crps
from otter.weights.checkpoint import Checkpoint
from tests import tiny

CPU = torch.device("cpu")
STEP_STD = np.array([2.0, 1.0, 0.8])  # of each channel's random walk; the network's std is 1


class RandomWalkDataset(Dataset):
    def __init__(self, last_validation_day=20):
        self.task, self.statistics = create_synthetic_task((9, 16), 3, 0)
        self.static = np.zeros((0, 9, 16), "f4")
        walk = (np.random.default_rng(0).normal(size=(160, 3, 9, 16)) * STEP_STD[:, None, None]).cumsum(0)
        self.frames = (
            self.statistics.mean[:, None, None] + self.statistics.std[:, None, None] * walk
        ).astype("f4")
        ends = {
            "train": ["2001-01-01", "2001-01-01"],
            "validation": ["2001-01-02", f"2001-01-{last_validation_day:02}"],
            "test": ["2001-01-21", "2001-02-09"],
        }
        times = np.datetime64("2001-01-01", "s") + np.arange(160) * np.timedelta64(6, "h")
        periods = {split: Period.model_validate(period) for split, period in ends.items()}
        self.timeline = Timeline(times, np.ones(160, bool), 6, periods)

    def read(self, first, count, out=None):
        return np.positive(self.frames[first : first + count], out=out)

    def describe_missing_window(self, split, window, period):
        return window


def create_calibrated_ensemble(dataset, leads):
    run = tiny.create_settings(loss="crps", members=2, calibration_leads=leads)
    forecaster = Forecaster(run.model, dataset.task, dataset.statistics)
    forecaster.network.forward = lambda x, state: state.generate_noise(3 * 9 * 16).view(-1, 3, 9, 16)
    forecaster.spread_factors = estimate_spread_factors(
        forecaster, run.training, dataset, DistributedContext()
    )
    return Ensemble(((forecaster, run),))


def test_the_factors_are_the_true_spread_over_the_network_spread():
    factors = create_calibrated_ensemble(RandomWalkDataset(), 3).runs[0][0].spread_factors
    np.testing.assert_allclose(factors, np.tile(STEP_STD, (3, 1)), rtol=0.05)


def test_a_short_validation_period_keeps_half_its_starts():
    assert (
        len(
            create_calibrated_ensemble(RandomWalkDataset(last_validation_day=4), 40).runs[0][0].spread_factors
        )
        == 7
    )  # of 12 frames


def test_calibrated_members_score_as_samples_of_the_true_distribution():
    """This includes uncalibrated leads, and two members, where dependence would bias the CRPS low."""
    dataset = RandomWalkDataset()
    ensemble, starts = create_calibrated_ensemble(dataset, 2), dataset.find_starts("test", 2, 4)[::2]
    batch = next(iterate_batches(dataset, [(starts, 4)], 2, CPU))
    for lead, members in enumerate(ensemble.rollout(batch, 4, members=2)):
        true_std = STEP_STD * dataset.statistics.std * np.sqrt(lead + 1)
        np.testing.assert_allclose(members.var(1).mean((0, 2, 3)).sqrt(), true_std, rtol=0.06)
        crps = compute_fair_crps(members, batch.target[:, lead]).mean((0, 2, 3))
        np.testing.assert_allclose(crps, true_std / np.sqrt(np.pi), rtol=0.05)
    assert torch.equal(list(ensemble.rollout(batch, 4, members=7))[-1][:, :2], members)


@pytest.mark.slow
def test_a_run_stores_its_factors_and_a_child_does_not_inherit_them(dataset_path, tmp_path):
    dataset, machine = open_dataset(dataset_path), load_config("demo").machine
    overrides = {"loss": "crps", "members": 2, "length": "2 steps", "validations": 1, "validation_starts": 4}

    def train_run(name, parent=None, **training):
        settings = tiny.create_settings({"dropout": 0.6}, **overrides, **training)
        job = TrainJob(
            name=name, settings=settings, machine=machine, run_directory=tmp_path / name, parent=parent
        )
        train(job, dataset, CPU, DistributedContext(), StopSignal(), show_progress=False).save(
            job.run_directory
        )
        return job.run_directory

    def compute_spread_skill(run_directory):
        batch = next(iterate_batches(dataset, [(dataset.find_starts("test", 2, 2)[:4], 2)], 2, CPU))
        members = list(Ensemble.load([run_directory], CPU).rollout(batch, 2, members=5))[-1]
        error = (members.mean(1) - batch.target[:, 1]).square().mean((0, 2, 3))
        return float((1.2 * members.var(1).mean((0, 2, 3)) / error).sqrt().median())

    uncalibrated, calibrated = train_run("uncalibrated"), train_run("calibrated", calibration_leads=2)
    assert compute_spread_skill(uncalibrated) < 0.6 and 0.8 < compute_spread_skill(calibrated) < 1.25
    assert Checkpoint.load(train_run("child", calibrated)).spread_factors is None


def test_a_single_forecast_has_no_spread_to_calibrate():
    with pytest.raises(ValueError, match="calibration_leads is for an ensemble"):
        tiny.create_settings(calibration_leads=4)
