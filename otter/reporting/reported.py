"""The numbers that the paper reports, from config/reported.yaml and config/published/."""

import csv
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from otter.config.load import read_yaml, validate_record
from otter.config.record import Record
from otter.reporting.catalogue import REPORTED
from otter.reporting.gains import Curves

PUBLISHED_DIRECTORY = REPORTED.with_name("published")
INVERSION_NOTE = (
    "The paper's Figures 15 and 17 plot the rivals' spread/skill inverted (GenCast at 1.06, not 0.95). "
    "The values here are corrected."
)
NEURALGCM_NOTE = (
    "The paper's CRPS of NeuralGCM ENS differs from WeatherBench 2's, and its Figure 1b halves Table 1's "
    "cost. The values here are WeatherBench 2's and Table 1's."
)


class ReportedModel(Record):
    label: str
    system: str | None = None
    published: str | None = None
    architecture: str | None = None
    degrees: float | None = None
    parameters: float | None = None
    a100_days: float | None = None
    under_a100_days: float | None = None
    gain: float
    gain_24h: float | None = None
    spread_skill: float | None = None


class ReportedStage(Record):
    """One training run, with its own cost and the CRPS gain after it."""

    label: str
    system: str | None = None
    a100_days: float
    gain: float | None = None
    training_loss: float | None = None


class Pipeline(Record):
    """The ancestors of a deep ensemble, oldest first, and its runs in the order of rising rate."""

    item: str
    stages: tuple[ReportedStage, ...]
    pooled: tuple[ReportedStage, ...]


class StudyResult(Record):
    label: str
    gain: float
    spread_skill: float


class ReportedAblation(Record):
    group: str
    label: str
    cost: float
    gain: float  # at 24 h, or after one acoustic step
    gain_6_to_24h: float | None = None
    rollout_gain: float | None = None


class RivalComparison(Record):
    """`system` exceeds the rival's `quantity` by `margin` points, for 1 / `factor` of its cost."""

    system: str
    rival: str
    quantity: Literal["gain", "gain_24h"]
    margin: float
    factor: float


class RolloutScores(Record):
    steps: tuple[int, int]
    otter: float
    walrus: float


class Acoustics(Record):
    """VRMSE. `otter` and `walrus` are after one step."""

    dataset: str
    a100_days: float
    otter: float
    walrus: float
    rollouts: tuple[RolloutScores, ...]
    ablation_groups: dict[str, str]
    ablations: dict[str, ReportedAblation]


class Reported(Record):
    grid: str
    year: int
    headline: tuple[str, ...]
    gain_hours: dict[str, tuple[int, int]]
    study_hours: tuple[int, int]
    deterministic: tuple[ReportedModel, ...]
    probabilistic: tuple[ReportedModel, ...]
    other_models: dict[str, str]
    pipelines: dict[str, Pipeline]
    studies: dict[str, dict[str, StudyResult]]
    ablation_groups: dict[str, str]
    ablations: dict[str, ReportedAblation]
    acoustics: Acoustics
    comparisons: tuple[RivalComparison, ...]

    def get_models(self, metric: str) -> tuple[ReportedModel, ...]:
        return self.deterministic if metric == "rmse" else self.probabilistic

    def find_model(self, name: str) -> ReportedModel | None:
        """Return the model whose `system` or `published` is `name`."""
        models = (*self.deterministic, *self.probabilistic)
        return next((model for model in models if name in (model.system, model.published)), None)


class ReportedPoint(NamedTuple):
    """A point of Figure 1, as plotted."""

    name: str
    label: str
    a100_days: float
    gain: float
    is_otter: bool
    is_high_resolution: bool  # finer than 1 degree


@cache
def load_reported() -> Reported:
    return validate_record(Reported, read_yaml(REPORTED))


@cache
def _read_rows(file: str) -> list[dict[str, str]]:
    with (PUBLISHED_DIRECTORY / file).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def load_points(metric: str) -> list[ReportedPoint]:
    """Return Figure 1a (the RMSE gain at 24 h) or 1b (the CRPS gain over days 1 to 10)."""
    paper, points = load_reported(), []
    for row in _read_rows("pareto.csv"):
        if row["figure"] == ("1a" if metric == "rmse" else "1b"):
            name, days, gain = row["system"], float(row["a100_days"]), float(row["gain_percent"])
            model = paper.find_model(name) or ReportedModel(label=paper.other_models[name], gain=gain)
            is_high_resolution = (model.degrees or 1) < 1
            points.append(
                ReportedPoint(name, model.label, days, gain, bool(model.system), is_high_resolution)
            )
    return points


@cache
def load_curves(figure: int) -> dict[str, Curves]:
    """Return the curves of Figure 9, 10, 11 or 14 to 17 by system, as plotted but in SI units."""
    curves: dict[str, Curves] = {}
    for row in _read_rows("curves.csv"):
        if row["figure"] == str(figure):
            scale = 1e-3 if (row["metric"], row["variable"]) == ("rmse", "Q700") else 1
            cell = row["variable"], float(row["lead_hours"])
            curves.setdefault(row["system"], {})[cell] = np.array([scale * float(row["value"])])
    return curves
