"""Local inputs are identified by their content."""

import os
import shutil
from importlib.resources import files
from pathlib import Path

import pytest

from otter.config.load import read_yaml
from otter.config.tasks import WEATHER
from otter.data.io import digests
from otter.data.io.files import find_training_files
from otter.pipeline.invocation import freeze_plan
from otter.pipeline.jobs import get_score_rule
from otter.pipeline.score_job import build_score_job
from otter.runtime.errors import OtterError
from tests import custom_code
from tests.data.samples import create_weather, save_dataset
from tests.pipeline.plans import build_plan, find_changed, get_bundle_settings, get_run_keys, get_score_keys
from tests.stores import open_test_plan


def get_data_key(data):
    return build_plan("local", data=str(data)).artifacts.datasets[WEATHER].key


def build_task_plan(**settings):
    return build_plan("paper", tasks={"acoustics": settings})


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_weather_files_are_identified_by_content(tmp_path, suffix):
    path, copy = save_dataset(create_weather(4), tmp_path / "one" / f"a{suffix}"), tmp_path / "two [copy]"
    key = get_data_key(path)
    os.utime(path, (1, 1))
    shutil.copytree(path.parent, copy)
    (copy / path.name).rename(copy / f"b c{suffix}")
    (copy / "README.txt").write_text("GRIB and netCDF files")
    assert {*map(get_data_key, (path, copy, tmp_path / "*" / f"*{suffix}"))} == {key}
    save_dataset(create_weather(4, seed=1), path.parent / "more.nc")
    assert get_data_key(path.parent) != key


def test_an_edit_that_keeps_size_and_mtime_invalidates_the_cached_digest(tmp_path, monkeypatch):
    with (path := tmp_path / "large.nc").open("wb") as file:
        file.truncate(10**8 + 1)
    key, stat = get_data_key(path), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(digests, "compute_file_digest", None)
        assert get_data_key(path) == key
    with path.open("r+b") as file:
        file.write(b"x")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert get_data_key(path) != key


def test_a_directory_gives_only_data_files_outside_results(tmp_path):
    expected = [
        save_dataset(create_weather(2), tmp_path / name) for name in ("a.nc", "download", "more/b.zarr")
    ]
    for name in ("._a.nc", "a.nc.idx", "a.zip", "results/local/store/frames/x/fields.zarr/.zgroup"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("other")
    assert find_training_files(str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("local", {}, "--config data=PATH"),
        ("local", {"data": "no/such/*.nc"}, "There is no file at 'no/such"),
        ("paper", {"source": "nativ"}, "Choose from ready, native"),
        ("demo", {"source": "native"}, "has no source 'native'"),
        ("paper", {"dataset": {"variables": ["temperatur"]}}, "Did you mean 'temperature'"),
        ("paper", {"dataset": {"grid": "121x240"}}, "longitudes x latitudes"),
        ("paper", {"dataset": {"split": {"validation": 2019}}}, "train .* overlaps validation"),
        ("paper", {"dataset": {"period": 2000}}, "split.validation .* lies outside period"),
        ("local", {"dataset": {"fractions": [0.5, 0.1, 0.1]}}, "add up to 1"),
        ("local", {"dataset": {"split": {"train": 2000}}}, "split.test: a value is needed"),
    ],
)
def test_invalid_data_settings_are_named(preset, overrides, message):
    with pytest.raises(OtterError, match=message):
        build_plan(preset, **overrides)


def test_stored_forecasts_are_identified_by_content(tmp_path):
    (tmp_path / "a.nc").write_bytes(b"one")
    (tmp_path / "b.nc").write_bytes(b"one")
    plan = build_plan(forecasts={"mine": str(tmp_path / "a.nc")})

    def find_changed_scores(row):
        return find_changed(get_score_keys(plan), get_score_keys(build_plan(forecasts={"mine": row})))

    assert not find_changed_scores({"path": "b.nc", "label": 2024, "flops": "1e21"})
    bundled = get_bundle_settings(plan)["forecasts"]["mine"]
    (tmp_path / "a.nc").write_bytes(b"two")
    assert find_changed_scores("a.nc") == {"mine"}
    assert bundled["path"] == "a.nc" and not find_changed_scores(bundled)


def test_remote_forecasts_are_scored_on_the_login_node_and_bundled_without_credentials():
    plan = build_plan(forecasts={"mine": "http://me:secret@127.0.0.1:1/a.zarr?token=secret"})
    settings = get_bundle_settings(plan)
    assert get_score_rule(plan, "mine") == "score_remote" and "secret" not in str(settings)
    assert get_score_keys(build_plan(forecasts=settings["forecasts"])) == get_score_keys(plan)


