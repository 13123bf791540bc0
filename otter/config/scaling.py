"""Scale the sizes of a preset's rows when a later config layer changes `model` or `training`."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import Any

from pydantic import ValidationError

from otter.config.record import Period
from otter.config.run import Length, ModelSettings
from otter.config.schema import Config, Overrides, Row

ROLLOUT = "training.rollout"
SHAPE_FIELDS = {"width", "depths", "heads"}
MIN_WINDOW = 2
BELOW_AUTOMATIC_WINDOW = 3  # `window: null` picks 4 or more
TYPICAL_WINDOW = 8  # replaces an automatic window in the operation count
# Small models have few valid sizes. Beyond this ratio of parameters or cost, a row is not comparable.
MAX_MISMATCH = 1.5
DEPTH_FACTORS = (1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 1, 5 / 4, 3 / 2, 2, 3)


def scale_rows_to_base(
    paper: Config, before: Config, after: Config, layer: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the overrides to merge beneath `layer`, which changed `before` into `after`."""
    changes: dict[str, Any] = {"stages": {}, "runs": {}, "ablations": {}}
    for section, entries in changes.items():
        for name, entry in getattr(before, section).items():
            if entry:
                entries[name] = {"training": _scale_training(entry, before, after)}
                entries[name] |= _scale_rollouts(entry, before, after) if isinstance(entry, Row) else {}
    shapes = {name: _shrink_shape(stage, before.model, after.model) for name, stage in before.stages.items()}
    for name, shape in shapes.items():
        changes["stages"][name]["model"] = shape
    for name, run in before.runs.items():
        if run and run.parent and "patch" in run.model and (paper_run := paper.runs.get(name)):
            model = dict(_scale_model(paper_run.model, paper.model, before.model, after.model))
            changes["runs"][name]["model"] = model
    for name, row in before.ablations.items():
        if row and (paper_row := paper.ablations.get(name)) and (new_row := after.ablations.get(name)):
            explicit = layer.get("ablations", {}).get(name, {}).get("model", {})
            stage = (layer.get("stages", {}).get(row.stage) or {}).get("model") or {}
            original, old = (_get_stage_model(config, row) for config in (paper, before))
            new = _get_stage_model(after, row, shapes[row.stage] | stage)
            changes["ablations"][name]["model"] = dict(_scale_model(paper_row.model, original, old, new))
            if {"width", "depths"} <= paper_row.model.keys():
                changes["ablations"][name]["left_out"] = None
                if not explicit.keys() & SHAPE_FIELDS:
                    ratio, is_8_bit = (
                        paper_row.model["width"] / original.width,
                        after.training.precision.endswith("8"),
                    )
                    taken = [
                        changes["ablations"][n].get("model")
                        for n, r in before.ablations.items()
                        if r and r.stage == row.stage
                    ]
                    changes["ablations"][name] |= _fit_shape(new_row, ratio, old, new, is_8_bit, taken)
    return changes


def _get_stage_model(config: Config, row: Row, overrides: Mapping[str, Any] | None = None) -> ModelSettings:
    """Return the model that `row` changes: the base's, or its stage's if that has a shape of its own."""
    if "width" not in (stage := config.stages[row.stage].model):
        return config.model
    try:
        return ModelSettings.model_validate(config.model.to_dict() | stage | dict(overrides or {}))
    except ValidationError:  # the row's own validation reports it
        return config.model


def _shrink_shape(stage: Overrides, old: ModelSettings, new: ModelSettings) -> dict[str, Any]:
    """A stage with a shape of its own takes that of a new base which is no wider."""
    old_shape, shape = (model.model_dump(mode="json", include=SHAPE_FIELDS) for model in (old, new))
    return shape if shape != old_shape and new.width <= int(stage.model.get("width", 0)) else {}


