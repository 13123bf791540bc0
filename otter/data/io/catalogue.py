"""An index of the fields in a set of files, without their values."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from otter.config.variables import VARIABLES
from otter.core.task import Channel
from otter.data.io.grid import Grid
from otter.runtime.files import redact_credentials

# A valid time of a part, its position in the file, its rank, and its lead (NaT if the file gives none).
# Among copies of a field the lowest rank wins: an analysis before a forecast, final ERA5 before preliminary.
ENTRY_DTYPE = np.dtype([("time", "M8[s]"), ("position", np.int64), ("rank", np.float32), ("lead", "m8[s]")])
PRELIMINARY_RANK = 0.01  # added to the rank, which is otherwise the lead in hours
HEIGHT_RANK = 0.001  # added for geopotential height, so that `z` precedes `gh`
ANALYSIS_RANK_LIMIT = 0.015  # a higher rank belongs to a forecast step
CYCLE_START = np.datetime64("2000-01-01", "s")  # a climatology's entries are in this leap year
# A member's number or name. Outside a scan, only statistics of an ensemble have names.
Label = int | str | None
ENSEMBLE_MEAN, ENSEMBLE_STATISTIC = "the ensemble's mean", "the ensemble's spread or another statistic"
_UNKNOWN_REASON = "not a field that otter knows"


class UnusableFieldError(Exception):
    """The field is skipped. The file's other fields may still be usable."""


class SkippedField(NamedTuple):
    name: str
    reason: str | None = None  # None if the name matches no variable

    def __str__(self) -> str:
        return f"{self.name}: {self.reason or _UNKNOWN_REASON}"


class OpenTimes(NamedTuple):
    """Times that one file does not determine. `starts.resolve_open_times` decides from all files."""

    # What the coordinate that was scanned as the start may be; or "rollout", if the leads count steps.
    kind: Literal["start", "valid", "either", "rollout"]
    message: str  # for the error if the files do not decide


@dataclass(frozen=True)
class Query:
    """The options of a scan."""

    member: int | None = None  # the member to select from an ensemble
    option: str = "dataset.member in the config, or --member on the command line"  # that sets `member`
    ensemble: bool = False  # keep every member instead
    any_field: bool = False  # also accept regional grids and unknown variables
    analyses: bool = False  # otter's forecasts will be skipped, so they need no member selection
    climatology: bool = False
    deviation: bool = False  # read a climatology's standard deviations instead of its means
    start: np.datetime64 | None = None  # of a forecast whose files give none


@dataclass(frozen=True, eq=False)
class Part:
    """One variable of one file. `values * scale + offset` has WeatherBench 2's units."""

    file: str
    variable: str
    levels: tuple[int | None, ...]  # hPa, as stored; (None,) at the surface; 0 for an unusable level
    grid: Grid
    scale: float
    offset: float
    # An array of ENTRY_DTYPE. As np.ndarray, each access to a column would take mypy seconds.
    entries: Any
    name: str | None = None  # of the array in a netCDF file or zarr store; None in GRIB
    axes: dict[str, str] = field(default_factory=dict)  # dimension by role: time, lead, member, level, grid
    fixed: dict[str, int] = field(default_factory=dict)  # the index on each other dimension
    chunk: int = 1  # times per stored chunk
    members: tuple[Label, ...] = (None,)  # as stored, if the query keeps them
    units: str = ""  # after the conversion
    cycle: tuple[str, ...] = ()  # the dimensions of a climatology
    note: str = ""  # an assumption that the scan had to make
    is_otter: bool = False  # whether it belongs to a forecast that otter wrote
    may_be_fraction: bool = False  # relative humidity without a unit, which the reader tells by its values
    open_times: OpenTimes | None = None  # None once the scan is complete
    order: int = 0  # the index in the scan, which `members.resolve_members` restores

    @property
    def static(self) -> bool:
        return self.variable in VARIABLES and VARIABLES[self.variable].kind == "static"


@dataclass(frozen=True)
class Catalogue:
    parts: tuple[Part, ...]
    skipped: tuple[SkippedField, ...]

    def list_levels(self, variable: str) -> list[int | None]:
        levels = {level for part in self.parts if part.variable == variable for level in part.levels}
        return sorted(levels - {0}, key=lambda level: level or 0)

    def to_record(self) -> tuple[dict[str, Any], np.ndarray]:
        """Return a JSON-serialisable record, and the concatenated entries of all parts."""
        indices = {grid: n for n, grid in enumerate(dict.fromkeys(part.grid for part in self.parts))}
        parts = [vars(p) | {"grid": indices[p.grid], "entries": len(p.entries)} for p in self.parts]
        grids = [(grid.latitude, grid.longitude, grid.rows) for grid in indices]
        entries = np.concatenate([part.entries for part in self.parts])
        return {"grids": grids, "parts": parts, "skipped": self.skipped}, entries

    @classmethod
    def from_record(cls, record: dict[str, Any], stored_entries: np.ndarray) -> Self:
        grids = [
            Grid(tuple(latitude), tuple(longitude), tuple(map(tuple, rows[0] if rows else ())))
            for latitude, longitude, *rows in record["grids"]
        ]
        entries = np.zeros(len(stored_entries), ENTRY_DTYPE)
        entries["lead"] = np.timedelta64("NaT", "s")  # this column is optional
        for column in stored_entries.dtype.names or ():
            entries[column] = stored_entries[column]
        parts, ends = [], np.cumsum([part["entries"] for part in record["parts"]])
        for part, part_entries in zip(record["parts"], np.split(entries, ends)):
            fields: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in part.items()}
            fields["file"] = redact_credentials(part["file"])  # a stored index may have credentials
            fields |= {"grid": grids[part["grid"]], "entries": part_entries}
            parts.append(Part(**fields))
        return cls(tuple(parts), tuple(SkippedField(*item) for item in record["skipped"]))


def describe_contents(catalogue: Catalogue) -> str:
    variables = {part.variable for part in catalogue.parts}
    names = [name for name in VARIABLES if name in variables] + sorted(variables - VARIABLES.keys())
    # Known variables come first, because they are the likelier cause of an error.
    skipped = sorted(catalogue.skipped, key=lambda item: item.reason is None)
    listing = "".join(f"\n  {item}" for item in skipped[:12]) + "\n  ..." * (len(skipped) > 12)
    return f"It holds {', '.join(names) or 'no usable field'}." + (f" Skipped:{listing}" if listing else "")


def describe_skipped_fields(catalogue: Catalogue) -> list[str]:
    names_by_reason = defaultdict(list)
    for item in catalogue.skipped:
        names_by_reason[item.reason or _UNKNOWN_REASON].append(item.name)
    return [f"skipped {', '.join(names)}: {reason}" for reason, names in names_by_reason.items()]


def group_parts_by_channel(
    parts: Iterable[Part], channels: Iterable[Channel]
) -> dict[Channel, tuple[Part, ...]]:
    """Return the `parts` that hold each channel. The levels of a variable usually have the same parts."""
    groups = defaultdict(list)
    for part in parts:
        for level in part.levels:
            groups[part.variable, level].append(part)
    return {channel: tuple(groups[channel.variable, channel.level]) for channel in channels}


def intersect_times(arrays: Collection[np.ndarray]) -> np.ndarray:
    """Return the times that are in all `arrays`, none of which may hold a duplicate."""
    times, counts = np.unique(np.concatenate(list(arrays)), return_counts=True)
    return np.asarray(times[counts == len(arrays)])


def format_time(time: np.datetime64) -> str:
    return str(time.astype("datetime64[m]")).replace("T", " ")