def test_an_edit_of_custom_code_changes_only_its_rows_and_no_frozen_plan_or_bundle(tmp_path):
    directory, network = custom_code.write_sources(tmp_path), "my code/mine.py:Net"
    runs = {
        "net": {"model": {"network": network}, "sweep": {"model.options.width": [4, 8]}},
        "net_crps": {"parent": "net", "stage": "crps", "model": {"options": {"dropout": 0.5}}},
        "loss": {"training": {"loss": "my code/losses.py:crps", "members": 3}},
    }
    plan = build_plan(runs=runs)
    keys, systems = get_run_keys(plan), plan.experiment.systems
    assert systems["loss"].members == systems["net_crps"].members == plan.config.members
    assert build_score_job(plan, "net_crps").network_files == (Path("my code/mine.py"),)
    frozen, bundled = dict([freeze_plan(plan)[0].split("=")]), get_bundle_settings(plan)
    (directory / "blocks.py").write_text(custom_code.BLOCKS + "EDITED = True\n")
    changed = find_changed(keys, get_run_keys(build_plan(runs=runs)))
    assert changed == {"net", "net_width4", "net_width8", "net_crps"}
    directory.rename("moved")
    assert get_run_keys(open_test_plan(**frozen)) == get_run_keys(build_plan(**bundled)) == keys
    assert "my code" not in str(bundled)


@pytest.mark.parametrize("variant", ["inclusions", "discontinuous", "maze"])
def test_task_urls_match_the_wells_registry(the_well, variant):
    dataset = f"acoustic_scattering_{variant}"
    source = build_task_plan(dataset=dataset).inputs.tasks["acoustics"]
    expected = read_yaml(files("the_well") / "utils" / "registry.yaml")[dataset]
    for split, name in (("train", "train"), ("validation", "valid"), ("test", "test")):
        urls = [f"{source.url}/{path.relative_to(source.directory)}" for path in source.files[split]]
        assert urls == sorted(expected[name])


def test_a_task_directory_is_identified_by_content(acoustics, tmp_path):
    def get_task_keys(**settings):
        artifacts = build_task_plan(**settings).artifacts
        return artifacts.runs["acoustics"].key, artifacts.scores["acoustics"].key

    copy = shutil.copytree(acoustics, tmp_path / "renamed")
    (copy / "data/train/old").mkdir()
    for unrelated in ("data/train/old/a.hdf5", "data/train/._a.hdf5", "stats.yaml"):
        (copy / unrelated).write_text("<html>503</html>")
    sources = (acoustics.parents[1], acoustics.parent, acoustics, acoustics / "data", copy, f"file://{copy}/")
    ((run_key, score_key),) = {get_task_keys(source=str(source)) for source in sources}
    bundled = get_bundle_settings(build_task_plan(source=str(copy)))["tasks"]["acoustics"]
    assert bundled["source"] is None and get_task_keys(**bundled) == (run_key, score_key)
    duplicate = Path(shutil.copy(next(copy.glob("data/valid/*.hdf5")), copy / "data/test/other.hdf5"))
    with pytest.raises(OtterError, match=r"are the same.*Keep it in one split"):
        build_task_plan(source=str(copy))
    duplicate.write_bytes(b"another")
    new_run_key, new_score_key = get_task_keys(source=str(copy))
    assert new_run_key == run_key and new_score_key != score_key
    duplicate.rename(copy / "data/train/other.hdf5")
    assert get_task_keys(source=str(copy))[0] != run_key
    with pytest.raises(OtterError, match="not the data that the results here were made from"):
        build_task_plan(source=str(copy), fingerprint=bundled["fingerprint"])
    with pytest.raises(OtterError, match="holds acoustic_scattering_inclusions"):
        build_task_plan(source=str(acoustics), dataset="acoustic_scattering_maze")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks": {"acoustics": {"dataset": "maze"}}}, "dataset: 'maze'.*acoustic_scattering_maze"),
        ({"tasks": {"acoustics": {"source": "nowhere"}}}, "source: there is no acoustic_scattering_incl"),
        ({"tasks": {"acoustics": {"source": "hf://datasets/x"}}}, "begins with https"),
        ({"tasks": {"acoustics": {"source": None}}}, "name a directory or URL"),
        ({"tasks": {"cost": {"dataset": "x"}}}, "tasks.cost: this name is reserved"),
        ({"runs": {"acoustics": {"task": "sound"}}}, "task: choose from weather, acoustics"),
        ({"runs": {"acoustics": {"parent": "base"}}}, "parent: 'base' is trained on weather"),
        ({"runs": {"acoustics": {"training": {"period": 2020}}}}, "has no calendar"),
        ({"runs": {"acoustics_persistence": {"task": "acoustics"}}}, "this name is reserved"),
        ({"ablations": {"gelu": {"against": "acoustics"}}}, "'acoustics' is trained on acoustics"),
    ],
    ids=str,
)
def test_invalid_task_settings_are_named(overrides, message):
    with pytest.raises(OtterError, match=message):
        build_plan("paper", **overrides)
