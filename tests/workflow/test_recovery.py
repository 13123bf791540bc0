"""Whole workflows after edits, forcing, renaming and corruption."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from otter.config.load import merge_layers
from otter.runtime.checksums import write_checksums
from tests.commands import count_jobs, list_scored, list_trained, run_command, run_otter, run_snakemake
from tests.data.server import serve_directory
from tests.workflow.small import (
    DRAWING_RULES,
    SMALL,
    copy_checkout,
    list_differences,
    read_public_numbers,
    unpack_bundle,
)

pytestmark = pytest.mark.slow
RUNS, RFT = {"base", "gelu", "otter_lr0.001"}, "otter_lr0.001"
WEIGHTS = "results/demo/runs/{}/weights.safetensors"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    assert list_trained(run_snakemake(directory, "all", settings=SMALL)) == RUNS
    return directory


@pytest.fixture
def directory(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy", symlinks=True)


def find_stored(directory, pattern):
    (path,) = directory.glob(f"results/demo/store/{pattern}")
    return path


def test_an_edited_layer_is_trained_again_and_refuses_old_weights(directory, tmp_path):
    before, root = read_public_numbers(directory), copy_checkout(tmp_path / "code", "gelu")
    script = "import otter, sys; print(otter.load(sys.argv[1]) and 'loaded'); otter.load(sys.argv[2])"
    paths = map(WEIGHTS.format, ("base", "gelu"))
    output = run_command(directory, sys.executable, "-c", script, *paths, root=root, succeeds=False)
    assert "loaded" in output and "OtterError" in output and "otter/model/layer.py" in output
    assert list_trained(run_snakemake(directory, "all", root=root)) == RUNS
    differences = list_differences(read_public_numbers(directory), before)
    assert "tables/ablation.csv" in differences and "scores/base/metrics.csv" not in differences
    assert count_jobs(run_snakemake(directory, "all")).keys() <= DRAWING_RULES
    assert not list_differences(read_public_numbers(directory), before)


def test_a_costly_edit_stops_until_it_is_kept_or_rerun(directory, tmp_path):
    root, table = copy_checkout(tmp_path / "code", "unused"), directory / "results/demo/tables/ablation.md"
    part = find_stored(directory, "score_parts/base-*/*/about.json")
    part.write_text(json.dumps(json.loads(part.read_text()) | {"seconds": 7200}))
    write_checksums(part.parent, [part])
    files = sorted(directory.glob("results/**"))
    output = run_snakemake(directory, "all", root=root, succeeds=False)
    assert "Error: no job was started.\nChanges to otter/training/loss.py outdate 2.0 device-hours" in output
    assert sorted(directory.glob("results/**")) == files and "otter keep" not in table.read_text()
    rerun = shutil.copytree(directory, tmp_path / "rerun")
    output = run_snakemake(rerun, WEIGHTS.format("base"), "--config", "on_code_change=rerun", root=root)
    assert list_trained(output) == {"base"}
    assert "otter/training/loss.py" in run_otter(directory, "keep", root=root)
    assert count_jobs(run_snakemake(directory, "all", root=root)) == {
        "table": 2,
        "publish_table": 2,
        "all": 1,
    }
    assert "otter/training/loss.py" in table.read_text() and "otter keep" in table.read_text()


def test_the_weights_and_export_that_rows_name_outlive_a_run_and_a_clean(directory):
    export, weights = "results/demo/forecasts/base.zarr", find_stored(directory, "runs/gelu-*")
    run_snakemake(directory, export)
    changes = {
        "training": {"seed": 1},
        "runs": {"old": {"weights": str(weights)}},
        "forecasts": {"stored": export},
    }
    run_snakemake(directory, "stored", settings=merge_layers(SMALL, changes))
    assert "Deleted" in run_otter(directory, "clean", "--delete")
    assert "A job would replace" in run_snakemake(directory, export, succeeds=False)
    assert list(directory.glob("results/demo/store/runs/*")) == [weights]
    assert xr.load_dataset(directory / export, engine="zarr")["geopotential"].notnull().all()


def test_a_forced_run_that_was_interrupted_is_finished_by_a_plain_rerun(directory):
    arrays = find_stored(directory, "data/*/arrays.npz")
    arrays.rename(moved := directory / "arrays.npz")  # the job fails as it starts
    assert list_trained(run_snakemake(directory, "-f", "ablation_gelu", succeeds=False)) == {"gelu"}
    moved.rename(arrays)
    assert not (directory / "results/demo/tables/ablation.csv").exists()
    output = run_snakemake(directory, "-n", "ablation_gelu")
    assert list_trained(output) == list_scored(output) == {"gelu"}


def test_new_parts_are_merged_after_a_stop_before_the_merge(directory):
    run_snakemake(directory, "-f", "ablation_gelu", "--omit-from", "merge_scores")
    output = run_snakemake(directory, "-n", "all")
    assert count_jobs(output).keys() - DRAWING_RULES == {"merge_scores"}


def test_what_was_tuned_from_a_forced_run_is_trained_again(directory):
    assert list_trained(
        run_snakemake(
            directory,
            "-n",
            "all",
            "-R",
            find_stored(directory, "runs/base-*/cost.json").relative_to(directory),
        )
    ) == {"base", RFT}
    assert list_trained(run_snakemake(directory, WEIGHTS.format("base"), "-R", "train")) == {"base"}
    assert not (directory / WEIGHTS.format("otter")).exists()
    output = run_snakemake(directory, "-n", "all")
    assert "'base' was trained again" in output
    assert (list_trained(output), list_scored(output)) == ({RFT}, {"base", "otter"})


def test_a_deleted_run_is_trained_again_only_if_needed_and_then_so_is_what_rests_on_it(directory):
    shutil.rmtree(find_stored(directory, "runs/base-*"))
    assert not list_trained(run_snakemake(directory, "-n", "all"))
    rescored = merge_layers(SMALL, {"scoring": {"most_starts": 2}})
    assert list_trained(run_snakemake(directory, "-n", "all", settings=rescored)) == {"base", RFT}


def test_scores_of_a_deleted_run_are_not_mixed_with_its_replacement(directory):
    shutil.rmtree(find_stored(directory, "runs/base-*"))
    settings = merge_layers(SMALL, {"stages": {"rft": {"learning_rates": [2e-3]}}})
    assert "Run the same command again" in run_snakemake(directory, "all", settings=settings, succeeds=False)
    output = run_snakemake(directory, "all")
    assert (list_trained(output), list_scored(output)) == ({"base", "otter_lr0.002"}, {"base", "otter"})


def test_a_renamed_row_and_a_duplicate_are_not_trained(directory):
    before, gelu = read_public_numbers(directory), {"model": {"ffn": "gelu"}}
    rows = {"ablations": {"gelu": None, "mine": gelu, "duplicate": gelu}, "runs": {"otter": None}}
    rows["runs"]["tuned"] = {"stage": "rft", "parent": "base"}
    rows["report"] = {"tables": {"deterministic": ["tuned"], "cost": ["tuned"]}}
    assert (
        count_jobs(run_snakemake(directory, "all", settings=merge_layers(SMALL, rows))).keys()
        <= DRAWING_RULES
    )
    after = read_public_numbers(directory)
    assert all(
        after[f"scores/{row}/metrics.csv"].equals(before["scores/gelu/metrics.csv"])
        for row in ("mine", "duplicate")
    )
    assert after["tables/cost.csv"]["runs"].tolist() == ["base + tuned_lr0.001"]
    assert not [name for name in after if "gelu" in name or "otter" in name]


def test_other_data_leaves_nothing_of_the_old_but_the_users_own_files(directory):
    results = directory / "results/demo"
    (directory / "figures").mkdir()
    user_files = [
        results / "tables/notes.md",
        results / "runs/base/notes.txt",
        directory / "figures/mine.pdf",
    ]
    edited = [results / "tables/ablation.tex", results / "data_report.md"]
    for path in (*user_files, *edited):
        path.write_text("mine")
    user_files.append(Path(shutil.copy(results / "tables/ablation.csv", results / "tables/before.csv")))
    run_snakemake(directory, "data", settings=merge_layers(SMALL, {"dataset": {"simulation": {"seed": 1}}}))
    remaining = {
        path
        for name in ("runs", "scores", "tables")
        for path in (results / name).rglob("*")
        if path.is_file()
    }
    assert remaining == {*user_files[:2], user_files[3], edited[0]} and user_files[2].exists()
    assert [path.read_text() for path in results.glob("data_report.edited-*.md")] == ["mine"]


def test_copying_onto_public_weights_leaves_the_originals_alone(finished, tmp_path):
    run_command(tmp_path, "cp", "-a", finished, directory := tmp_path / "copy")  # with any hard links
    otter, original = (
        directory / WEIGHTS.format("otter"),
        find_stored(directory, "runs/otter-*/weights.safetensors"),
    )
    before = original.read_bytes()
    shutil.copyfile(directory / WEIGHTS.format("gelu"), otter)
    assert original.read_bytes() == before
    assert "was edited" in run_snakemake(directory, "all")
    assert otter.read_bytes() == before
    shutil.copyfile(directory / WEIGHTS.format("gelu"), original)
    rescored = merge_layers(SMALL, {"scoring": {"most_starts": 2}})
    output = run_snakemake(
        directory, "results/demo/scores/otter/metrics.csv", "-c1", settings=rescored, succeeds=False
    )
    assert "weights.safetensors is corrupt" in output


def test_corrupt_scores_are_made_again(directory):
    before = read_public_numbers(directory)
    for name in ("base-*/metrics.csv", "gelu-*/starts.npz"):
        (path := find_stored(directory, f"scores/{name}")).write_bytes(path.read_bytes()[:300])
    assert count_jobs(run_snakemake(directory, "all")).keys() - DRAWING_RULES == {"merge_scores"}
    path.write_bytes(bytes(path.stat().st_size))
    output = run_snakemake(directory, "ablation_gelu", succeeds=False)
    assert "starts.npz is corrupt" in output and "Traceback" not in output
    run_snakemake(directory, "all")
    assert not list_differences(read_public_numbers(directory), before)


@pytest.mark.parametrize("corrupt", [["score_parts"], ["scores"], ["score_parts", "scores"]], ids="+".join)
def test_a_repair_does_not_hide_the_jobs_that_follow_it(directory, corrupt):
    for kind in corrupt:
        (path := find_stored(directory, f"{kind}/base-*/**/maps.npz")).write_bytes(path.read_bytes()[:300])
    settings = merge_layers(SMALL, {"report": {"bootstrap_samples": 100}})
    jobs = count_jobs(run_snakemake(directory, "all", settings=settings))
    assert (jobs["table"], jobs["merge_scores"], jobs["score"]) == (2, "scores" in corrupt, len(corrupt) - 1)


def test_a_target_that_a_forced_job_made_snakemake_skip_is_an_error(directory):
    settings = merge_layers(SMALL, {"report": {"bootstrap_samples": 100}})
    output = run_snakemake(directory, "all", "-R", "summarise_data", settings=settings, succeeds=False)
    assert "was not made. Run the same targets again" in output
    assert count_jobs(run_snakemake(directory, "all")) == {"table": 2, "publish_table": 2, "all": 1}


def test_a_frame_of_zeros_is_named_and_repaired(directory):
    frame, target = (
        find_stored(directory, "frames/*/fields.zarr/state/67.0.0.0"),
        "results/demo/scores/persistence/metrics.csv",
    )
    expected_values = np.fromfile(frame, "f4")
    (0 * expected_values).tofile(frame)
    all_starts = merge_layers(SMALL, {"scoring": {"most_starts": None}})
    assert f"Corrupt frame {frame.resolve()}" in run_snakemake(
        directory, target, settings=all_starts, succeeds=False
    )
    run_snakemake(directory, "data", "--forceall")
    assert np.array_equal(np.fromfile(frame, "f4"), expected_values)
    assert not list_trained(run_snakemake(directory, "-n", "all"))


def test_parts_of_another_batch_size_are_not_merged(directory):
    halves = merge_layers(SMALL, {"scoring": {"most_starts": 5, "jobs": 2, "batch": 2}})
    target = "results/demo/scores/persistence/metrics.csv"
    first = min(
        path for path in run_snakemake(directory, "-n", target, settings=halves).split() if "/1of2" in path
    )
    run_snakemake(directory, first.rstrip(",;"))
    run_snakemake(directory, target, settings=merge_layers(halves, {"scoring": {"batch": 4}}))
    arrays = [np.load(path) for path in directory.glob("results/demo/store/scores/persistence-*/starts.npz")]
    assert sorted(len(part["error"]) for part in arrays) == [3, 5]


def test_credentials_reach_no_bundle_record_or_report(tmp_path):
    run_otter(tmp_path, "job", "simulate", '{"frames": 80}', "served/a.zarr")
    (directory := tmp_path / "work").mkdir()
    settings = merge_layers(
        SMALL, {"report": {"tables": {"deterministic": ["persistence"], "ablation": None}}}
    )
    del settings["preset"]  # so that the last run's data is remembered
    with serve_directory(tmp_path / "served") as server:
        url = server.url.replace("//", "//me:s3cr3t@") + "/a.zarr"
        run_snakemake(directory, "data", "--config", f"data={url}", "preset=demo", settings=settings)
    jobs = count_jobs(run_snakemake(directory, "all", "bundle_scores"))  # the server is gone
    assert jobs.keys() - DRAWING_RULES == {"score_baseline", "merge_scores", "bundle_scores"}
    run_snakemake(directory, "--report", "report.html")
    files = [path for path in (directory / "results").rglob("*") if path.is_file()]
    assert not [path for path in (*files, directory / "report.html") if b"s3cr3t" in path.read_bytes()]
    unpack_bundle(directory, "scores", tmp_path)
    assert count_jobs(run_snakemake(tmp_path / "otter-scores", "-n", "all")).keys() <= DRAWING_RULES
