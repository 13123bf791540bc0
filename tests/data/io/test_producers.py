"""Files from other tools. The truth rises by 10 Pa an hour, so a wrong time changes the score."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import otter
from otter.cli import app
from otter.runtime.errors import OtterError
from tests.data.samples import LATITUDE, LONGITUDE, MSL, STEP, T2M, run_regrid, save_dataset, write_grib

START, LEADS = np.datetime64("2020-01-01", "ns"), STEP * np.arange(1, 4)
PLANE = {"latitude": LATITUDE, "longitude": LONGITUDE}
PATTERN = xr.DataArray(np.random.default_rng(0).random((7, 12)), PLANE)


def compute_pressure(times):
    return (100_000 + 1000 * PATTERN + 10 * ((times - START) / np.timedelta64(1, "h"))).transpose(..., *PLANE)


def create_axis(name, values):
    return xr.DataArray(values, {name: values})


TRUTH = compute_pressure(create_axis("time", START + STEP * np.arange(8))).to_dataset(name="msl")
FORECAST = (compute_pressure(START + create_axis("lead", LEADS)) + 100).to_dataset(name="msl")


def relabel_leads(name, values, **others):
    return FORECAST.rename(lead=name).assign_coords({name: values} | others)


def create_cf_coordinate(name, values, dim="time"):
    return (dim if np.ndim(values) else (), values, {"standard_name": name})


def flatten_grid(data):
    return data.stack(values=list(PLANE)).reset_index("values")


def create_aurora_batch(step):
    field = FORECAST["msl"].values[step - 1, :0:-1]
    labels = {"latitude": LATITUDE[:0:-1], "longitude": LONGITUDE, "time": [START + step * STEP]}
    fields = {
        "surf_msl": (("batch", "history", *PLANE), field[None, None]),
        "static_z": (tuple(PLANE), 0 * field),
    }
    return xr.Dataset(fields, labels | {"rollout_step": step})


FORECASTS = {
    "cf": relabel_leads(
        "time",
        create_cf_coordinate("time", START + LEADS),
        forecast_period=create_cf_coordinate("forecast_period", LEADS),
    ),
    "cf with a start": relabel_leads(
        "time", START + LEADS, origin=create_cf_coordinate("forecast_reference_time", START)
    ),
    "cf, a file a lead": [
        FORECAST.isel(lead=n, drop=True).assign_coords(
            time=create_cf_coordinate("time", START + lead), forecast_period=lead
        )
        for n, lead in enumerate(LEADS)
    ],
    "cfgrib": relabel_leads("step", LEADS, time=START, valid_time=("step", START + LEADS)),
    "graphcast": relabel_leads("time", LEADS)
    .expand_dims("batch")
    .assign_coords(datetime=(("batch", "time"), [START + LEADS])),
    "gencast": relabel_leads("time", LEADS, datetime=("time", START + LEADS)).expand_dims(sample=2),
    "earth2studio": relabel_leads("lead_time", ("lead_time", [6, 12, 18], {"units": "hour"}))
    .expand_dims(ensemble=[0, 1], time=1)
    .assign_coords(
        time=("time", [17698176.0], {"units": "hours since 0001-01-01", "calendar": "proleptic_gregorian"})
    ),
    "earth2studio, one array": relabel_leads("lead_time", LEADS, time=START)
    .to_dataarray()
    .to_dataset(name="fields"),
    "anemoi": flatten_grid(
        relabel_leads("time", START + LEADS, forecast_reference_time=START, forecast_period=("time", LEADS))
    ),
    "anemoi 0.6": flatten_grid(
        relabel_leads("time", ("time", [21600, 43200, 64800], {"units": "seconds since 2020-01-01"}))
    ).reset_coords(),
    "aurora": [create_aurora_batch(step) for step in (1, 2, 3)],
    "ncar": relabel_leads("forecast_hour", [6, 12, 18]).expand_dims(forecast_initial_time=[START]),
}


def extract_rmse(table):
    return table.query("metric == 'rmse' and region == 'global'").set_index("lead_hours")["value"].to_dict()


def save_datasets(directory, data):
    return [
        save_dataset(dataset, directory / f"{n}.nc")
        for n, dataset in enumerate(data if isinstance(data, list) else [data])
    ]


@pytest.mark.parametrize("producer", FORECASTS)
def test_each_producers_forecast_is_scored(tmp_path, producer):
    scores = otter.score(save_datasets(tmp_path, FORECASTS[producer]), TRUTH)
    assert extract_rmse(scores) == pytest.approx({6: 100, 12: 100, 18: 100}, abs=0.01)


def test_grib_is_scored_directly_and_after_regridding(tmp_path):
    messages = [
        (f[::-1], {"shortName": "msl", "step": 6 + 6 * n}) for n, f in enumerate(FORECAST["msl"].values)
    ]
    out = run_regrid(tmp_path, write_grib(tmp_path / "f.grib", *messages))
    assert np.array_equal(out["time"], START + LEADS)
    for name in ("f.grib", "out.nc"):
        assert extract_rmse(otter.score(tmp_path / name, TRUTH)) == pytest.approx(
            {6: 100, 12: 100, 18: 100}, abs=0.01
        )
        with pytest.raises(OtterError, match="never truth"):
            otter.score(tmp_path / "f.grib", tmp_path / name)


@pytest.mark.parametrize("undated", [relabel_leads("time", LEADS), relabel_leads("time", START + LEADS)])
def test_a_file_without_a_start_needs_the_start_option(undated):
    with pytest.raises(OtterError, match="--start"):
        otter.score(undated, TRUTH)
    assert extract_rmse(otter.score(undated, TRUTH, start="2020-01-01")) == pytest.approx(
        {6: 100, 12: 100, 18: 100}, abs=0.01
    )


def test_auroras_assumed_step_is_reported_and_can_be_overridden(caplog):
    twelve_hourly = create_aurora_batch(2).assign_coords(rollout_step=1)
    assert list(extract_rmse(otter.score(twelve_hourly, TRUTH))) == [6]
    assert "6 h is assumed" in caplog.text
    assert list(extract_rmse(otter.score(twelve_hourly, TRUTH, start="2020-01-01"))) == [12]


@pytest.mark.parametrize(
    ("forecast", "cause"),
    [
        (
            relabel_leads("step", LEADS, time=START, valid_time=("step", START + 2 * LEADS)),
            "'time' plus the lead 'step'",
        ),
        (
            relabel_leads("time", START + 2 * LEADS, step=("time", LEADS)),
            "'time' could be.*Rename it to init_time or",
        ),
        (
            relabel_leads("lead_time", LEADS, time=create_cf_coordinate("time", START)),
            "'time' could be the start or the valid time",
        ),
        (relabel_leads("step", [1, 2, 3], time=START), "'step' has no units"),
    ],
)
def test_ambiguous_times_are_rejected(forecast, cause):
    with pytest.raises(OtterError, match=cause):
        otter.score(forecast, TRUTH)


def test_graphcasts_inputs_are_analyses():
    batch = TRUTH.assign_coords(datetime=TRUTH["time"].variable, time=TRUTH["time"].values - START)
    assert extract_rmse(otter.score(FORECASTS["graphcast"], batch))[18] == pytest.approx(100, abs=0.01)


@pytest.mark.parametrize(
    ("name", "attributes", "labels", "stored", "variable", "level", "value"),
    [
        ("VAR_2T", {"units": "K"}, {}, 280, T2M, None, 280),
        ("VAR_10U", {"units": "m s**-1"}, {}, 5, "10m_u_component_of_wind", None, 5),
        ("H", {"units": "m"}, {"lev": ((), 500, {"units": "hPa"})}, 5000, "geopotential", 500, 49033.25),
        ("H500", {"units": "m"}, {}, 5000, "geopotential", 500, 49033.25),
        ("QV", {"units": "kg kg-1"}, {"lev": 850}, 0.004, "specific_humidity", 850, 0.004),
        ("V10M", {"units": "m s-1"}, {}, 5, "10m_v_component_of_wind", None, 5),
        ("PHIS", {"units": "m+2 s-2"}, {}, 900, "geopotential_at_surface", None, 900),
        ("air", {"units": "degK"}, {"level": ((), 2.0, {"units": "m"})}, 280, T2M, None, 280),
        ("uwnd", {"long_name": "4xDaily u-wind at 10 m"}, {}, 5, "10m_u_component_of_wind", None, 5),
        ("hgt", {"units": "m", "level_desc": "Surface"}, {}, 100, "geopotential_at_surface", None, 980.665),
        ("orography", {}, {}, 100, "geopotential_at_surface", None, 980.665),
        ("air_temperature", {}, {"pressure": ((), 85000.0, {"units": "Pa"})}, 280, "temperature", 850, 280),
        ("t_850", {}, {}, 280, "temperature", 850, 280),
        ("u100", {}, {"lead_time": 0 * STEP}, 20, "u_component_of_wind", 100, 20),
        ("field", {"standard_name": "air_pressure_at_sea_level", "units": "hPa"}, {}, 1000, MSL, None, 1e5),
    ],
)
def test_field_names_are_recognised(tmp_path, name, attributes, labels, stored, variable, level, value):
    field = xr.full_like(TRUTH["msl"], stored).assign_attrs(attributes).assign_coords(labels)
    out = run_regrid(tmp_path, field.to_dataset(name=name))
    assert list(out) == [variable] and (out["level"].item() if "level" in out else None) == level
    np.testing.assert_allclose(out[variable], value, 1e-6)


@pytest.mark.parametrize(
    ("name", "attributes", "labels"),
    [
        ("u100", {"long_name": "100 metre U wind component"}, {}),
        ("air", {"long_name": "4xDaily Air temperature at sigma level 995", "level_desc": "Surface"}, {}),
        ("T", {}, {"lev": ((), 850.0, {"units": "hPa", "long_name": "hybrid level at midpoints"})}),
        ("U2M", {}, {}),
    ],
)
def test_similarly_named_fields_are_skipped(tmp_path, name, attributes, labels):
    field = xr.full_like(TRUTH["msl"], 200).assign_attrs(attributes).assign_coords(labels)
    with pytest.raises(OtterError, match=f"Skipped:\n  {name}"):
        run_regrid(tmp_path, field.to_dataset(name=name))


EXPECTED_ERRORS = {
    "in.zarr --grid 32x17": "anemoi",
    "forecast_mismatch": "_850.*_500",
    "forecast.zarr": "never written",
}


@pytest.mark.slow
def test_the_sample_cases(shared, tmp_path, monkeypatch):
    """Each forecast is off by 100 Pa, 50 m2/s2 or 1 K, and each state starts from 102000 Pa at 0N 0E."""
    for case in sorted((shared / "data" / "cases").iterdir()):
        monkeypatch.chdir(case)
        for command in json.loads((case / "expected.json").read_text())["commands"]:
            arguments = [word.replace("OUT", str(tmp_path / "out")) for word in shlex.split(command)]
            result = CliRunner().invoke(app, arguments + ["--overwrite"] * (arguments[0] == "regrid"))
            if (
                causes := [cause for word, cause in EXPECTED_ERRORS.items() if word in command]
            ) and "skip" not in command:
                assert pd.Series([str(result.exception)]).str.contains(causes[0]).all()
                continue
            assert not result.exception, (case, command)
            if arguments[0] == "score":
                table = pd.read_csv(tmp_path / "out.csv").query("metric == 'rmse' and region == 'global'")
                expected = table["variable"].map({MSL: 100, "geopotential": 50, "temperature": 1})
                np.testing.assert_allclose(table["value"], expected, 5e-3, err_msg=command)
            elif MSL in (out := xr.load_dataset(tmp_path / "out.nc")) and "forecast" not in command:
                first = out[MSL].sel(time="2020-01-01T00", latitude=0, longitude=0)
                assert first.item() == pytest.approx(102000, abs=20), (case, command)
