"""A sweep with diverging trials."""

import pytest

from otter.config.load import load_config
from otter.core.jobs import TrainJob
from otter.core.run_directory import read_cost, read_divergence, verify_run
from otter.runtime.errors import OtterError
from otter.training.selection import copy_best_run
from otter.weights.checkpoint import Checkpoint
from tests import tiny
from tests.training.jobs import run_job_in_process, run_on_ranks

MACHINE = load_config("demo").machine


def create_trial(directory, rate, **training):
    short = {"length": "4 steps", "validations": 1, "validation_starts": 2}
    settings = tiny.create_settings({"depths": [1]}, learning_rate=rate, **short | training)
    name = f"lr{rate:g}"
    return TrainJob(
        name=name, settings=settings, machine=MACHINE, run_directory=directory / name, is_trial=True
    )


def test_a_diverged_trial_loses_by_name_and_cannot_be_used(dataset_path, tmp_path, caplog):
    diverging, sound = create_trial(tmp_path, 1e30), create_trial(tmp_path, 1e-2)
    with pytest.raises(OtterError, match="at step 2"):
        run_job_in_process(diverging.model_copy(update={"is_trial": False}), dataset_path)
    for job in (diverging, diverging, sound):
        run_job_in_process(job, dataset_path)
    verify_run(diverging.run_directory)
    caplog.clear()
    copy_best_run([diverging.run_directory, sound.run_directory], tmp_path / "best")
    assert read_cost(tmp_path / "best")["run"] == "lr0.01" and "'lr1e+30' diverged" in caplog.text
    with pytest.raises(OtterError, match=r"'lr1e\+30' diverged"):
        Checkpoint.load(diverging.run_directory)
    with pytest.raises(OtterError, match=r"all diverged:\s+'lr1e\+30'"):
        copy_best_run([diverging.run_directory], tmp_path / "none")
    assert not (tmp_path / "none").exists()


@pytest.mark.slow
def test_a_calibrated_trial_diverges_on_two_ranks(dataset_path, tmp_path):
    job = create_trial(tmp_path, 1e30, loss="crps", members=2, calibration_leads=1)
    run_on_ranks(job, dataset_path, 2)
    assert "at step 2" in read_divergence(job.run_directory)
    assert not Checkpoint.load(job.run_directory, allow_diverged=True).weights
