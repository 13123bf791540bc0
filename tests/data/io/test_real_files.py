"""Each real file is read as its format's library reads it, or rejected with the cause."""

import eccodes
import numpy as np
import pytest
import xarray as xr

from otter.core.task import Channel
from otter.data.io.grid import Grid
from otter.data.io.reader import Reader
from otter.runtime.errors import OtterError
from tests.data.samples import MSL, T2M, prepare_dataset, run_regrid

U10, V10 = "10m_u_component_of_wind", "10m_v_component_of_wind"
U, V = "u_component_of_wind", "v_component_of_wind"


def read_on_native_grid(path, variable, level, member=None):
    reader = Reader({"file": str(path)})
    parts = [p for p in reader.scan(member).parts if p.variable == variable and level in p.levels]
    times, grid = np.unique(np.concatenate([p.entries["time"] for p in parts])), parts[0].grid.ordered
    frames = reader.read(parts, [Channel(variable=variable, level=level, units="")], times, grid)
    assert not frames.defects
    coordinates = {"time": times, "latitude": list(grid.latitude), "longitude": list(grid.longitude)}
    return xr.DataArray(frames.values[:, 0], coordinates)


@pytest.mark.parametrize(
    ("file", "name", "variable", "level"),
    [
        ("era5/era5_msl_20251201_20260214.nc", "msl", MSL, None),
        ("era5/gfs_wind10_20260419_20260505.nc", "v10", V10, None),
        ("era5/era5_static_240x121.nc", "land_sea_mask", "land_sea_mask", None),
        ("era5/era5_tl31_19590102T00.nc", "specific_humidity", "specific_humidity", 50),
        ("files/cds_new_scalar_coords.nc", "v", V, 850),
        ("files/legacy_packed_t_37_levels.nc", "t", "temperature", 925),
        ("files/legacy_surface_z.nc", "z", "geopotential_at_surface", None),
    ],
)
def test_netcdf_matches_xarray(shared, file, name, variable, level):
    actual = read_on_native_grid(shared / "data" / file, variable, level)
    source = xr.load_dataset(shared / "data" / file)[name].sortby("latitude")
    source = source.sel(level=level) if "level" in source.dims else source
    expected = source.transpose(..., "latitude", "longitude").values.astype(np.float32)
    assert np.array_equal(actual.squeeze(), expected.squeeze())
    if variable not in ("land_sea_mask", "geopotential_at_surface"):
        assert np.array_equal(
            actual.time, np.ravel(source["valid_time" if "valid_time" in source.coords else "time"])
        )


@pytest.mark.parametrize(
    ("file", "keys", "variable", "level", "scale", "count"),
    [
        ("era5_members.grib", {"shortName": "t", "level": 850, "number": 3}, "temperature", 850, 1, 4),
        ("ifs_time_by_step.grib", {"shortName": "z", "level": 500}, "geopotential", 500, 1, 8),
        ("open_data_2t_msl.grib2", {"shortName": "2t"}, T2M, None, 1, 2),
        ("open_data_2t_msl.grib2", {"shortName": "msl"}, MSL, None, 1, 2),
        ("gfs_state.grib2", {"shortName": "gh", "level": 500}, "geopotential", 500, 9.80665, 1),
        ("gfs_state.grib2", {"shortName": "prmsl"}, MSL, None, 1, 1),
        ("gfs_state.grib2", {"shortName": "u", "level": 850}, U, 850, 1, 1),
        # The second field of its message.
        ("gfs_state.grib2", {"shortName": "v", "level": 850}, V, 850, 1, 1),
        ("gfs_state.grib2", {"shortName": "10v"}, V10, None, 1, 1),
    ],
)
@pytest.mark.slow
def test_grib_matches_eccodes(shared, file, keys, variable, level, scale, count):
    path = shared / "data/files" / file
    actual, match_count = read_on_native_grid(path, variable, level, keys.get("number")), 0
    with path.open("rb") as stream:
        while handle := eccodes.codes_grib_new_from_file(stream):
            if all(eccodes.codes_get(handle, key) == value for key, value in keys.items()):
                day, hour = (eccodes.codes_get(handle, key) for key in ("validityDate", "validityTime"))
                field = actual.sel(time=f"{day}T{hour:04d}")
                for latitude, longitude in ((60, 0), (-30, 210), (30, 90)):
                    point = eccodes.codes_grib_find_nearest(handle, latitude, longitude)[0]
                    value = field.sel(latitude=point.lat, longitude=point.lon % 360, method="nearest")
                    assert float(value) == pytest.approx(point.value * scale, rel=1e-6)
                match_count += 1
            eccodes.codes_release(handle)
    assert match_count == count == len(actual.time)


def test_open_data_has_the_right_orientation(shared):
    noon = read_on_native_grid(shared / "data/files/open_data_2t_msl.grib2", T2M, None)[1]
    sahara, pacific, tibet = (noon.sel(latitude=y, longitude=x) for y, x in ((20, 10), (34, 178), (34, 88)))
    assert sahara > 295 > pacific > 285 > 270 > tibet


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("cds_new_regional.nc", "cds_new_regional.nc is regional: it covers latitudes 47.3 to 55.05"),
        ("era5_members.grib", "10 ensemble members"),
        ("wb2_64x32.zmetadata.json", "not a netCDF or GRIB file"),
    ],
)
def test_an_unusable_file_is_rejected(shared, tmp_path, file, cause):
    with pytest.raises(OtterError, match=cause):
        run_regrid(tmp_path, shared / "data/files" / file)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "preset", "cause"),
    [
        ("files/gfs_state.grib2", "paper", "lacks specific_humidity; vertical_velocity at 50 hPa"),
        ("era5/era5_tl31_19590102T00.nc", "local", "a single time, 1959-01-02 00:00"),
        ("era5/era5_static_240x121.nc", "local", "no field to predict"),
        ("era5/*_2026*.nc", "local", "No time has all the fields: mean_sea_level_pressure covers 2025-12-01"),
    ],
)
def test_data_unfit_for_training_is_rejected(shared, tmp_path, data, preset, cause):
    with pytest.raises(OtterError, match=cause):
        prepare_dataset(tmp_path, shared / "data" / data, preset)


def test_real_series_have_no_bad_frame_and_starts_in_each_split(shared, tmp_path):
    wind, _ = prepare_dataset(tmp_path, shared / "data/era5/gfs_wind10_20260419_20260505.nc")
    assert [channel.name for channel in wind.task.channels] == [U10, V10]
    assert [len(wind.find_starts(split, 4, 4)) for split in ("train", "validation", "test")] == [40, 3, 8]
    pressure, _ = prepare_dataset(tmp_path, shared / "data/era5/era5_[ms]*.nc")
    assert pressure.static.shape == (5, 73, 144)
    assert Grid(pressure.task.latitude, pressure.task.longitude) == Grid.from_name("144x73")
    assert wind.timeline.valid_frames.all() and pressure.timeline.valid_frames.all()


@pytest.mark.parametrize(
    ("file", "name"), [("era5_msl_20251201_20260214.nc", "msl"), ("gfs_wind10_20260419_20260505.nc", "v10")]
)
def test_a_flipped_real_frame_is_detected(shared, tmp_path, file, name):
    data = xr.load_dataset(shared / "data/era5" / file)
    data[name].values[20] = data[name].values[20, ::-1]
    dataset, _ = prepare_dataset(tmp_path, data.drop_encoding())
    assert np.flatnonzero(~dataset.timeline.valid_frames).tolist() == [20]
