"""Time training steps and forecasts, using the same classes as the workflow."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from otter.config.run import RunConfig
from otter.data.synthetic.noise import create_random_batch, create_synthetic_task
from otter.inference.ensemble import Ensemble
from otter.kernels.device import get_peak_memory, synchronise_device
from otter.kernels.engine import accelerate_forecasts
from otter.kernels.selfcheck import FUSED, choose_kernels
from otter.model.forecaster import Forecaster
from otter.training.trainer import Trainer

FORECAST_STARTS, FORECAST_LEADS = 4, 40

# Runs the repeat with the given index, and returns its number of floating-point operations.
Workload = Callable[[int], int]


@dataclass(frozen=True)
class Case:
    settings: RunConfig
    shape: tuple[int, int]
    channels: int
    statics: int
    leads: int | None  # of a training step; None for a forecast


def _prepare_workload(case: Case, device: torch.device, eager: bool) -> tuple[Workload, dict[str, Any]]:
    torch.manual_seed(0)
    model, training, leads = case.settings.model, case.settings.training, case.leads
    task, statistics = create_synthetic_task(case.shape, case.channels, case.statics)
    with torch.device(device):
        forecaster = Forecaster(model, task, statistics)
    network = forecaster.network
    record: dict[str, Any] = {"parameters": sum(parameter.numel() for parameter in forecaster.parameters())}
    if leads is None:
        kernels = choose_kernels(model, task.shape, device, training.precision, not eager, False)
        engine = accelerate_forecasts(network, training.precision, kernels != FUSED)
        record |= {"precision": engine.precision, "kernels": kernels}
        ensemble = Ensemble(((forecaster, case.settings),))
        start = create_random_batch(task, FORECAST_STARTS, model.history, 0, device)

        def run_forecast(repeat: int) -> int:
            step_count = sum(1 for _ in ensemble.rollout(start, FORECAST_LEADS if repeat else 2))
            return step_count * FORECAST_STARTS * network.count_flops(network.select_layers())

        return run_forecast, record
    trainer = Trainer(forecaster, training, eager=eager)
    sizes = [len(indices) for indices in trainer.split_micro_batches(leads)]
    batches = {size: create_random_batch(task, size, model.history, leads, device) for size in set(sizes)}
    record |= {"precision": trainer.engine.precision, "kernels": trainer.kernels}
    record |= {"micro_batch": max(sizes), "rollout_steps": leads}
    record["recomputed_steps"] = trainer.memory.count_recomputed_steps(max(sizes), leads)
    rate = training.final_learning_rate
    return lambda step: trainer.step(step, leads, rate, map(batches.__getitem__, sizes)).flops, record


def measure_steps(case: Case, device: torch.device, repeats: int, eager: bool = False) -> dict[str, Any]:
    """Time `case`. The warm-up spans building the model and the first step, including all compilation."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    start_time = time.perf_counter()
    workload, record = _prepare_workload(case, device, eager)
    workload(0)
    synchronise_device(device)
    warm_time = time.perf_counter()
    flops = sum(workload(repeat + 1) for repeat in range(repeats))
    synchronise_device(device)
    seconds = time.perf_counter() - warm_time
    return record | {
        "seconds": seconds / repeats,
        "repeats": repeats,
        "tflops_per_second": flops / seconds / 1e12,
        "peak_memory_gib": get_peak_memory(device) / 2**30,
        "warm_up_seconds": warm_time - start_time,
    }
