"""The `score` case: time otter's scorer against WeatherBench 2's, and per lead of a forecast."""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import xarray as xr

from otter.config.load import load_config
from otter.config.regions import NAMED_REGIONS
from otter.config.report import QUANTILES
from otter.data.synthetic.noise import create_synthetic_task
from otter.evaluation.layout import Layout, compute_row_areas
from otter.evaluation.scorer import Scorer
from otter.kernels.device import synchronise_device

GRID = (121, 240)
MEMBERS, FIELDS = 10, 72


def _time_best_run(workload: Callable[[int], Any], device: torch.device, repeats: int) -> float:
    times = []
    for repeat in range(repeats + 1):
        synchronise_device(device)
        start_time = time.perf_counter()
        workload(repeat)
        synchronise_device(device)
        times.append(time.perf_counter() - start_time)
    return min(times[1:])


def _create_scorer(members: int, channels: int, leads: int, device: torch.device, **options: Any) -> Scorer:
    task, protocol = create_synthetic_task(GRID, channels, 0)[0], load_config("paper").scoring
    hours = tuple(6 * (lead + 1) for lead in range(leads))
    layout = Layout(
        channels=task.channels,
        latitude=task.latitude,
        longitude=task.longitude,
        lead_hours=hours,
        spectrum_hours=tuple(h for h in protocol.detail_hours if h in hours),
        members=members,
        **dict[str, Any](regions=protocol.enabled_regions, quantiles=()) | options,
    )
    return Scorer(layout, device)


def _score_xarray(forecast: xr.Dataset, truth: xr.Dataset) -> list[xr.Dataset]:
    """Compute global CRPS, variance and debiased MSE directly from their formulas, on whole arrays."""
    members = forecast.sizes["realization"]
    ordered = forecast.map(lambda field: field.copy(data=np.sort(field, field.get_axis_num("realization"))))
    rank_weights = xr.DataArray(np.arange(1 - members, members, 2), dims="realization")
    pairs = (ordered * rank_weights).sum("realization", skipna=False) / (members * (members - 1))
    variance = forecast.var("realization", ddof=1, skipna=False)
    scores = (
        abs(forecast - truth).mean("realization", skipna=False) - pairs,
        variance,
        (forecast.mean("realization", skipna=False) - truth) ** 2 - variance / members,
    )
    area = xr.DataArray(compute_row_areas(truth["latitude"].values), dims="latitude")
    return [field.weighted(area).mean(("latitude", "longitude"), skipna=False) for field in scores]


def _score_weatherbench2(forecast: xr.Dataset, truth: xr.Dataset) -> list[xr.Dataset]:
    from weatherbench2 import metrics

    selected = (metrics.CRPS(), metrics.EnsembleVariance(), metrics.DebiasedEnsembleMeanMSE())
    return [metric.compute_chunk(forecast, truth) for metric in selected]


def _time_one_lead(members: int, device: torch.device, **options: Any) -> float:
    """Time one start and lead at the paper's size: all scores, the spectra and the copy to the host."""
    starts, leads = (4, 40) if device.type == "cuda" else (1, 12)
    scorer = _create_scorer(members, 82, leads, device, anomalies=True, **options)
    forecast = torch.randn(starts, members, 82, *GRID, device=device)
    truth, *climatology = torch.randn(3 if options else 2, starts, 82, *GRID, device=device)

    def score_rollout(_: int) -> None:
        torch.stack([scorer.score_lead(lead, forecast, truth, *climatology) for lead in range(leads)]).cpu()

    return _time_best_run(score_rollout, device, 2) / (starts * leads)


def measure_score(device: torch.device) -> dict[str, Any]:
    """Otter's time also covers RMSE, MAE, bias, ranks and four regions. The references run on the CPU."""
    fields = torch.randn(1, MEMBERS + 1, FIELDS, *GRID, generator=torch.Generator().manual_seed(0))
    scorer, tensor = _create_scorer(MEMBERS, FIELDS, 1, device, anomalies=False), fields.to(device)
    axes = ("realization", "level", "latitude", "longitude")
    grid = {"latitude": list(scorer.layout.latitude), "longitude": list(scorer.layout.longitude)}
    # weatherbench2 caches its last input, so the references alternate between two.
    inputs = [xr.Dataset({"field": (axes, sign * fields[0].numpy())}, grid) for sign in (1, -1)]
    pairs = [(data.isel(realization=slice(1, None)), data.isel(realization=0)) for data in inputs]

    def score_tensor(_: int) -> torch.Tensor:
        return scorer.score_lead(0, tensor[:, 1:], tensor[:, 0], None)

    seconds = _time_best_run(score_tensor, device, 5)
    crps = score_tensor(0)[0, :, 0, scorer.layout.moments.index("crps")].cpu().numpy()
    record = {
        "members": MEMBERS,
        "fields": FIELDS,
        "threads": torch.get_num_threads(),
        "seconds": seconds,
        "plain_seconds": _time_best_run(lambda repeat: _score_xarray(*pairs[repeat % 2]), device, 2),
        "crps_difference": float(np.abs(crps / _score_xarray(*pairs[0])[0]["field"].values - 1).max()),
    }
    if find_spec("weatherbench2"):
        wb2_seconds = _time_best_run(lambda repeat: _score_weatherbench2(*pairs[repeat % 2]), device, 2)
        record |= {"weatherbench2_seconds": wb2_seconds, "times_weatherbench2": wb2_seconds / seconds}
    time_brier = partial(_time_one_lead, 5, device, quantiles=QUANTILES)
    record["seconds_with_brier"] = time_brier()
    record["seconds_with_brier_and_all_regions"] = time_brier(regions=NAMED_REGIONS)
    return record | {f"seconds_per_start_and_lead_{m}_member": _time_one_lead(m, device) for m in (1, 5)}
