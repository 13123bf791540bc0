"""Working directories that commits 8f65dce (0.2.0) and d3ffb93 (0.5.0) wrote.

Each has finished runs, scores and tables, and the run `gelu` stopped at step 22.
"""

import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from otter.artifacts.changes import keep_results
from otter.artifacts.inputs import list_unverifiable_sources
from otter.artifacts.manifest import Manifest
from otter.artifacts.migration import aliases
from otter.artifacts.migration.data_checks import check_frames, check_split
from otter.artifacts.store import Status
from otter.config.load import merge_layers
from otter.data.prepare import forecast_steps, summary
from otter.data.store import read_arrays, write_arrays
from otter.pipeline.jobs import build_data_source
from otter.reporting.paper_items import ACOUSTIC_ABLATIONS
from otter.runtime.errors import OtterError
from otter.weights.checkpoint import Checkpoint
from tests.commands import ROOT, count_jobs, run_snakemake
from tests.data.samples import STEP, create_weather, prepare_dataset, save_dataset
from tests.stores import list_outdated, open_test_plan

TABLES = ("deterministic", "probabilistic", "acoustics")
RUNS = {"base", "otter_lr0.0001", "otter_lr0.001", "otter", "crps", "acoustics"}
# As the changelog's upgrade step keeps the runs whose settings were not the paper's.
_BASE = {"width": 8, "heads": 1, "depths": [1], "window": 4, "history": 4, "dropout": 0.1, "drop_path": 0.1}
_POSITION = {"harmonics_degree": 2, "fourier_position": None, "reversible_normalisation": False}
RELEASED_SETTINGS = {
    "stages": {
        "crps": {"training": {"learning_rate": 1e-3}},
        "acoustics": {"model": _BASE | _POSITION, "training": {"loss": "rmse", "weight_decay": 0.15}},
    },
    "tasks": {"acoustics": {"rollout_start": None}},
    "ablations": dict.fromkeys(ACOUSTIC_ABLATIONS),
}
each_release = pytest.mark.parametrize("version", ["0.2.0", "0.5.0"])


def unpack_release(version):
    with tarfile.open(ROOT / "tests" / "released" / version / "results.tar.xz") as archive:
        archive.extractall(filter="data")
    settings = merge_layers(yaml.safe_load(Path("otter.yaml").read_text()), RELEASED_SETTINGS)
    Path("otter.yaml").write_text(yaml.safe_dump(settings))
    return settings


def list_outdated_inputs(plan):
    """Return the runs and scores behind the stored tables that are not current."""
    specs = {spec for table in TABLES for spec in plan.reports[table].ancestors}
    runs = {name: spec for name, spec in plan.artifacts.runs.items() if spec in specs}
    scores = {name: spec for name, spec in plan.artifacts.scores.items() if spec in specs}
    assert runs.keys() == RUNS and len(scores) == 7
    return list_outdated(plan, runs), list_outdated(plan, scores)


def read_files():
    return {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}


@each_release
def test_every_result_is_current_and_no_file_is_lost(version):
    unpack_release(version)
    before, plan = read_files(), open_test_plan()
    assert list_outdated_inputs(plan) == (set(), set())
    assert plan.store.get_status(plan.artifacts.split) is Status.CURRENT
    assert plan.store.get_status(plan.artifacts.runs["gelu"]) is Status.PARTIAL
    assert plan.draw_jobs["deterministic"].kept_files == ()
    after = read_files()
    assert {*before.values()} <= {*after.values()}
    assert all(after[path] == content for path, content in before.items() if "exhibits" not in path.parts)
    assert all(map(plan.public.is_published, Path("results/demo").glob("[rt]*/**/*.csv")))
    assert {path.stat().st_nlink for path in Path("results/demo/runs").glob("*/weights.safetensors")} == {1}
    open_test_plan()
    assert read_files() == after


