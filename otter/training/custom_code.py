"""Tie a run's weights to what its custom code computes, beyond the source text that its key covers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from otter.config.run import RunConfig
from otter.core.task import Statistics, Task
from otter.data.synthetic.noise import create_random_batch
from otter.model.forecaster import Forecaster
from otter.model.randomness import RandomState, derive_member_keys, fork_random_state
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint
from otter.weights.code_snapshot import snapshot_custom_code
from otter.weights.reference_output import compute_reference_output

CPU = torch.device("cpu")


def require_restorable(run: RunConfig, task: Task, statistics: Statistics, seasons: bool = True) -> None:
    """Raise OtterError unless the `state_dict` restores the custom network of `run` after a training pass."""
    with fork_random_state(run.training.seed, CPU), CPU, torch.enable_grad():
        forecaster = Forecaster(run.model, task, statistics, seasons)
        for weight in (weight for weight in forecaster.parameters() if weight.requires_grad):
            weight.data.add_(torch.randn_like(weight), alpha=0.02)  # a zero head would hide all else
        batch = create_random_batch(task, min(2, run.training.batch), run.model.history, 1, CPU)
        keys = derive_member_keys(batch.hours, range(run.training.members))
        next(forecaster.rollout(batch, 1, RandomState(0, keys)))
    weights, output = forecaster.network.state_dict(), compute_reference_output(forecaster)
    checkpoint = Checkpoint(run, task, statistics, np.empty(0), weights, {}, seasons, reference_output=output)
    checkpoint.build_forecaster(CPU)


def prepare_custom_code(trainer: Trainer, checkpoint: Checkpoint, run_directory: Path) -> Forecaster | None:
    """Check and copy the custom code of `checkpoint`. Return a forecaster on the CPU for a custom network.

    That is built now, since the files that it reads may change during training.
    """
    run, forecaster, cpu_forecaster = checkpoint.settings, trainer.forecaster, None
    if run.model.network:
        require_restorable(run, checkpoint.task, checkpoint.statistics, checkpoint.seasons)
        initial = replace(checkpoint, weights=forecaster.network.state_dict())
        cpu_forecaster = forecaster if forecaster.device == CPU else initial.build_forecaster(CPU)
    if trainer.loss.custom_function:  # a call shows which files it reads
        truth = forecaster.mean.new_zeros(1, len(checkpoint.task.channels), *checkpoint.task.shape)
        with fork_random_state(0, forecaster.device):
            trainer.loss(torch.stack([truth] * run.training.members, dim=1).requires_grad_(), truth)
    snapshot_custom_code(run, run_directory)
    return cpu_forecaster


def compute_trained_reference(forecaster: Forecaster, cpu_forecaster: Forecaster) -> list[float]:
    """Return the reference output of `forecaster`, with its unsaved buffers too, from `cpu_forecaster`."""
    if cpu_forecaster is not forecaster:
        cpu_forecaster.network.load_state_dict(forecaster.network.state_dict())
        for source, target in zip(forecaster.network.modules(), cpu_forecaster.network.modules()):
            target._buffers.update({name: x.cpu() for name, x in source._buffers.items() if x is not None})
    return compute_reference_output(cpu_forecaster)
