"""The paper's Figures 1, 3 to 17 and 27, from scores that equal the paper's and from other ones."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest

from otter.reporting.draw import draw, write_output
from otter.reporting.figures.text import format_number, format_rate
from otter.reporting.tables.formats import Table, format_csv
from tests.reporting.inspection import check_layout, get_footnote, get_points
from tests.reporting.synthetic import ONE_VARIABLE, STANDARD_DEVIATIONS, replace_scores

pytestmark = pytest.mark.slow
# From the paper's pages: for each figure, one system's values, and the number of systems.
EXPECTED_BARS = {
    "figure_3": ("more_dropout", {"gain": -2.20, "cost": 0.93}, 19),
    "figure_4": ("otter_adaln_ensemble", {"gain": 4.3, "spread_skill": 0.96, "cost": 10}, 7),
    "figure_5": ("otter_xl_crps", {"gain": 8.4, "spread_skill": 0.93, "cost": 19}, 4),
    "figure_6": ("acoustics_adamw_10", {"gain": -29.55, "cost": 0.95}, 16),
    "figure_12": ("crps_adamw_medium", {"gain": 8.30, "spread_skill": 1.05}, 6),
    "figure_13": ("adaln_5", {"gain": 6.82, "spread_skill": 0.957}, 8),
    "figure_27": ("acoustics_adamw_10", {"gain": 18.09, "cost": 0.95}, 16),
}


@pytest.fixture
def jobs(paper_scores, monkeypatch):
    monkeypatch.chdir(paper_scores[0])
    return paper_scores[1].jobs


def draw_chart(job, is_checked=True):
    """Return the figure of `job`, and this run's and the paper's rows of its CSV file."""
    figure, rows = draw(job)
    if is_checked:
        check_layout(figure)
        for axes in figure.axes:
            boxes = [text.get_window_extent() for text in axes.get_xticklabels() if not text.get_rotation()]
            assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes) if a.width and b.width)
    table = pd.read_csv(io.StringIO(format_csv(Table(job.name, rows, {}, []))))
    assert set(table["source"]) == {"run", "paper"}
    return figure, table.query("source == 'run'"), table.query("source == 'paper'")


def list_bars(panels, label):
    return [bar for axes in panels for bars in axes.containers if bars.get_label() == label for bar in bars]


def select_systems(job, *names):
    return job.model_copy(update={"selected": names})


@pytest.mark.parametrize("name", EXPECTED_BARS)
def test_bars_equal_the_papers_values_and_the_csv_rows(jobs, name):
    system, expected, system_count = EXPECTED_BARS[name]
    figure, run, paper = draw_chart(jobs[name])
    panels = {"gain": figure.axes}
    if "spread_skill" in expected:
        panels = {"gain": figure.axes[:1], "spread_skill": figure.axes[1:]}
        assert [axes.get_ylim()[0] for axes in figure.axes] == [0, 0]
    assert len(figure.axes) == 2 and "do not compare" not in get_footnote(figure)
    for label, rows in (("This run", run), ("The paper", paper)):
        assert len(rows) == system_count
        actual = rows.set_index("system").loc[system, list(expected)].to_dict()
        assert actual == pytest.approx(expected, rel=0.006)
        for column, axes in panels.items():
            heights = sorted(bar.get_height() for bar in list_bars(axes, label))
            np.testing.assert_allclose(heights, sorted(rows[column]), atol=1e-5)
    centres = [[bar.get_center()[0] for bar in list_bars(figure.axes, n)] for n in ("This run", "The paper")]
    np.testing.assert_allclose(np.diff(centres, axis=0), 0.4)  # each bar is beside the paper's


def test_the_pareto_figure_shows_the_gain_at_24_hours_and_marks_fine_grids(jobs):
    figure, run, paper = draw_chart(jobs["figure_1"])
    deterministic, probabilistic = figure.axes
    assert get_points(deterministic, "Otter, as reported") == [(10, 14.86), (3, 9.61)]
    np.testing.assert_allclose(get_points(deterministic, "This run"), [(3, 9.6), (10, 14.9)], atol=0.1)
    assert [x for x, _ in get_points(deterministic, "Rivals, finer than 1°")] == [1344, 26, 8064, 1440]
    np.testing.assert_allclose(get_points(probabilistic, "Rivals, finer than 1°"), [(320, 7.5)], atol=0.02)
    points = get_points(deterministic, "This run") + get_points(probabilistic, "This run")
    np.testing.assert_allclose(points, run[["cost", "gain"]], atol=0.006)
    paper = paper.set_index("system")
    assert paper.loc["otter_crps", "gain"] == pytest.approx(4.7, abs=0.01)
    assert (paper.loc["keisler", "gain"], paper.loc["neuralgcm_ens", "cost"]) == (-35, 7680)
    assert "Keisler: \N{MINUS SIGN}35 %" in [text.get_text() for text in deterministic.texts]


@pytest.mark.parametrize(
    ("name", "starts", "costs", "gains"),
    [
        ("figure_7", [0, 2.7, 3.9, 3.9, 3.9], [2.7, 1.2, 1, 1, 1], [np.nan, 0, 4.5, 4.6, 4.7, 6.1]),
        ("figure_8", [0, 5, 5, 5], [5, 1, 1, 1], [1.2, 4.5, 4.8, 5.0, 6.2]),
    ],
)
def test_each_stage_is_as_long_as_its_own_cost(jobs, name, starts, costs, gains):
    figure, run, paper = draw_chart(jobs[name])
    assert len(figure.axes) == 1
    for label, rows in (("This run", run), ("The paper", paper)):
        extents = [(bar.get_x(), bar.get_width()) for bar in list_bars(figure.axes, label)[:-1]]
        for actual in (extents, rows[["start_cost", "cost"]][:-1]):
            np.testing.assert_allclose(actual, np.transpose([starts, costs]), atol=1e-6)
        np.testing.assert_allclose(rows["gain"], gains, atol=0.06)


@pytest.mark.parametrize(
    ("number", "rival", "tolerance"),
    [
        (9, "graphcast", 0.3),
        (10, "hres", 0),
        (14, "gencast", 0.02),
        (15, "ens", 1e-3),
        (16, "neuralgcm_ens", 0.02),
        (17, "gencast", 1e-3),
    ],
)
def test_curves_equal_the_papers_and_the_csv_rows(jobs, number, rival, tolerance):
    figure, run, paper = draw_chart(jobs[f"figure_{number}"], is_checked=number in (10, 14))
    assert len(figure.axes) == (10 if number in (9, 14, 16) else 9)
    pairs = run.merge(paper, on=["system", "variable", "lead_hours"], validate="one_to_one")
    assert len(pairs) == len(run) == len(figure.axes) * 40  # 2 systems at 20 leads, or 4 at 10
    np.testing.assert_allclose(pairs["value_x"], pairs["value_y"], rtol=0.003, atol=tolerance)
    for axes in figure.axes:
        variable = axes.get_title().split()[0].replace("Mean", "mean")
        drawn = np.concatenate([line.get_xydata() for line in axes.lines if line.get_gid()])
        rows = pd.concat([run, paper]).query(f"variable == '{variable}'")
        np.testing.assert_allclose(drawn, rows[["lead_hours", "value"]], rtol=1e-6)
    rival_rows = paper[paper["system"] == rival]
    assert set(rival_rows["credit"]) == {"WeatherBench 2"}
    if number == 14:
        assert rival_rows.query("variable == 'mean'")["value"].mean() == pytest.approx(7.5, abs=0.05)
    if number == 16:  # it has five of the nine variables
        assert "mean" not in set(rival_rows["variable"])
    if number == 17:
        assert rival_rows["value"].mean() == pytest.approx(0.95, abs=0.01)
        assert "inverted" in get_footnote(figure)


def test_the_crps_by_member_count_is_in_z_scores(jobs):
    job = jobs["figure_11"]
    figure, run, paper = draw_chart(job)
    crps = np.load(job.systems["otter_crps"].directory / "starts.npz")["crps"][:, :13].mean(0, dtype=float)
    expected = (crps / STANDARD_DEVIATIONS).mean(1)
    np.testing.assert_allclose(run.query("members == 5 and quantity == 'crps'")["value"], expected, 1e-4)
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), expected, 1e-4)
    run_gains, paper_gains = (rows.query("quantity != 'crps'")["value"] for rows in (run, paper))
    assert len(run_gains) == 26
    np.testing.assert_allclose(run_gains, paper_gains, atol=0.01)


@pytest.mark.parametrize("number", [3, 4, 7, 9, 11, 13])
def test_simulated_scores_never_share_axes_with_the_paper(jobs, tmp_path, number):
    job = replace_scores(jobs[f"figure_{number}"], tmp_path, simulated=True, headline=ONE_VARIABLE)
    figure, run, paper = draw_chart(job)
    assert run["simulated"].all() and not paper["simulated"].any()
    assert get_footnote(figure).startswith("SIMULATED DATA") and "do not compare" in get_footnote(figure)
    for axes in figure.axes:
        labels = axes.get_legend_handles_labels()[1]
        is_paper = any("paper" in label for label in labels)
        assert is_paper == (axes.get_facecolor() == (1, 1, 1, 1))
        assert not is_paper or not {"This run", "Otter", "5 members"} & {*labels}


def test_a_study_with_other_rates_is_labelled_from_its_settings(jobs):
    job = select_systems(jobs["figure_12"], "crps_adamw_low")
    update = {"paper_mismatch": "its rate differs", "lineage": job.systems["crps_muon_medium"].lineage}
    systems = job.systems | {"crps_adamw_low": job.systems["crps_muon_medium"].model_copy(update=update)}
    figure, run, paper = draw_chart(job.model_copy(update={"systems": systems}), is_checked=False)
    assert list(run["label"]) == ["Muon, 2e-5"] and len(paper) == 6 and len(figure.axes) == 4


def test_a_gain_over_fewer_days_is_not_drawn_beside_the_papers(jobs, tmp_path):
    job = select_systems(jobs["figure_5"], "otter_crps", "otter_ensemble")
    job = replace_scores(job, tmp_path, ["otter_ensemble"], lead_hours=list(range(6, 73, 6)))
    figure, run, _ = draw_chart(job, is_checked=False)
    assert list(run["last_lead_hours"]) == [240, 72] and len(figure.axes) == 4


@pytest.mark.parametrize("number", [5, 8, 11])
def test_a_diverged_ensemble_has_no_value(jobs, tmp_path, number):
    job = jobs[f"figure_{number}"]
    names = ("squared_error", "absolute_error", "crps", "variance")
    series = dict.fromkeys(names, np.full((732, 40, 9), np.nan, "f2"))
    _, run, _ = draw_chart(replace_scores(job, tmp_path, job.selected[:1], series))
    values = run["value" if number == 11 else "gain"]
    assert list(values.isna()) == list(run["system"] == job.selected[0])


def test_only_the_papers_figures_have_a_csv_file_and_labels_stay_text(jobs, tmp_path):
    job = select_systems(jobs["figure_5"], "otter_crps")
    systems = job.systems | {"otter_crps": job.systems["otter_crps"].model_copy(update={"label": r"=$\a{$"})}
    write_output(job.model_copy(update={"systems": systems, "kept_files": ("a.py",)}), tmp_path / "out")
    (row,) = pd.read_csv(tmp_path / "out" / "figure_5.csv").query("source == 'run'").itertuples()
    assert (row.label, row.kept_edits) == (r"'=$\a{$", "a.py")
    assert (tmp_path / "out" / "figure_5.pdf").read_bytes().startswith(b"%PDF")
    write_output(jobs["figure_11"].model_copy(update={"name": "members"}), tmp_path / "other")
    assert not list((tmp_path / "other").glob("*.csv"))


def test_numbers_and_rates_are_short():
    assert [format_rate(rate) for rate in (2e-4, 1.25e-5, 0.01)] == ["2e-4", "1.25e-5", "1e-2"]
    values = (0.41, 1234.5, 3e7, float("inf"), None)
    assert [format_number(value, "+z.2f") for value in values] == ["+0.41", "+1234", "+3e+07", "n/a", "n/a"]