def _scale_training(entry: Overrides, before: Config, after: Config) -> dict[str, Any]:
    changes = _scale_schedule(entry.training, before, after)
    if branch := entry.training.get("noise_branch"):
        changes["noise_branch"] = _scale_schedule(branch, before, after)
    stage = before.stages[entry.stage] if isinstance(entry, Row) else None
    if "length" in entry.training and before.training.length != after.training.length:
        training = (stage.training if stage else {}) | entry.training
        changes["length"] = _scale_length(training, before, after).to_dict()
    if isinstance(entry, Row) and stage and (old_rates := stage.learning_rates):
        # A row at one of its stage's rates keeps its rank among them, counted from the highest.
        rates, rate = after.stages[entry.stage].learning_rates, entry.training.get("learning_rate")
        if rates and rate in old_rates:
            rank = sorted(old_rates, reverse=True).index(rate)
            nearest = sorted(rates, reverse=True)[min(rank, len(rates) - 1)]
            changes["learning_rate"] = rate if rate in rates and "learning_rate" not in changes else nearest
    if stage and (rate := (entry.training | changes).get("learning_rate")):
        # A row's low peak rate stays constant if the base's final rate is above it.
        is_inherited = not (stage.training | entry.training).keys() & {"final_learning_rate", "noise_branch"}
        if is_inherited and float(rate) < after.training.final_learning_rate:
            changes["final_learning_rate"] = rate
    return changes


def _scale_schedule(values: Mapping[str, Any], before: Config, after: Config) -> dict[str, Any]:
    """Return the peak rate and the warm-up in `values`, in the same ratio to the new base's."""
    changes: dict[str, Any] = {}
    for name in values.keys() & {"learning_rate", "warmup_steps"}:
        if (old := getattr(before.training, name)) and (new := getattr(after.training, name)) != old:
            value = float(values[name]) * new / old
            changes[name] = round(value) if name == "warmup_steps" else float(f"{value:.12g}")
    return changes


def _scale_rollouts(row: Row, before: Config, after: Config) -> dict[str, Any]:
    """Spread a sweep over rollout lengths across the new rollout of the row's stage."""
    if ROLLOUT not in row.sweep:
        return {}
    old, new = (c.stages[row.stage].training.get("rollout", c.training.rollout) for c in (before, after))
    try:
        (old_first, old_last), (first, last) = map(int, old), map(int, new)
    except (TypeError, ValueError):  # the stage's own validation reports it
        return {}

    def scale_rollout(rollout: list[int]) -> list[int]:
        shares = ((length - old_first) / max(1, old_last - old_first) for length in rollout)
        return [first + round(share * (last - first)) for share in shares]

    changes = {"sweep": {ROLLOUT: list(map(scale_rollout, row.sweep[ROLLOUT]))}}
    chosen = (row.choose or {}).get(ROLLOUT)
    return changes | ({"choose": {ROLLOUT: scale_rollout(chosen)}} if chosen else {})


def _scale_length(training: Mapping[str, Any], before: Config, after: Config) -> Length:
    """Return the same fraction of base's length or, if base changes its unit, of base's samples."""
    length, old, new = Length.model_validate(training["length"]), before.training, after.training
    count, unit = length.count * new.length.count / old.length.count, new.length.unit
    if old.length.unit == new.length.unit:
        unit = length.unit
    elif length.unit == new.length.unit:
        return length  # its fraction of the old length depends on the data
    elif unit == "epoch":
        count *= training.get("batch", old.batch) / old.batch
    else:
        fraction = _compute_period_fraction(training.get("period"), before)
        count *= fraction * new.batch / training.get("batch", new.batch)
    return Length(count=max(1, round(count)) if unit == "step" else float(f"{count:.6g}"), unit=unit)


def _compute_period_fraction(period: Any, config: Config) -> float:
    if not (period and config.dataset.split):
        return 1
    subset, train = Period.model_validate(period), config.dataset.split.train
    return min(1, (subset.last - subset.first) / (train.last - train.first))


