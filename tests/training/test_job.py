"""Training jobs that are interrupted, killed, resumed and distributed over ranks."""

import csv
import json
import logging
import os
import signal
import time
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from otter.config.load import load_config
from otter.core.jobs import TrainJob
from otter.core.run_directory import read_error
from otter.data.opening import open_dataset
from otter.reporting.cost import Cost
from otter.runtime.errors import Interrupted, OtterError
from otter.training import progress
from otter.training.loop import initialise_forecaster
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint
from tests import tiny
from tests.training.jobs import CPU, fork_job, run_job_in_process, start_job, train_in_process, wait_for_exit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("single_thread")]

MACHINE = load_config("demo", {"machine": {"checkpoint_minutes": 1e-6}}).machine  # saves after every step
# The rollout grows after steps 4 and 8. DropPath often leaves a layer in use on one rank, or on none.
MODEL = {"drop_path": 0.5, "drop_path_group": 2, "time_periods": 2}
RUN = tiny.create_settings(MODEL, length="12 steps", rollout=[1, 3], validations=2, validation_starts=3)


def create_job(run_directory, settings=RUN, parent=None):
    return TrainJob(
        name="run", settings=settings, machine=MACHINE, run_directory=run_directory, parent=parent
    )


def wait_for_step(run_directory, step, is_running):
    while not any(int(path.stem[5:]) >= step for path in run_directory.glob("resume/step-*")):
        assert is_running()
        time.sleep(0.002)


def read_curves(run_directory):
    with (run_directory / "curves.csv").open() as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


def train_until_step(run_directory, dataset_path, step):
    """Train the single step that follows the checkpoint of `step` - 1."""
    with pytest.raises(Interrupted, match=f"at step {step}"):
        train_in_process(create_job(run_directory), dataset_path, interrupt=True)


@pytest.fixture(scope="module")
def reference_run(dataset_path, tmp_path_factory, single_thread):
    run_directory = tmp_path_factory.mktemp("reference")
    run_job_in_process(create_job(run_directory), dataset_path)
    return run_directory


