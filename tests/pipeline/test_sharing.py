import json
from pathlib import Path

import pytest

from otter.pipeline.sharing import SharedScoring, get_shared_parts_path
from tests.commands import count_jobs, run_snakemake
from tests.pipeline.plans import build_plan, find_changed, get_score_keys

GROUP = [
    "otter_crps",
    "otter_ensemble",
    "otter_seed_ensemble",
    "otter_crps_10_members",
    "otter_crps_50_members",
]


def share_scoring(plan, names):
    return SharedScoring(plan, {plan.artifacts.scores[name] for name in names})


def list_hosts(plan, sharing, names, part=0):
    return {sharing.get_host(plan.list_score_parts(name)[part]) for name in names}


@pytest.mark.parametrize("preset", ["paper", "demo"])
def test_systems_with_a_common_run_have_one_job_for_each_part(preset):
    plan = build_plan(preset)
    others = ["otter_scratch", "base", "persistence"]
    sharing = share_scoring(plan, GROUP + others)
    (host,) = list_hosts(plan, sharing, GROUP)
    assert len(sharing.get_guests(host)) == len(GROUP) - 1
    assert list_hosts(plan, sharing, others) == {plan.list_score_parts(name)[0] for name in others}


def test_a_system_that_no_target_needs_joins_no_group():
    plan = build_plan("paper")
    part = plan.list_score_parts("otter_crps")[0]
    sharing = share_scoring(plan, ["otter_crps"])
    assert (sharing.get_host(part), sharing.get_guests(part)) == (part, {})


def test_a_finished_part_is_neither_host_nor_guest():
    plan = build_plan("paper")
    (host,) = list_hosts(plan, share_scoring(plan, GROUP), GROUP)
    host.parent.mkdir(parents=True)
    host.touch()
    sharing = share_scoring(plan, GROUP)
    (new_host,) = list_hosts(plan, sharing, GROUP) - {host}
    assert len(sharing.get_guests(new_host)) == len(GROUP) - 2 and not sharing.get_guests(host)
    assert len(list_hosts(plan, sharing, GROUP, part=1)) == 1


def test_a_job_never_reads_the_list_of_an_earlier_invocation():
    plan = build_plan("paper")
    (host,) = list_hosts(plan, sharing := share_scoring(plan, GROUP), GROUP)
    sharing.write_shared_parts([host, Path("figures/pareto.pdf")])
    assert len(json.loads(get_shared_parts_path(host.parent).read_text())) == len(GROUP) - 1
    share_scoring(plan, []).write_shared_parts([host])
    assert json.loads(get_shared_parts_path(host.parent).read_text()) == []


def test_a_run_has_one_stream_in_all_systems_and_no_pool_has_one_twice():
    plan, streams = build_plan("paper"), {}
    for name, system in plan.experiment.systems.items():
        used = plan.artifacts.systems[name].streams or range(len(system.runs))
        assert len({*used}) == len(system.runs)
        for run, stream in zip(system.runs, used):
            assert streams.setdefault(plan.artifacts.runs[run.name], stream) == stream
    assert {*streams.values()} == {0, 1, 2}


def test_disabling_an_ensemble_changes_no_other_score():
    keys = get_score_keys(build_plan("paper"))
    assert not find_changed(keys, get_score_keys(build_plan("paper", ensembles={"otter_ensemble": None})))


@pytest.mark.slow
def test_a_cluster_job_needs_only_its_own_runs(tmp_path):
    """It reads the Snakefile again, and knows nothing of the targets."""
    plan, name = build_plan("paper"), "otter_scratch_lr1e-06"
    for marker in map(plan.store.get_marker, plan.artifacts.systems[name].parts.inputs):
        plan.store.begin([marker])
        marker.write_text('{"format": 1, "steps": 100000}')
    part = plan.list_score_parts(name)[0].parent
    job = f"score:directory={part.parent.name},part={part.name}"
    arguments = ["--dry-run", "--target-jobs", job, "--allowed-rules", "score", "--force"]
    assert count_jobs(run_snakemake(tmp_path, *arguments, settings={"preset": "paper"})) == {"score": 1}
