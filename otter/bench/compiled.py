"""Time a training step of the example network, with and without `training.compile`."""

import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from otter.bench.steps import Case, measure_steps
from otter.config.load import load_config
from otter.config.run import RunConfig
from otter.runtime.installation import WORKFLOW_DIRECTORY

NETWORK = f"{WORKFLOW_DIRECTORY / 'examples' / 'convnet.py'}:ConvNet"
ROUND_COUNT, REPEATS = 5, 20
LIBRARY_PATTERN = r"aten::(.*conv.*|.*mm_?)"  # a compiled network calls the same routines for these


def _measure_library_fraction(run_steps: Callable[[], Any]) -> float:
    """Return the fraction of the CPU's operator time that convolutions and matmuls take."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs an error if there is no GPU
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run_steps()
    times = {event.key: event.self_cpu_time_total for event in profiler.key_averages()}
    library_time = sum(time for name, time in times.items() if re.fullmatch(LIBRARY_PATTERN, name))
    return float(library_time / sum(times.values()))


def measure_compiled(device: torch.device) -> dict[str, Any]:
    """Return the times of the fastest rounds, at the paper's size on a GPU and at the demo's on a CPU."""
    preset, shape = ("paper", (121, 240)) if device.type == "cuda" else ("demo", (17, 32))
    config = load_config(preset)

    def measure_round(compiled: bool) -> dict[str, Any]:
        model = config.model.to_dict() | {"network": NETWORK}
        training = config.training.to_dict() | {"compile": compiled}
        settings = RunConfig.model_validate({"model": model, "training": training})
        return measure_steps(Case(settings, shape, 82, 5, 1), device, REPEATS)

    compiled, eager = zip(*((measure_round(True), measure_round(False)) for _ in range(ROUND_COUNT)))
    record = min(compiled, key=lambda result: result["seconds"])
    record["warm_up_seconds"] = compiled[0]["warm_up_seconds"]
    if device.type == "cpu":
        record["library_fraction"] = _measure_library_fraction(lambda: measure_round(False))
    return record | {"preset": preset, "plain_seconds": min(result["seconds"] for result in eager)}
