"""The immutable description of an experiment."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from otter.config.code import CodeReference
from otter.config.forecasts import ForecastRow, StatedCost
from otter.config.run import RunConfig
from otter.config.schema import Cluster, Config, Machine, Weights
from otter.config.tasks import WEATHER
from otter.core.jobs import Comparison
from otter.reporting.catalogue import ReportDefinition

# Every scored start has at least this history, so that all systems share their starts.
MIN_HISTORY = 4
RELEASED_TARGETS = {f"released_{name}": name for name in ("otter", "otter_xl", "otter_xl_crps")}


class Variant(StrEnum):
    """The whole experiment, or one of the targets that reduce it and have their own results."""

    FULL = "full"
    REHEARSAL = "rehearsal"
    RELEASED = "released"
    SAMPLE = "released_sample"

    @property
    def is_released(self) -> bool:
        """Whether it scores the authors' models, and so has no training data."""
        return self in (Variant.RELEASED, Variant.SAMPLE)


def find_variant(target: str) -> Variant:
    """Return the variant that `target` selects. Each released model has a target of its own."""
    if target in RELEASED_TARGETS:
        return Variant.RELEASED
    return Variant(target) if target in Variant else Variant.FULL


@dataclass(frozen=True, eq=False)
class RunSpec:
    """A run to train, weights to import or, with `trials`, the selection of a sweep's best trial."""

    name: str
    label: str
    task: str
    config: RunConfig  # of a selection: that of its largest trial
    parent: "RunSpec | None"
    machine: Machine
    cluster: Cluster
    tags: frozenset[str] = frozenset()  # the row's, and "ours"
    row: str = ""  # the name of the config's row
    trials: tuple["RunSpec", ...] = ()
    alternatives: tuple["RunSpec", ...] = ()  # the trials of a sweep, if this run is the chosen one of them
    sweep_values: Mapping[str, Any] = field(default_factory=dict)  # of a trial, by dotted key
    weights: Weights | None = None
    # Not None if only the parent's files determine its model. See `TrainJob.model_changes`.
    model_changes: dict[str, Any] | None = None

    @property
    def sweep(self) -> tuple["RunSpec", ...]:
        """The trials of its row, whether it is the best of them or the chosen one."""
        return self.trials or self.alternatives

    @property
    def selects_model(self) -> bool:
        return any(trial.config.model != self.config.model for trial in self.trials)

    @property
    def is_trained(self) -> bool:
        return not (self.trials or self.weights)

    @property
    def gpu_count(self) -> int:
        """One, if the batch is too small to give each of `machine.gpus` a sample."""
        return self.machine.gpus if self.config.training.batch >= self.machine.gpus else 1

    @property
    def lineage(self) -> tuple["RunSpec", ...]:
        """The runs whose cost went into these weights, oldest first."""
        return (*(self.parent.lineage if self.parent else ()), self)


@dataclass(frozen=True)
class SystemSpec:
    """Something that forecasts: one run, a deep ensemble, a baseline, or stored forecasts."""

    name: str
    label: str
    runs: tuple[RunSpec, ...] = ()
    members: int = 1  # from each run
    task: str = WEATHER
    stored: ForecastRow | None = None  # its member count is known only once it is scored
    lead_hours: int | None = None  # if it is scored to fewer leads than the protocol has
    is_resampled: bool = False  # whether it is another system's model with another member count

    @property
    def is_ensemble(self) -> bool:
        return self.members * len(self.runs) > 1

    @property
    def stated_cost(self) -> StatedCost | None:
        return self.stored and self.stored.extract_section(StatedCost)

    @property
    def lineage(self) -> tuple[RunSpec, ...]:
        return tuple(dict.fromkeys(ancestor for run in self.runs for ancestor in run.lineage))


@dataclass(frozen=True)
class ReportSpec:
    """The inputs of one table or figure. The fields are described in `DrawJob`."""

    name: str
    definition: ReportDefinition
    selected: tuple[str, ...] = ()
    systems: tuple[str, ...] = ()
    ablations: dict[str, Comparison] = field(default_factory=dict)
    sweeps: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    seeds: dict[str, tuple[str, ...]] = field(default_factory=dict)
    reference: str | None = None
    task: str | None = None
    task_systems: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()  # the systems whose forecasts it maps


@dataclass(frozen=True)
class Experiment:
    user_config: Config  # before rows are skipped and a rehearsal shortens it
    config: Config
    variant: Variant
    tasks: tuple[str, ...]  # those besides the weather that some run uses
    runs: Mapping[str, RunSpec]  # each after its parent and its trials
    optional_runs: frozenset[str]  # targets that `all` does not include
    comparisons: Mapping[str, Comparison]
    systems: Mapping[str, SystemSpec]
    skip_reasons: Mapping[str, str]  # by row
    tables: Mapping[str, ReportSpec] = field(default_factory=dict)
    figures: Mapping[str, ReportSpec] = field(default_factory=dict)
    comparison_reports: Mapping[str, ReportSpec] = field(default_factory=dict)  # one-row tables
    crosschecked_system: str | None = None

    @property
    def is_rehearsal(self) -> bool:
        return self.variant is Variant.REHEARSAL

    @property
    def reports(self) -> dict[str, ReportSpec]:
        return {**self.tables, **self.figures}

    @property
    def default_reports(self) -> list[str]:
        """The reports of the target `all`."""
        reports = {name: report.definition for name, report in self.reports.items()}
        names = [
            name for name, definition in reports.items() if self.config.plus or not definition.needs_plus
        ]
        return [name for name in names if self.config.report.paper_items or not reports[name].title]

    @property
    def code_references(self) -> list[CodeReference]:
        return [code for run in self.runs.values() for code in run.config.code_references]

    def list_systems(self, task: str) -> list[str]:
        return [name for name, system in self.systems.items() if system.task == task]

    def list_stage_ends(self, name: str) -> tuple[str, ...]:
        """Return the systems of the runs that all of the system `name`'s runs start from, oldest first."""
        return tuple(run.name for run in self.systems[name].runs[0].lineage[:-1])

    def get_history(self, task: str) -> int:
        """Return the number of frames that precede each scored start of `task`."""
        return max([MIN_HISTORY, *(r.config.model.history for r in self.runs.values() if r.task == task)])


def list_network_files(runs: Iterable[RunSpec]) -> tuple[Path, ...]:
    """Return the files of all custom networks that the weights of `runs` may belong to."""
    sources = (source for run in runs for ancestor in run.lineage for source in (ancestor, *ancestor.trials))
    networks = (source.config.model.network for source in sources)
    return tuple(dict.fromkeys(Path(network.file) for network in networks if network and network.file))
