"""The `dataset` section of the config."""

import re
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from otter.config.record import Name, Period, Record
from otter.config.variables import VARIABLES, find_variable
from otter.runtime.errors import suggest_choice

SPLITS = ("train", "validation", "test")


def parse_grid_size(name: str) -> tuple[int, int]:
    """Return (longitudes, latitudes) for a grid `name` such as 240x121."""
    match = re.fullmatch(r"(\d+)\s*[x\u00d7]\s*(\d+)", name.strip().lower())
    width, height = (int(match[1]), int(match[2])) if match else (0, 0)
    if not 2 <= height <= width <= 3600:
        raise ValueError(f"write the grid '{name}' as longitudes x latitudes, like 240x121, up to 3600 wide")
    return width, height


def _normalise_names(names: tuple[str, ...], static: bool) -> tuple[str, ...]:
    """Return WeatherBench 2's `names` in a fixed order, so that aliases and order do not change the key."""
    allowed = [name for name, variable in VARIABLES.items() if (variable.kind == "static") == static]
    selected = set()
    for name in names:
        variable = find_variable(name)
        if variable is None or variable.name not in allowed:
            hint = suggest_choice(name, [choice for choice in allowed if not VARIABLES[choice].masked])
            raise ValueError(f"there is no {'static' if static else 'predicted'} field '{name}'. {hint}")
        selected.add(variable.name)
    return tuple(name for name in allowed if name in selected)


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar)]
Variables = Annotated[Names, Field(min_length=1), AfterValidator(lambda x: _normalise_names(x, False))]
Statics = Annotated[Names, AfterValidator(lambda x: _normalise_names(x, True))]
Levels = Annotated[
    tuple[Annotated[int, Field(gt=0, le=1100)], ...],
    Field(min_length=1),
    BeforeValidator(_wrap_scalar),
    AfterValidator(lambda levels: tuple(sorted(set(levels)))),
]
GridName = Annotated[str, AfterValidator(lambda name: "{}x{}".format(*parse_grid_size(name)))]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class Selection(Record):
    """The subset of the source to read. None selects whatever the source has."""

    period: Period | None = None
    subperiods: Annotated[tuple[Period, ...], Field(min_length=1)] | None = None  # of `period`
    variables: Variables | None = None
    levels: Levels | None = None  # hPa
    statics: Statics | None = None
    grid: GridName | None = None
    step_hours: Annotated[int, Field(gt=0, le=240)] | None = None
    member: Annotated[int, Field(ge=0)] | None = None


class Dates(Record):
    train: Period
    validation: Period
    test: Period

    @model_validator(mode="after")
    def _check_disjoint(self) -> Self:
        for (name, a), (other_name, b) in combinations(self, 2):
            if a.first <= b.last and b.first <= a.last:
                raise ValueError(f"{name} ({a}) overlaps {other_name} ({b}). Use disjoint periods")
        return self


class SplitSettings(Record):
    """How the prepared frames are used. Changing it does not reread the source."""

    split: Dates | None = None
    fractions: tuple[Fraction, Fraction, Fraction] = (0.73, 0.09, 0.18)  # of all frames, if `split` is None
    jump_factor: Annotated[float, Field(gt=1)] = 2.0
    max_bad_fraction: Annotated[float, Field(ge=0, le=1)] = 0.05


class Simulation(Record):
    frames: Annotated[int, Field(ge=24, le=100_000)]
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    model: Literal["barotropic", "speedy"] = "barotropic"


class DatasetSettings(Selection, SplitSettings):
    sources: dict[Name, str | None] = Field(default={})
    simulation: Simulation | None = None
    revision: int = 0  # increment it to reread a URL whose content has changed
    fingerprint: str | None = None  # of a bundle's source files, which may be absent
    # Resources.
    slices: Annotated[int, Field(gt=0, le=2000)] | None = None
    download_on_login_node: bool = True
    read_attempts: Annotated[int, Field(gt=0, le=100)] = 8

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if abs(sum(self.fractions) - 1) > 1e-6:
            raise ValueError(f"fractions must add up to 1, not {sum(self.fractions):g}")
        for name, period in self.split or ():
            if self.period and (period.last < self.period.first or self.period.last < period.first):
                raise ValueError(
                    f"split.{name} ({period}) lies outside period ({self.period}). "
                    "Change one of them, or set split to null to split by fractions"
                )
        return self
