"""Initialise a run from its parent, which may have other variables or another patch size."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otter.config.load import merge_layers, validate_record
from otter.config.run import RunConfig
from otter.core.jobs import TrainJob
from otter.core.task import Statistics, Task
from otter.runtime.errors import OtterError
from otter.weights.checkpoint import Checkpoint
from otter.weights.layout import locate_network, read_settings
from otter.weights.source import locate_model

MISSING = -1  # the index of a field that the parent does not have
MAX_LISTED_FIELDS = 8
ADALN_PATTERN = r"stages\..*\.modulation"
Weights = Mapping[str, Tensor]


def resolve_parent_model(job: TrainJob) -> TrainJob:
    """Return `job` with its parent's model settings plus `job.model_changes`, unless those are None."""
    if job.model_changes is None:
        return job
    parent = locate_network(read_settings(locate_model(str(job.parent))), job.network_files, str(job.parent))
    model = merge_layers(parent.model.to_dict(), job.model_changes)
    values = {"model": model, "training": job.settings.training.to_dict()}
    return job.model_copy(update={"settings": validate_record(RunConfig, values, job.name)})


def read_parent_cost(job: TrainJob) -> dict[str, Any]:
    return dict(locate_model(str(job.parent)).record["cost"]) if job.parent else {}


def read_construction_seed(job: TrainJob) -> int:
    """Return the seed that builds the network. A custom one must draw its parent's unsaved values."""
    if job.parent and job.settings.model.network:
        record = locate_model(str(job.parent)).record
        return int(record.get("inherited_seed", record["settings"]["training"]["seed"]))
    return job.settings.training.seed


def load_parent(job: TrainJob, task: Task, statistics: Statistics) -> Checkpoint | None:
    """Return the checked parent of `job`, if it has one, adapted to the fields of `task`."""
    if not job.parent:
        return None
    parent = Checkpoint.load(job.parent)
    if (network := job.settings.model.network) and parent.reference_output:
        replace(parent, settings=parent.settings.with_network(network)).build_forecaster(torch.device("cpu"))
    adapted = remap_channels(parent, task, statistics, str(job.parent))
    if not job.settings.training.drop_parent_channels:
        _require_parent_fields(parent.task, task, str(job.parent))
    return adapted


def _require_parent_fields(parent: Task, task: Task, name: str) -> None:
    """Raise OtterError if `task` lacks a channel or a static field of the task of the parent `name`."""
    names = [channel.name for channel in parent.channels if channel not in task.channels]
    names += [static for static in parent.statics if static not in task.statics]
    if names:
        listed = ", ".join(names[:MAX_LISTED_FIELDS]) + ", ..." * (len(names) > MAX_LISTED_FIELDS)
        raise OtterError(
            f"The data lacks {len(names)} of the {len(parent.channels) + len(parent.statics)} fields that "
            f"{name} was trained on: {listed}. Add them to the data, or set training.drop_parent_channels: "
            "true to fine-tune without them."
        )


def require_same_tensors(weights: Weights, parent_weights: Weights, run: str, parent: str) -> None:
    """Raise OtterError if names or shapes differ. AdaLN weights may exist on one side only."""
    names = [n for n in sorted(weights.keys() ^ parent_weights) if not re.fullmatch(ADALN_PATTERN, n)]
    names += [name for name, x in weights.items() if x.shape != parent_weights.get(name, x).shape]
    if names:
        raise OtterError(f"{run} cannot start from {parent}: they differ in the tensor {names[0]}.")


def remap_channels(parent: Checkpoint, task: Task, statistics: Statistics, name: str) -> Checkpoint:
    """Adapt `parent` to the fields of `task`. Shared fields keep their weights and statistics. New fields get
    `statistics` and zero weights, so they have no effect and persist. Removed ones count as their mean."""
    if (old := parent.task) == task:
        return parent
    if network := parent.settings.model.network:
        raise OtterError(
            f"{name} was trained on other variables or another grid than this data has, and otter cannot "
            f"adapt the weights of {network.name} to them. Use the data that it was trained on."
        )
    coordinates = [*old.latitude, *old.longitude], [*task.latitude, *task.longitude]
    same_grid = old.shape == task.shape and np.allclose(*coordinates, atol=1e-4)
    channels, statics = _find_indices(task.channels, old.channels), _find_indices(task.statics, old.statics)
    if not same_grid or old.step_hours != task.step_hours or (channels == MISSING).all():
        raise OtterError(
            f"{name} was trained on another grid or step than this data has, or on none of its channels: it "
            f"has {old.shape[1]}x{old.shape[0]} and {old.step_hours} h. "
            "Set dataset.grid and dataset.step_hours."
        )
    moments = {field: np.array(values, float) for field, values in vars(statistics).items()}
    for field, values in moments.items():
        indices = statics if field.startswith("static") else channels
        values[indices != MISSING] = getattr(parent.statistics, field)[indices[indices != MISSING]]
    weights, size, frames = dict(parent.weights), len(old.channels), parent.settings.model.history
    groups = enumerate([channels] * frames + [statics])
    inputs = [np.where(indices == MISSING, MISSING, indices + group * size) for group, indices in groups]
    inputs.append(np.arange(frames * size + len(old.statics), weights["embed.weight"].shape[1]))  # the clock
    weights["embed.weight"] = _select_or_zero(weights["embed.weight"], 1, np.concatenate(inputs))
    weights["head.weight"] = _select_or_zero(weights["head.weight"], 1, channels)
    weights["head.bias"] = _select_or_zero(weights["head.bias"], 0, channels)
    return replace(parent, task=task, statistics=Statistics(**moments), weights=weights)


def resize_patch_weights(weights: Weights, old: int, new: int) -> Weights:
    """Resample the embedding and head from patch size `old` to `new`, preserving them on smooth fields."""
    if old == new:
        return weights
    # Each old row and column is distributed over the nearest new ones. Rows include both patch edges.
    rows = (1 - (torch.arange(old + 1) * new / old - torch.arange(new + 1)[:, None]).abs()).clamp(min=0)
    columns = torch.eye(old * new).view(old, new, new, old).sum((1, 3)).T / new
    embed, head = (rows @ weights[f"{name}.weight"] @ columns.T for name in ("embed", "head"))
    return {**weights, "embed.weight": embed, "head.weight": head * (new / old) ** 2}


def _find_indices(fields: Sequence[Any], parent_fields: Sequence[Any]) -> np.ndarray:
    return np.array([parent_fields.index(name) if name in parent_fields else MISSING for name in fields], int)


def _select_or_zero(weight: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    selected = weight.index_select(axis, torch.tensor(indices.clip(0)))
    return selected.index_fill_(axis, torch.tensor(np.flatnonzero(indices == MISSING)), 0)
