"""The same data in each common layout gives the same arrays, or an error that names the cause."""

import gzip
import zipfile

import eccodes
import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

from otter.cli import app
from otter.data.prepare.export import export_regridded
from otter.runtime.errors import OtterError
from tests.data.samples import (
    LATITUDE,
    MSL,
    STEP,
    T2M,
    W,
    create_weather,
    run_regrid,
    save_dataset,
    stack_channels,
    write_grib,
)

DATA = create_weather(4)
SHORT_NAMES = {W: "w", T2M: "t2m", MSL: "msl"}
FIELD = DATA[T2M].values[0]


def convert_units(data, name, units, scale=1, offset=0):
    return data.assign({name: (data[name].astype(float) * scale + offset).assign_attrs(units=units)})


def split_by_step(data):
    """Return two starts with two leads each, as cfgrib writes them."""
    runs = [data.isel(time=[n, n + 1]).drop_vars("time").rename(time="step") for n in (0, 2)]
    return xr.concat(runs, "time").assign_coords(time=data.time.values[::2], step=STEP * np.arange(2))


VARIANTS = {
    "new_cds": lambda d: (
        d.rename({**SHORT_NAMES, "time": "valid_time", "level": "pressure_level"})
        .isel(pressure_level=[1, 0], latitude=slice(None, None, -1))
        .assign_coords(number=0, expver=("valid_time", ["0001", "0001", "0005", "0005"]))
    ),
    "legacy_cds": lambda d: d.rename(SHORT_NAMES).assign_coords(
        level=d.level.assign_attrs(units="millibars")
    ),
    "cmip": lambda d: d.rename(
        {W: "wap", T2M: "tas", MSL: "psl", "latitude": "lat", "longitude": "lon", "level": "plev"}
    ).assign_coords(plev=("plev", [50000.0, 85000.0], {"units": "Pa"}), height=2.0),
    "upper_case": lambda d: d.rename({T2M: "T2M", "latitude": "Latitude", "time": "TIME"}),
    "standard_names": lambda d: d.rename(latitude="y").assign_coords(
        y=("y", LATITUDE, {"standard_name": "latitude"})
    ),
    "from_minus_180": lambda d: d.assign_coords(longitude=(d.longitude + 180) % 360 - 180).sortby(
        "longitude"
    ),
    "any_axis_order": lambda d: d.transpose("longitude", "level", "latitude", "time"),
    "shuffled_times": lambda d: d.isel(time=[2, 0, 3, 1]),
    "repeated_times": lambda d: d.isel(time=[0, 1, 1, 2, 3, 0]),
    "other_units": lambda d: convert_units(convert_units(d, T2M, "degC", 1, -273.15), MSL, "hPa", 0.01),
    "other_spelling": lambda d: convert_units(d, W, "Pa/s"),
    "no_units": lambda d: d.drop_attrs(),
    "singleton_axes": lambda d: d.expand_dims(number=[0], height=[2]),
    "time_by_step": split_by_step,
    "time_by_step_with_valid_time": lambda d: split_by_step(d).pipe(
        lambda s: s.assign_coords(valid_time=s.time + s.step)
    ),
    "row_major": lambda d: d.stack(values=("latitude", "longitude")).reset_index("values"),
    "column_major": lambda d: d.stack(values=("longitude", "latitude")).reset_index("values"),
    "float_days": lambda d: d.assign_coords(
        time=("time", np.arange(4) / 4 - 1e-7, {"units": "days since 2020-01-01"})
    ),
    "derived_field_with_inherited_name": lambda d: d.assign(
        anomaly=(d[T2M] - 1).assign_attrs(GRIB_shortName="2t")
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_layout_makes_no_difference(tmp_path, variant):
    out = run_regrid(tmp_path, VARIANTS[variant](DATA))
    xr.testing.assert_allclose(out.reset_coords(drop=True), DATA, rtol=1e-7)


def test_files_are_joined_by_label(tmp_path):
    subsets = [DATA[[W]].sel(level=850), DATA[[W]].sel(level=[500]), DATA[[T2M, MSL]].isel(time=[3, 2, 1])]
    last = save_dataset(DATA[[T2M, MSL]].isel(time=[0, 1]), tmp_path / "with space.zarr")
    xr.testing.assert_equal(run_regrid(tmp_path, *subsets, last), DATA)


def test_descending_latitude_is_regridded_like_ascending(tmp_path):
    ramp = DATA[[T2M]] * 0 + 250 + DATA.latitude / 2
    up, down = (
        run_regrid(tmp_path, ramp.isel(latitude=slice(None, None, direction)), grid="8x4")
        for direction in (1, -1)
    )
    xr.testing.assert_allclose(up, down)
    assert (np.diff(up[T2M][0, :, 0]) > 10).all()


def test_final_era5_wins_over_preliminary(tmp_path):
    values = xr.DataArray([[280, 281, np.nan], [np.nan, 282, 283]], {"expver": [1, 5], "time": DATA.time[:3]})
    data = (values + 0 * DATA[T2M]).to_dataset(name="t2m")
    assert run_regrid(tmp_path, data)[T2M][:, 0, 0].values.tolist() == [280, 281, 283]
    preliminary, final = (data.sel(expver=n).dropna("time").assign_coords(expver=f"000{n}") for n in (5, 1))
    assert run_regrid(tmp_path, preliminary, final)[T2M][:, 0, 0].values.tolist() == [280, 281, 283]


@pytest.mark.parametrize("edition", [1, 2])
def test_grib_origin_and_scanning_are_read_from_each_message(tmp_path, edition):
    west = {"longitudeOfFirstGridPointInDegrees": -180, "longitudeOfLastGridPointInDegrees": 150}
    south = {"latitudeOfFirstGridPointInDegrees": -90, "latitudeOfLastGridPointInDegrees": 90}
    path = write_grib(
        tmp_path / "t.grib",
        (FIELD[::-1], {"shortName": "2t"}),
        (np.roll(FIELD[::-1], 6, 1), {"shortName": "2t", "dataTime": 600, **west}),
        (FIELD, {"shortName": "2t", "dataTime": 1200, "jScansPositively": 1, **south}),
        (FIELD[::-1].T, {"shortName": "2t", "dataTime": 1800, "jPointsAreConsecutive": 1}),
        edition=edition,
    )
    np.testing.assert_allclose(run_regrid(tmp_path, path)[T2M], [FIELD] * 4, atol=1e-4)


def test_grib_keeps_fields_of_different_level_types_apart(tmp_path):
    ones = np.ones((7, 12))
    path = write_grib(
        tmp_path / "all.grib2",
        (280 * ones, {"shortName": "2t"}),
        (3 * ones, {"shortName": "10u"}),
        (900 * ones, {"shortName": "z"}),
        (5500 * ones, {"shortName": "gh", "level": 500}),
        (1400 * ones, {"shortName": "gh", "level": 850}),
        (14000 * ones, {"shortName": "z", "level": 850}),
        (ones, {"shortName": "wz", "level": 850}),
        (250 * ones, {"shortName": "t", "typeOfLevel": "hybrid", "level": 100}),
    )
    out = run_regrid(tmp_path, path).isel(time=0, latitude=0, longitude=0)
    assert {name: out[name].values.tolist() for name in out} == {
        T2M: 280,
        "10m_u_component_of_wind": 3,
        "geopotential_at_surface": 900,
        "geopotential": [pytest.approx(53936.575), 14000],
    }


def test_an_analysis_wins_over_a_forecast_whatever_the_stream(tmp_path):
    ones = np.ones((7, 12))
    oper = write_grib(
        tmp_path / "oper.grib2", *(((280 + h) * ones, {"shortName": "2t", "step": h}) for h in (0, 6, 12))
    )
    scda = write_grib(tmp_path / "scda.grib2", (270 * ones, {"shortName": "2t", "dataTime": 600}))
    assert run_regrid(tmp_path, oper, scda)[T2M][:, 0, 0].values.tolist() == [280, 270, 292]


def test_a_grib_bitmap_is_not_read_as_9999(tmp_path, caplog):
    values = np.full((7, 12), 900.0)
    values[0, 0] = 9999
    out = run_regrid(
        tmp_path, write_grib(tmp_path / "z.grib", (values, {"shortName": "z", "bitmapPresent": 1}))
    )
    assert np.argwhere(np.isnan(out.geopotential_at_surface.values)).tolist() == [[6, 0]]
    assert "NaN or a fill value at 1 of 84 points" in caplog.text


def test_an_ensemble_needs_a_selected_member(tmp_path):
    members = xr.concat([DATA, create_weather(4, seed=1)], xr.DataArray([3, 7], dims="number", name="number"))
    with pytest.raises(OtterError, match="2 ensemble members, numbered 3 to 7"):
        run_regrid(tmp_path, members)
    for files in ([members], [members.isel(number=0), members.isel(number=1)]):
        xr.testing.assert_equal(run_regrid(tmp_path, *files, member=7), create_weather(4, seed=1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: convert_units(d, W, "m s**-1"), r"its unit is 'm s\*\*-1'"),
        (lambda d: d.assign_coords(level=[100, 137]), "model levels"),
        (lambda d: d.assign_coords(level=d.level.assign_attrs(units="m")), "model levels or heights"),
        (lambda d: d.isel(level=0, drop=True), "has no pressure level"),
        (
            lambda d: (55000 + d[W][:, 0].drop_attrs()).drop_vars("level").to_dataset(name="z"),
            "pressure level",
        ),
        (lambda d: d.drop_vars("time"), "no time coordinate"),
        (lambda d: d.convert_calendar("noleap"), "standard calendar"),
        (lambda d: d.drop_vars("latitude"), "no latitude and longitude"),
        (lambda d: d.expand_dims(quantile=[0.1, 0.9]), "axis 'quantile'"),
        (
            lambda d: (
                d.stack(values=("latitude", "longitude")).reset_index("values").isel(values=slice(3, None))
            ),
            "reduced Gaussian",
        ),
    ],
)
def test_an_unidentifiable_field_is_rejected(tmp_path, change, cause):
    with pytest.raises(OtterError, match=cause):
        run_regrid(tmp_path, change(DATA[[W]]))


def test_spectral_grib_is_rejected(tmp_path):
    handle = eccodes.codes_grib_new_from_samples("sh_pl_grib2")
    (tmp_path / "t63.grib").write_bytes(eccodes.codes_get_message(handle))
    with pytest.raises(OtterError, match="type 'sh'"):
        run_regrid(tmp_path, tmp_path / "t63.grib")


def test_a_corrupt_or_unsupported_file_is_rejected(tmp_path):
    valid = save_dataset(DATA, tmp_path / "valid.nc").read_bytes()
    classic = bytes(create_weather(20).to_netcdf(engine="scipy"))
    messages = write_grib(tmp_path / "valid.grib", *[(FIELD, {"shortName": "2t"})] * 2).read_bytes()
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        archive.writestr("a.nc", valid)
        archive.writestr("b.nc", valid)
    for content, cause in [
        ((tmp_path / "x.zip").read_bytes(), "is a ZIP archive. Unpack it"),
        (gzip.compress(valid), "gzip"),
        (b"\n<!DOCTYPE html><title>503</title>", "web page"),
        (b"", "empty"),
        (valid[: len(valid) // 2], "truncated"),
        (classic[: len(classic) // 2], "truncated"),
        (classic[:-40], "truncated"),
        (messages[:-40], "truncated"),
    ]:
        (tmp_path / "x.nc").write_bytes(content)
        with pytest.raises(OtterError, match=cause):
            run_regrid(tmp_path, tmp_path / "x.nc")


def test_missing_levels_are_listed(tmp_path):
    with pytest.raises(OtterError, match="lacks vertical_velocity at 100, 150, 400, 600 hPa"):
        run_regrid(tmp_path, DATA, levels=[100, 150, 400, 500, 600])


def test_the_output_replaces_no_input_or_directory(tmp_path):
    path = save_dataset(DATA, tmp_path / "data.zarr")
    (tmp_path / "notes.zarr").mkdir()
    for out, cause in [
        (path, "also an input"),
        (tmp_path / "notes.zarr", "is not a .zarr output"),
        (tmp_path / "x.csv", ".nc"),
    ]:
        with pytest.raises(OtterError, match=cause):
            export_regridded([str(path)], out, "12x7")
    xr.testing.assert_equal(xr.load_dataset(path, engine="zarr"), DATA)


def test_the_command_writes_zarr_with_exact_times(tmp_path, monkeypatch):
    for n in range(4):
        save_dataset(DATA.isel(time=n).rename(SHORT_NAMES), tmp_path / "my data" / f"{n}.nc")
    command = ["regrid", "my data", "--grid", "12x7", "--out", "out.zarr"]
    monkeypatch.chdir(tmp_path)
    CliRunner().invoke(app, command, catch_exceptions=False)
    out = xr.load_dataset(tmp_path / "out.zarr", engine="zarr")
    assert np.array_equal(stack_channels(out), stack_channels(DATA)) and np.array_equal(out.time, DATA.time)
    assert out[W].units == "Pa s**-1"


def test_an_output_is_replaced_only_when_asked(tmp_path):
    out = save_dataset(create_weather(2, seed=1), tmp_path / "out.nc")
    arguments = ["regrid", str(save_dataset(DATA, tmp_path / "in.nc")), "--grid", "12x7", "--out", str(out)]
    assert "give --overwrite" in str(CliRunner().invoke(app, arguments).exception)
    xr.testing.assert_equal(xr.load_dataset(out), create_weather(2, seed=1))
    CliRunner().invoke(app, [*arguments, "--overwrite"], catch_exceptions=False)
    xr.testing.assert_equal(xr.load_dataset(out), DATA)


@pytest.mark.parametrize("packing", ["jpeg", "png", "ieee", "ccsds", "second_order", "complex"])
def test_every_grib_packing(tmp_path, packing):
    field = 250 + 10 * (FIELD // 10 - 25)  # ecCodes cannot write a PNG that is larger than its values
    message = field[::-1], {"shortName": "2t"}
    simple = write_grib(tmp_path / "a.grib", message, edition=1 if packing == "second_order" else 2)
    handle = eccodes.codes_new_from_message(simple.read_bytes())
    eccodes.codes_set(handle, "packingType", f"grid_{packing}")
    assert eccodes.codes_get(handle, "packingType") == f"grid_{packing}"
    simple.write_bytes(eccodes.codes_get_message(handle))
    np.testing.assert_allclose(run_regrid(tmp_path, tmp_path / "a.grib")[T2M][0], field, atol=1e-3)


@pytest.mark.parametrize("version", [2, 3])
def test_zarrs_fill_value_of_zero_is_a_value_unless_the_chunk_is_unwritten(tmp_path, caplog, version):
    data = (
        DATA[[W]].copy(deep=True).assign(lsm=(DATA[T2M][0] > 285).astype("f4").drop_vars("time").drop_attrs())
    )
    data[W][0, 0, 0, 0] = 0
    fill = {"_FillValue": 0} if version == 2 else {"fill_value": 0, "_FillValue": None}
    encoding = {W: fill | {"chunks": (1, 2, 7, 6)}, "lsm": fill | {"chunks": (2, 6)}, "latitude": fill}
    data.to_zarr(tmp_path / "a.zarr", zarr_format=version, encoding=encoding, consolidated=False)
    (tmp_path / "a.zarr" / W / ("3.0.0.1" if version == 2 else "c/3/0/0/1")).unlink()
    data[W][3, :, :, 6:] = np.nan
    xr.testing.assert_equal(run_regrid(tmp_path, tmp_path / "a.zarr"), data.rename(lsm="land_sea_mask"))
    assert f"18:00, {W}_500 has NaN or a fill value at 42 of 84" in caplog.text


def test_an_intact_file_is_not_reported_as_corrupt(tmp_path):
    odd = DATA.assign_coords(time=("time", np.arange(4), {"units": "fortnights since the flood"}))
    (tmp_path / "notes.grib").write_text("These are the GRIB files of 2020")
    for source, cause in [(odd, "fortnights since"), (tmp_path / "notes.grib", "not a netCDF or GRIB file")]:
        with pytest.raises(OtterError, match=cause) as error:
            run_regrid(tmp_path, source)
        assert "corrupt " not in str(error.value)