def _scale_model(
    row: Mapping[str, Any], paper: ModelSettings, old: ModelSettings, new: ModelSettings
) -> Iterator[tuple[str, float]]:
    """Yield the values whose ratio to `new` equals that of the paper's `row` to the `paper` base."""
    for name in sorted(row.keys() & {"window", "patch", "dropout", "drop_path"}):
        if (value := getattr(new, name)) == getattr(old, name):
            continue
        ratio = row[name] / getattr(paper, name)
        if name == "window":
            yield name, max(MIN_WINDOW, round(value * ratio)) if value else BELOW_AUTOMATIC_WINDOW
        elif name == "patch":
            yield name, max(1, int(value * ratio))
        elif value:  # scaling a rate of 0 would give no ablation
            yield name, value * ratio


def _fit_shape(
    row: Row, ratio: float, old: ModelSettings, base: ModelSettings, is_8_bit: bool, taken: Collection[Any]
) -> dict[str, Any]:
    """Return about `ratio` times base's width, with depths that preserve its parameters and operations.

    `taken` has the other rows' shapes, which are avoided if possible.
    """
    step = math.lcm(4 * base.heads, 16 if is_8_bit else 1)
    valid_widths = range(step, min(8192, 256 * base.heads) + 1, step)
    if (base.width, base.depths) == (old.width, old.depths) and row.model["width"] in valid_widths:
        return {"left_out": row.left_out}
    low, high = sorted((base.width, base.width * ratio**3))
    widths = [width for width in valid_widths if low <= width <= high and width != base.width]
    target_size, options = _estimate_size(base, base.depths), []
    for width in widths:
        model = base.model_copy(update={"width": width})
        for depths in _list_depths(base.depths, deeper=ratio < 1):
            mismatch = max(abs(math.log(a / b)) for a, b in zip(_estimate_size(model, depths), target_size))
            # In order of priority: equal size, the paper's width ratio, and the same U-Net levels.
            distance = abs(math.log(width / base.width / ratio)) / 1.5
            distance += (len(base.depths) - len(depths)) / 20
            if mismatch <= math.log(MAX_MISMATCH):
                options.append((mismatch + distance, width, depths))
    if not options:
        shape = "narrower and deeper" if ratio < 1 else "wider and shallower"
        return {"left_out": f"no {shape} model with {base.heads} heads has about base's parameters and cost"}
    shapes = [{"width": width, "depths": list(depths)} for _, width, depths in sorted(options)]
    return {"model": next((shape for shape in shapes if shape not in taken), shapes[0])}


def _list_depths(depths: tuple[int, ...], deeper: bool) -> set[tuple[int, ...]]:
    """Return scaled `depths`. The outer stages dominate the cost, so they have a separate factor."""
    half = len(depths) // 2
    level_counts = [half] if deeper else range(half + 1)
    shapes = [(*depths[: levels + 1], *depths[len(depths) - levels :]) for levels in level_counts]
    factors = [factor for factor in DEPTH_FACTORS if factor == 1 or (factor > 1) == deeper]
    options = set()
    for shape, outer, inner in product(shapes, factors, factors):
        scaled = (depth * (inner if 0 < i < len(shape) - 1 else outer) for i, depth in enumerate(shape))
        options.add(tuple(min(64, max(1, round(depth))) for depth in scaled))
    return options - {depths}


def _estimate_size(model: ModelSettings, depths: tuple[int, ...]) -> tuple[float, float]:
    """Return the parameters, and the multiply-adds per finest-level token, without embedding and head."""
    width, levels = model.width, len(depths) // 2
    layer = width * (4 * width + (3 if model.ffn == "swiglu" else 2) * model.hidden_width)
    tokens = sum(2 * depth / 4 ** (levels - abs(index - levels)) for index, depth in enumerate(depths))
    resampling = sum(4 * width**2 / 4**level for level in range(levels))
    attention = 2 * width * (model.window or TYPICAL_WINDOW) ** 2
    return 2 * sum(depths) * layer + 10 * levels * width**2, tokens * (layer + attention) + resampling
