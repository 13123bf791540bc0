"""`otter import`: convert and check an externally trained model, and write it as an ordinary run."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from platformdirs import user_cache_path

from otter.config.record import compute_digest
from otter.config.run import RunConfig
from otter.core.jobs import ImportJob
from otter.core.run_directory import COST_FILE, CURVES_FILE, ERROR_FILE, WEIGHTS_FILE, finalise_run
from otter.core.task import Task
from otter.core.training_period import PERIODS_KEY, describe_period, list_training_periods
from otter.data.io.catalogue import describe_contents
from otter.data.io.digests import compute_file_digest
from otter.data.io.files import is_url
from otter.data.io.grid import Grid
from otter.data.io.reader import Reader
from otter.data.store import check_free_space
from otter.inference.ensemble import Ensemble
from otter.inference.history import read_history
from otter.inference.reference import ReferenceForecast
from otter.kernels.device import select_default_device
from otter.runtime.errors import OtterError
from otter.runtime.files import redact_credentials, write_atomically
from otter.runtime.provenance import collect_provenance
from otter.runtime.source import get_source
from otter.runtime.temporary import create_temporary_directory
from otter.weights.checkpoint import Checkpoint
from otter.weights.code_snapshot import snapshot_custom_code
from otter.weights.convert import Converter
from otter.weights.layout import Architecture, read_architecture, read_settings
from otter.weights.source import ModelFiles, identify_weights, locate_model
from otter.weights.statistics import fetch_statistics, is_published, read_statistics
from otter.weights.tensor_file import MappedTensors

logger = logging.getLogger(__name__)
Device = torch.device | None  # None is the default device
MAX_REFERENCE_FLOPS = 5e11  # on a CPU, a larger model's reference output would dominate time and memory
CURVES_HEADER = "step,seconds,rollout_steps,learning_rate,loss,gradient_norm,validation_loss\n"
# Tables omit the training cost of a run whose record has the key `imported`.
UNKNOWN_COST = {"device": "elsewhere", "device_type": "unknown", "devices": 0, "seconds": 0, "flops": 0}
UNKNOWN_COST |= {"steps": 0, "samples": 0, "precision": None, "peak_memory_bytes": 0}


def import_model(
    source: str, out: Path, data: str | None = None, statistics: Path | None = None, device: Device = None
) -> dict[str, Any]:
    """Write the run `out`, and return the record of its origin."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise OtterError(f"{out} exists. Choose a new directory.")
    files = locate_model(source)
    with write_atomically(out) as temporary_path:
        cost = _write_run(files, temporary_path, out.name, data, statistics, device)
    return dict(cost["imported"])


def import_to_cache(files: ModelFiles, device: torch.device) -> Path:
    """Return the cached run of an upstream model, importing it once per content and importer source."""
    cache = user_cache_path("otter") / "models"
    identity = [files.source, files.revision or files.compute_fingerprint(cache / "contents.json")]
    importer = get_source("importing").identity
    directory = cache / f"{Path(files.source).name}-{compute_digest(identity, importer)}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{directory.name}.lock"):
        if not (directory / WEIGHTS_FILE).exists():
            logger.info("Importing %s into %s, once.", files.source, directory)
            with write_atomically(directory) as temporary_path:
                cost = _write_run(files, temporary_path, directory.name, None, None, device)
            logger.info("%s", format_origin(cost["imported"]))
    return directory


def run_import(job: ImportJob) -> None:
    """Run the workflow's job for a row with `weights`. The run directory already holds its manifest."""
    directory, weights = job.run_directory, job.weights
    (directory / ERROR_FILE).unlink(missing_ok=True)
    if (directory / WEIGHTS_FILE).exists():  # results may depend on it, and the repository may have changed
        _write_records(directory, Checkpoint.load(directory))
        return
    try:
        files = locate_model(weights.source)
        if identify_weights(weights, job.cache) != weights.fingerprint:
            raise OtterError(
                f"{weights.source} is not the model that was planned. Start Snakemake again, "
                "without any fingerprint in the row's weights."
            )
        _check_plan(job, settings := read_settings(files))
        if settings.model.network:
            _snapshot_network(job, files)
        with create_temporary_directory(directory, ".import.partial-") as temporary_path:
            cost = _write_run(files, temporary_path, job.name, weights.data, weights.statistics, None)
            # COST_FILE is the completion marker, so it moves last.
            for path in sorted(temporary_path.iterdir(), key=lambda path: path.name == COST_FILE):
                path.replace(directory / path.name)
        logger.info("%s", format_origin(cost["imported"]))
    except OtterError as error:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / ERROR_FILE).write_text(str(error))
        raise


def _snapshot_network(job: ImportJob, files: ModelFiles) -> None:
    """Check a custom network against its reference output, and copy its code to the run directory."""
    checkpoint = Checkpoint.load(files.weights).locate_code(job.network_files, files.weights)
    checkpoint.build_forecaster(torch.device("cpu"))
    snapshot_custom_code(checkpoint.settings, job.run_directory)


