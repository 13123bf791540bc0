"""The submit and status commands of Snakemake's cluster-generic executor.

Snakemake's SLURM plugin refuses GPU types with a hyphen, drops SLURM_CONF, and waits for ever for a
job that preemption cancelled or that squeue has forgotten. This module starts often, so it imports little.
"""

import atexit
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from otter.runtime.slurm import QUERY_VARIABLES, run_slurm

Queue = dict[str, tuple[str, str]]  # the state and `format_comment` of each job ID
STATE_DIRECTORY = Path(".snakemake") / "slurm"
INVOCATION_VARIABLE = "OTTER_SLURM_INVOCATION"  # identifies the Snakemake process that submits a job
OPTIONS = {
    "runtime": "time",
    "cpus_per_task": "cpus-per-task",
    "mem_mb": "mem",
    "nodes": "nodes",
    "gres": "gres",
    "constraint": "constraint",
    "qos": "qos",
    "slurm_account": "account",
    "slurm_partition": "partition",
}
FAILED_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
LISTING_SECONDS = 15  # one squeue serves all jobs for this long
LATENCY_SECONDS = 60  # for a forgotten job's marker to show on a shared file system
RECORD_SECONDS = 30 * 86400  # a job's files in STATE_DIRECTORY are deleted after this long
# Neither sbatch nor the job gets these: those of an allocation that Snakemake itself runs in, and defaults
# that would block sbatch, repeat or signal the job, redirect its streams or change its GPUs. Others apply.
IGNORED_VARIABLES = re.compile(
    rf"SLURM_(?!CONF|JWT).*|SRUN_EXPORT_ENV|{QUERY_VARIABLES.pattern}|SBATCH_(CLUSTERS|WAIT|ARRAY_INX|SIGNAL"
    r"|NO_REQUEUE|GET_USER_ENV|INPUT|ERROR|GRES|GPUS.*|.*_PER_GPU)"
)


def build_options(resources: Mapping[str, Any]) -> list[str]:
    values = {"nodes": 1, **{name: value for name, value in resources.items() if value not in (None, "", 0)}}
    options = [f"--{option}={values[name]}" for name, option in OPTIONS.items() if name in values]
    return [*options, "--ntasks-per-node=1", "--requeue", *shlex.split(values.get("slurm_extra", ""))]


def run_sbatch(options: list[str], script: str) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if not IGNORED_VARIABLES.fullmatch(name)}
    clusters = [f"--clusters={names}" for names in [_find_clusters([])] if names]  # `options` may override it
    command = ["sbatch", "--parsable", "--export=ALL", *clusters, *options]
    return subprocess.run(command, input=script, env=environment, text=True, capture_output=True, check=False)


def _find_clusters(options: list[str]) -> str:
    """Return the comma-separated clusters that sbatch would choose from, or "" for this host's."""
    names = re.findall(r"(?:^|\0)(?:--clusters?[=\0]|-M\0?)([^\0]+)", "\0".join(options))
    return str(names[-1]) if names else os.getenv("SBATCH_CLUSTERS") or os.getenv("SLURM_CLUSTERS", "")


def _split_job_id(job_id: str) -> tuple[str, str]:
    """A job's ID is its number, with `@cluster` if sbatch names one. Numbers repeat across clusters."""
    number, _, cluster = job_id.partition("@")
    return number, cluster


def _read_submission(job_id: str, directory: Path | None = None) -> dict[str, str]:
    """Return the `name`, `marker` and `invocation` of a job that `submit_job` submitted, else {}."""
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(((directory or STATE_DIRECTORY) / f"{job_id}.seen").read_text()))
    return {}


def _list_submitted_clusters() -> set[str]:
    return {_split_job_id(path.stem)[1] for path in STATE_DIRECTORY.glob("*.seen")}


def _list_cluster_jobs(cluster: str) -> Queue:
    """`--all` includes hidden partitions. The user's options may change a job's comment or directory."""
    arguments = ["--me", "--all", "--noheader", "--states=all", "--format=%i\t%T\t%k\t%Z"]
    rows = [line.split("\t", 3) for line in run_slurm("squeue", arguments, cluster).splitlines()]
    jobs = {}
    for number, state, comment, directory in (row for row in rows if len(row) == 4 and row[0].isdigit()):
        job_id = number + f"@{cluster}" * bool(cluster)
        if (name := _read_submission(job_id).get("name")) or directory == str(Path.cwd()):
            jobs[job_id] = state, name or comment
    return dict(sorted(jobs.items(), key=lambda job: int(_split_job_id(job[0])[0])))


def list_queue() -> Queue:
    """Return this working directory's jobs that SLURM still lists, oldest first on each cluster."""
    jobs: Queue = {}
    for cluster in sorted(_list_submitted_clusters() or {""}):
        with suppress(subprocess.SubprocessError):
            jobs |= _list_cluster_jobs(cluster)
    return jobs


def _read_cached_queue(cluster: str) -> Queue:
    path = STATE_DIRECTORY / f"queue{cluster}.json"
    if not path.exists() or path.stat().st_mtime < time.time() - LISTING_SECONDS:
        text = json.dumps(_list_cluster_jobs(cluster))
        (temporary_path := path.with_suffix(f".{os.getpid()}")).write_text(text)
        temporary_path.replace(path)
    return dict(json.loads(path.read_text()))


def format_comment(rule: str, wildcards: Mapping[str, str]) -> str:
    return f"rule_{rule}" + f"_wildcards_{'_'.join(wildcards.values())}" * bool(wildcards)


