"""The files that a run's custom code reads and that its key does not cover: data, and modules on sys.path."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from otter.config.code import relativise_path
from otter.runtime.files import read_record, write_record

FORMAT = 1
DEPENDENCIES_FILE = "dependencies.json"


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_signature(path: Path) -> list[int]:
    """Return values that any write changes, so that planning need not read an unchanged file."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def write_dependencies(run_directory: Path, paths: Iterable[Path]) -> None:
    """Record `paths`. Those in the working directory are relative, so that a project can be moved."""
    files = {
        str(relativise_path(path)): {"signature": _get_signature(path), "digest": _compute_digest(path)}
        for path in sorted(paths)
    }
    if files:
        write_record(run_directory / DEPENDENCIES_FILE, FORMAT, {"files": files})
    else:
        (run_directory / DEPENDENCIES_FILE).unlink(missing_ok=True)


def describe_changed_dependencies(run_directory: Path) -> str | None:
    """Return a sentence that names the recorded files with other content, if any. Absent ones are ignored."""
    if not (record_path := run_directory / DEPENDENCIES_FILE).exists():
        return None
    changed = [
        name
        for name, entry in read_record(record_path, FORMAT)["files"].items()
        if (path := Path(name)).is_file()
        and _get_signature(path) != entry["signature"]
        and _compute_digest(path) != entry["digest"]
    ]
    return f"Files that its custom code reads have changed ({', '.join(changed)})" if changed else None
