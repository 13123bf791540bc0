"""The paper's numbers for its rivals, recomputed from the shipped scores. They need no run."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from otter.reporting.claims.claim import Claim, find_worst_claim
from otter.reporting.claims.curves import (
    QUANTITIES,
    READING_ERROR,
    RMSE,
    SPREAD_SKILL,
    count_decimals,
    derive_curves,
)
from otter.reporting.claims.evidence import describe_hours
from otter.reporting.gains import average_days
from otter.reporting.reported import load_curves, load_points, load_reported
from otter.reporting.rivals import (
    IFS_LABELS,
    LABELS,
    PUBLISHED_SOURCE,
    REFERENCES,
    compute_published_gain,
    get_rival_label,
    load_published_scores,
)

TABLE_MARGIN, FIGURE_MARGIN, SPREAD_MARGIN = 0.01, 0.1, 0.005  # for the digits that the paper gives
MISREPORTED = "neuralgcm_ens"  # the paper's CRPS of it does not follow from the published scores
# The rivals whose plotted spread/skill is sqrt(skill^2 / spread^2 + 1 / M), with their member counts M.
INVERTED_MEMBER_COUNTS = {"gencast": 56, "arches_weather_gen": 50}


def _build_claim(item: str, text: str, expected: float, value: float | None, margin: float) -> Claim:
    text = f"{text}, from published scores"
    return Claim(
        item, text, expected, value, None, expected - margin, expected + margin, source=PUBLISHED_SOURCE
    )


def _iterate_gain_claims() -> Iterator[Claim]:
    paper = load_reported()
    values = [("table_1", "rmse", paper.gain_hours["rmse"], m.published, m.gain) for m in paper.deterministic]
    for metric, hours in (("rmse", (24, 24)), ("crps", paper.gain_hours["crps"])):
        values += [("figure_1", metric, hours, point.name, point.gain) for point in load_points(metric)]
    for item, metric, hours, name, expected in values:
        if (
            name
            and name in load_published_scores().scores[metric]
            and name not in (REFERENCES[metric], MISREPORTED)
        ):
            quantity = f"{metric.upper()} gain over {IFS_LABELS[metric]}, {describe_hours(hours)} (%)"
            margin = TABLE_MARGIN if item == "table_1" else FIGURE_MARGIN
            value = compute_published_gain(metric, name, hours)
            yield _build_claim(item, f"{get_rival_label(metric, name)}: {quantity}", expected, value, margin)


def _build_curve_claim(figure: int, name: str) -> Claim:
    """Return the claim that all of the rival's plotted values follow from its scores. It shows the worst."""
    quantity, scores, plotted = QUANTITIES[figure], load_published_scores().scores, load_curves(figure)[name]
    curves = derive_curves(quantity, lambda metric: scores[metric][name])
    text, claims = f"{get_rival_label('crps', name)}: {quantity} by variable and lead", []
    for variable, hours in (cell for cell in plotted if cell in curves):
        expected = float(plotted[variable, hours][0])
        margin = READING_ERROR * (expected / 100 if quantity == RMSE else 1)
        detail = f"the worst is {variable} at {hours:g} h"
        if quantity == SPREAD_SKILL:
            detail += f". The paper is wrong: it plots this inverted, at {expected:.2f}"
            expected, margin = (expected**2 - 1 / INVERTED_MEMBER_COUNTS[name]) ** -0.5, SPREAD_MARGIN
        claim = _build_claim(f"figure_{figure}", text, expected, float(curves[variable, hours][0]), margin)
        decimals = 3 if quantity == SPREAD_SKILL else count_decimals(quantity, expected)
        claims.append(replace(claim, detail=detail, decimals=decimals))
    worst = find_worst_claim(claims)
    return replace(
        worst, text=worst.text + ", with the paper's inversion undone" * (quantity == SPREAD_SKILL)
    )


def iterate_published_claims() -> Iterator[Claim]:
    yield from _iterate_gain_claims()
    for figure, quantity in QUANTITIES.items():
        rivals = {*LABELS["rmse"], *LABELS["crps"]} - {MISREPORTED}
        for name in load_curves(figure):
            if name in (INVERTED_MEMBER_COUNTS if quantity == SPREAD_SKILL else rivals):
                yield _build_curve_claim(figure, name)


def describe_errata() -> list[str]:
    """Return the paper's wrong values, each beside the right one."""
    paper, ratios = load_reported(), load_published_scores().scores["spread_skill"]
    hours, model = paper.gain_hours["crps"], paper.find_model(MISREPORTED)
    point = next(point for point in load_points("crps") if point.name == MISREPORTED)
    assert model
    corrections = "; ".join(
        f"{get_rival_label('crps', name)} {average_days(ratios[name], hours):.2f}, "
        f"not {np.mean([*curves.values()]):.2f}"
        for name, curves in load_curves(15).items()
        if name in ratios
    )
    return [
        "The paper is wrong in Figures 15 and 17, which plot the rivals' spread/skill inverted. "
        f"The means are: {corrections}.",
        f"The paper is wrong about {point.label} in Figures 1, 14 and 16. By WeatherBench 2's scores its "
        f"CRPS gain is {compute_published_gain('crps', MISREPORTED, hours):.2f} %, not {point.gain:.2f} %, "
        f"and its curves differ. By Table 1 it costs {model.a100_days:g} A100-days, not {point.a100_days:g}.",
    ]
