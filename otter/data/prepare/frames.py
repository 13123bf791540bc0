"""Fill the prepared store: index the source once, regrid it in slices, then join the slices.

The unit of work is a block of consecutive frames. Its record is written after its frames, and it is complete
only if both exist. A slice is a range of blocks, so a retry repeats nothing, even with another slice count.
"""

import logging
import shutil
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Self

import numpy as np
from tqdm import tqdm

from otter.config.dataset import Selection
from otter.config.record import compute_digest
from otter.config.variables import VARIABLES
from otter.core.jobs import DataSource
from otter.core.task import Task
from otter.data import store
from otter.data.calendar import count_climatology_frames
from otter.data.io.catalogue import Catalogue, format_time
from otter.data.io.digests import identify_files
from otter.data.io.grid import Grid
from otter.data.io.reader import Frames, Reader, compute_block_edges, resolve_locations
from otter.data.prepare.selection import DataLayout, select_layout
from otter.data.statistics import compute_moments
from otter.data.store import FIELDS_STORE, FORMAT, REPAIR_REMEDY, check_free_space, read_arrays, write_arrays
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, redact_credentials, remove_partial_files, write_record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrameIndex:
    directory: Path
    layout: DataLayout
    static: np.ndarray
    blocks: list[range]

    @classmethod
    def open(cls, path: Path) -> Self:
        record, arrays = read_arrays(path)
        parts = Catalogue.from_record(record["catalogue"], arrays["entries"]).parts
        task, notes = Task.model_validate(record["task"]), tuple(record["notes"])
        blocks = [range(*bounds) for bounds in pairwise(arrays["edges"].tolist())]
        return cls(path.parent, DataLayout(task, arrays["times"], parts, notes), arrays["static"], blocks)

    @property
    def state(self) -> store.FrameArray:
        return store.open_task_array(self.directory / FIELDS_STORE, "state", self.layout.task)

    def get_record_path(self, block: range) -> Path:
        return self.directory / "blocks" / f"{block.start}-{block.stop}.npz"

    def is_complete(self, block: range) -> bool:
        return self.get_record_path(block).exists() and all(map(self.state.has_frame, block))


def _create_reader(source: DataSource, directory: Path, threads: int) -> Reader:
    if source.cache is None:
        paths = resolve_locations([source.location], directory / "downloads", source.attempts)
    else:
        paths, _ = identify_files(source.location, source.cache)
        if compute_digest(list(paths)) != source.content:
            raise OtterError(f"The files at {source.location} changed during the run. Start it again.")
        paths = dict(sorted((source.aliases.get(name, name), path) for name, path in paths.items()))
    return Reader(paths, source.attempts, threads)


