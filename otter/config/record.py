"""The base class of settings records, and the digests that identify results by their settings."""

import hashlib
import json
import re
from datetime import datetime, timedelta
from operator import methodcaller
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, model_validator

# Names become directory and rule names.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]*$", max_length=60)]
DIGEST_CONTEXT = "key"  # the serialisation context that omits file paths


class Record(BaseModel):
    """A frozen model that rejects unknown keys. A new field needs a default that preserves the existing
    behaviour: `compute_digest` omits defaults, so nothing is then rebuilt."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def extract_section[R: BaseModel](self, kind: type[R]) -> R:
        """Return the fields of this record that its base class `kind` declares, as a `kind`."""
        return kind(**{name: getattr(self, name) for name in kind.model_fields})


def compute_digest(*parts: Any) -> str:
    """Return a short digest of `parts`, which are records or JSON values."""
    dump = methodcaller("model_dump", mode="json", exclude_defaults=True, context=DIGEST_CONTEXT)
    text = json.dumps(parts, sort_keys=True, default=dump)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _parse_interval(value: Any) -> tuple[datetime, datetime]:
    """Return the first and last minute of a year, a month, a day or an instant, in UTC."""
    text = str(value).strip()
    try:
        if match := re.fullmatch(r"(\d{4})(?:-(\d\d))?", text):
            year, month = int(match[1]), int(match[2] or 12)
            first = datetime(year, int(match[2] or 1), 1)
            return first, datetime(year + month // 12, month % 12 + 1, 1) - timedelta(minutes=1)
        first = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"'{text}' is not a date. Write it as 2019, 2019-12, 2019-12-31 or 2019-12-31T18:00"
        ) from None
    first = first.replace(tzinfo=None) - (first.utcoffset() or timedelta())
    return first, (first + timedelta(days=1, minutes=-1) if len(text) <= len("2019-12-31") else first)


class Period(Record):
    """A closed interval. Written as `2020`, `[1979, 2019]` or `[2025-12-01, 2026-01-24T18:00]`."""

    first: Annotated[datetime, BeforeValidator(lambda value: _parse_interval(value)[0])]
    last: Annotated[datetime, BeforeValidator(lambda value: _parse_interval(value)[1])]

    @model_validator(mode="before")
    @classmethod
    def _parse_ends(cls, value: Any) -> Any:
        if isinstance(value, dict | Period):
            return value
        ends = value if isinstance(value, list | tuple) else [value, value]
        if len(ends) != 2:
            raise ValueError("write a period as [first, last]")
        return {"first": ends[0], "last": ends[1]}

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.last < self.first:
            raise ValueError(f"the period {self} ends before it begins")
        return self

    def __str__(self) -> str:
        return f"{self.first:%Y-%m-%d %H:%M} to {self.last:%Y-%m-%d %H:%M}"
