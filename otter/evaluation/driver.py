"""Forecast a part of a task's test split with one or more systems, and score it by their protocol."""

import heapq
import itertools
import operator
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from otter.core.batch import Batch
from otter.core.jobs import ScoreJob, SharedPart
from otter.data.dataset import Dataset
from otter.data.loader import iterate_batches
from otter.evaluation.journal import Journal
from otter.evaluation.layout import METADATA_FILE, PART_FORMAT
from otter.evaluation.systems import load_ensembles
from otter.inference.ensemble import RolloutRequest, roll_out_requests
from otter.kernels.device import get_device_name
from otter.runtime.checksums import write_artifact
from otter.runtime.errors import OtterError
from otter.runtime.files import write_record
from otter.runtime.provenance import collect_provenance
from otter.runtime.stopping import StopSignal


class PartSpec(NamedTuple):
    number: int  # from 0
    total: int
    batch_size: int
    journal_directories: Sequence[Path]  # of each system
    stop: StopSignal
    shared_directories: Sequence[Path] = ()  # for the arrays of each system after the first

    def open_journal(self, name: str, system: int = 0) -> Journal:
        file_name = f"{name}-{self.number}-{self.total}-{self.batch_size}.npz"
        return Journal(self.journal_directories[system] / file_name, self.stop)


def split_batches(starts: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [starts[first : first + batch_size] for first in range(0, len(starts), batch_size)]


class Forecasts(ABC):
    """Forecasts of `job`'s system, at index 0, and of the `shared` systems, which have members in common.

    Each subclass implements a protocol: which starts are scored, and how.
    """

    def __init__(
        self, job: ScoreJob, dataset: Dataset, device: torch.device, shared: Sequence[SharedPart] = ()
    ) -> None:
        self.job, self.dataset, self.device, self.shared = job, dataset, device, shared
        self.jobs = [job, *(part.job for part in shared)]
        self.models = load_ensembles(self.jobs, device)
        for system, model in zip((job.system for job in self.jobs), self.models):
            if model and any(forecaster.task != dataset.task for forecaster, _ in model.runs):
                raise OtterError(f"'{system}' was trained on other channels or another grid than the data's.")

    def load_batches(self, groups: Sequence[np.ndarray], lead_count: int) -> Iterator[Batch]:
        requests = ((group.tolist(), lead_count) for group in groups)
        history = max((model.history for model in self.models if model), default=1)
        stream = iterate_batches(self.dataset, requests, history, self.device)
        return iter(tqdm(stream, self.job.system, len(groups), unit="batch", disable=None))

    def roll_out_systems(
        self, batch: Batch, lead_counts: Mapping[int, int]
    ) -> Iterator[tuple[int, int, Tensor]]:
        """Yield (system index, lead index, forecast (B, M, C, H, W)) for the systems in `lead_counts`.

        The leads are in order. A baseline forecasts persistence, and a system whose run diverged NaN.
        """
        requests, streams = {}, []
        for system, lead_count in lead_counts.items():
            job, state = self.jobs[system], batch.history[:, -1:]
            if model := self.models[system]:
                requests[system] = RolloutRequest(model, job.members, lead_count)
                continue
            if job.runs:
                state = (state * torch.nan).expand(-1, len(job.runs) * job.members, -1, -1, -1)
            streams.append(zip(itertools.repeat(system), range(lead_count), itertools.repeat(state)))
        states = roll_out_requests(requests, batch, self.job.protocol.seed)
        return heapq.merge(states, *streams, key=operator.itemgetter(1)) if streams else states

    def iterate_states(self, batch: Batch, lead_count: int) -> Iterator[Tensor]:
        """Yield the first system's forecast (B, M, C, H, W) for each lead."""
        return (state for *_, state in self.roll_out_systems(batch, {0: lead_count}))

    @abstractmethod
    def score_part(self, part: PartSpec, directory: Path) -> dict[str, Any]:
        """Write the arrays of `part` to `directory`, and return the protocol's fields of about.json."""

    def estimate_time_fractions(self) -> Sequence[float]:
        """Return the fraction of the job's time that each system's part records."""
        return [1]

    def describe_origin(self, system: int = 0) -> dict[str, Any]:
        """Return the fields of a record that say what produced the forecasts of system index `system`."""
        protocol = self.job.protocol
        origin: dict[str, Any] = {"data": self.job.dataset_path.parent.name, "seed": protocol.seed}
        origin |= {"device": get_device_name(self.device), "settings": protocol.to_dict()}
        origin |= {"kernels": model.kernels} if (model := self.models[system]) else {}
        return {"simulated": self.dataset.simulated, "provenance": collect_provenance() | origin}

    @torch.no_grad()
    def write_part(
        self, part: int, total: int, batch: int, out: Path, stop: StopSignal | None = None
    ) -> None:
        """Score part number `part` (from 0) of `total`, `batch` starts at a time, into directory `out`.

        A system's journal is beside its part, so that any job which scores that part resumes from it.
        """
        start_time, outputs = time.perf_counter(), [out, *(shared.directory for shared in self.shared)]
        journal_directories = [path.with_name(f".{path.name}.journals") for path in outputs]
        with ExitStack() as stack:  # it exits in reverse order, so `out` appears last
            directories = [stack.enter_context(write_artifact(path)) for path in outputs]
            spec = PartSpec(part, total, batch, journal_directories, stop or StopSignal(), directories[1:])
            metadata = self.score_part(spec, directories[0])
            seconds = time.perf_counter() - start_time
            for system, fraction in enumerate(self.estimate_time_fractions()):
                record = metadata | {"seconds": seconds * fraction} | self.describe_origin(system)
                write_record(directories[system] / METADATA_FILE, PART_FORMAT, record)
        for path in journal_directories:
            shutil.rmtree(path, ignore_errors=True)
