"""Train one run to its last step, from the start or from its latest checkpoint."""

import logging
import os
import time
from contextlib import closing
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import torch

from otter.config.record import Period, compute_digest
from otter.core.jobs import TrainJob
from otter.core.run_directory import CURVES_FILE
from otter.core.training_period import PERIODS_KEY, describe_period, find_overlap, list_training_periods
from otter.data.dataset import Dataset
from otter.data.loader import iterate_batches
from otter.kernels.device import get_device_name, get_peak_memory
from otter.model.encoding import MIN_SEASONAL_HOURS
from otter.model.forecaster import Forecaster
from otter.model.randomness import fork_random_state
from otter.runtime.errors import Interrupted, OtterError
from otter.runtime.provenance import collect_provenance
from otter.runtime.stopping import StopSignal
from otter.training import fine_tuning
from otter.training.calibration import estimate_spread_factors
from otter.training.custom_code import compute_trained_reference, prepare_custom_code
from otter.training.distributed import DistributedContext
from otter.training.monitor import DivergenceError, Monitor
from otter.training.progress import Progress, restore_progress, save_progress
from otter.training.schedule import Schedule
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)
VALIDATION_BATCH_SIZE = 4
MAX_MEAN_TO_STD = 10  # for reversible normalisation


def initialise_forecaster(job: TrainJob, dataset: Dataset, windows: int, device: torch.device) -> Forecaster:
    """Build the forecaster of `job` for `windows` training samples, with its parent's weights if any."""
    model, parent = job.settings.model, fine_tuning.load_parent(job, dataset.task, dataset.statistics)
    seasons = parent.seasons if parent else windows * dataset.task.step_hours >= MIN_SEASONAL_HOURS
    with torch.device(device), fork_random_state(fine_tuning.read_construction_seed(job), device):
        forecaster = Forecaster(model, dataset.task, (parent or dataset).statistics, seasons)
    if parent:
        initial = forecaster.network.state_dict()
        weights = fine_tuning.resize_patch_weights(parent.weights, parent.settings.model.patch, model.patch)
        fine_tuning.require_same_tensors(initial, weights, f"'{job.name}'", str(job.parent))
        forecaster.network.load_state_dict({name: weights.get(name, x) for name, x in initial.items()})
    return forecaster


def train(
    job: TrainJob,
    dataset: Dataset,
    device: torch.device,
    distributed: DistributedContext,
    stop: StopSignal,
    show_progress: bool = True,
) -> Checkpoint:
    """Only rank 0 writes files. Once `stop` is due, it saves after the step and raises Interrupted.

    A trial that diverges returns a checkpoint without weights.
    """
    training, history, machine = job.settings.training, job.settings.model.history, job.machine
    directory, is_writer = job.run_directory, distributed.rank == 0
    dataset.task.require_channels(job.required_channels)
    if job.settings.model.reversible_normalisation:
        _require_centred_channels(dataset)
    starts = dataset.find_starts("train", history, training.rollout[1], training.period)
    schedule, cost = Schedule(training, len(starts)), _describe_data(job, dataset, starts)
    if is_writer:
        schedule.log_shortened_warmups()
        _log_test_overlap(job, dataset, cost)
    forecaster = initialise_forecaster(job, dataset, len(starts), device)
    trainer = Trainer(forecaster, training, distributed, machine.micro_batch, not machine.fused_kernels)
    parent_name = job.parent and job.parent.name
    identity = compute_digest(job.settings, parent_name, job.data_key, dataset.task, len(starts))
    progress = restore_progress(directory / "resume", trainer, identity)
    if (slurm_job := os.environ.get("SLURM_JOB_ID")) and stop.requeues:
        progress.slurm_jobs = list(dict.fromkeys([*progress.slurm_jobs, slurm_job]))
    seed = fine_tuning.read_construction_seed(job)
    data = dataset.task, forecaster.statistics, dataset.static
    inherited_seed = None if seed == training.seed else seed
    checkpoint = Checkpoint(job.settings, *data, {}, cost, forecaster.seasons, inherited_seed=inherited_seed)
    cpu_forecaster = prepare_custom_code(trainer, checkpoint, directory) if is_writer else None
    monitor = Monitor(job.name, progress, schedule.steps, directory, is_writer and show_progress)
    try:
        with closing(monitor):
            _run_steps(job, dataset, starts, schedule, trainer, monitor, stop)
    except DivergenceError as error:
        if not job.is_trial:
            raise
        trainer.receive_weights()
        if is_writer:
            logger.warning("'%s' diverged, so it cannot be the best trial. %s", job.name, error)
            progress.write_curves(directory / CURVES_FILE)
        cost = _summarise_cost(job, trainer, progress) | cost
        return replace(checkpoint, cost=cost | {"validation_loss": None, "diverged": str(error)})
    start_time, factors = time.perf_counter(), None
    if training.calibration_leads:
        factors = estimate_spread_factors(forecaster, training, dataset, distributed).cpu()
    progress.validation_seconds += time.perf_counter() - start_time
    cost = _summarise_cost(job, trainer, progress) | {"validation_loss": progress.curves[-1][-1]} | cost
    return replace(
        checkpoint,
        weights=forecaster.network.state_dict(),
        cost=cost,
        spread_factors=factors,
        reference_output=compute_trained_reference(forecaster, cpu_forecaster) if cpu_forecaster else None,
    )


