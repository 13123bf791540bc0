"""The predicted fields, their grid, and the statistics that normalise them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from otter.config.record import Record
from otter.runtime.errors import OtterError, suggest_choice


class Channel(Record):
    """One predicted field, by its WeatherBench 2 name. `level` is in hPa, and None at the surface."""

    variable: str
    level: int | None = None
    units: str

    @property
    def name(self) -> str:
        return self.variable if self.level is None else f"{self.variable}_{self.level}"


class Task(Record):
    """Fields are (H, W) with latitude ascending and longitude ascending within [0, 360), in degrees.

    The cells of a `flat` task have equal areas, and its coordinates serve only as a position encoding.
    """

    channels: tuple[Channel, ...]
    statics: tuple[str, ...]
    latitude: tuple[float, ...]
    longitude: tuple[float, ...]
    step_hours: int  # 0: there is no calendar
    flat: bool = False

    @classmethod
    def create_planar(cls, channels: Iterable[Channel], statics: Iterable[str], shape: Sequence[int]) -> Self:
        """Create a flat task. Its grid covers part of the sphere, so that opposite edges are far apart."""
        rows, columns = ((np.arange(size) + 0.5) / size for size in shape)
        return cls(
            channels=tuple(channels),
            statics=tuple(statics),
            latitude=tuple(120 * rows - 60),
            longitude=tuple(180 * columns),
            step_hours=0,
            flat=True,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.latitude), len(self.longitude)

    @property
    def area_weights(self) -> np.ndarray:
        """Each row's weight in the loss (H,), with mean 1."""
        areas = np.ones(len(self.latitude)) if self.flat else np.cos(np.deg2rad(self.latitude)).clip(min=0)
        return areas / areas.mean()

    def require_channels(self, names: Mapping[str, str]) -> None:
        """Check that the task has `names`, which maps variables or channels to the settings naming them."""
        present = dict.fromkeys(name for c in self.channels for name in (c.variable, c.name))
        for name in sorted(names.keys() - present.keys()):
            raise OtterError(f"{names[name]}: the data has no '{name}'. {suggest_choice(name, present)}")

    def select_calendar_periods(self, periods_hours: np.ndarray) -> np.ndarray:
        """Return `periods_hours`, or an empty array if the task has no calendar."""
        return periods_hours if self.step_hours else periods_hours[:0]


@dataclass(frozen=True)
class Statistics:
    """Float64 moments of the training period. Every std is positive: a constant field has 1."""

    mean: np.ndarray  # (C,)
    std: np.ndarray  # (C,)
    increment_std: np.ndarray  # (C,) of the change over one step, in physical units
    static_mean: np.ndarray  # (S,)
    static_std: np.ndarray  # (S,)
