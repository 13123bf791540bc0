"""Copy an artifact's files to their public paths: python -m otter.artifacts.publish DIRECTORY COPY...

Many such jobs run, and importing the `otter` command would take most of each. This module imports little.
"""

import shutil
import sys
from pathlib import Path

from otter.core.run_directory import CODE_DIRECTORY, WEIGHTS_FILE, copy_code, verify_run
from otter.runtime.checksums import compute_checksum, verify_checksums
from otter.runtime.files import copy_file, link_file, write_atomically
from otter.runtime.process import run_as_command

FIGURES_DIRECTORY = Path("figures")


def get_copy_index(copy: Path) -> Path:
    """Return the list of published files in figures/ or results/<preset>/, whichever contains `copy`."""
    return (FIGURES_DIRECTORY if copy.parent == FIGURES_DIRECTORY else Path(*copy.parts[:2])) / ".published"


def record_copy(original: Path, copy: Path) -> None:
    with get_copy_index(copy).open("a") as index:
        index.write(f"{compute_checksum(original)} {copy}\n")


def publish_files(directory: Path, copies: list[Path]) -> None:
    (verify_run if copies[0].name == WEIGHTS_FILE else verify_checksums)(directory)
    if copies[0].name == WEIGHTS_FILE:
        for original in filter(Path.is_file, (directory / CODE_DIRECTORY).rglob("*")):
            record_copy(original, copies[0].parent / original.relative_to(directory))
        copy_code(directory, copies[0].parent)
    for copy in copies:
        if copy.suffix == ".zarr":  # an export can have terabytes, so its copy consists of hard links
            with write_atomically(copy) as temporary_path:
                original = directory / "forecast.zarr"
                shutil.copytree(
                    original, temporary_path, copy_function=lambda a, b: link_file(Path(a), Path(b))
                )
        else:
            record_copy(directory / copy.name, copy)
            copy_file(directory / copy.name, copy)


if __name__ == "__main__":
    with run_as_command():
        publish_files(Path(sys.argv[1]), [*map(Path, sys.argv[2:])])
