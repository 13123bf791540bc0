"""`otter status`: the state of each run."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from filelock import FileLock, Timeout

from otter.artifacts.store import Status
from otter.core.run_directory import LOCK_FILE, PROGRESS_FILE, read_cost, read_divergence, read_error
from otter.pipeline import sbatch
from otter.pipeline.jobs import get_run_rule
from otter.pipeline.plan import Plan
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record


class RunState(StrEnum):
    NOT_STARTED = "not started"
    SUPERSEDED = "superseded"
    QUEUED = "queued"
    RUNNING = "running"
    STOPPED = "stopped"
    FAILED = "failed"
    CORRUPT = "corrupt"
    DIVERGED = "diverged"
    DONE = "done"


def is_locked(run_directory: Path) -> bool:
    if not (run_directory / LOCK_FILE).exists():
        return False
    with suppress(Timeout), FileLock(run_directory / LOCK_FILE, timeout=0):
        return False
    return True


def _get_state(status: Status, directory: Path, slurm_state: str) -> RunState:
    if status in (Status.CURRENT, Status.CORRUPT):
        return RunState.DONE if status is Status.CURRENT else RunState.CORRUPT
    if slurm_state == "RUNNING" or is_locked(directory):
        return RunState.RUNNING
    if slurm_state not in ("", "COMPLETED", *sbatch.FAILED_STATES):
        return RunState.QUEUED
    if read_error(directory) or slurm_state in sbatch.FAILED_STATES - {"CANCELLED"}:
        return RunState.FAILED
    if (directory / PROGRESS_FILE).exists():
        return RunState.STOPPED
    return RunState.SUPERSEDED if status is Status.STALE else RunState.NOT_STARTED


def _format_duration(hours: float) -> str:
    return (
        f"{hours / 24:.1f} days" if hours > 48 else f"{hours:.1f} h" if hours > 1 else f"{60 * hours:.1f} min"
    )


def format_status(plan: Plan) -> Iterator[str]:
    slurm_states, failures, runs = {}, [], plan.experiment.runs
    if sbatch.STATE_DIRECTORY.exists() and shutil.which("squeue"):
        # Of several jobs for a run, the newest counts.
        slurm_states = {comment: state for state, comment in sbatch.list_queue().values()}
    yield from plan.list_notes()
    yield f"Data prepared: {'yes' if plan.store.is_complete(plan.artifacts.split) else 'no'}"
    width = max([28, *(len(name) + 2 for name in runs)])
    yield f"\n{'Run':{width}}{'State':13}{'Step':>17}{'Loss':>10}{'Time left':>12}"
    for name, run in runs.items():
        spec, directory, rule = plan.artifacts.runs[name], plan.get_run_directory(run), get_run_rule(run)
        if run.sweep or (name in plan.experiment.optional_runs and not plan.store.is_begun(spec)):
            continue
        slurm_state = slurm_states.get(sbatch.format_comment(rule, {"run": directory.name}), "")
        state, step, loss, remaining = (
            _get_state(plan.store.get_status(spec), directory, slurm_state),
            "",
            "",
            "",
        )
        with suppress(OtterError):
            progress = read_record(directory / PROGRESS_FILE, 1)
            step, loss = f"{progress['step']}/{progress['steps']}", f"{progress['loss']:.4g}"
            remaining = _format_duration(
                (progress["steps"] - progress["step"]) * progress["step_seconds"] / 3600
            )
        if state is RunState.DONE:
            state = RunState.DIVERGED if read_divergence(directory) else state
            step, remaining = (
                "imported" if run.weights else "{0}/{0}".format(read_cost(directory)["steps"]),
                "",
            )
        yield f"{name:{width}}{state:13}{step:>17}{loss:>10}{remaining:>12}".rstrip()
        if state is RunState.FAILED:
            error = read_error(directory) or f"SLURM ended it: {slurm_state}"
            failures += [f"\n{name}: {error}", f"  Log: {plan.results / 'logs' / rule / directory.name}.log"]
    yield from failures
