"""Submitting, polling and cancelling on a real SLURM, as an ordinary user with variables exported."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from otter.config.load import merge_layers
from otter.pipeline import sbatch
from tests.commands import ROOT, build_environment, run_command
from tests.workflow.small import SMALL

EXPORTED = {
    "SQUEUE_PARTITION": "gpu",
    "SQUEUE_NAMES": "another",
    "SQUEUE_ACCOUNT": "another",
    "SACCT_FORMAT": "state",
    "SCANCEL_PARTITION": "gpu",
    "SCANCEL_STATE": "PENDING",
    "SBATCH_WAIT": "1",
    "SBATCH_ARRAY_INX": "0-2",
    "SBATCH_GRES": "gpu:1",
    "SBATCH_PARTITION": "hidden",
}
# Arguments: `cluster.sbatch`, and the cluster that must run the jobs. It imports before it gives up root.
SCENARIO = r"""
import json, os, pathlib, subprocess, sys, time
from otter.pipeline import sbatch
from otter.runtime import stopping
os.setgroups([]), os.setgid(65534), os.setuid(65534)
sbatch.install_script()
sbatch.LISTING_SECONDS, sbatch.LATENCY_SECONDS = 0, 1

def submit_script(rule, script):
    job = {"rule": rule, "wildcards": {}, "resources": {"runtime": 10, "slurm_extra": sys.argv[1]}}
    pathlib.Path("job.sh").write_text(f"# properties = {json.dumps(job)}\n{script}")
    return sbatch.submit_job("job.sh")

def wait_for_status(job_id):
    while (status := sbatch.get_job_status(job_id)) == "running":
        time.sleep(0.2)
    return status

def run_locally(*command):
    environment = {name: os.environ[name] for name in ("PATH", "SLURM_CONF")}
    return subprocess.check_output(command, env=environment, text=True).split()

assert not sbatch.run_sbatch(["--test-only", *sbatch.shlex.split(sys.argv[1])], "#!/bin/sh\n").returncode
# On two new clusters, this job has the same number as the next.
bystander = run_locally("sbatch", "--parsable", "--wrap", "sleep 100")[0]
report = "echo $SLURM_CLUSTER_NAME $SLURM_JOB_PARTITION $SLURM_JOB_ID $SLURM_JOB_GPUS >> where.txt"
long_job = submit_script("long", f"{report}; sleep 100")
duplicate = submit_script("long", "touch duplicate.txt")
assert wait_for_status(submit_script("short", "sleep 3")) == "success"
assert wait_for_status(submit_script("failing", "false")) == "failed"
cluster, partition, number = pathlib.Path("where.txt").read_text().split()
assert (cluster, partition) == (sys.argv[2], "hidden")
assert sbatch.list_queue()[long_job] == ("RUNNING", "rule_long") and not os.path.exists("duplicate.txt")
if cluster == "local":
    os.environ["SLURM_JOB_ID"] = number
    with stopping.watch_for_stop() as stop:
        time.sleep(1)
    assert 400 < stop.deadline - time.monotonic() < 600
