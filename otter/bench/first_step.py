"""Time `otter forecast` with the full-size model, from the start of its process to its first step."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from otter.bench.command import write_inputs
from otter.runtime.temporary import create_temporary_directory

REPEAT_COUNT = 3
# The command, which exits as its rollout begins. The monitor imports nothing, and sees each function once.
COMMAND = """
import os, sys
def exit_at_rollout(code, offset):
    return os._exit(0) if code.co_qualname == "Forecaster.rollout" else sys.monitoring.DISABLE
sys.monitoring.use_tool_id(4, "first step")
sys.monitoring.register_callback(4, sys.monitoring.events.PY_START, exit_at_rollout)
sys.monitoring.set_events(4, sys.monitoring.events.PY_START)
from otter.cli import main
main()
"""


def time_first_step(directory: Path, python: str = sys.executable) -> float:
    paths = ("--model", directory, "--input", directory / "input.zarr", "--out", directory / "forecast.zarr")
    start_time = time.perf_counter()
    subprocess.run([python, "-c", COMMAND, "forecast", "--lead", "6h", *map(str, paths)], check=True)
    return time.perf_counter() - start_time


def measure_first_step(device: torch.device) -> dict[str, Any]:
    """The files are those of the case `command`, in the page cache."""
    with create_temporary_directory() as directory:
        write_inputs(directory, device)
        seconds = [time_first_step(directory) for _ in range(REPEAT_COUNT)]
    return {"seconds": statistics.median(seconds), "plain_seconds": None}