def _run_steps(
    job: TrainJob,
    dataset: Dataset,
    starts: np.ndarray,
    schedule: Schedule,
    trainer: Trainer,
    monitor: Monitor,
    stop: StopSignal,
) -> None:
    training, history, device = trainer.training, job.settings.model.history, trainer.forecaster.device
    directory, distributed, progress = job.run_directory, trainer.distributed, monitor.progress
    window = job.settings.validation_measure.history, training.validation_leads
    held_out = dataset.select_validation_starts(*window, training.validation_starts)
    shard = held_out[distributed.rank :: distributed.world_size].tolist()
    validation = [(list(chunk), training.validation_leads) for chunk in batched(shard, VALIDATION_BATCH_SIZE)]
    steps = range(len(progress.curves), schedule.steps)
    requests = (
        (starts[schedule.get_sample_indices(step)[indices.start : indices.stop]].tolist(), leads)
        for step, leads in zip(steps, map(schedule.get_lead_count, steps))
        for indices in trainer.split_micro_batches(leads)
    )
    batches = iterate_batches(dataset, requests, history, device)
    last_save, max_step_seconds = time.monotonic(), 0.0
    for step in steps:
        step_start = time.monotonic()
        leads, learning_rate = schedule.get_lead_count(step), schedule.get_learning_rate(step)
        noise_rate = schedule.get_learning_rate(step, training.noise_branch)
        result = trainer.step(step, leads, learning_rate, batches, noise_rate)
        monitor.record_step(leads, learning_rate, result)
        progress.peak_memory_bytes = max(progress.peak_memory_bytes, get_peak_memory(device))
        if schedule.validates_after(step):
            with monitor.pause_timer():
                start_time = time.perf_counter()
                loss = trainer.validate(iterate_batches(dataset, validation, history, device))
                monitor.record_validation(loss, time.perf_counter() - start_time)
                if distributed.rank == 0:
                    progress.write_curves(directory / CURVES_FILE)
        if step > steps.start:  # the first step includes compilation
            max_step_seconds = max(max_step_seconds, time.monotonic() - step_start)
        rehearsing = step + 1 == job.checkpoint_step
        stopping, save_due = distributed.reduce_flags(
            stop.is_due(2 * (max_step_seconds + progress.save_seconds)) or (rehearsing and stop.requeues),
            time.monotonic() - last_save >= 60 * job.machine.checkpoint_minutes,
        )
        if (save_due or stopping or rehearsing) and step + 1 < schedule.steps:
            with monitor.pause_timer():
                save_progress(directory / "resume", trainer, progress)
                distributed.barrier()
            if stopping:
                raise Interrupted(f"Saved '{job.name}' at step {step + 1}. Run it again to continue.")
            last_save = time.monotonic()
        if rehearsing and not stop.requeues:  # there is no new allocation, so resume in this process
            with monitor.pause_timer():
                restore_progress(directory / "resume", trainer, progress.identity)


def _require_centred_channels(dataset: Dataset) -> None:
    ratios = abs(dataset.statistics.mean) / dataset.statistics.std
    if ratios.max() > MAX_MEAN_TO_STD:
        raise OtterError(
            f"model.reversible_normalisation is for fields around zero, but the mean of "
            f"{dataset.task.channels[ratios.argmax()].name} is {ratios.max():.0f} standard deviations "
            f"(limit {MAX_MEAN_TO_STD}), so its RMS does not measure its variation. Set it to false."
        )


def _describe_data(job: TrainJob, dataset: Dataset, starts: np.ndarray) -> dict[str, Any]:
    """Return the cost record's entries about the data. The periods and the credit include the parent's."""
    parent_cost = fine_tuning.read_parent_cost(job)
    periods = list_training_periods(parent_cost)
    if dataset.task.step_hours:
        ends = [starts[0] + 1 - job.settings.model.history, starts[-1] + job.settings.training.rollout[1]]
        period = Period.model_validate(np.datetime_as_string(dataset.times[ends], "m").tolist())
        periods += [entry] if (entry := describe_period(period, dataset.simulated)) not in periods else []
    credit = {"credit": parent_cost["credit"]} if parent_cost.get("credit") else {}
    return {"simulated": dataset.simulated, PERIODS_KEY: periods} | credit


def _log_test_overlap(job: TrainJob, dataset: Dataset, cost: dict[str, Any]) -> None:
    if job.parent and dataset.task.step_hours:
        test_times = dataset.times[dataset.timeline.find_starts("test", 1, 1) + 1]
        if period := find_overlap(cost, test_times, dataset.simulated):
            message = "'%s' cannot be scored: its parent was trained on %s, which overlaps the test period."
            logger.warning(message, job.name, period)


def _summarise_cost(job: TrainJob, trainer: Trainer, progress: Progress) -> dict[str, Any]:
    device = trainer.forecaster.device
    return {
        "run": job.name,
        "device": get_device_name(device),
        "device_type": device.type,
        "devices": trainer.distributed.world_size,
        "threads": torch.get_num_threads(),
        "precision": trainer.engine.precision,
        "seconds": progress.seconds,
        "cpu_seconds": progress.cpu_seconds if device.type == "cpu" else None,
        "validation_seconds": progress.validation_seconds,
        "save_seconds": progress.save_seconds,
        "slurm_jobs": progress.slurm_jobs,
        "kernels": trainer.kernels,
        "flops": progress.flops,
        "peak_memory_bytes": progress.peak_memory_bytes,
        "parameters": sum(parameter.numel() for parameter in trainer.forecaster.parameters()),
        "steps": len(progress.curves),
        "samples": len(progress.curves) * job.settings.training.batch,
        "provenance": collect_provenance() | {"data": job.data_key, "seed": job.settings.training.seed},
    }
