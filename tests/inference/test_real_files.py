"""A model that the workflow trained, briefly, on real ERA5 sea-level pressure."""

import json

import numpy as np
import pytest
import xarray as xr

import otter
from tests.commands import TINY_DEMO, run_snakemake
from tests.inference.models import LEAD, MSL, write_model

PRESSURE = "data/era5/era5_msl_20251201_20260214.nc"


@pytest.fixture(scope="module")
def results(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")
    settings = {name: TINY_DEMO[name] for name in ("model", "training", "scoring")}
    settings |= {"preset": "local", "data": str(shared / PRESSURE), "machine": {"threads": 1}}
    targets = ["results/local/scores/base/metrics.csv", "results/local/runs/base/cost.json"]
    run_snakemake(directory, *targets, settings=settings)
    return directory / "results/local"


@pytest.mark.slow
def test_a_forecast_from_a_subset_equals_the_one_that_the_workflow_scored(shared, results, tmp_path):
    (part,) = results.glob("store/score_parts/base-*/1of*")
    start = np.datetime64(json.loads((part / "part.json").read_text())["starts"][0])
    with xr.open_dataset(shared / PRESSURE) as dataset:
        dataset.sel(valid_time=slice(None, start)).tail(valid_time=4).to_netcdf(tmp_path / "subset.nc")
    forecast = otter.forecast(results / "runs/base", tmp_path / "subset.nc", "1d")
    scored = np.load(part / "maps.npz")["fields"][0, 0, 0]
    assert forecast["time"].values[0] == start and forecast.attrs["simulated"] == "false"
    np.testing.assert_allclose(forecast[MSL].isel({LEAD: -1})[0], scored, rtol=0, atol=0.05)  # Pa


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cds_new_regional.nc", "is regional: it covers latitudes 47.3 to 55.05"),
        ("cds_new_scalar_coords.nc", f"missing {MSL}, which the model needs. It holds u_component_of_wind"),
        (
            "open_data_2t_msl.grib2",
            f"apart:\n  2023-11-24 18:00: {MSL} is missing\n  2023-11-25 00:00: {MSL} is missing\nThe",
        ),
    ],
)
def test_errors_name_what_other_real_files_lack(shared, name, text, tmp_path):
    run = write_model(tmp_path, grid="72x37", channels=[(MSL, None)])
    with pytest.raises(otter.OtterError, match=text):
        otter.forecast(run, shared / "data/files" / name)
