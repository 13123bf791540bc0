"""Scoring while forecasting, on data prepared by the data jobs."""

import json
import tracemalloc
import weakref
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from otter.config.regions import parse_region
from otter.config.report import Export
from otter.data.opening import open_dataset
from otter.evaluation import crosscheck, driver, weatherbench
from otter.evaluation.export import export_forecasts, export_truth
from otter.evaluation.metrics import merge_parts
from otter.evaluation.score_directory import write_score_directory
from otter.evaluation.scorer import write_part
from otter.evaluation.stored import score_stored
from otter.evaluation.weatherbench import WeatherForecasts
from otter.runtime.errors import Interrupted, OtterError
from otter.runtime.stopping import StopSignal
from tests.evaluation.scoring import CPU, index_scores

SAMPLE = Export(starts=None, channels="all")


def score_job(job, directory, part_count=1, batch=4):
    parts = [directory / f"part{part}" for part in range(part_count)]
    for part, out in enumerate(parts):
        WeatherForecasts(job, CPU).write_part(part, part_count, batch, out)
    write_score_directory(parts, {}, directory / "scores")
    return index_scores(pd.read_csv(directory / "scores" / "metrics.csv"))


def patch_model(monkeypatch, job, rollout):
    forecaster = SimpleNamespace(task=open_dataset(job.dataset_path).task)
    model = SimpleNamespace(runs=[(forecaster, None)], history=2, kernels="eager")

    def roll_out_requests(requests, batch, seed):
        ((_, members, lead_count),) = requests.values()
        return ((0, *item) for item in enumerate(rollout(batch, lead_count, members, seed)))

    monkeypatch.setattr(driver, "load_ensembles", lambda *_: [model])
    monkeypatch.setattr(driver, "roll_out_requests", roll_out_requests)


def extrapolate_members(batch, leads, members, seed):
    """Members that extrapolate the last change, each by a different factor."""
    older, newer = batch.history[:, :1], batch.history[:, 1:]
    amounts = torch.linspace(-0.2, 0.3, members)[:, None, None, None]
    return (newer + amounts * lead * (newer - older) for lead in range(1, leads + 1))


def test_the_golden_scores(tmp_path, monkeypatch, shared, create_job_factory):
    forecast, truth = (
        xr.load_dataset(shared / "golden" / f"score_{name}.nc") for name in ("forecast", "truth")
    )
    before = truth.isel(time=slice(None, None, -1)).assign_coords(time=truth["time"] - np.timedelta64(6, "D"))
    split = {"train": ["2025-11-29", "2025-12-03"], "validation": ["2025-12-04", "2025-12-05"]}
    create_job = create_job_factory(
        xr.concat([before, truth], "time"), split | {"test": ["2025-12-06", "2025-12-08"]}
    )
    fields = forecast["mean_sea_level_pressure"].transpose(
        "time", "realization", ..., "latitude", "longitude"
    )

    def replay_forecast(batch, leads, members, seed):
        starts = np.datetime64("1979-01-01") + batch.hours.numpy().astype("m8[h]")
        for stored in (0, 1, 1, 2):  # the file has no 18 h
            yield torch.from_numpy(fields.sel(time=starts).values[:, :members, stored, None])

    scores = {}
    for system in ("crps", "base"):
        job = create_job(system, lead_hours=24, start_hours=[0, 12])
        patch_model(monkeypatch, job, replay_forecast)
        scores[system] = score_job(
            job.model_copy(update={"members": 5 if system == "crps" else 1}), tmp_path, 2
        )
    for metric, region, hours, value in pd.read_csv(shared / "golden" / "score_expected.csv").values:
        source = scores["base" if metric.startswith("member0") else "crps"]
        name = metric.removeprefix("member0_").removeprefix("ensemble_mean_")
        assert source[name, "mean_sea_level_pressure", 0, region, hours] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("scoring", [{}, {"start_hours": [0, 12]}, {"most_starts": 3}])
def test_baselines_are_paired_with_the_correct_frames(tmp_path, create_job, weather, scoring):
    """The tropics hold two rows of equal area, so an unweighted mean is correct there."""
    persistence = score_job(create_job("persistence", **scoring), tmp_path)
    starts = np.array(json.loads((tmp_path / "scores" / "system.json").read_text())["starts"], "M8[ns]")
    assert len(starts) == {(): 28, ("start_hours",): 14, ("most_starts",): 3}[tuple(scoring)]
    assert str(starts[0]).startswith("2021-01-31T00")
    climatology = score_job(create_job("climatology", **scoring), tmp_path)
    assert "acc" in persistence.index and "acc" not in climatology.index
    dataset = open_dataset(create_job("climatology").dataset_path)
    channel = [channel.name for channel in dataset.task.channels].index("temperature_850")
    field = weather["temperature"].sel(level=850, latitude=slice(-20, 20)).transpose("time", "latitude", ...)
    for hours in (6, 18, 72):
        valid = starts + np.timedelta64(hours, "h")
        predictions = field.sel(time=starts).values, dataset.read_climatology(valid)[:, channel, 4:6]
        for scores, prediction in zip((persistence, climatology), predictions):
            expected = np.sqrt(np.mean((prediction - field.sel(time=valid).values) ** 2))
            assert scores["rmse", "temperature", 850, "tropics", hours] == pytest.approx(expected, rel=1e-4)


