"""`otter regrid`: convert any input, block by block, to one file with WeatherBench 2's names and units."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from otter.config.dataset import Selection
from otter.config.load import validate_record
from otter.config.variables import VARIABLES, find_variable
from otter.core.task import Channel
from otter.data.io import catalogue as catalogues
from otter.data.io.catalogue import Catalogue, Part, describe_contents, format_time, group_parts_by_channel
from otter.data.io.files import FORECAST_MARKER
from otter.data.io.grid import Grid
from otter.data.io.reader import Reader, compute_block_edges
from otter.data.io.writer import PLANE, SUFFIXES, check_output_path, create_series_arrays, select_variable
from otter.data.prepare.forecast_steps import compute_lead_hours, drop_otter_forecasts
from otter.data.prepare.selection import select_channels
from otter.data.store import check_free_space
from otter.runtime.errors import OtterError
from otter.runtime.files import write_atomically
from otter.runtime.temporary import create_temporary_directory

logger = logging.getLogger(__name__)
MAX_LISTED = 10  # defects that get a warning each


def export_regridded(
    locations: Sequence[str],
    output_path: Path,
    grid_name: str,
    variables: Sequence[str] | None = None,
    levels: Sequence[int] | None = None,
    member: int | None = None,
    overwrite: bool = False,
) -> None:
    check_output_path(output_path, SUFFIXES, overwrite=True)
    selection = validate_record(Selection, {"grid": grid_name, "levels": levels or None, "member": member})
    grid = Grid.from_name(grid_name)
    with create_temporary_directory() as download_directory:
        reader = Reader.from_inputs(locations, download_directory)
        check_output_path(output_path, SUFFIXES, overwrite, list(reader.paths.values()))
        catalogue = reader.scan(member, option="--member")
        warnings = [] if variables else catalogues.describe_skipped_fields(catalogue)
        if not all(part.is_otter or part.static for part in catalogue.parts):
            catalogue = replace(catalogue, parts=tuple(drop_otter_forecasts(catalogue.parts, warnings)))
        warnings += sorted({part.note for part in catalogue.parts if part.note})
        channels = select_channels(catalogue, _resolve_variables(catalogue, variables), selection.levels)
        with write_atomically(output_path) as temporary_path:
            warnings += _write_fields(temporary_path, reader, catalogue, channels, grid)
            check_output_path(output_path, SUFFIXES, overwrite)  # another job may have finished meanwhile
    for warning in warnings:
        logger.warning("%s.", warning.removesuffix("."))
    names = dict.fromkeys(channel.variable for channel in channels)
    logger.info("Wrote %s on %s to %s", ", ".join(names), grid, output_path)


def _resolve_variables(catalogue: Catalogue, variables: Sequence[str] | None) -> list[str]:
    if unknown := [name for name in variables or () if find_variable(name) is None]:
        raise OtterError(f"There is no variable '{unknown[0]}' in the data. {describe_contents(catalogue)}")
    requested = [find_variable(name) for name in variables or ()]
    names = [n for n, v in VARIABLES.items() if (v in requested if requested else catalogue.list_levels(n))]
    if not names:
        raise OtterError(f"There is nothing to regrid. {describe_contents(catalogue)}")
    return names


def _write_fields(
    path: Path, reader: Reader, catalogue: Catalogue, channels: list[Channel], grid: Grid
) -> list[str]:
    """Write `channels`, regridded to `grid`, to `path`, and return the warnings."""
    statics = [channel.variable for channel in channels if VARIABLES[channel.variable].kind == "static"]
    channels = [channel for channel in channels if channel.variable not in statics]
    names = list(dict.fromkeys(channel.variable for channel in channels))
    parts = [part for part in catalogue.parts if part.variable in names]
    times = np.unique(np.concatenate([np.empty(0, "datetime64[s]"), *(p.entries["time"] for p in parts)]))
    levels = sorted({channel.level for channel in channels if channel.level})
    frame_bytes = 4 * len(channels) * grid.shape[0] * grid.shape[1]
    check_free_space(path.parent, len(times) * frame_bytes, "The output")

    static = reader.read_static(catalogue.parts, statics, grid, skip_nan=True)
    defects = [f"{statics[column]} {defect}" for (_, column), defect in static.defects.items()]
    unlisted_count = len(defects) - MAX_LISTED
    axes: dict[str, tuple[str, Any, dict[str, str]]] = {
        "time": ("time", times, {}),
        "level": ("level", levels, {"units": "hPa"}),
        "latitude": ("latitude", list(grid.latitude), {"units": "degrees_north"}),
        "longitude": ("longitude", list(grid.longitude), {"units": "degrees_east"}),
    }
    fields = {n: (PLANE, field, {"units": VARIABLES[n].units}) for n, field in zip(statics, static.values[0])}
    skeleton = xr.Dataset(fields, {name: axis for name, axis in axes.items() if len(axis[1])})
    skeleton, warnings = _add_lead_coordinates(skeleton, parts, channels, times)
    edges = compute_block_edges(parts, times, frame_bytes).tolist() if names else []
    with (
        create_series_arrays(path, skeleton, names, max(1, 2**22 // max(1, frame_bytes))) as arrays,
        tqdm(None, "Regridding", len(times), unit="frame", delay=2) as progress,
    ):
        blocks = (times[first:last] for first, last in pairwise(edges))
        stream = reader.read_blocks(parts, channels, blocks, grid, skip_nan=True) if parts else ()
        for (first, last), frames in zip(pairwise(edges), stream):
            for name, array in arrays.items():
                array[first:last] = select_variable(frames.values, channels, name, levels)
            unlisted_count += len(frames.defects)
            for (row, column), defect in sorted(frames.defects.items())[: max(0, MAX_LISTED - len(defects))]:
                defects.append(f"at {format_time(times[first + row])}, {channels[column].name} {defect}")
            progress.update(last - first)
    for name in names:
        missing = sorted(set(levels) - {channel.level for channel in channels if channel.variable == name})
        if VARIABLES[name].kind == "upper" and missing:
            defects.insert(0, f"{name} is NaN at {', '.join(map(str, missing))} hPa, absent from the data")
    return warnings + defects + [f"{unlisted_count} more fields have such defects"] * (unlisted_count > 0)


def _add_lead_coordinates(
    skeleton: xr.Dataset, parts: Sequence[Part], channels: Sequence[Channel], times: np.ndarray
) -> tuple[xr.Dataset, list[str]]:
    """Label a forecast as one, so that it can be scored and is never read as analyses. Add any warning."""
    if any(part.is_otter for part in parts):
        skeleton = skeleton.assign_attrs(history=f"{np.datetime64('now')}{FORECAST_MARKER}, regridded")
    if not (hours := compute_lead_hours(group_parts_by_channel(parts, channels), times)).any():
        return skeleton, []
    leads = np.floor(hours * 60 + 0.01).astype("m8[m]").astype("m8[s]")  # drops the rank's tie-break offset
    skeleton = skeleton.assign_coords(
        time=skeleton["time"].assign_attrs(standard_name="time"),
        forecast_period=("time", leads, {"standard_name": "forecast_period"}),
        forecast_reference_time=("time", times - leads, {"standard_name": "forecast_reference_time"}),
    )
    entries = np.concatenate([part.entries for part in parts])
    pairs = np.unique(np.stack([entries["time"].astype(int), entries["rank"].round(1)], 1), axis=0)
    if len(pairs) == len(times):
        return skeleton, []
    return skeleton, [
        f"of {len(pairs)} pairs of start and lead, only the shortest lead for each of the {len(times)} valid "
        "times is kept. `otter score --grid` regrids and scores them all"
    ]
