"""The reproduction table: each claim of the paper, the measured value, and a verdict."""

from collections import Counter

from otter.core.jobs import DrawJob
from otter.evaluation.layout import SCORES_FORMAT
from otter.reporting.claims.ablations import iterate_ablation_claims
from otter.reporting.claims.acoustics import iterate_acoustic_claims
from otter.reporting.claims.claim import CONFIRMED, NOT_TESTABLE, REFUTED, TEXT
from otter.reporting.claims.curves import iterate_curve_claims
from otter.reporting.claims.evidence import Evidence
from otter.reporting.claims.models import iterate_model_claims
from otter.reporting.claims.published import describe_errata, iterate_published_claims
from otter.reporting.paper_items import PAPER_ITEMS
from otter.reporting.results import MAX_LISTED_NAMES
from otter.reporting.rivals import PUBLISHED_SOURCE
from otter.reporting.tables.formats import CollapsedRows, Row, Table
from otter.runtime.files import read_record

COLUMNS = {
    "Item": "{item!w}",
    "Claim": "{claim}",
    "Paper": "{paper_value:z.{decimals}f}",
    "Here": "{value:z.{decimals}f}",
    "Holds if": "{holds_if}",
    "Verdict": "{verdict}",
    "Reason": "{reason}",
    "Measured instead": "{measured_instead}",
}


def _describe_crosscheck(job: DrawJob) -> str:
    subject = "The cross-check with the weatherbench2 package"
    if not job.crosscheck:
        return f"{subject} did not run. It needs that package, and weights."
    check = read_record(job.crosscheck, SCORES_FORMAT)
    name, max_difference = check["system"], max(check["differences"].values())
    label = job.systems[name].label if name in job.systems else job.run_labels.get(name, name)
    return (
        f"{subject} ran and agreed: {check['values']:,} scores of {label}, "
        f"none further apart than {max_difference:.1e} (relative)."
    )


def _summarise_verdicts(rows: list[Row]) -> str:
    counts = Counter(row["verdict"] for row in rows)
    totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (CONFIRMED, REFUTED, NOT_TESTABLE))
    published_count = sum(row["source"] == PUBLISHED_SOURCE and row["verdict"] == CONFIRMED for row in rows)
    return (
        f"Of {len(rows)} claims: {totals}. "
        f"{published_count} of those that held concern the rivals, and rest on published scores alone."
    )


def build_reproduction_table(job: DrawJob) -> Table:
    evidence, items = Evidence(job), [*PAPER_ITEMS, TEXT]
    claims = [*iterate_model_claims(evidence), *iterate_ablation_claims(evidence)]
    claims += [*iterate_curve_claims(evidence), *iterate_acoustic_claims(job), *iterate_published_claims()]
    rows = [claim.to_row() for claim in sorted(claims, key=lambda claim: items.index(claim.item))]
    notes = [
        evidence.results.provenance_note if evidence.results else "This run has no weather scores yet.",
        "The margins are this project's (report.tolerance), not the paper's. A curve holds if all its leads "
        "do, and its row shows the worst lead.",
        *describe_errata(),
        _describe_crosscheck(job),
    ]
    if evidence.results and (cost := evidence.results.sum_costs(evidence.results.selected)).runs:
        notes.append(cost.describe_conversion())
    untested = [row for row in rows if row["verdict"] == NOT_TESTABLE]
    reasons = Counter(row["reason"] for row in untested).most_common(MAX_LISTED_NAMES)
    if other_count := len(untested) - sum(count for _, count in reasons):
        reasons.append(("other reasons", other_count))
    heading = f"Not testable: {'; '.join(f'{reason} ({count})' for reason, count in reasons)}."
    title = "The paper's claims, and whether they held"
    return Table(title, rows, COLUMNS, notes, _summarise_verdicts(rows), CollapsedRows(heading, untested))