def test_parts_merge_exactly(tmp_path, monkeypatch, create_job):
    patch_model(monkeypatch, job := create_job("crps", most_starts=10, lead_hours=24), extrapolate_members)
    for part_count in (1, 2, 4):  # 4 is more than there are batches
        score_job(job, tmp_path / str(part_count), part_count)
        for name in ("metrics.csv", "ranks.csv", "spectra.csv", "starts.npz", "maps.npz"):
            assert (tmp_path / f"{part_count}/scores" / name).read_bytes() == (
                tmp_path / "1/scores" / name
            ).read_bytes()
    with pytest.raises(OtterError, match="overlap or differ in layout"):
        merge_parts([tmp_path / "1" / "part0", tmp_path / "2" / "part1"])


def test_leads_shrink_to_fit_the_test_period(create_job):
    dataset = open_dataset(create_job("base").dataset_path)
    starts, leads = weatherbench.select_starts(dataset, create_job("base", lead_hours=720).protocol, 4)
    assert (len(starts), leads) == (20, 20)  # of 40 test frames
    with pytest.raises(OtterError, match="start_hours"):
        weatherbench.select_starts(dataset, create_job("base", start_hours=[3]).protocol, 4)


def test_memory_does_not_grow_with_starts_or_leads(tmp_path, monkeypatch, create_job):
    alive, max_alive, prefetch = weakref.WeakSet(), [], weatherbench.prefetch_items

    def track_tensors(fields):
        for field in fields:
            alive.add(field)
            max_alive[-1] = max(max_alive[-1], len(alive))
            yield field

    patch_model(
        monkeypatch, create_job("base"), lambda *arguments: track_tensors(extrapolate_members(*arguments))
    )
    monkeypatch.setattr(weatherbench, "prefetch_items", lambda *args: track_tensors(prefetch(*args)))
    for scoring in ({"lead_hours": 24, "start_hours": [0]}, {"lead_hours": 120, "start_hours": [0]}):
        max_alive.append(0)
        WeatherForecasts(create_job("base", **scoring), CPU).write_part(0, 1, 1, tmp_path / "part")
    assert 0 < max_alive[1] <= max_alive[0] <= 6

    layout, peaks = WeatherForecasts(create_job("persistence"), CPU).layout, []
    lead = (torch.zeros(20, 1, 5, 10, 16), *torch.ones(2, 20, 5, 10, 16))
    for count in (2, 20):
        write_part(tmp_path, layout, np.arange(20 * count).astype("M8[h]"), [[lead] * 12] * count, CPU)
        tracemalloc.start()
        merge_parts([tmp_path])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.05 * (tmp_path / "moments.npy").stat().st_size


@pytest.fixture(scope="module")
def exported(tmp_path_factory, create_job):
    job = create_job("crps", most_starts=3, lead_hours=24)
    directory = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_model(monkeypatch, job, extrapolate_members)
        forecasts, paths = WeatherForecasts(job, CPU), [directory / f"{name}.zarr" for name in "ftc"]
        export_forecasts(forecasts, SAMPLE, 2, paths[0])
    export_truth(forecasts, SAMPLE, *paths[1:])
    return job, paths


def test_an_export_has_the_streamed_scores(tmp_path, monkeypatch, exported, weather):
    job, paths = exported
    patch_model(monkeypatch, job, extrapolate_members)
    store = xr.open_zarr(paths[0], chunks=None, decode_timedelta=True)
    axes = ("time", "prediction_timedelta", "realization", "level", "longitude", "latitude")
    assert (store["temperature"].dims, store["temperature"].units) == (axes, "K")
    weather.to_netcdf(tmp_path / "truth.nc")
    WeatherForecasts(job, CPU).write_part(0, 1, 2, tmp_path / "part")
    streamed = merge_parts([tmp_path / "part"])
    inputs = [str(path) for path in (paths[0], tmp_path / "truth.nc", paths[2])]
    rescored = score_stored(inputs, job.protocol.enabled_regions, CPU, quantiles=job.quantiles)
    order = [rescored.layout.channels.index(channel) for channel in streamed.layout.channels]
    for name, values in streamed.metrics.items():
        np.testing.assert_allclose(rescored.metrics[name][:, order], values, 1e-4, 1e-3, err_msg=name)


