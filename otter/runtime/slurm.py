"""Run SLURM's commands so that variables exported in the user's shell cannot change their meaning."""

import os
import re
import subprocess
from collections.abc import Sequence

# Filters, formats and prompts, and the default cluster, which each call names itself.
QUERY_VARIABLES = re.compile(r"(SQUEUE|SACCT|SCANCEL|SCONTROL)_.*|SLURM_(CLUSTERS|TIME_FORMAT)")
TIMEOUT_SECONDS = 120


def run_slurm(command: str, arguments: Sequence[str], cluster: str = "") -> str:
    """Return the output of `command` on `cluster`, by default this host's. Raise SubprocessError."""
    environment = {name: value for name, value in os.environ.items() if not QUERY_VARIABLES.fullmatch(name)}
    words = [command, *[f"--clusters={cluster}"] * bool(cluster), *arguments]
    return subprocess.run(
        words,
        env=environment,
        capture_output=True,
        check=True,
        encoding="utf-8",
        errors="surrogateescape",
        stdin=subprocess.DEVNULL,
        timeout=TIMEOUT_SECONDS,
    ).stdout
