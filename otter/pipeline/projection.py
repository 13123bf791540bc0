"""Project a run's time and memory from the speeds in docs/speed.md. It builds networks, so it loads torch."""

from collections.abc import Iterable
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from otter.artifacts.spec import ArtifactSpec
from otter.config.run import ModelSettings, RunConfig
from otter.config.tasks import WEATHER
from otter.data.synthetic.noise import create_synthetic_task
from otter.experiment.specs import RunSpec
from otter.model.forecaster import Forecaster
from otter.model.user_code import load_definition
from otter.pipeline.data_sizes import DataSizes, Fields, get_configured_fields
from otter.pipeline.plan import Plan
from otter.runtime.errors import OtterError
from otter.training.memory import RESERVE_BYTES, measure_activation_bytes
from otter.training.schedule import Schedule
from otter.training.smoke_check import check_custom_code

# On one H100, by precision: operations a second in training and in forecasting. Float32 counts as bf16.
RATES = {"float32": (490e12, 515e12), "bf16": (490e12, 515e12), "fp8": (600e12, 740e12)}
RATES["int8"] = (600e12, 670e12)
CPU_RATES = (300e9, 75e9)  # assumed, in forecasting: a recent laptop, and an old one with two cores
OPTIMISER_SECONDS = {"muon": 0.07 / 1.41e9, "adamw": 0.02 / 1.41e9}  # for each parameter
LAUNCH_SECONDS = 1.1e-3  # for each pass of a micro-batch through a layer; it bounds small models
START_HOURS = 1.5 / 60  # assumed, for each job's loading, compiling and saving
# Fitted to the peaks in docs/speed.md.
PARAMETER_BYTES = {"muon": 14, "adamw": 18}
ACTIVATION_BYTES = 32  # for each token, layer and unit of width


class ModelSize(NamedTuple):
    parameter_count: int
    flops: int  # of one sample's forward step through every layer
    activation_bytes: int  # likewise


@cache
def _measure_model(model: ModelSettings, fields: Fields) -> ModelSize:
    with torch.device("cpu" if model.network else "meta"):  # custom code may read values
        forecaster = Forecaster(model, *create_synthetic_task(*fields))
    network = forecaster.network
    parameter_count, layers = sum(p.numel() for p in network.parameters()), network.select_layers()
    unet_bytes = ACTIVATION_BYTES * model.width * sum(layer.tokens for layer in layers)
    activation_bytes = measure_activation_bytes(forecaster) if model.network else unet_bytes
    return ModelSize(parameter_count, network.count_flops(layers), activation_bytes)


def _adapt_to_task(run: RunSpec) -> RunConfig:
    """Only the weather has a calendar."""
    model = run.config.model.model_copy(update={"time_periods": 0, "clock": "geometric"})
    return run.config if run.task == WEATHER else run.config.model_copy(update={"model": model})


def measure_model(run: RunSpec, sizes: DataSizes) -> ModelSize:
    return _measure_model(_adapt_to_task(run).model, sizes[run.task].fields)


def check_custom_runs(plan: Plan, runs: Iterable[RunSpec], sizes: DataSizes) -> None:
    """Try each distinct use of custom code in `runs`. If the data's size is unknown, only import it."""
    checked, configured = set(), get_configured_fields(plan.experiment.user_config.dataset)
    for run in (run for run in runs if run.config.code_references):
        config, training = _adapt_to_task(run), run.config.training
        fields = sizes[run.task].fields if run.task in sizes else configured if run.task == WEATHER else None
        parent = _adapt_to_task(run.parent) if run.parent and run.model_changes is None else None
        models = config.model, parent and parent.model
        if (use := (models, training.loss, training.members, training.batch > 1, fields)) in checked:
            continue
        checked.add(use)
        try:
            for code in config.code_references:
                load_definition(code)
            if fields:
                check_custom_code(config, parent, *create_synthetic_task(*fields))
        except OtterError as error:
            raise OtterError(f"In the row '{run.name}': {error}") from None


def count_training_steps(run: RunSpec, sizes: DataSizes) -> int:
    return Schedule(run.config.training, sizes[run.task].count_windows(run.config)).steps


def project_training_hours(run: RunSpec, sizes: DataSizes) -> float:
    """Return the hours on one H100, without recomputation."""
    model, training, size = run.config.model, run.config.training, measure_model(run, sizes)
    matmul_seconds = 3 * size.flops * training.batch * training.members / RATES[training.precision][0]
    passes = 1 if model.network else -(-training.batch // model.drop_path_group)
    lead_seconds = max(matmul_seconds, LAUNCH_SECONDS * model.layer_count * passes) * (1 - model.drop_path)
    optimiser_seconds = OPTIMISER_SECONDS[training.optimiser] * size.parameter_count
    return count_training_steps(run, sizes) * (training.mean_leads * lead_seconds + optimiser_seconds) / 3600


def project_min_memory(run: RunSpec, sizes: DataSizes) -> int:
    """Return the bytes on each GPU, with a micro-batch of 1 and all rollout steps but one recomputed."""
    size, training = measure_model(run, sizes), run.config.training
    state_bytes = PARAMETER_BYTES[training.optimiser] * size.parameter_count
    return state_bytes + size.activation_bytes * training.members + RESERVE_BYTES


def project_scoring_hours(names: Iterable[str], plan: Plan, sizes: DataSizes) -> float:
    """Return the hours on one H100 to score the systems `names` together, with each member forecast once."""
    seconds: dict[tuple[ArtifactSpec, int], float] = {}  # by run and member
    for system in map(plan.experiment.systems.__getitem__, names):
        lead_hours = system.lead_hours or plan.config.scoring.lead_hours
        steps = sizes[system.task].count_forecast_steps(plan.config.scoring, lead_hours)
        for run, member in product(system.runs, range(system.members)):
            training, key = run.config.training, (plan.artifacts.runs[(run.trials or [run])[0].name], member)
            flops = (2 if training.calibration_leads else 1) * steps * measure_model(run, sizes).flops
            seconds[key] = max(seconds.get(key, 0), flops / RATES[training.precision][1])
    return sum(seconds.values()) / 3600
