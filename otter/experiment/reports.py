"""Select the systems of each table and figure, as its `ReportDefinition` and the config direct."""

import itertools
from collections.abc import Container, Mapping
from dataclasses import replace

from otter.config.report import Listing
from otter.config.schema import BASE_RUN, Config, Row
from otter.config.tasks import WEATHER
from otter.experiment.rows import BASELINES, get_tags, list_enabled_rows
from otter.experiment.specs import Experiment, ReportSpec, Variant
from otter.reporting.catalogue import (
    COMPARISON_TABLE,
    TABLES,
    TASK_FIGURE,
    TASK_TABLE,
    ReportDefinition,
    SystemGroup,
)
from otter.reporting.paper_items import ALL_FIGURES, ALL_TABLES
from otter.runtime.errors import OtterError, suggest_choice


def list_seed_averaged_rows(config: Config) -> list[str]:
    """Return the rows that tables average over seeds. By default: the base, and our pretraining rows."""
    rows = {name: row for name, row in list_enabled_rows(config).items() if row.task == WEATHER}
    default = (BASE_RUN, *(name for name, row in rows.items() if "ours" in get_tags(row) and not row.parent))
    listings = [config.report.tables.get(name, default) for name, t in TABLES.items() if t.averages_seeds]
    return [name for name in rows if any(listing == "all" or name in (listing or ()) for listing in listings)]


def attach_reports(experiment: Experiment, available: Container[str] | None = None) -> Experiment:
    """Return `experiment` with its reports. With `available`, they show only those systems."""
    selector, settings = _Selector(experiment, available), experiment.config.report
    checked = selector.resolve_listing((settings.crosscheck,) if settings.crosscheck else (), "crosscheck")
    tables = selector.build_section("tables", ALL_TABLES, settings.tables)
    figures = selector.build_section("figures", ALL_FIGURES, settings.figures)
    for task in experiment.tasks:
        excluded = {*experiment.optional_runs, *selector.list_ablation_runs(task)}
        systems = tuple(name for name in experiment.list_systems(task) if name not in excluded)
        tables[task] = ReportSpec(task, TASK_TABLE, task=task, task_systems=systems)
        figures[f"{task}_rollout"] = replace(tables[task], name=f"{task}_rollout", definition=TASK_FIGURE)
    rows = {}
    for name in experiment.comparisons:
        other_task = None if experiment.runs[name].task == WEATHER else experiment.runs[name].task
        rows[name] = selector.build_report(
            COMPARISON_TABLE, TABLES[COMPARISON_TABLE]._replace(task=other_task), [name]
        )
    experiment = replace(experiment, tables=tables, figures=figures, comparison_reports=rows)
    return replace(experiment, crosschecked_system=next(iter(checked), None))


