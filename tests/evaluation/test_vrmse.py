from functools import partial
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from otter.core.jobs import ScoreJob, WellProtocol
from otter.core.run_directory import CURVES_FILE, finalise_run
from otter.core.task import Channel, Task
from otter.data.opening import open_dataset
from otter.evaluation.vrmse import WellForecasts, compute_vrmses, create_scorer
from otter.inference.ensemble import Ensemble
from otter.model.forecaster import Forecaster
from otter.runtime.errors import Interrupted
from otter.runtime.stopping import StopSignal
from otter.weights.checkpoint import Checkpoint
from tests import tiny
from tests.data.well.test_reader import read_all_windows
from tests.evaluation.scoring import CPU


def compute_actual(forecast, truth, paper=False):
    task = Task.create_planar([Channel(variable="p", units="1")] * truth.shape[1], (), truth.shape[2:])
    return compute_vrmses(create_scorer(task, 1, CPU), forecast[:, None], truth)[paper]


def compute_expected(forecast, truth, paper=False):
    error = np.square(forecast - truth, dtype=float).mean((-2, -1))
    ddof, epsilon = (0, 1e-6) if paper else (1, 1e-7)
    return np.sqrt(error / (truth.var((-2, -1), float, ddof=ddof) + epsilon))


def read_test_frames(acoustics):
    with h5py.File(next(acoustics.glob("data/test/*")), locking=False) as file:
        pressure, velocity = file["t0_fields/pressure"][:], file["t1_fields/velocity"][:]
    return np.stack([pressure, velocity[..., 0], velocity[..., 1]], 2)


def score_dataset(indexed, out, batch, runs=(), trajectories=None, stop=None, rollout_start=None):
    protocol = WellProtocol(
        dataset="simulated", trajectories=trajectories, seed=0, rollout_start=rollout_start
    )
    job = ScoreJob(system="any", runs=runs, members=1, dataset_path=indexed, history=4, protocol=protocol)
    WellForecasts(job, CPU).write_part(0, 1, batch, out, stop)
    return dict(np.load(out / "vrmse.npz"))


def test_vrmse_equals_hand_computed_values():
    ramp, flat = torch.arange(4.0).view(1, 1, 2, 2), torch.full((1, 1, 2, 2), 5.0)
    assert compute_actual(ramp + 1, ramp).item() == pytest.approx(0.774597)
    assert compute_actual(0 * ramp + 1.5, ramp).item() == pytest.approx(np.sqrt(3 / 4))
    assert compute_actual(flat + 1, flat).item() == pytest.approx(3162.28)
    assert compute_actual(ramp + 1, ramp, paper=True).item() == pytest.approx(0.894427)
    assert compute_actual(flat + 1, flat, paper=True).item() == pytest.approx(1000)


def test_vrmse_equals_the_well_package(the_well, indexed):
    from the_well.benchmark.metrics import VRMSE

    windows = read_all_windows(open_dataset(indexed), "test")
    large = torch.randn(2, 2, 3, 256, 256, generator=torch.Generator().manual_seed(0))
    for forecast, truth in ((windows.history[:, -1], windows.target[:, 0]), (large[0] + large[1], large[0])):
        expected = VRMSE()(forecast.movedim(1, -1), truth.movedim(1, -1), SimpleNamespace(n_spatial_dims=2))
        torch.testing.assert_close(compute_actual(forecast, truth), expected, rtol=0, atol=1e-6)


def test_persistence_against_the_file_itself(acoustics, indexed, tmp_path):
    frames = read_test_frames(acoustics)
    one_step = compute_expected(frames[:, 3:-1], frames[:, 4:])
    actual = score_dataset(indexed, tmp_path / "all", 5)
    assert actual["one_step"] == pytest.approx(one_step.reshape(-1, 3), rel=1e-5)
    assert actual["rollout"] == pytest.approx(compute_expected(frames[:, 3:4], frames[:, 4:34]), rel=1e-5)
    subset = score_dataset(indexed, tmp_path / "some", 64, trajectories=2)
    assert subset["one_step"] == pytest.approx(one_step[[0, 2]].reshape(-1, 3), rel=1e-5)