@each_release
@pytest.mark.parametrize("written_count", [0, 1, 7, 15])
def test_an_interrupted_migration_is_completed(version, written_count, monkeypatch):
    unpack_release(version)
    write, counter = Manifest.write, iter(range(written_count))

    def write_or_interrupt(manifest, directory):
        if next(counter, None) is None:
            raise KeyboardInterrupt
        write(manifest, directory)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Manifest, "write", write_or_interrupt)
        open_test_plan()
    assert list_outdated_inputs(open_test_plan()) == (set(), set())


def list_measured_rows(table):
    rows = table[table["source"].str.startswith("this run")].select_dtypes("number")
    rows = rows.filter(regex="^(?!paper_)")
    assert len(rows)
    return {*map(repr, rows.round(6).to_numpy(float).tolist())}


def test_stored_runs_that_ended_in_their_warm_up_are_named():
    unpack_release("0.5.0")
    (note,) = (note for note in open_test_plan().list_notes() if "warming up" in note)
    assert "base" in note and "crps" in note and "otter_lr" not in note


@pytest.mark.slow
@each_release
def test_the_tables_keep_their_numbers_and_the_stopped_run_resumes(version):
    unpack_release(version)
    tables = [f"results/demo/tables/{name}.csv" for name in TABLES]
    expected = list(map(pd.read_csv, tables))
    markers = {path: path.stat().st_mtime_ns for path in Path("results/demo/store").glob("*/*/*.json")}
    output = run_snakemake(Path(), *tables, "results/demo/runs/gelu/cost.json")
    for table, before in zip(tables, expected):
        columns = before.columns.drop("device")
        assert list_measured_rows(before[columns]) <= list_measured_rows(pd.read_csv(table)[columns])
    retained = [path for path in markers if path.name in ("cost.json", "system.json", "dataset.json")]
    assert len(retained) == 14 and all(path.stat().st_mtime_ns == markers[path] for path in retained)
    assert "22/100" in output and len(pd.read_csv("results/demo/runs/gelu/curves.csv")) == 100
    assert not list(Path().rglob("*.edited-*"))


@each_release
@pytest.mark.parametrize("is_migrated", [False, True])
def test_an_edit_outdates_migrated_results(version, is_migrated, edit_source):
    unpack_release(version)
    if is_migrated:
        open_test_plan()
    edit_source("otter/training/loss.py", new="EDITED = 1")
    assert list_outdated_inputs(open_test_plan())[0] == RUNS


def test_weights_without_a_reference_output_load_after_an_edit_only_if_it_is_kept(edit_source, tmp_path):
    settings = unpack_release("0.5.0")
    weights = shutil.move("results/demo/runs/base/weights.safetensors", tmp_path / "old.safetensors")
    shutil.rmtree("results")
    edit_source("otter/model/layer.py", new="EDITED = 1")
    with pytest.raises(OtterError, match="otter keep"):
        Checkpoint.load(weights)
    plan = open_test_plan(merge_layers(settings, {"runs": {"old": {"weights": str(weights)}}}))
    assert keep_results(plan.store, list_unverifiable_sources(plan.experiment)) == ["otter/model/layer.py"]
    assert Checkpoint.load(weights).cost["run"] == "base"


def edit_stamp(directory, prefix):
    stamp = json.loads((path := directory / "stamp.json").read_text())
    groups = [groups for name, groups in stamp["code"].items() if name.startswith(prefix)][-1]
    groups |= {name: [1.001 * value for value in values] for name, values in groups.items()}
    path.write_text(json.dumps(stamp))


def test_what_edited_source_made_before_the_upgrade_is_stale_until_it_is_kept():
    unpack_release("0.5.0")
    for directory in Path("results/demo/store").glob("score*/base-*"):
        edit_stamp(directory, "scoring")
    plan = open_test_plan()
    assert list_outdated_inputs(plan) == (set(), {"base"})
    keep_results(plan.store)
    assert list_outdated_inputs(open_test_plan()) == (set(), set())


