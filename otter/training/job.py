"""Run a training job in its run directory, with a single writer. Finished weights are never overwritten."""

import logging
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from otter.core.jobs import TrainJob
from otter.core.run_directory import ERROR_FILE, LOCK_FILE, WEIGHTS_FILE, finalise_run, verify_run
from otter.data.opening import open_dataset
from otter.kernels.device import get_device_name, select_default_device
from otter.kernels.engine import check_precision
from otter.runtime.errors import Interrupted, OtterError
from otter.runtime.files import remove_partial_files
from otter.runtime.stopping import StopSignal
from otter.training.distributed import join_process_group
from otter.training.fine_tuning import resolve_parent_model
from otter.training.loop import train
from otter.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)
LOCK_TIMEOUT_SECONDS = 2


def run_job(job: TrainJob, dataset_path: Path, stop: StopSignal) -> None:
    """Train `job`. The first error of any rank is written to ERROR_FILE for `otter status`."""
    (job.run_directory / ERROR_FILE).unlink(missing_ok=True)
    try:
        _train_and_save(resolve_parent_model(job), dataset_path, stop)
    except Exception as error:
        if not isinstance(error, Interrupted):
            with suppress(OSError), (job.run_directory / ERROR_FILE).open("x") as file:
                file.write(str(error) if isinstance(error, OtterError) else repr(error))
        raise


def _train_and_save(job: TrainJob, dataset_path: Path, stop: StopSignal) -> None:
    directory, device = job.run_directory, select_default_device()
    torch.set_num_threads(min(job.machine.threads, torch.get_num_threads()))
    if job.machine.needs_gpu and device.type != "cuda":
        raise OtterError(
            f"'{job.name}' needs a GPU, and torch {torch.__version__} finds none. If this machine has one, "
            "install a build of torch that matches its driver."
        )
    check_precision(job.settings.training.precision, device)
    with join_process_group(device) as distributed, ExitStack() as stack:
        if is_writer := distributed.rank == 0:
            directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(directory / LOCK_FILE, LOCK_TIMEOUT_SECONDS))
            except Timeout:
                raise OtterError(f"Another job is training {directory}. Wait for it, or stop it.") from None
            remove_partial_files(directory)
            remove_partial_files(directory / "resume")
        distributed.barrier()
        if is_finished := (directory / WEIGHTS_FILE).exists():
            if (checkpoint := Checkpoint.load(directory, allow_diverged=True)).settings != job.settings:
                raise OtterError(f"{directory} holds a finished run with other settings. Use another path.")
            logger.info("'%s' is already trained.", job.name)
        else:
            if job.parent:
                verify_run(job.parent)
            try:
                checkpoint = train(job, open_dataset(dataset_path), device, distributed, stop)
            except Interrupted:
                if is_writer:
                    raise
                return  # torchrun would otherwise stop rank 0, which still has to requeue the job
            except torch.OutOfMemoryError:
                raise OtterError(
                    f"'{job.name}' does not fit in the memory of this {get_device_name(device)}. Leave "
                    "machine.micro_batch unset, and use an idle or larger GPU, or a smaller model."
                ) from None
        if is_writer:
            if not is_finished:
                checkpoint.save(directory)
            settings = checkpoint.settings.without_files().model_dump(mode="json")
            finalise_run(directory, settings, checkpoint.cost)
            shutil.rmtree(directory / "resume", ignore_errors=True)
