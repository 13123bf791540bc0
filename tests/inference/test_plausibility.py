"""A forecast that leaves the range of real weather says so, and impossible starts are refused at once."""

import numpy as np
import pytest
import xarray as xr

import otter
from otter.config.variables import VARIABLES
from otter.inference.request import parse_start_times
from tests.inference.models import LEAD, MOMENTS, Q, make_weather, stack_channels, write_model


@pytest.mark.parametrize("name", [None, "forecast.nc", "forecast.zarr"])
def test_the_output_names_the_first_implausible_lead_of_each_start(tmp_path, name):
    model = write_model(tmp_path, head_scale=3, simulated=True)
    starts = ["2020-01-01 18:00", "2020-01-02 00:00"]
    result = otter.forecast(model, make_weather(5), "10d", start=starts, out=name and tmp_path / name)
    result = xr.load_dataset(tmp_path / name, decode_timedelta=True) if name else result
    lower, upper = np.array([VARIABLES[variable].get_bounds(level) for variable, level in MOMENTS]).T
    fields = stack_channels(result)
    assert result[Q].min() >= 0
    is_outside = ((fields.min((3, 4)) < lower) | (fields.max((3, 4)) > upper)).any(2)
    assert is_outside.any(1).all() and not is_outside[:, 0].any()
    hours = result[LEAD].values[is_outside.argmax(1)] // np.timedelta64(1, "h")
    assert result.attrs["implausible"] == f"{starts[0]} from {hours[0]} h; {starts[1]} from {hours[1]} h"
    assert result.attrs["comment"].startswith("SIMULATED") and f"At {hours[0]} h" in result.attrs["comment"]


def test_a_plausible_forecast_has_no_such_attribute(loaded):
    assert not otter.forecast(loaded, make_weather(), "6h").attrs.keys() & {"implausible", "comment"}


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("0001-01-01..9999-01-01/1h", "87,640,657 starts"),
        ("2300-01-01", "outside the years"),
        ("1600-01-01..2000-01-01", "outside the years"),
    ],
)
def test_impossible_starts_are_refused_before_the_model_is_read(start, message):
    with pytest.raises(otter.OtterError, match=message):
        otter.forecast("no such model", make_weather(), start=start)


@pytest.mark.parametrize("name", [None, "forecast.zarr"])
def test_a_hindcast_that_is_too_large_is_refused_before_its_times_are_built(loaded, tmp_path, name):
    with pytest.raises(otter.OtterError, match="GB"):
        otter.forecast(
            loaded, make_weather(), "3660d", start="1950-01-01..2050-01-01/1h", out=name and tmp_path / name
        )


def test_a_step_longer_than_the_range_gives_its_first_start():
    assert parse_start_times(f"2020-01-01..2020-01-02/{10**30}h") == [np.datetime64("2020-01-01")]
