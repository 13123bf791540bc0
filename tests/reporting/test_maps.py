"""The Robinson maps, from cases whose fields are known functions of the coordinates."""

import numpy as np
import pandas as pd
import pytest

from otter.config.load import load_config
from otter.config.report import Analysis
from otter.core.cases import MAP_CASES
from otter.core.jobs import DrawJob, ScoredSystem
from otter.reporting.draw import write_output
from otter.reporting.figures import projection
from otter.reporting.figures.maps import draw_case
from otter.runtime.files import write_record
from tests.reporting.inspection import draw_checked, get_footnote

LATITUDE, LONGITUDE = np.linspace(-90, 90, 121), np.arange(240) * 1.5
NORTH, EAST = np.meshgrid(LATITUDE, LONGITUDE, indexing="ij")
LAND = ((NORTH >= 0) & (NORTH <= 30) & ((EAST >= 330) | (EAST <= 60)))[None].astype("f4")
Z500 = {"variable": "geopotential", "level": 500, "units": "m**2 s**-2"}
GRAVITY = 9.80665


def create_job(directory, errors, land=LAND, simulated=False, label="Model", **case):
    """Return a job of Figure 26. `errors` has each system's errors in metres: the mean's, then members'."""
    cases, truth = {}, 5000 + NORTH + EAST
    for name, offsets in errors.items():
        fields = GRAVITY * np.array([truth + offset for offset in (0, *offsets)], "f4")
        record = {"latitude": LATITUDE.tolist(), "longitude": LONGITUDE.tolist(), "simulated": simulated}
        record |= {"members": 5 if len(offsets) > 1 else 1, "credits": ["Weights by A. N. Author"]}
        record["cases"] = [paper_case.to_dict() | {"channel": Z500} | case for paper_case in MAP_CASES]
        write_record(directory / name / "cases.json", 1, record)
        np.savez(directory / name / "cases.npz", fields=[np.zeros_like(fields)] * 8 + [fields], land=land)
        cases[name] = ScoredSystem(label=f"{label} {name}", directory=directory / name)
    analysis = load_config("paper").report.extract_section(Analysis)
    empty = {"selected": (), "systems": {}, "ablations": {}, "sweeps": {}}
    function = "figures.maps:draw_case"
    return DrawJob(
        name="case", function=function, preset="paper", analysis=analysis, case=8, cases=cases, **empty
    )


@pytest.mark.parametrize("first_longitude", [0, 10])
def test_each_pixel_shows_the_nearest_grid_point(first_longitude):
    latitude, longitude = np.linspace(-80, 80, 9), first_longitude + np.arange(16) * 22.5
    cells = projection.find_pixel_cells(latitude, longitude)
    north, east = np.random.default_rng(0).uniform([-75, -179], [75, 179], (2000, 2)).T
    north_distances, east_distances = north[:, None] - latitude, (east[:, None] - longitude + 180) % 360 - 180
    is_clear = (np.abs(north_distances).min(1) < 9) & (np.abs(east_distances).min(1) < 9.5)
    x, y = projection.ROBINSON(east, north)
    rows, columns = (
        (np.c_[y / projection.HEIGHT + 0.5, x / projection.WIDTH + 0.5] * cells.shape).astype(int).T
    )
    expected = 16 * np.abs(north_distances).argmin(1) + np.abs(east_distances).argmin(1)
    np.testing.assert_array_equal(cells[rows, columns][is_clear], expected[is_clear])


def test_a_coastline_is_closed_across_the_prime_meridian():
    (polygon,) = projection.create_coastlines(LAND[0], LATITUDE, LONGITUDE).to_polygons(closed_only=False)
    east, north = projection.ROBINSON(*polygon.T, inverse=True)
    extent = east.min(), east.max(), north.min(), north.max()
    np.testing.assert_allclose(extent, [-30.75, 60.75, -0.75, 30.75], atol=0.01)
    np.testing.assert_array_equal(polygon[0], polygon[-1])


def test_the_papers_case_has_seven_rows_on_shared_scales(tmp_path):
    job = create_job(tmp_path, {"a": [4], "b": [2, -4, 3], "c": [-2, 4, 5]})
    figure = draw_checked(job)
    (axes,) = figure.axes
    titles = np.reshape([text.get_text() for text in axes.texts], (7, 3))
    assert list(titles[:3, 0]) == ["Model a", "Model b, mean of 5", "Model b, member 0"]
    assert set(titles[:, 1]) == {"ERA5"}
    assert list(titles[:, 2]) == [f"Difference: RMSE {error} m" for error in (4, 2, 4, 3, 2, 4, 5)]
    assert (
        figure.get_suptitle() == "Geopotential height at 500 hPa: forecast from 2020-02-25 12:00 UTC + 240 h"
    )
    assert get_footnote(figure) == "This run: preset paper, grid 240x121. Weights by A. N. Author."
    colours = np.reshape([image.get_array()[100, 200, :3] for image in axes.images], (7, 3, 3)).astype(int)
    assert (colours[0, 2] == colours[5, 2]).all() and (colours[:, 1] == colours[0, 1]).all()
    assert list(colours[:, 2, 0] > colours[:, 2, 2]) == [True, True, False, True, False, True, True]  # red


def test_the_files_are_small_and_the_csv_has_the_plotted_values(tmp_path):
    job = create_job(tmp_path, {"a": [4], "b": [2, -4, 3]})
    write_output(job.model_copy(update={"name": "figure_26"}), tmp_path / "out")
    assert all(path.stat().st_size < 500_000 for path in (tmp_path / "out").iterdir())
    table = pd.read_csv(tmp_path / "out" / "figure_26.csv")
    assert len(table) == 31 * 60 and set(table["source"]) == {"run"} and set(table["units"]) == {"m"}
    np.testing.assert_allclose(table["truth"], 5000 + table["latitude"] + table["longitude"], atol=0.01)
    for column, error in (("forecast_a", 4), ("forecast_b", 2), ("forecast_b_member_0", -4)):
        np.testing.assert_allclose(table[column] - table["truth"], error, atol=0.02)


@pytest.mark.parametrize("land", [LAND[:0], 0 * LAND], ids=["no mask", "no land"])
def test_a_substitute_and_a_diverged_model_are_labelled(tmp_path, land):
    label = "A model with a label that is much longer than its panel is wide"
    job = create_job(tmp_path, {"a": [np.inf]}, land, True, label, variable="geopotential_500", lead_hours=72)
    figure = draw_checked(job)
    assert [text.get_text() for text in figure.axes[0].texts[1:]] == ["Truth", "Difference: not finite"]
    assert figure.get_suptitle().endswith("+ 72 h") and get_footnote(figure).startswith("SIMULATED DATA.")
    assert "The paper shows Z500 from 2020-02-25 12:00 UTC + 240 h" in get_footnote(figure)
    assert draw_case(job).rows[0]["simulated"]