class _Selector:
    def __init__(self, experiment: Experiment, available: Container[str] | None) -> None:
        self.available = available
        self.experiment, self.config = experiment, (config := experiment.config)
        self.systems = {name: experiment.systems[name] for name in experiment.list_systems(WEATHER)}
        self.stored = [name for name, system in self.systems.items() if system.stored]
        systems = {name: system for name, system in self.systems.items() if not system.stored}
        runs = {name: run for name, run in experiment.runs.items() if name in systems}
        self.groups: dict[SystemGroup, list[str]] = {
            "systems": list(systems),
            "single": [name for name, system in systems.items() if not system.is_ensemble],
            "ensembles": [name for name, system in systems.items() if system.is_ensemble],
            "trained": [name for name, system in systems.items() if system.runs],
            "pretraining": [name for name, run in runs.items() if not run.parent],
            "runs": [name for name, s in systems.items() if len(s.runs) == 1 and not s.runs[0].weights],
            "sweeps": [name for name, run in runs.items() if run.sweep],
            "ablations": [name for name in experiment.comparisons if name in systems],
        }
        self.rows = {**config.runs, **config.ablations, **config.ensembles}
        # Without the sweeps that come from a stage's learning rates, or that only form an ensemble.
        swept = {name: row for name in self.groups["sweeps"] if isinstance(row := self.rows.get(name), Row)}
        self.swept_rows = [name for name, row in swept.items() if row.sweep and not row.choose]
        # Without further seeds and trials.
        self.ours = [
            n for n, s in systems.items() if n in self.rows and any("ours" in r.tags for r in s.runs)
        ]
        self.reference = self._resolve_reference(config.report.reference)

    def _resolve_reference(self, name: str | None) -> str | None:
        if name is None or name in self.systems:
            return name
        variant = self.experiment.variant
        if variant.is_released or (variant is Variant.REHEARSAL and self.config.forecasts.get(name)):
            return None
        hint = suggest_choice(name, self.systems)
        raise OtterError(f"report.reference: there is no system '{name}'. {hint}")

    def resolve_listing(
        self,
        listing: Listing,
        location: str,
        group: SystemGroup = "systems",
        allow_stored: bool = False,
        allow_resampled: bool = False,
    ) -> list[str]:
        """Return the systems of `group` that `listing` names, without disabled rows."""
        experiment, config = self.experiment, self.config
        if listing == "all":
            # An imported parent may have other channels than this data, and then cannot be scored on it.
            excluded = {r.parent.name for r in experiment.runs.values() if r.parent and r.parent.weights}
            if not config.plus:
                excluded |= experiment.optional_runs | (config.ensembles.keys() & self.ours)
            if not allow_resampled:
                excluded |= {name for name, system in self.systems.items() if system.is_resampled}
            return [name for name in self.groups[group] if name not in excluded]
        valid = self.groups[group] + self.stored * allow_stored
        disabled = {n for n, row in self.rows.items() if not row} | (config.forecasts.keys() - self.stored)
        for name in (name for name in listing or () if name not in valid and name not in disabled):
            hint = suggest_choice(name, valid)
            raise OtterError(f"report.{location}: '{name}' cannot be listed here. {hint}")
        return [name for name in dict.fromkeys(listing or ()) if name in valid]

    def build_section(
        self, section: str, definitions: Mapping[str, ReportDefinition], listings: Mapping[str, Listing]
    ) -> dict[str, ReportSpec]:
        for name in listings.keys() - definitions.keys():
            raise OtterError(f"report.{section}: there is no '{name}'. {suggest_choice(name, definitions)}")
        reports = {}
        for name, definition in definitions.items():
            listed_as = definition.listing if name not in listings and definition.listing else name
            listing = listings.get(listed_as, self._get_default_listing(definition))
            if listing is None:
                continue
            selected = self._select_systems(listing, f"{section}.{listed_as}", definition)
            if definition.judges_claims and listing == "all":
                selected += [row for task in definition.claimed_tasks for row in self._list_rows(task)]
            selected = [row for row in selected if self._is_available(row, definition)]
            if selected or definition.judges_claims:  # the rivals' claims need no system
                reports[name] = self.build_report(name, definition, selected)
        return reports

    def _get_default_listing(self, definition: ReportDefinition) -> Listing:
        if definition.default:
            valid = self._list_rows(definition.task) if definition.task else self.groups[definition.accepts]
            return tuple(name for name in definition.default if name in valid)
        return tuple(list_seed_averaged_rows(self.config)) if definition.averages_seeds else "all"

    def _list_rows(self, task: str) -> list[str]:
        """Return the rows of `task`, which is not the weather, without our own."""
        runs = self.experiment.runs
        return [n for n in self.rows if n in runs and runs[n].task == task and "ours" not in runs[n].tags]

    def list_ablation_runs(self, task: str) -> list[str]:
        runs = self.experiment.runs.values()
        return [run.name for run in runs if run.task == task and self.config.ablations.get(run.row)]

    def _is_available(self, name: str, definition: ReportDefinition) -> bool:
        if self.available is None:
            return True
        report = self.build_report("", definition, [name])
        return all(system in self.available for system in (*report.systems, *report.task_systems))

    def _select_task_rows(
        self, listing: Listing, location: str, task: str, only_ablations: bool
    ) -> list[str]:
        valid = [n for n in self._list_rows(task) if n in self.experiment.comparisons or not only_ablations]
        names = valid if listing == "all" else listing or ()
        for name in (n for n in names if n not in valid and (n not in self.rows or self.rows[n])):
            raise OtterError(
                f"report.{location}: '{name}' cannot be listed here. {suggest_choice(name, valid)}"
            )
        return [name for name in names if name in valid]

    def _select_systems(self, listing: Listing, location: str, definition: ReportDefinition) -> list[str]:
        if definition.task:
            return self._select_task_rows(
                listing, location, definition.task, definition.accepts == "ablations"
            )
        selected = self.resolve_listing(
            listing, location, definition.accepts, definition.shows_stored, definition.judges_claims
        )
        if self.config.plus and definition.ours:
            selected += [name for name in self.ours if name in self.groups[definition.ours]]
        if definition.expands_sweeps:
            selected += [name for name in self.swept_rows if name not in self.experiment.optional_runs]
        # Stored forecasts alone make no report: whether they are ensembles is not known yet.
        for name in self.stored if selected and definition.shows_stored else ():
            cost = self.systems[name].stated_cost
            selected += [name] if not definition.needs_cost or (cost and cost.to_dict()) else []
        return list(dict.fromkeys(selected))

    def build_report(self, name: str, definition: ReportDefinition, selected: list[str]) -> ReportSpec:
        runs, comparisons = self.experiment.runs, self.experiment.comparisons
        compares = definition.judges_claims or definition.accepts == "ablations"
        ablations = {row: comparisons[row] for row in selected if compares and row in comparisons}
        sweeps = {
            row: {trial.name: dict(trial.sweep_values) for trial in runs[row].sweep}
            for row in selected
            if definition.accepts == "sweeps" or (definition.expands_sweeps and row in self.swept_rows)
        }
        if definition.expands_sweeps:
            selected = list(dict.fromkeys(system for row in selected for system in sweeps.get(row, [row])))
        seeds = {row: self._list_seeds(row) for row in selected if definition.averages_seeds}
        reference = self.reference if definition.uses_reference else None
        if definition.shows_model or definition.case is not None:
            return ReportSpec(
                name, definition, tuple(selected), cases=() if definition.shows_model else tuple(selected)
            )
        pairs = (pair for comparison in ablations.values() for pair in comparison.pairs)
        stages = [self._list_stages(row) for row in selected if definition.shows_stages]
        has_weather = any(row in self.systems for row in selected)
        baselines = [n for n in BASELINES if definition.needs_rivals and has_weather and n in self.systems]
        groups = (selected, *seeds.values(), *pairs, *sweeps.values(), *stages, baselines, [reference])
        needed = list(dict.fromkeys(filter(None, itertools.chain(*groups))))
        systems = tuple(system for system in needed if system in self.systems)
        task_systems = tuple(system for system in needed if system not in self.systems)
        if not definition.task:
            selected = [row for row in selected if row in self.systems]
        inputs = (systems, ablations, sweeps, seeds, reference, definition.task, task_systems)
        return ReportSpec(name, definition, tuple(selected), *inputs)

    def _list_stages(self, name: str) -> list[str]:
        return [*self.experiment.list_stage_ends(name), *(run.name for run in self.systems[name].runs)]

    def _list_seeds(self, name: str) -> tuple[str, ...]:
        further = (f"{name}_seed{seed}" for seed in itertools.count(1))
        return (name, *itertools.takewhile(self.systems.__contains__, further))
