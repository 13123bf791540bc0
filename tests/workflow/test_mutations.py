"""After a random edit of a line that a job executes, a plain rerun gives the numbers of a fresh run.

The lines come from tracing real jobs, and not from the stages' own lists of files. OTTER_MUTATIONS=36 tries
more edits.
"""

import ast
import json
import os
import random
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress

import pytest
import yaml

from otter.config.load import merge_layers
from otter.runtime.source import EXEMPT, list_stage_files
from tests.commands import ROOT, build_environment, count_jobs
from tests.workflow.small import SMALL, copy_checkout, read_public_numbers

pytestmark = pytest.mark.slow
TIMEOUT_SECONDS = 240
WAVES = {"enabled": True, "simulation": {"cells": 16, "trajectories": [1, 1, 1], "frames": 8}}
SETTINGS = merge_layers(
    SMALL,
    {
        "model": {"depths": [1, 1, 1], "patch": 1},
        "training": {"length": "4 steps", "warmup_steps": 2},
        "stages": {"rft": {"learning_rates": [1e-4, 1e-2]}, "acoustics": {"training": {"length": "2 steps"}}},
        "tasks": {"acoustics": WAVES},
        "runs": {"acoustics": {"task": "acoustics", "stage": "acoustics"}},
        "report": {"tables": {"deterministic": ["climatology"]}},
    },
)
BASE, SWEEP = (f"results/demo/scores/{name}/metrics.csv" for name in ("base", "otter"))
TABLE, WELL = "results/demo/tables/deterministic.csv", "results/demo/scores/acoustics/vrmse.csv"
# For each job: the stages whose source it may execute, a target that depends on it, and its rule.
JOBS = {
    "train": (["training", "statistics"], BASE, "train"),
    "summarise": (["statistics"], TABLE, "summarise_data"),
    "score": (["scoring"], BASE, "score"),
    "regrid": (["regridding"], TABLE, "regrid"),
    "best-run": (["selection"], SWEEP, "choose_learning_rate"),
    "merge-scores": (["merging"], TABLE, "merge_scores"),
    "simulate": (["atmosphere"], TABLE, "simulate_atmosphere"),
    "draw": (["drawing"], TABLE, "table"),
    "simulate-waves": (["waves"], WELL, "simulate_acoustics"),
    "index-well": (["trajectories"], WELL, "index_acoustics"),
    "train-well": (["training", "trajectories"], WELL, "train"),
    "score-well": (["vrmse"], WELL, "score"),
    "index": (["regridding"], TABLE, "index_data"),
    "join": (["regridding"], TABLE, "join_slices"),
}
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.FloorDiv: ast.Mod}
OPERATORS |= {ast.Lt: ast.GtE, ast.LtE: ast.Gt, ast.Gt: ast.LtE, ast.GtE: ast.Lt}
# Each job appends the lines that it executes to a file in the directory `traces`.
TRACER = """
import json, os, sys
if sys.argv[1] == "job":
    suffix = "-well" * (sys.argv[4] in ("train", "score") and "trajectories.json" in str(sys.argv))
    trace = open(f"traces/{sys.argv[4]}{suffix}.{os.getpid()}", "a", buffering=1)
    def record_line(code, line, write=trace.write, dumps=json.dumps, prefix=ROOT + "/",
                    done=sys.monitoring.DISABLE):
        if code.co_filename.startswith(prefix + "otter/") and code.co_name != "__annotate__":
            write(dumps([code.co_filename.removeprefix(prefix), line, code.co_flags & 1]) + "\\n")
        return done
    sys.monitoring.use_tool_id(4, "tracer")
    sys.monitoring.register_callback(4, sys.monitoring.events.LINE, record_line)
    sys.monitoring.set_events(4, sys.monitoring.events.LINE)
"""


