import matplotlib as mpl
import numpy as np
import pytest
from PIL import Image, ImageSequence
from typer.testing import CliRunner

import otter
from otter.cli import app
from tests.inference.models import LEAD, MSL, T2M, Z, make_weather, write_model


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("plots")


@pytest.fixture(scope="module")
def ensemble(directory):
    run = write_model(directory / "run", crps=True, head_scale=1, simulated=True)
    return otter.forecast(run, make_weather(), "1d", members=4, out=directory / "f.nc").load()


def run_plot_command(*arguments):
    result = CliRunner().invoke(app, ["plot", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def get_cell_value(axes, latitude, longitude):
    """Return the value of the cell that is drawn at `latitude` and `longitude`."""
    mesh = axes.collections[0]
    corners = mesh.get_coordinates()
    row, column = np.searchsorted(corners[:, 0, 1], latitude), np.searchsorted(corners[0, :, 0], longitude)
    return mesh.get_array()[row - 1, column - 1]


def test_the_map_draws_each_value_at_its_coordinates(ensemble, directory):
    before = dict(mpl.rcParams)
    figure = otter.plot_map(directory / "f.nc", "z", 850, "12h")
    members = ensemble[Z].sel(level=850, latitude=60, longitude=300)[0, 1].values.astype(float)
    assert get_cell_value(figure.axes[0], 55, -65) == pytest.approx(members.mean())
    assert get_cell_value(figure.axes[1], 55, -65) == pytest.approx(members.std(ddof=1))
    assert figure.get_suptitle() == "2020-01-02 06:00 UTC, +12 h"
    assert figure.get_supxlabel().startswith("SIMULATED DATA. Forecast from 2020-01-01 18:00 UTC")
    assert figure.axes[2].get_ylabel() == "Geopotential at 850 hPa (m² s⁻²)"
    assert len(figure.axes[0].collections) == 2  # the field and the coasts
    assert dict(mpl.rcParams) == before

    one = otter.plot_map(ensemble.transpose(..., "longitude", "latitude"), member=2).axes[0]
    assert get_cell_value(one, -30, 179) == ensemble[T2M].sel(latitude=-30, longitude=180)[0, -1, 2]


def test_coasts_can_come_from_another_file(ensemble, shared):
    static = shared / "data/era5/era5_static_240x121.nc"
    coasts = otter.plot_map(ensemble.drop_vars("land_sea_mask"), coasts=static).axes[0].collections[1]
    points = coasts.get_paths()[0].vertices
    assert np.hypot(*(points - [18.5, -34.4]).T).min() < 1.5  # the Cape of Good Hope
    assert np.hypot(*(points - [-130, -40]).T).min() > 20  # the South Pacific


def test_the_plume_shows_every_member_at_the_nearest_point(ensemble):
    axes = otter.plot_plume(ensemble, 51.5, -0.1, "msl").axes[0]
    members = ensemble[MSL].sel(latitude=60, longitude=0)[0].values.T
    np.testing.assert_allclose([line.get_ydata() for line in axes.lines], [*members, members.mean(0)], 1e-6)
    assert (axes.lines[0].get_xdata() == ensemble["valid_time"].values[0]).all()
    assert axes.get_title().startswith("At 60°N, 0°E")


@pytest.mark.slow
def test_the_animation_has_a_frame_for_each_lead(ensemble, directory):
    run_plot_command("animation", directory / "f.nc", "--member", 0, "--out", directory / "f.gif")
    with Image.open(directory / "f.gif") as image:
        frames = {
            np.asarray(frame.convert("RGB"))[100:300].tobytes() for frame in ImageSequence.Iterator(image)
        }
    assert len(frames) == ensemble.sizes[LEAD]


@pytest.mark.parametrize(
    "arguments", [["map", "--lead", "6h"], ["plume", "--lat", "-33.9", "--lon", "-70.7"]]
)
@pytest.mark.slow
def test_commands(ensemble, directory, tmp_path, arguments):
    run_plot_command(*arguments, directory / "f.nc", "--level", 500, "--out", tmp_path / "plot.pdf")
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")


def test_invalid_arguments_are_rejected(ensemble, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    for options, text in [
        ({"out": tmp_path / "mine.png"}, "exists"),
        ({"out": tmp_path / "map.gif"}, "must end in .png"),
        ({"lead": "9d"}, "The nearest is 24h"),
        ({"variable": "u10"}, "no variable 'u10'"),
        ({"variable": "q", "level": 500}, "only NaN"),
        ({"member": 4}, "members 0 to 3"),
        ({"coasts": make_weather()}, "lacks land_sea_mask"),
    ]:
        with pytest.raises(otter.OtterError, match=text):
            otter.plot_map(ensemble, **options)
    with pytest.raises(otter.OtterError, match="is no forecast"):
        otter.plot_map(make_weather())
    with pytest.raises(otter.OtterError, match=r"Latitude 151\.2 must be within ±90"):
        otter.plot_plume(ensemble, 151.2, -33.9)
    assert (tmp_path / "mine.png").read_text() == "mine"
