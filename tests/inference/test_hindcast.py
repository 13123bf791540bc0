import numpy as np
import pytest
import xarray as xr

import otter
from otter.inference.request import parse_start_times
from otter.runtime.errors import OtterError
from tests.data.server import serve_directory
from tests.inference.models import MSL, make_weather


def test_lists_and_ranges_of_starts_are_parsed():
    starts = parse_start_times(["2020-01-03", "2020-01-01..2020-01-02/12h", np.datetime64("2020-01-02")])
    assert starts.astype("M8[h]").astype(str).tolist() == [
        f"2020-01-{time}" for time in ("01T00", "01T12", "02T00", "03T00")
    ]
    with pytest.raises(OtterError, match=r"FIRST\.\.LAST"):
        parse_start_times("2020-01-02..2020-01-01")


@pytest.mark.parametrize("name", ["hindcast.nc", "hindcast.zarr"])
def test_a_hindcast_equals_single_forecasts_and_can_be_scored(loaded_crps, name, tmp_path):
    make_weather(12).to_netcdf(data := tmp_path / "data.nc")
    options = {"lead": "12h", "members": 2}
    hindcast = otter.forecast(
        loaded_crps, data, start="2020-01-02..2020-01-03/12h", out=tmp_path / name, **options
    )
    single = otter.forecast(loaded_crps, data, start="2020-01-02T12:00", **options)
    xr.testing.assert_equal(hindcast.isel(time=[1]), single)
    assert otter.score(tmp_path / name, data).attrs["starts"] == 3


def test_a_start_without_its_history_stops_a_hindcast_before_any_step(run, monkeypatch):
    monkeypatch.setattr("otter.inference.ensemble.Ensemble.rollout", None)
    with pytest.raises(OtterError, match="Cannot start at 2020-01-04"):
        otter.forecast(run, make_weather(12), "6h", start="2020-01-02..2020-01-04")


def test_only_the_required_frames_are_fetched_from_a_store(run, tmp_path):
    data = make_weather(24)
    chunks = {name: {"chunks": (1, *array.shape[1:])} for name, array in data.items()}
    data.to_zarr(tmp_path / "era5.zarr", zarr_format=2, encoding=chunks)
    with serve_directory(tmp_path) as server:
        otter.forecast(run, f"{server.url}/era5.zarr", "6h", start=["2020-01-02", "2020-01-06"])
    fetched = {path.rpartition("/")[2] for path in server.requests if MSL in path and "/." not in path}
    assert fetched == {f"{frame}.0.0" for frame in (1, 2, 3, 4, 17, 18, 19, 20)}
