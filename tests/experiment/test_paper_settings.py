"""The preset `paper` against config/published/runs.yaml, which is written from the paper."""

import pytest

from otter.config.record import compute_digest
from otter.experiment.paper_settings import find_system_mismatch, get_paper_settings, load_paper_table
from otter.experiment.sweeps import describe_run
from otter.reporting.paper_items import PAPER_ITEMS
from tests.experiment.presets import resolve_preset

PAPER, TABLE = resolve_preset("paper"), load_paper_table()


def digest_lineage(run):
    return compute_digest([ancestor.config for ancestor in run.lineage])


@pytest.mark.parametrize("name", TABLE["runs"])
def test_each_run_has_the_papers_settings(name):
    run = PAPER.runs[name]
    sections = describe_run(run.config)
    actual = sections["model"] | sections["training"] | {"parent": run.parent and run.parent.name}
    expected = get_paper_settings(name)
    assert len(expected) > 25 and {key: actual[key] for key in expected} == expected
    assert not run.config.beyond_paper and not run.trials


def test_the_preset_trains_the_papers_70_runs_and_the_other_rates_of_rft():
    assert len({digest_lineage(PAPER.runs[name]) for name in TABLE["runs"]}) == len(TABLE["runs"]) == 70
    extras = [f"{name}_lr{rate}" for name in ("otter", "otter_xl") for rate in ("1e-06", "5e-06")]
    trained = (run for name, run in PAPER.runs.items() if name not in PAPER.optional_runs)
    assert {*map(digest_lineage, trained)} == {
        digest_lineage(PAPER.runs[n]) for n in (*TABLE["runs"], *extras)
    }


def test_every_system_of_the_papers_items_can_get_a_verdict():
    reports = [PAPER.reports[name] for name in PAPER_ITEMS]
    names = {name for report in reports for name in (*report.systems, *report.task_systems, *report.cases)}
    assert len(reports) == 30 and names > TABLE["systems"].keys()
    assert {name for name in names if find_system_mismatch(PAPER, name)} == {"persistence", "climatology"}


@pytest.mark.parametrize(
    ("overrides", "name", "reason"),
    [
        ({"stages": {"crps": {"training": {"learning_rate": 5e-5}}}}, "otter_ensemble", "rate 5e-05"),
        ({"training": {"length": "10 epochs"}}, "otter", "base has length 10 epochs"),
        ({"training": {"precision": "fp8"}}, "base", "precision fp8"),
        ({"model": {"clock": "solar"}}, "gelu", "this project's recipe"),
        ({"runs": {"otter": {"choose": None}}}, "otter", "best of a sweep"),
        ({"runs": {"otter": {"choose": {"training.learning_rate": 1e-6}}}}, "otter", "learning_rate 1e-06"),
        ({"runs": {"otter_xl": {"parent": "base"}}}, "otter_xl", "base has patch 2"),
        ({"ensembles": {"otter_ensemble": {"members": 5}}}, "otter_ensemble", "5 members"),
        ({"stages": {"crps_rft": {"learning_rates": [1e-6, 5e-6]}}}, "otter_ensemble", "pools 2 runs"),
        ({"dataset": {"split": {"train": [2000, 2019]}}}, "base", "training period"),
        ({"dataset": {"period": [2015, 2021]}}, "base", "training period"),
        ({"dataset": {"subperiods": [[2019, 2021]]}}, "otter", "training period"),
        ({"dataset": {"statics": []}}, "base", "static fields"),
        ({"dataset": {"levels": [500, 700, 850]}}, "base", "levels"),
        ({"stages": {"acoustics": {"training": {"loss": "rmse"}}}}, "acoustics_gelu", "loss rmse"),
        ({}, "plus", "not one of the paper's"),
    ],
)  # fmt: skip
def test_other_settings_get_no_verdict(overrides, name, reason):
    assert reason in find_system_mismatch(resolve_preset("paper", **overrides), name)


def test_seeds_resources_and_assumed_values_do_not_forfeit_a_verdict():
    stages = {"crps": {"model": {"drop_path": 0.1}}, "acoustics": {"model": {"window": 8}}}
    experiment = resolve_preset("paper", seeds=2, stages=stages, machine={"gpus": 4})
    assert not any(find_system_mismatch(experiment, n) for n in ("otter_crps", "acoustics", "gelu_seed1"))