def test_the_crosscheck_fails_on_a_disagreement(monkeypatch, exported):
    _, paths = exported

    def run_with_reference(factor):
        def compute_scaled_mae(forecast, truth, climatology, layout):
            observed = truth.sel(time=forecast["time"] + forecast["prediction_timedelta"])
            error = forecast.mean("realization") - observed.drop_vars("time")
            mae = abs(error).sel(latitude=slice(-20, 20)).mean(["time", "latitude", "longitude"])
            return {"mae": factor * mae.expand_dims("region")}

        monkeypatch.setattr(crosscheck, "compute_reference_metrics", compute_scaled_mae)
        return crosscheck.run_crosscheck(paths, {"tropics": (-20, 20)}, CPU)

    assert run_with_reference(1)["values"] == 5 * 4
    for factor in (1.001, np.nan):
        with pytest.raises(OtterError, match="weatherbench2 disagrees on mae"):
            run_with_reference(factor)


@pytest.mark.slow
def test_the_weatherbench2_package_agrees(exported):
    pytest.importorskip("weatherbench2", reason="the optional weatherbench2 package is not installed")
    from weatherbench2 import derived_variables
    from weatherbench2 import metrics as wb2

    job, paths = exported
    regions = job.protocol.enabled_regions | dict(
        map(parse_region, ["europe", "north-pacific", "extra-tropics"])
    )
    assert len(crosscheck.run_crosscheck(paths, regions, CPU, [0.1, 0.9])["differences"]) == 11
    totals = score_stored([str(paths[0]), str(paths[1]), None], job.protocol.enabled_regions, CPU, [24])
    name = "mean_sea_level_pressure"
    index = [channel.name for channel in totals.layout.channels].index(name)
    forecast, truth = (
        xr.open_zarr(path, chunks=None, decode_timedelta=True)[[name]].load() for path in paths[:2]
    )
    forecast = forecast.isel(prediction_timedelta=3, drop=True).astype(float)
    truth = truth.sel(time=forecast["time"] + np.timedelta64(24, "h")).assign_coords(time=forecast["time"])
    area = wb2.get_lat_weights(truth)
    spectrum = derived_variables.ZonalEnergySpectrum(name).compute(forecast.isel(realization=0))
    np.testing.assert_allclose(
        totals.spectra[0, 0, index, 0], spectrum.weighted(area).mean(["latitude", "time"]), 1e-6
    )
    ranks = wb2.RankHistogram().compute_chunk(forecast, truth)[name].weighted(area)
    np.testing.assert_allclose(
        totals.ranks[3, index, 0], ranks.mean(["latitude", "longitude", "time"]), atol=3e-3
    )


def test_merging_rejects_parts_with_missing_starts(tmp_path, create_job):
    forecasts = WeatherForecasts(create_job("persistence", most_starts=20), CPU)
    forecasts.write_part(0, 2, 2, tmp_path / "0")
    forecasts.write_part(1, 2, 4, tmp_path / "1")
    with pytest.raises(OtterError, match="hold 18 starts, expected each of the test's 20"):
        write_score_directory([tmp_path / "0", tmp_path / "1"], {}, tmp_path / "scores")


def test_no_test_target_is_a_training_frame(create_job_factory, weather):
    split = {
        "test": ["2021-01-01", "2021-01-10"],
        "train": ["2021-01-11", "2021-01-31"],
        "validation": "2021-02",
    }
    forecasts = WeatherForecasts(create_job_factory(weather, split)("persistence"), CPU)
    assert forecasts.dataset.times[forecasts.starts[-1] + forecasts.lead_count] == np.datetime64(
        "2021-01-10T18"
    )


def test_a_part_interrupted_after_every_batch_equals_an_uninterrupted_one(tmp_path, monkeypatch, create_job):
    job, stop, interruption_count = create_job("crps", most_starts=6), StopSignal(), 0
    patch_model(monkeypatch, job, extrapolate_members)
    WeatherForecasts(job, CPU).write_part(0, 1, 2, tmp_path / "uninterrupted")
    stop.set()
    while not (tmp_path / "resumed").exists():
        try:
            WeatherForecasts(job, CPU).write_part(0, 1, 2, tmp_path / "resumed", stop)
        except Interrupted:
            interruption_count += 1
    assert interruption_count == 3 and sorted(path.name for path in tmp_path.iterdir()) == [
        "resumed",
        "uninterrupted",
    ]
    for name in ("moments.npy", "sums.npz", "maps.npz"):
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()
