"""Plots of a forecast: a map, an animation and a plume. Each reads only the data that it draws."""

import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from PIL import Image

from otter.core.task import Channel
from otter.data.io.catalogue import Catalogue, format_time
from otter.data.io.forecasts import StoredForecast
from otter.data.io.grid import Grid
from otter.data.io.reader import Reader
from otter.data.io.writer import check_output_path
from otter.data.prepare import selection
from otter.inference.request import Lead, Location, parse_lead_hours, select_channels
from otter.reporting.figures.layout import create_figure
from otter.reporting.figures.style import BLUE, DARK, RED, Style
from otter.reporting.figures.text import escape_label, format_units
from otter.runtime.errors import OtterError
from otter.runtime.files import write_atomically
from otter.runtime.temporary import create_temporary_directory

IMAGE_SUFFIXES = (".png", ".pdf", ".svg")
PREFERRED_VARIABLES = ("2m_temperature", "mean_sea_level_pressure", "geopotential")
MAX_FRAME_COUNT, ANIMATION_DPI = 120, 120
GIF_OPTIONS: Style = {"duration": 200, "loop": 0, "optimize": False}  # duration: milliseconds per frame


@dataclass(frozen=True)
class _Field:
    """One channel of a forecast's last start, not yet read."""

    forecast: StoredForecast
    catalogue: Catalogue
    channel: Channel
    grid: Grid
    label: str
    caption: str
    simulated: bool

    @property
    def hours(self) -> np.ndarray:
        return self.forecast.lead_hours

    @property
    def times(self) -> np.ndarray:
        return np.asarray(self.forecast.starts[0] + self.forecast.leads)

    def read_members(self, lead_index: int) -> np.ndarray:
        """Return the (M, H, W) values at `lead_index`."""
        block = self.forecast.read([self.channel], np.array([0]), np.array([lead_index]), self.grid)
        return block.values[0, 0, :, 0]

    def create_figure(self, height: float) -> Figure:
        figure = create_figure(height)
        style: Style = {"color": RED, "weight": "bold"} if self.simulated else {"color": DARK}
        figure.supxlabel(escape_label(textwrap.fill(self.caption, 115, max_lines=3)), size=6.5, **style)
        return figure


@contextmanager
def _open_field(
    forecast: xr.Dataset | Location, variable: str | None, level: int | None, member: int | None
) -> Iterator[_Field]:
    """Open one channel of the last start of `forecast`. `level` defaults to the nearest to 500 hPa."""
    with create_temporary_directory() as download_directory:
        reader = Reader.from_inputs(forecast, download_directory)
        catalogue = reader.scan(ensemble=True, any_field=True)
        start = StoredForecast(reader, catalogue, member).starts[-1]
        stored = StoredForecast(reader, catalogue, member, start)
        if variable is None:
            matches = [c.variable for c in stored.channels if c.level or not level]
            default = matches[0] if matches else stored.channels[0].variable
            variable = next((name for name in PREFERRED_VARIABLES if name in matches), default)
        indices = select_channels(stored.channels, variable, level, "The forecast")
        channel = min((stored.channels[i] for i in indices), key=lambda c: abs((c.level or 0) - 500))
        part = next(part for part in stored.parts if part.variable == channel.variable)
        attributes = reader.read_attributes(part.file)
        simulated = attributes.get("simulated") == "true"
        sentences = [
            "SIMULATED DATA" * simulated,
            f"Forecast from {format_time(start)} UTC" + f", member {member}" * (member is not None),
            part.note,
            attributes.get("acknowledgement", ""),
            f"Model: {attributes['runs']}" if "runs" in attributes else "",
        ]
        name = channel.variable.replace("_", " ") + f" at {channel.level} hPa" * bool(channel.level)
        units = f" ({format_units(channel.units)})" if channel.units else ""
        label = escape_label(name[0].upper() + name[1:]) + units
        caption = ". ".join(filter(None, sentences)) + "."
        yield _Field(stored, catalogue, channel, part.grid.ordered, label, caption, simulated)


