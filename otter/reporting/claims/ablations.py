"""The claims on ablations: Table 2 and Figure 3, and for acoustics Figures 6 and 27."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from otter.config.report import Tolerance
from otter.reporting.claims.claim import NOT_RUN, Claim
from otter.reporting.claims.evidence import Evidence
from otter.reporting.reported import ReportedAblation, load_reported
from otter.reporting.tables.ablation import build_ablation_rows
from otter.reporting.tables.formats import Row

OTHER_CHANGE = "this preset's row makes another change than the paper's"
COST_KEY = "relative_cost"
# For each claim on an ablation: the item, the text, the key in its row, and the field of `ReportedAblation`.
Quantity = tuple[str, str, str, str]
WEATHER_QUANTITIES = (
    ("table_2", "RMSE gain at 24 h (%)", "gain", "gain"),
    ("table_2", "relative cost", COST_KEY, "cost"),
    ("figure_3", "RMSE gain, 6-24 h (%)", "gain_6_to_24h", "gain_6_to_24h"),
)


def build_ablation_claims(
    paper: ReportedAblation,
    quantities: tuple[Quantity, ...],
    row: Row,
    skip_reason: str | None,
    tolerance: Tolerance,
) -> Iterator[Claim]:
    """Yield two-sided claims: the paper reports the size of each effect, so a larger one refutes it too."""
    for item, quantity, key, field in quantities:
        if (expected := getattr(paper, field)) is None:
            continue
        margin = max(tolerance.gain_points, tolerance.ablation_share * abs(expected))
        margin = expected * tolerance.cost_share if key == COST_KEY else margin
        text, value = f"Ablation, {paper.label}: {quantity}", row.get(key)
        claim = Claim(item, text, expected, value, skip_reason, expected - margin, expected + margin)
        if row.get("resized"):  # `value` measures a different change from the paper's
            substitute = None if value is None else f"{value:z.2f} for {row['changes']}"
            claim = replace(claim, value=None, skip_reason=skip_reason or OTHER_CHANGE, substitute=substitute)
        yield replace(claim, source=row.get("source"))


def iterate_ablation_claims(evidence: Evidence) -> Iterator[Claim]:
    rows: Mapping[str, Row] = {}
    if evidence.results:
        rows = {row["ablation"]: row for row in build_ablation_rows(evidence.results)}
    for name, paper in load_reported().ablations.items():
        reason: str | None = NOT_RUN
        if name in rows:
            variant, control = evidence.job.ablations[name].pairs[0]
            reason = evidence.find_score_mismatch(variant, 24) or evidence.find_model_mismatch(control)
            reason = reason or evidence.find_model_mismatch(variant)
        yield from build_ablation_claims(
            paper, WEATHER_QUANTITIES, rows.get(name, {}), reason, evidence.tolerance
        )
