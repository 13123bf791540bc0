"""No result is reused across an edit of the source that made it, unless the user keeps it."""

import shutil

import pytest

from otter.artifacts.changes import is_redone_for_change, keep_results, record_used_sources
from otter.artifacts.manifest import check_planned_source
from otter.artifacts.store import Status
from otter.config.load import merge_layers
from otter.runtime.errors import OtterError
from otter.runtime.files import write_record
from otter.runtime.source import KEPT_PATH
from tests.stores import complete_artifacts, list_outdated, open_test_plan
from tests.workflow.small import SMALL

RUNS = {"base", "gelu", "otter_lr0.001", "otter"}
BASELINES = {"persistence", "climatology"}
SCHEDULE, LOSS, SCORER = "otter/training/schedule.py", "otter/training/loss.py", "otter/evaluation/moments.py"
STATEMENT = "EDITED = 1"


def get_outdated():
    plan = open_test_plan()
    return list_outdated(plan, plan.artifacts.runs), list_outdated(plan, plan.artifacts.scores)


@pytest.fixture
def plan():
    complete_artifacts(open_test_plan(SMALL))
    assert get_outdated() == (set(), set())
    return open_test_plan()


@pytest.mark.parametrize(
    ("file", "runs", "systems"),
    [
        (SCHEDULE, RUNS, RUNS),
        ("otter/training/trainer.py", RUNS, RUNS),
        ("otter/training/selection.py", {"otter"}, {"otter"}),
        ("otter/model/attention.py", RUNS, RUNS | BASELINES),
        ("otter/config/run.py", RUNS, RUNS | BASELINES),
        ("otter/kernels/cpu/kernels.py", RUNS, RUNS | BASELINES),
        ("otter/data/climatology.py", RUNS, RUNS | BASELINES),
        ("otter/data/io/regrid.py", RUNS, RUNS | BASELINES),
        ("otter/data/synthetic/barotropic.py", RUNS, RUNS | BASELINES),
        ("otter/inference/ensemble.py", set(), RUNS | BASELINES),
        (SCORER, set(), RUNS | BASELINES),
        ("otter/evaluation/metrics.py", set(), RUNS | BASELINES),
        ("otter/cli/training_jobs.py", RUNS, RUNS),
        ("otter/cli/scoring_jobs.py", set(), RUNS | BASELINES),
        ("otter/pipeline/score_job.py", set(), RUNS | BASELINES),
        ("otter/reporting/gains.py", set(), set()),
        ("otter/data/synthetic/waves.py", set(), set()),
        ("otter/inference/forecast.py", set(), set()),
        ("otter/pipeline/status.py", set(), set()),
    ],
)
def test_an_edit_outdates_what_its_file_made_until_it_is_undone(plan, edit_source, file, runs, systems):
    edit_source(file, new=STATEMENT)
    assert get_outdated() == (runs, systems)
    assert any(file in note for note in open_test_plan().list_notes()) == bool(systems)
    edit_source()
    assert get_outdated() == (set(), set())


def test_an_edit_of_a_table_redraws_it_even_after_keep(plan, edit_source):
    edit_source("otter/reporting/tables/ablation.py", new=STATEMENT)
    assert keep_results(open_test_plan().store) == []
    assert open_test_plan().reports["ablation"] != plan.reports["ablation"]


def test_comments_docstrings_and_formatting_outdate_nothing(plan, edit_source):
    edit_source(SCHEDULE, new='# A comment.\n\n\n"""A docstring."""')
    edit_source(LOSS, " * ", "  *  ")
    assert get_outdated() == (set(), set())
    assert open_test_plan().reports == plan.reports


def test_results_of_an_edit_and_of_the_original_are_both_found_again(plan, edit_source):
    edit_source(SCHEDULE, new=STATEMENT)
    edited = complete_artifacts(open_test_plan())
    base = plan.artifacts.runs["base"]
    assert edited.directories[base].name == f"{plan.directories[base].name}_2"
    edit_source()
    assert open_test_plan().directories[base] == plan.directories[base]
    edit_source(SCHEDULE, new=STATEMENT)
    assert open_test_plan().directories[base] == edited.directories[base]