def _check_plan(job: ImportJob, settings: RunConfig) -> None:
    """Check `settings` against the row, which the planner relied on since it downloads nothing."""
    source, history = job.weights.source, settings.model.history
    loss = "crps" if settings.training.is_ensemble else "rmse"
    if loss != job.loss:
        kind, stage = ("an ensemble", "crps") if loss == "crps" else ("deterministic", "pretrain")
        raise OtterError(f"{source} is {kind}. Give the row '{job.name}' the setting `stage: {stage}`.")
    if network := settings.model.network:
        network.locate_in(job.network_files, source)
    # The file identifies a custom network, whose options come from the weights.
    for name, value in job.model.items():
        if name in ("network", "options") and network:
            continue
        if (actual := settings.model.model_dump(mode="json")[name]) != value:
            raise OtterError(f"{source} has model.{name}: {actual}. A row with weights cannot change that.")
    if history > job.history:
        raise OtterError(f"{source} reads {history} frames. Set model.history: {history} in '{job.name}'.")


def format_origin(origin: dict[str, Any]) -> str:
    check = origin["check"]
    if check["outcome"] != "agrees":
        return f"{origin['credit']}.\nNot checked: {check['outcome']}."
    return (
        f"{origin['credit']}.\nReference check passed at {check['lead_hours']} h: relative RMS difference "
        f"{check['difference']:.1%} (limit {check['limit']:.1%})."
    )


def _write_records(directory: Path, checkpoint: Checkpoint) -> None:
    (directory / CURVES_FILE).write_text(CURVES_HEADER)
    finalise_run(directory, checkpoint.settings.model_dump(mode="json"), checkpoint.cost)


def _write_run(
    files: ModelFiles, directory: Path, name: str, data: str | None, moments: Path | None, device: Device
) -> dict[str, Any]:
    """Write the run `name` and return its cost record. `moments` is the directory of the statistics."""
    directory.mkdir(exist_ok=True)
    check_free_space(directory, files.weights.stat().st_size, "The model")
    origin = {"source": files.source, "revision": files.revision, "licence": files.licence}
    origin |= {"credit": files.credit}
    cost: dict[str, Any] = {"run": name, **UNKNOWN_COST, "provenance": collect_provenance()}
    if files.is_upstream:
        checkpoint, details = _convert_model(files, directory, data, moments, device)
    else:
        checkpoint = Checkpoint.load(files.weights)
        unchanged = {"check": {"outcome": "it has otter's own layout, so nothing was converted"}}
        details = {**checkpoint.cost.get("imported", unchanged), **origin, "cost": checkpoint.cost}
    cost |= {
        "parameters": sum(weight.numel() for weight in checkpoint.weights.values()),
        "simulated": checkpoint.cost.get("simulated", False),
        "credit": checkpoint.cost.get("credit", files.credit),
        PERIODS_KEY: list_training_periods({"credit": files.credit} | checkpoint.cost),
        "imported": origin | details,
    }
    checkpoint = replace(checkpoint, cost=cost)
    checkpoint.save(directory, MAX_REFERENCE_FLOPS)
    _write_records(directory, checkpoint)
    return cost


def _convert_model(
    files: ModelFiles, directory: Path, data: str | None, statistics: Path | None, device: Device
) -> tuple[Checkpoint, dict[str, Any]]:
    architecture = read_architecture(files)
    paths = fetch_statistics(architecture.statistics_name, statistics and statistics.expanduser())
    task, moments = read_statistics(paths, architecture)
    reference = ReferenceForecast.read(files.reference, task) if files.reference else None
    location = data or _find_training_data(files, architecture)
    settings, device = architecture.settings, device or select_default_device()
    with create_temporary_directory() as download_directory:
        reader = Reader.from_inputs(location, download_directory)
        static = _read_static(reader, task)
        history = reference and read_history(reader, task, settings.model.history, reference.start, None)
    weights = Converter(MappedTensors(files.weights), architecture, task).convert_weights()
    # The config of a fine-tuned model has only the last stage's period.
    periods = list_training_periods({"credit": files.credit})
    periods += [describe_period(period, False)] if (period := architecture.training_period) else []
    checkpoint = Checkpoint(settings, task, moments, static, weights, {PERIODS_KEY: periods})
    check = {"outcome": "there is no reference forecast"}
    if reference and history:
        # Reload from the file, so that the check sees what users will load, and memory holds one copy.
        checkpoint.save(directory, MAX_REFERENCE_FLOPS)
        del checkpoint, weights
        try:
            check = reference.check(Ensemble.load([directory], device), history, static)
        except torch.OutOfMemoryError:
            raise OtterError("The check does not fit in this GPU's memory. Use the device 'cpu'.") from None
        checkpoint = Checkpoint.load(directory)
    elif not all(map(is_published, paths)):
        check["outcome"] += ", and the statistics are not the authors' published ones"
    return checkpoint, {
        "layout": "authors",
        "check": check,
        "data": redact_credentials(location) if is_url(location) else Path(location).name,
        "statistics": {path.name: compute_file_digest(path) for path in paths},
    }


def _find_training_data(files: ModelFiles, architecture: Architecture) -> str:
    location = architecture.data_location
    if location and is_url(location):
        return location
    for path in (files.config.parent / location, Path(location)) if location else ():
        if path.exists():
            return str(path)
    raise OtterError(
        f"The static fields come from ERA5, and the config's data_source.path ({location}) does not exist. "
        f"Run `otter import` with --data and ERA5 at {architecture.grid}, or set `data` in the row's weights."
    )


def _read_static(reader: Reader, task: Task) -> np.ndarray:
    catalogue = reader.scan()
    frames = reader.read_static(catalogue.parts, task.statics, Grid(task.latitude, task.longitude))
    for (_, index), defect in frames.defects.items():
        contents = describe_contents(catalogue)
        raise OtterError(f"In {reader}, the static field {task.statics[index]} {defect}. {contents}")
    return np.asarray(frames.values[0])
