"""A time limit in hours, which may also be written as SLURM writes it."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveFloat


def _parse_wall_hours(value: Any) -> Any:
    if not isinstance(value, str) or not re.fullmatch(r"\d+[-:][\d:]+", value):
        return value
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)|(\d+)-(\d+)(?::([0-5]\d))?", value)
    if not match:  # SLURM reads 12:00 as minutes and seconds
        raise ValueError(f"'{value}' is ambiguous. Write hours, as in 12, 12:00:00 or 1-12:00:00")
    parts = match.groups()[:4] if match[2] else match.groups()[4:]
    return sum(int(part or 0) * seconds for part, seconds in zip(parts, (86400, 3600, 60, 1))) / 3600


WallHours = Annotated[PositiveFloat, BeforeValidator(_parse_wall_hours)]
