"""Score a stored forecast against a stored truth, with the scorer that the trained systems use."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from otter.config.regions import Region
from otter.core.task import Channel
from otter.data.io.forecasts import StoredForecast
from otter.data.io.reader import Reader
from otter.evaluation import matching
from otter.evaluation.diagnostics import check_finite, format_names
from otter.evaluation.layout import Layout, find_nearest_leads, select_regions
from otter.evaluation.matching import Reference
from otter.evaluation.metrics import Totals, merge_parts
from otter.evaluation.pairs import Lookup, PairReader
from otter.evaluation.scorer import write_part
from otter.runtime.errors import OtterError
from otter.runtime.temporary import create_temporary_directory

logger = logging.getLogger(__name__)


def score_stored(
    inputs: Sequence[Any],
    regions: Mapping[str, Region],
    device: torch.device,
    spectrum_hours: Sequence[float] = (),
    member: int | None = None,
    skip_missing: bool = False,
    grid_name: str | None = None,
    truth_member: int | None = None,
    start: np.datetime64 | None = None,
    required_regions: Sequence[str] = (),
    quantiles: Sequence[float] = (),
) -> Totals:
    """Score `inputs`: a forecast, a truth, and a climatology or None, as `Reader.from_inputs` takes them."""
    with create_temporary_directory() as directory:
        forecast_reader, truth_reader, climatology = (
            None if files is None else Reader.from_inputs(files, directory / "downloads", crop=not grid_name)
            for files in inputs
        )
        if not (forecast_reader and truth_reader):
            raise OtterError("Both forecast and truth are required.")
        forecast = matching.open_forecast(forecast_reader, member, start, " For another step, give --start.")
        references = {"truth": Reference.open_truth(truth_reader, truth_member)}
        channels = matching.find_common_channels(forecast, references["truth"])
        if climatology:
            catalogue = climatology.scan(any_field=True, climatology=True)
            references["climatology"] = Reference(climatology, catalogue)
            if quantiles and len(forecast.members) > 1:
                references |= _open_deviation(climatology, channels)
        for reference in references.values():
            reference.select_channels(channels)
        variables = {channel.variable for channel in channels}
        parts = [*forecast.parts, *(part for reference in references.values() for part in reference.parts)]
        grid = matching.find_common_grid([part for part in parts if part.variable in variables], grid_name)
        starts = _find_covered_starts(forecast, references["truth"], skip_missing)
        valid_times = (forecast.starts[:, None] + forecast.leads)[starts][forecast.present[starts]]
        lookups = {}
        for kind, reference in references.items():
            parts = [replace(part, offset=0) if kind == "deviation" else part for part in reference.parts]
            read = reference.reader.create_series_reader(parts, channels, grid)
            lookups[kind] = Lookup(read) if kind == "truth" else Lookup(read, reference.map_to_cycle)
            lookups[kind].map_times(valid_times)  # raises for a missing day before any scoring
        if not forecast.present.all():
            count = f"{forecast.present.sum()} of the {forecast.present.size}"
            logger.warning(f"The forecast has {count} (start, lead) pairs, so the starts differ by lead.")
        layout = Layout(
            channels=tuple(channels),
            latitude=grid.latitude,
            longitude=grid.longitude,
            regions=select_regions(grid, regions, required_regions),
            lead_hours=tuple(forecast.lead_hours),
            spectrum_hours=find_nearest_leads(forecast.lead_hours, spectrum_hours),
            members=len(forecast.members),
            anomalies="climatology" in references,
            quantiles=tuple(quantiles) if "deviation" in references else (),
        )
        remedy = None if skip_missing else "Give --skip-missing to exclude such fields from the means."
        pairs = PairReader(forecast, channels, np.arange(len(forecast.leads)), grid, lookups, remedy)
        groups = np.split(starts, range(pairs.batch_size, len(starts), pairs.batch_size))
        write_part(directory, layout, forecast.starts[starts], pairs.iterate_batches(groups, device), device)
        totals = merge_parts([directory], skip_missing=True)
        check_finite(totals, [directory], forecast.present[starts], remedy)
    return totals


def _open_deviation(climatology: Reader, channels: Sequence[Channel]) -> dict[str, Reference]:
    catalogue = climatology.scan(any_field=True, climatology=True, deviation=True)
    if missing := format_names(c.name for c in matching.find_missing_channels(catalogue.parts, channels)):
        logger.warning(
            f"Skipping the Brier score: the climatology has no standard deviation of {missing}. "
            "Add variables named like geopotential_std, or the workflow's climatology_std.zarr."
        )
    return {} if missing else {"deviation": Reference(climatology, catalogue)}


def _find_covered_starts(forecast: StoredForecast, truth: Reference, skip_missing: bool) -> np.ndarray:
    """Return the indices of the starts of `forecast` whose valid times are all in `truth`."""
    valid_times = forecast.starts[:, None] + forecast.leads
    missing = forecast.present & ~np.isin(valid_times, truth.times)
    if not (covered := ~missing.any(1)).all():
        time = np.datetime_as_string(valid_times[missing].min(), "m")
        problem = f"{truth.reader} is missing {time}, so {(~covered).sum()} of {covered.size} starts"
        if not (skip_missing and covered.any()):
            alternative = ", or --skip-missing to skip them" if covered.any() else ""
            raise OtterError(f"{problem} cannot be scored. Give a longer truth{alternative}.")
        logger.warning(f"{problem} are skipped.")
    return np.flatnonzero(covered)
