"""The inputs of Snakemake's jobs, and the checks before the first one starts.

The store decides what is current, and not file times, so inputs are `ancient`. The exception is an input that
is made again although it exists: Snakemake skips every job that follows such an input if it is `ancient`.
"""

import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.io import ancient

from otter.artifacts.changes import is_redone_for_change, record_used_sources
from otter.artifacts.clean import record_last_used
from otter.artifacts.spec import ArtifactSpec, Kind
from otter.artifacts.store import Status
from otter.evaluation.layout import METADATA_FILE
from otter.experiment.specs import RunSpec, Variant, find_variant
from otter.pipeline import sbatch
from otter.pipeline.invocation import Invocation, open_plan, remember_preset
from otter.pipeline.jobs import get_run_rule
from otter.pipeline.plan import Plan
from otter.pipeline.preflight import Check, Preflight, check_planned_windows, check_slurm_requests, run_check
from otter.pipeline.sharing import SharedScoring
from otter.reporting.paper_items import PAPER_ITEMS
from otter.runtime.checksums import is_corrupt
from otter.runtime.errors import OtterError
from otter.runtime.process import configure_logging


class JobGraph:
    def __init__(self, workflow: Any) -> None:
        """`workflow` is the Snakefile's global of that name."""
        configure_logging()
        self.workflow, self.invocation = workflow, Invocation.from_workflow(workflow)
        self.plan = plan = open_plan(self.invocation)
        self.store, self.public, self.checks = plan.store, plan.public, list[Check]()
        for name, reason in plan.experiment.skip_reasons.items():  # Snakemake would only say "no rule"
            target = re.compile(rf"(ablation_)?{name}|(.*/)?(runs|scores|forecasts)/{name}[/.].*")
            if any(map(target.fullmatch, self.invocation.targets)):
                raise OtterError(f"'{name}' is left out with this model and training ({reason}).")

    @cached_property
    def dag_settings(self) -> Any:
        """Snakemake's, which exist once it builds the DAG. That is also the last time to set its rate limit.

        Under the default limit, which no option removes, each finished job adds a poll every second.
        """
        scheduling = self.workflow.scheduling_settings
        limit = scheduling and scheduling.max_jobs_per_timespan
        if limit and (limit.max_jobs, limit.timespan) == (100, 1):
            scheduling.max_jobs_per_timespan = None
        return self.workflow.dag_settings

    @cached_property
    def forced(self) -> set[ArtifactSpec]:
        """The runs that the command line forces. `-f ablation_<name>` means that variant's."""
        settings, experiment, specs = (
            self.dag_settings,
            self.plan.experiment,
            self.plan.artifacts.runs,
        )
        names = {
            *map(os.path.normpath, (*settings.forcerun, *(settings.targets if settings.forcetargets else ())))
        }
        comparisons = (row for name, row in experiment.comparisons.items() if f"ablation_{name}" in names)
        variants = {variant for row in comparisons for variant, _ in row.pairs}
        return {
            specs[trial.name]
            for name, run in experiment.runs.items()
            if settings.forceall
            or name in variants
            or names & {get_run_rule(run), str(self.store.get_marker(specs[name]))}
            for trial in run.trials or [run]
        }

    @cached_property
    def corrupt(self) -> set[ArtifactSpec]:
        """The corrupt artifacts that are made again. Corrupt parts matter only until they are merged."""
        plan, get_status = self.plan, self.store.get_status
        specs = {
            spec
            for spec in (*plan.reports.values(), plan.document.spec, *plan.artifacts.cases.values())
            if get_status(spec) is Status.CORRUPT
        }
        for name, system in plan.artifacts.systems.items():
            if (status := get_status(system.scores)) is not Status.CURRENT and not plan.has_only_scores(name):
                specs |= {system.scores} if status is Status.CORRUPT else set()
                specs |= {system.parts for part in plan.list_score_parts(name) if is_corrupt(part.parent)}
        return specs

    @cached_property
    def sharing(self) -> SharedScoring:
        """It covers the scores that the targets are known to need. Any others are forecast alone."""
        plan, specs = self.plan, list[ArtifactSpec]()
        # A cluster job has no targets, and reads its list of shared parts from a file.
        targets = () if self.dag_settings.target_jobs else self.dag_settings.targets or ["all"]
        for target in map(os.path.normpath, targets):
            if target in ("all", "bundle_scores") or find_variant(target) is not Variant.FULL:
                specs += (plan.reports[name] for name in plan.default_reports)
            elif report := plan.experiment.comparison_reports.get(target.removeprefix("ablation_")):
                specs += plan.list_report_inputs(report) * target.startswith("ablation_")
            elif spec := self.public.originals.get(Path(target)) or (
                target in PAPER_ITEMS and plan.reports.get(target)
            ):
                specs.append(spec)
        needed = {source for spec in specs for source in (spec, *spec.inputs) if source.kind.is_scores}
        return SharedScoring(plan, {spec for spec in needed if not self.is_renewed(spec)})

    def is_renewed(self, spec: ArtifactSpec) -> bool:
        return any(source in self.forced or source in self.corrupt for source in (*spec.ancestors, spec))

    @cached_property
    def _trigger(self) -> list[str]:
        """A file that is newer than any output, so that a job with this input runs."""
        (path := Path(".snakemake") / "out_of_date").parent.mkdir(exist_ok=True)
        path.write_text(str(time.time_ns()))
        return [str(path)]

    def list_trigger(self, is_due: bool = True) -> list[str]:
        return self._trigger if is_due else []

    def list_markers(self, specs: Iterable[ArtifactSpec], skip_missing_data: bool = False) -> list[Any]:
        markers = {spec: self.store.get_marker(spec) for spec in specs}
        return [
            marker if self.is_renewed(spec) else ancient(marker)
            for spec, marker in markers.items()
            if not (skip_missing_data and spec.kind.is_data and not marker.exists())
        ]

    def list_inputs(self, spec: ArtifactSpec) -> list[Any]:
        """Return the inputs of the job that makes `spec`. Once it is complete, deleted data is not needed."""
        markers = self.list_markers(spec.inputs, self.store.is_complete(spec) and not self.is_renewed(spec))
        return [*markers, *self.list_trigger(spec in self.forced or spec in self.corrupt)]

    def list_gpu_check(self, output: Path) -> list[Any]:
        """A rehearsal tests the GPU before it makes `output`."""
        return (
            [ancient(self.plan.gpu_check)]
            if self.plan.experiment.is_rehearsal and not output.exists()
            else []
        )

    def list_training_inputs(self, run: RunSpec) -> list[Any]:
        try:
            check_planned_windows(self.plan, run)
        except OtterError as error:
            sys.exit(f"Error: {error}")  # Snakemake would print a traceback for an exception
        spec = self.plan.artifacts.runs[run.name]
        return [*self.list_inputs(spec), *self.list_gpu_check(self.store.get_marker(spec))]

    def list_part_inputs(self, system: str, part_name: str) -> list[Any]:
        artifacts = self.plan.artifacts.systems[system]
        part = self.store.get_directory(artifacts.parts) / part_name
        is_due = artifacts.parts in self.corrupt and is_corrupt(part)
        is_complete = (
            self.store.get_status(artifacts.scores) is Status.CURRENT or (part / METADATA_FILE).exists()
        )
        is_needed = is_due or not is_complete or any(map(self.is_renewed, artifacts.parts.inputs))
        guests = (self.plan.artifacts.systems[name] for name in self.sharing.get_guests(part / METADATA_FILE))
        inputs = [spec for sharer in (artifacts, *guests) for spec in sharer.parts.inputs]
        return [*self.list_markers(inputs, not is_needed), *self.list_trigger(is_due)]

    def list_merge_inputs(self, system: str) -> list[Any]:
        spec = self.plan.artifacts.scores[system]
        hosts = map(self.sharing.get_host, self.plan.list_score_parts(system))
        parts = [part if self.is_renewed(spec) else ancient(part) for part in hosts]
        return [*parts, *self.list_markers(spec.inputs[1:]), *self.list_trigger(spec in self.corrupt)]

    @cached_property
    def _has_stale_copies(self) -> bool:
        return bool(self.public.list_stale())

    def list_publish_inputs(self, copies: Sequence[Path]) -> list[Any]:
        """Stale copies are removed only if some job starts. So a cheap job, or a target, runs for them."""
        spec, targets = self.public.originals[copies[0]], self.dag_settings.targets
        is_outdated = any(copy.exists() and not self.public.is_current(copy) for copy in copies)
        is_cheap = spec.kind in (Kind.SPLIT, Kind.REPORT) or not {*map(str, copies)}.isdisjoint(targets)
        can_remove = is_cheap and self._has_stale_copies and not any(map(self.plan.claims.find_user, copies))
        return [*self.list_markers([spec]), *self.list_trigger(is_outdated or can_remove)]

    def list_public_scores(self, systems: Iterable[str]) -> list[Path]:
        tasks = {name: self.plan.experiment.systems[name].task for name in systems}
        return [path for name, task in tasks.items() for path in self.public.list_score_files(name, task)]

    def list_score_publish_inputs(self, name: str) -> list[Any]:
        """The system's runs are published with its scores, unless only the scores are in the store."""
        is_scored = self.store.is_complete(self.plan.artifacts.scores[name])
        runs = (r for run in self.plan.experiment.systems[name].lineage for r in (*run.trials, run))
        names = [
            r.name for r in runs if self.public.owns_figures and (self.plan.is_trained(r) or not is_scored)
        ]
        files = [path for run_name in names for path in self.public.list_run_files(run_name)]
        return [*self.list_publish_inputs(self.list_public_scores([name])), *files]

    def list_report_publish_inputs(self, name: str) -> list[Any]:
        report = self.plan.experiment.reports[name]
        scores = self.list_public_scores((*report.systems, *report.task_systems))
        return [*self.list_publish_inputs(self.public.list_report_files(name)), *scores]

    def list_item_files(self, name: str) -> list[Path]:
        """Return the inputs of the target of the paper's item `name`."""
        if reason := self.plan.document.describe_absence(name):
            sys.exit(f"Error: {name} cannot be made with the preset {self.plan.config.preset}. {reason}")
        return self.public.list_report_files(name)

    def list_default_targets(self) -> list[Any]:
        """Return the inputs of `all`. For `--report`, they are whatever is published and current."""
        if self.invocation.only_reports:
            groups = map(self.public.list_report_files, self.plan.reports)
            return [copy for copies in groups if all(map(self.public.is_current, copies)) for copy in copies]
        copies = [c for name in self.plan.default_reports for c in self.public.list_report_files(name)]
        copies += [self.public.document] * self.plan.config.report.paper_items
        return [*copies, *self.list_markers(filter(None, [self.plan.crosscheck]))]

    def start(self, jobs: Sequence[Any]) -> None:
        """Exit unless `jobs` can run without loss. Then write their manifests and remove stale copies."""
        plan, outputs = self.plan, {Path(path) for job in jobs for path in job.output}
        try:
            if is_redone_for_change(self.store, outputs) and (message := plan.describe_costly_change()):
                raise OtterError(message)
            replaced = {self.store.get_directory(spec) for spec in self.forced} & {o.parent for o in outputs}
            plan.claims.check_replaceable([*sorted(outputs), *replaced])
            self._run_preflight(jobs, outputs)
            self._check_replaced_runs(outputs)
            shared_parts = (part for output in outputs for part in self.sharing.get_guests(output).values())
            self.store.begin([*outputs, *shared_parts], self.forced)
            self.sharing.write_shared_parts(outputs)
            self.public.remove_stale(outputs)
        except (OtterError, OSError) as error:
            sys.exit(f"Error: no job was started.\n{error}")
        record_last_used(self.store, plan.list_used_directories())
        record_used_sources(self.store)
        if not plan.experiment.variant.is_released:
            remember_preset(plan)

    def _check_replaced_runs(self, outputs: set[Path]) -> None:
        """Raise if training a deleted run outdates results that Snakemake has already taken as current."""
        store, files = self.store, (Path(path) for job in self.workflow.dag.jobs for path in job.output)
        runs = [
            s for s in store.list_containing(outputs) if s.kind is Kind.TRAINING and not store.is_begun(s)
        ]
        current = [s for s in store.list_containing(files) if store.is_begun(s) and not self.is_renewed(s)]
        if deleted := [run for run in runs if any(run in spec.ancestors for spec in current)]:
            store.begin(map(store.get_marker, deleted))
            raise OtterError(
                f"'{deleted[0].name}' is not in the store and is needed. Training it again outdates all that "
                "was made from it. Run the same command again to redo those too."
            )

    def _run_preflight(self, jobs: Sequence[Any], outputs: set[Path]) -> None:
        preflight = Preflight(self.plan, outputs)
        if self.plan.on_cluster and not self.workflow.local_exec:
            sbatch.install_script()
            requests = [(job.name, dict(job.resources.items())) for job in jobs if not job.is_local]
            self.checks = [run_check("SLURM", lambda: check_slurm_requests(requests))]
        else:
            self.checks = [run_check("The GPUs", preflight.check_local_gpus)]
        if self.checks[0].passed:
            is_rehearsal = self.plan.experiment.is_rehearsal
            self.checks += preflight.run_for_rehearsal(self._full_plan) if is_rehearsal else preflight.run()
        if failures := [f"{check.name}: {check.detail}" for check in self.checks if not check.passed]:
            self.finish()
            raise OtterError("\n".join(failures))

    @cached_property
    def _full_plan(self) -> Plan:
        return Plan(self.plan.experiment.user_config, on_cluster=self.plan.on_cluster)

    def finish(self) -> None:
        if self.plan.experiment.is_rehearsal:
            from otter.pipeline.rehearsal import write_rehearsal_report

            write_rehearsal_report(self.plan, self._full_plan, self.checks)

    def check_targets(self) -> None:
        """Exit with an error if a forced or interrupted job made Snakemake skip the jobs of a target."""
        settings, jobs = self.dag_settings, self.workflow.dag.targetjobs
        files = (file for job in jobs for file in (job.input if job.rule.norun else job.output))
        is_limited = settings.omit_from or settings.until or settings.allowed_rules
        if missing := not is_limited and [file for file in files if not Path(file).exists()]:
            sys.exit(f"Error: {missing[0]} was not made. Run the same targets again, without forcing a job.")
