"""The `forecasts` section of the config: externally stored forecasts, each scored as a system."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from otter.config.record import Record


class StatedCost(Record):
    """A model's training cost as declared by the user, not measured."""

    a100_days: PositiveFloat | None = None
    flops: PositiveFloat | None = None
    parameters: PositiveFloat | None = None


class ForecastFiles(Record):
    """The fields of a row that its scores depend on."""

    path: Annotated[str, Field(min_length=1)]  # a file, directory, glob or URL
    member: NonNegativeInt | None = None  # as for `otter score`
    skip_missing: bool = False
    fingerprint: str | None = None  # of a bundle's forecast files, which may be absent


class ForecastRow(ForecastFiles, StatedCost):
    """Written as its path alone, or with these keys."""

    label: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value
