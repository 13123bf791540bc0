import os
import subprocess
import sys

import pytest

from otter.config.load import load_config
from otter.pipeline import sbatch
from otter.pipeline.jobs import build_score_request
from otter.pipeline.resources import Request
from otter.runtime.errors import OtterError
from otter.runtime.stopping import parse_seconds_left
from tests.pipeline.plans import build_plan, get_run_keys


def list_sbatch_options(plan, name):
    run = plan.experiment.runs[name]
    return {*sbatch.build_options(Request(run.machine, run.cluster, run.gpu_count, 24).build_resources(True))}


def test_a_rows_resources_apply_to_its_descendants_and_their_scoring_and_change_no_key():
    row = {"machine": {"gpus": 4}, "cluster": {"gpu": "a100-80gb", "gpu_qos": "long"}}
    cluster = {"qos": "normal", "sbatch": ["--comment=a b"]}
    plan = build_plan("paper", on_cluster=True, ablations={"patch_1": row}, cluster=cluster)
    base, child = list_sbatch_options(plan, "base"), list_sbatch_options(plan, "xl_crps")
    assert {"--gres=gpu:a100:1", "--qos=normal", "--mem=64000", "--comment=a b"} <= base
    assert {"--gres=gpu:a100-80gb:4", "--qos=long", "--cpus-per-task=32"} <= child
    assert "--gres=gpu:a100-80gb:1" in list_sbatch_options(plan, "otter_xl_lr1e-06"), "its batch is 1"
    assert build_score_request(plan, "otter_xl_ensemble").build_resources(True)["gres"] == "gpu:a100-80gb:1"
    assert get_run_keys(plan) == get_run_keys(build_plan("paper"))
    options = list_sbatch_options(build_plan("paper", cluster={"request_memory": False}), "base")
    assert options and not any(option.startswith("--mem") for option in options)
    with pytest.raises(OtterError, match=r"ablations\.patch_1\.cluster\.gpuu: unknown key"):
        build_plan("paper", ablations={"patch_1": {"cluster": {"gpuu": "a"}}})


def test_concurrent_jobs_lock_one_gpu_each(tmp_path):
    (driver := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nfor n in 0 1 2 3; do echo GPU $n: A100; done")
    driver.chmod(0o755)
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    command = [
        sys.executable,
        "-m",
        "otter.pipeline.gpus",
        "1",
        "sh",
        "-c",
        "echo $CUDA_VISIBLE_DEVICES; cat",
    ]
    options = {"env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen(command, **options) for _ in range(4)]
    devices = [job.stdout.readline() for job in jobs]
    fifth = subprocess.Popen(command, **options)
    jobs[2].communicate()
    assert sorted(devices) == [f"{n}\n" for n in range(4)] and fifth.stdout.readline() == devices[2]
    for job in (*jobs[:2], jobs[3], fifth):
        job.communicate()


def test_local_cores_are_shared_among_the_gpus(monkeypatch):
    monkeypatch.setattr("otter.pipeline.resources.list_visible_gpus", lambda: list("0123"))
    config = load_config("paper")
    request = Request(config.machine, config.cluster, 1, 24)
    assert [request.count_threads(*case) for case in ((False, 16), (False, 64), (True, 2))] == [4, 8, 8]
    assert request.build_resources(False)["local_gpu"] == 1
    assert "otter.pipeline.gpus 1" in request.build_launcher("python", False)


def test_the_remaining_time_of_squeue_is_parsed():
    texts = ("0:59\n", "1:02:03", "2-00:00:10", "UNLIMITED", "INVALID")
    assert [*map(parse_seconds_left, texts)] == [59, 3723, 172_810, float("inf"), 0]


@pytest.mark.parametrize(
    ("state", "is_done", "age_seconds", "expected"),
    [
        ("PENDING", False, 999, "running"),
        ("REQUEUED", False, 0, "running"),
        ("PREEMPTED", False, 0, "failed"),
        (None, True, 999, "success"),
        (None, False, 5, "running"),
        (None, False, 999, "failed"),
    ],
)
def test_the_status_of_a_job_needs_no_slurm_history(
    tmp_path, monkeypatch, state, is_done, age_seconds, expected
):
    monkeypatch.setattr(sbatch, "STATE_DIRECTORY", tmp_path)
    monkeypatch.setattr(sbatch, "_list_cluster_jobs", lambda _: {"7": (state, "")} if state else {})
    cancelled = []
    monkeypatch.setattr(sbatch, "cancel_jobs", cancelled.append)
    (seen := tmp_path / "7.seen").touch()
    os.utime(seen, (0, seen.stat().st_mtime - age_seconds))
    if is_done:
        (tmp_path / "7.done").touch()
    assert sbatch.get_job_status("7") == expected
    assert cancelled == (["7"] if expected == "failed" else [])