def test_a_run_records_its_curves_and_cost(reference_run):
    rows, cost = read_curves(reference_run), json.loads((reference_run / "cost.json").read_text())
    assert [row["rollout_steps"] for row in rows] == ["1"] * 4 + ["2"] * 4 + ["3"] * 4
    assert [row["step"] for row in rows if row["validation_loss"]] == ["6", "12"]
    assert cost["validation_loss"] == pytest.approx(float(rows[-1]["validation_loss"]))
    assert min(cost[key] for key in ("seconds", "flops", "peak_memory_bytes")) > 0
    events = EventAccumulator(str(reference_run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([float(row["loss"]) for row in rows])
    assert not (reference_run / "resume").exists()


def test_resuming_after_sigkill_and_sigterm_is_bit_identical(dataset_path, reference_run, tmp_path):
    job = create_job(tmp_path)
    (forked,) = fork_job(job, dataset_path)
    wait_for_step(tmp_path, 2, forked.is_alive)
    forked.kill()
    forked.join()
    assert forked.exitcode == -signal.SIGKILL
    process = start_job(job, dataset_path)
    wait_for_step(tmp_path, 5, lambda: process.poll() is None)
    process.terminate()
    assert "Run it again" in wait_for_exit(process, os.EX_TEMPFAIL)
    assert len(list(tmp_path.glob("resume/step-*"))) == 2
    run_job_in_process(job, dataset_path)
    actual, expected = Checkpoint.load(tmp_path), Checkpoint.load(reference_run)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    assert read_curves(tmp_path) == read_curves(reference_run)


def test_two_ranks_match_one(dataset_path, reference_run, tmp_path):
    wait_for_exit(start_job(create_job(tmp_path), dataset_path, world_size=2))
    actual, expected = Checkpoint.load(tmp_path), Checkpoint.load(reference_run)
    assert (actual.cost["devices"], actual.cost["flops"]) == (2, expected.cost["flops"])
    for name, weight in expected.weights.items():
        assert tiny.compute_relative_error(actual.weights[name], weight) < 1e-3
    assert actual.cost["validation_loss"] == pytest.approx(expected.cost["validation_loss"], rel=1e-4)


def test_finished_weights_are_never_overwritten(dataset_path, reference_run, caplog):
    weights_path, cost_path = reference_run / "weights.safetensors", reference_run / "cost.json"
    expected = weights_path.stat().st_mtime_ns, cost_path.read_text()
    cost_path.unlink()  # Snakemake deletes the output of a job that it considers incomplete
    with caplog.at_level(logging.INFO, "otter"):
        run_job_in_process(create_job(reference_run), dataset_path)
    assert "already trained" in caplog.text
    assert (weights_path.stat().st_mtime_ns, cost_path.read_text()) == expected


def test_a_second_writer_is_rejected(dataset_path, tmp_path, monkeypatch):
    monkeypatch.setattr("otter.training.job.LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(tmp_path / ".lock"), pytest.raises(OtterError, match="Another job is training"):
        run_job_in_process(create_job(tmp_path), dataset_path)
    assert "Another job is training" in read_error(tmp_path)


def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(dataset_path, tmp_path, caplog):
    for step in (1, 2):
        train_until_step(tmp_path, dataset_path, step)
    newest_path = max(tmp_path.glob("resume/step-*"))
    newest_path.write_bytes(newest_path.read_bytes()[:-100])
    train_until_step(tmp_path, dataset_path, 2)
    assert "Skipping a checkpoint" in caplog.text


def test_a_checkpoint_with_other_settings_is_rejected(dataset_path, tmp_path):
    train_until_step(tmp_path, dataset_path, 1)
    changed = RUN.model_copy(update={"training": RUN.training.model_copy(update={"learning_rate": 0.5})})
    with pytest.raises(OtterError, match="other settings"):
        train_in_process(create_job(tmp_path, changed), dataset_path)


def test_a_full_disk_preserves_the_last_checkpoint(dataset_path, tmp_path, monkeypatch):
    train_until_step(tmp_path, dataset_path, 1)

    def write_partial_file(tensors, path, metadata):
        path.write_bytes(b"half a file")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("otter.weights.tensor_file.save_file", write_partial_file)
    with pytest.raises(OSError, match="No space"):
        train_in_process(create_job(tmp_path), dataset_path)
    assert {path.name for path in tmp_path.glob("resume/*")} == {
        "save_time.json",
        "step-000000001.safetensors",
    }


def test_a_non_finite_loss_stops_and_preserves_the_last_checkpoint(dataset_path, tmp_path, monkeypatch):
    original_step = Trainer.step

    def step_with_nan(self, step, leads, learning_rate, batches, *rates):
        factor = torch.nan if step == 3 else 1
        batches = (replace(batch, history=batch.history * factor) for batch in batches)
        return original_step(self, step, leads, learning_rate, batches, *rates)

    monkeypatch.setattr(Trainer, "step", step_with_nan)
    with pytest.raises(OtterError, match="loss is nan at step 4"):
        train_in_process(create_job(tmp_path), dataset_path)
    tensors, _ = progress.read_tensors(max(tmp_path.glob("resume/step-*")), progress.FORMAT)
    assert len(tensors.pop("curves")) == 3
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_adaln_fine_tuning_starts_from_the_parent_weights(dataset_path, reference_run, tmp_path):
    settings = RUN.model_copy(update={"model": RUN.model.model_copy(update={"noise_channels": 4})})
    job = create_job(tmp_path, settings, reference_run)
    weights = initialise_forecaster(job, open_dataset(dataset_path), 80, CPU).network.state_dict()
    parent_weights = Checkpoint.load(reference_run).weights
    assert all(torch.equal(value, parent_weights.get(name, 0 * value)) for name, value in weights.items())
    assert len(weights) > len(parent_weights)


def test_the_annual_period_needs_two_years_and_fine_tuning_keeps_the_parent_clock(dataset_path, tmp_path):
    settings = tiny.create_settings(tiny.PLUS, length="1 step", validation_starts=1)
    job, dataset = create_job(tmp_path, settings), open_dataset(dataset_path)
    assert [initialise_forecaster(job, dataset, count, CPU).clock.channels for count in (2900, 2920)] == [
        4,
        6,
    ]
    train_in_process(job, dataset_path).save(tmp_path)
    assert (
        initialise_forecaster(create_job(tmp_path, settings, tmp_path), dataset, 60_000, CPU).clock.channels
        == 4
    )


def test_a_parent_with_a_missing_tensor_is_rejected(dataset_path, reference_run, tmp_path):
    parent = Checkpoint.load(reference_run)
    del parent.weights["stages.0.layers.0.out.bias"]
    parent.save(tmp_path)
    with pytest.raises(OtterError, match=r"differ in the tensor stages\.0\.layers\.0\.out\.bias"):
        initialise_forecaster(create_job(tmp_path, parent=tmp_path), open_dataset(dataset_path), 80, CPU)


def test_idle_wall_time_is_excluded_from_the_cpu_cost(dataset_path, tmp_path, monkeypatch):
    original_step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: (time.sleep(0.3), original_step(*arguments))[1])
    settings = tiny.create_settings(length="1 step", validations=1, validation_starts=1)
    cost = train_in_process(create_job(tmp_path, settings), dataset_path).cost
    assert 0 < Cost((cost,), {}).device_seconds < cost["seconds"] - 0.2


def test_reversible_normalisation_is_refused_for_fields_far_from_zero(dataset_path, tmp_path):
    job = create_job(tmp_path, tiny.create_settings({"reversible_normalisation": True}))
    with pytest.raises(OtterError, match="is for fields around zero, but the mean of"):
        train_in_process(job, dataset_path)