def _build_dependency_options(name: str, clusters: list[str]) -> list[str]:
    """A Snakemake that was killed may have left the job `name` running. Its duplicate waits for it."""
    for cluster in sorted(_list_submitted_clusters() if clusters == ["all"] else clusters):
        with suppress(subprocess.SubprocessError):  # the run's lock still prevents concurrent writes
            numbers = [
                _split_job_id(job_id)[0]
                for job_id, (state, comment) in _read_cached_queue(cluster).items()
                if comment == name and state not in (*FAILED_STATES, "COMPLETED")
            ]
            if numbers:
                return [
                    f"--dependency=afterany:{':'.join(numbers)}",
                    *[f"--clusters={cluster}"] * bool(cluster),
                ]
    return []


def submit_job(jobscript: str) -> str:
    script = Path(jobscript).read_text()
    job = json.loads(re.findall(r"(?m)^# properties = (.*)", script)[0])
    name, marker = format_comment(job["rule"], job["wildcards"]), f"{os.urandom(8).hex()}.done"
    options = [f"--job-name={name.removeprefix('rule_').replace('_wildcards', '')}", f"--comment={name}"]
    options += [f"--output={STATE_DIRECTORY}/%j.log", "--open-mode=append", *build_options(job["resources"])]
    options += _build_dependency_options(name, _find_clusters(options).split(","))
    marker_path = shlex.quote(str(STATE_DIRECTORY.absolute() / marker))
    result = run_sbatch(options, f"#!/bin/sh\n(\n{script}\n) && touch {marker_path}\n")
    # A site's wrapper may print more than the ID.
    if result.returncode or not (job_ids := re.findall(r"(?m)^\d+(?:;\S+)?$", result.stdout)):
        sys.exit(result.stderr + result.stdout)
    job_id = str(job_ids[-1].replace(";", "@"))
    submission = {"name": name, "marker": marker, "invocation": os.getenv(INVOCATION_VARIABLE, "")}
    (STATE_DIRECTORY / f"{job_id}.seen").write_text(json.dumps(submission))
    return job_id


def get_job_status(job_id: str) -> str:
    """A job that succeeds leaves a marker, so the answer never depends on how long SLURM remembers it."""
    (number, cluster), seen = _split_job_id(job_id), STATE_DIRECTORY / f"{job_id}.seen"
    if (STATE_DIRECTORY / _read_submission(job_id).get("marker", f"{job_id}.done")).exists():
        return "success"
    try:
        state = _read_cached_queue(cluster).get(job_id, ("",))[0]
    except subprocess.SubprocessError:  # the controller is busy or restarting
        seen.touch()
        return "running"
    if state == "COMPLETED":
        return "success"
    if state or not seen.exists():
        seen.touch()
    if state in FAILED_STATES or time.time() - seen.stat().st_mtime > LATENCY_SECONDS:
        cancel_jobs(job_id)  # in case SLURM was about to requeue it: the retry must have no duplicate
        log_path = STATE_DIRECTORY / f"{number}.log"
        print(f"SLURM job {job_id} ended: {state or 'FAILED'}. See {log_path}", file=sys.stderr)
        return "failed"
    return "running"


def cancel_jobs(*job_ids: str) -> None:
    jobs = list(map(_split_job_id, job_ids))
    for cluster in {cluster for _, cluster in jobs}:
        with suppress(subprocess.SubprocessError):  # some have already ended
            run_slurm("scancel", [number for number, name in jobs if name == cluster], cluster)


def cancel_jobs_at_exit(is_detached: Callable[[], bool]) -> None:
    """Cancel the unfinished jobs of this process when it exits, unless `is_detached()` is true then.

    On Ctrl-C, Snakemake omits the jobs whose status it is polling, and gives the cancel command 2 seconds.
    """
    invocation = os.environ[INVOCATION_VARIABLE] = os.urandom(8).hex()
    directory = STATE_DIRECTORY.absolute()  # Snakemake leaves its `--directory` before it exits

    def is_unfinished(job_id: str) -> bool:
        submission = _read_submission(job_id, directory)
        return submission.get("invocation") == invocation and not (directory / submission["marker"]).exists()

    @atexit.register
    def cancel_unfinished_jobs() -> None:
        if not is_detached():
            cancel_jobs(*filter(is_unfinished, (path.stem for path in directory.glob("*.seen"))))


def install_script() -> None:
    """The profile cannot know this interpreter, so it calls scripts that do."""
    STATE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for path in STATE_DIRECTORY.glob("queue*.json"):
        path.unlink()
    for path in (*STATE_DIRECTORY.glob("*.done"), *STATE_DIRECTORY.glob("*.seen")):
        if path.stat().st_mtime < time.time() - RECORD_SECONDS:
            path.unlink()
    command = f"exec {shlex.quote(sys.executable)} -m otter.pipeline.sbatch"
    (STATE_DIRECTORY / "otter.sh").write_text(f'{command} "$@"\n')
    (STATE_DIRECTORY / "cancel").unlink(missing_ok=True)
    (STATE_DIRECTORY / "cancel").touch(0o777)  # Snakemake runs this one without a shell
    (STATE_DIRECTORY / "cancel").write_text(f'#!/bin/sh\n{command} cancel "$@"\n')
    for name in [name for name in os.environ if name.startswith("SCANCEL_")]:
        del os.environ[name]  # a user's profile may call scancel itself


if __name__ == "__main__":
    if sys.argv[1] == "cancel":
        cancel_jobs(*sys.argv[2:])
    else:
        print({"submit": submit_job, "status": get_job_status}[sys.argv[1]](sys.argv[2]))
