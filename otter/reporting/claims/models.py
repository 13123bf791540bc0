"""The claims on the paper's weather models: Table 1, Figures 1, 4, 5, 7, 8, 12 and 13, and the text."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from otter.reporting.claims.claim import TEXT, Claim
from otter.reporting.claims.evidence import Evidence, describe_hours
from otter.reporting.paper_items import PAPER_ITEMS
from otter.reporting.reported import ReportedModel, RivalComparison, load_points, load_reported

FIRST_DAY = (24, 24)
FINAL_STEP_FRACTION = 0.01  # of the training steps, over which the final loss is averaged
LOSS_ROUNDING = 0.005  # the paper gives each loss to two decimals


def _get_model(name: str) -> ReportedModel:
    model = load_reported().find_model(name)
    assert model
    return model


def _iterate_item_claims(evidence: Evidence, item: str, metric: str) -> Iterator[Claim]:
    hours = load_reported().gain_hours[metric]
    for name in PAPER_ITEMS[item].default or ():
        model = _get_model(name)
        assert model.a100_days
        yield evidence.build_gain_claim(item, model.label, name, metric, hours, model.gain)
        if model.spread_skill:
            yield evidence.build_spread_claim(item, model.label, name, hours, model.spread_skill)
        yield evidence.build_cost_claim(item, model.label, name, model.a100_days)


def _iterate_pareto_claims(evidence: Evidence) -> Iterator[Claim]:
    for metric, hours in (("rmse", FIRST_DAY), ("crps", load_reported().gain_hours["crps"])):
        for point in sorted((p for p in load_points(metric) if p.is_otter), key=lambda p: p.a100_days):
            yield evidence.build_gain_claim("figure_1", point.label, point.name, metric, hours, point.gain)
            yield evidence.build_cost_claim("figure_1", point.label, point.name, point.a100_days)


def _iterate_stage_claims(evidence: Evidence) -> Iterator[Claim]:
    paper = load_reported()
    hours = paper.gain_hours["crps"]
    for name, pipeline in paper.pipelines.items():
        item, model, ensemble = pipeline.item, _get_model(name), evidence.job.systems.get(name)
        pooled = iter(ensemble.pooled if ensemble else ())
        for stage in (*pipeline.stages, *pipeline.pooled):
            # A pooled run has the paper's rate only if its ensemble has the paper's settings.
            system = stage.system or next(pooled, "")
            reason = None if stage.system else evidence.find_model_mismatch(name)
            claims = [evidence.build_cost_claim(item, stage.label, system, stage.a100_days, last_run=True)]
            if stage.gain is not None:
                claims.insert(
                    0, evidence.build_gain_claim(item, stage.label, system, "crps", hours, stage.gain)
                )
            yield from (replace(claim, skip_reason=reason or claim.skip_reason) for claim in claims)
        yield evidence.build_gain_claim(item, model.label, name, "crps", hours, model.gain)


def _iterate_study_claims(evidence: Evidence) -> Iterator[Claim]:
    hours = load_reported().study_hours
    for item, study in load_reported().studies.items():
        for name, result in study.items():
            yield evidence.build_gain_claim(item, result.label, name, "crps", hours, result.gain)
            yield evidence.build_spread_claim(item, result.label, name, hours, result.spread_skill)


def _iterate_comparison_claims(evidence: Evidence, comparison: RivalComparison) -> Iterator[Claim]:
    paper, name = load_reported(), comparison.system
    model, rival = _get_model(name), _get_model(comparison.rival)
    metric = "rmse" if model in paper.deterministic else "crps"
    hours = paper.gain_hours[metric] if comparison.quantity == "gain" else FIRST_DAY
    rival_gain: float = getattr(rival, comparison.quantity)
    gain = evidence.build_gain_claim(TEXT, model.label, name, metric, hours, rival_gain + comparison.margin)
    yield replace(
        gain,
        text=f"{model.label}: {metric.upper()} gain beyond {rival.label}'s, {describe_hours(hours)} (points)",
        paper=comparison.margin,
        value=None if gain.value is None else gain.value - rival_gain,
        low=gain.low - rival_gain,
    )
    assert rival.a100_days
    cost = evidence.build_cost_claim(TEXT, model.label, name, rival.a100_days / comparison.factor)
    is_worse = gain.value is not None and not gain.value >= gain.low - comparison.margin
    yield replace(
        cost,
        text=f"{model.label}: {rival.label}'s skill, this many times cheaper",
        paper=comparison.factor,
        value=cost.value and rival.a100_days / cost.value,
        skip_reason=cost.skip_reason or gain.skip_reason,
        low=rival.a100_days / cost.high,
        high=float("inf"),
        failure=f"the gain is below {rival.label}'s {rival_gain:g}" if is_worse else None,
    )


def _read_final_loss(evidence: Evidence, name: str) -> float:
    system = evidence.systems[name]
    losses = pd.read_csv(system.get_curves_path([*system.runs][-1]), usecols=["loss"])["loss"].dropna()
    return float(losses.tail(max(1, round(FINAL_STEP_FRACTION * len(losses)))).mean())


def _build_loss_claim(evidence: Evidence) -> Claim:
    """Compare the ratio of the two losses, since the paper does not define the scale of its loss."""
    stages = (stage for pipeline in load_reported().pipelines.values() for stage in pipeline.stages)
    losses = {stage.system: stage.training_loss for stage in stages if stage.system and stage.training_loss}
    tuned, scratch = losses["crps"], losses["crps_scratch"]
    reason = evidence.find_model_mismatch("crps") or evidence.find_model_mismatch("crps_scratch")
    return Claim(
        TEXT,
        f"Final one-step loss from scratch over that of fine-tuning ({scratch:g} against {tuned:g})",
        scratch / tuned,
        None if reason else _read_final_loss(evidence, "crps_scratch") / _read_final_loss(evidence, "crps"),
        reason,
        (scratch - LOSS_ROUNDING) / (tuned + LOSS_ROUNDING),
        (scratch + LOSS_ROUNDING) / (tuned - LOSS_ROUNDING),
        source=evidence.describe_source("crps_scratch"),
    )


def _iterate_text_claims(evidence: Evidence) -> Iterator[Claim]:
    paper = load_reported()
    for model in (*paper.deterministic, *paper.probabilistic):
        if model.system and (bound := model.under_a100_days):
            claim = evidence.build_cost_claim(TEXT, model.label, model.system, bound)
            yield replace(claim, text=f"{model.label}: trains in under {bound:g} A100-days", high=bound)
    for comparison in paper.comparisons:
        yield from _iterate_comparison_claims(evidence, comparison)
    yield _build_loss_claim(evidence)


def iterate_model_claims(evidence: Evidence) -> Iterator[Claim]:
    yield from _iterate_pareto_claims(evidence)
    for item, metric in (("table_1", "rmse"), ("figure_4", "crps"), ("figure_5", "crps")):
        yield from _iterate_item_claims(evidence, item, metric)
    yield from _iterate_stage_claims(evidence)
    yield from _iterate_study_claims(evidence)
    yield from _iterate_text_claims(evidence)