def _read_land_mask(field: _Field, coasts: Location | xr.Dataset | None) -> tuple[Grid, np.ndarray] | None:
    with create_temporary_directory() as download_directory:
        reader, catalogue = field.forecast.reader, field.catalogue
        if coasts is not None:
            reader = Reader.from_inputs(coasts, download_directory)
            catalogue = reader.scan(ensemble=True, any_field=True)
            selection.select_channels(catalogue, ["land_sea_mask"], None)
        grid = next((part.grid.ordered for part in catalogue.parts if part.variable == "land_sea_mask"), None)
        if grid is None:
            return None
        return (grid, reader.read_static(catalogue.parts, ["land_sea_mask"], grid).values[0, 0])


def _centre_longitudes(grid: Grid, plane: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return longitude, latitude and `plane`, centred on 0°E. A global field is padded across 180°E."""
    longitude = (np.array(grid.longitude) + 180) % 360 - 180
    rows, columns = np.argsort(grid.latitude), np.argsort(longitude)
    east = longitude[columns]
    if len(east) > 1 and east[0] + 360 - east[-1] < 1.5 * np.diff(east).max():
        east, columns = np.r_[east[-1] - 360, east, east[0] + 360], np.r_[columns[-1], columns, columns[0]]
    return east, np.array(grid.latitude)[rows], plane[np.ix_(rows, columns)]


def _draw_map(
    field: _Field, coasts: Location | xr.Dataset | None, scale_leads: list[int]
) -> tuple[Figure, Callable[[int], None]]:
    """Return the figure, whose colours span the lead indices `scale_leads`, and a function to show a lead."""

    def read_planes(lead: int) -> list[np.ndarray]:
        members = field.read_members(lead).astype(float)
        return [members.mean(0), members.std(0, ddof=1)] if len(members) > 1 else [members[0]]

    samples = np.array([read_planes(lead) for lead in scale_leads])
    grid, land = field.grid, _read_land_mask(field, coasts)
    if np.isnan(samples).all():
        raise OtterError(f"The forecast holds only NaN for: {field.label}.")
    count = samples.shape[1]
    titles = [f"Mean of {len(field.forecast.members)} members", "Standard deviation"] if count > 1 else [""]
    figure, meshes = field.create_figure(3.1 * count + 0.65), []
    for index, (axes, title) in enumerate(zip(figure.subplots(count, squeeze=False)[:, 0], titles)):
        low, high = np.nanpercentile(samples[:, index], [0.2, 99.8])
        scale: Style = {"cmap": "rocket_r" if index else "viridis", "vmin": 0 if index else low}
        mesh_data = _centre_longitudes(grid, samples[0, index])
        meshes.append(axes.pcolormesh(*mesh_data, vmax=high, rasterized=True, **scale))
        if land and land[1].min() < 0.5 < land[1].max():
            axes.contour(*_centre_longitudes(*land), [0.5], colors="black", linewidths=0.4)
        axes.set(xlabel="Longitude (°E)", xlim=(-180, 180), xticks=range(-180, 181, 60), title=title)
        axes.set(ylabel="Latitude (°N)", ylim=(-90, 90), yticks=range(-90, 91, 30))
        axes.grid(False)
        axes.label_outer()
        figure.colorbar(meshes[-1], ax=axes, label=field.label, pad=0.02, extend="max" if index else "both")
    heading = figure.suptitle("", size=9)

    def show_lead(lead: int) -> None:
        for mesh, plane in zip(meshes, read_planes(lead)):
            mesh.set_array(_centre_longitudes(grid, plane)[2])
        heading.set_text(f"{format_time(field.times[lead])} UTC, {field.hours[lead]:+g} h")

    show_lead(scale_leads[0])
    return figure, show_lead


def _validate_output(out: Location | None, suffixes: tuple[str, ...], overwrite: bool) -> Path | None:
    if out is not None:
        check_output_path(Path(out).expanduser(), suffixes, overwrite)
    return None if out is None else Path(out).expanduser()


def _save_figure(figure: Figure, target: Path | None) -> Figure:
    if target:
        with write_atomically(target) as temporary_path:
            figure.savefig(temporary_path)
    return figure


@mpl.rc_context()
def plot_map(
    forecast: xr.Dataset | Location,
    variable: str | None = None,
    level: int | None = None,
    lead: Lead | None = None,
    *,
    member: int | None = None,
    coasts: Location | xr.Dataset | None = None,
    out: Location | None = None,
    overwrite: bool = False,
) -> Figure:
    """Plot one field at `lead` (default: the last). An ensemble shows its mean and spread, or `member`."""
    target = _validate_output(out, IMAGE_SUFFIXES, overwrite)
    with _open_field(forecast, variable, level, member) as field:
        hours = field.hours.max() if lead is None else parse_lead_hours(lead)
        if hours not in field.hours:
            nearest = field.hours[np.abs(field.hours - hours).argmin()]
            raise OtterError(f"The forecast has no lead of {hours:g} h. The nearest is {nearest:g}h.")
        return _save_figure(_draw_map(field, coasts, [field.hours.tolist().index(hours)])[0], target)


@mpl.rc_context()
def animate(
    forecast: xr.Dataset | Location,
    variable: str | None = None,
    level: int | None = None,
    *,
    out: Location,
    member: int | None = None,
    coasts: Location | xr.Dataset | None = None,
    overwrite: bool = False,
) -> None:
    """Write each lead's map to a GIF, on one colour scale. More than 120 leads are subsampled."""
    target = _validate_output(out, (".gif",), overwrite)
    assert target
    with _open_field(forecast, variable, level, member) as field:
        _write_animation(field, coasts, target)


def _write_animation(field: _Field, coasts: Location | xr.Dataset | None, target: Path) -> None:
    leads = np.argsort(field.hours)[:: -(-len(field.hours) // MAX_FRAME_COUNT)].tolist()
    figure, show_lead = _draw_map(field, coasts, [leads[0], leads[len(leads) // 2], leads[-1]])
    figure.set_dpi(ANIMATION_DPI)
    canvas = FigureCanvasAgg(figure)

    def render_frame(lead: int) -> Image.Image:
        show_lead(lead)
        canvas.draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

    # A fixed layout and palette avoid flicker, and are computed only once.
    palette = render_frame(leads[-1]).quantize()
    figure.set_layout_engine("none")
    frames = (render_frame(lead).quantize(palette=palette, dither=Image.Dither.NONE) for lead in leads)
    with write_atomically(target) as temporary_path:
        next(frames).save(temporary_path, save_all=True, append_images=frames, **GIF_OPTIONS)


@mpl.rc_context()
def plot_plume(
    forecast: xr.Dataset | Location,
    latitude: float,
    longitude: float,
    variable: str | None = None,
    level: int | None = None,
    *,
    out: Location | None = None,
    overwrite: bool = False,
) -> Figure:
    """Plot every member against time, at the grid point nearest to `latitude` (°N) and `longitude` (°E)."""
    if not (-90 <= latitude <= 90 and -360 <= longitude <= 360):
        raise OtterError(f"Latitude {latitude:g} must be within ±90, longitude {longitude:g} within ±360.")
    target = _validate_output(out, IMAGE_SUFFIXES, overwrite)
    with _open_field(forecast, variable, level, None) as field:
        north, east = np.array(field.grid.latitude), np.array(field.grid.longitude)
        row, column = np.abs(north - latitude).argmin(), np.abs((east - longitude + 180) % 360 - 180).argmin()
        leads = range(len(field.hours))
        members = np.stack([field.read_members(lead)[:, row, column].copy() for lead in leads], 1)
    figure = field.create_figure(3.2)
    axes = figure.add_subplot()
    if len(members) > 1:
        band = np.percentile(members, [10, 90], 0)
        axes.fill_between(field.times, *band, color=BLUE, alpha=0.15, lw=0, label="10 to 90 %")
        lines = axes.plot(field.times, members.T, color=BLUE, lw=0.5, alpha=0.6)
        lines[0].set_label(f"{len(members)} members")
    label = "Mean" if len(members) > 1 else "Forecast"
    axes.plot(field.times, members.mean(0), ".-", color=DARK, label=label)
    axes.legend(frameon=False)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.ticklabel_format(axis="y", useOffset=False)
    point = f"{north[row]:.5g}°N, {(east[column] + 180) % 360 - 180:.5g}°E"
    title = f"At {point}, the grid point nearest to {latitude:g}°N, {longitude:g}°E"
    axes.set(title=title, xlabel="Valid time (UTC)", ylabel=field.label)
    return _save_figure(figure, target)
