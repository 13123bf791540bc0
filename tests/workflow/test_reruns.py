"""One tiny run of the whole workflow, and what each kind of change then reruns."""

import json
import os
import re
import shutil

import pytest
import yaml

from otter.artifacts.spec import Kind
from otter.config.load import merge_layers
from otter.pipeline.gpus import list_visible_gpus
from tests.commands import ROOT, TINY_DEMO, count_jobs, list_trained, run_otter, run_snakemake
from tests.stores import list_outdated, open_test_plan
from tests.workflow.small import DRAWING_RULES, copy_checkout, unpack_bundle

pytestmark = pytest.mark.slow

RFT = {"otter_lr0.0001", "otter_lr0.001"}
CRPS = {"crps", "otter_crps_lr0.0001", "otter_crps_lr0.001"}
EVERY_RUN = {"base", "gelu", *RFT, *CRPS}
SETTINGS = merge_layers(TINY_DEMO, {"dataset": {"grid": "16x9", "variables": ["z", "msl"], "levels": [500]}})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a directory's name")
    output = run_snakemake(directory, "all", "bundle_scores", "bundle_base", "--verbose", settings=SETTINGS)
    assert list_trained(output) == EVERY_RUN
    # The scheduler wakes when a job ends, and does not poll.
    assert 0 < output.count("Resources before job selection") <= output.count("Finished jobid")
    return directory


@pytest.fixture
def directory(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy", symlinks=True)


def read_cost(directory, run):
    return json.loads((directory / "results/demo/runs" / run / "cost.json").read_text())


def touch_all(directory):
    for path in sorted(directory.rglob("*"), reverse=True):
        os.utime(path, follow_symlinks=False)


def test_outputs_have_their_public_names(finished):
    results = finished / "results/demo"
    assert (finished / "figures/pareto.pdf").read_bytes() == (results / "figures/pareto.pdf").read_bytes()
    assert {"base", "otter", "persistence", "climatology", "otter_ensemble"} <= {
        p.name for p in results.glob("scores/*")
    }
    assert (results / "runs/otter/weights.safetensors").is_file()
    assert "Nothing to be done" in run_snakemake(finished, "-n", "all")


def test_validation_chooses_the_learning_rate(finished):
    losses = {run: read_cost(finished, run)["validation_loss"] for run in RFT}
    assert len(set(losses.values())) == 2
    assert read_cost(finished, "otter")["run"] == min(losses, key=losses.get)


def test_results_carry_their_provenance(finished):
    scores = next(finished.glob("results/demo/store/scores/base-*/system.json"))
    for record in (read_cost(finished, "base")["provenance"], json.loads(scores.read_text())["provenance"]):
        assert record["versions"]["torch"]
        assert record["data"]
        assert record["seed"] == 0
        assert bool(record["commit"]) == (ROOT / ".git").exists()


def test_an_edited_fresh_checkout_only_redraws(directory, tmp_path):
    root = copy_checkout(tmp_path / "checkout")
    touch_all(root)
    for name in ("Snakefile", "config/paper.yaml", "envs/otter.yaml", "otter/training/loop.py"):
        (root / name).write_text((root / name).read_text() + "\n# A comment.\n")
    (root / "rules/train.smk").write_text(
        (root / "rules/train.smk").read_text().replace('"train {', '"train  {')
    )
    assert "Nothing to be done" in run_snakemake(directory, "-n", "all", root=root)
    (root / "otter/reporting/figures/style.py").write_text(
        (root / "otter/reporting/figures/style.py").read_text() + "\nCHANGED = 1\n"
    )
    jobs = count_jobs(run_snakemake(directory, "-n", "all", root=root))
    assert jobs.keys() == {"figure", "table", "publish_figure", "publish_table", "all"}


def test_lost_metadata_and_times_retrain_nothing(directory):
    shutil.rmtree(directory / ".snakemake")
    touch_all(directory)
    assert count_jobs(run_snakemake(directory, "-n", "all")).keys() <= DRAWING_RULES


def test_purged_data_retrains_nothing(directory):
    for name in ("frames", "data"):
        shutil.rmtree(directory / "results/demo/store" / name)
    assert count_jobs(run_snakemake(directory, "-n", "all")) == {}


def test_changed_resources_rerun_nothing(directory):
    resources = {
        "machine": {"gpus": 2, "micro_batch": 1},
        "cluster": {"wall_hours": 3},
        "dataset": {"slices": 3},
    }
    assert count_jobs(run_snakemake(directory, "-n", "all", settings=merge_layers(SETTINGS, resources))) == {}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"stages": {"crps": {"training": {"learning_rate": 0.002}}}}, CRPS),
        ({"stages": {"rft": {"learning_rates": [1e-3, 3e-3]}}}, {"otter_lr0.003"}),
        ({"ablations": {"gelu": {"seeds": 2}}}, {"gelu_seed1", "base_seed1"}),
        ({"dataset": {"simulation": {"seed": 1}}}, EVERY_RUN),
        ({"scoring": {"most_starts": 2}}, set()),
    ],
    ids=["a stage", "a learning rate", "seeds", "the data", "scoring"],
)
def test_a_change_outdates_exactly_its_runs(directory, monkeypatch, change, expected):
    monkeypatch.chdir(directory)
    plan = open_test_plan(merge_layers(SETTINGS, change))
    needed = {spec for name in plan.experiment.default_reports for spec in plan.reports[name].ancestors}
    assert list_outdated(plan, {spec.name: spec for spec in needed if spec.kind is Kind.TRAINING}) == expected
    assert "cost" in list_outdated(plan, plan.reports)


