"""The unedited profile on a real SLURM, on loopback.

It has no accounting, forgets a job 2 s after its end, and is found only through SLURM_CONF.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from otter.config.load import merge_layers
from otter.weights.checkpoint import Checkpoint
from tests.commands import ROOT, run_command, run_snakemake
from tests.workflow.small import SMALL

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("local_slurm.sh")
PROFILE = ["--profile", ROOT / "slurm", "--retries", "0", "--seconds-between-status-checks", "1"]
# Notes what each job was given, and makes it deaf to signals, as proctrack/cgroup does. Sleep stands in
# for a GPU's long steps in a run's first two allocations, and in the first of a baseline's scoring.
SITE = """
import json, os, signal, sys, time
if "job" in sys.orig_argv and "SLURM_JOB_ID" in os.environ and "torch.distributed.run" not in sys.orig_argv:
    name, restarts = sys.orig_argv[sys.orig_argv.index("job") + 3], int(os.getenv("SLURM_RESTART_COUNT", 0))
    with open("jobs.jsonl", "a") as file:
        print(json.dumps({"job": name, "restarts": restarts, **os.environ}), file=file)
    for number in (signal.SIGTERM, signal.SIGURG):
        signal.signal(number, signal.SIG_IGN)
    signal.signal = lambda *_: None

    def delay_method(owner, method):
        original = getattr(owner, method)
        setattr(owner, method, lambda *arguments: (time.sleep(1.5), original(*arguments))[1])

    if name == "train" and restarts < 2:
        from otter.training.trainer import Trainer
        delay_method(Trainer, "step")
    if name == "score" and not restarts:
        from otter.evaluation.scorer import Scorer
        delay_method(Scorer, "score_lead")
"""
PREEMPTED = """
import pathlib, subprocess, time
from otter.pipeline import sbatch
sbatch.install_script()
sbatch.LISTING_SECONDS, sbatch.LATENCY_SECONDS = 0, 3
job = '{"rule": "a", "wildcards": {}, "resources": {"slurm_partition": "low", "cpus_per_task": 8}}'
pathlib.Path("job.sh").write_text(f"# properties = {job}\\nsleep 100")
number = sbatch.submit_job("job.sh")
while sbatch.list_queue()[number][0] != "RUNNING":
    time.sleep(0.3)
subprocess.run(["sbatch", "-N2", "-c8", "--wrap", "true"], check=True)
while (state := sbatch.get_job_status(number)) == "running":
    time.sleep(0.3)
print("Status:", state)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The start of a command that sees the cluster."""
    if not shutil.which("slurmctld") or os.geteuid() != 0:
        reason = "SLURM's tests need root, and: apt-get install slurm-wlm munge iproute2"
        pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)
    state = f"LOCAL_SLURM_DIR={tmp_path_factory.mktemp('slurm')}/state"
    script = ["env", state, "NODES=2", "GLOO_SOCKET_IFNAME=lo", "bash", SCRIPT]
    subprocess.run([*script, "start"], check=True)
    yield [*script, "run", "timeout", "-s", "KILL", "1500"]
    subprocess.run([*script, "stop"], check=True)


def test_jobs_that_need_several_allocations_end_as_unbroken_ones_do(cluster, tmp_path):
    """`base` takes one GPU, and `gelu` two nodes."""
    resources = {"machine": {"gpus": 2}, "cluster": {"gpus_per_node": 1, "gpu": "a100-80gb"}}
    changes = {"training": {"length": "60 steps"}, "ablations": {"gelu": resources}}
    settings = merge_layers(
        SMALL, changes, {"scoring": {"most_starts": None, "start_hours": None, "batch": 1}}
    )
    runs, scores = (
        [f"results/demo/runs/{name}" for name in ("base", "gelu")],
        "results/demo/scores/persistence",
    )
    targets = [*(f"{run}/cost.json" for run in runs), f"{scores}/metrics.csv"]
    (unbroken := tmp_path / "unbroken").mkdir()
    run_snakemake(unbroken, *targets, settings=settings, prefix=["env", "GLOO_SOCKET_IFNAME=lo"])

    (directory := tmp_path / "on a cluster").mkdir()
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SITE)
    limits = {"cluster": {"wall_hours": 1 / 60, "gpu_partition": "gpu", "request_memory": False}}
    # Text on the command line must reach the jobs as text.
    text = [f"cluster={{scratch: {tmp_path}/my scratch}}", "runs={base: {label: it's `touch expanded`}}"]
    prefix = [*cluster, "env", f"PYTHONPATH={ROOT}:{site}"]
    run_snakemake(
        directory,
        *targets,
        *PROFILE,
        "--config",
        *text,
        settings=merge_layers(settings, limits),
        prefix=prefix,
        forks=False,
    )

    assert (tmp_path / "my scratch/demo/frames").is_dir() and not (directory / "expanded").exists()
    for run in runs:
        resumed, expected = (Checkpoint.load(parent / run) for parent in (directory, unbroken))
        torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)
        assert resumed.cost["seconds"] > 3, "the slow steps must have been kept"
    for name in ("metrics.csv", "spectra.csv"):
        assert (directory / scores / name).read_text() == (unbroken / scores / name).read_text()
    jobs = [json.loads(line) for line in (directory / "jobs.jsonl").read_text().splitlines()]

    def collect_values(name, *names):
        return {tuple(job.get(key) for key in names) for job in jobs if job["job"] == name}

    assert collect_values("train", "SLURM_JOB_NUM_NODES", "restarts") == {
        (n, again) for n in "12" for again in range(3)
    }
    assert collect_values("train", "SLURM_JOB_PARTITION", "SLURM_MEM_PER_NODE") == {("gpu", None)}
    assert {
        gpu
        for nodes, gpu in collect_values("train", "SLURM_JOB_NUM_NODES", "SLURM_STEP_GPUS")
        if nodes == "2"
    } == {"4"}
    assert collect_values("score", "restarts", "CUDA_VISIBLE_DEVICES") == {(0, None), (1, None)}
    assert collect_values("regrid", "SLURM_CPUS_PER_TASK") == {("4",)}


def test_a_request_that_slurm_refuses_stops_everything_before_the_first_job(cluster, tmp_path):
    settings = merge_layers(SMALL, {"ablations": {"gelu": {"cluster": {"gpu": "a100_80gb"}}}})
    output = run_snakemake(
        tmp_path, "all", *PROFILE, settings=settings, prefix=cluster, forks=False, succeeds=False
    )
    assert "SLURM refuses what the rule" in output and "gpu:a100_80gb:1" in output
    assert "no job was started" in output and not (tmp_path / "results/demo/store").exists()


def test_a_job_that_preemption_cancels_has_failed(cluster, tmp_path):
    assert "Status: failed" in run_command(tmp_path, *cluster, sys.executable, "-c", PREEMPTED, forks=False)


@pytest.mark.timeout(1800)
def test_a_rehearsal_requeues_a_job(cluster, tmp_path):
    """OTTER_WHOLE=1 rehearses the whole demo."""
    rows = {"runs": {"otter": None}, "ablations": {"gelu": None}}
    settings = {"preset": "demo"} if os.environ.get("OTTER_WHOLE") else merge_layers(SMALL, rows)
    run_snakemake(tmp_path, "rehearsal", *PROFILE, settings=settings, prefix=cluster, forks=False)
    report = (tmp_path / "results/demo/rehearsal.md").read_text()
    assert "It passed." in report and "The job queued itself again." in report
