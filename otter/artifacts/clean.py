"""Find and delete the directories of the store that nothing uses."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock, Timeout

from otter.artifacts.claims import Claims, write_claim
from otter.artifacts.spec import Kind
from otter.artifacts.store import ArtifactStore
from otter.core.run_directory import LOCK_FILE
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record

LAST_USED_FILE = "last_used.json"
MANAGED_NAME = re.compile(r"(.*-)?[0-9a-f]{10}(_\d+)?(\.replaced-\w+)?|.*\.unlisted\.since-\w+")


def record_last_used(store: ArtifactStore, directories: Collection[Path]) -> None:
    """The last run's command line may have had settings that a later `otter clean` does not."""
    write_record(store.root / LAST_USED_FILE, 1, {"folders": sorted(map(str, directories))})


def find_superseded(store: ArtifactStore, claims: Claims, current: set[Path]) -> dict[Path, str | None]:
    """Map each directory that neither `current` nor the last run has to the reason to retain it, if any."""
    if (last_used := store.root / LAST_USED_FILE).exists():
        current = current | set(map(Path, read_record(last_used, 1)["folders"]))
    current, claimed_data, superseded = {path.resolve() for path in current}, claims.claimed_data, {}
    for parent in dict.fromkeys(store.get_parent_directory(kind) for kind in Kind if kind is not Kind.RIVALS):
        for path in (
            path for path in sorted(parent.glob("[!.]*")) if path.is_dir() and not path.is_symlink()
        ):
            if MANAGED_NAME.fullmatch(path.name) and path.resolve() not in current:
                is_foreign = parent.parent != store.root and path.resolve() not in claimed_data
                foreign = "this working directory has not used it" if is_foreign else None
                superseded[path] = claims.find_user(path) or foreign
    return superseded


def measure_size(directory: Path) -> float:
    """Return the bytes in `directory`. A file with several hard links counts in equal shares."""
    stats = ((parent / name).lstat() for parent, _, names in directory.walk() for name in names)
    return sum(stat.st_size / stat.st_nlink for stat in stats)


def delete_superseded(claims: Claims, superseded: dict[Path, str | None]) -> None:
    """Delete the directories with no reason to be retained, and release this directory's claims on all."""
    released = {path.resolve() for path in superseded}
    for path in (path for path, reason in superseded.items() if not reason):
        try:
            with FileLock(path / LOCK_FILE, timeout=0):  # renamed first, so that no part of it is ever found
                hidden = path.rename(path.with_name(f".{path.name}.deleted"))
        except Timeout:
            raise OtterError(f"A job is still training {path}. Stop it first.") from None
        shutil.rmtree(hidden)
    write_claim(claims.data_claim, claims.claimed_data - released)
