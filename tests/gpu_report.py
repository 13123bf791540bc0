"""`make test-gpu`: the GPU tests, a few steps of each kind of job, and the bench table, in one report.

The tests and the jobs mostly wait for Triton's compiler, so they run together. The bench then runs alone.
"""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

import otter
from otter.kernels.device import get_device_name, select_default_device
from otter.kernels.engine import list_precisions
from otter.runtime.errors import OtterError
from otter.runtime.files import write_atomically
from otter.runtime.nvidia import read_driver_version

ROOT = Path(__file__).resolve().parents[1]
REPORT_PATH = ROOT / "results" / "gpu-report.md"
CHECK_TIMEOUT_SECONDS, TOTAL_TIMEOUT_SECONDS = 330, 570
LOG_LINE_COUNT = 60  # of a failed part, in the report
TESTS = ["tests/kernels", "tests/training/test_muon.py", "tests/inference/test_ensemble.py"]
TESTS += ["tests/training/test_dependencies.py"]  # it has the GPU test of a custom network
CPU_TESTS = [f"tests/kernels/test_{name}.py" for name in ("compiling", "cpu", "device", "selfcheck")]
BENCH_CASES = ["pretrain", "rft", "forecast", "pretrain_acoustics"]
PAPER_MEMORY_BYTES = 38 * 2**30  # a smaller GPU is timed at the size of the preset `small`
SHORT = {"length": "4 steps", "validations": 1, "validation_starts": 4}
ROLLOUTS = {"learning_rates": [1e-4], "training": SHORT | {"rollout": [2, 3], "validation_leads": 2}}
JOBS_CONFIG = {
    "preset": "demo",
    "dataset": {"simulation": {"frames": 160}},
    "tasks": {"acoustics": {"simulation": {"trajectories": [4, 2, 2]}}},
    "model": {"depths": [1]},
    "training": SHORT,
    "stages": {"rft": ROLLOUTS, "crps_rft": ROLLOUTS, "acoustics": {"training": SHORT}},
    "ensembles": dict.fromkeys(["otter_ensemble", "otter_xl_ensemble", "otter_scratch_ensemble"]),
    "scoring": {"lead_hours": 24, "detail_hours": [24], "most_starts": 2},
}
# Their lineages have each stage of the paper.
TARGETS = [f"results/demo/scores/{system}/metrics.csv" for system in ("otter", "otter_crps", "crps_adaln")]
TARGETS += ["task_acoustics"]


class Result(NamedTuple):
    name: str
    problem: str | None
    seconds: float
    log: str


def run_module(name, arguments, deadline, directory=ROOT):
    """Run `python -m` with `arguments`, and end its process group at `deadline`."""
    start_time, environment = time.monotonic(), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile("w+") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
        command = [sys.executable, "-m", *map(str, arguments)]
        process = subprocess.Popen(command, cwd=directory, env=environment, start_new_session=True, **streams)
        try:
            code = process.wait(max(0, deadline - start_time))
            problem = f"exit code {code}" if code else None
        except subprocess.TimeoutExpired:
            problem = "timeout"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        print(f"{name}: {problem or 'passed'}", flush=True)
        return Result(name, problem, time.monotonic() - start_time, log.read())


def run_tests(deadline):
    options = ["-q", "--tb=short", "-n", min(6, os.cpu_count()), *(f"--ignore={path}" for path in CPU_TESTS)]
    return run_module("The GPU tests", ["pytest", *options, *TESTS], deadline)


def run_jobs(directory, deadline):
    """Return the workflow's result, and the cost record of each run."""
    (directory / "jobs.yaml").write_text(yaml.safe_dump(JOBS_CONFIG))
    options = ["--snakefile", ROOT / "Snakefile", "--cores", 4, "--keep-going", "--configfile", "jobs.yaml"]
    result = run_module("Each kind of job", ["snakemake", *TARGETS, *options], deadline, directory)
    paths = sorted(directory.glob("results/demo/store/runs/*/cost.json"))
    return result, list(map(json.loads, dict.fromkeys(map(Path.read_text, paths))))  # a best trial has a copy


def run_bench(directory, device, deadline):
    """Return a result for each precision, and the records of all cases that finished."""
    preset = "demo"
    if device.type == "cuda":
        has_memory = torch.cuda.get_device_properties(device).total_memory >= PAPER_MEMORY_BYTES
        preset = "paper" if has_memory else "small"
    results, records, precisions = [], [], list_precisions(device)
    for precision in precisions[1:] or precisions:
        path = directory / f"{precision}.json"
        options = ["--preset", preset, "--precision", precision, "--repeats", 4, "--no-plain", "--json", path]
        results.append(
            run_module(f"The bench in {precision}", ["otter", "bench", *BENCH_CASES, *options], deadline)
        )
        records += json.loads(path.read_text()) if path.exists() else []
    return results, records


def format_table(records, columns):
    rows = [columns, ["---"] * len(columns), *([record[name] for name in columns] for record in records)]
    cells = ([f"{value:.3g}" if isinstance(value, float) else str(value) for value in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def format_report(device, results, costs, records):
    versions = [f"{package.name} {package.version}" for package in metadata.distributions(name="triton")]
    versions += [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    outcomes = [result._asdict() | {"result": result.problem or "passed"} for result in results]
    bench_columns = [
        "case",
        "preset",
        "precision",
        "kernels",
        "seconds",
        "tflops_per_second",
        "peak_memory_gib",
    ]
    sections = [
        f"# otter {otter.__version__} on {get_device_name(device)}",
        f"Driver {read_driver_version()}, {', '.join(versions)}.",
        format_table(outcomes, ["name", "result", "seconds"]),
        f"The tests: {results[0].log.strip().rpartition('\n')[2]}",
        "## Jobs",
        format_table(costs, ["run", "device", "precision", "kernels", "validation_loss"]),
        "## Bench",
        format_table(records, bench_columns),
    ]
    for result in (result for result in results if result.problem):
        lines = result.log.replace(str(Path.home()), "~").splitlines()[-LOG_LINE_COUNT:]
        sections += [f"## {result.name}: {result.problem}", "\n".join(["```text", *lines, "```"])]
    return "\n\n".join(sections) + "\n"


def write_report(device):
    """Return whether every part passed."""
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as executor:
        tests = executor.submit(run_tests, start_time + CHECK_TIMEOUT_SECONDS)
        jobs, costs = run_jobs(Path(name), start_time + CHECK_TIMEOUT_SECONDS)
        results = [tests.result(), jobs]
        benches, records = run_bench(Path(name), device, start_time + TOTAL_TIMEOUT_SECONDS)
    with write_atomically(REPORT_PATH) as temporary_path:
        temporary_path.write_text(format_report(device, results + benches, costs, records), encoding="utf-8")
    print(f"Wrote {REPORT_PATH}")
    return not any(result.problem for result in results + benches)


if __name__ == "__main__":
    try:
        if (gpu := select_default_device()).type != "cuda":
            raise OtterError("make test-gpu needs a GPU from NVIDIA or AMD, and torch finds none.")
    except OtterError as error:
        sys.exit(str(error))
    sys.exit(0 if write_report(gpu) else 1)
