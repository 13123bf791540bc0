"""The systems of one table or figure, and the rules for comparing them."""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from otter.core.jobs import DrawJob
from otter.reporting import gains
from otter.reporting.cost import Cost
from otter.reporting.gains import MIN_BLOCK_COUNT, Cell, Curves, compute_matched_gain, select_cells
from otter.reporting.reported import load_reported
from otter.reporting.rivals import IFS_LABELS, LABELS, REFERENCES, Rivals
from otter.reporting.system import Scores
from otter.runtime.errors import OtterError

# A few starts may be lost to corrupt frames. FuXi's published scores have 702 of the 732.
MIN_START_FRACTION = 0.95
MAX_LISTED_NAMES = 6
MAX_GAP_SUBJECTS = 3  # more systems with the same incomplete coverage are counted, not named


class Labelled(Protocol):
    label: str
    beyond_paper: bool


class HasProvenance(Protocol):
    job: DrawJob
    simulated: bool

    @property
    def provenance_note(self) -> str: ...


def get_recipe(system: Labelled) -> str:
    """Return the value of the column `recipe`."""
    return "ours" if system.beyond_paper else "paper"


def describe_recipes(systems: Iterable[Labelled]) -> str:
    labels = [system.label for system in systems if system.beyond_paper]
    names = "; ".join(labels) if len(labels) <= MAX_LISTED_NAMES else f"{len(labels)} of these models"
    return f" Not the paper's recipe: {names}." if labels else ""


def describe_kept_edits(job: DrawJob) -> str:
    """Return the sentence that discloses `job.kept_files`, or "" if there are none."""
    files, unlisted_count = job.kept_files[:MAX_LISTED_NAMES], len(job.kept_files[MAX_LISTED_NAMES:])
    names = ", ".join(files) + f" and {unlisted_count} more" * bool(unlisted_count)
    return f"Rests on results made before edits to {names}, kept with `otter keep`." if files else ""


def list_protocol_starts(year: int) -> np.ndarray:
    """Return WeatherBench 2's starts: 00 and 12 UTC on each day of `year`."""
    return np.arange(f"{year}", f"{year + 1}", np.timedelta64(12, "h"), dtype="datetime64[m]")


