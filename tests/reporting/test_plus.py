"""This project's recipe in the plan, tables and figures: included only on request, and always marked."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from otter.bench.cases import SIZES
from otter.config.load import PRESETS, load_config
from otter.config.run import ModelSettings
from otter.data.synthetic.noise import create_synthetic_task
from otter.model.forecaster import Forecaster
from otter.reporting import draw
from otter.training.schedule import Schedule
from tests.commands import ROOT
from tests.reporting.inspection import get_footnote, get_points, read_table
from tests.reporting.planning import Report

PLUS = ("plus", "plus_half", "plus_quarter")
PLUS_RUNS = {*PLUS, "plus_rft", "plus_crps", "plus_xl", "plus_xl_rft", "plus_xl_crps"}


def list_required_systems(report):
    return {name for job in report.default_jobs.values() for name in job.systems}


@cache
def count_forward_flops(preset, model_json):
    """Return the expected FLOPs of a forward pass. DropPath skips its fraction of the layers."""
    model = ModelSettings.model_validate_json(model_json)
    with torch.device("meta"):
        network = Forecaster(model, *create_synthetic_task(*SIZES[preset])).network
    extremes = [network.count_flops(network.select_layers()), network.count_flops([])]
    return np.interp(model.drop_path, [0, 1], extremes)


def count_flops(report, name):
    """Return a number proportional to the training FLOPs of the run `name` and its ancestors."""
    total = 0
    for run in report.runs[name].lineage:
        training = run.config.training
        years = training.period.last.year - training.period.first.year + 1 if training.period else 41
        schedule = Schedule(training, 1461 * years)
        pass_count = (
            training.batch * training.members * sum(map(schedule.get_lead_count, range(schedule.steps)))
        )
        total += pass_count * count_forward_flops(report.config.preset, run.config.model.model_dump_json())
    return total


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_each_plus_run_takes_the_documented_fraction_of_flops(tmp_path, preset):
    (tmp_path / "data.nc").write_text("only its fingerprint is taken")
    report = Report(preset, **{"data": str(tmp_path / "data.nc")} if preset == "local" else {})
    base = count_flops(report, "base")
    for name, fraction in zip(PLUS, (1, 0.5, 0.25)):
        assert 0.85 * fraction < count_flops(report, name) / base <= 1.04 * fraction
    assert count_flops(report, "plus_xl") <= count_flops(report, "patch_1") / 3
    assert count_flops(report, "plus_xl_rft") <= count_flops(report, "otter_xl") * (
        0.34 if preset in ("gcm", "paper") else 0.4
    )
    assert count_flops(report, "plus_crps") <= count_flops(report, "otter_crps") / 2
    assert {
        name
        for name in report.config.runs.keys() & report.runs
        if any(run.config.beyond_paper for run in report.runs[name].lineage)
    } == PLUS_RUNS


def test_xl_false_removes_the_plus_xl_runs():
    remaining = Report("paper", xl=False).runs.keys() & PLUS_RUNS
    assert remaining == {name for name in PLUS_RUNS if "xl" not in name}


def test_the_changelogs_rows_keep_the_keys_of_the_earlier_recipe():
    text = (
        (ROOT / "CHANGELOG.md")
        .read_text()
        .partition("## 0.4.0")[2]
        .partition("```yaml\n")[2]
        .partition("```")[0]
    )
    report = Report("paper", **yaml.safe_load(text))
    assert [report.get_run_key(name) for name in PLUS[:2]] == ["eb272c8bbd", "cd16c66325"]


def test_explicit_values_of_a_row_are_not_scaled():
    training = {"length": "70 steps", "learning_rate": 1e-3}
    half = Report(runs={"plus_half": {"training": training}}).runs["plus_half"]
    assert (half.config.training.length.count, half.config.training.learning_rate) == (70, 1e-3)


@pytest.mark.parametrize("seeds", [1, 3])
def test_all_includes_plus_runs_only_with_plus_true(plan_report, seeds):
    off, on = plan_report(seeds=seeds), plan_report(seeds=seeds, plus=True)
    plus_runs = {name for name in on.runs if name.startswith("plus")}
    assert plus_runs >= PLUS_RUNS and len([name for name in plus_runs if "_seed" in name]) == 3 * (seeds - 1)
    assert list_required_systems(on) - list_required_systems(off) == plus_runs
    assert on.default_jobs.keys() - off.default_jobs.keys() == {"steps", "recipe"}
    assert off.jobs["steps"].selected == ("base", *PLUS)
    for job in (on.jobs["pareto"], *(on.jobs[n] for n in ("deterministic", "ablation", "cost"))):
        assert {*PLUS} <= {*job.selected}


def test_configs_without_a_control_or_without_plus_runs_are_valid(plan_report):
    ablations = dict.fromkeys(load_config("paper").ablations)
    runs = dict.fromkeys(load_config("paper").runs.keys() - {*PLUS})
    ensembles = dict.fromkeys(load_config("paper").ensembles)
    assert not Report("paper", runs=runs, ablations=ablations, ensembles=ensembles).experiment.comparisons
    assert list_required_systems(plan_report(plus=True, runs=dict.fromkeys(PLUS))) == list_required_systems(
        plan_report()
    )


@pytest.mark.slow
def test_plus_runs_are_marked_regardless_of_their_label(plan_report):
    report = plan_report(plus=True, runs={"plus": {"label": "Mine"}, "plus_half": {"label": "Short"}})
    for name in ("deterministic", "ablation", "cost"):
        table = draw.draw(report.jobs[name])
        notes, table = table.notes, pd.DataFrame(table.rows).set_index(next(iter(table.rows[0])))
        assert {*table.index[table["recipe"] == "ours"]} >= {*PLUS}
        assert table.loc[[*PLUS]].filter(like="paper_").isna().all(axis=None)
        assert all(name.startswith("plus") for name in table.index[table["recipe"] == "ours"])
        names = "Mine; Short; Plus-quarter (ours)." if name == "ablation" else ""
        assert f"Not the paper's recipe: {names}" in notes[0]
    figure = draw.draw(report.jobs["pareto"])
    assert {*get_points(figure.axes[0], "This run, our recipe")} >= {(3.42, 12), (1.71, 9)}
    lines = {line.get_label(): line.get_xydata() / (2.85, 1) for line in figure.axes[0].lines}  # in H100-days
    expected = [[0.3, 8.5], [0.36, 11.5], [1.2, 12], [1.3, 13.5], [1.55, 15]]
    assert lines["Frontier of our recipe"].round(2).tolist() == expected
    assert lines["Frontier of the paper's recipe"].round(2).tolist() == [[1.45, 11.54], [4.9, 14]]
    assert "Not the paper's recipe" in get_footnote(figure)


@pytest.mark.slow
def test_a_base_that_uses_the_recipe_tests_no_claim_of_the_paper(plan_report):
    job = plan_report().jobs["reproduction"]
    changed = plan_report(model={"clock": "solar"}).jobs["reproduction"]
    systems = {
        name: entry.model_copy(update={"directory": job.systems[name].directory})
        for name, entry in changed.systems.items()
    }
    before, after = (read_table(job.model_copy(update=update)) for update in ({}, {"systems": systems}))
    claim = "Otter: RMSE gain over IFS HRES, 24-72 h (%)"
    assert before.loc[claim, "verdict"] in ("held", "not held")
    assert "this project's recipe" in after.loc[claim, "reason"]
