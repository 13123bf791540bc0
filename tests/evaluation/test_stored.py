"""`otter score` and `otter.score` on stored forecasts."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import otter
from otter.cli import app
from otter.evaluation import pairs
from otter.runtime.errors import OtterError
from tests.evaluation.scoring import LEAD, create_lagged_forecast, index_scores, run_score


@pytest.fixture(scope="module")
def forecast(weather):
    return create_lagged_forecast(weather, slice(40, 46, 2), [6, 12, 24])


@pytest.fixture(scope="module")
def expected_scores(tmp_path_factory, forecast, weather):
    return run_score(tmp_path_factory.mktemp("clean"), forecast, weather)


def test_the_golden_scores(tmp_path, shared):
    files = [shared / "golden" / f"score_{name}.nc" for name in ("forecast", "truth")]
    ensemble, first = run_score(tmp_path, *files), run_score(tmp_path, *files, "--member", 0)
    for metric, region, hours, value in pd.read_csv(shared / "golden" / "score_expected.csv").values:
        source = first if metric.startswith("member0") else ensemble
        name = metric.removeprefix("member0_").removeprefix("ensemble_mean_")
        assert source[name, "mean_sea_level_pressure", 0, region, hours] == pytest.approx(value, rel=1e-4)


def test_each_level_is_paired_with_its_truth(expected_scores, forecast, weather):
    """The tropics hold two rows of equal area, so an unweighted mean is correct there."""
    error = forecast["temperature"].mean("realization") - weather["temperature"].sel(
        time=forecast.time + forecast[LEAD]
    ).drop_vars("time", errors="ignore")
    expected = np.sqrt((error.sel(level=850, latitude=slice(-20, 20)).isel({LEAD: 2}) ** 2).mean())
    assert expected_scores["rmse", "temperature", 850, "tropics", 24] == pytest.approx(
        float(expected), rel=1e-5
    )


def shift_longitude(fields):
    return fields.assign_coords(longitude=(fields["longitude"] + 180) % 360 - 180).sortby("longitude")


LAYOUTS = {
    "descending": lambda fields: fields.sortby(["latitude", "level", "time"], ascending=False),
    "from 180 west": shift_longitude,
    "transposed": lambda fields: fields.transpose("latitude", "level", ...),
    "short names": lambda fields: fields.rename(latitude="lat", longitude="lon"),
    "float64": lambda fields: fields.astype(float, keep_attrs=True),
    "float32 coordinates": lambda f: f.assign_coords(
        {name: f[name].astype("f4") for name in ("latitude", "level")}
    ),
    "variables reordered": lambda fields: fields[list(fields)[::-1]],
    "units respelled": lambda f: f.assign(geopotential=f["geopotential"].assign_attrs(units="m^2/s^2")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_either_file_does_not_matter(tmp_path, expected_scores, forecast, weather, layout):
    for pair in ((LAYOUTS[layout](forecast), weather), (forecast, LAYOUTS[layout](weather))):
        pd.testing.assert_series_equal(run_score(tmp_path, *pair), expected_scores, rtol=1e-6)


def test_other_axis_names_zarr_and_small_blocks(tmp_path, monkeypatch, expected_scores, forecast, weather):
    monkeypatch.setattr(pairs, "BLOCK_VALUES", 1)
    renamed = forecast.rename({"realization": "number", LEAD: "lead_time", "time": "init_time"})
    renamed.coords["lead_time"] = ("lead_time", [6, 12, 24], {"units": "h"})
    renamed.isel(lead_time=[2, 0, 1]).to_zarr(tmp_path / "f.zarr", consolidated=False)
    pd.testing.assert_series_equal(
        run_score(tmp_path, tmp_path / "f.zarr", weather), expected_scores, rtol=1e-6
    )


def test_one_start_lead_and_level_as_scalars(tmp_path, forecast, weather):
    one = {"time": 1, LEAD: 2, "level": 1, "realization": 0}
    with_axes = run_score(tmp_path, forecast.isel({axis: [index] for axis, index in one.items()}), weather)
    scalar = run_score(tmp_path, forecast[["temperature"]].isel(one), weather)
    assert scalar.index.unique("metric").tolist() == ["bias", "crps", "mae", "rmse"]
    pd.testing.assert_series_equal(scalar, with_axes.loc[scalar.index])


def test_a_climatology_adds_the_acc(tmp_path, forecast, weather):
    climatology = weather.coarsen(time=4).construct(time=("dayofyear", "hour")).drop_vars("time")
    climatology = (climatology * 0.99).assign_coords(dayofyear=np.arange(1, 41), hour=[0, 6, 12, 18])
    climatology.to_netcdf(tmp_path / "climatology.nc")
    perfect = weather.sel(time=forecast.time + forecast[LEAD]).assign_coords(time=forecast["time"])
    options = "--climatology", tmp_path / "climatology.nc"
    np.testing.assert_allclose(run_score(tmp_path, perfect, weather, *options)["acc"], 1, 1e-5)
    np.testing.assert_allclose(run_score(tmp_path, perfect * 0.98, weather, *options)["acc"], -1, 1e-5)


def test_ranks_and_spectra_can_be_written(tmp_path, forecast, weather):
    run_score(tmp_path, forecast, weather, "--ranks", tmp_path / "r.csv", "--spectra", tmp_path / "s.csv")
    ranks, spectra = pd.read_csv(tmp_path / "r.csv"), pd.read_csv(tmp_path / "s.csv")
    np.testing.assert_allclose(ranks["frequency"].values.reshape(-1, 4).sum(1), 1, 1e-5)
    waves = spectra[spectra["wavenumber"] > 0].groupby("wavenumber")[["forecast", "truth"]].sum()
    assert waves.idxmax().tolist() == [1, 1]


def insert_nan(fields):
    fields = fields.copy(deep=True)
    fields["temperature"].loc[{"time": fields["time"][0], "level": 850, "latitude": 10}] = np.nan
    return fields


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f, t: (f.isel(longitude=slice(None, None, 2)), t), "8x10.*16x10.*different grids"),
        (lambda f, t: (f.assign_coords(longitude=f.longitude + 1), t), "different grids"),
        (
            lambda f, t: (f, t.assign(temperature=t.temperature.assign_attrs(units="degC"))),
            "truth.*spans 5.* K",
        ),
        (lambda f, t: (f[["temperature"]], t[["geopotential"]]), "No variable and level is in both"),
        (lambda f, t: (t, f), "is no forecast.*init_time"),
        (lambda f, t: (f.assign_coords({LEAD: [1, 2, 4]}), t), "has no units"),
        (lambda f, t: (f, t.isel(time=slice(46))), "is missing 2021-01-12T12:00, so 2 of 3 starts"),
        (lambda f, t: (f, xr.concat([t, t * 1.01], "time")), "given twice, and the copies differ"),
        (lambda f, t: (xr.concat([f, f * 1.01], "time"), t), "twice, and the copies differ"),
        (lambda f, t: (f, f.isel(realization=0)), "a forecast is never truth"),
        (lambda f, t: (f, t.expand_dims(number=[1, 2])), "Choose one with --truth-member"),
        (
            lambda f, t: (f.sel(level=500), t.sel(level=850)[["temperature"]]),
            "temperature_500.*temperature_850",
        ),
        (
            lambda f, t: (f.assign(temperature=f.temperature - 273), t),
            "forecast, temperature_500 at 6 h .* spans",
        ),
        (lambda f, t: (f.isel(latitude=[3, 4], longitude=[0, 1]), t), "crop both to the same points"),
        (lambda f, t: (insert_nan(f), t), "temperature_850 at 6 h from 2021-01-11T00:00 has NaN"),
        (lambda f, t: (f * np.nan, t), "Every field has NaN"),
        (lambda f, t: (f.expand_dims(model=2), t), "axis 'model' is not"),
        (lambda f, t: (f.isel(time=[]), t), "'time' is empty"),
        (lambda f, t: (f.isel(latitude=[3]), t.isel(latitude=[3])), "two latitudes"),
        (
            lambda f, t: (f.assign_coords(longitude=np.linspace(0, 360, 16)), t),
            "different grids. Give --grid",
        ),
        (lambda f, t: ("missing.nc", t), "no file at"),
        (lambda f, t: (__file__, t), "not a netCDF"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, forecast, weather, transform, message):
    with pytest.raises(OtterError, match=message):
        run_score(tmp_path, *transform(forecast, weather))
    assert not (tmp_path / "metrics.csv").exists()


def test_the_output_cannot_replace_an_input(tmp_path, forecast, weather):
    with pytest.raises(OtterError, match=r"ends in \.csv"):
        run_score(tmp_path, forecast, weather, "--ranks", tmp_path / "truth.nc")


def test_skip_missing_excludes_only_missing_fields(tmp_path, caplog, expected_scores, forecast, weather):
    later = run_score(tmp_path, forecast.isel(time=[1, 2]), weather)
    skipped = run_score(tmp_path, insert_nan(forecast), weather, "--skip-missing")
    is_affected = (expected_scores.index.get_level_values("variable") == "temperature") & (
        expected_scores.index.get_level_values("level") == 850
    )
    pd.testing.assert_series_equal(skipped, later.where(is_affected, expected_scores))
    assert "temperature_850" in caplog.text
    shortened = run_score(tmp_path, forecast, weather.isel(time=slice(43, None)), "--skip-missing")
    pd.testing.assert_series_equal(shortened, later)
    assert "1 of 3 starts are skipped" in caplog.text


def test_a_level_padded_with_nan_is_skipped(tmp_path, caplog, expected_scores, forecast, weather):
    padded = forecast.assign(temperature=forecast["temperature"].where(forecast["level"] == 850))
    scores = run_score(tmp_path, padded, weather)
    pd.testing.assert_series_equal(
        scores,
        expected_scores.drop(expected_scores.xs(("temperature", 500), level=[1, 2], drop_level=False).index),
    )
    assert "temperature_500" in caplog.text


def test_no_output_replaces_another_or_an_input(tmp_path, forecast, weather):
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(OtterError, match="--out and --ranks both name"):
        run_score(tmp_path, forecast, weather, "--ranks", tmp_path / "link" / "metrics.csv")
    weather.to_netcdf(tmp_path / "misnamed.csv")
    with pytest.raises(OtterError, match="also an input"):
        run_score(tmp_path, forecast, tmp_path / "misnamed.csv", "--spectra", tmp_path / "misnamed.csv")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "misnamed.csv", engine="netcdf4"), weather)


def test_python_api_and_a_truth_in_several_files(tmp_path, expected_scores, forecast, weather):
    before = forecast.copy(deep=True)
    pd.testing.assert_series_equal(index_scores(otter.score(forecast, weather)), expected_scores)
    xr.testing.assert_identical(forecast, before)
    pieces = [tmp_path / "a.nc", tmp_path / "b.nc"]
    weather.isel(time=slice(44)).to_netcdf(pieces[0])
    weather.isel(time=slice(44, None)).to_netcdf(pieces[1])
    pd.testing.assert_series_equal(
        run_score(tmp_path, forecast, pieces[0], "--truth", pieces[1]), expected_scores
    )


def test_members_and_starts_are_selected_by_value(forecast, weather):
    start = forecast["time"].values[1]
    numbered = forecast.assign_coords(realization=[7, 3, 1])
    expected = otter.score(forecast.isel(realization=1, time=[1]), weather)
    pd.testing.assert_frame_equal(otter.score(numbered, weather, member=3, start=start), expected)
    with pytest.raises(OtterError, match="members 1 to 7, and none is numbered 0"):
        otter.score(numbered, weather, member=0)


def test_grid_regrids_both(forecast, weather):
    """Doubling each column and shifting it by a quarter step keeps every cell's mean."""
    perfect = weather.sel(time=forecast.time + forecast[LEAD]).assign_coords(time=forecast["time"]) + 2
    fine = perfect.isel(longitude=np.arange(32) // 2).assign_coords(longitude=np.arange(32) * 11.25 - 5.625)
    with pytest.raises(OtterError, match="Give --grid"):
        otter.score(fine, weather)
    np.testing.assert_allclose(index_scores(otter.score(fine, weather, grid="8x5"))["rmse"], 2, 5e-3)


def test_a_region_an_unknown_field_and_anomalies_are_scored_too(forecast, weather, caplog):
    truth = weather[["temperature"]].isel(latitude=slice(4, 8), longitude=slice(3)) - 260
    truth["rain"] = (truth["temperature"].sel(level=500, drop=True) / 1000).assign_attrs(units="m")
    perfect = truth.sel(time=forecast.time + forecast[LEAD]).assign_coords(time=forecast["time"])
    perfect["rain"] = (1000 * perfect["rain"]).assign_attrs(units="mm")
    rmse = index_scores(otter.score(perfect + 3, truth))["rmse"]
    np.testing.assert_allclose(rmse, 3, 1e-5)
    assert set(rmse.index.unique("variable")) == {"rain", "temperature"}
    assert "outside the plausible range in both files" in caplog.text


def test_a_forecast_with_outliers_is_still_scored(forecast, weather, caplog):
    with_outlier = forecast.copy(deep=True)
    with_outlier["temperature"].loc[{"latitude": 10, "longitude": 0}] = 1e6
    assert index_scores(otter.score(with_outlier, weather))["rmse", "temperature", 500, "global", 6] > 1e4
    assert "temperature_500 is scored, although" in caplog.text


def test_the_prepared_store_and_its_climatology_are_valid_references(create_job, forecast, weather):
    directory = create_job("persistence").dataset_path.parent
    store, climatology = directory.with_name("fields.zarr"), directory / "climatology.zarr"
    by_hour = weather.isel(time=slice(100)).groupby("time.hour").mean(keep_attrs=True)
    actual, expected = (
        index_scores(otter.score(forecast, *pair)) for pair in ((store, climatology), (weather, by_hour))
    )
    pd.testing.assert_series_equal(actual, expected, rtol=1e-4, atol=1e-5)
    assert "acc" in actual


def test_a_repeated_option_is_rejected(tmp_path, forecast, weather):
    with pytest.raises(OtterError, match="--member is given 2 times"):
        run_score(tmp_path, forecast, weather, "--member", 0, "--member=1")
    for command in ("forecast --lead 1d --lead 2d", "plot plume f.nc --lat 1 --latitude 2"):
        assert "is given 2 times" in str(CliRunner().invoke(app, command.split()).exception)