@pytest.mark.parametrize(("seconds", "stops"), [(1199, False), (1201, True)])
def test_more_than_a_device_hour_is_not_redone_unasked(edit_source, seconds, stops):
    complete_artifacts(open_test_plan(SMALL), seconds=seconds)  # for each of three runs
    edit_source(SCHEDULE, new=STATEMENT)
    plan = open_test_plan()
    message = plan.describe_costly_change()
    assert bool(message) == stops
    if stops:
        assert all(
            text in message for text in (SCHEDULE, "1.0 device-hours", "otter keep", "on_code_change=rerun")
        )
    assert open_test_plan(on_code_change="rerun").describe_costly_change() is None
    assert is_redone_for_change(plan.store, [plan.store.get_marker(plan.artifacts.runs["gelu"])])
    assert not is_redone_for_change(plan.store, [plan.store.get_marker(plan.artifacts.scores["persistence"])])


def test_an_unfinished_run_counts_towards_the_hour(edit_source):
    plan = open_test_plan(SMALL)
    marker = plan.store.get_marker(plan.artifacts.runs["base"])
    plan.store.begin([marker])
    marker.with_name("progress.json").write_text('{"format": 1, "step": 3600, "step_seconds": 2}')
    assert plan.store.get_status(plan.artifacts.runs["base"]) is Status.PARTIAL
    edit_source(SCHEDULE, new=STATEMENT)
    assert "2.0 device-hours" in open_test_plan().describe_costly_change()


def test_keep_accepts_the_present_edits_only_and_reports_say_so(plan, edit_source):
    assert plan.draw_jobs["ablation"].kept_files == ()
    edit_source(SCHEDULE, new=STATEMENT)
    assert keep_results(open_test_plan().store) == [SCHEDULE]
    assert get_outdated() == (set(), set())
    assert open_test_plan().draw_jobs["ablation"].kept_files == (SCHEDULE,)
    edit_source(LOSS, new=STATEMENT)
    assert get_outdated() == (RUNS, RUNS)
    keep_results(open_test_plan().store)
    assert open_test_plan().draw_jobs["ablation"].kept_files == (LOSS, SCHEDULE)
    KEPT_PATH.unlink()
    assert get_outdated() == (RUNS, RUNS)


def test_scores_of_kept_weights_say_so_even_without_the_weights(plan, edit_source):
    edit_source(SCHEDULE, new=STATEMENT)
    keep_results(open_test_plan().store)
    complete_artifacts(open_test_plan(merge_layers(SMALL, {"scoring": {"most_starts": 2}})))
    shutil.rmtree(plan.store.root / "runs")
    assert open_test_plan().draw_jobs["ablation"].kept_files == (SCHEDULE,)


def test_keep_does_not_revive_the_results_of_an_abandoned_edit(plan, edit_source):
    edit_source(SCHEDULE, new=STATEMENT)
    settings = merge_layers(SMALL, {"ablations": {"mine": {"model": {"rope": False}}}})
    complete_artifacts(open_test_plan(settings))
    edit_source()
    edit_source(LOSS, new=STATEMENT)
    assert keep_results(open_test_plan().store) == [LOSS]
    assert get_outdated() == ({"mine"}, {"mine"})


def test_of_two_sources_that_differ_in_one_file_keep_takes_the_one_used_last(plan, edit_source):
    edit_source(SCHEDULE, new="ABANDONED = 1")
    record_used_sources(complete_artifacts(open_test_plan()).store)
    edit_source()
    record_used_sources(open_test_plan().store)
    edit_source(SCHEDULE, new=STATEMENT)
    keep_results(open_test_plan().store)
    assert open_test_plan().directories == plan.directories


