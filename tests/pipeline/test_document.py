import pytest

from otter.config.load import load_config
from otter.pipeline.estimate import describe_report_costs
from otter.pipeline.plan import Plan
from otter.reporting.paper_items import PAPER_ITEMS


def plan_targets(*targets, preset="paper"):
    return Plan(load_config(preset), targets=targets)


def list_needed_runs(spec):
    plan = plan_targets()
    return {plan.directories[s].name.rpartition("-")[0] for s in spec.ancestors if s.kind.category == "runs"}


def complete_scores(*names):
    plan = plan_targets()
    specs = {
        spec
        for name in names
        for spec in (*plan.artifacts.scores[name].ancestors, plan.artifacts.scores[name])
    }
    markers = [plan.store.get_marker(spec) for spec in specs if spec.kind.marker_name]
    plan.store.begin([*markers, *(plan.store.get_directory(spec) / "part" for spec in specs)])
    for marker in markers:
        marker.touch()


@pytest.mark.parametrize(
    ("item", "runs"),
    [
        ("figure_2", set()),
        ("figure_9", {"base", "patch_1", "otter_lr2e-06", "otter_xl_lr2e-06"}),
        ("figure_11", {"base", "crps", "otter_crps_lr5e-06"}),
        ("figure_8", {"crps_scratch", *(f"otter_scratch_lr{rate}e-06" for rate in (1, 2, 5))}),
        ("figure_28", {"acoustics"}),
    ],
)
def test_an_item_needs_only_its_own_runs(item, runs):
    assert list_needed_runs(plan_targets(item).reports[item]) == runs


def test_the_document_of_all_has_every_item():
    document = plan_targets("all", "reproduction").document
    assert document.included == list(PAPER_ITEMS) and len(list_needed_runs(document.spec)) == 74


def test_the_document_alone_trains_nothing_and_names_the_commands():
    document = plan_targets("results/paper/reproduction.pdf").document
    assert document.included == ["figure_2"] and not list_needed_runs(document.spec)
    assert "snakemake figure_4 --config preset=paper" in document.job.items[3].missing_reason
    complete_scores("otter", "otter_xl", "gelu")
    plan = plan_targets("reproduction")
    assert plan.document.included == ["figure_2", "table_1", "figure_9", "figure_10"]
    # Without `base`, the ablation has nothing to be compared with.
    assert {"otter", "otter_xl"} <= plan.document.job.verdicts.systems.keys() - {"gelu"}
    assert all(plan.store.is_complete(s) for s in plan.document.spec.ancestors if s.kind.category == "runs")


def test_a_missing_items_cost_excludes_what_is_trained():
    def get_hours():
        (text,) = describe_report_costs(plan_targets(), ["figure_11"]).values()
        return text.partition(".")[0], float(text.partition("About ")[2].split()[0])

    runs_before, hours_before = get_hours()
    complete_scores("base")
    (plan_targets().store.get_marker(plan_targets().artifacts.split)).unlink()
    runs_after, hours_after = get_hours()
    assert (runs_before, runs_after) == ("Runs to train: 3", "Runs to train: 2")
    assert hours_before - hours_after == pytest.approx(2.85 * 74_875 * 0.70 / 3600, rel=0.02)


def test_an_item_of_a_disabled_task_says_how_to_enable_it():
    assert "tasks.acoustics.enabled" in plan_targets(preset="small").document.describe_absence("figure_6")
