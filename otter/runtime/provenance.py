"""Record the commit and the package versions that produced a result."""

import json
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from otter import __version__
from otter.runtime.installation import PACKAGE_DIRECTORY

PACKAGE_NAME = "otter-weather"
PACKAGES = ("torch", "triton", "numpy", "scipy", "xarray", "zarr", "matplotlib", "snakemake")


def _find_commit() -> str | None:
    """Return the checkout's commit, with `-dirty` if it is edited, or the commit that pip installed."""
    if (PACKAGE_DIRECTORY.parent / ".git").exists():
        options = ["--always", "--dirty", "--abbrev=40", "--exclude=*"]
        command = ["git", "-C", str(PACKAGE_DIRECTORY), "describe", *options]
        try:
            return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
        except FileNotFoundError:  # compute nodes often lack git
            return None
    records = (package.read_text("direct_url.json") for package in metadata.distributions(name=PACKAGE_NAME))
    return dict(json.loads(next(records, None) or "{}").get("vcs_info", {})).get("commit_id")


def collect_provenance() -> dict[str, Any]:
    versions = {name: package.version for name in PACKAGES for package in metadata.distributions(name=name)}
    return {
        "commit": _find_commit(),
        # An editable install's metadata is stale when the checkout is updated.
        "versions": {"python": platform.python_version(), PACKAGE_NAME: __version__, **versions},
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
    }
