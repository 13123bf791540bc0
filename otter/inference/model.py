"""Open finished runs and check that they can forecast together. Networks are built on first use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import fspath
from pathlib import Path

import numpy as np
import torch

from otter.config.load import USER_CONFIG_PATH, load_config, read_yaml
from otter.config.record import compute_digest
from otter.config.run import RunConfig
from otter.config.variables import VARIABLES
from otter.core.run_directory import WEIGHTS_FILE
from otter.core.task import Task
from otter.inference.ensemble import Ensemble, load_forecaster
from otter.inference.request import Location, to_list
from otter.kernels.cpu.processor import enable_huge_pages
from otter.kernels.device import select_device
from otter.model.forecaster import Forecaster
from otter.runtime.errors import OtterError
from otter.weights.checkpoint import Checkpoint, ShapeMismatchError
from otter.weights.source import ModelFiles, locate_model

MAX_MEMBERS = 1000


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """One run, or several that make a deep ensemble."""

    paths: tuple[Path, ...]
    checkpoints: tuple[Checkpoint, ...]  # their weights are read only when a network is built
    names: tuple[str, ...]  # each with a digest that identifies the training run
    credits: tuple[str, ...]  # for weights that were trained elsewhere
    task: Task
    static: np.ndarray  # (S, H, W)
    history: int
    deterministic: tuple[Path, ...]  # the runs that give one member each
    simulated: bool
    device: torch.device
    fused_kernels: bool

    @classmethod
    def open(
        cls,
        runs: Sequence[Location],
        device: str | torch.device | None = None,
        fused_kernels: bool | None = None,
        code: Location | Iterable[Location] | None = None,
    ) -> "Model":
        if not runs:
            raise OtterError("Name a model: the directory of a finished run, such as results/demo/runs/base.")
        if device == "cpu" or not torch.cuda.is_available():
            enable_huge_pages()
        device = select_device(device)
        models = [locate_model(fspath(run)) for run in runs]
        paths = tuple(_resolve_path(files, device) for files in models)
        code_files = [fspath(file) for file in to_list(code)]
        checkpoints = [Checkpoint.load(path).locate_code(code_files, path) for path in paths]
        first, digests = checkpoints[0], [compute_digest(c.settings, c.task, c.cost) for c in checkpoints]
        for index, (path, checkpoint, digest) in enumerate(zip(paths, checkpoints, digests)):
            if unknown := [c.variable for c in checkpoint.task.channels if c.variable not in VARIABLES]:
                raise OtterError(f"{path} predicts {unknown[0]}, and forecasting needs a weather model.")
            if checkpoint.task != first.task or not np.array_equal(checkpoint.static, first.static):
                raise OtterError(f"{path} and {paths[0]} differ in channels, grid, step or static fields.")
            if digest in digests[:index]:
                raise OtterError(f"{path} and {paths[digests.index(digest)]} are one run. Name it once.")
        return cls(
            paths,
            tuple(checkpoints),
            tuple(f"{_get_name(files)} ({digest})" for files, digest in zip(models, digests)),
            tuple(dict.fromkeys(filter(None, map(_get_credit, models, checkpoints)))),
            first.task,
            first.static,
            max(checkpoint.settings.model.history for checkpoint in checkpoints),
            tuple(path for path, c in zip(paths, checkpoints) if not c.settings.training.is_ensemble),
            any(checkpoint.cost.get("simulated") for checkpoint in checkpoints),
            device,
            _read_fused_kernels() if fused_kernels is None else fused_kernels,
        )

    def share_file_memory(self) -> None:
        """Let networks use their weights in the page cache, without a copy. This suits a short-lived process:
        a file that is then overwritten in place fails the forecast."""
        for file in (checkpoint.file for checkpoint in self.checkpoints if checkpoint.file):
            file.shares_memory = self.device.type == "cpu"

    def check_shared_files(self) -> None:
        for file in (c.file for c in self.checkpoints if c.file and c.file.shares_memory):
            file.check_unchanged()

    @cached_property
    def ensemble(self) -> Ensemble:
        return Ensemble.from_runs(map(self._load_run, self.paths, self.checkpoints))

    def _load_run(self, path: Path, checkpoint: Checkpoint) -> tuple[Forecaster, RunConfig, str]:
        file = path if path.is_file() else path / WEIGHTS_FILE
        try:
            forecaster, settings, kernels = load_forecaster(checkpoint, self.device, not self.fused_kernels)
        except torch.OutOfMemoryError:
            raise OtterError(f"{path} does not fit in this GPU's memory. Use the device 'cpu'.") from None
        except ShapeMismatchError as error:
            raise OtterError(f"{file} is corrupt: its weights do not fit its settings ({error}).") from None
        # A custom network's buffers may be masks that hold infinities.
        tensors = [*forecaster.parameters(), *(() if settings.model.network else forecaster.buffers())]
        if not torch.stack([t.detach().sum() for t in tensors if t.is_floating_point()]).isfinite().all():
            raise OtterError(f"{file} is corrupt: it holds NaN or infinite values. Copy it again.")
        return forecaster, settings, kernels

    def count_members_per_run(self, members: int | None) -> int:
        runs = len(self.paths)
        if members in (None, runs):
            return 1
        if not isinstance(members, int | np.integer) or not 1 <= members <= MAX_MEMBERS:
            raise OtterError(f"members must be an integer from 1 to {MAX_MEMBERS}, not {members!r}.")
        if self.deterministic and members > runs:
            raise OtterError(
                f"{self.deterministic[0]} is deterministic, so it gives one member. For {members} members "
                "use a run trained on CRPS, such as otter_crps, or name one run for each member."
            )
        if members % runs:
            raise OtterError(f"The {runs} runs share the members equally: request a multiple of {runs}.")
        return int(members) // runs

    def __repr__(self) -> str:
        (height, width), task = self.task.shape, self.task
        return (
            f"<otter model {', '.join(self.names)}: {len(task.channels)} channels on {width}x{height}, "
            f"{self.history} frames {task.step_hours} h apart, on {self.device}"
            f"{', trained on SIMULATED data' * self.simulated}>"
        )


def _resolve_path(files: ModelFiles, device: torch.device) -> Path:
    if files.is_upstream:
        from otter.inference.importing import import_to_cache

        return import_to_cache(files, device)
    return files.weights.parent if files.weights.name == WEIGHTS_FILE else files.weights


def _get_name(files: ModelFiles) -> str:
    return files.weights.absolute().parent.name if files.source == WEIGHTS_FILE else files.source


def _get_credit(files: ModelFiles, checkpoint: Checkpoint) -> str | None:
    return checkpoint.cost.get("credit") or (files.credit if files.repository else None)


def _read_fused_kernels() -> bool:
    """Return `machine.fused_kernels` of the working directory's otter.yaml."""
    machine = read_yaml(USER_CONFIG_PATH).get("machine") if USER_CONFIG_PATH.exists() else None
    return not isinstance(machine, dict) or load_config("demo", {"machine": machine}).machine.fused_kernels


def load(
    *runs: Location | Iterable[Location],
    device: str | torch.device | None = None,
    fused_kernels: bool | None = None,
    code: Location | Iterable[Location] | None = None,
) -> Model:
    """Load a model, or several as a deep ensemble, for any number of forecasts.

    Each of `runs` is a run directory, a weights file or hf://org/name, in otter's or the upstream layout.
    `device` is "cpu", "cuda", "cuda:N" or "mps". The default is a GPU if there is one.
    `fused_kernels=False` runs eager torch. The default is `machine.fused_kernels` in otter.yaml, else True.
    `code` lists the Python files of custom networks. They are executed, so you must trust them.
    """
    model = Model.open([run for group in runs for run in to_list(group)], device, fused_kernels, code)
    _ = model.ensemble
    return model
