"""Index a forecast's fields by start, lead, member and channel, whatever the layout of its files."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from otter.core.task import Channel
from otter.data.io.catalogue import Catalogue, Part, describe_contents, format_time
from otter.data.io.grid import Grid
from otter.data.io.merging import FieldMerger
from otter.data.io.reader import FILL_THRESHOLD, Reader
from otter.runtime.errors import OtterError

HOUR = np.timedelta64(1, "h")
# One start and lead of a stored array: their indices in the forecast, then on the array's time and lead axes.
_CELL = np.dtype([(name, np.int32) for name in ("start", "lead", "time", "step")] + [("rank", np.float32)])
_INCOMPLETE_RANK = np.finfo(np.float32).max  # any complete copy replaces one with missing values


@dataclass(frozen=True)
class ForecastBlock:
    values: np.ndarray  # (B, K, M, C, H, W) float32; NaN where the files have no value
    low: np.ndarray  # (B, K, M, C) each field's extremes before regridding; NaN if it has missing values
    high: np.ndarray


class StoredForecast:
    """`catalogue` comes from a scan with `ensemble=True`. `member` and `start` select one of each."""

    def __init__(
        self,
        reader: Reader,
        catalogue: Catalogue,
        member: int | None = None,
        start: np.datetime64 | None = None,
    ) -> None:
        self.reader = reader
        dynamic = [part for part in catalogue.parts if not part.static]
        self.parts = [part for part in dynamic if (part.entries["lead"] >= 0 * HOUR).any()]
        self.files_without_leads = sorted({p.file for p in dynamic} - {p.file for p in self.parts})
        if not dynamic:
            raise OtterError(f"{reader} is no forecast. {describe_contents(catalogue)}")
        if not self.parts:
            raise OtterError(
                f"{reader} is no forecast: it gives one time for each field, and no lead. "
                "Add the start as the coordinate init_time, or give `otter score` the --start."
            )
        numbers = sorted({n for part in self.parts for n in part.members if isinstance(n, int)}) or [0]
        if member is not None and member not in numbers:
            span = f"{numbers[0]} to {numbers[-1]}"
            raise OtterError(f"{reader} has members {span}, and none is numbered {member}.")
        self.members = numbers if member is None else [member]
        self.parts = [part for part in self.parts if set(part.members) & {None, *self.members}]
        units: dict[str, dict[int | None, str]] = defaultdict(dict)  # by variable and level
        for part in self.parts:
            for level in part.levels:
                units[part.variable].setdefault(level, part.units)
        self.channels = [
            Channel(variable=v, level=p, units=units[v][p]) for v in units for p in units[v] if p != 0
        ]

        # The variables of one file share their entries, which can number a million.
        distinct = {id(part.entries): part.entries for part in self.parts}
        entries = {key: rows[rows["lead"] >= 0 * HOUR] for key, rows in distinct.items()}
        self.starts = np.unique(np.concatenate([rows["time"] - rows["lead"] for rows in entries.values()]))
        if start is not None:
            if start not in self.starts:
                span = f"Its starts run from {format_time(self.starts[0])} to {format_time(self.starts[-1])}"
                raise OtterError(f"{reader} has no start at {format_time(start)}. {span}.")
            self.starts = self.starts[self.starts == start]
            entries = {key: rows[rows["time"] - rows["lead"] == start] for key, rows in entries.items()}
        self.leads = np.unique(np.concatenate([rows["lead"] for rows in entries.values()]))
        self.lead_hours: np.ndarray = self.leads / HOUR
        self.present = np.zeros((len(self.starts), len(self.leads)), bool)
        # A store keeps several leads in one chunk, so the parts that differ only in lead are read together.
        groups = defaultdict(list)
        for part in self.parts:
            fixed = tuple(item for item in part.fixed.items() if item[0] != part.axes.get("lead"))
            groups[part.file, part.name or id(part), part.variable, fixed].append(part)
        self._arrays = [(group[0], self._index_cells(group, entries)) for group in groups.values()]
        self._arrays = [(part, cells) for part, cells in self._arrays if len(cells)]
        self._spans = np.array([cells["start"][[0, -1]] for _, cells in self._arrays])

    def _index_cells(self, parts: Sequence[Part], entries: dict[int, np.ndarray]) -> np.ndarray:
        part_entries = [entries[id(part.entries)] for part in parts]
        rows = np.concatenate(part_entries)
        cells = np.empty(len(rows), _CELL)
        cells["start"] = np.searchsorted(self.starts, rows["time"] - rows["lead"])
        cells["lead"], cells["rank"] = np.searchsorted(self.leads, rows["lead"]), rows["rank"]
        # A GRIB position needs more than 32 bits, so its cell holds the entry's index instead.
        grib_positions = parts[0].entries["position"]
        cells["time"] = rows["position"] if parts[0].name else grib_positions.searchsorted(rows["position"])
        steps = [part.fixed.get(part.axes.get("lead", ""), 0) for part in parts]
        cells["step"] = np.repeat(steps, list(map(len, part_entries)))
        self.present[cells["start"], cells["lead"]] = True
        return cells[np.argsort(cells["start"], kind="stable")]

    def read(
        self, channels: Sequence[Channel], starts: np.ndarray, leads: np.ndarray, grid: Grid
    ) -> ForecastBlock:
        """Read `channels` on `grid`. `starts` and `leads` are ascending indices into those attributes."""
        shape = (len(starts), len(leads), len(self.members), len(channels))
        merger = FieldMerger(shape, grid.shape, np.full((*shape, 2), np.nan))
        channel_indices = {(channel.variable, channel.level): n for n, channel in enumerate(channels)}
        overlapping = defaultdict(list)
        for n in np.flatnonzero((self._spans[:, 0] <= starts[-1]) & (self._spans[:, 1] >= starts[0])):
            overlapping[self._arrays[n][0].variable].append(self._arrays[n])

        def read_variable(variable: str) -> None:
            for part, cells in overlapping[variable]:
                levels = [n for n, level in enumerate(part.levels) if (variable, level) in channel_indices]
                cells = cells[slice(*np.searchsorted(cells["start"], [starts[0], starts[-1] + 1]))]
                cells = cells[np.isin(cells["start"], starts) & np.isin(cells["lead"], leads)]
                if not levels or not len(cells):
                    continue
                members = [n for n, number in enumerate(part.members) if number in (None, *self.members)]
                # A field without a member number, of a variable that has no members, applies to all members.
                rows = [self.members.index(n) for n in part.members if n in self.members] or range(shape[2])
                columns = [channel_indices[variable, part.levels[n]] for n in levels]
                for rectangle in _split_into_rectangles(cells):
                    values, extremes = self._read_cells(part, rectangle, members, levels, grid)
                    targets, incomplete = rectangle[..., None, None], np.isnan(extremes[..., 0])
                    times = np.searchsorted(starts, targets["start"]), np.searchsorted(leads, targets["lead"])
                    ranks = np.where(incomplete, _INCOMPLETE_RANK, targets["rank"])
                    merger.add_copies((*times, *np.ix_(rows, columns)), values, extremes, ranks, incomplete)

        with ThreadPoolExecutor(self.reader.threads) as pool:
            list(pool.map(read_variable, dict.fromkeys(channel.variable for channel in channels)))
        for start, lead, _, channel in np.argwhere(merger.conflicts).tolist():
            raise OtterError(
                f"{self.reader} gives {channels[channel].name} at {self.lead_hours[leads[lead]]:g} h from "
                f"{format_time(self.starts[starts[start]])} twice, and the copies differ. Name the files "
                "of one forecast, or number the members with the coordinate `realization`."
            )
        merger.values[np.isinf(merger.ranks)] = np.nan
        return ForecastBlock(merger.values, merger.metadata[..., 0], merger.metadata[..., 1])

    def _read_cells(
        self, part: Part, cells: np.ndarray, members: list[int], levels: list[int], grid: Grid
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the fields (times, steps, members, levels, H, W) and extremes (..., 2) in otter's units."""
        times = cells["time"][:, 0] if part.name else part.entries["position"][cells["time"][:, 0]]
        selection = {"time": times, "lead": cells["step"][0], "member": members, "level": levels}
        raw = self.reader.read_raw(part, {role: np.asarray(indices) for role, indices in selection.items()})
        extremes = np.stack([raw.min((-2, -1)), raw.max((-2, -1))], -1).astype(float)
        for index in map(tuple, np.argwhere(~(np.abs(extremes) < FILL_THRESHOLD).all(-1))):
            raw[index] = np.where(np.abs(raw[index]) < FILL_THRESHOLD, raw[index], np.nan)
            extremes[index] = np.nan
        return self.reader.convert_fields(part, raw, grid), extremes * part.scale + part.offset


def _split_into_rectangles(cells: np.ndarray) -> list[np.ndarray]:
    """Arrange `cells` in (times, steps) arrays that need one read each: one in all, or else one per step."""
    cells = cells[np.lexsort((cells["step"], cells["time"]))]
    steps = np.unique(cells["step"])
    if len(np.unique(cells["time"])) * len(steps) == len(cells):
        return [cells.reshape(-1, len(steps))]
    return [cells[cells["step"] == step][:, None] for step in steps]
