import pytest

from otter.pipeline.data_sizes import measure_data_sizes
from otter.pipeline.estimate import _Prices, format_estimate
from otter.pipeline.measurements import add_measurements
from otter.pipeline.rehearsal import digest_step_settings
from tests.pipeline.plans import build_plan

A100, H100 = "NVIDIA A100 80GB PCIe", "NVIDIA H100 80GB HBM3"


def rehearse_base(device, gpu, seconds, **fields):
    plan = build_plan("paper", cluster={"gpu": gpu})
    run = plan.experiment.runs["base"]
    entry = {"device": device, "devices": 1, "step_seconds": seconds, "memory_gib": 40, **fields}
    entry["step"] = digest_step_settings(plan, run, with_site=False)
    add_measurements(plan.store, {digest_step_settings(plan, run): entry})


def test_rehearsals_on_two_devices_replace_the_assumed_factor():
    rehearse_base(H100, "h100", 0.7)
    assert H100 not in build_plan("paper").a100_factors
    rehearse_base(A100, "a100", 1.75)
    assert build_plan("paper").draw_jobs["figure_1"].analysis.a100_factors[H100] == 2.5


def test_a_rehearsal_on_an_a100_prices_the_runs_that_it_did_not_cover():
    plan = build_plan("paper")
    assert _Prices(plan, measure_data_sizes(plan)).factor == 2.85
    rehearse_base(A100, "a100", 2.1)
    assert _Prices(plan, measure_data_sizes(plan)).factor == pytest.approx(2.1 / 0.70, rel=0.02)


def test_the_plan_prices_each_precision_that_the_rehearsal_timed():
    precisions = {"bf16": {"seconds": 2.0}, "int8": {"seconds": 1.5}, "float32": {"error": "out of memory"}}
    rehearse_base(A100, "a100", 3600 / 748.75, precisions=precisions)
    plan = build_plan("paper")
    jobs = [("train", plan.get_run_directory(plan.experiment.runs["base"]).name)]
    text = "\n".join(format_estimate(plan, jobs, 1))
    assert "100.0 hours of training" in text and "int8, 75.0 hours" in text and "float32" not in text