def test_going_back_to_a_setting_finds_its_results_again(directory):
    public = [
        directory / "results/demo" / name
        for name in ("runs/gelu/weights.safetensors", "scores/gelu/metrics.csv")
    ]
    first = [path.read_bytes() for path in public]
    other = merge_layers(SETTINGS, {"ablations": {"gelu": {"training": {"seed": 5}}}})
    assert list_trained(run_snakemake(directory, "ablation_gelu", settings=other)) == {"gelu"}
    assert all(path.read_bytes() != old for path, old in zip(public, first))
    shutil.rmtree(directory / ".snakemake")
    jobs = count_jobs(run_snakemake(directory, "ablation_gelu", settings=SETTINGS))
    assert jobs == {"publish_run": 1, "publish_scores": 1, "ablation_gelu": 1}
    assert [path.read_bytes() for path in public] == first


def test_forcing_an_ablation_trains_that_variant_alone_and_keeps_its_old_weights(directory):
    before = read_cost(directory, "gelu")["seconds"]
    assert list_trained(run_snakemake(directory, "ablation_gelu")) == set()
    output = run_snakemake(directory, "-f", "ablation_gelu")
    assert list_trained(output) == {"gelu"}
    assert "-2.28" in output.replace("\N{MINUS SIGN}", "-")
    assert read_cost(directory, "gelu")["seconds"] != before
    assert len(list(directory.glob("results/demo/store/runs/gelu-*/weights.safetensors"))) == 2


def test_scores_alone_redraw_everything(finished, tmp_path):
    directory = unpack_bundle(finished, "scores", tmp_path)
    assert not list(directory.rglob("*.safetensors"))
    touch_all(directory)
    assert count_jobs(run_snakemake(directory, "-n", "all")).keys() <= DRAWING_RULES
    table = "results/demo/tables/ablation.csv"
    run_snakemake(directory, table, "figures/pareto.pdf")
    assert (directory / table).read_text() == (finished / table).read_text()


def test_the_base_run_is_enough_to_redo_one_ablation(finished, tmp_path):
    output = run_snakemake(unpack_bundle(finished, "base", tmp_path), "-n", "ablation_gelu")
    assert list_trained(output) == {"gelu"}
    assert output.count("rule score:") == 1


