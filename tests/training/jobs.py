"""Run a training job on the CPU, in this process or in subprocesses."""

import multiprocessing
import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from otter.data.opening import open_dataset
from otter.runtime.errors import Interrupted
from otter.runtime.stopping import StopSignal
from otter.training.distributed import DistributedContext
from otter.training.job import run_job
from otter.training.loop import train

CPU = torch.device("cpu")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"]


def create_stop_signal(is_set):
    stop = StopSignal()
    if is_set:
        stop.set()
    return stop


def train_in_process(job, dataset_path, interrupt=False):
    """Return the checkpoint of `train`. With `interrupt`, it stops after one step."""
    stop = create_stop_signal(interrupt)
    return train(job, open_dataset(dataset_path), CPU, DistributedContext(), stop, show_progress=False)


def run_job_in_process(job, dataset_path, interrupt=False):
    with patch("otter.training.job.select_default_device", lambda: CPU):
        run_job(job, dataset_path, create_stop_signal(interrupt))


def _run_rank(job, dataset_path, environment, interrupt):
    os.environ.update(environment)
    torch.set_num_threads(1)
    is_writer = environment["RANK"] == "0"
    with pytest.raises(Interrupted) if interrupt and is_writer else nullcontext():
        run_job_in_process(job, dataset_path, interrupt and is_writer)


def fork_job(job, dataset_path, world_size=1, interrupt=False):
    """Return a started process for each rank. They share one import of torch, through a fork server."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["otter.training.job", "torch._dynamo"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = []
    for rank in range(world_size):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": world_size, "RANK": rank}
        environment = {name: str(value) for name, value in variables.items()}
        processes.append(
            context.Process(target=_run_rank, args=(job, dataset_path, environment, interrupt), daemon=True)
        )
        processes[-1].start()
    return processes


def run_on_ranks(job, dataset_path, world_size, interrupt=False):
    """With `interrupt`, rank 0 alone gets a stop signal, and the job ends after one step."""
    for process in fork_job(job, dataset_path, world_size, interrupt):
        process.join(300)
        assert process.exitcode == 0


def start_job(job, dataset_path, world_size=1):
    """Start `otter job train`, under torchrun if `world_size` is above 1."""
    launcher = [*TORCHRUN, str(world_size)] if world_size > 1 else []
    command = [sys.executable, *launcher, "-m", "otter", "job", "train", job.model_dump_json(), dataset_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process, expected_code=0):
    """Return the standard error of `process`."""
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode == expected_code, stderr
    return stderr
