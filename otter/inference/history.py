"""Find a forecast's initial frames in the input and regrid them, or report what is missing."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from otter.core.batch import Batch
from otter.core.task import Channel, Task
from otter.data.io.catalogue import describe_contents, format_time, group_parts_by_channel, intersect_times
from otter.data.io.grid import Grid
from otter.data.io.reader import MISSING, Frames, Reader
from otter.data.windows import EPOCH
from otter.inference.request import HOUR
from otter.runtime.errors import OtterError

MAX_ATTEMPTS, MAX_LISTED = 8, 6


@dataclass(frozen=True)
class History:
    start: np.datetime64
    values: np.ndarray  # (T, C, H, W), oldest first
    files: tuple[str, ...]
    warnings: tuple[str, ...]

    def to_batch(self, static: np.ndarray, device: torch.device) -> Batch:
        arrays = self.values, static, np.asarray((self.start - EPOCH) / HOUR)
        frames, static_fields, hours = (torch.tensor(array, device=device)[None] for array in arrays)
        return Batch(frames, static_fields, hours, frames[:, :0])


def compute_frame_times(start: np.datetime64 | np.ndarray, task: Task, frames: int) -> np.ndarray:
    return np.asarray(start + np.arange(1 - frames, 1) * task.step_hours * HOUR)


def format_channels(channels: Iterable[Channel]) -> str:
    """Return text such as 'geopotential, temperature at 100, 150 hPa; 2m_temperature'."""
    levels: dict[str, list[str]] = defaultdict(list)
    for channel in channels:
        levels[channel.variable].append(str(channel.level))
    names: dict[str, list[str]] = defaultdict(list)
    for name, values in levels.items():
        names["" if values == ["None"] else f" at {', '.join(values)} hPa"].append(name)
    return "; ".join(", ".join(group) + suffix for suffix, group in names.items())


class _Input:
    """The times at which the input has each of the model's channels, according to its coordinates."""

    def __init__(self, reader: Reader, member: int | None, task: Task, frame_count: int) -> None:
        self.reader, self.task, self.frame_count = reader, task, frame_count
        self.grid, catalogue = Grid(task.latitude, task.longitude), reader.scan(member)
        self.groups = group_parts_by_channel(catalogue.parts, task.channels)
        if missing := format_channels(channel for channel, parts in self.groups.items() if not parts):
            contents = describe_contents(catalogue)
            raise OtterError(f"The input is missing {missing}, which the model needs. {contents}")
        entries = {parts: np.concatenate([p.entries for p in parts]) for parts in set(self.groups.values())}
        self.times = {parts: np.unique(rows["time"]) for parts, rows in entries.items()}
        self.parts = list(dict.fromkeys(part for parts in self.groups.values() for part in parts))
        self.complete_times = intersect_times(self.times.values())
        self.analysis_times = intersect_times([np.unique(x["time"][x["rank"] < 1]) for x in entries.values()])

    def compute_times(self, start: np.datetime64 | np.ndarray) -> np.ndarray:
        return compute_frame_times(start, self.task, self.frame_count)

    def select_starts(self, times: np.ndarray) -> np.ndarray:
        """Return those of `times` whose whole history is in `times`."""
        return times[np.isin(self.compute_times(times[:, None]), times).all(1)]

    def list_candidates(self) -> np.ndarray:
        """Return ascending starts, preferring analyses to forecast steps, and 00, 06, ... UTC to others."""
        starts = self.select_starts(self.analysis_times)
        starts = starts if len(starts) else self.select_starts(self.complete_times)
        aligned = starts[starts.astype(np.int64) % (3600 * self.task.step_hours) == 0]
        return aligned if len(aligned) else starts

    def read_frames(self, start: np.datetime64) -> Frames:
        return self.reader.read(self.parts, self.task.channels, self.compute_times(start), self.grid)

    def drop_unwritten(self, starts: np.ndarray) -> np.ndarray:
        """Return `starts` without the empty end of a preallocated store, which may be decades long."""

        def is_empty(start: np.datetime64) -> bool:
            probe = self.reader.read(self.parts, self.task.channels[:1], np.array([start]), self.grid)
            return MISSING in probe.defects.values()

        offset, count = 1, len(starts)
        while offset < count and is_empty(starts[-offset]):
            offset *= 2
        return starts[: bisect_left(starts, True, max(0, count - offset), count - offset // 2, key=is_empty)]

    def find_latest(self) -> tuple[np.datetime64, Frames] | None:
        """Return the latest start with no missing field, and its frames, which may have other defects."""
        starts = self.drop_unwritten(self.list_candidates())
        for _ in range(MAX_ATTEMPTS):
            if not len(starts):
                break
            frames = self.read_frames(starts[-1])
            if not (rows := [row for (row, _), defect in frames.defects.items() if defect == MISSING]):
                return starts[-1], frames
            starts = starts[starts < self.compute_times(starts[-1])[rows].min()]
        return None

    def find_most_complete(self) -> np.datetime64:
        """Return the latest of the starts with the fewest missing fields."""
        starts = np.unique(np.concatenate(list(self.times.values())))[::-1]
        counts = sum(np.isin(self.compute_times(starts[:, None]), x).sum(1) for x in self.times.values())
        return np.datetime64(starts[np.argmax(counts)])

    def format_defects(self, start: np.datetime64, frames: Frames) -> str:
        channels, lines = self.task.channels, []
        for row, time in enumerate(self.compute_times(start)):
            defects = {channels[c]: defect for (r, c), defect in sorted(frames.defects.items()) if r == row}
            missing = [channel for channel, defect in defects.items() if defect == MISSING]
            absent = [channel for channel in missing if time not in self.times[self.groups[channel]]]
            empty = [channel for channel in missing if channel not in absent]
            texts = [
                f"{'every field' if len(group) == len(channels) > 1 else format_channels(group)} {text}"
                for group, text in ((absent, "is missing"), (empty, "holds only NaN or fill values"))
                if group
            ]
            others = [f"{channel.name} {defect}" for channel, defect in defects.items() if defect != MISSING]
            omitted = len(others) - MAX_LISTED
            texts += others[:MAX_LISTED] + [f"and {omitted} more"] * (omitted > 0)
            lines += [f"\n  {format_time(time)}: {text}" for text in texts]
        requirement = f"The model needs {self.frame_count} frames, {self.task.step_hours} h apart"
        return f"Cannot start at {format_time(start)} UTC. {requirement}:{''.join(lines)}"

    def build_history(self, starts: np.ndarray, values: np.ndarray, warnings: list[str]) -> History:
        """Return the history `values` of the first of `starts`, with the files and warnings of all."""
        times = np.unique(self.compute_times(starts[:, None]))
        used = [part for part in self.parts if np.isin(times, part.entries["time"]).any()]
        if len(steps := times[~np.isin(times, self.analysis_times)]):
            text = ", ".join(map(format_time, steps[:MAX_LISTED])) + " and later" * (len(steps) > MAX_LISTED)
            warnings.append(f"The input at {text} is itself a forecast, not an analysis")
        if (starts.astype(np.int64) % (3600 * self.task.step_hours)).any():
            warnings.append(f"The start is off the {self.task.step_hours}-hourly steps from 00 UTC")
        grids = sorted({str(p.grid) for p in used if np.less(p.grid.ordered.shape, self.grid.shape).any()})
        warnings += [f"The input's grid, {grid}, is coarser than the model's {self.grid}" for grid in grids]
        warnings += sorted({part.note for part in used if part.note})
        return History(starts[0], values, tuple(dict.fromkeys(p.file for p in used)), tuple(warnings))

    def read_history(self, start: np.datetime64 | None) -> History:
        first, last = (pick(pick(times[[0, -1]]) for times in self.times.values()) for pick in (min, max))
        if start is None and (latest := self.find_latest()):
            start, frames = latest
            if frames.defects:
                raise OtterError(f"{self.format_defects(start, frames)}\nFix the input, or choose a start.")
            warning = f"The input runs to {format_time(last)}, and its latest complete history ends at "
            warnings = [warning + format_time(start)] if last - start >= self.task.step_hours * HOUR else []
            return self.build_history(np.array([start]), frames.values, warnings)
        is_explicit = start is not None
        if start is None:
            candidates = self.list_candidates()
            start = candidates[-1] if len(candidates) else self.find_most_complete()
        frames = self.read_frames(start)
        if not frames.defects:
            return self.build_history(np.array([start]), frames.values, [])
        hint = f"The input covers {format_time(first)} to {format_time(last)}."
        if is_explicit and (latest := self.find_latest()) and not latest[1].defects:
            hint += f" Its latest complete history ends at {format_time(latest[0])}."
        raise OtterError(f"{self.format_defects(start, frames)}\n{hint}")


def read_history(
    reader: Reader, task: Task, frames: int, start: np.datetime64 | None, member: int | None
) -> History:
    """Read `frames` frames up to `start`. If it is None, skip gaps at the end, but never invalid values."""
    return _Input(reader, member, task, frames).read_history(start)


def read_histories(
    reader: Reader, task: Task, frames: int, starts: np.ndarray, member: int | None
) -> tuple[History, Iterator[History]]:
    """Return the first history, with the files and warnings of all `starts`, and the others lazily."""
    source = _Input(reader, member, task, frames)
    for start in starts[~np.isin(starts, source.select_starts(source.complete_times))]:
        source.read_history(start)  # raises before any step, since the input does not list its frames
    first = source.build_history(starts, source.read_history(starts[0]).values, [])
    return first, map(source.read_history, starts[1:])
