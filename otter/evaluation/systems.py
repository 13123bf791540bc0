"""Load the models of the systems that one job forecasts, each distinct model once."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from otter.config.run import RunConfig
from otter.core.jobs import ScoreJob, SharedPart, WellProtocol
from otter.core.run_directory import WEIGHTS_FILE, read_divergence
from otter.inference.ensemble import Ensemble, load_forecaster
from otter.model.forecaster import Forecaster
from otter.runtime.checksums import compute_checksum, read_checksums
from otter.runtime.errors import OtterError
from otter.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def get_weights_checksum(run_directory: Path) -> str | None:
    """Return the checksum of a run's weights. The recorded one outlives a trial's deleted weights."""
    path = run_directory / WEIGHTS_FILE
    return compute_checksum(path) if path.exists() else read_checksums(run_directory).get(WEIGHTS_FILE)


def resolve_streams(job: ScoreJob) -> tuple[int, ...]:
    """Return the random stream of each of `job.runs`. A selection has that of the trial that it copies."""
    if not job.trial_streams:
        return job.streams
    streams = {get_weights_checksum(trial): stream for trial, stream in job.trial_streams.items()}
    for run in job.runs:
        if get_weights_checksum(run) not in streams.keys() - {None}:
            trials = ", ".join(map(str, job.trial_streams))
            raise OtterError(f"{run} is a copy of none of its trials ({trials}). Delete it, and run again.")
    return tuple(streams[get_weights_checksum(run)] for run in job.runs)


def load_ensembles(jobs: Sequence[ScoreJob], device: torch.device) -> list[Ensemble | None]:
    """Return each job's ensemble, or None if it has no runs or one that diverged.

    Runs with the same weights and kernels share one forecaster.
    """
    cache: dict[tuple[str | None, bool], tuple[Forecaster, RunConfig, str]] = {}

    def load_run(job: ScoreJob, path: Path) -> tuple[Forecaster, RunConfig, str]:
        if (key := (get_weights_checksum(path), job.fused_kernels)) not in cache:
            checkpoint = Checkpoint.load(path).locate_code(job.network_files, path)
            cache[key] = load_forecaster(checkpoint, device, not job.fused_kernels)
        return cache[key]

    def load_ensemble(job: ScoreJob) -> Ensemble | None:
        for message in filter(None, map(read_divergence, job.runs)):
            logger.warning(f"'{job.system}' scores nan. {message}")
            return None
        runs = [load_run(job, path) for path in job.runs]
        return Ensemble.from_runs(runs, resolve_streams(job)) if runs else None

    return [load_ensemble(job) for job in jobs]


def read_shared_parts(path: Path, job: ScoreJob) -> list[SharedPart]:
    """Return the parts that `path` lists for `job` to write as well, or none if the file does not exist."""
    try:
        parts = TypeAdapter(list[SharedPart]).validate_json(path.read_bytes())
    except FileNotFoundError:
        return []
    except ValidationError:
        raise OtterError(f"{path} is not a list of shared parts. Delete it, and run again.") from None
    for pair in itertools.combinations([job, *(part.job for part in parts)], 2):
        _check_sharing(*pair)
    return parts


def _check_sharing(job: ScoreJob, other: ScoreJob) -> None:
    """Raise OtterError unless `job` and `other` forecast the weather with models, from the same starts."""
    names = ["dataset_path", "protocol", "history", "anomalies"]
    names += ["deviation"] * bool(job.deviation and other.deviation)
    reasons = [f"their {name} differs" for name in names if getattr(job, name) != getattr(other, name)]
    for system in (job, other):
        if not system.runs or isinstance(system.protocol, WellProtocol):
            reasons.append(f"'{system.system}' is not a weather model")
    if reasons:
        raise OtterError(f"'{job.system}' and '{other.system}' cannot share a job: {', '.join(reasons)}.")
