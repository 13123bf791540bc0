"""Expand a row into its trials: one for each combination of its sweep, or a single one."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product
from typing import Any

from otter.config.code import CodeReference
from otter.config.load import ConfigError, merge_layers, validate_record
from otter.config.run import UNET_FIELDS, Length, ModelSettings, RunConfig, ValidationMeasure, fit_warmup
from otter.config.schema import Config, Factors, Overrides, Row
from otter.config.sweeps import format_value, nest_value
from otter.config.tasks import WEATHER
from otter.experiment.channels import expand_variable_weights
from otter.runtime.errors import OtterError

MAX_TRIAL_COUNT = 64
MAX_SUFFIX_LENGTH = 100  # names become directories
RATE = "training.learning_rate"
# What a run may change of its parent's model. For another patch, the embedding and the head are resized.
TUNABLE = {"dropout", "drop_path", "drop_path_group", "sampled_drop_path", "noise_channels"}
TUNABLE |= {"options", "patch"}
# A swept key's abbreviation in names and in labels. `_seed1` already means a row's second seed.
ABBREVIATIONS = {
    RATE: ("lr", "rate "),
    "training.seed": ("seed_", "seed "),
    "factors.length": ("length_x", "length x"),
    "factors.learning_rate": ("lr_x", "rate x"),
}


@dataclass(frozen=True)
class SweepTrial:
    config: RunConfig
    model_changes: dict[str, Any] = field(default_factory=dict)  # relative to the parent's model
    values: dict[str, Any] = field(default_factory=dict)  # the swept ones, by dotted key
    name_suffix: str = ""

    @property
    def label_suffix(self) -> str:
        return "".join(
            f", {_abbreviate_key(key)[1]}{format_value(value)}" for key, value in self.values.items()
        )


def expand_row(config: Config, location: str, row: Row, model: ModelSettings) -> tuple[SweepTrial, ...]:
    """Return the trials of `row`. `model` is its parent's or, without a parent, the config's."""
    stage = config.stages[row.stage]
    stage_sweep = ({RATE: stage.learning_rates} if stage.learning_rates else {}) | stage.sweep
    for entry, swept, path in ((stage, stage_sweep, f"stages.{row.stage}"), (row, row.sweep, location)):
        for key in (key for key in swept if _sets_key(entry, key)):
            source = f"{path}.sweep.{key}" if key in entry.sweep else f"{path}.learning_rates"
            raise OtterError(
                f"{path}.{key} conflicts with {source}. Give the value there, or set that to null."
            )
    sweep = {key: values for key, values in stage_sweep.items() if not _sets_key(row, key)} | row.sweep
    _validate_sweep(sweep, location, row)
    if "network" in {*stage.model, *row.model, *(k.removeprefix("model.") for k in sweep)} and not row.parent:
        model = model.model_copy(update={"options": {}})  # they belong to the config's network
    settings = merge_layers(
        {"model": model.to_dict(), "training": config.training.to_dict(), "factors": row.factors.to_dict()},
        stage.model_dump(include={"model", "training"}),
        row.model_dump(include={"model", "training"}),
    )
    distinct: dict[str, SweepTrial] = {}
    for combination in product(*sweep.values()):
        point = dict(sorted(zip(sweep, combination), key=lambda pair: pair[0]))
        layers = list(map(nest_value, point, point.values()))
        try:
            run, factors = _apply_factors(merge_layers(settings, *layers), location, row)
            resolved = describe_run(run) | {"factors": factors.model_dump()}
            run = _fit_warmups(_validate_run(run, location, row, model), config)
        except ConfigError as error:
            where = ", ".join(f"{key} {format_value(point[key])}" for key in point if key in row.sweep)
            context = where and f"\n  (in the sweep, at {where})"
            raise ConfigError(f"{error}{context}", error.reason) from None
        written = merge_layers({"model": stage.model}, {"model": row.model}, *layers)["model"]
        changes = {name: value for name, value in written.items() if name in TUNABLE}
        values = {key: reduce(dict.__getitem__, key.split("."), resolved) for key in point}
        distinct.setdefault(run.model_dump_json(), SweepTrial(run, changes, values))
    trials = list(distinct.values())
    if row.sweep or stage.sweep:  # so that reordering the values retrains nothing
        trials.sort(key=lambda trial: [_parse_natural_order(value) for value in trial.values.values()])
    return _name_trials(_unify_validation(trials, settings["training"], location, row.task))


def find_chosen(trials: Sequence[SweepTrial], row: Row) -> SweepTrial | None:
    """Return the one of `trials` that has the values of `row.choose`, if exactly one has."""
    chosen = {key: _format_choice(value) for key, value in (row.choose or {}).items()}
    matches = [
        t for t in trials if chosen.items() <= {k: format_value(v) for k, v in t.values.items()}.items()
    ]
    return matches[0] if chosen and len(matches) == 1 else None


def _format_choice(value: Any) -> str:
    """Format `value` as a trial's values are. A number may have been read as a string."""
    with suppress(TypeError, ValueError):
        return format_value(float(value) if isinstance(value, str) else value)
    return format_value(value)