def index_source(source: DataSource, selection: Selection, index_path: Path) -> None:
    directory, reader = index_path.parent, _create_reader(source, index_path.parent, 4)
    layout = select_layout(reader.scan(selection.member, analyses=True), selection)
    task, times = layout.task, layout.times[-(source.max_frame_count or 0) :]
    grid = Grid(task.latitude, task.longitude)
    state = store.open_task_array(directory / FIELDS_STORE, "state", task)
    frame_count = sum(not state.has_frame(n) for n in range(len(times)))
    # With subperiods the bound is far above the climatology's size, which `write_climatology` checks.
    frame_count += 0 if selection.subperiods else count_climatology_frames(times)
    check_free_space(directory, frame_count * state.frame_bytes, "The prepared data")

    static = reader.read_static(layout.parts, task.statics, grid)
    for (_, column), defect in static.defects.items():
        raise OtterError(f"The static field {task.statics[column]} {defect}. Remove it from dataset.statics.")
    # A wrong unit or a masked field affects every frame, so detect it before the download.
    for time in times[[len(times) // 2, 0, -1, len(times) // 4]]:
        if not (defects := reader.read(layout.parts, task.channels, np.array([time]), grid).defects):
            break
    else:
        (_, column), defect = min(defects.items())
        masked = VARIABLES[task.channels[column].variable].masked
        hint = "A field that is masked over land cannot be trained on:" if masked else "Check its unit, or"
        raise OtterError(
            f"Every sampled frame is bad. At {format_time(time)}, {task.channels[column].name} {defect}. "
            f"{hint} remove it from dataset.variables or dataset.levels."
        )

    _pin_layout(directory / "layout.json", compute_digest(task, times.astype(np.int64).tolist()), source)
    store.create_store(directory / FIELDS_STORE, "state", task, "time", {"time": times}, static.values[0])
    series = [part for part in layout.parts if part.variable not in task.statics]
    used = (replace(part, entries=part.entries[np.isin(part.entries["time"], times)]) for part in series)
    catalogue, entries = Catalogue(tuple(part for part in used if len(part.entries)), ()).to_record()
    edges = compute_block_edges(series, times, state.frame_bytes)
    record = {"task": task.model_dump(), "notes": layout.notes, "catalogue": catalogue}
    write_arrays(index_path, record, times=times, static=static.values[0], entries=entries, edges=edges)
    extent = f"{len(times)} frames from {format_time(times[0])} to {format_time(times[-1])}"
    size = f"{len(task.channels)} + {len(task.statics)} channels on {grid}"
    logger.info("%s, %s: %.3g GB", extent, size, len(times) * state.frame_bytes / 1e9)
    for note in layout.notes:
        logger.info(note)


def _pin_layout(path: Path, digest: str, source: DataSource) -> None:
    """Record the layout's `digest`. Frames are stored by index, so a retry needs the same layout."""
    if path.exists() and read_record(path, FORMAT)["layout"] != digest:
        raise OtterError(
            f"The times or fields at {redact_credentials(source.location)} have changed since {path.parent} "
            "was created. Raise dataset.revision to prepare them again."
        )
    write_record(path, FORMAT, {"layout": digest})


def fill_slice(
    source: DataSource, index_path: Path, number: int, slices: int, output_path: Path, threads: int
) -> None:
    """Regrid and store the incomplete blocks of slice `number` (from 1) of `slices`."""
    index, label = FrameIndex.open(index_path), f"Slice {number} of {slices}"
    task, times, state = index.layout.task, index.layout.times, index.state
    blocks = index.blocks[len(index.blocks) * (number - 1) // slices : len(index.blocks) * number // slices]
    pending = [block for block in blocks if not index.is_complete(block)]
    total, remaining = sum(map(len, blocks)), sum(map(len, pending))
    if pending:
        check_free_space(index.directory, remaining * state.frame_bytes, label)
        reader, grid = _create_reader(source, index.directory, threads), Grid(task.latitude, task.longitude)
        stream = reader.read_blocks(index.layout.parts, task.channels, (times[b] for b in pending), grid)
        with tqdm(None, label, total, initial=total - remaining, unit="frame", delay=5, mininterval=5) as bar:
            for block, frames in zip(pending, stream):
                previous = state.read([block.start - 1])[0] if block is not blocks[0] else None
                _store_block(index, block, frames, previous)
                bar.update(len(block))
    write_record(output_path, FORMAT, {"frames": total})


def _store_block(index: FrameIndex, block: range, frames: Frames, previous: np.ndarray | None) -> None:
    states, increments = np.full((2, len(block), 2, frames.values.shape[1]), np.nan)
    joined, reasons = previous is not None, []
    for row, frame in enumerate(frames.values):
        index.state.write(block[row], frame)
        states[row] = compute_moments(frame)
        if previous is not None:
            increments[row] = compute_moments(frame, previous)
        previous = frame
    for row, positions in groupby(sorted(frames.defects), lambda position: position[0]):
        first, *others = positions
        reason = f"{index.layout.task.channels[first[1]].name} {frames.defects[first]}"
        reasons.append((block[row], reason + f" (and {len(others)} more channels are bad)" * bool(others)))
    record = {"faults": reasons, "joined": joined}
    write_arrays(index.get_record_path(block), record, states=states, increments=increments)


def join_slices(index_path: Path, output_path: Path) -> None:
    index, defects = FrameIndex.open(index_path), []
    task, times = index.layout.task, index.layout.times
    states, increments = np.full((2, len(times), 2, len(task.channels)), np.nan)
    for block in index.blocks:
        if not index.is_complete(block):
            start = format_time(times[block.start])
            raise OtterError(f"The block from {start} is incomplete in {index.directory}. {REPAIR_REMEDY}")
        record, arrays = read_arrays(index.get_record_path(block))
        states[block], increments[block] = arrays["states"], arrays["increments"]
        defects += record["faults"]
        if block.start and not record["joined"]:  # the previous frame belonged to another slice
            increments[block.start] = compute_moments(*index.state.read([block.start, block.start - 1]))
    for directory in (index.state.directory, index.directory / "blocks"):
        remove_partial_files(directory)
    shutil.rmtree(index.directory / "downloads", ignore_errors=True)
    record = {"task": task.model_dump(), "notes": index.layout.notes, "faults": defects}
    write_arrays(output_path, record, times=times, static=index.static, states=states, increments=increments)
