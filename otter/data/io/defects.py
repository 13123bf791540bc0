"""The defects that the reader finds in a field."""

from dataclasses import dataclass
from enum import Enum, auto


class DefectKind(Enum):
    MISSING = auto()  # absent, or NaN at every point
    PARTLY_MISSING = auto()  # NaN or a fill value at some points
    OUT_OF_RANGE = auto()  # outside the variable's plausible bounds
    CONFLICT = auto()  # copies of equal rank differ


@dataclass(frozen=True)
class FieldDefect:
    kind: DefectKind
    message: str  # follows the field's name in a sentence

    def __str__(self) -> str:
        return self.message
