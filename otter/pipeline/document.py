"""What reproduction.pdf holds: all items or, as a target by itself, those that need no training."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from otter.artifacts.keys import build_report_artifact
from otter.artifacts.spec import Kind
from otter.core.jobs import DocumentItem, DocumentJob
from otter.experiment.reports import attach_reports
from otter.experiment.specs import ReportSpec
from otter.reporting.catalogue import DOCUMENT, TABLES
from otter.reporting.paper_items import PAPER_ITEMS

if TYPE_CHECKING:
    from otter.pipeline.plan import Plan


class DocumentPlan:
    def __init__(self, plan: "Plan") -> None:
        self.plan, experiment, store = plan, plan.experiment, plan.store
        possible = [name for name in PAPER_ITEMS if not self.describe_absence(name)]
        self.included, targets = possible, plan.targets
        if "all" not in targets and any(t == DOCUMENT or Path(t).name == f"{DOCUMENT}.pdf" for t in targets):
            named = [experiment.reports[name] for name in possible if name in targets]
            systems = plan.list_scored_systems().union(*(r.systems + r.task_systems for r in named))
            self.included = [name for name in possible if name in targets or self._is_ready(name, systems)]
            experiment = attach_reports(experiment, systems)
        self.missing = [name for name in possible if name not in self.included]
        verdicts = experiment.tables.get(DOCUMENT) or ReportSpec(DOCUMENT, TABLES[DOCUMENT])
        items = tuple(map(self._describe_item, PAPER_ITEMS))
        self.job = DocumentJob(preset=plan.results.name, verdicts=plan.build_draw_job(verdicts), items=items)
        inputs = [*(plan.reports[name] for name in self.included), *plan.list_report_inputs(verdicts)]
        # The missing items' costs fall with each finished run.
        trained = [
            spec.key for spec in plan.artifacts.runs.values() if self.missing and store.is_complete(spec)
        ]
        self.spec = build_report_artifact("document", self.job, inputs, store.get_source("drawing"), *trained)
        store.get_directory(self.spec)  # so that the store lists it

    def _is_ready(self, name: str, scored_systems: set[str]) -> bool:
        """Return True if the item `name` needs only baselines, or the few forecasts of maps, to be made."""
        plan, report = self.plan, self.plan.experiment.reports[name]
        cases = (spec for spec in plan.reports[name].inputs if spec.kind is Kind.CASES)
        needed = (direct for spec in cases if not plan.store.is_complete(spec) for direct in spec.inputs)
        needed = (spec for spec in needed if spec.kind is not Kind.DEVIATION)
        return scored_systems >= {*report.systems, *report.task_systems} and all(
            map(plan.store.is_complete, needed)
        )

    def describe_absence(self, name: str) -> str | None:
        """Return why this config cannot make the item `name`, or None if it can."""
        experiment, definition = self.plan.experiment, PAPER_ITEMS[name]
        if name in experiment.reports:
            return "It needs weights that are not here." if self.plan.lacks_weights(name) else None
        if experiment.variant.is_released:
            return "It needs " + (
                "another of the authors' models." if definition.shows_released else "training."
            )
        if definition.task and definition.task not in experiment.tasks:
            return f"It needs tasks.{definition.task}.enabled: true, and that task's rows."
        return "The config disables it under `report`, or has none of its rows."

    def _describe_item(self, name: str) -> DocumentItem:
        plan, definition = self.plan, PAPER_ITEMS[name]
        profile = " --profile slurm" * plan.on_cluster
        command = f"Make it with: snakemake {name}{profile} --config preset={plan.config.preset}"
        return DocumentItem(
            name=name,
            title=definition.title,
            caption=definition.caption,
            directory=plan.store.get_directory(plan.reports[name]) if name in self.included else None,
            missing_reason="" if name in self.included else self.describe_absence(name) or command,
        )


def add_costs(job: DocumentJob, costs: Mapping[str, str]) -> DocumentJob:
    """Return `job` with each of `costs` after the command of its item."""
    reasons = {item.name: f"{item.missing_reason}\n{costs.get(item.name, '')}".strip() for item in job.items}
    items = tuple(item.model_copy(update={"missing_reason": reasons[item.name]}) for item in job.items)
    return job.model_copy(update={"items": items})
