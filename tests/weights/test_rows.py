"""Rows with `weights`."""

import shutil

import pytest

from otter.artifacts.bundle import build_bundle_settings
from otter.artifacts.clean import find_superseded
from otter.config.load import load_config, merge_layers, validate_record
from otter.config.schema import Config
from otter.inference.importing import run_import
from otter.pipeline.jobs import build_import_job, build_train_job
from otter.pipeline.plan import Plan
from otter.pipeline.status import format_status
from otter.runtime.errors import OtterError
from otter.training.fine_tuning import resolve_parent_model
from tests.weights.hub import ENSEMBLE, override_network


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_plan(weights, **overrides):
    rows = {"upstream": {"weights": weights}, "tuned": {"parent": "upstream", "model": {"dropout": 0.2}}}
    return Plan(load_config("demo", merge_layers({"runs": rows}, overrides)))


def get_keys(plan):
    return {
        spec.key
        for spec in (*map(plan.artifacts.runs.get, ("upstream", "tuned")), plan.artifacts.scores["upstream"])
    }


def list_superseded(plan):
    return [*find_superseded(plan.store, plan.claims, plan.list_used_directories())]


def test_local_weights_are_identified_by_content_also_in_a_bundle(golden, tmp_path):
    source = golden.write_variant(tmp_path / "one", ENSEMBLE)
    plan = create_plan(str(source))
    assert plan.experiment.systems["upstream"].members == 5
    assert get_keys(
        create_plan(str(shutil.copytree(source, tmp_path / "moved")), model={"width": 32})
    ) == get_keys(plan)
    other = golden.write_variant(tmp_path / "other", ENSEMBLE, lambda x: x["final_conv.bias"].add_(1))
    assert get_keys(create_plan(str(other))).isdisjoint(get_keys(plan))
    settings = build_bundle_settings(plan.experiment, plan.inputs, plan.artifacts)
    shutil.rmtree(source)
    assert str(tmp_path) not in str(settings)
    assert get_keys(Plan(load_config("demo", settings))) == get_keys(plan)
    assert get_keys(
        Plan(validate_record(Config, create_plan(str(other)).experiment.user_config.model_dump(mode="json")))
    ) != get_keys(plan)
    with pytest.raises(OtterError, match=r"runs\.upstream\.weights: .* does not exist"):
        create_plan(str(source))


@pytest.mark.slow
def test_a_repository_is_planned_offline_and_its_child_inherits_its_model(golden, hub):
    golden.write_variant(hub.root / "lab/parent", override_network(use_attention_mask=True), reference=False)
    weights = {"source": "hf://lab/parent", "data": str(golden.input)}
    plan = create_plan(weights)
    run, child = plan.experiment.runs["upstream"], plan.experiment.runs["tuned"]
    run_spec, child_spec = plan.artifacts.runs["upstream"], plan.artifacts.runs["tuned"]
    assert not hub.requests
    plan.store.begin(map(plan.store.get_marker, (run_spec, child_spec)))
    run_import(build_import_job(plan, run))
    model = resolve_parent_model(build_train_job(plan, child)).settings.model
    assert (model.width, model.masked_seams, model.dropout) == (32, "poles", 0.2)
    assert any(
        line.split() == ["upstream", "done", "imported"] for line in format_status(create_plan(weights))
    )
    assert not list_superseded(create_plan(weights))
    assert plan.directories[run_spec] in list_superseded(
        create_plan(weights | {"source": "hf://lab/parent@v2"})
    )

    again = create_plan(weights)
    again.store.begin([plan.store.get_marker(run_spec)], [run_spec])
    assert create_plan(weights).directories[child_spec] != plan.directories[child_spec], (
        "it depends on the earlier download"
    )
    wrong = create_plan(weights, runs={"upstream": {"stage": "crps"}})
    with pytest.raises(OtterError, match="is deterministic"):
        run_import(build_import_job(wrong, wrong.experiment.runs["upstream"]))
