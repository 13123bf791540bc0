"""Reduced Gaussian grids and GRIB's alternate rows, against direct computations."""

import eccodes
import numpy as np
import pytest
import xarray as xr

import otter
from otter.data.io.grid import Grid
from otter.data.io.regrid import Regridder
from otter.runtime.errors import OtterError
from tests.data.samples import STEP, T2M, create_weather, prepare_dataset, run_regrid, write_grib

START = np.datetime64("2020-01-01", "ns")
# The octahedral grid O8.
COUNTS = np.concatenate([20 + 4 * np.arange(8), 48 - 4 * np.arange(8)])
ROWS = np.rad2deg(np.arcsin(np.polynomial.legendre.leggauss(16)[0]))[::-1]
LATITUDE, LONGITUDE = np.repeat(ROWS, COUNTS), np.concatenate([np.arange(n) * 360 / n for n in COUNTS])


def compute_temperature(latitude, longitude):
    return 270 + latitude / 5 + 10 * np.cos(np.deg2rad(latitude)) * np.sin(np.deg2rad(longitude + 30))


def create_series(count):
    values = compute_temperature(LATITUDE, LONGITUDE) + np.random.default_rng(0).random((count, COUNTS.sum()))
    points = {"latitude": ("values", LATITUDE), "longitude": ("values", (LONGITUDE + 180) % 360 - 180)}
    return xr.Dataset(
        {"2t": (("time", "values"), values)}, points | {"time": START + STEP * np.arange(count)}
    )


def test_each_cell_is_the_area_mean_of_the_points_that_it_overlaps():
    values, target = np.random.default_rng(0).random(COUNTS.sum()), Grid.from_name("10x5")
    # Sample both grids' cells on one fine grid of equal areas.
    north, east = np.arcsin((np.arange(4000) + 0.5) / 2000 - 1) * 180 / np.pi, (np.arange(3600) + 0.5) / 10
    rows = np.stack(
        [
            row[np.round(east * len(row) / 360).astype(int) % len(row)]
            for row in np.split(values, COUNTS.cumsum()[:-1])
        ]
    )
    zonal = np.roll(rows, 180, 1).reshape(16, 10, 360).mean(2)[np.abs(north[:, None] - ROWS).argmin(1)]
    bands = np.abs(north[:, None] - target.latitude).argmin(1)
    actual = Regridder(Grid.from_reduced_points(LATITUDE, LONGITUDE, "O8"), target)(values[None])
    np.testing.assert_allclose(actual, [zonal[bands == n].mean(0) for n in range(5)], atol=2e-3)


@pytest.mark.parametrize("edition", [1, 2])
def test_reduced_gaussian_grib_is_regridded(tmp_path, edition):
    handle = eccodes.codes_grib_new_from_samples(f"reduced_gg_pl_80_grib{edition}")
    points = [eccodes.codes_get_array(handle, key) for key in ("latitudes", "longitudes")]
    eccodes.codes_set(handle, "bitsPerValue", 16)
    eccodes.codes_set_values(handle, compute_temperature(*points))
    (tmp_path / "n80.grib").write_bytes(eccodes.codes_get_message(handle))
    out = run_regrid(tmp_path, tmp_path / "n80.grib", grid="120x60")["temperature"].squeeze()[1:-1]
    np.testing.assert_allclose(out, compute_temperature(out["latitude"], out["longitude"]), atol=0.1)


def test_a_reduced_grid_is_prepared(tmp_path):
    data = create_series(60)
    dataset, report = prepare_dataset(tmp_path, data, grid="12x7")
    assert "Regridded conservatively from 48x16 (reduced) to 12x7" in report
    assert np.array_equal(dataset.read(0, 60)[:, 0], run_regrid(tmp_path, data)[T2M])


def test_a_reduced_grid_is_scored_without_smoothing(tmp_path):
    truth = create_series(2)
    error = np.random.default_rng(1).choice([-2, 2], COUNTS.sum())
    forecast = (truth.isel(time=[1]) + xr.DataArray(error, dims="values")).assign_coords(init_time=START)
    np.testing.assert_allclose(otter.score(forecast, truth).query("metric == 'rmse'")["value"], 2, 1e-4)
    regular = run_regrid(tmp_path, truth, grid="48x16")
    with pytest.raises(OtterError, match="Give --grid"):
        otter.score(forecast, regular)


def test_part_of_a_reduced_grid_is_rejected(tmp_path):
    for points, cause in [(LONGITUDE < 180, "part of a reduced"), (LATITUDE > 0, "regional")]:
        with pytest.raises(OtterError, match=cause):
            run_regrid(tmp_path, create_series(1).isel(values=points))


@pytest.mark.parametrize("is_transposed", [0, 1])
def test_alternate_rows_are_reversed(tmp_path, is_transposed):
    field = create_weather(1)[T2M].values[0]
    lines = (field[::-1].T if is_transposed else field[::-1]).copy()
    lines[1::2] = lines[1::2, ::-1].copy()
    keys = {"shortName": "2t", "alternativeRowScanning": 1, "jPointsAreConsecutive": is_transposed}
    out = run_regrid(tmp_path, write_grib(tmp_path / "a.grib", (lines, keys)))
    np.testing.assert_allclose(out[T2M][0], field, atol=1e-4)
