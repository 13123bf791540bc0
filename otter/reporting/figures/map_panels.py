"""Rows of global maps of one channel: a forecast, the truth and their difference, on shared colour scales."""

from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D, AffineDeltaTransform

from otter.config.variables import GRAVITY
from otter.core.task import Channel
from otter.evaluation.layout import compute_row_areas
from otter.reporting.figures import projection
from otter.reporting.figures.layout import WIDTH_INCHES
from otter.reporting.figures.style import DARK
from otter.reporting.figures.text import escape_label, format_units

# Lengths are in the projection's units. The legend contains the colour bars and their labels.
COLUMN_STEP, ROW_STEP, LEGEND_HEIGHT = projection.WIDTH + 0.95, projection.HEIGHT + 0.42, 1.4
COLOUR_COUNT = 25  # few colours keep the files small
MAX_ERROR_RATIO = 3  # of the difference scale to the best row's errors, which an unstable forecast would hide
MAX_CENTRED_LENGTH, MAX_TITLE_LENGTH = 38, 54  # in characters


class DisplayUnits(NamedTuple):
    name: str
    scale: float = 1
    offset: float = 0

    def convert(self, field: np.ndarray) -> np.ndarray:
        """Return `field` in these units, with NaN for each value that is not finite."""
        return np.where(np.isfinite(field), field.astype(float) * self.scale + self.offset, np.nan)


DISPLAY_UNITS = {
    "K": DisplayUnits("°C", 1, -273.15),
    "Pa": DisplayUnits("hPa", 0.01),
    "kg kg**-1": DisplayUnits("g/kg", 1000),
    "m s**-1": DisplayUnits("m/s"),
    "s**-1": DisplayUnits("10⁻⁵ s⁻¹", 1e5),
}


def get_display_units(channel: Channel) -> DisplayUnits:
    if channel.variable == "geopotential":
        return DisplayUnits("m", 1 / GRAVITY)
    return DISPLAY_UNITS.get(channel.units, DisplayUnits(format_units(channel.units)))


class MapRow(NamedTuple):
    title: str
    forecast: np.ndarray  # (H, W), in the channel's units
    truth: np.ndarray
    truth_title: str = "Truth"


class MapGrid(NamedTuple):
    latitude: Sequence[float]
    longitude: Sequence[float]
    land: np.ndarray  # (1, H, W), or (0, H, W) without a land-sea mask


def compute_height_inches(row_count: int) -> float:
    """Return the height of the axes of `row_count` rows, if they are as wide as the page."""
    return float((row_count * ROW_STEP + LEGEND_HEIGHT) * (WIDTH_INCHES - 0.12) / (3 * COLUMN_STEP))


def _create_scale(colours: str, low: float, high: float) -> ScalarMappable:
    colour_map = mpl.colormaps[colours].resampled(COLOUR_COUNT).with_extremes(bad=".8")
    return ScalarMappable(Normalize(low, high) if low < high else Normalize(low - 1, high + 1), colour_map)


