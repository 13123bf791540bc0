"""Global latitude-longitude grids."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from otter.config.dataset import parse_grid_size
from otter.runtime.errors import OtterError

TOLERANCE = 2e-3  # degrees: GRIB 1 rounds coordinates to a thousandth


@dataclass(frozen=True)
class Grid:
    """Coordinates in degrees, in the order in which the values are stored.

    A reduced grid has `rows`. Its `longitude` and `ordered` are those of the regular grid of its longest row.
    """

    latitude: tuple[float, ...]
    longitude: tuple[float, ...]
    rows: tuple[tuple[int, float], ...] = ()  # each row's number of points and first longitude

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Return WeatherBench 2's equiangular grid `name`. An odd latitude count includes the poles."""
        width, height = parse_grid_size(name)
        edge = 90 if height % 2 else 90 - 90 / height
        latitude, longitude = np.linspace(-edge, edge, height), np.arange(width) * 360 / width
        return cls(tuple(latitude.tolist()), tuple(longitude.tolist()))

    @classmethod
    def from_coordinates(
        cls, latitude: ArrayLike, longitude: ArrayLike, origin: str, regional: bool = False
    ) -> "Grid":
        """Validate the coordinates of the file `origin`. Unless `regional`, they must cover the globe."""
        lat, lon = np.asarray(latitude, float), np.asarray(longitude, float)
        if not (lat.size and lon.size and np.isfinite(lon).all() and (np.abs(lat) <= 90 + TOLERANCE).all()):
            raise OtterError(f"{origin} has coordinates that are not degrees of latitude and longitude.")
        grid = _intern_grid(cls(tuple(lat.clip(-90, 90).round(6).tolist()), tuple(lon.round(6).tolist())))
        if not regional:
            grid.check_global(origin)
        return grid

    @classmethod
    def from_reduced_points(cls, latitude: np.ndarray, longitude: np.ndarray, origin: str) -> Self:
        """Return the global grid of these points, which run row by row, evenly spaced and eastwards."""
        firsts = np.flatnonzero(np.diff(latitude, prepend=np.nan))
        counts = np.diff(firsts, append=len(latitude))
        indices = np.arange(len(latitude)) - np.repeat(firsts, counts)
        expected = np.repeat(longitude[firsts], counts) + indices * 360 / np.repeat(counts, counts)
        is_even = (np.abs((longitude - expected + 180) % 360 - 180) < 5 * TOLERANCE).all()
        if not (is_even and 1 < len(firsts) == len(np.unique(latitude[firsts])) and counts.max() > 3):
            raise OtterError(
                f"{origin} is a single point, or its grid is projected, unstructured or part of a reduced "
                "one. Otter needs a regular latitude-longitude grid or a whole reduced Gaussian grid."
            )
        full = cls.from_coordinates(latitude[firsts], np.arange(counts.max()) * 360 / counts.max(), origin)
        rows = zip(counts.tolist(), longitude[firsts].astype(float).round(6).tolist())
        return cls(full.latitude, full.longitude, tuple(rows))

    def check_global(self, origin: str) -> None:
        if not self.is_global:
            lat, lon = self.latitude, self.longitude
            raise OtterError(
                f"{origin} is regional: it covers latitudes {min(lat):g} to {max(lat):g} and longitudes "
                f"{min(lon):g} to {max(lon):g} with {len(lon)}x{len(lat)} points. Otter needs a "
                "grid over the whole globe: download the data without an area."
            )

    @cached_property
    def is_global(self) -> bool:
        """Whether there is no gap: a step far longer than both adjacent steps and the median step."""
        if min(self.ordered.shape) < 2:
            return False
        rows, columns = np.array(self.ordered.latitude), np.array(self.ordered.longitude)
        north, east = np.diff(rows), np.diff(columns, append=columns[0] + 360)
        seam = np.abs(columns - _wrap_longitude((max(self.longitude),))).argmin()  # the file's last column
        east_ratios = _compute_step_ratios(east, "wrap")
        pole_gaps = np.array([rows[0] + 90, 90 - rows[-1]])
        return bool(
            (pole_gaps <= np.maximum(north[[0, -1]], np.median(north)) + TOLERANCE).all()
            and max(_compute_step_ratios(north, "reflect").max(), east_ratios.max()) <= 3
            and east_ratios[seam] <= 1.75
        )

    @cached_property
    def row_order(self) -> np.ndarray:
        """The indices that sort latitude in ascending order."""
        return np.unique(self.latitude, return_index=True)[1]

    @cached_property
    def column_order(self) -> np.ndarray:
        """The indices that sort longitude in [0, 360), without a repeated first meridian."""
        wrapped = _wrap_longitude(self.longitude)
        order = np.argsort(wrapped, kind="stable")
        return order[np.diff(wrapped[order], prepend=-1) > TOLERANCE]

    @cached_property
    def ordered(self) -> "Grid":
        latitude = np.array(self.latitude)[self.row_order]
        longitude = _wrap_longitude(self.longitude)[self.column_order]
        return Grid(tuple(latitude.tolist()), tuple(longitude.tolist()))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.latitude), len(self.longitude)

    @cached_property
    def stored_shape(self) -> tuple[int, int]:
        """The shape of a field as it is read. That of a reduced grid is one row of all its points."""
        return (1, sum(count for count, _ in self.rows)) if self.rows else self.shape

    def matches(self, other: "Grid") -> bool:
        """Return whether `other` has the same points, in any order."""
        a, b = self.ordered, other.ordered
        if [count for count, _ in self.rows] != [count for count, _ in other.rows]:
            return False
        points = a.latitude + a.longitude, b.latitude + b.longitude
        return a.shape == b.shape and np.allclose(*points, rtol=0, atol=TOLERANCE)

    def find_band_in(self, other: "Grid") -> slice | None:
        """Return the ordered rows of `other` that have exactly this grid's points, or None."""
        rows = other.ordered.latitude
        first = int(np.abs(np.array(rows) - self.ordered.latitude[0]).argmin())
        band = slice(first, first + self.ordered.shape[0])
        return band if self.ordered.matches(Grid(rows[band], other.longitude)) else None

    def __str__(self) -> str:
        return "{1}x{0}".format(*self.ordered.shape) + " (reduced)" * bool(self.rows)


@lru_cache(16)
def _intern_grid(grid: Grid) -> Grid:
    """Return an earlier equal `grid` with its cached properties: an archive's many files share one."""
    return grid


def _wrap_longitude(longitude: tuple[float, ...]) -> np.ndarray:
    return ((np.array(longitude) + TOLERANCE) % 360 - TOLERANCE).clip(0).round(6)


def _compute_step_ratios(steps: np.ndarray, pad_mode: Literal["reflect", "wrap"]) -> np.ndarray:
    padded = np.pad(steps, 1, pad_mode)
    return steps / np.maximum(padded[:-2], padded[2:]).clip(np.quantile(steps, 0.5, method="lower"))


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Return contiguous `indices` as a slice, which every backend reads faster."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (np.diff(indices) == 1).all() else indices
