import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from otter.data.io.grid import Grid
from otter.data.io.regrid import Regridder
from otter.runtime.errors import OtterError
from tests.data.samples import run_regrid


def compute_global_mean(field, latitude):
    edges = np.deg2rad([-90, *np.convolve(latitude, [0.5, 0.5], "valid"), 90])
    return np.average(field.mean(-1, dtype=float), axis=-1, weights=np.diff(np.sin(edges)))


@pytest.mark.parametrize("grid", ["240x121", "64x32"])
def test_matches_weatherbench2(shared, tmp_path, grid):
    actual = run_regrid(
        tmp_path, shared / "data/files/legacy_surface_z.nc", grid=grid
    ).geopotential_at_surface
    expected = xr.load_dataset(shared / f"golden/regrid_surface_z_{grid}.nc").geopotential_at_surface
    xr.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.ptp(expected.values))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(3, 130), st.integers(2, 40), st.floats(-360, 360), st.booleans(), st.booleans())
def test_conserves_the_global_mean(height, new_height, origin, gaussian, descending):
    latitude = np.array(Grid.from_name(f"{2 * height}x{height}").latitude)
    if gaussian:
        latitude = np.rad2deg(np.arcsin(np.polynomial.legendre.leggauss(height)[0]))
    fields = np.random.default_rng(height).random((2, height, 2 * height), np.float32) ** 4
    direction = -1 if descending else 1
    source = Grid.from_coordinates(
        latitude[::direction], origin + np.arange(2 * height) * 180 / height, "test"
    )
    target = Grid.from_name(f"{2 * new_height + 1}x{new_height}")
    out = Regridder(source, target)(fields[:, ::direction])
    np.testing.assert_allclose(
        compute_global_mean(out, target.latitude), compute_global_mean(fields, latitude), rtol=1e-5
    )


def test_a_quarter_degree_cell_is_seven_points_wide():
    field = np.zeros((721, 1440), np.float32)
    field[:, [1437, 1]] = 12, 6  # the first lies on the edge between the last cell and the first
    regridder = Regridder(Grid.from_name("1440x721"), Grid.from_name("240x121"))
    for stored in (field, np.asfortranarray(field)):
        np.testing.assert_allclose(regridder(stored)[60, [238, 239, 0, 1]], [0, 1, 2, 0], atol=1e-6)


def test_data_on_the_target_grid_is_copied_exactly():
    target = Grid.from_name("12x7")
    fields = np.random.default_rng(0).random((3, 7, 12), np.float32)
    assert np.array_equal(Regridder(target, target)(fields), fields)
    # North first, from -180, and with the seam at both ends.
    source = Grid.from_coordinates(target.latitude[::-1], np.arange(-180, 181, 30), "test")
    stored = fields[:, ::-1][..., [*range(6, 12), *range(7)]]
    assert np.array_equal(Regridder(source, target)(stored), fields)


def test_nan_propagates_only_to_overlapping_cells_or_is_skipped():
    field = np.full((16, 32), 5, np.float32)
    field[8, 4] = field[:2] = np.nan
    regridder = Regridder(Grid.from_name("32x16"), Grid.from_name("16x8"))
    assert np.argwhere(np.isnan(regridder(field)[1:])).tolist() == [[3, 2]]
    skipped = regridder(field, skip_nan=True)
    assert np.isnan(skipped[0]).all()
    np.testing.assert_allclose(skipped[1:], 5, rtol=1e-6)


@pytest.mark.parametrize(
    ("latitude", "longitude"),
    [
        (range(0, 91, 5), range(0, 360, 5)),
        (range(-60, 61, 5), range(0, 360, 5)),
        (range(-90, 91, 5), range(-20, 45, 5)),
        (range(-90, 91, 5), range(0, 355, 5)),
        ([-90, -85, -80, 80, 85, 90], range(0, 360, 5)),
        ([0], [0]),
    ],
)
def test_a_grid_with_a_gap_is_regional(latitude, longitude):
    with pytest.raises(OtterError, match=r"x\.nc is regional"):
        Grid.from_coordinates(latitude, longitude, "x.nc")


@pytest.mark.parametrize(
    ("latitude", "longitude"),
    [
        ([-90, -70, -55, *range(-45, 46, 10), 55, 70, 90], range(0, 360, 10)),
        (range(-90, 91, 10), range(0, 360, 25)),
        (range(-90, 91, 10), [*range(-180, 0, 15), *range(0, 180, 5)]),
    ],
)
def test_a_global_grid_may_have_uneven_steps(latitude, longitude):
    source, target = Grid.from_coordinates(latitude, longitude, "x.nc"), Grid.from_name("16x9")
    field = np.broadcast_to(np.abs(source.latitude)[:, None], source.shape)
    out = Regridder(source, target)(field)
    assert compute_global_mean(out, target.latitude) == pytest.approx(
        compute_global_mean(field, source.latitude), rel=1e-5
    )
