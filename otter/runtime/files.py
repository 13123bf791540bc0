"""Atomic file writes, and versioned JSON records."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otter.runtime.errors import OtterError
from otter.runtime.errors import redact_credentials as redact_credentials
from otter.runtime.temporary import create_temporary_directory


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(path.parent, f".{path.name}.partial-") as directory:
        temporary_path = directory / path.name
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        elif path.is_dir():
            # A signal between the renames deletes `directory`, so the old content is moved outside it.
            old_path = path.rename(f"{directory}.old")
            temporary_path.replace(path)
            old_path.rename(temporary_path)
            return
        temporary_path.replace(path)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. The caller must be the only writer of `directory`."""
    for path in directory.glob(".*.partial-*"):
        shutil.rmtree(path)


def find_existing_ancestor(path: Path) -> Path:
    return next(parent for parent in (path, *path.absolute().parents) if parent.exists())


def link_file(source: Path, target: Path) -> None:
    """Hard-link `source` as `target`, or copy it if the file system cannot link."""
    with write_atomically(target) as temporary_path:
        try:
            temporary_path.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary_path)


def copy_file(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps({"format": version, **record}, indent=1) + "\n")


def read_record(path: Path, version: int) -> dict[str, Any]:
    try:
        return parse_record(path.read_bytes(), version, path)
    except FileNotFoundError:
        raise OtterError(f"{path} does not exist.") from None


def parse_record(text: str | bytes, version: int, origin: Path) -> dict[str, Any]:
    """Parse the JSON record `text`, read from `origin`. Its format must be at most `version`."""
    try:
        record = json.loads(text)
        actual = int(record.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise OtterError(f"{origin} is corrupt, or was not written by otter.") from None
    if actual > version:
        raise OtterError(f"{origin} has format {actual}, but otter reads up to {version}. Upgrade otter.")
    return dict(record)
