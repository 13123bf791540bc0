"""A row of `forecasts`, scored against prepared data."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import norm

import otter
from otter.config.forecasts import ForecastFiles
from otter.core.jobs import StoredSource
from otter.data.io.digests import identify_forecast
from otter.evaluation.external import ExternalForecasts
from otter.evaluation.score_directory import write_score_directory
from otter.runtime.errors import OtterError
from tests.data.server import serve_directory
from tests.evaluation.scoring import CPU, LEAD, create_lagged_forecast, index_scores

SCORING = {"start_hours": [0, 12], "lead_hours": 24, "regions": {"europe": True}}


@pytest.fixture(scope="module")
def forecast(weather):
    """Has starts before the test period, leads of 0 h and beyond the protocol's, and only one level."""
    fields = weather[["temperature", "mean_sea_level_pressure"]].sel(level=[850])
    return create_lagged_forecast(fields, slice(116, 132, 2), [0, 12, 24, 48])


@pytest.fixture
def score_external(create_job, tmp_path):
    def score_fields(fields, **options):
        if isinstance(fields, xr.Dataset):
            # A new path for each call: xarray reads the old content of a replaced file that is still open.
            fields.to_netcdf(path := tmp_path / f"{len(list(tmp_path.glob('*.nc')))}.nc")
            fields = str(path)
        files = ForecastFiles(
            path=fields, fingerprint=identify_forecast(fields, tmp_path / "cache"), **options
        )
        stored = StoredSource(
            name="external", files=files, attempts=1, cache=tmp_path / "cache", downloads=tmp_path
        )
        job = create_job("crps", **SCORING).model_copy(
            update={"system": "external", "runs": (), "stored": stored}
        )
        parts = [tmp_path / f"part{part}" for part in range(2)]
        for part, out in enumerate(parts):
            ExternalForecasts(job, CPU).write_part(part, 2, 2, out)
        write_score_directory(parts, {}, tmp_path / "scores")
        scores = index_scores(pd.read_csv(tmp_path / "scores/metrics.csv"))
        return scores, json.loads((tmp_path / "scores/system.json").read_text())

    return score_fields


def test_common_starts_leads_and_channels_are_scored(score_external, forecast, weather, create_job, caplog):
    actual, record = score_external(forecast)
    assert (record["starts"][0], len(record["starts"]), record["test_starts"]) == ("2021-01-31T00:00", 6, 18)
    assert record["lead_hours"] == [12, 24] and list(record["headline"]) == ["T850", "MSLP"]
    assert "has 6 of the 18 starts" in caplog.text
    # The tropics hold two rows of equal area. The record is short, so its climatology is hourly only.
    tropics = {"level": 850, "latitude": slice(-20, 20)}
    x = forecast["temperature"].sel(tropics | {LEAD: "12h", "time": slice("2021-01-31", None)}).astype(float)
    truth = weather["temperature"].sel(tropics).astype(float)
    y = truth.sel(time=x["time"].values + np.timedelta64(12, "h"))
    hours = truth.sel(time=slice(None, "2021-01-25")).groupby("time.hour")
    threshold = (hours.mean() + norm.ppf(0.9) * hours.std()).sel(hour=y["time"].dt.hour)
    x = x.assign_coords(time=y["time"])
    expected = {
        "rmse": ((x.mean("realization") - y) ** 2).mean() ** 0.5,
        "brier_0.9": (((x > threshold).mean("realization") - (y > threshold)) ** 2).mean(),
    }
    for metric, value in expected.items():
        assert actual[metric, "temperature", 850, "tropics", 12] == pytest.approx(float(value), rel=1e-4)
    data = create_job("crps").dataset_path.parent.parent
    common = forecast.isel({"time": slice(2, None), LEAD: [1, 2]})
    standalone = otter.score(common, weather, f"{data}/*/climatology*.zarr", regions="europe")
    standalone = index_scores(standalone)
    pd.testing.assert_series_equal(actual, standalone, rtol=1e-5, check_index_type=False)


def test_remote_store_on_a_finer_grid_is_regridded(score_external, forecast, tmp_path, monkeypatch):
    """Each cell is split in two, so that regridding restores it."""
    expected, _ = score_external(forecast, member=1)
    longitude = np.arange(-5.625, 354, 11.25)
    finer = forecast.sel(realization=1, drop=True).isel(longitude=np.arange(32) // 2)
    finer = finer.assign_coords(longitude=longitude).isel(latitude=slice(None, None, -1))
    finer.rename(latitude="lat", longitude="lon").to_zarr(tmp_path / "2020.zarr", zarr_format=2)
    with serve_directory(tmp_path) as server:
        actual, record = score_external(f"{server.url}/2020.zarr")
    assert record["members"] == 1 and not record["quantiles"]
    pd.testing.assert_series_equal(actual, expected, rtol=1e-3, atol=1e-2)


def test_nan_padding_is_skipped_and_partial_nan_is_rejected(score_external, forecast, tmp_path):
    with_nan = forecast.copy(deep=True)
    with_nan["mean_sea_level_pressure"].loc[{LEAD: "24h"}] = np.nan
    actual, record = score_external(with_nan)
    assert actual.notna().all() and len(record["starts"]) == 6
    assert list(actual["rmse", "mean_sea_level_pressure", 0, "global"].index) == [12]
    with_nan["temperature"].loc[{LEAD: "12h", "time": "2021-02-01T00", "longitude": 0}] = np.nan
    with pytest.raises(
        OtterError, match=r"12 h from 2021-02-01T00:00 has NaN.*forecasts.external.skip_missing"
    ):
        score_external(with_nan)
    _, record = score_external(with_nan, skip_missing=True)
    assert len(record["starts"]) == 5 and "2021-02-01T00:00" not in record["starts"]
    assert np.isfinite(np.load(tmp_path / "scores/starts.npz")["crps"][:, :, 0]).all()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f: f.isel(time=[0, 1]), "none of the test's starts. Its 2 run from 2021-01-30 00:00"),
        (lambda f: f.isel({LEAD: [3]}), "its leads are 48 h, but the protocol's are every 6 h up to 24 h"),
        (lambda f: f[["temperature"]].assign_coords(level=[500]), "the tables compare geopotential_500"),
        (lambda f: f.isel(longitude=slice(4)), "is regional"),
        (
            lambda f: f.assign(temperature=f["temperature"].copy(data=f["temperature"] - 273)),
            "outside the plausible",
        ),
    ],
)
def test_incompatible_forecast_is_rejected(score_external, forecast, transform, message):
    with pytest.raises(OtterError, match=message):
        score_external(transform(forecast))
