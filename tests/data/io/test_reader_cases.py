"""The sample files in other tools' layouts give their known results."""

import pytest
import xarray as xr

import otter
from otter.data.prepare.export import export_regridded
from otter.runtime.errors import OtterError
from tests.data.io.test_producers import extract_rmse


@pytest.fixture
def cases(shared):
    return shared / "data" / "reader_cases"


def regrid_case(path, directory):
    export_regridded([str(path)], directory / "out.nc", "16x9")
    return xr.load_dataset(directory / "out.nc")


@pytest.mark.parametrize(
    ("case", "forecast", "hours"),
    [
        ("ace_starts_along_sample", "one.nc", [6, 12]),
        ("ace_starts_along_sample", "two.nc", [6, 12]),
        ("credit_time_is_valid", "forecast", [6, 12, 24]),
        ("fuxi_channels_along_level", "forecast", [6, 12]),
        ("relative_humidity_as_fraction", "forecast.nc", [6, 12]),
    ],
)
def test_the_error_is_one(cases, case, forecast, hours):
    scores = otter.score(cases / case / forecast, cases / case / "truth.nc")
    assert extract_rmse(scores) == pytest.approx(dict.fromkeys(hours, 1), 1e-4)


@pytest.mark.parametrize("other", ["geavg", "gespr"])
def test_only_members_are_scored(cases, other):
    case = cases / "grib_ensemble_mean_as_member"
    scores = otter.score([case / "gep*.grib2", case / f"{other}.grib2"], case / "truth.nc")
    values = scores.query("region == 'global'").set_index("metric")["value"]
    assert scores.attrs["members"] == 3
    assert values[["rmse", "crps", "spread"]].tolist() == pytest.approx([1, 1 / 3, 3], 1e-3)


@pytest.mark.parametrize(
    ("case", "forecast"),
    [("daily_mean_as_truth", "forecast.grib2"), ("precipitation_since_start", "forecast.nc")],
)
def test_statistics_over_time_are_not_scored(cases, case, forecast):
    with pytest.raises(OtterError, match="over time"):
        otter.score(cases / case / forecast, cases / case / "truth.nc")


def test_a_monthly_mean_is_not_regridded(cases, tmp_path):
    with pytest.raises(OtterError, match="over time"):
        regrid_case(cases / "grib_monthly_mean_as_instant", tmp_path)


@pytest.mark.parametrize(
    ("file", "means"),
    [
        (
            "cf_scalar_level_of_another_field/z500_t850.nc",
            {"geopotential_500": 53936.575, "temperature_850": 275},
        ),
        (
            "cf_scalar_level_of_another_field/z500_t2m.nc",
            {"geopotential_500": 53936.575, "2m_temperature": 288},
        ),
        ("relative_humidity_as_fraction/truth.nc", {"relative_humidity_500": 53}),
        (
            "earthkit_unit_names/pl.nc",
            {"temperature_500": 250, "u_component_of_wind_500": 10, "geopotential_500": 54000}
            | {"vertical_velocity_500": 0, "specific_humidity_500": 0.002},
        ),
    ],
)
def test_the_fields_have_their_means(cases, tmp_path, file, means):
    actual = {}
    for name, array in regrid_case(cases / file, tmp_path).mean(["time", "latitude", "longitude"]).items():
        actual |= (
            array.to_series().dropna().add_prefix(f"{name}_").to_dict()
            if array.dims
            else {name: array.item()}
        )
    assert actual == pytest.approx(means, 1e-5, 1e-9)


def test_alternate_rows(cases, tmp_path):
    field = regrid_case(cases / "grib_alternate_rows", tmp_path)["2m_temperature"]
    assert field.sel(latitude=22.5, longitude=90).item() == pytest.approx(284.461, abs=1e-3)


def test_the_valid_range(cases, tmp_path):
    field = regrid_case(cases / "packed_valid_range", tmp_path)["u_component_of_wind"]
    assert (field.isnull().sum(), field.max()) == (8, pytest.approx(9.245, abs=1e-3))