def _compute_percentile(values: np.ndarray, percent: float) -> float:
    """Return the percentile of the finite `values`, or 0 if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.percentile(finite, percent)) if finite.size else 0


def _create_scales(channel: Channel, truths: np.ndarray, errors: np.ndarray) -> list[ScalarMappable]:
    """Return the scales of the values and of the differences."""
    low, high = (_compute_percentile(truths, percent) for percent in (0.5, 99.5))
    if channel.units.endswith("s**-1") and low < 0 < high:  # such as a wind component
        low, high = -max(-low, high), max(-low, high)
    limits = [limit for error in errors if (limit := _compute_percentile(np.abs(error), 99.5))] or [0]
    limit = min(max(limits), MAX_ERROR_RATIO * min(limits))
    return [_create_scale("coolwarm", low, high), _create_scale("RdBu_r", -limit, limit)]


def _add_title(axes: Axes, title: str, x: float, y: float) -> None:
    """Write `title` above the panel centred at (`x`, `y`). A long one extends to the right."""
    if len(title) > MAX_TITLE_LENGTH:  # the end names the member
        title = f"{title[: MAX_TITLE_LENGTH - 16]}…{title[-15:]}"
    alignment, offset = ("left", COLUMN_STEP / 2) if len(title) > MAX_CENTRED_LENGTH else ("center", 0)
    position = x - offset, y + projection.HEIGHT / 2 + 0.03
    axes.annotate(escape_label(title), position, ha=alignment, va="bottom", size=7, in_layout=False)


def draw_map_rows(axes: Axes, grid: MapGrid, channel: Channel, label: str, rows: Sequence[MapRow]) -> None:
    """Draw `rows` of `channel`, named `label`. All are in one `axes`, so a PDF file stores the lines once."""
    units, cells = get_display_units(channel), projection.find_pixel_cells(grid.latitude, grid.longitude)
    forecasts, truths = units.convert(np.array([[row.forecast, row.truth] for row in rows])).swapaxes(0, 1)
    errors, outline = forecasts - truths, projection.create_outline()
    rmses = np.sqrt(np.average(np.square(errors).mean(2), 1, compute_row_areas(np.array(grid.latitude))))
    (value_scale, error_scale), centres = _create_scales(channel, truths, errors), []
    for index, (row, rmse) in enumerate(zip(rows, rmses)):
        rmse_text = f"RMSE {float(f'{rmse:.3g}'):g} {units.name}" if np.isfinite(rmse) else "not finite"
        titles = row.title, row.truth_title, f"Difference: {rmse_text}"
        panels = zip(titles, (forecasts, truths, errors), (value_scale, value_scale, error_scale))
        for column, (title, fields, scale) in enumerate(panels):
            x, y = (column + 0.5) * COLUMN_STEP, projection.HEIGHT / 2 - (index + 1) * ROW_STEP
            centres.append((x, y))
            left, bottom = x - projection.WIDTH / 2, y - projection.HEIGHT / 2
            pixels = scale.to_rgba(fields[index], bytes=True).reshape(-1, 4)[cells]
            extent = left, left + projection.WIDTH, bottom, bottom + projection.HEIGHT
            image = axes.imshow(pixels, extent=extent, origin="lower", interpolation="none")
            image.set_clip_path(outline, Affine2D().translate(x, y) + axes.transData)
            _add_title(axes, title, x, y)
    coastlines = [projection.create_coastlines(land, grid.latitude, grid.longitude) for land in grid.land]
    for path in (outline, *coastlines):
        lines = PathCollection([path], offsets=centres, offset_transform=axes.transData, linewidths=0.3)
        lines.set(
            transform=AffineDeltaTransform(axes.transData),  # type: ignore[arg-type]
            facecolor="none",
            edgecolor=DARK,
            joinstyle="round",
        )
        axes.add_collection(lines, autolim=False)
    bottom = -len(rows) * ROW_STEP
    bars = ((value_scale, label, 0.4, 1.2), (error_scale, "Forecast minus truth", 2.05, 0.9))
    for scale, name, left, width in bars:
        bounds = left * COLUMN_STEP, bottom - 0.4, width * COLUMN_STEP, 0.2
        bar_axes = axes.inset_axes(bounds, transform=axes.transData)
        bar = axes.figure.colorbar(scale, bar_axes, orientation="horizontal", extend="both")
        bar.locator = MaxNLocator(6, steps=[1, 2, 5, 10])
        bar_axes.tick_params(length=2, width=0.5)
        bar_axes.spines["outline"].set_linewidth(0.3)
        bar.set_label(f"{escape_label(name.replace('_', ' '))} ({units.name})", labelpad=2)
        bar_axes.set_in_layout(False)
    axes.set(xlim=(0, 3 * COLUMN_STEP), ylim=(bottom - LEGEND_HEIGHT, 0))
    axes.set_axis_off()
