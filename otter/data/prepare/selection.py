"""Resolve the channels, grid and times of a dataset from the config and the contents of the files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from otter.config.dataset import Selection
from otter.config.record import Period
from otter.config.variables import VARIABLES
from otter.core.task import Channel, Task
from otter.data.io import catalogue as catalogues
from otter.data.io.catalogue import Catalogue, Part, describe_contents, format_time, group_parts_by_channel
from otter.data.io.grid import Grid
from otter.data.prepare import forecast_steps
from otter.runtime.errors import OtterError

FINEST_GRID, STEP_HOURS = "240x121", 6  # unless the config sets them
HOUR = np.timedelta64(1, "h")


@dataclass(frozen=True)
class DataLayout:
    task: Task
    times: np.ndarray  # datetime64[s], ascending
    parts: tuple[Part, ...]
    notes: tuple[str, ...]  # messages about the automatic choices


def select_channels(
    catalogue: Catalogue, variables: Sequence[str], levels: Sequence[int] | None
) -> list[Channel]:
    """Return the channels of `variables`. The error lists all missing fields, so one download fixes it."""
    channels, missing = [], []
    for name in variables:
        available = catalogue.list_levels(name)
        requested = levels if levels and VARIABLES[name].kind == "upper" else available
        if not available:
            missing.append(name)
        elif missing_levels := [str(level) for level in requested if level not in available]:
            missing.append(f"{name} at {', '.join(missing_levels)} hPa")
        channels += [Channel(variable=name, level=level, units=VARIABLES[name].units) for level in requested]
    if missing:
        raise OtterError(f"The data lacks {'; '.join(missing)}. {describe_contents(catalogue)}")
    return channels


def select_layout(catalogue: Catalogue, selection: Selection) -> DataLayout:
    notes: list[str] = []
    analyses = forecast_steps.drop_otter_forecasts(catalogue.parts, notes)
    if catalogue.parts and not analyses:
        raise OtterError("The data contains only otter's forecasts, which are never training data.")
    catalogue = replace(catalogue, parts=tuple(forecast_steps.drop_long_steps(analyses, notes)))
    available = [variable for variable in VARIABLES.values() if catalogue.list_levels(variable.name)]
    dynamic = [variable for variable in available if variable.kind != "static"]
    dynamic = [v for v in dynamic if v.in_paper] or [v for v in dynamic if not v.masked] or dynamic
    if not (variables := selection.variables or [v.name for v in dynamic]):
        raise OtterError(f"The data has no field to predict. {describe_contents(catalogue)}")
    if (statics := selection.statics) is None:
        statics = tuple(v.name for v in available if v.kind == "static" and v.in_paper)
    selected = select_channels(catalogue, [*variables, *statics], selection.levels)
    fields = {(channel.variable, channel.level) for channel in selected}
    channels = tuple(channel for channel in selected if channel.variable in variables)
    parts = [p for p in catalogue.parts if any((p.variable, level) in fields for level in p.levels)]
    series = [part for part in parts if part.variable in variables]

    notes += _describe_unused_fields(catalogue, fields)
    grid, groups = _select_grid(series, selection.grid, notes), group_parts_by_channel(series, channels)
    times, step = _select_times(groups, selection, notes)
    notes += forecast_steps.describe_leads(forecast_steps.compute_lead_hours(groups, times))
    notes += sorted({f"{part.note}." for part in series if part.note})
    task = Task(
        channels=channels, statics=statics, latitude=grid.latitude, longitude=grid.longitude, step_hours=step
    )
    return DataLayout(task, times, tuple(parts), tuple(notes))


def _describe_unused_fields(catalogue: Catalogue, selected: set[tuple[str, int | None]]) -> list[str]:
    """Name every field of `catalogue` that is not among the `selected` (variable, level), with the reason."""
    unlisted, masked = list[str](), list[str]()
    for name, variable in VARIABLES.items():
        levels = catalogue.list_levels(name)
        if unused := [str(level) for level in levels if (name, level) not in selected]:
            suffix = f" at {', '.join(unused)} hPa" * (len(unused) < len(levels))
            (masked if variable.masked else unlisted).append(name + suffix)
    notes = [f"In the data, and used only if the config lists them: {', '.join(unlisted)}."] * bool(unlisted)
    notes += [f"Not trained on, because they are undefined over land: {', '.join(masked)}."] * bool(masked)
    return notes + [f"S{text[1:]}." for text in catalogues.describe_skipped_fields(catalogue)]


def _select_grid(parts: Sequence[Part], name: str | None, notes: list[str]) -> Grid:
    sources = sorted({part.grid.ordered for part in parts}, key=lambda g: (g.shape, g.latitude, g.longitude))
    finest = Grid.from_name(FINEST_GRID)
    too_fine = any(size > max_size for size, max_size in zip(sources[0].shape, finest.shape))
    grid = Grid.from_name(name) if name else finest if too_fine else sources[0]
    reduced = {str(part.grid): part.grid for part in parts if part.grid.rows}
    regular = {part.grid.ordered for part in parts if not part.grid.rows}
    for source in [*(source for source in sources if source in regular), *reduced.values()]:
        if not source.matches(grid):
            coarser = " The source is the coarser, so the fields are blocky." * (source.shape < grid.shape)
            notes.append(f"Regridded conservatively from {source} to {grid}.{coarser}")
    return grid


def _format_span(times: np.ndarray) -> str:
    return f"{format_time(times[0])} to {format_time(times[-1])}"


def _restrict_to_periods(times: np.ndarray, periods: Sequence[Period]) -> np.ndarray:
    masks = [(times >= np.datetime64(p.first)) & (times <= np.datetime64(p.last)) for p in periods]
    return times[np.any(masks, axis=0)]


def _select_times(
    parts_by_channel: dict[Channel, tuple[Part, ...]], selection: Selection, notes: list[str]
) -> tuple[np.ndarray, int]:
    """Return the times from the first to the last that has every channel, and their step in hours."""
    names = {parts: channel.name for channel, parts in parts_by_channel.items()}
    listed = {name: np.concatenate([part.entries["time"] for part in parts]) for parts, name in names.items()}
    unique = {name: np.unique(times) for name, times in listed.items()}
    union = np.unique(np.concatenate(list(unique.values())))
    if not len(complete := catalogues.intersect_times(unique.values())):
        spans = {_format_span(times): name for name, times in unique.items()}
        coverage = "; ".join(f"{name} covers {span}" for span, name in spans.items())
        raise OtterError(f"No time has all the fields: {coverage}. Use fewer files or set dataset.variables.")
    if period := selection.period:
        first, last, span = np.datetime64(period.first), np.datetime64(period.last), _format_span(complete)
        complete, union = (times[(times >= first) & (times <= last)] for times in (complete, union))
        if not len(complete):
            raise OtterError(f"dataset.period ({period}) is empty: the data covers {span}.")
        if complete[0] - first > 24 * HOUR or last - complete[-1] > 24 * HOUR:
            notes.append(f"dataset.period is {period}, but the data covers only {span}.")
    if selection.subperiods:
        complete, union = (_restrict_to_periods(times, selection.subperiods) for times in (complete, union))
        if not len(complete):
            raise OtterError("dataset.subperiods has no time of the data within dataset.period.")
    if len(complete) < 2:
        raise OtterError(f"The data has a single time, {format_time(complete[0])}. Training needs a series.")

    intervals, counts = np.unique(np.diff(complete), return_counts=True)
    spacing = intervals[counts.argmax()] / HOUR
    step = selection.step_hours or (STEP_HOURS if STEP_HOURS % spacing == 0 else round(spacing))
    if not step or step % spacing:
        raise OtterError(
            f"The data has a frame every {spacing:g} h, which does not give steps of {step} h. "
            "Set dataset.step_hours to a multiple of that."
        )
    # From hourly data take 00, 06, 12 and 18 UTC, whatever the first time in the files.
    phases, counts = np.unique(complete.astype(np.int64) % (3600 * step), return_counts=True)
    phase = phases[np.argmax(counts >= counts.max() / 2)]
    complete, aligned = (t[t.astype(np.int64) % (3600 * step) == phase] for t in (complete, union))
    times = aligned[(aligned >= complete[0]) & (aligned <= complete[-1])]
    if len(aligned) < len(union):
        notes.append(f"Skipped {len(union) - len(aligned)} times between the {step}-hourly steps.")
    if len(times) < len(aligned):
        notes.append(f"Skipped {len(aligned) - len(times)} times at the ends, which have missing fields.")
    if count := max(int(np.isin(listed[n], times).sum() - np.isin(unique[n], times).sum()) for n in unique):
        notes.append(f"Duplicates in time: {count}. Each time is stored once.")
    return times, step
