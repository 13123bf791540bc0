"""The parameters of jobs. Each record is one JSON argument of `otter job`."""

from pathlib import Path
from typing import Any

from pydantic import Field

from otter.config.forecasts import ForecastFiles, StatedCost
from otter.config.record import Record
from otter.config.report import Analysis, ScoringProtocol
from otter.config.run import ModelSettings, RunConfig
from otter.config.schema import Machine, Weights


def read_argument(argument: str) -> str:
    """Return a job's JSON. If it is too long for a command line, `argument` is `@` and its path."""
    return Path(argument[1:]).read_text(encoding="utf-8") if argument.startswith("@") else argument


class DataSource(Record):
    location: str
    attempts: int
    content: str | None = None  # the digest of the user's files when the job was planned
    cache: Path | None = None  # of their digests
    aliases: dict[str, str] = Field(default={})  # from a file's content name to its name in the frame index
    max_frame_count: int | None = None  # counted from the end


class TrainJob(Record):
    name: str
    settings: RunConfig
    machine: Machine
    run_directory: Path
    parent: Path | None = None
    data_key: str = ""  # of all the data that training reads
    required_channels: dict[str, str] = Field(default={})  # each with the setting that names it
    checkpoint_step: int | None = None  # after which a rehearsal saves and resumes
    # For a descendant of imported weights or of a sweep over models: the changes to the parent's model.
    model_changes: dict[str, Any] | None = None
    network_files: tuple[Path, ...] = ()  # of custom networks, including the parent's
    is_trial: bool = False  # of a selection: if it diverges, that is recorded and the job succeeds


class ImportJob(Record):
    name: str
    weights: Weights
    run_directory: Path
    cache: Path  # of the digests of local files
    model: dict[str, Any]  # this row's model settings
    loss: str  # the loss that the plan assumes
    history: int  # the number of frames that scoring provides
    network_files: tuple[Path, ...] = ()


class WellProtocol(Record):
    dataset: str
    trajectories: int | None  # how many to score
    seed: int
    rollout_start: int | None = None  # see `TaskSettings`


class StoredSource(Record):
    name: str  # of the row of `forecasts`
    files: ForecastFiles  # with their fingerprint when the job was planned
    attempts: int
    cache: Path  # of the digests of local files
    downloads: Path


class ScoreJob(Record):
    """The forecasts of one system on its task's test split."""

    system: str
    runs: tuple[Path, ...]  # empty for a baseline
    members: int  # from each run
    dataset_path: Path
    history: int
    protocol: ScoringProtocol | WellProtocol
    fused_kernels: bool = True
    anomalies: bool = True  # whether the training period is long enough for a climatology
    network_files: tuple[Path, ...] = ()
    quantiles: tuple[float, ...] = ()  # of the Brier score's thresholds
    deviation: Path | None = None  # the record of the climatology's standard deviation, for `quantiles`
    stored: StoredSource | None = None  # replaces `runs`
    max_lead_hours: int | None = None  # ends the protocol's forecasts early, and keeps its starts
    streams: tuple[int, ...] = ()  # the random stream of each run's members; empty: 0, 1, 2 and so on
    # If `runs` is a sweep's selection: the stream of each trial's directory. The winner's is used.
    trial_streams: dict[Path, int] = Field(default={})


class SharedPart(Record):
    """Another system's part, which a scoring job also writes since it forecasts the same members."""

    job: ScoreJob
    directory: Path


class ForecastCase(Record):
    """A field that one of the paper's maps shows."""

    variable: str  # a headline label
    lead_hours: int
    start: str  # in ISO format


class ScoredSystem(Record):
    label: str
    directory: Path
    beyond_paper: bool = False
    lineage: tuple[str, ...] = ()  # the current names of its runs
    trials: dict[str, tuple[str, ...]] = Field(default={})  # of each sweep in `lineage`
    stated_cost: StatedCost | None = None  # not None exactly for stored forecasts
    # How its training and members differ from those of the paper's system of this name. None: they do not.
    paper_mismatch: str | None = "it is not one of the paper's systems"
    pooled: tuple[str, ...] = ()  # the systems of the runs that it pools
    stage_ends: tuple[str, ...] = ()  # the systems of its runs' ancestors, oldest first


class Comparison(Record):
    """A row of the ablation table."""

    label: str
    pairs: tuple[tuple[str, str], ...]  # for each seed: the variant and its control
    changes: tuple[str, ...] = ()  # the settings that differ, such as "window 4 -> 2"
    matches_paper: bool = False  # whether `changes` are those of the paper's ablation of this name


class DrawJob(Record):
    """The inputs of one table or figure."""

    name: str
    function: str  # as in `ReportDefinition`
    preset: str
    analysis: Analysis
    selected: tuple[str, ...]
    systems: dict[str, ScoredSystem]  # the selected ones and their references
    ablations: dict[str, Comparison]
    # Each sweep's trials with their swept values, such as {"model.width": 32, "training.length": "9 steps"}.
    sweeps: dict[str, dict[str, dict[str, Any]]]
    seeds: dict[str, tuple[str, ...]] = Field(default={})  # each row's systems, if it is averaged over them
    run_labels: dict[str, str] = Field(default={})  # of the systems' runs and of their trials
    ensembles: bool = False  # whether stored forecasts of one member are excluded
    rivals: Path | None = None
    crosscheck: Path | None = None
    task: str | None = None  # if it is not the weather
    task_systems: dict[str, ScoredSystem] = Field(default={})  # the systems of such a task
    kept_files: tuple[str, ...] = ()  # edited since its inputs were made, and accepted with `otter keep`
    model: ModelSettings | None = None  # for a diagram of the network
    case: int | None = None  # the index in `MAP_CASES` that a figure of maps shows
    cases: dict[str, ScoredSystem] = Field(default={})  # for it: each system, with its directory of cases


class DocumentItem(Record):
    """One of the paper's tables or figures in reproduction.pdf."""

    name: str  # such as figure_4
    title: str
    caption: str
    directory: Path | None  # of its files; None if it is missing
    missing_reason: str = ""  # the command that makes it and its cost, or why the config has no such item


class DocumentJob(Record):
    preset: str
    verdicts: DrawJob  # of the systems that are scored so far, which may be none
    items: tuple[DocumentItem, ...]  # in the paper's order
