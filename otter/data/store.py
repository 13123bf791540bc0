"""The prepared store: a zarr group whose arrays have one uncompressed float32 file for each frame.

Any zarr library opens it. Otter reads a frame with one system call, directly into the batch.
"""

import json
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from otter.core.task import Task
from otter.runtime.errors import OtterError
from otter.runtime.files import find_existing_ancestor, parse_record, write_atomically

FORMAT = 1
FIELDS_STORE = "fields.zarr"
REPAIR_REMEDY = "Run `snakemake data --forceall` with the same config: it fetches only the missing frames."


@dataclass(frozen=True)
class FrameArray:
    """An array (N, C, H, W) of a store."""

    directory: Path
    shape: tuple[int, int, int]  # of one frame
    means: np.ndarray | None = None  # (N, C), recorded when the frames were written
    _verified: set[int] = field(default_factory=set)

    @property
    def frame_bytes(self) -> int:
        return 4 * self.shape[0] * self.shape[1] * self.shape[2]

    def get_path(self, index: int) -> Path:
        return self.directory / f"{index}.0.0.0"

    def has_frame(self, index: int) -> bool:
        return (path := self.get_path(index)).exists() and path.stat().st_size == self.frame_bytes

    def write(self, index: int, frame: np.ndarray) -> None:
        with write_atomically(self.get_path(index)) as temporary_path:
            temporary_path.write_bytes(np.ascontiguousarray(frame, "<f4").data)

    def read(self, indices: Sequence[int] | np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(indices), *self.shape), np.float32) if out is None else out
        for index, frame in zip(indices, out, strict=True):
            try:
                with open(f"{self.directory}/{index}.0.0.0", "rb") as file:  # noqa: PTH123 (twice as fast)
                    size = file.readinto(frame.data)
            except FileNotFoundError:
                size = 0
            if size != self.frame_bytes:
                raise OtterError(f"Frame {self.get_path(index)} is missing or truncated. {REPAIR_REMEDY}")
            if self.means is not None and index not in self._verified:
                self._verify_frame(int(index), frame, self.means[index])
        return out

    def _verify_frame(self, index: int, frame: np.ndarray, expected: np.ndarray) -> None:
        """Check the channel means, once per process. A corrupt frame is renamed, so a repair rewrites it."""
        means, path = frame.reshape(len(frame), -1).mean(1, float), self.get_path(index)
        tolerance = np.nan_to_num(1e-9 * np.abs(frame[:, 0]).max(1))
        for channel in np.flatnonzero(~np.isclose(means, expected, 1e-9, tolerance, equal_nan=True)):
            with suppress(OSError):
                path.rename(self.directory / f".{index}.damaged")
            mismatch = f"channel {channel} has mean {means[channel]}, expected {expected[channel]}"
            raise OtterError(f"Corrupt frame {path}: {mismatch}. {REPAIR_REMEDY}")
        self._verified.add(index)


def open_task_array(store: Path, name: str, task: Task, means: np.ndarray | None = None) -> FrameArray:
    return FrameArray(store / name, (len(task.channels), *task.shape), means)


def create_store(
    path: Path,
    name: str,
    task: Task,
    axis: str,
    coordinates: Mapping[str, np.ndarray],
    static: np.ndarray | None = None,
) -> FrameArray:
    """Create the array `name` with `coordinates` along its first axis, `axis`. Existing frames are kept."""
    import xarray as xr

    from otter.data.io.writer import create_placeholder, create_zarr_arrays

    plane = ("latitude", "longitude")
    skeleton = xr.Dataset(
        {label: (plane, values) for label, values in zip(task.statics, () if static is None else static)},
        {
            **{label: (axis, values) for label, values in coordinates.items()},
            "channel": [channel.name for channel in task.channels],
            "units": ("channel", [channel.units for channel in task.channels]),
            "latitude": list(task.latitude),
            "longitude": list(task.longitude),
        },
        {"otter_format": FORMAT},
    )
    placeholder = create_placeholder(skeleton, [axis, "channel", *plane], {})
    create_zarr_arrays(path, skeleton, {name: placeholder}, {axis: 1})
    return open_task_array(path, name, task)


def check_free_space(directory: Path, required_bytes: int, purpose: str) -> None:
    directory = find_existing_ancestor(directory)
    if required_bytes > (free := shutil.disk_usage(directory).free):
        raise OtterError(
            f"{purpose} needs {required_bytes / 1e9:.3g} GB more, and {directory} has {free / 1e9:.3g} GB "
            "free. Free some space, use a larger disk, or select less data."
        )


def write_arrays(path: Path, record: dict[str, Any], **arrays: Any) -> None:
    """Write `arrays` and the versioned JSON `record` to one npz file, without pickle."""
    text = json.dumps({"format": FORMAT, **record}).encode()
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, record=np.frombuffer(text, np.uint8), allow_pickle=False, **arrays)


def read_arrays(path: Path, *names: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: file[name] for name in ({"record", *names} if names else file)}
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
        raise OtterError(f"{path} is corrupt. Delete it. {REPAIR_REMEDY}") from None
    return parse_record(arrays.pop("record").tobytes(), FORMAT, path), arrays
