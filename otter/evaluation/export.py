"""Write a system's test forecasts as a zarr store in WeatherBench 2's layout, one lead at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from otter.config.record import compute_digest
from otter.config.report import Export
from otter.core.run_directory import read_divergence
from otter.data.io.writer import create_placeholder, create_zarr_arrays, select_variable
from otter.evaluation.driver import split_batches
from otter.evaluation.selection import select_evenly
from otter.evaluation.weatherbench import StartGroup, WeatherForecasts
from otter.runtime.errors import OtterError
from otter.runtime.files import write_atomically


def _select_subset(forecasts: WeatherForecasts, export: Export) -> tuple[np.ndarray, dict[str, list[int]]]:
    """Return the starts, and each variable's channel indices. All variables share one set of levels."""
    channels = selected = forecasts.layout.channels
    if export.channels == "headline":
        selected = tuple(channels[index] for index in forecasts.headline.values())
    levels = {channel.level for channel in selected}
    variables = {
        variable: [i for i, c in enumerate(channels) if c.variable == variable and c.level in levels]
        for variable in dict.fromkeys(channel.variable for channel in selected)
    }
    return select_evenly(forecasts.starts, export.starts), variables


class ZarrWriter:
    """Writes a zarr store incrementally. Each variable has the axes `axes`, level, longitude, latitude."""

    def __init__(
        self,
        path: Path,
        forecasts: WeatherForecasts,
        variables: Mapping[str, list[int]],
        axes: Mapping[str, Any],
        suffixes: Sequence[str] = ("",),
    ) -> None:
        layout = forecasts.layout
        self.channels, self.variables = layout.channels, list(variables)
        levels = {self.channels[index].level for indices in variables.values() for index in indices}
        self.levels = sorted(level for level in levels if level is not None)
        grid = {"longitude": list(layout.longitude), "latitude": list(layout.latitude)}
        attributes = {"system": forecasts.job.system, "simulated": str(forecasts.dataset.simulated).lower()}
        attributes["key"] = compute_digest(forecasts.job, variables, [len(axis) for axis in axes.values()])
        coordinates = {**axes, **({"level": self.levels} if self.levels else {}), **grid}
        labels, arrays = xr.Dataset(coords=coordinates, attrs=attributes), dict[str, Any]()
        for variable, indices in variables.items():
            first = self.channels[indices[0]]
            dims = [*axes, *(["level"] if first.level is not None else []), *grid]
            for suffix in suffixes:
                arrays[variable + suffix] = create_placeholder(labels, dims, {"units": first.units})
        chunks = {name: 1 for name in axes if name != "realization"}
        self.arrays = create_zarr_arrays(path, labels, arrays, chunks, compress=True)

    def write(self, index: tuple[Any, ...], fields: np.ndarray, suffix: str = "") -> None:
        """Write `fields` (..., C, H, W) at `index`. The leading axes are those that `index` does not fix."""
        for variable in self.variables:
            values = select_variable(fields, self.channels, variable, self.levels)
            self.arrays[variable + suffix][index] = values.swapaxes(-1, -2)


@torch.no_grad()
def export_forecasts(forecasts: WeatherForecasts, export: Export, batch: int, out: Path) -> None:
    for message in filter(None, map(read_divergence, forecasts.job.runs)):
        raise OtterError(f"'{forecasts.job.system}' has no forecasts to export. {message}")
    (starts, variables), layout = _select_subset(forecasts, export), forecasts.layout
    axes = {
        "time": forecasts.dataset.times[starts].astype("M8[ns]"),
        "prediction_timedelta": np.array(layout.lead_hours, int).astype("m8[h]").astype("m8[ns]"),
    } | ({"realization": np.arange(layout.members)} if layout.members > 1 else {})
    batch = forecasts.limit_batch_size(batch)
    groups = [StartGroup(group) for group in split_batches(starts, batch)]
    with write_atomically(out) as temporary_path:
        writer = ZarrWriter(temporary_path, forecasts, variables, axes)
        for group, leads in enumerate(forecasts.iterate_leads(groups)):
            for lead, (_, (state, *_)) in enumerate(leads):
                fields = state if layout.members > 1 else state[:, 0]
                writer.write((slice(group * batch, (group + 1) * batch), lead), fields.cpu().numpy())


def export_truth(forecasts: WeatherForecasts, export: Export, truth: Path, climatology: Path) -> None:
    """Write the frames at the valid times of `export` to `truth`, and their climatology to `climatology`."""
    (starts, variables), dataset = _select_subset(forecasts, export), forecasts.dataset
    steps = np.array(forecasts.layout.lead_hours, int) // dataset.task.step_hours
    frames = np.unique(starts[:, None] + steps)
    channels = [dataset.task.channels.index(channel) for channel in forecasts.layout.channels]
    times = xr.DataArray(dataset.times[frames].astype("M8[ns]"))
    hours, hour_indices = np.unique(times.dt.hour, return_inverse=True)
    days, day_indices = np.unique(times.dt.dayofyear, return_inverse=True)
    truth_writer = ZarrWriter(truth, forecasts, variables, {"time": times.values})
    readers = dict(zip(("", "_std"), (dataset.read_climatology, *forecasts.climatologies[1:])))
    writer = ZarrWriter(climatology, forecasts, variables, {"hour": hours, "dayofyear": days}, list(readers))
    for index, frame in enumerate(frames.tolist()):
        truth_writer.write((index,), dataset.read(frame, 1)[0, channels])
        for suffix, read in readers.items():
            fields = read(dataset.times[frame : frame + 1])[0, channels]
            writer.write((int(hour_indices[index]), int(day_indices[index])), fields, suffix)
