"""One claim of the paper, and its verdict."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from otter.reporting.tables.formats import Row

CONFIRMED, REFUTED, NOT_TESTABLE = "held", "not held", "not testable at this preset"
NOT_RUN = "it is not among this run's systems"
TEXT = "text"  # the item of a claim that is in no table or figure


@dataclass(frozen=True)
class Claim:
    """A claim holds if `value` is between `low` and `high`, and it has no `skip_reason` or `failure`."""

    item: str  # such as figure_4
    text: str
    paper: float | None
    value: float | None
    skip_reason: str | None  # why the claim is not testable
    low: float = -math.inf
    high: float = math.inf
    failure: str | None = None  # a further condition of the claim that fails
    detail: str | None = None  # what the verdict rests on
    substitute: str | None = None  # what this run measured, if that is another quantity
    decimals: int = 2
    source: str | None = None  # of `value`

    @property
    def slack(self) -> float:
        """The distance from `value` to the nearer bound. It is negative outside the bounds, or for NaN."""
        if self.value is None or not math.isfinite(self.value):
            return -math.inf
        return min(self.value - self.low, self.high - self.value)

    def to_row(self) -> Row:
        skip_reason = self.skip_reason or (None if self.value is not None else "there is no such value here")
        is_confirmed = self.slack >= 0 and not self.failure
        low, high = (f"{bound:z.{self.decimals}f}" for bound in (self.low, self.high))
        bounds = f"between {low} and {high}"
        if math.isinf(self.low) or math.isinf(self.high):
            bounds = f"at most {high}" if math.isinf(self.low) else f"at least {low}"
        return {
            "claim": self.text,
            "paper_value": self.paper,
            "value": self.value,
            "holds_if": None if math.isinf(self.low) and math.isinf(self.high) else bounds,
            "verdict": NOT_TESTABLE if skip_reason else CONFIRMED if is_confirmed else REFUTED,
            "reason": skip_reason or self.failure or self.detail,
            "measured_instead": self.substitute,
            "decimals": self.decimals,
            "source": self.source,
            "item": self.item,
        }


def find_worst_claim(claims: Iterable[Claim]) -> Claim:
    """Return the claim with the least slack, relative to the margin that it is allowed."""

    def compute_relative_slack(claim: Claim) -> float:
        assert claim.paper is not None
        return claim.slack / (min(claim.paper - claim.low, claim.high - claim.paper) or 1)

    return min(claims, key=compute_relative_slack)
