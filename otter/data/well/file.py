"""One file in The Well's HDF5 format, on a two-dimensional grid. Its first spatial axis becomes H."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from otter.runtime.errors import OtterError


@dataclass(frozen=True)
class Field:
    """A scalar, vector or tensor field."""

    names: tuple[str, ...]  # of its components
    values: h5py.Dataset
    by_trajectory: bool
    by_time: bool
    shape: tuple[int, ...]  # with 1 on an axis along which it does not vary

    def read(self, trajectory: int, frames: slice) -> np.ndarray:
        """Read (frames or 1, components, H or 1, W or 1)."""
        values = self.values[(trajectory,) * self.by_trajectory + (frames,) * self.by_time]
        return np.moveaxis(np.reshape(values, (-1, *self.shape, len(self.names))), -1, 1)


def _decode_names(attribute: Any) -> list[str]:
    """Decode `attribute`, which writers store as a list, a single string, or bytes."""
    return [name.decode() if isinstance(name, bytes) else str(name) for name in np.atleast_1d(attribute)]


class WellFile:
    """Time-varying fields are channels and the others are statics, both in the order of `field_names`."""

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.label = label or str(path)
        try:
            # Many cluster file systems do not support locks, and these files are only read.
            self.file = file = h5py.File(path, locking=False)
        except OSError:
            raise OtterError(f"{self.label} {_diagnose_file(path)}. Download it again.") from None
        try:
            self.axes = _decode_names(file["dimensions"].attrs["spatial_dims"])
            if len(self.axes) != 2:
                raise ValueError(f"its grid has {len(self.axes)} dimensions, expected 2")
            self.shape = tuple(file["dimensions"][axis].shape[-1] for axis in self.axes)
            self.frame_count: int = file["dimensions/time"].shape[-1]
            self.trajectory_count = int(file.attrs["n_trajectories"])
            fields = [
                self._open_field(name, group[name], order)
                for order, group in enumerate(file[f"t{order}_fields"] for order in range(3))
                for name in _decode_names(group.attrs["field_names"])
            ]
            self.varying = [field for field in fields if field.by_time]
            self.constant = [field for field in fields if not field.by_time]
            if not (self.varying and self.trajectory_count and self.frame_count > 1):
                raise ValueError("it has no time-varying field")
        except (KeyError, ValueError, TypeError, IndexError, OSError) as error:
            file.close()
            raise OtterError(f"{self.label} is not in The Well's format: {error.args[-1]}.") from None
        self.channels = tuple(name for field in self.varying for name in field.names)
        self.statics = tuple(name for field in self.constant for name in field.names)
        self.simulated = bool(file.attrs.get("simulated_by_otter", False))

    def _open_field(self, name: str, values: h5py.Dataset, order: int) -> Field:
        by_trajectory, by_time = (bool(values.attrs[f"{axis}_varying"]) for axis in ("sample", "time"))
        varies = np.atleast_1d(values.attrs["dim_varying"])
        shape = tuple(size if varying else 1 for size, varying in zip(self.shape, varies, strict=True))
        head, tail = (self.trajectory_count,) * by_trajectory + (self.frame_count,) * by_time, (2,) * order
        # The Well's checker expects a constant axis to be omitted, and its loader expects a size of 1.
        allowed = [(*head, *plane, *tail) for plane in (shape, itertools.compress(shape, varies))]
        if values.shape not in allowed:
            raise ValueError(f"{name} has the shape {values.shape}, expected {allowed[0]}")
        suffixes = map("".join, itertools.product(self.axes, repeat=order))
        names = tuple(f"{name}_{suffix}" if suffix else name for suffix in suffixes)
        return Field(names, values, by_trajectory, by_time, shape)

    def read(self, trajectory: int, first: int, count: int, out: np.ndarray | None = None) -> np.ndarray:
        """Read (count, C, H, W) float32, into `out` if it is given."""
        out = np.empty((count, len(self.channels), *self.shape), np.float32) if out is None else out
        return self._read_into(out, self.varying, trajectory, slice(first, first + count))

    def read_static(self, trajectory: int) -> np.ndarray:
        """Read (S, H, W) float32."""
        out = np.empty((1, len(self.statics), *self.shape), np.float32)
        return self._read_into(out, self.constant, trajectory, slice(0))[0]

    def _read_into(self, out: np.ndarray, fields: list[Field], trajectory: int, frames: slice) -> np.ndarray:
        try:
            for field, end in zip(fields, itertools.accumulate(len(field.names) for field in fields)):
                out[:, end - len(field.names) : end] = field.read(trajectory, frames)
        except OSError as error:
            raise OtterError(f"{self.label} is corrupt ({error}). Download it again.") from None
        return out

    def close(self) -> None:
        self.file.close()


def _diagnose_file(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(256).lstrip()
    if header.startswith(b"<"):
        return "is a web page, not data"
    if header.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not data"
    if not header or h5py.is_hdf5(path):
        return f"is truncated or corrupt, at {path.stat().st_size:,} bytes"
    return "is not an HDF5 file"