def test_our_recipe_is_a_target_and_one_switch_adds_it_to_all(directory):
    assert list_trained(run_snakemake(directory, "-n", "figures/steps.pdf")) == {
        "plus",
        "plus_half",
        "plus_quarter",
    }
    assert list_trained(run_snakemake(directory, "plus_half")) == {"plus_half"}
    assert "Nothing to be done" in run_snakemake(directory, "-n", "all")
    output = run_snakemake(directory, "-n", "all", "--config", "plus=true")
    assert list_trained(output) >= {"plus", "plus_quarter", "plus_crps"} and "plus_half" not in list_trained(
        output
    )
    assert "figures/steps.pdf" in output


def test_plan_counts_what_is_left(directory):
    run_snakemake(directory, "-n", settings=merge_layers(SETTINGS, {"ablations": {"gelu": {"seeds": 2}}}))
    output = run_otter(directory, "plan", "ablation_gelu")
    assert "   2 train" in output
    assert "Already trained: base, " in output
    assert "Download: up to 0.0 GB" in output


def test_the_paper_is_planned_offline_and_a_dry_run_is_not_remembered(tmp_path):
    output = run_snakemake(tmp_path, "-n", "all", "--config", "preset=paper")
    assert "Preset: paper" in output
    assert len(list_trained(output)) == 74
    assert not [name for name in list_trained(output) if "plus" in name]
    assert "Preset: demo" in run_snakemake(tmp_path, "-n", "data")


@pytest.mark.skipif(bool(list_visible_gpus()), reason="it would begin to download")
def test_the_paper_preset_refuses_to_train_without_a_gpu(tmp_path):
    settings = {"preset": "paper", "data": "http://127.0.0.1:9/era5.zarr", "report": {"rivals": None}}
    output = run_snakemake(tmp_path, "all", settings=settings, succeeds=False)
    assert "no job was started" in output and "--profile slurm" in output


def test_a_mistake_in_the_config_stops_before_any_job(tmp_path):
    output = run_snakemake(tmp_path, "all", settings={"model": {"widht": 64}}, succeeds=False)
    assert "model.widht: unknown key. Did you mean 'width'?" in output
    assert "Traceback" not in output


def test_status_shows_a_failure_with_its_error_and_log(directory):
    diverging = {"ablations": {"gelu": {"training": {"learning_rate": 1e30, "length": "9 steps"}}}}
    run_snakemake(directory, "ablation_gelu", settings=merge_layers(SETTINGS, diverging), succeeds=False)
    output = run_otter(directory, "status")
    assert re.search(r"\nbase +done +3/3", output) and re.search(
        r"\ngelu +failed +1/9 +[\d.]+ +[\d.]+ min", output
    )
    assert "gelu: The loss is" in output or "gelu: The gradient is" in output
    assert "Try a lower" in (directory / output.split("Log: ")[1].strip()).read_text()


def test_clean_deletes_only_when_told_and_never_what_is_current(directory):
    def run_clean(*arguments):
        return run_otter(directory, "clean", *arguments)

    assert "Nothing is superseded" in run_clean()
    (old,) = directory.glob("results/demo/store/runs/gelu-*")
    (user_files := old.with_name("my notes")).mkdir()
    (directory / "otter.yaml").write_text(
        yaml.safe_dump(merge_layers(SETTINGS, {"ablations": {"gelu": None}}))
    )
    assert "Nothing is superseded" in run_clean(), "the last run used it"
    run_snakemake(directory, "results/demo/tables/cost.csv")
    assert f"MB  {old.relative_to(directory)}" in run_clean() and old.exists()
    assert "Deleted" in run_clean("--delete") and not old.exists() and user_files.exists()
    assert count_jobs(run_snakemake(directory, "-n", "all")).keys() <= DRAWING_RULES
