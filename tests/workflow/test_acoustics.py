"""The acoustic jobs through Snakemake, and a task that is added by config alone."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml

from otter.config.load import merge_layers
from otter.reporting.catalogue import FIGURES, TABLES
from tests.commands import ROOT, TINY_DEMO, count_jobs, list_trained, run_otter, run_snakemake
from tests.data.server import serve_directory
from tests.workflow.small import DRAWING_RULES, unpack_bundle

pytestmark = pytest.mark.slow

ALONE = TINY_DEMO | {"report": {"tables": dict.fromkeys(TABLES), "figures": dict.fromkeys(FIGURES)}}
ALONE["report"] |= {"crosscheck": None, "paper_items": False}
SIMULATION = {"enabled": True, "simulation": {"cells": 16, "trajectories": [16, 2, 2], "frames": 40}}
LEARNS = {
    "model": {"width": 32},
    "training": {"length": "150 steps", "learning_rate": 0.01, "warmup_steps": 5},
}
SETTINGS = merge_layers(
    ALONE,
    {
        "tasks": {"acoustics": SIMULATION},
        "stages": {"acoustics": {"training": {"length": "2 steps"}}},
        "runs": {"acoustics": LEARNS},
    },
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a tank's directory")
    output = run_snakemake(directory, "all", "bundle_scores", settings=SETTINGS)
    assert list_trained(output) == {"acoustics", "acoustics_masked"}
    return directory


def test_a_small_model_halves_the_error_of_persistence(finished):
    results = finished / "results/demo"
    table = pd.read_csv(results / "tables/acoustics.csv", index_col="system")
    assert table.loc["acoustics", "vrmse_mean"] < table.loc["persistence", "vrmse_mean"] / 2
    assert table.loc["acoustics_masked", "source"] == "this run (simulated data)"
    steps = pd.read_csv(results / "scores/acoustics/vrmse.csv").query("variable == 'all'")
    assert steps.iloc[0]["median"] == pytest.approx(table.loc["acoustics", "vrmse_median"])
    assert (finished / "figures/acoustics_rollout.pdf").exists()
    assert (results / "runs/acoustics/weights.safetensors").exists()


def test_purged_files_and_a_bundle_retrain_nothing(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy", symlinks=True)
    shutil.rmtree(copy / "results/demo/store/well")
    assert "Nothing to be done" in run_snakemake(copy, "-n", "all")
    unpack_bundle(finished, "scores", tmp_path)
    jobs = count_jobs(run_snakemake(tmp_path / "otter-scores", "all"))
    assert jobs.keys() == {"table", "figure", "publish_table", "publish_figure", "publish_vrmse", "all"}
    table = "results/demo/tables/acoustics.csv"
    assert (tmp_path / "otter-scores" / table).read_text() == (finished / table).read_text()


def test_the_paper_downloads_each_file_in_a_job_of_its_own(tmp_path):
    output = run_snakemake(tmp_path, "-n", "task_acoustics", "--config", "preset=paper")
    assert list_trained(output) == {"acoustics"}
    assert output.count("rule download_acoustics:") == 36
    assert {*count_jobs(output)} - DRAWING_RULES == {
        "download_acoustics",
        "index_acoustics",
        "train",
        "score",
        "score_baseline",
        "merge_scores",
        "task_acoustics",
    }
    output = run_otter(tmp_path, "plan", "task_acoustics", "--config", "preset=paper")
    assert "Download: up to 290.7 GB" in output and "More disk: 290.7 GB of data" in output
    assert re.search(r"acoustics +84000 +0% +[1-9]", output)


def test_a_file_is_downloaded_from_its_path_under_the_source(acoustics, tmp_path):
    with serve_directory(acoustics.parent) as server:
        settings = merge_layers(ALONE, {"tasks": {"acoustics": {"enabled": True, "source": server.url}}})
        planned = run_snakemake(tmp_path, "-n", "index_acoustics", settings=settings)
        target = re.findall(r"output: (\S+chunk_0.hdf5)", planned)[0]
        run_snakemake(tmp_path, target)
    assert (tmp_path / target).read_bytes() == next(acoustics.glob("data/train/*")).read_bytes()


def test_another_task_needs_only_what_the_manual_shows(tmp_path):
    manual, names = (ROOT / "docs/new-task.md").read_text(), {}
    code, config = re.findall("```(?:python|yaml)(.*?)```", manual, re.DOTALL)
    exec(code, names)
    for seed, split in enumerate(("train", "valid", "test")):
        (directory := tmp_path / "my_flow/data" / split).mkdir(parents=True)
        fields = np.random.default_rng(seed).uniform(1, 2, (2, 10, 21, 13, 4))
        names["write"](directory / "a.h5", fields[..., 0], fields[..., 1:3], fields[:, 0, ..., 3])
    brief = {"runs": {"flow": {"training": {"length": "2 steps"}}}}
    run_snakemake(tmp_path, "task_flow", settings=merge_layers(ALONE, yaml.safe_load(config), brief))
    assert (tmp_path / "figures/flow_rollout.pdf").exists()
    table = pd.read_csv(tmp_path / "results/demo/tables/flow.csv", index_col="system")
    assert table["windows"].to_dict() == {"flow": 12, "persistence": 12}
    assert table["vrmse_mean"].notna().all() and table["vrmse_6_12"].isna().all()
