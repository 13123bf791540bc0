"""A setting changes the keys of the artifacts that depend on it, and no others."""

import pytest

from otter.config.tasks import WEATHER
from otter.experiment.specs import Variant
from otter.pipeline.invocation import freeze_plan
from tests.pipeline.plans import build_plan, find_changed, get_bundle_settings, get_run_keys, get_score_keys
from tests.stores import open_test_plan

SPLIT = {"train": [1979, 2018], "validation": 2019, "test": 2020}
GRID = {"sweep": {"training.learning_rate": [1e-3, 2e-3], "model.width": [32, 64]}}


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        ({"slices": 7, "read_attempts": 2, "download_on_login_node": False, "max_bad_fraction": 0.5}, ""),
        ({"fractions": [0.5, 0.25, 0.25], "sources": {"native": "gs://mirror/x.zarr"}}, ""),
        ({"variables": "v10 u10 msl t2m v u w q t z".split(), "grid": "240 X 121"}, ""),  # noqa: SIM905
        ({"split": {"test": "2020-06"}}, "key"),
        ({"split": SPLIT}, "key training_key"),
        ({"jump_factor": 3}, "key training_key"),
        ({"levels": [500]}, "key training_key frames"),
        ({"revision": 1}, "key training_key frames"),
        ({"sources": {"ready": "gs://mirror/x.zarr"}}, "key training_key frames"),
    ],
)
def test_a_dataset_setting_changes_only_its_keys(settings, changed):
    def get_data_keys(dataset):
        artifacts = build_plan("paper", dataset=dataset).artifacts
        weather = artifacts.datasets[WEATHER]
        return {"key": weather.key, "training_key": weather.training_key, "frames": artifacts.frames.key}

    assert find_changed(get_data_keys({}), get_data_keys(settings)) == {*changed.split()}


def test_a_row_changes_only_its_runs_and_their_descendants():
    keys = get_run_keys(build_plan("paper"))
    assert len(keys) - len({*keys.values()}) == 8, "seven chosen trials, and the seed ensemble's first"

    def find_changed_runs(**overrides):
        return find_changed(keys, get_run_keys(build_plan("paper", **overrides)))

    assert not find_changed_runs(machine={"gpus": 4, "micro_batch": 1}, runs={"base": {"label": "Other"}})
    assert not find_changed_runs(training={"learning_rate": "2e-4", "length": "20.0 Epochs"})
    assert find_changed_runs(ablations={"gelu": {"training": {"seed": 1}}}) == {"gelu"}
    assert find_changed_runs(stages={"rft": {"learning_rates": [1e-6, 2e-6, 4e-6]}}) == {
        *("otter_lr4e-06", "otter_xl_lr4e-06"),
        *("plus_rft", "plus_rft_lr4e-06", "plus_xl_rft", "plus_xl_rft_lr4e-06"),
    }
    xl_runs = {name for name in keys if "xl" in name and "plus" not in name} | {"patch_1"}
    assert find_changed_runs(ablations={"patch_1": {"model": {"rope": False}}}) == xl_runs


def test_runs_with_equal_settings_share_a_key():
    single = {"model": {"width": 32}, "training": {"learning_rate": 1e-3}}
    rates = {"stage": "rft", "parent": "base", "sweep": {"training.learning_rate": [1e-4, 2e-5, 4e-5]}}
    keys = get_run_keys(build_plan(runs={"x": GRID, "single": single, "rates": rates}))
    assert (keys["single"], keys["rates"]) == (keys["x_width32_lr0.001"], keys["otter"])


def test_a_rehearsal_trains_each_model_of_a_sweep_once():
    plan = build_plan(variant=Variant.REHEARSAL, runs={"x": GRID})
    assert len({*plan.artifacts.runs["x"].inputs}) == 2


def test_a_bundle_and_a_frozen_plan_have_the_same_keys():
    plan = build_plan(model={"patch": 1, "width": 96}, training={"length": "1 epoch"}, runs={"x": GRID})
    frozen = open_test_plan(**dict([freeze_plan(plan)[0].split("=")]))
    assert get_run_keys(frozen) == get_run_keys(build_plan(**get_bundle_settings(plan))) == get_run_keys(plan)


def test_weather_scores_do_not_depend_on_another_task():
    with_task = get_score_keys(build_plan("paper", runs={"acoustics": {"model": {"history": 6}}}))
    assert not find_changed(
        with_task, get_score_keys(build_plan("paper", tasks={"acoustics": {"enabled": False}}))
    )


def test_brier_quantiles_change_only_the_scores_of_weather_ensembles():
    plan = build_plan()
    keys, systems = get_score_keys(plan), plan.experiment.systems
    ensembles = {name for name in plan.experiment.list_systems(WEATHER) if systems[name].is_ensemble}
    assert find_changed(keys, get_score_keys(build_plan(scoring={"brier_quantiles": []}))) == ensembles
    assert keys == get_score_keys(build_plan(scoring={"brier_quantiles": [0.99, 0.9, 0.1, 0.01]}))
