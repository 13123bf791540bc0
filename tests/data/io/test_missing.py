"""Values are missing however the format says so, and only then."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import otter
from otter.runtime.errors import OtterError
from tests.data.samples import STEP, create_weather, run_regrid, save_dataset

U = "10m_u_component_of_wind"
GRID = create_weather(4).drop_vars("level").coords.to_dataset()
WIND = np.random.default_rng(0).uniform(2, 20, (4, 7, 12)).round(2).astype("f4")
DIMS = ("time", "latitude", "longitude")


def write_netcdf(path, dtype, attributes):
    """Return an open file, and its variable u10, which takes stored values."""
    file = netCDF4.Dataset(save_dataset(GRID, path), "a")
    variable = file.createVariable("u10", dtype, DIMS)
    variable.set_auto_maskandscale(False)
    variable.setncatts(attributes)
    return file, variable


def assert_missing(out, missing, name=U, values=WIND):
    np.testing.assert_allclose(out[name], np.where(missing, np.nan, values), atol=1e-4)


PACKED = {"scale_factor": 0.01, "add_offset": 10.0}


@pytest.mark.parametrize(
    ("dtype", "attributes", "low", "high"),
    [
        ("f4", {"valid_range": np.float32([5, 15])}, 5, 15),
        ("f4", {"valid_min": 5}, 5, 99),
        ("f4", {"valid_max": float(str(WIND[0, 0, 0]))}, 0, WIND[0, 0, 0]),
        ("i2", PACKED | {"valid_range": np.int16([-500, 500])}, 5, 15),
        ("i2", PACKED | {"valid_max": np.int16(500)}, 0, 15),
        ("i2", PACKED | {"valid_range": np.float32([5, 15])}, 5, 15),
        ("i2", PACKED | {"scale_factor": -0.01, "valid_min": np.int16(-500)}, 0, 15),
        ("f4", {"valid_range": np.int16([-32765, -20000])}, 0, 99),  # left from before unpacking
    ],
)
def test_values_outside_the_valid_range_are_missing(tmp_path, dtype, attributes, low, high):
    file, variable = write_netcdf(tmp_path / "a.nc", dtype, attributes)
    with file:
        variable[:] = WIND if dtype == "f4" else ((WIND - 10) / attributes["scale_factor"]).round()
    assert_missing(run_regrid(tmp_path, tmp_path / "a.nc"), (low > WIND) | (high < WIND))
    if dtype == "i2":
        with xr.open_dataset(tmp_path / "a.nc", mask_and_scale=False) as data:
            store = save_dataset(data, tmp_path / "a.zarr")
        assert_missing(run_regrid(tmp_path, store), (low > WIND) | (high < WIND))


def test_a_missing_value_of_another_type_is_missing(tmp_path):
    file, variable = write_netcdf(tmp_path / "a.nc", "f4", {"missing_value": -99.9})
    with file:
        variable[:] = np.where(WIND > 15, -99.9, WIND)
    assert_missing(run_regrid(tmp_path, tmp_path / "a.nc"), WIND > 15)


def test_unwritten_packed_netcdf_is_missing_but_its_minimum_is_not(tmp_path):
    file, variable = write_netcdf(tmp_path / "a.nc", "i2", {"scale_factor": 0.001, "add_offset": 10.0})
    values, missing = WIND.copy(), np.ones(WIND.shape, bool)
    values[0, 0] = values[0, 3, 3] = 10 - 32.767
    with file:
        for written in (np.s_[:2], np.s_[2, :3]):
            variable[written], missing[written] = ((values[written] - 10) * 1000).round(), False
    assert_missing(run_regrid(tmp_path, tmp_path / "a.nc"), missing, values=values)


def create_zarr(path, version, name="u10", dims=DIMS, attributes=None, **options):
    GRID.to_zarr(path, zarr_format=version, consolidated=False)
    attributes = (attributes or {}) | ({"_ARRAY_DIMENSIONS": dims} if version == 2 else {})
    options = {"dtype": "f4", "fill_value": 0} | options | ({"dimension_names": dims} if version == 3 else {})
    shape = [GRID.sizes[dim] for dim in dims]
    return zarr.open_group(path).create_array(name, shape=shape, attributes=attributes, **options)


@pytest.mark.parametrize(
    ("version", "options", "unwritten"),
    [
        (3, {"chunks": (1, 4, 3), "shards": (2, 8, 12)}, np.s_[1, :4, 3:6]),
        (3, {"chunks": (1, 7, 12), "fill_value": 7.0}, np.s_[2]),
        (3, {"chunks": (4, 7, 12)}, np.s_[2:, 4:]),
        (3, {"chunks": (1, 1, 12)}, np.s_[3]),
        (3, {"chunks": (1, 1, 1)}, np.s_[3]),
        (2, {"chunks": (2, 7, 12), "fill_value": None}, np.s_[2:]),
        (2, {"chunks": (1, 7, 6), "dtype": "i2", "attributes": PACKED}, np.s_[0, :, 6:]),
        (
            3,
            {"chunks": (1, 7, 6), "dtype": "i2", "attributes": PACKED | {"_FillValue": -1e4}},
            np.s_[0, :, 6:],
        ),
    ],
)
def test_any_unwritten_part_of_a_store_is_missing(tmp_path, version, options, unwritten):
    array = create_zarr(tmp_path / "a.zarr", version, **options)
    values, missing = WIND.copy(), np.zeros(WIND.shape, bool)
    values[1, 6] = values[1, 5, 7] = 0  # a calm pole and a calm point
    missing[unwritten] = True
    stored = ((values - 10) * 100).round() if "attributes" in options else values
    array[:] = np.where(missing, options.get("fill_value") or 0, stored)
    assert_missing(run_regrid(tmp_path, tmp_path / "a.zarr"), missing, values=values)


def test_an_unwritten_static_field_is_missing(tmp_path):
    create_zarr(tmp_path / "a.zarr", 3, "lsm", DIMS[1:])
    assert run_regrid(tmp_path, tmp_path / "a.zarr")["land_sea_mask"].isnull().all()


def test_an_unwritten_part_of_an_opened_store_is_missing(tmp_path):
    create_zarr(tmp_path / "a.zarr", 3)[:3] = WIND[:3]
    truth = GRID.assign(u10=(DIMS, WIND))
    store = xr.open_zarr(tmp_path / "a.zarr", chunks=None, consolidated=False)
    forecast = truth.expand_dims(step=[0 * STEP])
    with pytest.raises(OtterError, match="2020-01-01T18:00 has NaN"):
        otter.score(forecast, store)


@pytest.mark.parametrize("epoch", ["1970-01-01", "2020-01-01"])
def test_a_frame_without_a_written_time_is_absent(tmp_path, epoch):
    encoding = {"time": {"units": f"hours since {epoch}"}}
    GRID.assign(u10=(DIMS, WIND)).to_zarr(tmp_path / "a.zarr", encoding=encoding, consolidated=False)
    zarr.open_array(tmp_path / "a.zarr" / "time")[3] = 0
    out = run_regrid(tmp_path, tmp_path / "a.zarr")
    assert np.array_equal(out["time"], np.datetime64("2020-01-01") + STEP * np.arange(3))
    assert np.array_equal(out[U], WIND[:3])
