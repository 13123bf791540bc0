"""An experiment together with the state of its artifacts in the store."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from otter.artifacts.changes import describe_costly_change, describe_stale_results
from otter.artifacts.claims import Claims, list_named_paths
from otter.artifacts.inputs import Aliases, TaskInput, identify_inputs, read_imported_config
from otter.artifacts.keys import Artifacts, build_report_artifact
from otter.artifacts.migration.aliases import migrate_aliases
from otter.artifacts.migration.manifests import migrate_manifests
from otter.artifacts.public import PublicPaths
from otter.artifacts.spec import ArtifactSpec, Kind
from otter.artifacts.store import ArtifactStore
from otter.config.regions import Box
from otter.config.report import QUANTILES, Analysis
from otter.config.schema import BASE_RUN, Config
from otter.core.jobs import DrawJob, ScoredSystem
from otter.data.io.grid import Grid
from otter.evaluation.diagnostics import format_names
from otter.evaluation.layout import METADATA_FILE, SCORES_FORMAT, select_regions
from otter.experiment.paper_settings import find_system_mismatch
from otter.experiment.reports import attach_reports
from otter.experiment.resolve import resolve_experiment
from otter.experiment.rows import BASELINES
from otter.experiment.specs import RELEASED_TARGETS, ReportSpec, RunSpec, Variant
from otter.pipeline.document import DocumentPlan
from otter.pipeline.measurements import measure_a100_factors, read_measurements
from otter.pipeline.resources import compute_node_layout
from otter.pipeline.warmups import has_overlong_warmup
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record
from otter.runtime.source import Source, get_source


def get_results_directory(preset: str, variant: Variant) -> Path:
    return Path("results") / (preset if variant is Variant.FULL else f"{preset}-{variant}")


class Plan:
    def __init__(
        self,
        config: Config,
        variant: Variant = Variant.FULL,
        on_cluster: bool = False,
        get_source: Callable[[str], Source] = get_source,
        invocation: object = None,
        targets: Collection[str] = (),
    ) -> None:
        """`invocation` identifies the config among those of this working directory: see `Claims`.

        `targets` matter only where they ask for reports of whatever is finished.
        """
        self.experiment = experiment = resolve_experiment(config, variant, read_imported_config)
        self.config, self.on_cluster = experiment.config, on_cluster
        for run in experiment.runs.values():
            compute_node_layout(run.cluster, run.machine.gpus if on_cluster else 1)
        if grid := self.config.dataset.grid:  # otherwise only the jobs can tell whether a box has cells
            regions = self.config.scoring.enabled_regions.items()
            select_regions(Grid.from_name(grid), {name: r for name, r in regions if isinstance(r, Box)})
        self.results = get_results_directory(config.preset, variant)
        self.store = store = ArtifactStore(self.results, config.cluster.scratch, get_source)
        self.inputs = identify_inputs(experiment, store)
        migrate_aliases(store, self.config, self.inputs)
        self.aliases = Aliases.read(store)
        self.artifacts = Artifacts(experiment, self.inputs, self.aliases.digests, on_cluster)
        migrate_manifests(store, self.artifacts, self.config.dataset.jump_factor)
        self.directories = {spec: store.get_directory(spec) for spec in self.artifacts}
        code_files = (code.file for code in experiment.code_references)
        self._descriptions: dict[str, ScoredSystem] = {}
        self.claims = Claims(store, list_named_paths(config, code_files), invocation)
        self.gpu_check, self.targets = self.results / "gpu.json", targets
        models = {name for target, name in RELEASED_TARGETS.items() if target in targets}
        if models and Variant.RELEASED not in targets:
            self.experiment = attach_reports(experiment, self.list_scored_systems() | models)

    @property
    def timed_run(self) -> RunSpec | None:
        """The run whose step a rehearsal times in each precision."""
        run = self.experiment.runs.get(BASE_RUN) if self.experiment.is_rehearsal else None
        return run if run and not (run.weights or run.config.code_references) else None

    @property
    def precision_times(self) -> Path:
        return self.results / f"precisions-{self.artifacts.runs[BASE_RUN].key}.json"

    def list_scored_systems(self) -> set[str]:
        """Return the systems that are scored, and the baselines if that takes no download."""
        scored = {name for name, spec in self.artifacts.scores.items() if self.store.is_complete(spec)}
        has_data = self.experiment.variant.is_released or self.store.is_complete(self.artifacts.split)
        return scored | set(BASELINES * has_data)

    @cached_property
    def runs_by_directory(self) -> dict[str, RunSpec]:
        """The first run that has each directory name of the store."""
        runs: dict[str, RunSpec] = {}
        for run in self.experiment.runs.values():
            runs.setdefault(self.get_run_directory(run).name, run)
        return runs

    @cached_property
    def systems_by_directory(self) -> dict[str, str]:
        """The first system that has each directory name of score parts, scores, exports and cases."""
        groups = (
            {n: s.parts for n, s in self.artifacts.systems.items()},
            self.artifacts.scores,
            self.artifacts.exports,
            self.artifacts.cases,
        )
        return {
            self.directories[spec].name: name for specs in groups for name, spec in reversed(specs.items())
        }

    def get_system_name(self, scores: ArtifactSpec) -> str:
        """Return the first system that has `scores`."""
        return self.systems_by_directory[self.directories[scores].name]

    def get_run_directory(self, run: RunSpec) -> Path:
        return self.directories[self.artifacts.runs[run.name]]

    def is_trained(self, run: RunSpec) -> bool:
        return self.store.is_complete(self.artifacts.runs[run.name])

    def get_dataset_path(self, task: str) -> Path:
        return self.store.get_marker(self.artifacts.datasets[task].dataset)

    def is_simulated(self, task: str) -> bool:
        return not (
            self.inputs.tasks[task].directory if task in self.inputs.tasks else self.inputs.weather.location
        )

    def locate_task(self, task: str) -> TaskInput:
        """Return the files that `task` reads. In a rehearsal, they are a sample of its first file."""
        source, index = self.inputs.tasks[task], self.artifacts.datasets[task].dataset
        if not source.directory:
            return TaskInput(self.store.get_marker(index.inputs[0]))
        if self.experiment.is_rehearsal and source.files:
            sample = self.directories[index] / "sample" / source.directory.name
            return TaskInput(sample, {"train": source.files["train"][:1]})
        return source

    def list_score_parts(self, system: str) -> list[Path]:
        """Return each part's marker. Parts consist of whole batches, so the batch size is in their names."""
        scoring, directory = self.config.scoring, self.directories[self.artifacts.systems[system].parts]
        count = 1 if self.experiment.systems[system].task in self.inputs.tasks else scoring.jobs
        return [directory / f"{part + 1}of{count}by{scoring.batch}" / METADATA_FILE for part in range(count)]

    def has_only_scores(self, name: str) -> bool:
        """Return True if the system `name` has scores but no weights or forecasts, as in a bundle."""
        system = self.experiment.systems[name]
        is_absent = (
            system.stored.fingerprint if system.stored else not all(map(self.is_trained, system.lineage))
        )
        return bool(is_absent) and self.store.is_complete(self.artifacts.scores[name])

    @cached_property
    def crosscheck(self) -> ArtifactSpec | None:
        """The crosscheck, if it can be made here."""
        name = self.experiment.crosschecked_system
        return (
            self.artifacts.crosscheck
            if name and find_spec("weatherbench2") and not self.has_only_scores(name)
            else None
        )

    def list_report_inputs(self, report: ReportSpec) -> list[ArtifactSpec]:
        rivals = self.artifacts.rivals if report.definition.needs_rivals else None
        crosscheck = self.crosscheck if report.definition.judges_claims else None
        scores = (self.artifacts.scores[name] for name in (*report.systems, *report.task_systems))
        if crosscheck and report is not self.experiment.reports.get(report.name):  # it would train its system
            crosscheck = crosscheck if self.store.is_complete(crosscheck) else None
        cases = (self.artifacts.cases[name] for name in report.cases)
        return [*scores, *cases, *filter(None, [rivals, crosscheck])]

    def build_draw_job(self, report: ReportSpec) -> DrawJob:
        inputs, experiment, definition = self.list_report_inputs(report), self.experiment, report.definition
        runs = [run for name in report.systems for run in experiment.systems[name].lineage]
        runs = [
            *(r for run in runs for r in (run, *run.sweep)),
            *map(experiment.runs.__getitem__, report.sweeps),
        ]
        markers = {spec.kind: self.store.get_marker(spec) for spec in inputs}
        return DrawJob(
            name=report.name,
            function=report.definition.function,
            preset=self.results.name,
            analysis=self.config.report.extract_section(Analysis).model_copy(
                update={"reference": report.reference, "a100_factors": self.a100_factors}
            ),
            selected=report.selected,
            systems={name: self._describe_system(name) for name in report.systems},
            ablations=report.ablations,
            sweeps=report.sweeps,
            seeds=report.seeds,
            run_labels={run.name: run.label for run in runs},
            ensembles=report.definition.accepts == "ensembles",
            rivals=markers.get(Kind.RIVALS),
            crosscheck=markers.get(Kind.CROSSCHECK),
            task=report.task,
            task_systems={name: self._describe_system(name) for name in report.task_systems},
            kept_files=self.store.list_kept_files(inputs),
            model=experiment.systems[report.selected[0]].runs[0].config.model
            if definition.shows_model
            else None,
            case=definition.case,
            cases={
                name: self._describe_system(name).model_copy(
                    update={"directory": self.directories[self.artifacts.cases[name]]}
                )
                for name in report.cases
            },
        )

    @cached_property
    def a100_factors(self) -> dict[str, float | None]:
        return self.config.report.a100_factors | measure_a100_factors(read_measurements(self.store))

    def _describe_system(self, name: str) -> ScoredSystem:
        if name in self._descriptions:
            return self._descriptions[name]
        system = self.experiment.systems[name]
        by_rate = sorted(system.runs, key=lambda run: run.config.training.learning_rate)
        self._descriptions[name] = ScoredSystem(
            label=system.label,
            directory=self.directories[self.artifacts.scores[name]],
            beyond_paper=any(run.config.beyond_paper for run in system.lineage),
            lineage=tuple(run.name for run in system.lineage),
            trials={
                run.name: tuple(trial.name for trial in run.sweep) for run in system.lineage if run.sweep
            },
            stated_cost=system.stated_cost,
            paper_mismatch=find_system_mismatch(self.experiment, name),
            pooled=tuple(run.name for run in by_rate) * (len(by_rate) > 1),
            stage_ends=self.experiment.list_stage_ends(name) if system.runs else (),
        )
        return self._descriptions[name]

    @cached_property
    def draw_jobs(self) -> dict[str, DrawJob]:
        return {name: self.build_draw_job(report) for name, report in self.experiment.reports.items()}

    @cached_property
    def reports(self) -> dict[str, ArtifactSpec]:
        drawing, reports = self.store.get_source("drawing"), self.experiment.reports.items()
        inputs = {name: self.list_report_inputs(report) for name, report in reports}
        specs = {
            name: build_report_artifact(name, self.draw_jobs[name], inputs[name], drawing) for name in inputs
        }
        for spec in specs.values():  # so that the store lists them
            self.store.get_directory(spec)
        return specs

    @cached_property
    def default_reports(self) -> list[str]:
        """The reports of `all`, except maps whose forecasts a bundle lacks."""
        return [name for name in self.experiment.default_reports if not self.lacks_weights(name)]

    def lacks_weights(self, report: str) -> bool:
        systems, cases = self.experiment.reports[report].cases, self.artifacts.cases
        return any(self.has_only_scores(name) and not self.store.is_complete(cases[name]) for name in systems)

    @cached_property
    def document(self) -> DocumentPlan:
        return DocumentPlan(self)

    @cached_property
    def public(self) -> PublicPaths:
        return PublicPaths(
            self.experiment, self.artifacts, self.reports, self.store, self.claims, self.document.spec
        )

    def list_used_directories(self) -> set[Path]:
        downloads = (
            task.directory.parent for task in self.inputs.tasks.values() if task.url and task.directory
        )
        return {
            *map(self.store.get_directory, [*self.artifacts, *self.reports.values(), self.document.spec]),
            *downloads,
        }

    def register_claims(self) -> None:
        self.claims.register(d for d in self.list_used_directories() if self.store.data_root in d.parents)

    def describe_costly_change(self) -> str | None:
        """Return why no outdated result may be redone yet, if that is so."""
        gpu_counts = {self.artifacts.runs[name]: run.gpu_count for name, run in self.experiment.runs.items()}
        return (
            describe_costly_change(self.store, gpu_counts) if self.config.on_code_change == "stop" else None
        )

    def list_notes(self) -> Iterator[str]:
        """Yield the first lines of a command's output."""
        yield f"Preset: {self.config.preset}" + ", rehearsal" * self.experiment.is_rehearsal
        reasons = self.experiment.skip_reasons
        for reason in dict.fromkeys(reasons.values()):
            yield f"Left out: {', '.join(name for name in reasons if reasons[name] == reason)} ({reason})."
        yield from describe_stale_results(self.store)
        if names := [
            run.name
            for run in self.runs_by_directory.values()
            if run.is_trained and self.is_trained(run)
            if has_overlong_warmup(self.get_run_directory(run), run.config.training.warmup_steps)
        ]:
            yield (
                f"Warning: the stored {format_names(names)} spent most steps warming up, and are not "
                "comparable with annealed runs. To train them again, lower training.warmup_steps."
            )
        yield from filter(None, [self.describe_costly_change()])
        yield from (
            f"Warning: forecasts.{name}.path: {text}" for name, text in self.inputs.forecast_errors.items()
        )
        systems = self.artifacts.systems
        if names := [
            name for name in systems if systems[name].omits_brier and not self.has_only_scores(name)
        ]:
            yield (
                f"Scored without the Brier score: {format_names(names)}. To score them again with it, set "
                f"scoring.brier_quantiles: {list(QUANTILES)}."
            )
        for name in self.inputs.forecasts:
            with suppress(OtterError):  # it is not scored yet
                record = read_record(self.store.get_marker(systems[name].scores), SCORES_FORMAT)
                if (count := len(record["starts"])) < record["test_starts"]:
                    yield f"'{name}' is scored on {count} of the {record['test_starts']} starts."
