"""The paper preset's figures, from synthetic score directories."""

import numpy as np
import pytest

from otter.reporting import draw
from otter.reporting.catalogue import FIGURES
from otter.reporting.figures.labels import Point
from otter.reporting.figures.scatter import find_frontier
from otter.reporting.figures.text import format_units
from tests.reporting import synthetic
from tests.reporting.inspection import draw_checked, get_footnote, get_points
from tests.reporting.synthetic import ONE_VARIABLE, replace_scores

pytestmark = pytest.mark.slow
DIVERGED = {"squared_error": np.full((732, 40, 9), np.nan, "f4")}


def check_rmse_gain(figure, expected=11.54):
    (otter,) = (line for line in figure.axes[1].lines if line.get_gid() == "Otter")
    np.testing.assert_allclose(otter.get_ydata(), expected, 1e-4)


def check_acc(figure):
    upper, lower, *_ = figure.axes
    errors = synthetic.compute_ifs_score("rmse", "Z500")
    base, otter = (1 - (ratio * errors / errors[-1]) ** 2 / 2 for ratio in (0.92, 0.8846))
    np.testing.assert_allclose(upper.lines[1].get_ydata(), otter, 1e-4)
    np.testing.assert_allclose(lower.lines[1].get_ydata(), 100 * (otter - base), 1e-3)


def check_pareto(figure):
    """A run on the paper's protocol shares the panels of the paper's points."""
    deterministic, _ = figure.axes
    assert get_points(deterministic, "This run") == [(4.13, 11.54), (13.96, 14)]
    assert get_points(deterministic, "Otter, as reported") == [(10, 14.86), (3, 9.61)]


def check_steps(figure):
    curves, ends = figure.axes
    assert get_points(ends, "_") == [(800, 8), (800, 12), (400, 9), (200, 8.5)]
    assert [len(line.get_xdata()) for line in curves.lines if line.get_label()[0] != "_"] == [20] * 4


# Drawing is slow, so each default figure is drawn once for all its checks.
VALUE_CHECKS = {"rmse": check_rmse_gain, "acc": check_acc, "pareto": check_pareto, "steps": check_steps}


@pytest.mark.parametrize("name", FIGURES)
def test_each_figure_has_disjoint_labels_and_a_footnote(plan_report, name):
    job = plan_report().jobs[name].model_copy(update={"kept_files": ("otter/training/loss.py",)})
    figure = draw_checked(job)
    footnote = get_footnote(figure)
    assert "preset paper, grid 240x121, 732 starts" in footnote
    assert "edits to otter/training/loss.py, kept with `otter keep`." in footnote
    if name in VALUE_CHECKS:
        VALUE_CHECKS[name](figure)


