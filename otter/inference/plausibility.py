"""Record where a forecast leaves the range of real weather."""

import logging
from collections.abc import Sequence

import numpy as np

from otter.config.variables import VARIABLES
from otter.core.task import Channel
from otter.data.io.catalogue import format_time
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)


class RangeMonitor:
    """Checks every channel of the model, since one that is not written still drives the others."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self.channels, self.first_warning = channels, ""
        self.lower, self.upper = np.array([VARIABLES[c.variable].get_bounds(c.level) for c in channels]).T
        self.first_lead_hours: dict[np.datetime64, int] = {}  # by start

    def check_state(self, start: np.datetime64, lead_hours: int, low: np.ndarray, high: np.ndarray) -> None:
        """`low` and `high` (C) are the extremes over the members and the grid."""
        if not np.isfinite(np.stack([low, high])).all():
            raise OtterError(
                f"The forecast diverged: NaN or infinite values at {lead_hours} h. Use a shorter lead."
            )
        if not (is_outside := (low < self.lower) | (high > self.upper)).any():
            return
        if not self.first_lead_hours:
            index = int(is_outside.argmax())
            channel, value = self.channels[index], (low if low[index] < self.lower[index] else high)[index]
            self.first_warning = (
                f"At {lead_hours} h, {channel.name} leaves its plausible range of {self.lower[index]:.6g} to "
                f"{self.upper[index]:.6g} {channel.units}: it reaches {value:.6g} in the forecast from "
                f"{format_time(start)} UTC, which is no real weather from there on."
            )
            logger.warning("%s", self.first_warning)
        self.first_lead_hours.setdefault(start, lead_hours)

    def build_attributes(self, comment: str) -> dict[str, str]:
        """Return the attributes to set in an output that has `comment`. A plausible forecast has none."""
        starts = [f"{format_time(start)} from {hours} h" for start, hours in self.first_lead_hours.items()]
        attributes = {"comment": f"{comment} {self.first_warning}".strip(), "implausible": "; ".join(starts)}
        return attributes if starts else {}
