"""A run's curves and accumulated cost, and the checkpoints from which it resumes."""

import csv
import logging
import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from otter.core.dependencies import describe_changed_dependencies
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_atomically, write_record
from otter.training.trainer import Trainer
from otter.weights.checkpoint import add_prefix, select_prefix
from otter.weights.tensor_file import read_tensors, write_tensors

logger = logging.getLogger(__name__)

FORMAT = 1
SAVE_TIME_FILE = "save_time.json"  # a checkpoint cannot contain its own write time
COLUMNS = ("step", "seconds", "rollout_steps", "learning_rate", "loss", "gradient_norm", "validation_loss")


@dataclass
class Progress:
    identity: str  # a digest of the settings, the parent and the data
    flops: int = 0
    validation_seconds: float = 0
    peak_memory_bytes: int = 0
    cpu_seconds: float | None = None  # None if the checkpoint did not record it
    save_seconds: float = 0  # the maximum over all checkpoints
    slurm_jobs: list[str] = field(default_factory=list)  # a requeued job keeps its ID
    curves: list[list[float]] = field(default_factory=list)  # a row of COLUMNS for each finished step

    @property
    def seconds(self) -> float:
        return self.curves[-1][1] if self.curves else 0.0

    def write_curves(self, path: Path) -> None:
        with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
            rows = (["" if math.isnan(value) else f"{value:.9g}" for value in row] for row in self.curves)
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])


def save_progress(directory: Path, trainer: Trainer, progress: Progress) -> None:
    """Write a checkpoint to `directory`, then delete all earlier ones except the latest.

    Every rank must call this, and rank 0 writes. The file is the same for any number of ranks.
    """
    start_time = time.perf_counter()
    trainer.receive_weights()
    tensors = add_prefix(trainer.forecaster.network.state_dict(), "network")
    tensors |= add_prefix(trainer.optimiser.gather_state(), "optimiser")
    if trainer.distributed.rank:
        return
    tensors["curves"] = torch.tensor(progress.curves, dtype=torch.float64)
    path = directory / f"step-{len(progress.curves):09d}.safetensors"
    write_tensors(path, FORMAT, tensors, asdict(progress) | {"curves": []})
    for old_path in sorted(other for other in directory.glob("step-*.safetensors") if other < path)[:-1]:
        old_path.unlink()
    progress.save_seconds = max(progress.save_seconds, time.perf_counter() - start_time)
    write_record(directory / SAVE_TIME_FILE, FORMAT, {"seconds": progress.save_seconds})


def restore_progress(directory: Path, trainer: Trainer, identity: str) -> Progress:
    """Load the newest readable checkpoint into `trainer`. If `directory` has none, start from step 0."""
    for path in (paths := sorted(directory.glob("step-*.safetensors"), reverse=True)):
        try:
            tensors, record = read_tensors(path, FORMAT)
        except OtterError as error:
            logger.warning("Skipping a checkpoint: %s", error)
            continue
        if record["identity"] != identity:
            raise OtterError(f"{path} was saved with other settings or data. Train in another directory.")
        if changes := describe_changed_dependencies(directory.parent):
            raise OtterError(f"Cannot resume from {path}. {changes}. Undo that, or rerun Snakemake.")
        trainer.forecaster.network.load_state_dict(select_prefix(tensors, "network"))
        for name, value in trainer.optimiser.state.items():
            value.copy_(tensors[f"optimiser.{name}"])
        trainer.engine.refresh_weights()
        record["curves"] = tensors["curves"].tolist()
        with suppress(OtterError):
            record["save_seconds"] = read_record(directory / SAVE_TIME_FILE, FORMAT)["seconds"]
        return Progress(**record)
    if paths:
        raise OtterError(f"No checkpoint in {directory} can be read. Delete that directory to start again.")
    return Progress(identity, cpu_seconds=0)
