"""Resolve a config into an `Experiment`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from otter.config.load import load_preset, merge_layers, validate_record
from otter.config.run import RunConfig
from otter.config.schema import Cluster, Config, Machine, RunRow, Weights
from otter.config.sweeps import format_value
from otter.config.tasks import WEATHER
from otter.core.jobs import Comparison
from otter.experiment.channels import expand_headline
from otter.experiment.reports import attach_reports, list_seed_averaged_rows
from otter.experiment.row_table import (
    RowTable,
    build_no_change_error,
    list_paper_changes,
    skip_infeasible_rows,
)
from otter.experiment.rows import BASELINES, apply_switches, get_location, get_tags, require_row
from otter.experiment.specs import Experiment, RunSpec, SystemSpec, Variant
from otter.experiment.sweeps import SweepTrial, find_chosen, find_largest, replace_training
from otter.experiment.variants import (
    restrict_to_released_model,
    restrict_to_sample,
    shorten_config,
    shorten_run,
)
from otter.runtime.errors import OtterError

# From a row's `weights` and its own settings to the settings of the imported model.
ImportedConfigReader = Callable[[Weights, RunConfig], RunConfig]


def resolve_experiment(
    config: Config,
    variant: Variant = Variant.FULL,
    read_imported_config: ImportedConfigReader = lambda _, row_config: row_config,
) -> Experiment:
    restrict = restrict_to_sample if variant is Variant.SAMPLE else restrict_to_released_model
    user_config = restrict(config) if variant.is_released else config
    table, skip_reasons = skip_infeasible_rows(expand_headline(apply_switches(user_config)))
    if is_rehearsal := variant is Variant.REHEARSAL:
        table = RowTable(shorten_config(table.config))
    config, builder, comparisons = table.config, _RunBuilder(table, is_rehearsal, read_imported_config), {}
    controls = {n: row.against for n, row in table.rows.items() if isinstance(row, RunRow) and row.against}
    for name in (name for name in table.rows if name not in controls):
        builder.add_row(name)
    for name, row in ((name, row) for name, row in config.ablations.items() if row and name in table.rows):
        control = require_row(table.rows, row.against, f"ablations.{name}.against", row.task)
        if builder.is_duplicate(name, control):
            raise build_no_change_error(f"ablations.{name}", control)
        comparisons[name] = builder.add_comparison(name, control, row.seeds or config.seeds)
    default_runs = {name for name, run in builder.runs.items() if "ours" not in run.tags}
    for name, control in controls.items():
        run = builder.add_row(name)
        default_runs |= {r.name for r in (run, *run.sweep) if "ours" not in run.tags}
        if control not in config.runs | config.ablations:  # a disabled control is no error
            require_row(table.rows, control, f"runs.{name}.against")
        is_weather = control in table.rows and table.rows[control].task == run.task == WEATHER
        if is_weather and not builder.is_duplicate(name, control):
            comparisons[name] = builder.add_comparison(name, control, config.seeds)
    for name in list_seed_averaged_rows(config):
        for seed in range(config.seeds):
            builder.add_row(name, seed)
    tasks = tuple(name for name in config.tasks if name in {row.task for row in table.rows.values()})
    optional = frozenset(() if config.plus else builder.runs.keys() - default_runs)
    systems = _list_systems(table, builder.runs, tasks, variant)
    return attach_reports(
        Experiment(
            user_config, config, variant, tasks, builder.runs, optional, comparisons, systems, skip_reasons
        )
    )


class _RunBuilder:
    def __init__(self, table: RowTable, is_rehearsal: bool, read_imported: ImportedConfigReader) -> None:
        self.table, self.config = table, table.config
        self.is_rehearsal, self.read_imported = is_rehearsal, read_imported
        self.runs: dict[str, RunSpec] = {}

    def add_row(self, row_name: str, seed: int = 0) -> RunSpec:
        """Add the runs of the row `row_name` for its `seed`-th seed, after those of its ancestors."""
        name = f"{row_name}_seed{seed}" if seed else row_name
        if name in self.runs:
            return self.runs[name]
        row, location = self.table.rows[row_name], get_location(self.config, row_name)
        parent = self.add_row(self.table.get_lineage(row_name)[-2], seed) if row.parent else None
        trials, inherited = self.table.get_trials(row_name), parent or self.config
        machine, cluster = inherited.machine.model_dump(), inherited.cluster.model_dump()
        template = RunSpec(
            name,
            (row.label or row_name) + f", seed {seed}" * bool(seed),
            row.task,
            find_largest(trials).config,
            parent,
            validate_record(Machine, merge_layers(machine, row.machine), f"{location}.machine"),
            validate_record(Cluster, merge_layers(cluster, row.cluster), f"{location}.cluster"),
            get_tags(row),
            row_name,
        )
        if isinstance(row, RunRow) and row.weights:  # one model serves every seed
            return self.add_row(row_name) if seed else self._add_import(template, row, row.weights)
        for trial in trials:
            if trial.values and (trial_name := name + trial.name_suffix) in (*self.runs, *self.table.rows):
                raise OtterError(f"{location}: its sweep needs the name {trial_name}, which is in use.")
        # A sweep over seeds shares none of them with the row's other seeds.
        seeds = [trial.config.training.seed for trial in trials]
        runs = [self._add_trial(template, trial, seed * (max(seeds) - min(seeds) + 1)) for trial in trials]
        if chosen := self._choose_trial(row_name, trials):
            run, label = runs[trials.index(chosen)], template.label
            self.runs[name] = replace(run, name=name, label=label, alternatives=tuple(runs), sweep_values={})
        elif trials[0].values:
            largest = runs[trials.index(find_largest(trials))]
            selection = replace(largest, name=name, label=template.label, trials=tuple(runs), sweep_values={})
            self.runs[name] = replace(selection, model_changes={}) if selection.selects_model else selection
        return self.runs[name]

    def _choose_trial(self, name: str, trials: Sequence[SweepTrial]) -> SweepTrial | None:
        """A preset's choice lapses if the row has no such trial. A user's is then an error."""
        row, preset = self.table.rows[name], load_preset(self.config.preset)
        preset_row = preset.runs.get(name) or preset.ablations.get(name)
        is_inherited = preset_row and row.choose == preset_row.choose
        if not (chosen := find_chosen(trials, row)) and row.choose and not is_inherited:
            options = "; ".join(format_value(trial.values) for trial in trials if trial.values)
            hint = f"Choose from {options}." if options else "The row has no sweep."
            raise OtterError(f"{get_location(self.config, name)}.choose must match one trial. {hint}")
        return chosen

    def _add_trial(self, template: RunSpec, trial: SweepTrial, seed_offset: int) -> RunSpec:
        config = replace_training(trial.config, seed=trial.config.training.seed + seed_offset)
        name = template.name + trial.name_suffix
        inherited = template.parent.model_changes if template.parent else None
        self.runs[name] = replace(
            template,
            name=name,
            label=template.label + trial.label_suffix,
            config=shorten_run(config, self.config) if self.is_rehearsal else config,
            sweep_values=trial.values,
            model_changes=None if inherited is None else merge_layers(inherited, trial.model_changes),
        )
        return self.runs[name]

    def _add_import(self, template: RunSpec, row: RunRow, weights: Weights) -> RunSpec:
        name = template.name
        if row.parent or row.task != WEATHER:
            raise OtterError(f"runs.{name}: a row with weights is a weather model, and has no parent.")
        if row.sweep:
            raise OtterError(f"runs.{name}: a row with weights is not trained, so it has nothing to sweep.")
        try:
            config = self.read_imported(weights, self.table.get_trials(name)[0].config)
        except OtterError as error:
            raise OtterError(f"runs.{name}.weights: {error}") from None
        self.table.set_imported_config(name, config)
        self.runs[name] = replace(template, config=config, weights=weights, model_changes={})
        return self.runs[name]

    def is_duplicate(self, name: str, control: str) -> bool:
        """Return True if two rows have equal settings and ancestors. A rehearsal makes many equal."""
        run, other = ([_list_settings(r) for r in self.add_row(n).lineage] for n in (name, control))
        return run == other and not self.is_rehearsal

    def add_comparison(self, name: str, control: str, seed_count: int) -> Comparison:
        pairs = [(self.add_row(name, s).name, self.add_row(control, s).name) for s in range(seed_count)]
        changes, label = self.table.list_changes(name, control), self.runs[name].label
        matches_paper = changes == list_paper_changes(name)
        return Comparison(label=label, pairs=tuple(pairs), changes=changes, matches_paper=matches_paper)


def _list_settings(run: RunSpec) -> list[object]:
    return [run.weights or trial.config for trial in run.sweep or [run]]


def _shorten_leads(config: Config, lead_hours: int | None) -> int | None:
    return lead_hours if lead_hours and lead_hours < config.scoring.lead_hours else None


def _list_systems(
    table: RowTable, runs: Mapping[str, RunSpec], tasks: tuple[str, ...], variant: Variant
) -> dict[str, SystemSpec]:
    config = table.config
    # The few days before the test period make no climatology.
    baselines = ("persistence",) if variant.is_released else BASELINES
    systems = {name: SystemSpec(name, name.capitalize()) for name in baselines}
    for name, run in runs.items():
        scoring = table.rows[run.row].scoring
        members = (scoring.members or config.members) if run.config.training.is_ensemble else 1
        lead_hours = _shorten_leads(config, scoring.lead_hours)
        systems[name] = SystemSpec(name, run.label, (run,), members, run.task, lead_hours=lead_hours)
    systems |= {f"{task}_persistence": SystemSpec("persistence", "Persistence", task=task) for task in tasks}
    for name, ensemble in ((name, row) for name, row in config.ensembles.items() if row):
        if name in systems:
            raise OtterError(f"ensembles.{name}: a run or a baseline has this name. Choose another.")
        run = runs[require_row(table.rows, ensemble.of, f"ensembles.{name}.of")]
        if ensemble.members > 1 and not run.config.training.is_ensemble:
            raise OtterError(f"ensembles.{name}.members: '{run.name}' is deterministic, so it gives 1.")
        systems[name] = SystemSpec(
            name,
            ensemble.label or name,
            (ensemble.pooled and run.sweep) or (run,),
            ensemble.members,
            lead_hours=_shorten_leads(config, ensemble.lead_hours),
            is_resampled=not ensemble.pooled,
        )
    for name, stored in ((name, row) for name, row in config.forecasts.items() if row):
        if name in systems.keys() | BASELINES:
            raise OtterError(f"forecasts.{name}: one of our own systems has this name. Choose another.")
        if variant is not Variant.REHEARSAL:  # its test period is not the real one
            systems[name] = SystemSpec(name, stored.label or name, stored=stored)
    return systems