def test_a_rerun_that_did_no_work_neither_lifts_the_stop_nor_misleads_keep(edit_source):
    original = complete_artifacts(open_test_plan(SMALL), seconds=2000)
    edit_source(SCHEDULE, new="ABANDONED = 1")
    plan = open_test_plan()
    plan.store.begin(outputs := list(map(plan.store.get_marker, plan.artifacts.runs.values())))
    record_used_sources(plan.store)
    assert open_test_plan().describe_costly_change() and is_redone_for_change(open_test_plan().store, outputs)
    edit_source(SCHEDULE, new=STATEMENT)
    keep_results(open_test_plan().store)
    assert open_test_plan().directories == original.directories


def test_work_that_resumes_under_a_kept_edit_is_recorded_as_edited(edit_source):
    plan = open_test_plan(SMALL)
    complete_artifacts(plan, [plan.artifacts.scores["base"]])
    plan.store.begin([plan.store.get_marker(plan.artifacts.runs["gelu"])])
    edit_source(SCHEDULE, new=STATEMENT)
    keep_results(open_test_plan().store)
    complete_artifacts(open_test_plan(), [plan.artifacts.runs["gelu"]])
    edit_source()
    assert open_test_plan().draw_jobs["ablation"].kept_files == (SCHEDULE,)
    KEPT_PATH.unlink()
    assert get_outdated()[0] == RUNS - {"base"}


def test_the_training_behind_scores_without_weights_counts_towards_the_hour(plan, edit_source):
    cost = plan.directories[plan.artifacts.scores["base"]] / "runs/base/cost.json"
    write_record(cost, 1, {"seconds": 3600, "devices": 4})
    shutil.rmtree(plan.store.root / "runs")
    edit_source(SCORER, new=STATEMENT)
    assert "4.0 device-hours" in open_test_plan().describe_costly_change()


def test_a_directory_that_another_workflow_began_meanwhile_is_not_replaced():
    late = open_test_plan(SMALL)
    frames = complete_artifacts(open_test_plan()).store.get_marker(late.artifacts.frames)
    with pytest.raises(OtterError, match="Another workflow has begun"):
        late.store.begin([frames])
    assert frames.exists()


def test_a_job_refuses_source_that_changed_after_it_was_planned(plan, edit_source):
    marker = plan.store.get_marker(plan.artifacts.runs["base"])
    edit_source(SCORER, new=STATEMENT)
    check_planned_source(marker)
    edit_source(LOSS, new=STATEMENT)
    with pytest.raises(OtterError, match=f"{LOSS} changed after this job was planned"):
        check_planned_source(marker)
    keep_results(open_test_plan().store)
    check_planned_source(marker)


def test_a_forced_run_outdates_its_descendants_and_keeps_its_old_directory(plan):
    base = plan.artifacts.runs["base"]
    complete_artifacts(plan, [base], forced=[base])
    assert get_outdated() == ({"otter_lr0.001", "otter"}, {"base", "otter_lr0.001", "otter"})
    assert any("'base' was trained again" in note for note in open_test_plan().list_notes())
    assert len(list(plan.store.root.glob("runs/base-*.replaced-*/cost.json"))) == 1


def test_a_deleted_run_outdates_nothing_until_it_is_trained_again(plan):
    base = plan.artifacts.runs["base"]
    shutil.rmtree(plan.directories[base])
    assert get_outdated() == ({"base"}, set())
    complete_artifacts(open_test_plan(), [base])
    assert get_outdated()[0] == {"otter_lr0.001", "otter"}


def test_scores_without_their_runs_are_outdated_by_an_edit_of_the_training(plan, edit_source):
    shutil.rmtree(plan.store.root / "runs")
    edit_source(LOSS, new=STATEMENT)
    assert get_outdated()[1] == RUNS


def test_a_result_without_a_readable_manifest_is_never_used(plan):
    base = plan.artifacts.runs["base"]
    (plan.directories[base] / "cost.json").write_text(
        '{"format": 1, "provenance": {"versions": {"otter-weather": "0.6.0"}}}'
    )
    (manifest := plan.directories[base] / "manifest.json").write_text('{"format": 1, "sour')
    with pytest.raises(OtterError, match="Restore it, or delete"):
        open_test_plan()
    manifest.unlink()
    assert open_test_plan().store.get_status(base) is Status.STALE
