"""The axes of a set of scores, and the weights of its regions."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from otter.config.record import Record
from otter.config.regions import Box, Region
from otter.core.task import Channel
from otter.data.io.grid import Grid
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)
PART_FORMAT = SCORES_FORMAT = 1
METADATA_FILE = "about.json"  # a part's record of what was scored, and its provenance
MARGIN = 1e-4  # in degrees; includes a row at 20 whose float32 coordinate is 20.000002
BRIER = ("brier", "debiased_brier")


class Layout(Record):
    channels: tuple[Channel, ...]
    latitude: tuple[float, ...]  # ascending
    longitude: tuple[float, ...]
    regions: dict[str, Region]
    lead_hours: tuple[float, ...]
    spectrum_hours: tuple[float, ...]
    members: int
    anomalies: bool  # whether there is a climatology
    flat: bool = False  # whether all cells have the same area
    quantiles: tuple[float, ...] = ()  # of the Brier score's thresholds

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of the area means stored for each start. Errors are those of the ensemble mean."""
        anomalies = ("anomaly_product", "forecast_anomaly", "truth_anomaly") if self.anomalies else ()
        ensemble = ("crps", "variance") if self.members > 1 else ()
        return "error", "absolute_error", "squared_error", *anomalies, *ensemble, *self.brier_names

    @property
    def brier_names(self) -> tuple[str, ...]:
        return tuple(f"{name}_{quantile!r}" for quantile in self.quantiles for name in BRIER)

    @property
    def boxes(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """The row and column indices of each region with longitude bounds, by region index."""
        return {
            index: (np.flatnonzero(rows), np.flatnonzero(columns))
            for index, region in enumerate(self.regions.values())
            if Box.from_region(region).longitude
            for rows, columns in [compute_region_masks(region, self.latitude, self.longitude)]
        }

    def compute_weights(self) -> np.ndarray:
        """Return each row's fraction of each region's area, (H, R)."""
        latitude = np.array(self.latitude)
        rows = np.ones(len(latitude)) if self.flat else compute_row_areas(latitude)
        masks = [compute_region_masks(region, self.latitude, ())[0] for region in self.regions.values()]
        area = np.stack([rows * mask for mask in masks], 1)
        return area / area.sum(0)


def select_headline(channels: Sequence[Channel], requested: Mapping[str, str | None]) -> dict[str, int]:
    """Map each `requested` label to its index in `channels`. If none matches, pick up to nine evenly."""
    names = [channel.name for channel in channels]
    matches = {label: names.index(name) for label, name in requested.items() if name in names}
    return matches or {names[index]: index for index in range(0, len(names), -(-len(names) // 9))}


def compute_row_areas(latitude: np.ndarray) -> np.ndarray:
    """Return sin(upper edge) - sin(lower edge). An outer row extends to a pole less than one step away."""
    south, north = latitude[1] - latitude[0], latitude[-1] - latitude[-2]
    first = -90 if latitude[0] - south < -90 + 1e-3 else latitude[0] - south / 2
    last = 90 if latitude[-1] + north > 90 - 1e-3 else latitude[-1] + north / 2
    return np.diff(np.sin(np.deg2rad([first, *(latitude[1:] + latitude[:-1]) / 2, last])))


def find_nearest_leads(hours: np.ndarray, requested: Iterable[float]) -> tuple[float, ...]:
    return tuple(sorted({hours[np.abs(hours - value).argmin()] for value in requested}))


def select_regions(
    grid: Grid, regions: Mapping[str, Region], required: Collection[str] = ()
) -> dict[str, Region]:
    """Return the `regions` that contain a point of `grid`. Raise for an empty box or `required` region."""
    selected = {}
    for name, region in regions.items():
        rows, columns = compute_region_masks(region, grid.latitude, grid.longitude)
        if rows.any() and columns.any():
            selected[name] = region
            continue
        axis, points = ("longitude", grid.longitude) if rows.any() else ("latitude", grid.latitude)
        extent = f"{len(points)} {axis}s run from {points[0]:g} to {points[-1]:g}"
        problem = f"The region '{name}' holds no point of the {grid} grid, whose {extent}"
        if name in required or isinstance(region, Box):
            raise OtterError(f"{problem}. Widen the region, or remove it.")
        logger.warning(f"{problem}, so it is skipped.")
    return selected


def compute_region_masks(
    region: Region, latitude: Sequence[float], longitude: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row mask and the column mask of `region`."""
    box, rows = Box.from_region(region), np.array(latitude)
    bands = [(rows >= south - MARGIN) & (rows <= north + MARGIN) for south, north in box.latitude]
    if not box.longitude:
        return np.any(bands, 0), np.ones(len(longitude), bool)
    west, east = box.longitude
    return np.any(bands, 0), (np.array(longitude) - west + MARGIN) % 360 <= (east - west) % 360 + 2 * MARGIN
