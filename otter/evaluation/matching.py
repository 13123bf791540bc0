"""Match a stored forecast with its truth and climatology: channels, units, grid and times."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from otter.config.variables import VARIABLES, find_unit_conversion, find_variable
from otter.core.task import Channel
from otter.data.io import catalogue
from otter.data.io.catalogue import Catalogue, Part, describe_contents, format_time, group_parts_by_channel
from otter.data.io.forecasts import StoredForecast
from otter.data.io.grid import Grid
from otter.data.io.reader import Reader
from otter.data.io.times import compute_cycle_times
from otter.evaluation.diagnostics import format_names
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)
# Names of sums and extremes, whose files do not always mark them as such.
_PERIOD_NAMES = re.compile(
    r"tp|cp|lsp|sf|apcp|s[st]rd?|tisr|m[xn]2t|tasm(ax|in)|(total_)?precipitation(_amount)?", re.IGNORECASE
)


def open_forecast(
    reader: Reader, member: int | None, start: np.datetime64 | None = None, hint: str = ""
) -> StoredForecast:
    """Open the forecast in `reader` and warn of skipped fields. `hint` ends each warning about its times."""
    contents = reader.scan(ensemble=True, any_field=True, start=start)
    forecast = StoredForecast(reader, contents, member, start)
    for description in catalogue.describe_skipped_fields(contents):
        logger.warning(f"In the forecast, {description}.")
    if files := format_names(forecast.files_without_leads):
        logger.warning(f"Skipping forecast files that have no lead: {files}.")
    for note in sorted({part.note for part in forecast.parts if part.note}):
        logger.warning(f"{note}.{hint}")
    return forecast


class Reference:
    """A truth or a climatology: fields indexed by valid time."""

    def __init__(self, reader: Reader, contents: Catalogue) -> None:
        self.reader, self.contents = reader, contents
        self.parts = [part for part in contents.parts if not part.static]
        if not self.parts:
            raise OtterError(f"{reader} has no field to score against. {describe_contents(contents)}")
        self.cycle = self.parts[0].cycle
        if any(part.cycle != self.cycle for part in self.parts):
            raise OtterError(f"The fields of {reader} do not all have the same day and hour axes.")

    @classmethod
    def open_truth(cls, reader: Reader, member: int | None) -> "Reference":
        """Open only the analyses in `reader`: a difference from another forecast is not a forecast error."""
        contents = reader.scan(member, option="--truth-member", any_field=True, analyses=True)
        masks = [
            (p, (p.entries["rank"] < catalogue.ANALYSIS_RANK_LIMIT) & (not p.is_otter))
            for p in contents.parts
        ]
        parts = tuple(replace(part, entries=part.entries[mask]) for part, mask in masks if mask.any())
        if files := format_names(sorted({part.file for part, mask in masks if not mask.all()})):
            if all(part.static for part in parts):
                raise OtterError(f"{reader} is a forecast, and a forecast is never truth. Give analyses.")
            logger.warning(f"The forecast steps in {files} are excluded from the truth.")
        return cls(reader, replace(contents, parts=parts))

    def select_channels(self, channels: Sequence[Channel]) -> None:
        """Keep only the parts that hold `channels`, converted to the units of `channels`."""
        if missing := format_names(c.name for c in find_missing_channels(self.parts, channels)):
            raise OtterError(f"{self.reader} has no {missing}. {describe_contents(self.contents)}")
        groups = group_parts_by_channel(self.parts, channels)
        channel_by_part = {part: channel for channel, parts in groups.items() for part in parts}
        self.parts = [self._convert_units(part, channel) for part, channel in channel_by_part.items()]
        self.times = np.unique(np.concatenate([part.entries["time"] for part in self.parts]))

    def _convert_units(self, part: Part, channel: Channel) -> Part:
        if part.variable in VARIABLES or not channel.units:
            return part
        if (factors := find_unit_conversion(channel.units, part.units)) is None:
            units = f"{channel.units} in the forecast and in {part.units} in {self.reader}"
            raise OtterError(f"{channel.name} is in {units}. Convert one of them.")
        return replace(part, scale=factors[0], offset=factors[1])

    def map_to_cycle(self, valid_times: np.ndarray) -> np.ndarray:
        """Return the time under which this climatology stores each of `valid_times`."""
        years, days = valid_times.astype("M8[Y]"), valid_times.astype("M8[D]")
        labels = {
            "month": (valid_times.astype("M8[M]") - years).astype(int) + 1,
            "dayofyear": (days - years).astype(int) + 1,
            "hour": (valid_times.astype("M8[h]") - days).astype(int),
        }
        times = np.broadcast_to(compute_cycle_times({axis: labels[axis] for axis in self.cycle}), days.shape)
        for index in np.flatnonzero(~np.isin(times, self.times)):
            entry = ", ".join(f"{axis} {labels[axis][index]}" for axis in self.cycle)
            raise OtterError(f"{self.reader} has no entry for {format_time(valid_times[index])}: {entry}.")
        return times


def find_missing_channels(parts: Sequence[Part], channels: Sequence[Channel]) -> list[Channel]:
    return [channel for channel, group in group_parts_by_channel(parts, channels).items() if not group]


def _is_name_of(name: str, channel: Channel) -> bool:
    variable = find_variable(name)
    return channel.variable == (variable.name if variable else name)


def find_common_channels(forecast: StoredForecast, truth: Reference) -> list[Channel]:
    missing = find_missing_channels(truth.parts, forecast.channels)
    names = format_names(channel.name for channel in missing)
    if not (channels := [channel for channel in forecast.channels if channel not in missing]):
        fields = (
            Channel(variable=p.variable, level=n, units="") for p in truth.parts for n in p.levels if n != 0
        )
        others = format_names(dict.fromkeys(channel.name for channel in fields))
        reasons = catalogue.describe_skipped_fields(truth.contents)[:3]
        skipped = "".join(f"\n  In the truth, {reason}." for reason in reasons)
        raise OtterError(
            f"No variable and level is in both the forecast ({names}) and the truth ({others}).{skipped}"
        )
    if missing:
        logger.warning(f"The truth is missing {names}, so they are not scored.")
    if names := format_names(c.name for c in channels if _PERIOD_NAMES.fullmatch(c.variable)):
        logger.warning(f"The files do not state the period of {names}, which must be the same in both.")
    for item in truth.contents.skipped:
        if item.reason and any(_is_name_of(item.name, channel) for channel in forecast.channels):
            logger.warning(f"In the truth, skipped {item}.")
    return channels


def find_common_grid(parts: Sequence[Part], name: str | None) -> Grid:
    """Return the grid `name`, or else the grid common to all `parts`, some of which may have extra rows."""
    files = {part.grid.ordered: part.file for part in reversed(parts)}
    if name:
        target = Grid.from_name(name)
        for grid, file in files.items():
            grid.check_global(file)
            if np.less(np.add(grid.shape, (1, 0)), target.shape).any():
                logger.warning(f"{file} ({grid}) is coarser than {target}, so its fields are upsampled.")
        return target
    target = min((part.grid.ordered for part in parts), key=lambda grid: grid.shape)
    reduced = next((part for part in parts if part.grid.rows), None)
    if reduced and (other := next((part for part in parts if not part.grid.matches(reduced.grid)), None)):
        raise OtterError(
            f"{reduced.file} ({reduced.grid}) and {other.file} ({other.grid}) are on different grids. "
            "Give --grid to regrid both, as in --grid 240x121."
        )
    for grid, file in files.items():
        if target.find_band_in(grid) is None:
            width, height = target.shape[1], min(target.shape[0] | 1, target.shape[1])
            fix = f"Give --grid to regrid both, as in --grid {width}x{height}."
            if not (target.is_global and grid.is_global):
                fix = "Only global grids can be regridded, so crop both to the same points."
            raise OtterError(f"{files[target]} ({target}) and {file} ({grid}) are on different grids. {fix}")
    if target.shape[0] < 2:
        raise OtterError(f"{files[target]}: area weights need two latitudes or more.")
    if any(grid.shape != target.shape for grid in files):
        south, north = target.latitude[0], target.latitude[-1]
        logger.warning(f"Scoring only latitudes {south:g} to {north:g}, as in {files[target]}.")
    return target
