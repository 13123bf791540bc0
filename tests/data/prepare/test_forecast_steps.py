"""Forecasts among the input files are not used as analyses."""

import subprocess
import sys

import numpy as np
import pytest

import otter
from otter.config.load import load_config
from otter.pipeline.plan import Plan
from otter.runtime.errors import OtterError
from tests.data.samples import STEP, create_weather, prepare_dataset, run_regrid, save_dataset, stack_channels
from tests.inference import models


def compute_frames_key(location):
    return Plan(load_config("local", {"data": str(location)})).artifacts.frames.key


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forecast.nc", "forecast.zarr"])
def test_otter_forecast_changes_no_key_and_is_never_truth(tmp_path, monkeypatch, caplog, name):
    monkeypatch.chdir(tmp_path)
    source = save_dataset(models.make_weather(), tmp_path / "in" / "era5.nc")
    path = tmp_path / "in" / name
    key = compute_frames_key(tmp_path / "in")
    otter.forecast(
        models.write_model(tmp_path / "run", crps=True), source, "12h", members=2, out=path
    ).close()
    run_regrid(tmp_path / "in", path, member=1)
    assert compute_frames_key(tmp_path / "in" / "*") == key
    assert f"skipped {path}, {path.with_name('out.nc')}: otter's" in caplog.text
    with pytest.raises(OtterError, match="never training data"):
        compute_frames_key(path)
    with pytest.raises(OtterError, match=r"is missing 2020-01-02T00:00"):
        otter.score(path, tmp_path / "in")


def test_planner_imports_no_array_library():
    code = "import sys, otter.pipeline.plan; print({'xarray', 'netCDF4', 'zarr', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_foreign_forecast_does_not_extend_analyses(tmp_path):
    data = create_weather(40)
    forecast = data.isel(time=slice(23, None)).assign_coords(forecast_reference_time=data.time.values[23])
    save_dataset(data.isel(time=slice(24)), tmp_path / "in" / "analyses.nc")
    save_dataset(forecast, tmp_path / "in" / "forecast.nc")
    dataset, report = prepare_dataset(tmp_path, tmp_path / "in")
    assert len(dataset.times) == 24 and "Skipped the forecast steps for 16 times" in report


@pytest.mark.parametrize(("leads", "count"), [([0, 1], "12 of 24"), ([1, 2], "24 of 24")])
def test_short_forecast_steps_are_used_and_counted(tmp_path, leads, count):
    data = create_weather(24)
    forecast = data.assign_coords(init_time=data.time - STEP * np.tile(leads, 12))
    dataset, report = prepare_dataset(tmp_path, forecast)
    assert np.array_equal(dataset.read(0, 24), stack_channels(data))
    assert f"{count} frames come from another centre's forecast steps" in report
