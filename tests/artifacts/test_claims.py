"""Nothing that a config names, or that another working directory uses, is deleted."""

import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from otter.artifacts.publish import publish_files, record_copy
from otter.cli import app
from otter.config.load import merge_layers
from otter.runtime.errors import OtterError
from tests.stores import complete_artifacts, open_test_plan
from tests.workflow.small import SMALL

RESEEDED = merge_layers(SMALL, {"training": {"seed": 1}})


def clean_store(*arguments):
    result = CliRunner().invoke(app, ["clean", "--delete", *arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def name_weights(settings, source):
    """The fingerprint spares the plan opening the placeholder."""
    return merge_layers(
        settings, {"runs": {"old": {"weights": {"source": str(source), "fingerprint": "0" * 10}}}}
    )


def enter_directory(path):
    path.mkdir(exist_ok=True)
    os.chdir(path)


@pytest.fixture
def runs():
    """The directories of the runs of SMALL, by name."""
    plan = complete_artifacts(open_test_plan(SMALL))
    directories = {name: plan.directories[spec].resolve() for name, spec in plan.artifacts.runs.items()}
    (directories["base"] / "weights.safetensors").write_text("the only copy")
    return directories


@pytest.mark.parametrize("form", ["directory", "file", "link"])
def test_clean_keeps_the_weights_that_a_row_names_until_the_row_is_removed(runs, form):
    Path("link").symlink_to(runs["base"])
    source = {"directory": runs["base"], "file": runs["base"] / "weights.safetensors", "link": "link"}[form]
    open_test_plan(name_weights(RESEEDED, source))
    assert "the config names it" in clean_store()
    assert runs["base"].exists() and not runs["gelu"].exists()
    open_test_plan(RESEEDED)
    clean_store()
    assert not runs["base"].exists()


def test_clean_keeps_the_weights_that_another_invocation_names(runs):
    open_test_plan(RESEEDED, **name_weights({}, runs["base"]))
    clean_store()
    assert runs["base"].exists() and not runs["gelu"].exists()


def test_clean_keeps_the_weights_that_another_working_directory_names(runs, tmp_path):
    enter_directory(tmp_path / "other")
    open_test_plan(name_weights(SMALL, runs["base"]))
    enter_directory(tmp_path)
    open_test_plan(RESEEDED)
    assert "claims it" in clean_store()
    assert runs["base"].exists() and not runs["gelu"].exists()
    enter_directory(tmp_path / "other")
    open_test_plan(SMALL)
    enter_directory(tmp_path)
    clean_store()
    assert not runs["base"].exists()


def test_clean_keeps_what_an_edit_outdated_until_it_is_redone(runs, edit_source):
    edit_source("otter/training/loss.py", new="EDITED = 1")
    assert "`otter keep` can use it" in clean_store()
    assert all(map(Path.exists, runs.values()))
    complete_artifacts(open_test_plan())
    clean_store()
    assert not any(map(Path.exists, runs.values()))


def test_shared_data_is_deleted_only_by_its_last_user(tmp_path):
    def plan_data(name, seed):
        enter_directory(tmp_path / name)
        changes = {
            "cluster": {"scratch": str(tmp_path / "scratch")},
            "dataset": {"simulation": {"seed": seed}},
        }
        plan = open_test_plan(merge_layers(SMALL, changes))
        return complete_artifacts(plan, [plan.artifacts.split]).directories[plan.artifacts.frames]

    shared, private = plan_data("first", 0), plan_data("second", 1)
    plan_data("second", 0)
    plan_data("first", 2)
    clean_store()
    assert shared.exists() and private.exists()
    plan_data("second", 2)
    clean_store()
    assert not shared.exists() and not private.exists()


def test_data_of_unknown_users_in_shared_scratch_is_kept(tmp_path):
    (unknown := tmp_path / "scratch/demo/frames/frames-0123456789").mkdir(parents=True)
    open_test_plan(merge_layers(SMALL, {"cluster": {"scratch": str(tmp_path / "scratch")}}))
    assert "has not used it" in clean_store()
    assert unknown.exists()


@pytest.fixture
def export():
    plan = open_test_plan(SMALL)
    spec, copy = plan.artifacts.exports["base"], plan.public.get_export("base")
    plan.store.begin([marker := plan.store.get_marker(spec)])
    marker.mkdir()
    (marker / ".zattrs").write_text("{}")
    (marker / ".zgroup").write_text("{}")
    publish_files(marker.parent, [copy])
    return copy


@pytest.mark.parametrize("path", ["results/demo/forecasts/base.zarr", "results/demo/forecasts/*.zarr", None])
def test_a_stale_export_is_removed_unless_a_row_of_forecasts_names_it(export, path):
    plan = open_test_plan(merge_layers(RESEEDED, {"forecasts": {"old": path}}))
    plan.public.remove_stale([])
    assert (export / ".zattrs").exists() == bool(path)
    clean_store()
    assert (export / ".zattrs").exists() == bool(path)


def test_an_export_that_the_user_renamed_stays(export):
    renamed = export.rename(export.with_name("base_v1.zarr"))
    open_test_plan(RESEEDED).public.remove_stale([])
    assert renamed.exists()


def test_no_job_replaces_what_a_config_names(export):
    plan = open_test_plan(merge_layers(RESEEDED, {"forecasts": {"old": str(export)}}))
    with pytest.raises(OtterError, match="A job would replace results/demo/forecasts/base"):
        plan.claims.check_replaceable([export])
    shutil.move(export, "elsewhere")
    plan.claims.check_replaceable([export])


def test_naming_the_whole_working_directory_protects_no_stale_copy(runs):
    (copy := Path("results/demo/tables/ablation.csv")).parent.mkdir()
    copy.write_text("stale")
    record_copy(copy, copy)
    assert open_test_plan(merge_layers(SMALL, {"forecasts": {"all": "."}})).public.list_stale() == [copy]