def run_workflow(directory, targets, root=ROOT, **variables):
    """Return True if Snakemake succeeds. An edit may also make a job fail, or loop for ever."""
    directory.mkdir(exist_ok=True)
    (directory / "otter.yaml").write_text(yaml.safe_dump(SETTINGS))
    command = [sys.executable, "-m", "snakemake", *targets, "-s", root / "Snakefile"]
    with (directory / "output.log").open("w") as log, suppress(subprocess.TimeoutExpired):
        options = {"env": build_environment(root) | variables, "timeout": TIMEOUT_SECONDS}
        return subprocess.run(command, cwd=directory, stdout=log, stderr=log, **options).returncode == 0
    return False


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A finished working directory, and each job's executed lines as (file, line, is in a function)."""
    directory, tracer = tmp_path_factory.mktemp("original"), tmp_path_factory.mktemp("tracer") / "tracer.py"
    tracer.write_text(f"ROOT = {str(ROOT)!r}{TRACER}")
    (directory / "traces").mkdir()
    assert run_workflow(directory, [BASE, SWEEP, TABLE, WELL], TEST_STARTUP_SCRIPT=str(tracer))
    lines = defaultdict(set)
    for path in (directory / "traces").iterdir():
        lines[path.stem].update(tuple(json.loads(line)) for line in path.read_text().splitlines())
    assert lines.keys() == JOBS.keys()
    ignored = (*EXEMPT, "otter/cli/__", "otter/cli/options", "otter/artifacts/", "otter/__")
    return directory, {job: {line for line in lines[job] if not line[0].startswith(ignored)} for job in JOBS}


def test_each_function_that_a_job_executes_is_in_its_stages(original):
    for job, lines in original[1].items():
        covered = {name for stage in JOBS[job][0] for name in list_stage_files(stage)}
        executed = {name for name, _, is_in_function in lines if is_in_function}
        # Parsing a job's parameters runs the validators of settings that it does not use.
        assert (
            executed
            and {name for name in executed - covered if not name.startswith("otter/config/")} == set()
        )


def mutate_source(root, lines, generator):
    """Change one constant or operator on one of `lines`, and describe the change."""
    sites = []
    for name in sorted({name for name, *_ in lines if not name.startswith("otter/config/")}):
        tree, executed = ast.parse((root / name).read_text()), {n for file, n, _ in lines if file == name}
        for node in (node for node in ast.walk(tree) if getattr(node, "lineno", None) in executed):
            is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
            operator = node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", None)
            sites += [(name, tree, node)] if is_number or type(operator) in OPERATORS else []
    if not sites:  # a selection has neither
        return replace_min(root / "otter/training/selection.py")
    name, tree, node = generator.choice(sites)
    before = ast.unparse(node)
    if isinstance(node, ast.Constant):
        node.value = node.value + 1 if isinstance(node.value, int) else node.value * 1.5 + 0.01
    elif isinstance(node, ast.Compare):
        node.ops[0] = OPERATORS[type(node.ops[0])]()
    else:
        node.op = OPERATORS[type(node.op)]()
    (root / name).write_text(ast.unparse(tree))
    return f"{name}:{node.lineno}: {before} -> {ast.unparse(node)}"


def replace_min(path):
    assert "min(" in path.read_text()
    path.write_text(path.read_text().replace("min(", "max("))
    return f"{path.name}: min -> max"


@pytest.mark.parametrize("seed", range(int(os.environ.get("OTTER_MUTATIONS", 3))))
def test_a_rerun_after_a_random_edit_equals_a_fresh_run(original, tmp_path, seed):
    job, root = [*JOBS][seed % len(JOBS)], copy_checkout(tmp_path / "checkout")
    # Only lines in functions: most others define settings and imports that this job never uses.
    edit = mutate_source(root, {line for line in original[1][job] if line[2]}, random.Random(seed))
    rerun, fresh = shutil.copytree(original[0], tmp_path / "rerun"), tmp_path / "fresh"
    _, target, rule = JOBS[job]
    succeeds = run_workflow(fresh, [target], root)
    assert run_workflow(rerun, [target], root) == succeeds, edit
    outcome = "fails"
    if succeeds:
        assert count_jobs((rerun / "output.log").read_text())[rule], edit
        before, actual, expected = map(read_public_numbers, (original[0], rerun, fresh))
        assert expected and [name for name in expected if not expected[name].equals(actual[name])] == [], edit
        outcome = "keeps" if all(expected[name].equals(before[name]) for name in expected) else "changes"
    print(f"Mutation of {job}: {edit}: {outcome}")
