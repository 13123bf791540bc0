"""Stored forecasts among the systems, and any system as the reference."""

import numpy as np
import pytest

from otter.reporting import draw
from otter.reporting.gains import compute_bootstrap_weights
from otter.reporting.paper_items import PAPER_ITEMS
from otter.runtime.errors import OtterError
from tests.reporting import synthetic
from tests.reporting.inspection import draw_checked, get_points
from tests.reporting.planning import Report, begin_scores
from tests.reporting.synthetic import BOOTSTRAP_SAMPLES, replace_scores

FORECASTS = {
    "theirs": {"path": "gs://lab/single.zarr", "label": "Theirs", "a100_days": 12},
    "their_ensemble": {"path": "gs://lab/ensemble.zarr", "label": "Their ensemble"},
}
STARTS, LEADS = slice(10, 40), slice(3, 20, 4)  # the starts with the largest errors; days 1 to 5


@pytest.fixture
def plan_stored(plan_report):
    """Both forecasts have 1.25 times a model's errors, on a subset of its starts, leads and variables."""

    def get_report(**overrides):
        report = plan_report(forecasts=FORECASTS, **overrides)
        for name, model in (("theirs", "otter"), ("their_ensemble", "otter_crps")):
            if directory := begin_scores(report.plan, name):
                synthetic.write_stored(
                    report.get_score_directory(model), directory, 1.25, STARTS, LEADS, ["Q700"]
                )
        return report

    return get_report


def get_rows_by_system(job):
    return {row["system"]: row for row in draw.draw(job).rows}


def test_stored_forecasts_are_selected_by_default_where_they_apply():
    jobs = Report(forecasts=FORECASTS).jobs
    excluded = {"ablation", "ablations", "learning_rates", "recipe", "reproduction", "steps", "training"}
    weather = {name: job for name, job in jobs.items() if not job.task and name not in PAPER_ITEMS}
    assert {name for name, job in weather.items() if "theirs" not in job.systems} == excluded
    assert "their_ensemble" not in jobs["cost"].selected


def test_the_reference_is_needed_only_where_it_is_used():
    jobs = Report(report={"reference": "gelu", "tables": {"cost": ["base"], "reproduction": ["base"]}}).jobs
    assert all("gelu" in jobs[name].systems for name in ("pareto", "crps", "spectra", "learning_rates"))
    assert not any("gelu" in jobs[name].systems for name in ("cost", "reproduction", "maps", "training"))


@pytest.mark.slow
def test_a_gain_over_stored_forecasts_uses_the_shared_cells(plan_stored):
    tables = plan_stored(report={"reference": "theirs"}).jobs
    table = draw.draw(tables["deterministic"])
    rows = {row["system"]: row for row in table.rows}
    otter = rows["otter"]
    assert [otter[name] for name in ("gain", "gain_low", "gain_high")] == pytest.approx([20] * 3, abs=1e-3)
    assert (otter["reference"], otter["variables"], otter["leads"]) == ("Theirs", 8, 3)
    assert (rows["theirs"]["a100_days"], rows["graphcast"]["reference"]) == (12, "IFS HRES")
    assert "Theirs has only 30 of the 732 starts, 5 of the 40 leads, 8 of the 9 variables" in table.notes[0]
    ensembles = get_rows_by_system(tables["probabilistic"])
    assert "theirs" not in ensembles and ensembles["their_ensemble"]["spread_skill"] == pytest.approx(0.95)


@pytest.mark.slow
def test_the_interval_resamples_the_shared_starts_together(plan_stored, tmp_path):
    job = plan_stored(report={"reference": "theirs"}).jobs["deterministic"]
    squares = np.load(job.systems["theirs"].directory / "starts.npz")["squared_error"]
    squares *= np.random.default_rng(0).uniform(0.5, 2, (30, 1, 1))
    squares[:, 1] = np.nan  # a lead that the files do not hold
    job = replace_scores(job, tmp_path, ["theirs"], {"squared_error": squares})
    model_squares = np.load(job.systems["otter"].directory / "starts.npz")["squared_error"][STARTS][
        :, [3, 11], 0
    ]
    gains = [
        100 * (1 - np.sqrt(weights @ model_squares).mean() / np.sqrt(weights @ squares[:, [0, 2], 0]).mean())
        for weights in compute_bootstrap_weights(synthetic.STARTS[STARTS], 14, BOOTSTRAP_SAMPLES)
    ]
    row, expected = get_rows_by_system(job)["otter"], [gains[0], *np.percentile(gains[1:], [2.5, 97.5])]
    assert [row["gain"], row["gain_low"], row["gain_high"]] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pareto", "acc", "scaling", "spread_skill", "scorecard"])
def test_figures_show_stored_forecasts(plan_stored, name):
    figure = draw_checked(plan_stored(report={"reference": "theirs"}).jobs[name])
    texts = [*(figure.legends[0].texts if figure.legends else figure.axes[0].get_yticklabels())]
    assert any("Their ensemble" in text.get_text() for text in texts)
    if name == "pareto":
        assert get_points(figure.axes[2], "Stored forecasts, scored here") == [(12, 0)]
        assert (4.13, 20) in get_points(figure.axes[2], "This run")


def test_an_ensemble_figure_rejects_only_single_forecasts(plan_stored):
    job = plan_stored(report={"figures": {"crps": ["theirs"]}}).jobs["crps"]
    with pytest.raises(OtterError, match="theirs has only one member"):
        draw.draw(job.model_copy(update={"selected": ("theirs",)}))


@pytest.mark.slow
def test_the_brier_score_averages_the_shared_days(plan_stored, tmp_path):
    job = plan_stored(report={"tables": {"probabilistic": ["crps", "otter_crps"]}}).jobs["probabilistic"]
    brier = np.ones((732, 40, 9)) * synthetic.HOURS[:, None] / 2400
    series = {**np.load(job.systems["crps"].directory / "starts.npz"), "debiased_brier_0.9": brier}
    job = replace_scores(job, tmp_path, ["crps"], series, quantiles=[0.9])
    headings, _, rows = draw.draw(job).format_cells()
    assert [row[headings.index("Brier, 90 %")] for row in rows[:2]] == ["0.0300", ""]
