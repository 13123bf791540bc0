"""The claims on the curves by variable and lead: Figures 9 to 11 and 14 to 17."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from otter.config.report import Tolerance
from otter.reporting.claims.claim import Claim, find_worst_claim
from otter.reporting.claims.evidence import Evidence, get_ifs_curves
from otter.reporting.gains import MEAN, Curves, compute_gain_curves
from otter.reporting.reported import load_curves, load_reported

RMSE_GAIN, RMSE, CRPS_GAIN, SPREAD_SKILL = "RMSE gain (%)", "RMSE", "CRPS gain (%)", "spread/skill"
QUANTITIES = {9: RMSE_GAIN, 10: RMSE, 14: CRPS_GAIN, 15: SPREAD_SKILL, 16: CRPS_GAIN, 17: SPREAD_SKILL}
# In percentage points. Figure 9 is a bitmap, and Figure 10's values are derived from it.
READING_ERROR = 0.3
VARIABLE_MARGIN_FACTOR = 2  # one variable is noisier than the mean of nine, to which the tolerance applies
MEMBER_SYSTEMS = {5: "otter_crps", 10: "otter_crps_10_members", 50: "otter_crps_50_members"}


def derive_curves(quantity: str, get_curves: Callable[[str], Curves]) -> Curves:
    """Return the curves of `quantity` for one system, whose scores `get_curves` returns by metric."""
    if quantity in (RMSE, SPREAD_SKILL):
        return get_curves("rmse" if quantity == RMSE else "spread_skill")
    metric = "rmse" if quantity == RMSE_GAIN else "crps"
    return compute_gain_curves(get_curves(metric), get_ifs_curves(metric))


def count_decimals(quantity: str, value: float) -> int:
    return max(0, 3 - math.floor(math.log10(value))) if quantity == RMSE else 2


def _compute_bounds(quantity: str, variable: str, value: float, tolerance: Tolerance) -> tuple[float, float]:
    if quantity == SPREAD_SKILL:
        return value - tolerance.spread_skill, value + tolerance.spread_skill
    points = tolerance.gain_points * (1 if variable == MEAN else VARIABLE_MARGIN_FACTOR)
    points += READING_ERROR * (quantity != CRPS_GAIN)
    return (-math.inf, value * (1 + points / 100)) if quantity == RMSE else (value - points, math.inf)


def _summarise_leads(claims: dict[float, Claim]) -> Claim:
    """Return one claim that holds if all of `claims`, keyed by lead, do. It shows the worst lead."""
    first = next(iter(claims.values()))
    if first.skip_reason:
        return replace(first, paper=None, value=None, low=-math.inf, high=math.inf)
    worst = find_worst_claim(claims.values())
    hours = next(hours for hours, claim in claims.items() if claim is worst)
    held_count = sum(claim.slack >= 0 for claim in claims.values())
    return replace(worst, detail=f"{held_count} of {len(claims)} leads hold; the worst is {hours:g} h")


def _iterate_system_claims(evidence: Evidence, figure: int, name: str, label: str) -> Iterator[Claim]:
    quantity, expected_curves = QUANTITIES[figure], load_curves(figure)[name]
    reason = evidence.find_score_mismatch(name, max(hours for _, hours in expected_curves))
    reason = reason or evidence.find_model_mismatch(name)
    curves = {} if reason else derive_curves(quantity, lambda metric: evidence.compute_curves(name, metric))
    claims: dict[str, dict[float, Claim]] = {}
    for (variable, hours), values in expected_curves.items():
        expected, actual = float(values[0]), curves.get((variable, hours))
        claims.setdefault(variable, {})[hours] = Claim(
            f"figure_{figure}",
            f"{label}, {variable}: {quantity} by lead",
            expected,
            None if actual is None else float(actual[0]),
            reason,
            *_compute_bounds(quantity, variable, expected, evidence.tolerance),
            decimals=count_decimals(quantity, expected),
            source=evidence.describe_source(name),
        )
    yield from map(_summarise_leads, claims.values())


def _iterate_member_claims(evidence: Evidence) -> Iterator[Claim]:
    """Compare ensemble sizes with each other, since Figure 11 names neither a variable nor a unit."""
    largest, margin = MEMBER_SYSTEMS[50], evidence.tolerance.gain_points
    plotted = {count: load_curves(11)[f"otter_crps_{count}_members"] for count in MEMBER_SYSTEMS}
    last_hours = max(hours for _, hours in plotted[50])
    for count in (5, 10):
        names = (MEMBER_SYSTEMS[count], largest)
        reasons = (
            evidence.find_score_mismatch(n, last_hours) or evidence.find_model_mismatch(n) for n in names
        )
        reason = next(filter(None, reasons), None)
        gains = {} if reason else compute_gain_curves(*(evidence.compute_curves(n, "crps") for n in names))
        claims = {}
        for cell, values in plotted[count].items():
            expected = float(100 * (1 - values[0] / plotted[50][cell][0]))
            value = float(gains[cell][0]) if cell in gains else None
            text = f"Otter CRPS, {count} members: CRPS gain over 50 members (%) by lead"
            claim = Claim("figure_11", text, expected, value, reason, expected - margin, expected + margin)
            claims[cell[1]] = replace(claim, source=evidence.describe_source(largest))
        yield _summarise_leads(claims)


def iterate_curve_claims(evidence: Evidence) -> Iterator[Claim]:
    """Yield a claim for each of the paper's own systems, figure and variable."""
    paper = load_reported()
    for figure in QUANTITIES:
        for model in (*paper.deterministic, *paper.probabilistic):
            if model.system and model.system in load_curves(figure):
                yield from _iterate_system_claims(evidence, figure, model.system, model.label)
    yield from _iterate_member_claims(evidence)
