"""The schema of a whole config file."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from otter.config.dataset import DatasetSettings
from otter.config.forecasts import ForecastRow
from otter.config.record import Name, Record
from otter.config.report import ReportSettings, ScoringSettings
from otter.config.run import ModelSettings, TrainingSettings
from otter.config.sweeps import SETTINGS, find_swept_settings, format_value, normalise_sweep
from otter.config.tasks import WEATHER, TaskSettings
from otter.config.wall_time import WallHours

BASE_RUN = "base"  # the run that `model` and `training` describe
RELEASED_ENSEMBLE = "otter_xl_crps"
SlurmName = Annotated[str, StringConstraints(pattern=r"^[\w.,@-]+$"), Field(coerce_numbers_to_str=True)]
Seeds = Annotated[int, Field(gt=0, le=32)]
LeadHours = Annotated[int, Field(ge=24, le=8784)]


class Overrides(Record):
    """Overrides of `model` and `training`. They are checked once they are applied to a run."""

    model: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)
    # Each combination of these values is trained, and the best on validation data takes the row's name.
    sweep: dict[str, list[Any]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _normalise_sweep(cls, entry: Any) -> Any:
        factors = {"factors": Factors} if "factors" in cls.model_fields else {}
        return normalise_sweep(entry, {**SETTINGS, **factors}) if isinstance(entry, dict) else entry


class StageSettings(Overrides):
    # A sweep of training.learning_rate.
    learning_rates: tuple[PositiveFloat, ...] | None = None


class Factors(Record):
    """Multipliers of the stage's values. They do not apply to a value that the row sets itself."""

    length: Annotated[float, Field(gt=0, le=1000)] = 1
    learning_rate: Annotated[float, Field(gt=0, le=1000)] = 1


class Weights(Record):
    """A model that was trained elsewhere. Written as its source alone, or with these keys."""

    source: Annotated[str, Field(min_length=1)]  # a directory, a weights file or hf://org/name[@revision]
    data: str | None = None  # as for `otter import`
    statistics: Path | None = None
    fingerprint: str | None = None  # of a bundle's source files, which may be absent

    @model_validator(mode="before")
    @classmethod
    def _parse_source(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class Released(Record):
    """One of the models that the target `released` scores."""

    weights: Weights
    label: str
    members: Annotated[int, Field(ge=2, le=1000)] | None = None  # None: it is deterministic
    model: dict[str, Any] = Field(default_factory=dict)  # how it differs from `model`, for estimates


class RowScoring(Record):
    """Overrides of the config's `members` and `scoring.lead_hours`. The starts stay the same."""

    members: Annotated[int, Field(ge=2, le=1000)] | None = None
    lead_hours: LeadHours | None = None


class Row(Overrides):
    label: str | None = None
    task: Name = WEATHER
    stage: Name = "pretrain"
    parent: Name | None = None
    requires: Name | None = None  # a row without which this one has no purpose
    factors: Factors = Factors()
    # The swept values of the trial that takes the row's name. None: the best trial on validation data.
    choose: dict[str, Any] | None = None
    scoring: RowScoring = RowScoring()
    # Over the config's sections of these names, for this row and the rows that start from it.
    machine: dict[str, Any] = Field(default_factory=dict)
    cluster: dict[str, Any] = Field(default_factory=dict)
    left_out: str | None = None  # the reason to skip it, if no size of it suits the base
    # xl: disabled by `xl: false`. alternative: not part of its recipe's chain in `otter plan`.
    tags: tuple[Literal["xl", "alternative"], ...] = ()


class RunRow(Row):
    weights: Weights | None = None  # imported instead of training
    ours: bool = False  # not in the paper, so `all` includes it only with `plus`
    against: Name | None = None  # the run that the ablation table compares it with


class Ablation(Row):
    against: Name = BASE_RUN
    seeds: Seeds | None = None


class DeepEnsemble(Record):
    label: str | None = None
    of: Name
    members: Annotated[int, Field(gt=0, le=1000)]  # from each trial of the row's sweep
    pooled: bool = True  # False: only from the row's single model
    lead_hours: LeadHours | None = None  # None: `scoring.lead_hours`


class Machine(Record):
    """Resources. Changing them retrains nothing."""

    gpus: Annotated[int, Field(gt=0, le=64)]
    threads: PositiveInt
    memory_gb: PositiveFloat
    needs_gpu: bool
    micro_batch: PositiveInt | None
    fused_kernels: bool
    checkpoint_minutes: PositiveFloat


class Cluster(Record):
    """Where jobs go under `--profile slurm`. Changing it retrains nothing."""

    account: SlurmName | None
    partition: SlurmName | None
    gpu_partition: SlurmName | None
    gpu: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]+$")] | None
    constraint: str | None
    gpus_per_node: PositiveInt
    wall_hours: WallHours
    warning_minutes: Annotated[float, Field(gt=0, le=1000)]
    scratch: Path | None
    qos: SlurmName | None = None
    gpu_qos: SlurmName | None = None
    request_memory: bool = True
    sbatch: tuple[str, ...] = ()

    @field_validator("scratch")
    @classmethod
    def _expand_path(cls, path: Path | None) -> Path | None:
        """On a cluster, Snakemake passes the paths of a job's inputs through a shell."""
        path = path and Path(os.path.expandvars(path)).expanduser()
        if path and re.search(r"""[$`"'\\{}]""", str(path)):
            raise ValueError(f"{path} has an unset variable, a quote or a brace. Name another directory")
        return path


class Config(Record):
    preset: Name
    # In a bundle of format 1, each run's members have stream 0, and no key depends on a fitted warm-up.
    bundle_format: Literal[1, 2] = 2
    data: str | None = None
    source: str | None = None
    seeds: Seeds
    plus: bool = False
    xl: bool = True
    on_code_change: Literal["stop", "rerun"] = "stop"
    dataset: DatasetSettings
    tasks: dict[Name, TaskSettings] = Field(default={})
    model: ModelSettings
    training: TrainingSettings
    stages: dict[Name, StageSettings]
    runs: dict[Name, RunRow | None]
    ablations: dict[Name, Ablation | None]
    ensembles: dict[Name, DeepEnsemble | None]
    forecasts: dict[Name, ForecastRow | None] = Field(default={})
    members: Annotated[int, Field(ge=2, le=1000)]
    released: dict[Name, Released | None] | None = None
    scoring: ScoringSettings
    report: ReportSettings
    machine: Machine
    cluster: Cluster

    @field_validator("released", mode="before")
    @classmethod
    def _nest_released(cls, models: Any) -> Any:
        """Settings that name no model are those of the authors' ensemble."""
        if not isinstance(models, dict) or not (flat := models.keys() & Released.model_fields.keys()):
            return models
        if isinstance(ensemble := models.get(RELEASED_ENSEMBLE) or {}, dict):
            ensemble = ensemble | {key: models[key] for key in flat}
        return {n: model for n, model in models.items() if n not in flat} | {RELEASED_ENSEMBLE: ensemble}

    @field_validator("model", "training", mode="before")
    @classmethod
    def _reject_sweep(cls, values: Any, info: ValidationInfo) -> Any:
        section = str(info.field_name)
        for name, swept in find_swept_settings({section: values}, section, SETTINGS):
            raise ValueError(
                f"{name} applies to every row, so it takes one value. To try several, name the row, as in "
                f"runs: {{base: {{sweep: {{{name}: {format_value(swept)}}}}}}}"
            )
        return values
