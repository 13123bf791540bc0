"""One system's score directory, opened for tables and figures."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from otter.config.report import Analysis
from otter.core.jobs import ScoredSystem
from otter.core.run_directory import CURVES_FILE, read_cost
from otter.core.task import Channel
from otter.evaluation.layout import SCORES_FORMAT
from otter.evaluation.metrics import get_formula
from otter.reporting.cost import Cost
from otter.reporting.gains import Curves
from otter.runtime.checksums import verify_checksums
from otter.runtime.files import read_record


def read_score_records(system: ScoredSystem) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return system.json and the cost of each run, keyed by the run's current name."""
    verify_checksums(system.directory)
    record, costs = read_record(system.directory / "system.json", SCORES_FORMAT), {}
    for name, stored_name in zip(system.lineage, record["lineage"]):
        cost = read_cost(system.directory / "runs" / stored_name)
        # A sweep has the cost of its best trial.
        matches = (run for run in system.trials.get(name, ()) if cost["run"].endswith(run[len(name) :]))
        costs[name] = cost | {"run": max(matches, key=len, default=name)}
    return record, costs


class Scores:
    def __init__(self, name: str, entry: ScoredSystem, analysis: Analysis) -> None:
        self.name, self.label, self.directory, self.analysis = name, entry.label, entry.directory, analysis
        self.beyond_paper, self.is_stored = entry.beyond_paper, entry.stated_cost is not None
        self.paper_mismatch = entry.paper_mismatch
        record, self.runs = read_score_records(entry)
        self.record = record
        self.members: int = record["members"]
        self.lead_hours: list[float] = record["lead_hours"]
        self.starts = np.array(record["starts"], "datetime64[m]")
        self.grid = f"{len(record['longitude'])}x{len(record['latitude'])}"
        self.headline = {label: Channel(**record["channels"][i]) for label, i in record["headline"].items()}
        self.cost = Cost(tuple(self.runs.values()), analysis.a100_factors, entry.stated_cost)

    @property
    def is_imported(self) -> bool:
        """True if the weights were trained elsewhere and not fine-tuned here."""
        return bool(self.runs) and "imported" in self.cost.runs[-1]

    @property
    def is_baseline(self) -> bool:
        return not (self.runs or self.is_stored)

    def has_metric(self, metric: str) -> bool:
        if metric == "acc":
            return bool(self.record["anomalies"]) and self.name != "climatology"
        return metric != "spread_skill" or self.members > 1

    def describe_coverage(self, full: "Scores") -> str:
        """Return the counts of starts, leads and variables that are below those of `full`, as text."""
        counts = (
            (len(self.starts), len(full.starts), "starts"),
            (len(self.lead_hours), len(full.lead_hours), "leads"),
            (len(self.headline), len(full.headline), "variables"),
        )
        return ", ".join(f"{count} of the {total} {name}" for count, total, name in counts if count < total)

    def get_curves_path(self, run: str) -> Path:
        return self.directory / "runs" / self.record["lineage"][list(self.runs).index(run)] / CURVES_FILE

    @cached_property
    def _global_metrics(self) -> pd.DataFrame:
        return pd.read_csv(self.directory / "metrics.csv").query("region == 'global'")

    def pivot_by_channel(self, metric: str) -> pd.DataFrame:
        """Return the global `metric` with a row for each channel and a column for each lead."""
        rows = self._global_metrics[self._global_metrics["metric"] == metric]
        return rows.pivot(index=["variable", "level"], columns="lead_hours", values="value")

    def read_details(self, file: str) -> pd.DataFrame:
        """Return the global rows of ranks.csv or spectra.csv, with the variable's label as `headline`."""
        rows = pd.read_csv(self.directory / file).query("region == 'global'")
        labels = {(channel.variable, channel.level or 0): name for name, channel in self.headline.items()}
        return rows.assign(headline=[*map(labels.get, zip(rows["variable"], rows["level"].fillna(0)))])

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_curves(
        self,
        metric: str,
        weights: np.ndarray | None = None,
        starts: np.ndarray | None = None,
        last_hours: float = np.inf,
    ) -> Curves:
        """Return the global `metric` up to `last_hours`, for each row of `weights` over `starts` or all."""
        lead_hours = [hours for hours in self.lead_hours if hours <= last_hours]
        mask = np.isin(self.starts, self.starts if starts is None else starts)
        weights = np.full((1, mask.sum()), 1 / mask.sum()) if weights is None else weights
        with np.load(self.directory / "starts.npz") as series:
            values = get_formula(metric)(
                lambda name: np.tensordot(series[name][mask, : len(lead_hours)], weights, (0, 1)),
                self.members,
            )
            # All-NaN cells are absent from a stored forecast. In a model's scores they mean divergence.
            absent = np.isnan(series["squared_error"]).all(0) if self.is_stored else None
        return {
            (name, hours): values[k, v]
            for v, name in enumerate(self.headline)
            for k, hours in enumerate(lead_hours)
            if absent is None or not absent[k, v]
        }
