"""Score a stored forecast with the weatherbench2 package too, and fail if the results differ."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from otter.config.regions import Box, Region
from otter.config.report import Export
from otter.data.io.writer import LEAD, MEMBER
from otter.evaluation.export import export_forecasts, export_truth
from otter.evaluation.layout import BRIER, MARGIN, SCORES_FORMAT, Layout
from otter.evaluation.stored import score_stored
from otter.evaluation.weatherbench import WeatherForecasts
from otter.runtime.errors import OtterError
from otter.runtime.files import write_record
from otter.runtime.temporary import create_temporary_directory

TOLERANCE = 1e-4
SAMPLE = Export(starts=2, channels="headline")


def _create_slices(box: Box) -> list[list[slice]]:
    """Return the latitude slices and the longitude slices of `box`."""
    west, east = box.longitude or (0, 360)
    spans = [(west, east)] if west <= east else [(0, east), (west, 360)]
    return [[slice(low - MARGIN, high + MARGIN) for low, high in axis] for axis in (box.latitude, spans)]


def compute_reference_metrics(
    forecast: xr.Dataset, truth: xr.Dataset, climatology: xr.Dataset, layout: Layout
) -> dict[str, xr.Dataset]:
    """Return each metric by region and lead, computed by weatherbench2 one start at a time."""
    try:
        from weatherbench2 import metrics as wb2
        from weatherbench2.regions import SliceRegion
        from weatherbench2.thresholds import GaussianQuantileThreshold
    except ImportError as error:
        raise OtterError(f"The cross-check needs weatherbench2: {error}. See docs/scoring.md.") from None
    mean_metrics = {"rmse": wb2.MSE(), "mae": wb2.MAE(), "bias": wb2.Bias()}
    mean_metrics["acc_per_start"] = wb2.ACC(climatology)
    member_metrics = {"crps": wb2.CRPS(), "spread": wb2.EnsembleVariance()}
    member_metrics["debiased"] = wb2.DebiasedEnsembleMeanMSE()
    for quantile in layout.quantiles:
        thresholds = [GaussianQuantileThreshold(climatology.astype(float), quantile)]
        for name, metric_class in zip(BRIER, (wb2.EnsembleBrierScore, wb2.DebiasedEnsembleBrierScore)):
            member_metrics[f"{name}_{quantile}"] = metric_class(thresholds=thresholds)
    regions = [SliceRegion(*_create_slices(Box.from_region(region))) for region in layout.regions.values()]
    totals: dict[str, Any] = {}
    for start in forecast["time"].values:
        # The package's convention for scoring by start: `init_time`, and a `valid_time` along the leads.
        members = forecast.sel(time=[start]).rename(time="init_time").astype(float).load()
        members.coords["valid_time"] = members["init_time"] + members[LEAD]
        observed = truth.sel(time=members["valid_time"]).astype(float).load()
        cases = [(mean_metrics, members)]
        if MEMBER in members.dims:
            cases = [(mean_metrics, members.mean(MEMBER, skipna=False)), (member_metrics, members)]
        for metrics, predicted in cases:
            for name, metric in metrics.items():
                scores = xr.concat([metric.compute(predicted, observed, r) for r in regions], "region")
                scores = scores.squeeze("quantile", drop=True) if "quantile" in scores.dims else scores
                totals[name] = totals.get(name, 0) + scores / forecast.sizes["time"]
    if "debiased" in totals:
        totals["spread_skill"] = totals["spread"] / totals.pop("debiased")
    return totals | {name: totals[name] ** 0.5 for name in totals.keys() & {"rmse", "spread", "spread_skill"}}


def run_crosscheck(
    paths: list[Path], regions: Mapping[str, Region], device: torch.device, quantiles: Sequence[float] = ()
) -> dict[str, Any]:
    """Return each metric's largest relative difference on `paths`: a forecast, a truth and a climatology."""
    totals = score_stored(list(map(str, paths)), regions, device, quantiles=quantiles)
    actual, layout = totals.metrics, totals.layout
    forecast, truth, climatology = (xr.open_zarr(path, chunks=None, decode_timedelta=True) for path in paths)
    differences = {}
    for name, scores in compute_reference_metrics(forecast, truth, climatology, layout).items():
        if name not in actual:
            continue
        fields = (
            scores[c.variable] if c.level is None else scores[c.variable].sel(level=c.level)
            for c in layout.channels
        )
        expected = np.stack([field.transpose(LEAD, "region").values for field in fields], 1)
        # A bias, a correlation or a Brier score can be zero, where a relative difference is undefined.
        scales = {"bias": actual["rmse"], "acc_per_start": 1.0} | dict.fromkeys(layout.brier_names, 1.0)
        scale = scales.get(name, np.abs(expected))
        agree = (actual[name] == expected) | (np.isnan(actual[name]) & np.isnan(expected))
        with np.errstate(invalid="ignore", divide="ignore"):
            error = np.nan_to_num(np.where(agree, 0, np.abs(actual[name] - expected) / scale), nan=np.inf)
        differences[name] = float(error.max())
        if error.max() > TOLERANCE:
            k, c, r = index = np.unravel_index(error.argmax(), error.shape)
            raise OtterError(
                f"weatherbench2 disagrees on {name} of {layout.channels[c].name} at "
                f"{layout.lead_hours[k]:g} h ({list(layout.regions)[r]}): it gives {expected[index]:.8g} "
                f"and otter {actual[name][index]:.8g}."
            )
    count = len(differences) * int(np.count_nonzero(totals.finite_counts)) * len(layout.regions)
    return {"values": count, "starts": len(totals.starts), "tolerance": TOLERANCE, "differences": differences}


def write_crosscheck(forecasts: WeatherForecasts, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(out.parent) as directory:
        paths = [directory / f"{name}.zarr" for name in ("forecast", "truth", "climatology")]
        export_forecasts(forecasts, SAMPLE, 1, paths[0])
        export_truth(forecasts, SAMPLE, *paths[1:])
        result = run_crosscheck(paths, forecasts.layout.regions, forecasts.device, forecasts.layout.quantiles)
    write_record(out, SCORES_FORMAT, {"system": forecasts.job.system, **result})
