"""Report the missing and non-finite fields of a stored forecast."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from otter.evaluation.metrics import Totals, iterate_moments
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)


def format_names(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:12]) + f" and {len(names) - 12} more" * (len(names) > 12)


def check_finite(totals: Totals, parts: Sequence[Path], present: np.ndarray, remedy: str | None) -> None:
    """Raise if a field is non-finite at only some `present` (start, K) pairs. Only warn if `remedy` is None.

    A field that is non-finite at every start is skipped, because stores pad absent fields with NaN.
    """
    layout, counts = totals.layout, totals.finite_counts
    if not counts.any():
        raise OtterError("Every field has NaN, or is invalid or missing, in the forecast or in the truth.")
    if names := format_names(c.name for c, count in zip(layout.channels, counts.T) if not count.all()):
        logger.warning(f"Skipping the leads of {names} that have NaN or are missing at every start.")
    for start, leads, moments in zip(totals.starts, present, iterate_moments(parts)):
        for lead, channel in np.argwhere(~np.isfinite(moments).all((2, 3)) & (counts > 0) & leads[:, None]):
            field = f"{layout.channels[channel].name} at {layout.lead_hours[lead]:g} h from {start}"
            if not remedy:
                return logger.warning(f"Fields with NaN are excluded from the means. The first is {field}.")
            raise OtterError(
                f"{field} has NaN or fill values, or was never written (zarr reads that as 0), in the "
                f"forecast or the truth{' or the climatology' * layout.anomalies}. {remedy}"
            )
