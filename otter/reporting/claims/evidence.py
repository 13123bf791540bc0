"""The weather scores of a verdict job, and which of the paper's claims they can test."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from otter.core.jobs import DrawJob
from otter.reporting.claims import sampling
from otter.reporting.claims.claim import NOT_RUN, Claim
from otter.reporting.cost import Cost
from otter.reporting.gains import Curves, average_days, compute_paper_gain, get_estimate
from otter.reporting.reported import load_reported
from otter.reporting.results import Results, list_protocol_starts
from otter.reporting.rivals import IFS_LABELS, REFERENCES, load_published_scores

NO_FACTOR = "the device has no factor to A100-days (report.a100_factors)"
UNKNOWN_COST = "the cost of imported weights is not known"
SMALL_SAMPLE = "the sample of starts is too small to tell; raise scoring.most_starts"


def get_ifs_curves(metric: str) -> Curves:
    """Return the paper's reference, which does not depend on `report.rivals`."""
    return load_published_scores().scores[metric][REFERENCES[metric]]


def describe_hours(hours: tuple[int, int]) -> str:
    return "-".join(map(str, dict.fromkeys(hours))) + " h"


class Evidence:
    def __init__(self, job: DrawJob) -> None:
        self.job, self.tolerance = job, job.analysis.tolerance
        self.results: Results | None = None
        if job.systems:
            self.results = Results(job.model_copy(update={"selected": job.selected or tuple(job.systems)}))
        self.systems = self.results.systems if self.results else {}
        self.compute_curves: Callable[[str, str], Curves] = cache(self._compute_curves)

    def _compute_curves(self, name: str, metric: str) -> Curves:
        system = self.systems.get(name)
        return system.compute_curves(metric) if system and system.has_metric(metric) else {}

    @property
    def data_mismatch(self) -> str | None:
        """Why the scores do not compare with the IFS's, whatever the starts, or None."""
        paper = load_reported()
        if not self.results:
            return NOT_RUN
        if reason := self.results.find_data_mismatch(paper.grid):
            return reason
        has_headline = {*self.results.primary.headline} == {*paper.headline}
        return None if has_headline else "the headline variables are not the paper's nine"

    @property
    def is_sample(self) -> bool:
        """True if the starts are too few for the paper's protocol, but represent its year."""
        if not self.results or self.data_mismatch or not self.results.paper_mismatch:
            return False
        starts = list_protocol_starts(load_reported().year)
        return sampling.is_spread_evenly(self.results.primary.starts, starts)

    def find_model_mismatch(self, name: str) -> str | None:
        """Return why the system `name` is not the paper's model on the paper's data, or None."""
        return self.data_mismatch or self.systems[name].paper_mismatch if name in self.systems else NOT_RUN

    def find_score_mismatch(self, name: str, last_hours: float, allow_sample: bool = False) -> str | None:
        """Return why the scores of `name` up to `last_hours` are not a quantity of the paper, or None."""
        if not self.results or name not in self.systems:
            return NOT_RUN
        start_mismatch = None if allow_sample and self.is_sample else self.results.paper_mismatch
        if reason := self.data_mismatch or start_mismatch:
            return reason
        lead_hours = self.systems[name].lead_hours
        return f"the leads end at {lead_hours[-1]:g} h" if lead_hours[-1] < last_hours else None

    def describe_source(self, name: str) -> str | None:
        return (
            self.results.describe_source(self.systems[name])
            if self.results and name in self.systems
            else None
        )

    def compute_gain(self, name: str, metric: str, hours: tuple[int, int]) -> float | None:
        """Return the gain of `name` over the IFS, or None unless the two compare."""
        if self.find_score_mismatch(name, hours[1], allow_sample=True):
            return None
        curves = self.compute_curves(name, metric)
        return get_estimate(compute_paper_gain(metric, curves, get_ifs_curves(metric), hours))

    def _allow_for_sample(self, claim: Claim, name: str, metric: str, hours: tuple[int, int]) -> Claim:
        """Lower the bound of `claim` by the sampling error of the gain, unless that error is too large."""
        system, start_count = self.systems[name], len(list_protocol_starts(load_reported().year))
        if claim.value is None or not np.isfinite(claim.value):
            return claim
        if (count := len(system.starts)) < sampling.MIN_SAMPLE_SIZE:
            return replace(claim, skip_reason=SMALL_SAMPLE)
        curves = system.compute_curves(metric, sampling.compute_jackknife_weights(count), last_hours=hours[1])
        gains = compute_paper_gain(metric, curves, get_ifs_curves(metric), hours)
        assert gains is not None
        width = sampling.compute_half_width(gains, start_count)
        if width > sampling.MAX_HALF_WIDTH and abs(claim.slack) < width:
            return replace(claim, skip_reason=f"{SMALL_SAMPLE} (now ± {width:.1f} points)")
        detail = (
            f"{count} of the {start_count} starts, so ± {width:.2f} points (95 %), which the bound allows"
        )
        return replace(claim, low=claim.low - width, detail=detail)

    def build_gain_claim(
        self, item: str, label: str, name: str, metric: str, hours: tuple[int, int], expected: float
    ) -> Claim:
        claim = Claim(
            item,
            f"{label}: {metric.upper()} gain over {IFS_LABELS[metric]}, {describe_hours(hours)} (%)",
            expected,
            self.compute_gain(name, metric, hours),
            self.find_score_mismatch(name, hours[1], allow_sample=True) or self.find_model_mismatch(name),
            low=expected - self.tolerance.gain_points,
            source=self.describe_source(name),
        )
        is_sampled = self.is_sample and not claim.skip_reason
        return self._allow_for_sample(claim, name, metric, hours) if is_sampled else claim

    def build_spread_claim(
        self, item: str, label: str, name: str, hours: tuple[int, int], expected: float
    ) -> Claim:
        text, margin = f"{label}: spread/skill, {describe_hours(hours)}", self.tolerance.spread_skill
        value = average_days(self.compute_curves(name, "spread_skill"), hours)
        reason = self.find_score_mismatch(name, hours[1]) or self.find_model_mismatch(name)
        source = self.describe_source(name)
        return Claim(item, text, expected, value, reason, expected - margin, expected + margin, source=source)

    def build_cost_claim(
        self, item: str, label: str, name: str, expected: float, last_run: bool = False
    ) -> Claim:
        """Return the claim on the cost of all the runs of the system `name`, or only of its `last_run`."""
        cost = self.systems[name].cost if name in self.systems else None
        if cost and last_run:
            cost = replace(cost, runs=cost.runs[-1:])
        claim = build_cost_claim(item, label, cost, expected, self.tolerance.cost_share)
        reason = self.find_model_mismatch(name) or claim.skip_reason
        return replace(claim, skip_reason=reason, source=self.describe_source(name))


def build_cost_claim(item: str, label: str, cost: Cost | None, expected: float, share: float) -> Claim:
    """Return the claim that `cost` exceeds `expected` A100-days by no more than the fraction `share`."""
    text, high = f"{label}: training cost (A100-days)", expected * (1 + share)
    if not cost or not cost.is_measured:
        return Claim(item, text, expected, None, UNKNOWN_COST if cost else NOT_RUN, high=high)
    if cost.a100_days is None:
        substitute = "{device_time} on {device}".format(**cost.to_columns())
        return Claim(item, text, expected, None, NO_FACTOR, high=high, substitute=substitute)
    return Claim(item, text, expected, cost.a100_days, None, high=high)