class Results:
    """The scores of a `DrawJob`. A reference is one of `systems`, or None for the IFS's published scores."""

    def __init__(self, job: DrawJob) -> None:
        self.job, self.analysis = job, job.analysis
        self.systems = {name: Scores(name, entry, job.analysis) for name, entry in job.systems.items()}
        # The planner does not know the member count of a stored forecast.
        self.selected = [s for n in job.selected if (s := self.systems[n]).members > 1 or not job.ensembles]
        if not self.selected:
            raise OtterError(f"{job.name} needs ensembles: {', '.join(job.selected)} has only one member.")
        self.named_reference = self.systems[self.analysis.reference] if self.analysis.reference else None
        # The primary system defines the starts, leads and variables. Stored forecasts may omit some,
        # and another system's leads may end earlier or later.
        self.primary = primary = min(
            (*self.selected, *self.systems.values()),
            key=lambda s: (s.is_stored, s not in self.selected, -len(s.lead_hours)),
        )
        for other in self.systems.values():
            coverage_fields = () if other.is_stored else ("starts", "lead_hours", "headline")
            for field in (*coverage_fields, "latitude", "longitude", "simulated"):
                count = min(len(other.lead_hours), len(primary.lead_hours)) if field == "lead_hours" else None
                values = [s.record[field][:count] if count else s.record[field] for s in (other, primary)]
                if values[0] != values[1]:
                    raise OtterError(
                        f"Cannot compare {other.directory} and {primary.directory}: they differ in {field}."
                    )
        self.simulated: bool = primary.record["simulated"]
        self.source = "this run (simulated data)" if self.simulated else "this run"
        rivals = Rivals.read_csv(job.rivals) if job.rivals else None
        self.rivals = rivals if rivals and rivals.grid else None
        self._weights: dict[bytes, np.ndarray] = {}

    def _compute_weights(self, starts: np.ndarray) -> np.ndarray:
        """Return bootstrap weights that depend only on `starts`, so that all intervals are paired."""
        if (key := starts.tobytes()) not in self._weights:
            days, samples = self.analysis.bootstrap_days, self.analysis.bootstrap_samples
            self._weights[key] = gains.compute_bootstrap_weights(starts, days, samples)
        return self._weights[key]

    def pair_curves(
        self,
        metric: str,
        system: Scores,
        reference: Scores | None,
        resampled: bool = True,
        last_hours: float = np.inf,
    ) -> tuple[Curves, Curves]:
        """Return the curves of both on their shared starts, variables and leads, resampled together."""
        starts = np.intersect1d(system.starts, (reference or system).starts)
        if not len(starts):
            return {}, {}
        weights = self._compute_weights(starts)[: None if resampled else 1]
        curves = system.compute_curves(metric, weights, starts, last_hours)
        if not reference:
            return curves, self.get_ifs_curves(metric)
        reference_curves = reference.compute_curves(metric, weights, starts, last_hours)
        cells = [cell for cell in curves if cell in reference_curves]
        return {cell: curves[cell] for cell in cells}, {cell: reference_curves[cell] for cell in cells}

    @property
    def interval_warning(self) -> str:
        """A sentence to show beside intervals if the test period is too short for them, else ""."""
        days = (self.primary.starts[-1] - self.primary.starts[0]) / np.timedelta64(1, "D")
        is_short = days < MIN_BLOCK_COUNT * self.analysis.bootstrap_days
        return " The test period is short, so intervals may be too narrow." if is_short else ""

    def describe_interval(self, paired: bool) -> str:
        if len(self._compute_weights(self.primary.starts)) == 1:
            return "There are too few starts for an interval."
        detail = "It resamples both sides together, and says nothing about other training seeds."
        if any(len(comparison.pairs) > 1 for comparison in self.job.ablations.values()):
            detail = "It resamples both sides together. With several seeds, it also covers their gains."
        if not paired:
            detail = "The IFS's scores by start are not published and stay fixed, which widens it."
        return f"The interval is a block bootstrap over starts. {detail}{self.interval_warning}"

    def find_data_mismatch(self, grid: str) -> str | None:
        """Return how the data deviates from ERA5 on `grid`, or None."""
        if self.simulated:
            return "the data is simulated"
        if not self.analysis.era5:
            return "the data is not declared to be ERA5 (report.era5)"
        return None if self.primary.grid == grid else f"the grid is {self.primary.grid}, not {grid}"

    def _find_protocol_mismatch(self, grid: str, year: int) -> str | None:
        """Return how the scores deviate from WeatherBench 2's protocol for `grid` and `year`, or None."""
        starts, expected = self.primary.starts, list_protocol_starts(year)
        if reason := self.find_data_mismatch(grid):
            return reason
        if not np.isin(starts, expected).all() or len(starts) < MIN_START_FRACTION * len(expected):
            return f"the starts are not the {len(expected)} at 00 and 12 UTC in {year}"
        return None

    @property
    def paper_mismatch(self) -> str | None:
        return self._find_protocol_mismatch(load_reported().grid, load_reported().year)

    def find_rival_mismatch(self, metric: str) -> str | None:
        """Return why the scores are not comparable with the IFS's, or None."""
        if not self.rivals:
            return self.paper_mismatch or "no rivals' scores are given (report.rivals)"
        if not self.rivals.scores[metric]:
            return f"the rivals' scores have no {metric.upper()}"
        return self._find_protocol_mismatch(self.rivals.grid, self.rivals.year)

    def find_gain_mismatch(self, metric: str) -> str | None:
        """Return why the gain in `metric` is not the quantity that the paper reports, or None."""
        hours = self.get_gain_hours(metric)
        if reason := self.paper_mismatch:
            return reason
        if {*self.primary.headline} != {*load_reported().headline}:
            return "the headline variables are not the paper's nine"
        if hours != load_reported().gain_hours[metric] or self.primary.lead_hours[-1] < hours[1]:
            return "the leads of the gain are not the paper's"
        return None

    def get_published(self, metric: str) -> dict[str, Curves]:
        """Return the rivals' curves by model name, the paper's models first."""
        scores = self.rivals.scores[metric] if self.rivals else {}
        order = (*LABELS["rmse" if metric == "rmse" else "crps"], *scores)
        return {model: scores[model] for model in order if model in scores}

    def select_rivals(self, metric: str) -> dict[str, Curves]:
        """Return the curves of the rivals to draw, by label. Empty unless they are comparable."""
        kind = "rmse" if metric == "rmse" else "crps"
        published = {} if metric == "acc" or self.find_rival_mismatch(kind) else self.get_published(metric)
        return {LABELS[kind][model]: curves for model, curves in published.items() if model in LABELS[kind]}

    def covers_rival_starts(self, system: Scores | None) -> bool:
        """Return True if `system` has nearly all the starts of the published scores."""
        return not system or len(system.starts) >= MIN_START_FRACTION * len(self.primary.starts)

    def get_ifs_curves(self, metric: str) -> Curves:
        return self.get_published(metric)[REFERENCES[metric]]

    def get_reference(self, metric: str) -> Scores | None:
        """Return `report.reference` if set, else None (the IFS) if comparable, else persistence."""
        if self.named_reference or not self.find_rival_mismatch(metric):
            return self.named_reference
        return self.systems["persistence"]

    def get_nearest_reference(self, metric: str) -> Scores | None:
        """Return the reference for difference plots: the first of several models rather than persistence."""
        if self.named_reference and self.named_reference.has_metric(metric):
            return self.named_reference
        if metric != "acc" and not self.find_rival_mismatch(metric):
            return None
        return self.selected[0] if len(self.selected) > 1 else self.systems["persistence"]

    def name_reference(self, metric: str, reference: Scores | None) -> str:
        """Return the name of `reference` for use inside a sentence."""
        if not reference:
            return IFS_LABELS[metric]
        return reference.label.lower() if reference.is_baseline else reference.label

    def get_label(self, name: str) -> str:
        """Return the label of the system or run `name`."""
        return self.systems[name].label if name in self.systems else self.job.run_labels.get(name, name)

    def get_gain_hours(self, metric: str) -> tuple[int, int]:
        return self.analysis.rmse_gain_hours if metric == "rmse" else self.analysis.crps_gain_hours

    def select_gain_cells(self, metric: str, curves: Iterable[Cell]) -> set[Cell]:
        """Return the cells of `curves` that a gain in `metric` averages."""
        return gains.select_gain_cells(metric, curves, self.get_gain_hours(metric))

    def compute_gain(self, metric: str, model: Curves, reference: Curves) -> np.ndarray | None:
        return gains.compute_paper_gain(metric, model, reference, self.get_gain_hours(metric))

    @property
    def day_lead_hours(self) -> float:
        """The first lead of 24 h or more."""
        return min(hours for hours in self.primary.lead_hours if hours >= 24)

    def compute_system_gain(
        self, metric: str, system: Scores, hours: tuple[float, float] | None = None
    ) -> np.ndarray | None:
        """Return the gain over `get_reference` within `hours`, by default those of the config."""
        hours = hours or self.get_gain_hours(metric)
        curves = self.pair_curves(metric, system, self.get_reference(metric), last_hours=hours[1])
        return gains.compute_paper_gain(metric, *curves, hours)

    def compute_spread_skill(self, system: Scores, hours: tuple[float, float] | None = None) -> float | None:
        """Return the mean over variables and the whole days in `hours`, by default those of the CRPS gain."""
        return gains.average_days(system.compute_curves("spread_skill"), hours or self.get_gain_hours("crps"))

    def compute_day_gain(self, metric: str, system: Scores, reference: Scores | None) -> np.ndarray | None:
        hours = self.day_lead_hours
        curves = self.pair_curves(metric, system, reference, last_hours=hours)
        return compute_matched_gain(metric, *curves, select_cells(curves[0], (hours, hours)))

    def describe_leads(self, metric: str) -> str:
        """Return the range of leads that the gains of the scored systems average."""
        cells = (("", hours) for hours in (self.named_reference or self.primary).lead_hours)
        hours = [f"{h:g}" for _, h in sorted(self.select_gain_cells(metric, cells))]
        return "-".join(dict.fromkeys([hours[0], hours[-1]])) + " h" if hours else "no lead"

    def sum_costs(self, systems: Iterable[Scores]) -> Cost:
        return Cost(tuple(run for system in systems for run in system.cost.runs), self.analysis.a100_factors)

    def describe_costs(self, systems: list[Scores]) -> str:
        declared_note = " The cost of stored forecasts is as declared in the config."
        measured = cost.describe_conversion() if (cost := self.sum_costs(systems)).runs else ""
        return (measured + declared_note * any(system.cost.is_declared for system in systems)).strip()

    @property
    def provenance_note(self) -> str:
        """The data, recipes and credits of the results."""
        primary, runs = self.primary, self.sum_costs(self.selected).runs
        first_day, last_day = np.datetime_as_string(primary.starts[[0, -1]], "D")
        credits = dict.fromkeys(run["credit"] for run in runs if "credit" in run)
        compared = dict.fromkeys([*self.selected, *filter(None, [self.named_reference])])
        coverages = Counter(s.describe_coverage(primary) for s in compared)
        sentences = (
            (f" {coverages[gap]} systems have" if coverages[gap] > MAX_GAP_SUBJECTS else f" {s.label} has")
            + f" only {gap}."
            for s in compared
            if (gap := s.describe_coverage(primary))
        )
        gaps = "".join(dict.fromkeys(sentences))
        has_missing_starts = any(self.rivals and not self.covers_rival_starts(s) for s in compared)
        return (
            f"{'SIMULATED DATA. ' if self.simulated else ''}This run: preset {self.job.preset}, grid "
            f"{primary.grid}, {len(primary.starts)} starts from {first_day} to {last_day}."
            + describe_recipes(compared)
            + (gaps and f"{gaps} A gain between two systems scored here uses only their common data.")
            + " Published scores are over all starts." * has_missing_starts
            + "".join(f" {credit}." for credit in credits)
        )

    def describe_source(self, system: Scores) -> str:
        kind = "stored forecasts" if system.is_stored else "imported weights"
        return f"{kind}, scored in {self.source}" if system.is_stored or system.is_imported else self.source
