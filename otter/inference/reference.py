"""Check that an imported model reproduces the reference forecast that was published with it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from otter.core.task import Task
from otter.data.io.catalogue import format_time
from otter.data.io.forecasts import StoredForecast
from otter.data.io.grid import Grid
from otter.data.io.reader import Reader
from otter.inference.ensemble import Ensemble
from otter.inference.history import History
from otter.runtime.errors import OtterError

MEMBER_COUNT = 8
# Each pair of limits is (all fields together, any one field).
TOLERANCE = (0.05, 0.15)  # relative to the reference's change; rounding on both sides gives about 0.01
SAMPLING_LIMITS = (1.75, 3.5)  # the distance between two ensemble means, in standard errors
MAX_SPREAD_RATIO, MIN_SPREAD_MEMBERS = 2, 4


@dataclass(frozen=True)
class ReferenceForecast:
    """A stored forecast's first start, at its first lead."""

    start: np.datetime64
    steps: int
    channels: list[int]  # indices into the model's channels
    values: np.ndarray  # (M, C, H, W)

    @classmethod
    def read(cls, path: Path, task: Task) -> "ReferenceForecast":
        reader = Reader({path.name: str(path)})
        stored = StoredForecast(reader, reader.scan(ensemble=True))
        leads = np.flatnonzero((stored.lead_hours > 0) & (stored.lead_hours % task.step_hours == 0))[:1]
        names = [channel.name for channel in task.channels]
        shared = [channel for channel in stored.channels if channel.name in names]
        if len(leads) and shared:
            block = stored.read(shared, np.arange(1), leads, Grid(task.latitude, task.longitude))
            values = block.values[0, 0]
            if (is_finite := np.isfinite(values).all((0, 2, 3))).any():
                channels = [names.index(channel.name) for channel, finite in zip(shared, is_finite) if finite]
                steps = int(stored.lead_hours[leads[0]]) // task.step_hours
                return cls(stored.starts[0], steps, channels, values[:, is_finite])
        raise OtterError(f"{path} holds no complete field that the model predicts. Download it again.")

    def check(self, ensemble: Ensemble, history: History, static: np.ndarray) -> dict[str, Any]:
        """Return the outcome for the run's record, or raise OtterError if the model disagrees."""
        (forecaster, settings), task = ensemble.runs[0], ensemble.task
        members = MEMBER_COUNT if settings.training.is_ensemble else 1
        states = ensemble.rollout(history.to_batch(static, forecaster.device), self.steps, members)
        for state in tqdm(states, "Checking", self.steps, leave=False, unit="step", disable=None):
            actual = state[0, :, self.channels].cpu().numpy()
        names = [task.channels[index].name for index in self.channels]
        outcome = compare_members(actual, self.values, history.values[-1, self.channels], names)
        return outcome | {"start": format_time(self.start), "lead_hours": self.steps * task.step_hours}


@np.errstate(all="ignore")
def compare_members(
    actual: np.ndarray, reference: np.ndarray, initial: np.ndarray, names: list[str]
) -> dict[str, Any]:
    """Compare members (M, C, H, W) relative to the reference's change, which no statistics can distort."""
    actual, reference = (members.astype(float) - initial for members in (actual, reference))
    change = (reference**2).mean((0, 2, 3))
    distance = ((actual.mean(0) - reference.mean(0)) ** 2).mean((1, 2)) / change
    variances = [x.var(0, ddof=1).mean((1, 2)) / change for x in (actual, reference) if len(x) > 1]
    degrees_of_freedom = [len(x) - 1 for x in (actual, reference) if len(x) > 1]
    variance = np.average(variances, 0, degrees_of_freedom) if len(actual) > 1 else np.zeros_like(change)
    noise = variance * (1 / len(actual) + 1 / len(reference))
    limit = np.sqrt(TOLERANCE[0] ** 2 + SAMPLING_LIMITS[0] ** 2 * noise.mean())
    limits = np.sqrt(TOLERANCE[1] ** 2 + SAMPLING_LIMITS[1] ** 2 * noise)
    difference, errors = np.sqrt(distance.mean()), np.sqrt(distance)
    worst = int(np.argmax(errors / limits))
    outcome = {"outcome": "agrees", "difference": float(difference), "limit": float(limit)}
    failures = []
    for name, value, bound in (("overall", difference, limit), (names[worst], errors[worst], limits[worst])):
        if not value <= bound:
            failures.append(f"relative RMS difference {value:.1%} ({name}, limit {bound:.1%})")
    # Excess spread widens the limits above, so it is checked too.
    if len(actual) > 1 and len(reference) >= MIN_SPREAD_MEMBERS:
        outcome["spread_ratio"] = ratio = float(np.sqrt(variances[0].mean() / variances[1].mean()))
        if not 1 / MAX_SPREAD_RATIO <= ratio <= MAX_SPREAD_RATIO:
            failures.append(f"spread is {ratio:.2f} times the reference's")
    if failures:
        raise OtterError(
            f"The imported model does not reproduce its reference forecast, so it was not written: "
            f"{'; '.join(failures)}. Check that the data and statistics are those that it was trained on."
        )
    return outcome | {"members": [len(actual), len(reference)], "fields": len(names)}
