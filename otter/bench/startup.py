"""Time the workflow on runs so small that their jobs consist of start-up and exit."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import yaml

from otter.runtime.fork_server.client import ADDRESS_VARIABLE, DISABLED
from otter.runtime.temporary import create_temporary_directory

RUN_COUNT = 12
SETTINGS = {
    "preset": "demo",
    "dataset": {"simulation": {"frames": 80}, "grid": "8x5", "variables": ["z", "msl"], "levels": [500]},
    "model": {"width": 16, "heads": 2, "depths": [1], "window": 2},
    "training": {"length": "1 steps", "validations": 1, "validation_starts": 1},
    "scoring": {"lead_hours": 24, "detail_hours": [24], "most_starts": 1},
    "runs": {f"run_{index}": {"training": {"seed": 100 + index}} for index in range(RUN_COUNT)},
}


def _time_workflow(directory: Path, environment: dict[str, str]) -> tuple[float, float]:
    """Train and score each run, one job at a time. Return the elapsed and the CPU seconds for each run."""

    def run_workflow(*targets: str) -> None:
        command = [sys.executable, "-m", "otter", "run", *targets, "--cores", "1"]
        subprocess.run(command, cwd=directory, env=environment, capture_output=True, check=True)

    def read_clocks() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    directory.mkdir()
    (directory / "otter.yaml").write_text(yaml.safe_dump(SETTINGS))
    run_workflow("data")
    start_time, start_cpu = read_clocks()
    run_workflow(*(f"results/demo/scores/{name}/metrics.csv" for name in SETTINGS["runs"]))
    end_time, end_cpu = read_clocks()
    return (end_time - start_time) / RUN_COUNT, (end_cpu - start_cpu) / RUN_COUNT


def measure_startup(device: torch.device) -> dict[str, Any]:
    """The baseline starts an ordinary process for each job. Both times include Snakemake's own."""
    with create_temporary_directory() as directory:
        environment = {name: value for name, value in os.environ.items() if name != ADDRESS_VARIABLE}
        seconds, cpu_seconds = _time_workflow(directory / "forked", environment)
        baseline = _time_workflow(directory / "ordinary", environment | {ADDRESS_VARIABLE: DISABLED})
    record = {"seconds": seconds, "cpu_seconds": cpu_seconds, "runs": RUN_COUNT}
    return record | {"plain_seconds": baseline[0], "plain_cpu_seconds": baseline[1]}
