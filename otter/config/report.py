"""The `scoring` and `report` sections of the config."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_validator,
)

from otter.config.record import Record
from otter.config.regions import Region, expand_region_names


def _check_ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError(f"write the smaller end first: [{pair[1]:g}, {pair[0]:g}]")
    return pair


def _check_quantile(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"a quantile must be between 0 and 1, such as 0.99, got {value:g}")
    return value


QUANTILES = (0.01, 0.1, 0.9, 0.99)  # the default thresholds of the Brier score
Quantiles = Annotated[
    tuple[Annotated[float, AfterValidator(_check_quantile)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, int | float | str) else value),
    AfterValidator(lambda values: tuple(sorted(set(values)))),
    Field(max_length=20),
]
Hours = Annotated[tuple[PositiveInt, PositiveInt], AfterValidator(_check_ascending)]
Listing = tuple[str, ...] | Literal["all"] | None


class ScoringProtocol(Record):
    """The settings that a system's scores depend on, besides its weights and the data."""

    lead_hours: Annotated[int, Field(ge=24, le=8784)]
    start_hours: Annotated[tuple[Annotated[int, Field(ge=0, lt=24)], ...], Field(min_length=1)] | None
    most_starts: PositiveInt | None
    regions: Annotated[dict[str, Region | None], BeforeValidator(expand_region_names)]
    headline: dict[str, str | None]
    detail_hours: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    seed: Annotated[int, Field(ge=0, lt=2**32)]

    @field_validator("regions")
    @classmethod
    def _require_global(cls, regions: dict[str, Region | None]) -> dict[str, Region | None]:
        if regions.get("global") != (-90, 90):
            raise ValueError("the tables need the region 'global: [-90, 90]'")
        return regions

    @property
    def enabled_regions(self) -> dict[str, Region]:
        return {name: region for name, region in self.regions.items() if region}


class ScoringSettings(ScoringProtocol):
    jobs: Annotated[int, Field(gt=0, le=128)]
    batch: Annotated[int, Field(gt=0, le=256)]
    brier_quantiles: Quantiles | None = None  # only ensembles' scores depend on them


class Tolerance(Record):
    """The maximum shortfall from the paper's values at which a claim still holds."""

    gain_points: NonNegativeFloat
    ablation_share: NonNegativeFloat
    cost_share: NonNegativeFloat
    spread_skill: NonNegativeFloat
    vrmse_share: NonNegativeFloat


class Analysis(Record):
    """The settings for deriving gains, costs and verdicts from scores."""

    era5: bool
    rmse_gain_hours: Hours
    crps_gain_hours: Hours
    bootstrap_days: PositiveFloat
    bootstrap_samples: Annotated[int, Field(ge=100, le=100_000)]
    a100_factors: dict[str, PositiveFloat | None]
    tolerance: Tolerance
    reference: str | None = None  # the system that gains are measured from


class Export(Record):
    starts: PositiveInt | None
    channels: Literal["headline", "all"]


class ReportSettings(Analysis):
    rivals: str | None
    rivals_grid: Annotated[str, StringConstraints(pattern=r"^\d+x\d+$")]
    rivals_year: PositiveInt
    tables: dict[str, Listing]
    figures: dict[str, Listing]
    paper_items: bool = True  # whether `all` makes the paper's numbered items and reproduction.pdf
    export: Export
    crosscheck: str | None
