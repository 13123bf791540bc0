"""The parameters and the resource request of each job of a plan."""

import math
from pathlib import Path

from otter.artifacts.inputs import DATA_DIGESTS, WEIGHT_DIGESTS
from otter.artifacts.spec import Kind
from otter.config.record import Record, compute_digest
from otter.config.tasks import WEATHER
from otter.core.jobs import DataSource, ImportJob, TrainJob
from otter.data.io.files import is_url
from otter.experiment.channels import list_required_channels
from otter.experiment.specs import RunSpec, list_network_files
from otter.experiment.variants import REHEARSAL_CHECKPOINT_STEP, REHEARSAL_FRAMES
from otter.pipeline.plan import Plan
from otter.pipeline.resources import Request
from otter.runtime.files import write_atomically

SLICE_BYTES = 4 * 10**9
MAX_ARGUMENT_LENGTH = 30_000  # Linux limits a whole shell command to 128 kB


def format_argument(job: Record) -> str:
    """Return the parameters of a local `job` for `read_argument`."""
    if len(text := job.model_dump_json()) <= MAX_ARGUMENT_LENGTH:
        return text
    with write_atomically(path := Path(".snakemake") / "arguments" / compute_digest(text)) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    return f"@{path}"


def build_data_source(plan: Plan) -> DataSource:
    weather, frames = plan.inputs.weather, plan.artifacts.frames
    # Each directory of frames has its own simulation, since the simulator's source may differ.
    name = plan.artifacts.datasets[WEATHER].origin + plan.directories[frames].name.partition(frames.key)[2]
    return DataSource(
        location=weather.location or str(plan.store.data_root / "simulation" / f"atmosphere-{name}.zarr"),
        attempts=plan.config.dataset.read_attempts,
        content=weather.content,
        cache=plan.store.data_root / DATA_DIGESTS if weather.content else None,
        aliases=plan.aliases.file_names.get(weather.content or "", {}),
        max_frame_count=REHEARSAL_FRAMES if plan.experiment.is_rehearsal else None,
    )


def count_slices(plan: Plan) -> int:
    """Return the number of regridding jobs: one for each year to download, or each SLICE_BYTES of files."""
    settings, weather = plan.config.dataset, plan.inputs.weather
    if is_url(weather.location or "") and settings.period:
        return settings.slices or settings.period.last.year - settings.period.first.year + 1
    size = sum(file.stat().st_size for file in weather.files)
    return settings.slices or min(64, max(1, math.ceil(size / SLICE_BYTES)))


def find_resumed_run(plan: Plan) -> RunSpec | None:
    """Return the run that a rehearsal saves and resumes: the first of those on the most GPUs."""
    runs, optional = plan.experiment.runs.values(), plan.experiment.optional_runs
    roots = [run for run in runs if not (run.parent or run.weights or run.name in optional)]
    return max(roots, key=lambda run: run.gpu_count, default=None) if plan.experiment.is_rehearsal else None


def build_train_job(plan: Plan, run: RunSpec) -> TrainJob:
    headline, resumed = plan.config.scoring.headline if run.task == WEATHER else {}, find_resumed_run(plan)
    is_resumed = resumed and plan.get_run_directory(resumed) == plan.get_run_directory(run)
    spec, selections = (
        plan.artifacts.runs[run.name],
        (s for s in plan.artifacts.runs.values() if s.kind is Kind.SELECTION),
    )
    return TrainJob(
        name=run.name,
        settings=run.config,
        machine=run.machine,
        run_directory=plan.get_run_directory(run),
        parent=plan.get_run_directory(run.parent) if run.parent else None,
        data_key=plan.artifacts.datasets[run.task].training_key,
        required_channels=list_required_channels(run.config.training.variable_weights, headline),
        checkpoint_step=REHEARSAL_CHECKPOINT_STEP if is_resumed else None,
        model_changes=run.model_changes,
        network_files=list_network_files([run]),
        is_trial=not plan.experiment.is_rehearsal and any(spec in s.inputs for s in selections),
    )


def build_import_job(plan: Plan, run: RunSpec) -> ImportJob:
    row = plan.config.runs[run.name]
    assert run.weights and row
    return ImportJob(
        name=run.name,
        weights=run.weights.model_copy(update={"fingerprint": plan.inputs.weights[run.name]}),
        run_directory=plan.get_run_directory(run),
        cache=plan.store.root / WEIGHT_DIGESTS,
        model=row.model,
        loss="crps" if run.config.training.is_ensemble else "rmse",
        history=plan.experiment.get_history(WEATHER),
        network_files=list_network_files([run]),
    )


def build_score_request(plan: Plan, name: str, hours: float = 8) -> Request:
    """Request one GPU of the kind that trained the system `name`, or none if it has no runs."""
    system = plan.experiment.systems[name]
    site = system.runs[0] if system.runs else plan.config
    if system.stored:  # a lead of 50 members can take gigabytes, and a year of them a day to download
        return Request(site.machine, site.cluster, 0, site.cluster.wall_hours, site.machine.memory_gb)
    return Request(site.machine, site.cluster, min(1, len(system.runs)), hours)


def get_score_rule(plan: Plan, name: str) -> str:
    system = plan.experiment.systems[name]
    if system.stored and plan.config.dataset.download_on_login_node and is_url(system.stored.path):
        return "score_remote"
    return "score" if system.runs else "score_baseline"


def get_run_rule(run: RunSpec) -> str:
    return "import_weights" if run.weights else "choose_learning_rate" if run.trials else "train"