@pytest.mark.parametrize("name", ["steps", "maps"])  # vector and rasterised content
def test_a_figure_is_written_as_png_and_pdf(tmp_path, plan_report, name):
    draw.write_output(plan_report(report={"figures": {name: ["base"]}}).jobs[name], tmp_path / "out")
    assert (tmp_path / "out" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_a_diverged_model_leaves_the_gain_over_the_first_model(plan_report, tmp_path):
    job = plan_report(report={"rivals": None, "figures": {"rmse": ["base", "otter", "gelu"]}}).jobs["rmse"]
    job = replace_scores(job, tmp_path / "diverged", ["gelu"], DIVERGED)
    figure = draw_checked(replace_scores(job, tmp_path, headline=ONE_VARIABLE))
    check_rmse_gain(figure, 100 * (1 - 0.8846 / 0.92))


@pytest.mark.parametrize("name", ["scorecard", "scaling"])
def test_a_diverged_model_breaks_no_figure(plan_report, tmp_path, name):
    job = plan_report(report={"rivals": None, "figures": {name: ["base", "otter"]}}).jobs[name]
    job = replace_scores(job, tmp_path / "diverged", ["otter"], DIVERGED)
    draw_checked(replace_scores(job, tmp_path, headline=ONE_VARIABLE))


def test_the_scorecard_distinguishes_large_gains(plan_report, tmp_path):
    job = plan_report(report={"rivals": None}).jobs["scorecard"]
    squares = np.load(job.systems["persistence"].directory / "starts.npz")["squared_error"]
    for name, ratio in (("base", 0.48), ("otter", 0.11)):
        job = replace_scores(job, tmp_path, [name], {"squared_error": squares * ratio**2})
    axes = draw.draw(job).axes[0]
    assert [text.get_text() for text in axes.texts[:12:6]] == ["52", "89"]
    (mesh,) = axes.collections
    lightness = mesh.to_rgba(mesh.get_array())[:2, 0, :3].mean(1)
    assert lightness[0] - lightness[1] > 0.3


def test_each_ablation_has_a_row_and_a_resized_one_lists_its_changes(plan_report):
    job = plan_report(report={"figures": {"ablations": ["no_rope", "window_5"]}}).jobs["ablations"]
    resized = {"changes": ("window 15 -> 3",), "matches_paper": False}
    ablations = job.ablations | {"window_5": job.ablations["window_5"].model_copy(update=resized)}
    job = job.model_copy(update={"ablations": ablations})
    gains = draw.draw(job).axes[0]
    assert [text.get_text() for text in gains.get_yticklabels()] == [
        "No RoPE",
        "Small window",
        "window 15 → 3",
    ]
    kinds = ("This run", "The paper, as reported", "The paper, for a change of another size")
    assert [[x for x, _ in get_points(gains, kind)] for kind in kinds] == [[-1.18, -1.03], [-1.18], [-1.03]]


def test_a_sweep_appears_in_the_scaling_figure_and_the_sweep_table(plan_report, bundle, monkeypatch):
    sweep = {"model.width": [768, 1536], "training.learning_rate": [1e-6, 2e-6]}
    report = plan_report(
        runs={"size": {"label": "Size", "sweep": sweep, "training": {"final_learning_rate": 0}}}
    )
    monkeypatch.setitem(synthetic.GAINS, "size_width1536", 9)
    synthetic.write_scores(report.plan, bundle)
    by_size = draw_checked(report.jobs["scaling"]).axes[1]
    assert get_points(by_size, "Size: width / learning rate") == [(352.5, 95)] * 2 + [(1410, 91)] * 2
    assert get_points(by_size, "Chosen on validation data") == [(352.5, 95)]
    headings, _, rows = draw.draw(report.jobs["learning_rates"]).format_cells()
    columns = [headings.index(name) for name in ("Width", "Learning rate", "Chosen")]
    assert [[row[index] for index in columns] for row in rows if row[0] == "Size"][:2] == [
        ["768", "1e-06", "no"],
        ["768", "2e-06", "yes"],
    ]


def test_a_simulated_run_has_a_separate_panel_and_a_warning(tmp_path, plan_report):
    settings = {"figures": {"pareto": ["base"]}, "a100_factors": {"H100": None}}
    report = plan_report(runs={"base": {"label": r"_$\bad{$"}}, report=settings)
    figure = draw.draw(replace_scores(report.jobs["pareto"], tmp_path, simulated=True))
    single, ensembles, run_panel = figure.axes
    assert not get_points(single, "This run") and not get_points(ensembles, "This run")
    assert get_points(run_panel, "This run") == [(24, 77)]
    assert (run_panel.get_xlabel(), run_panel.get_ylabel()) == (
        "Training cost (EFLOP)",
        "RMSE gain over persistence,\nat 24 h (%)",
    )
    assert figure.get_supxlabel().startswith("SIMULATED DATA")


def test_the_frontier_excludes_dominated_points():
    positions = {"a": (1, 1), "b": (2, 0), "c": (3, 4), "d": (3, 5), "e": (9, 5), "f": (0.5, float("nan"))}
    assert [
        point.label for point in find_frontier([Point(name, *xy, None) for name, xy in positions.items()])
    ] == ["a", "d"]


def test_units_are_printed_with_powers():
    assert [format_units("m**2 s**-2"), format_units("m s-1", 2), format_units("Pa", 2)] == [
        "m² s⁻²",
        "m² s⁻²",
        "Pa²",
    ]
