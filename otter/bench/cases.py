"""The named benchmark cases. Each produces one record."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch

from otter.bench.steps import Case, measure_steps
from otter.config.load import load_config, merge_layers, validate_record
from otter.config.run import Precision, RunConfig
from otter.config.tasks import CELLS, CHANNELS, STATICS
from otter.experiment.resolve import resolve_experiment
from otter.kernels.device import get_device_name
from otter.runtime.errors import OtterError

# The config row, and the number of rollout steps in training (None for a forecast).
STEP_CASES = {
    "pretrain": ("base", 1),
    "rft": ("otter", 8),
    "forecast": ("base", None),
    "pretrain_xl": ("patch_1", 1),
    "crps": ("crps", 1),
    "crps_rft": ("otter_crps", 12),
    "crps_rft_xl": ("otter_xl_crps", 12),
    "pretrain_acoustics": ("acoustics", 1),
}
# The module that defines `measure_<case>`.
CASE_MODULES = {
    "regrid": "data",
    "loader": "data",
    "files": "files",
    "score": "score",
    "command": "command",
    "command_xl": "command",
    "import_xl": "importing",
    "import_quarter_degree": "importing",
    "loader_acoustics": "trajectories",
    "startup": "startup",
    "first_step": "first_step",
    "exchange": "exchange",
    "compiled": "compiled",
}
DEFAULT_CASES = ("pretrain", "rft", "forecast", "pretrain_xl", "crps")
# Grid shape, predicted channels and static fields. `local` represents one field at 2.5 degrees.
SIZES = {
    "paper": ((121, 240), 82, 5),
    "small": ((32, 64), 82, 5),
    "demo": ((17, 32), 82, 5),
    "gcm": ((25, 48), 15, 2),
    "local": ((73, 144), 1, 0),
}


@dataclass(frozen=True)
class Options:
    preset: str
    ablation: str | None = None
    precision: Precision = "bf16"
    repeats: int | None = None
    eager: bool = True
    width: int | None = None


def build_step_case(name: str, options: Options) -> Case:
    config = load_config(options.preset)
    row, lead_count = STEP_CASES[name]
    runs = resolve_experiment(config.model_copy(update={"tasks": load_config("paper").tasks})).runs
    layers = [runs[row].config.to_dict(), {"training": {"precision": options.precision}}]
    if ablation := options.ablation:
        if not (overrides := config.ablations.get(ablation)):
            raise OtterError(f"Unknown ablation {ablation!r}. Choose from {', '.join(config.ablations)}.")
        layers.append(overrides.model_dump(include={"model", "training"}))
    if options.width:
        layers.append({"model": {"width": options.width}})
    sizes = SIZES[options.preset]
    if task := config.tasks.get(runs[row].task):
        sizes = ((task.simulation.cells if task.simulation else CELLS,) * 2, CHANNELS, STATICS)
        layers.append({"model": {"time_periods": 0}})  # as on a task without a calendar
    return Case(validate_record(RunConfig, merge_layers(*layers)), *sizes, lead_count)


def check_case_names(names: list[str]) -> None:
    for name in names:
        if name not in STEP_CASES and name not in CASE_MODULES:
            raise OtterError(f"Unknown case {name!r}. Choose from {', '.join([*STEP_CASES, *CASE_MODULES])}.")


def run_case(name: str, options: Options, device: torch.device) -> dict[str, Any]:
    record: dict[str, Any] = {"case": name, "device": get_device_name(device), "torch": torch.__version__}
    if name in CASE_MODULES:
        measure = resolve_name(f"otter.bench.{CASE_MODULES[name]}:measure_{name}")
        keywords = {"eager": options.eager} if CASE_MODULES[name] == "command" else {}
        return record | {"parameters": None} | dict(measure(device, **keywords))
    case = build_step_case(name, options)
    # Each step has 4 or more DropPath groups or leads, so the mean work of 12 is within 1 % (one sigma).
    repeats = options.repeats or (3 if case.leads is None else 12)
    # A CPU's small batches have few DropPath groups, so only identical steps skip the same layers.
    eager_repeats = max(1, repeats // 3) if device.type == "cuda" else repeats
    try:
        record |= {"preset": options.preset, "ablation": options.ablation, "width": case.settings.model.width}
        record |= measure_steps(case, device, repeats)
        if record["precision"] == "float32" and device.type == "cuda":  # the eager path is the only one
            eager = record
        else:
            eager = measure_steps(case, device, eager_repeats, eager=True) if options.eager else {}
    except torch.OutOfMemoryError:
        raise OtterError(f"Case {name!r} ran out of GPU memory. Retry with --no-plain.") from None
    return record | {f"plain_{key}": eager.get(key) for key in ("seconds", "peak_memory_gib")}


def format_record(record: dict[str, Any]) -> str:
    formatted = {key: f"{value:.3g}" if isinstance(value, float) else value for key, value in record.items()}
    heading = f"{formatted.pop('case')}: {formatted.pop('seconds')} s"
    if record["plain_seconds"]:
        speedup = record["plain_seconds"] / record["seconds"]
        heading += f", plain {formatted.pop('plain_seconds')} s ({speedup:.2f}x)"
    details = ", ".join(f"{key} {value}" for key, value in formatted.items() if value is not None)
    return f"{heading}\n    {details}"