def find_largest(trials: Sequence[SweepTrial]) -> SweepTrial:
    """Return the costliest of `trials`, which represents the unknown best one in estimates."""
    models = [trial.config.model for trial in trials]
    sizes = [(model.width**2 * model.layer_count / model.patch**2, model.history) for model in models]
    return trials[sizes.index(max(sizes))]


def describe_run(run: RunConfig) -> dict[str, Any]:
    """Return the sections of `run`, with each value as a config file would write it."""
    length, period, loss = run.training.length, run.training.period, run.training.loss
    training = {"length": f"{length.count:.10g} {length.unit}" + "s" * (length.count != 1)}
    training |= {"loss": loss.label} if isinstance(loss, CodeReference) else {}
    changes = {"model": describe_model(run.model), "training": training | {"period": period and str(period)}}
    return merge_layers(run.model_dump(mode="json"), changes)


def describe_model(model: ModelSettings) -> dict[str, Any]:
    return model.model_dump(mode="json") | {"network": model.network and model.network.label}


def replace_training(run: RunConfig, **changes: Any) -> RunConfig:
    return run.model_copy(update={"training": run.training.model_copy(update=changes)})


def _sets_key(row: Overrides, key: str) -> bool:
    value: Any = {"model": row.model, "training": row.training}
    for part in key.split("."):
        if not isinstance(value, Mapping) or part not in value:
            return False
        value = value[part]
    return True


def _validate_sweep(sweep: Mapping[str, Sequence[Any]], location: str, row: Row) -> None:
    for key in sorted(sweep.keys() & {"training.validation_starts", "training.validation_leads"}):
        raise ConfigError(
            f"{location}.sweep: {key} changes the validation and not the run, so the validation losses "
            "would not be comparable. Give it one value."
        )
    for name in Factors.model_fields:
        if f"factors.{name}" in sweep and (name in row.training or f"training.{name}" in row.sweep):
            raise ConfigError(
                f"{location}.sweep: factors.{name} would change nothing, since the row's training.{name} is "
                f"taken as written. Sweep training.{name} alone."
            )
    if (count := math.prod(map(len, sweep.values()))) > MAX_TRIAL_COUNT:
        sizes = " x ".join(f"{len(values)} of {key}" for key, values in sweep.items())
        raise ConfigError(
            f"{location}.sweep has {count:,} combinations ({sizes}), and {MAX_TRIAL_COUNT} is the limit. "
            "Drop some values, or split it over several rows."
        )


def _apply_factors(settings: dict[str, Any], location: str, row: Row) -> tuple[RunConfig, Factors]:
    """Scale the length and learning rate in `settings`, unless `row` sets or sweeps them itself."""
    factors = validate_record(Factors, settings.pop("factors"), f"{location}.factors")
    training = validate_record(RunConfig, settings, location).training
    scaled: dict[str, Length | float] = {
        "length": training.length.scale_by(factors.length),
        "learning_rate": training.learning_rate * factors.learning_rate,
    }
    scaled = {n: v for n, v in scaled.items() if n not in row.training and f"training.{n}" not in row.sweep}
    return validate_record(RunConfig, merge_layers(settings, {"training": scaled}), location), factors


def _fit_warmups(run: RunConfig, config: Config) -> RunConfig:
    """Put the warm-ups that the schedule will use into `run`, and so into its key, if its steps are known.

    If the config's own warm-up is too long as well, only the schedule fits them.
    """
    training, base = run.training, config.training
    steps, base_steps = (settings.length.count_steps(1, 1) for settings in (training, base))
    is_base_short = (
        base.length.unit == "step" and fit_warmup(base.warmup_steps, base_steps) < base.warmup_steps
    )
    if training.length.unit != "step" or is_base_short or config.bundle_format == 1:
        return run
    if branch := training.noise_branch:
        branch = branch.model_copy(update={"warmup_steps": fit_warmup(branch.warmup_steps, steps)})
    return replace_training(run, warmup_steps=fit_warmup(training.warmup_steps, steps), noise_branch=branch)


