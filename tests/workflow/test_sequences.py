"""After any sequence of edits, forcings, stops, renamings and switches, a plain rerun equals a fresh run.

OTTER_SEQUENCES=24 runs more of them.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml

from otter.config.load import merge_layers
from tests.commands import build_environment, run_otter, run_snakemake
from tests.workflow.small import SMALL, copy_checkout, list_differences, read_public_numbers

pytestmark = pytest.mark.slow
COMMANDS = (
    ["all"],
    ["-f", "ablation_{row}"],
    ["results/{preset}/runs/base/weights.safetensors", "-R", "train"],
    ["-f", "ablation_{row}", "--omit-from", "merge_scores"],
    ["results/{preset}/scores/otter/metrics.csv"],
)
# Each change is made or, if it is in force, undone.
CHANGES = ("schedule", "gelu", "scorer", "comment", "row", "preset", "batch")
CODE = CHANGES[:4]


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """For the changes in force: the checkout, the settings, and the directory of a fresh run."""
    parent = tmp_path_factory.mktemp("sequences")
    run_otter(parent, "job", "simulate", '{"frames": 80, "seed": 1}', "other.zarr")

    class Variants:
        def get_checkout(self, state):
            edits = [change for change in CODE if change in state]
            root = parent / "-".join(["code", *edits])
            return root if root.exists() else copy_checkout(root, *edits)

        def get_settings(self, state):
            changes = {
                "row": {"ablations": {"gelu": None, "mine": {"label": "GELU", "model": {"ffn": "gelu"}}}},
                "preset": {"preset": "local", "data": str(parent / "other.zarr")},
                "batch": {"scoring": {"batch": 3}},
            }
            return merge_layers(SMALL, *(changes[change] for change in changes if change in state))

        def run_fresh(self, state):
            state = state - {"comment", "batch"}
            if not (directory := parent / "-".join(["fresh", *sorted(state)])).exists():
                directory.mkdir()
                run_snakemake(
                    directory, "all", settings=self.get_settings(state), root=self.get_checkout(state)
                )
            return directory

    return Variants()


def run_and_interrupt(directory, arguments, root, jobs, number):
    """Snakemake and its jobs get the signal as the `jobs`-th job starts."""
    command = [sys.executable, "-m", "snakemake", *arguments, "-s", root / "Snakefile"]
    options = {
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
    }
    with subprocess.Popen(command, cwd=directory, env=build_environment(root), **options) as process:
        for line in process.stderr:
            if line.startswith("localrule") and not (jobs := jobs - 1):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
    shutil.rmtree(directory / ".snakemake/locks", ignore_errors=True)  # as `snakemake --unlock` does


@pytest.mark.parametrize("seed", range(int(os.environ.get("OTTER_SEQUENCES", 1))))
def test_a_plain_rerun_equals_a_fresh_run(variants, tmp_path, seed):
    generator, state = random.Random(seed), set()
    directory = shutil.copytree(variants.run_fresh(state), tmp_path / "work")
    changes = generator.sample(CHANGES, 2)  # so that some are undone
    for _ in range(3):
        state ^= {generator.choice(changes)}
        names = {
            "row": "mine" if "row" in state else "gelu",
            "preset": variants.get_settings(state)["preset"],
        }
        arguments = [word.format(**names) for word in generator.choice(COMMANDS)]
        jobs, number = generator.choice([1, 2, 4, 7, 1000]), generator.choice([signal.SIGINT, signal.SIGKILL])
        print(sorted(state), arguments, jobs, number)
        (directory / "otter.yaml").write_text(yaml.safe_dump(variants.get_settings(state)))
        run_and_interrupt(directory, arguments, variants.get_checkout(state), jobs, number)
    run_snakemake(directory, "all", root=variants.get_checkout(state))
    assert not list_differences(
        *(read_public_numbers(path, names["preset"]) for path in (directory, variants.run_fresh(state)))
    )
