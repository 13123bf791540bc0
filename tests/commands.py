"""Run the workflow as a user does."""

import atexit
import json
import os
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import yaml

from otter.config.load import load_config
from otter.runtime.fork_server.client import ADDRESS_VARIABLE, DISABLED
from otter.runtime.fork_server.dispatcher import Dispatcher

ROOT = Path(__file__).resolve().parents[1]
_SHORT = {"length": "3 steps", "validations": 1, "validation_starts": 2}
_RFT = {"learning_rates": [1e-4, 1e-3], "training": _SHORT | {"rollout": [1, 2], "validation_leads": 2}}
_PAPER, _RUNS = load_config("paper"), ("base", "otter", "crps", "otter_crps", "acoustics")
# Every kind of run, of a few steps each.
TINY_DEMO = {
    "preset": "demo",
    "dataset": {"simulation": {"frames": 120}},
    "model": {"width": 16, "heads": 2},
    "training": _SHORT,
    "stages": {"rft": _RFT, "crps": {"training": _SHORT}, "crps_rft": _RFT},
    "tasks": {"acoustics": {"enabled": False}},
    "runs": {name: None for name, row in _PAPER.runs.items() if not (name in _RUNS or row.ours)},
    "ablations": dict.fromkeys(name for name in _PAPER.ablations if name != "gelu"),
    "ensembles": dict.fromkeys(name for name in _PAPER.ensembles if name != "otter_ensemble"),
    "report": {"paper_items": False},
    "members": 2,
    "scoring": {"lead_hours": 24, "detail_hours": [24], "most_starts": 3},
}


@cache
def start_fork_server():
    """Return the variables that send commands to one server, which all of this process's tests share."""
    dispatcher = Dispatcher()
    atexit.register(dispatcher.close)
    server = {"address": dispatcher.address, "environment": os.environ | {"OMP_NUM_THREADS": "1"}}
    return {"TEST_FORK_SERVER": json.dumps(server), ADDRESS_VARIABLE: DISABLED}


def build_environment(root=ROOT, forks=True):
    """Return the environment of commands that import otter from `root`, by default in the tests' server."""
    if not forks:
        return os.environ | {"PYTHONPATH": str(root)}
    path = f"{root}{os.pathsep}{ROOT / 'tests/fork_server'}"
    return os.environ | {"PYTHONPATH": path} | start_fork_server()


def run_command(directory, *command, root=ROOT, succeeds=True, forks=True):
    """Return all that `command` printed."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(command, cwd=directory, env=build_environment(root, forks), text=True, **streams)
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


def run_otter(directory, *arguments, **options):
    return run_command(directory, sys.executable, "-m", "otter", *arguments, **options)


def run_snakemake(directory, *arguments, settings=None, root=ROOT, prefix=(), **options):
    """Run Snakemake after the words `prefix`, with `settings` written to otter.yaml."""
    if settings is not None:
        (directory / "otter.yaml").write_text(yaml.safe_dump(settings))
    command = [*prefix, sys.executable, "-m", "snakemake", *arguments, "-s", root / "Snakefile"]
    return run_command(directory, *command, root=root, **options)


def count_jobs(output):
    """Return each rule's number of jobs in Snakemake's `output`. It fails if Snakemake made no plan."""
    counts = Counter(re.findall(r"^(?:local)?rule (\w+):$", output, re.MULTILINE))
    assert counts or "Nothing to be done" in output, output
    return counts


def _list_names(output, rule):
    names = re.findall(rf"rule (?:{rule}):\n(?:    .*\n)*?    wildcards: \w+=(\S+)-\w+\b", output)
    assert len(names) == sum(n for name, n in count_jobs(output).items() if re.fullmatch(rule, name))
    return set(names)


def list_trained(output):
    return _list_names(output, "train")


def list_scored(output):
    return _list_names(output, "score|score_baseline|score_remote")
