"""The claims on acoustic scattering: section 5, and Figures 6 and 27."""

from collections.abc import Iterator
from dataclasses import replace

from otter.config.tasks import ACOUSTICS
from otter.core.jobs import DrawJob
from otter.reporting.claims.ablations import COST_KEY, build_ablation_claims
from otter.reporting.claims.claim import NOT_RUN, TEXT, Claim
from otter.reporting.claims.evidence import build_cost_claim
from otter.reporting.reported import load_reported
from otter.reporting.tables.vrmse import Statistic, TaskScores, build_task_ablation_rows

LABEL = "Acoustic scattering"
STATISTICS: tuple[Statistic, ...] = ("mean", "median")  # the paper does not name its statistic
QUANTITIES = (
    ("figure_6", "acoustic one-step VRMSE gain (%)", "one_step_gain", "gain"),
    ("figure_6", "acoustic relative cost", COST_KEY, "cost"),
    ("figure_27", "acoustic rollout VRMSE gain (%)", "rollout_gain", "rollout_gain"),
)


def _iterate_model_claims(job: DrawJob, scores: TaskScores | None, reason: str | None) -> Iterator[Claim]:
    paper, tolerance = load_reported().acoustics, job.analysis.tolerance
    values = [("one_step", "after one step", paper.otter, paper.walrus)]
    for rollout in paper.rollouts:
        first, last = rollout.steps
        values.append((f"steps_{first}_{last}", f"over steps {first}-{last}", rollout.otter, rollout.walrus))
    for quantity, steps, expected, walrus in values:
        for statistic in STATISTICS:
            value, substitute = scores.compute_paper_vrmse(quantity, statistic) if scores else None, None
            if scores and scores.paper_mismatch and value is not None:
                value, substitute = None, f"{value:.4f} on this run's data"
            text, high = f"{LABEL}: {statistic} VRMSE {steps}", expected * (1 + tolerance.vrmse_share)
            claim = Claim(TEXT, text, expected, value, reason, high=high, substitute=substitute, decimals=5)
            yield claim
            yield replace(claim, text=f"{text} is below Walrus's", paper=walrus, high=walrus)
    cost = build_cost_claim(
        TEXT, LABEL, scores.cost if scores else None, paper.a100_days, tolerance.cost_share
    )
    yield replace(cost, skip_reason=reason or cost.skip_reason)


def iterate_acoustic_claims(job: DrawJob) -> Iterator[Claim]:
    scores = TaskScores(job, ACOUSTICS) if ACOUSTICS in job.task_systems else None
    reason = scores.paper_mismatch or job.task_systems[ACOUSTICS].paper_mismatch if scores else NOT_RUN
    for claim in _iterate_model_claims(job, scores, reason):
        yield replace(claim, source=scores.source if scores else None)
    rows = {row["ablation"]: row for row in build_task_ablation_rows(job)}
    for name, paper in load_reported().acoustics.ablations.items():
        skip_reason = reason or job.task_systems[name].paper_mismatch if name in rows else NOT_RUN
        yield from build_ablation_claims(
            paper, QUANTITIES, rows.get(name, {}), skip_reason, job.analysis.tolerance
        )