def test_two_versions_of_a_run_with_options_of_no_preset_are_both_stale():
    unpack_release("0.5.0")
    (directory,) = Path("results/demo/store").glob("runs/crps-*")
    edit_stamp(shutil.copytree(directory, directory.with_name(f"{directory.name}_2")), "training")
    assert list_outdated_inputs(open_test_plan()) == ({"crps"}, {"crps"})


def test_what_0_2_0_retained_from_before_a_forced_run_is_stale():
    unpack_release("0.2.0")
    (cost,) = Path("results/demo/store").glob("runs/base-*/cost.json")
    cost.write_text(cost.read_text().replace('"time": "2027', '"time": "2028'))
    assert list_outdated_inputs(open_test_plan()) == (RUNS - {"base", "acoustics"}, {"base", "otter", "crps"})


def test_truncated_scores_of_0_2_0_are_corrupt():
    unpack_release("0.2.0")
    (path,) = Path("results/demo/store").glob("scores/base-*/starts.npz")
    path.write_bytes(path.read_bytes()[:300])
    plan = open_test_plan()
    assert plan.store.get_status(plan.artifacts.scores["base"]) is Status.CORRUPT


def test_scores_without_the_brier_score_are_redone_only_on_request():
    settings = unpack_release("0.2.0")
    assert any("without the Brier score: crps" in note for note in open_test_plan().list_notes())
    plan = open_test_plan(merge_layers(settings, {"scoring": {"brier_quantiles": [0.01, 0.1, 0.9, 0.99]}}))
    assert list_outdated_inputs(plan) == (set(), {"crps"})


def test_data_in_shared_scratch_is_claimed_for_its_unknown_users(tmp_path):
    settings = unpack_release("0.5.0")
    for name in ("frames", "data", "well"):
        shutil.move(f"results/demo/store/{name}", tmp_path / "scratch" / "demo" / name)
    plan = open_test_plan(merge_layers(settings, {"cluster": {"scratch": str(tmp_path / "scratch")}}))
    assert list_outdated_inputs(plan) == (set(), set())
    assert "before-upgrade" in plan.claims.find_user(plan.directories[plan.artifacts.frames])


RESIZED = {"preset": "demo", "model": {"width": 32, "window": 8}, "training": {"length": "600 steps"}}
# The runs of RESIZED with `follow_base: false`, as d3ffb93 named them.
FIXED_RUNS = [
    "base-2f3b2f866d",
    "otter-76bad8d4ff",
    "wide-e1f0274b4f",
    "deep-b3977fb04e",
    "window_5-5ce245a8e1",
    "adamw_23-5764d4a8c3",
]


@pytest.mark.parametrize("setting", [{}, {"follow_base": False}])
def test_rows_of_fixed_sizes_stop_the_upgrade_with_the_settings_that_keep_them(setting):
    for name in FIXED_RUNS:
        Path("results/demo/store/runs", name).mkdir(parents=True)
    with pytest.raises(OtterError, match=r"add this to otter\.yaml") as error:
        open_test_plan(RESIZED | setting)
    plan = open_test_plan(merge_layers(RESIZED, yaml.safe_load(str(error.value).split("\n\n")[1])))
    assert {*FIXED_RUNS} <= {
        path.name for spec, path in plan.directories.items() if plan.store.is_begun(spec)
    }


@pytest.mark.parametrize("setting", [{"on_code_change": "rerun"}, {"follow_base": True}])
def test_rows_of_fixed_sizes_can_be_abandoned_once_and_for_all(setting):
    for name in FIXED_RUNS:
        Path("results/demo/store/runs", name).mkdir(parents=True)
    open_test_plan(RESIZED | setting)
    assert open_test_plan(RESIZED).experiment.runs["crps"].config.training.length.count == 150