os.environ["SCANCEL_PARTITION"] = "gpu"
sbatch.cancel_jobs(long_job)
assert (wait_for_status(long_job), wait_for_status(duplicate)) == ("failed", "success")
assert run_locally("squeue", "-h", "-j", bystander, "-o", "%T") == ["RUNNING"]
run_locally("scancel", bystander)
"""


@pytest.fixture(scope="module")
def cluster():
    """A directory that any user may write, and the start of a command that sees the clusters."""
    if not (shutil.which("slurmdbd") and shutil.which("mariadbd")) or os.geteuid() != 0:
        reason = "needs root, and: apt-get install slurm-wlm slurmdbd mariadb-server munge iproute2"
        pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        script = [
            "env",
            f"LOCAL_SLURM_DIR={name}/state",
            "ACCT=1",
            "bash",
            ROOT / "tests/workflow/local_slurm.sh",
        ]
        subprocess.run([*script, "start"], check=True)
        yield Path(name), [*script, "run", "timeout", "-s", "KILL", "90"]
        subprocess.run([*script, "stop"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "variables", "expected_cluster"),
    [
        ("--clusters=other", {}, "other"),
        ("", {"SLURM_CLUSTERS": "other"}, "other"),
        ("-M local", {"SLURM_CLUSTERS": "other"}, "local"),
        ("'--comment=project 12'", {}, "local"),
    ],
)
def test_jobs_are_tracked_and_cancelled_on_their_own_cluster(cluster, options, variables, expected_cluster):
    (directory := Path(tempfile.mkdtemp(dir=cluster[0]))).chmod(0o777)
    assignments = [f"{name}={value}" for name, value in (EXPORTED | variables).items()]
    command = [*cluster[1], "env", *assignments, sys.executable, "-c", SCENARIO, options, expected_cluster]
    run_command(directory, *command, forks=False)


@pytest.mark.slow
def test_the_workflow_runs_on_another_cluster_and_ctrl_c_cancels_its_jobs_there(cluster, tmp_path):
    def list_states():
        command = ["squeue", "--clusters=other", "--all", "--noheader", "--states=all", "--format=%j=%T"]
        return run_command(tmp_path, *cluster[1], *command, forks=False).split()

    settings = merge_layers(SMALL, {"cluster": {"sbatch": ["--clusters=other"]}})
    (tmp_path / "otter.yaml").write_text(yaml.safe_dump(settings))
    command = [*cluster[1][:-4], sys.executable, "-m", "otter", "run", "data", "--profile", "slurm"]
    command += ["--seconds-between-status-checks", "1"]
    options = {"env": build_environment(forks=False) | EXPORTED, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs inherit SIG_IGN for SIGINT.
    with subprocess.Popen(["env", "--default-signal=INT", *command], cwd=tmp_path, **options) as process:
        submissions = (line for line in process.stderr if "external jobid" in line)
        assert "@other" in next(submissions) and "@other" in next(submissions)
        process.send_signal(signal.SIGINT)
        assert "Terminating processes on user request" in process.stderr.read()
    assert {"index_data=CANCELLED", "index_data=COMPLETING"} & {*list_states()}


@pytest.mark.parametrize(("is_detached", "expected"), [(False, ["3"]), (True, [])])
def test_only_the_unfinished_jobs_of_this_process_are_cancelled_at_exit(
    is_detached, expected, tmp_path, monkeypatch
):
    handlers, cancelled, job_ids = [], [], iter("123")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(sbatch.INVOCATION_VARIABLE, "another")
    monkeypatch.setattr(sbatch, "atexit", SimpleNamespace(register=handlers.append))
    monkeypatch.setattr(sbatch, "run_sbatch", lambda *_: subprocess.CompletedProcess([], 0, next(job_ids)))
    monkeypatch.setattr(sbatch, "_list_cluster_jobs", lambda _: {})
    monkeypatch.setattr(sbatch, "cancel_jobs", lambda *ids: cancelled.extend(ids))
    sbatch.STATE_DIRECTORY.mkdir(parents=True)
    Path("job.sh").write_text('# properties = {"rule": "train", "wildcards": {}, "resources": {}}')
    sbatch.submit_job("job.sh")
    sbatch.cancel_jobs_at_exit(lambda: is_detached)
    (sbatch.STATE_DIRECTORY / sbatch._read_submission(sbatch.submit_job("job.sh"))["marker"]).touch()
    sbatch.submit_job("job.sh")
    monkeypatch.chdir(tmp_path.parent)
    handlers[0]()
    assert cancelled == expected


@pytest.mark.parametrize(
    "options", ["-Ma,b", "-M a,b", "--cluster a,b", "-Mc --clusters=a,b --cluster-constraint=x"]
)
def test_each_spelling_of_the_clusters_is_found(options):
    assert sbatch._find_clusters(["--comment=-Mc", *options.split()]) == "a,b"