def test_the_papers_protocol_against_the_file_itself(acoustics, indexed, tmp_path):
    frames, actual = read_test_frames(acoustics), score_dataset(indexed, tmp_path, 2, rollout_start=17)
    one_step = compute_expected(frames[:, 3:-1], frames[:, 4:], paper=True).reshape(-1, 3)
    rollout = compute_expected(frames[:, 16:17], frames[:, 17:], paper=True)
    assert actual["paper_one_step"] == pytest.approx(one_step, rel=1e-5)
    assert actual["paper_rollout"] == pytest.approx(rollout, rel=1e-5)
    means = pd.read_csv(tmp_path / "vrmse.csv").query("protocol == 'paper_rollout' and variable == 'all'")
    assert means["mean"].tolist() == pytest.approx(rollout.mean((0, 2)), rel=1e-5)
    trajectory = np.load(tmp_path / "trajectory.npz")
    assert trajectory["steps"].tolist() == [1, 6, 10, 15, 19] and trajectory["first_frame"] == 17
    assert np.array_equal(trajectory["fields"][:, 1], frames[0, [17, 22, 26, 31, 35]])
    assert (trajectory["fields"][:, 0] == frames[0, 16]).all()


def test_the_papers_protocol_only_adds_to_the_wells(indexed, tmp_path):
    well = score_dataset(indexed, tmp_path / "well", 64)
    both = score_dataset(indexed, tmp_path / "both", 64, rollout_start=17)
    assert list(well) == ["one_step", "owners", "rollout"] and not (tmp_path / "well/trajectory.npz").exists()
    np.testing.assert_equal({name: both[name] for name in well}, well)
    assert (tmp_path / "both/vrmse.csv").read_text().startswith((tmp_path / "well/vrmse.csv").read_text())


@pytest.mark.parametrize(("rollout_start", "step_count"), [(3, 0), (4, 32), (35, 1), (36, 0)])
def test_a_rollout_needs_its_frames(indexed, tmp_path, caplog, rollout_start, step_count):
    actual = score_dataset(indexed, tmp_path, 64, rollout_start=rollout_start)
    assert actual.get("paper_rollout", np.empty((3, 0))).shape[1] == step_count
    assert ("must be from 4 (the input frames) to 35" in caplog.text) == (not step_count)
    assert np.load(tmp_path / "trajectory.npz")["first_frame"] == (rollout_start if step_count else 4)
    assert "paper_one_step" in actual


def test_a_model_is_scored_on_its_own_rollout_in_physical_units(indexed, tmp_path):
    dataset, settings, run_directory = open_dataset(indexed), tiny.create_settings(), tmp_path / "run"
    weights = Forecaster(settings.model, dataset.task, dataset.statistics).network.state_dict()
    Checkpoint(settings, dataset.task, dataset.statistics, dataset.static, weights, {}).save(run_directory)
    (run_directory / CURVES_FILE).touch()
    finalise_run(run_directory, {}, {})
    windows = read_all_windows(dataset, "test", 32)  # the first of each trajectory
    forecast = torch.cat(list(Ensemble.load([run_directory], CPU).rollout(windows, 30)), 1).numpy()
    actual = score_dataset(indexed, tmp_path / "out", 2, runs=[run_directory], rollout_start=4)
    assert actual["rollout"] == pytest.approx(
        compute_expected(forecast, windows.target[:, :30].numpy()), rel=1e-3
    )
    assert actual["one_step"][::32] == pytest.approx(actual["rollout"][:, 0], rel=1e-4)
    expected = compute_expected(forecast, windows.target[:, :30].numpy(), paper=True)
    assert actual["paper_rollout"][:, :30] == pytest.approx(expected, rel=1e-3)
    maps = np.load(tmp_path / "out" / "maps.npz")["fields"]
    assert maps[1, 0] == pytest.approx(forecast[0, 5, 0], abs=1e-3)
    assert np.array_equal(maps[3, 1], windows.target[0, 29, 0])


def test_scoring_resumes_after_each_interruption(indexed, tmp_path):
    score, stop = partial(score_dataset, indexed, batch=40, rollout_start=17), StopSignal()
    uninterrupted = score(tmp_path / "uninterrupted")
    stop.set()
    for _ in range(5):  # three batches of windows, and one of each protocol's rollouts
        with pytest.raises(Interrupted):
            score(tmp_path / "resumed", stop=stop)
    np.testing.assert_equal(score(tmp_path / "resumed", stop=stop), uninterrupted)