@pytest.mark.parametrize("is_edited", [False, True])
def test_files_that_0_2_0_sampled_keep_their_key_until_their_content_changes(is_edited, monkeypatch):
    def get_origin(**dataset):
        plan = open_test_plan({"preset": "local", "data": "large.nc", "dataset": dataset})
        return plan.artifacts.datasets["weather"].origin, [*build_data_source(plan).aliases.values()]

    def write_between_samples(content):
        with path.open("r+b") as file:
            file.seek(5000)
            file.write(content)

    released = ("5148bedaa3", ["7218964171-1000000"])  # from 0.2.0's code with this limit
    monkeypatch.setattr(aliases, "MAX_HASHED_BYTES", 1)
    (path := Path("large.nc")).write_bytes(bytes(10**6))
    (marker := Path("results/local/store/runs/base-0123456789/cost.json")).parent.mkdir(parents=True)
    marker.touch()
    os.utime(path, (1, 1))
    os.utime(marker, (2, 2))
    if is_edited:
        write_between_samples(b"x")
    assert (get_origin() == released) != is_edited
    path.touch()
    assert (get_origin() == released) != is_edited
    write_between_samples(b"y")
    if not is_edited:  # even an edit that hides its time
        os.utime(path, (1, 1))
    assert get_origin() != released
    assert get_origin(fingerprint=released[0]) == released, "as in a bundle"


def test_frames_of_0_2_0_with_forecast_steps_are_defective(tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    save_dataset(analyses := create_weather(), source / "analyses.nc")
    steps = create_weather(90).isel(time=slice(60, None)).rename(time="step")
    steps = steps.assign_coords(time=analyses.time.values[-1], step=STEP * np.arange(1, 31))
    save_dataset(steps, source / "forecast.nc")
    with monkeypatch.context() as patch:
        patch.setattr(forecast_steps, "drop_long_steps", lambda parts, _: parts)
        prepare_dataset(tmp_path, source)
    (index,) = tmp_path.rglob("index.npz")
    assert check_frames(index.parent) is None, "a later release's index has leads, and was checked"
    record, arrays = read_arrays(index)
    entries = arrays["entries"][["time", "position", "rank"]]
    arrays["entries"] = entries.astype([(name, entries.dtype[name]) for name in entries.dtype.names])
    write_arrays(index, record, **arrays)
    assert "30 frames from 2020-01-16 00:00 on are forecast steps" in check_frames(index.parent)


def test_a_split_of_0_2_0_with_upside_down_frames_is_defective(tmp_path, monkeypatch):
    data = create_weather()
    data["2m_temperature"].values[45:] = data["2m_temperature"].values[45:, ::-1]
    with monkeypatch.context() as patch:
        patch.setattr(summary, "find_defects", lambda *_: dict.fromkeys([44, 45], "jumps"))
        prepare_dataset(tmp_path, data)
    frames, split = (next(tmp_path.rglob(name)).parent for name in ("moments.npz", "dataset.json"))
    assert "14 bad frames were used" in check_split(frames, split, 2.0)


def test_a_defect_of_the_data_outdates_all_that_0_2_0_made_from_it(monkeypatch):
    unpack_release("0.2.0")
    monkeypatch.setattr("otter.artifacts.migration.data_checks.check_split", lambda *_: "it is upside down")
    plan = open_test_plan()
    assert list_outdated_inputs(plan)[0] == RUNS - {"acoustics"}
    assert any("it is upside down" in note for note in plan.list_notes())


@pytest.mark.slow
def test_a_released_bundle_draws_its_tables_with_no_training():
    """d3ffb93 packed it. Its rows and its ensemble's streams differ from today's preset."""
    with tarfile.open(ROOT / "tests" / "released" / "0.5.0" / "bundle.tar.xz") as archive:
        archive.extractall(filter="data")
    jobs = count_jobs(run_snakemake(Path(), "--dry-run", "all"))
    assert jobs["document"] and all(
        rule.startswith(("publish", "table", "figure", "document", "all")) for rule in jobs
    )
    expected = sorted(Path("expected").iterdir())
    run_snakemake(Path(), *(f"results/demo/tables/{path.name}" for path in expected))
    for path in expected:
        before, after = pd.read_csv(path), pd.read_csv(f"results/demo/tables/{path.name}")
        assert list_measured_rows(before) <= list_measured_rows(after[before.columns]), path