def _validate_run(run: RunConfig, location: str, row: Row, parent_model: ModelSettings) -> RunConfig:
    """Return `run` with full variable names, if it suits its task and its parent."""
    if (task := row.task) != WEATHER and run.training.period:
        raise ConfigError(f"{location}.training.period: {task} has no calendar. Set it to null.")
    written = {*row.model, *(key.removeprefix("model.") for key in row.sweep)}
    if (network := run.model.network) and (unused := sorted(written & UNET_FIELDS)):
        reason = f"changes otter's U-Net, which {network.name} replaces"
        remedy = f"write model.options.{unused[0]} in place of model.{unused[0]}"
        message = f"{location} {reason}.\n  If {network.name} takes {unused[0]} as an argument, {remedy}."
        raise ConfigError(message, f"it {reason}")
    for name in sorted(ModelSettings.model_fields.keys() - TUNABLE):
        if row.parent and getattr(run.model, name) != getattr(parent_model, name):
            reason = f"this run starts from the weights of '{row.parent}', so it cannot differ in {name}"
            remedy = "Change it there, or start from another parent."
            raise ConfigError(f"{location}.model.{name}: {reason}. {remedy}", reason)
    weights = _expand_weights(run.training.variable_weights, location, task)
    return replace_training(run, variable_weights=weights)


def _expand_weights(weights: dict[str, float], location: str, task: str) -> dict[str, float]:
    return expand_variable_weights(weights, f"{location}: variable_weights") if task == WEATHER else weights


def _unify_validation(
    trials: list[SweepTrial], unswept: Mapping[str, Any], location: str, task: str
) -> list[SweepTrial]:
    """Give all `trials` one validation measure, if their own validation losses are not comparable."""
    measures = [trial.config.validation_measure for trial in trials]
    if all(measure == measures[0] for measure in measures):
        return trials
    if len({measure.members > 1 for measure in measures}) > 1:
        raise ConfigError(
            f"{location}.sweep mixes ensembles and single forecasts, which no one validation loss ranks "
            "fairly. Give each kind a row."
        )
    members = min(measure.members for measure in measures)
    values = {name: unswept[name] for name in ("variable_weights", "surface_weight")}
    values |= {"loss": "crps" if members > 1 else "rmse", "members": members}
    values |= {"history": max(measure.history for measure in measures)}
    shared = validate_record(ValidationMeasure, values, f"{location}.training")
    weights = _expand_weights(shared.variable_weights, location, task)
    shared = shared.model_copy(update={"variable_weights": weights})
    return [
        trial if m == shared else replace(trial, config=replace_training(trial.config, validated_as=shared))
        for trial, m in zip(trials, measures)
    ]


def _parse_natural_order(value: Any) -> list[tuple[float, str]]:
    """Return a sort key that orders numbers by size, also inside lists and strings."""
    parts = re.findall(r"(\d+\.?\d*(?:e[+-]?\d+)?)|(\D+)", str(value))
    return [(float(number or 0), text) for number, text in parts]


def _name_trials(trials: list[SweepTrial]) -> tuple[SweepTrial, ...]:
    """Name `trials` after their values, or number them if those names are long or not distinct."""
    suffixes = ["".join(map(_format_name_part, trial.values, trial.values.values())) for trial in trials]
    if len({s.lower() for s in suffixes}) < len(suffixes) or max(map(len, suffixes)) > MAX_SUFFIX_LENGTH:
        suffixes = [f"_candidate{number}" for number in range(1, len(suffixes) + 1)]
    return tuple(replace(trial, name_suffix=suffix) for trial, suffix in zip(trials, suffixes))


def _abbreviate_key(key: str) -> tuple[str, str]:
    return ABBREVIATIONS.get(key) or (name := key.rpartition(".")[2], f"{name} ")


def _format_name_part(key: str, value: Any) -> str:
    text = re.sub(r"[^A-Za-z0-9.+-]+", "_", format_value(value).replace(", ", "-")).strip("_.")
    return "_" + re.sub(r"\W", "_", _abbreviate_key(key)[0], flags=re.ASCII) + "_" * text[:1].isalpha() + text
