import pytest

from otter.config.tasks import WEATHER
from otter.data.synthetic.noise import create_synthetic_task
from otter.model.forecaster import Forecaster
from otter.pipeline.jobs import build_data_source, build_train_job, count_slices
from otter.pipeline.score_job import build_score_job
from otter.runtime.errors import OtterError
from otter.training.fine_tuning import resolve_parent_model
from otter.weights.checkpoint import Checkpoint
from tests import custom_code, tiny
from tests.pipeline.plans import build_plan


def test_each_preset_reads_its_source():
    ready, native, small = build_plan("paper"), build_plan("paper", source="native"), build_plan("small")
    for plan, grid in ((ready, "240x121"), (native, "1440x721"), (small, "64x32")):
        assert grid in build_data_source(plan).location
    assert count_slices(ready) == 43 and not ready.is_simulated(WEATHER)
    assert ready.config.dataset.download_on_login_node


def test_only_channels_that_the_user_names_are_required():
    def require_channels(**overrides):
        plan, task = build_plan("paper", **overrides), create_synthetic_task((4, 8), 1, 0)[0]
        task.require_channels(build_train_job(plan, plan.experiment.runs["base"]).required_channels)

    require_channels()
    with pytest.raises(OtterError, match=r"training\.variable_weights: the data has no"):
        require_channels(training={"variable_weights": {"msl": 5}})
    with pytest.raises(OtterError, match=r"scoring\.headline\.A: the data has no"):
        require_channels(scoring={"headline": {"A": "t300"}})


def test_the_child_of_a_sweep_starts_from_the_selection():
    plan = build_plan(runs={"base": {"sweep": {"model.width": [32, 64]}}})
    job = build_train_job(plan, plan.experiment.runs["crps"])
    assert job.parent == plan.get_run_directory(plan.experiment.runs["base"])
    assert job.model_changes == {"drop_path": 0}


def test_scoring_follows_fused_kernels():
    assert not build_score_job(build_plan(machine={"fused_kernels": False}), "otter").fused_kernels


def test_imported_weights_of_a_custom_network_need_its_file(tmp_path):
    custom_code.write_sources(tmp_path)
    network = "my code/mine.py:Net"
    config = tiny.create_settings({"network": network, "options": {"width": 4}})
    unet = tiny.create_forecaster(tiny.create_settings())
    weights = Forecaster(config.model, unet.task, unet.statistics).network.state_dict()
    Checkpoint(config, unet.task, unet.statistics, unet.mean.numpy(), weights, {}).save(tmp_path / "imported")
    runs = {"imported": {"weights": "imported"}, "tuned": {"parent": "imported", "stage": "crps"}}
    with pytest.raises(OtterError, match=r"network: FILE\.py:Net"):
        build_plan(runs=runs)
    runs["imported"]["model"] = {"network": network}
    plan = build_plan(runs=runs)
    job = build_train_job(plan, plan.experiment.runs["tuned"]).model_copy(update={"parent": "imported"})
    model = resolve_parent_model(job).settings.model
    assert (f"{model.network.file}:{model.network.name}", model.options) == (network, {"width": 4})
