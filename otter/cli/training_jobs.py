"""Training jobs."""

from pathlib import Path

import typer

from otter.runtime.process import pause_garbage_collection

jobs = typer.Typer()


@jobs.command("train")
def train_run(job: str, dataset_path: Path, margin: float = 0, requeue: bool = False) -> None:
    """Train a run into its directory, or continue it."""
    from otter.runtime.stopping import watch_for_stop

    with watch_for_stop(
        margin, requeue
    ) as stop:  # first, since a signal may come while torch is still loading
        with pause_garbage_collection():
            from otter.core.jobs import TrainJob
            from otter.training.job import run_job

        run_job(TrainJob.model_validate_json(job), dataset_path, stop)


@jobs.command("best-run")
def select_best_run(out: Path, trials: list[Path]) -> None:
    """Copy the run with the lowest validation loss."""
    from otter.training.selection import copy_best_run

    copy_best_run(trials, out)


@jobs.command()
def check_gpu(out: Path, needed: bool = False) -> None:
    """Fail if torch cannot compute on the GPU that the job needs or was given."""
    from otter.kernels.device import check_gpu
    from otter.pipeline.gpus import list_visible_gpus
    from otter.runtime.errors import OtterError
    from otter.runtime.files import write_record

    passed, detail = check_gpu(needed or bool(list_visible_gpus()))
    write_record(out.with_name("gpu_found.json"), 1, {"detail": detail})
    if not passed:
        raise OtterError(detail)
    write_record(out, 1, {})
