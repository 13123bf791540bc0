"""Record the files that a user's code opens, through Python's audit events."""

import os
import site
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from otter.config.code import CodeReference

SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")
METADATA_SUFFIXES = (".dist-info", ".egg-info")
Accesses = set[tuple[str, bool]]  # a path, and whether it was opened for writing

_accesses: dict[CodeReference, Accesses] = defaultdict(set)
_active_accesses: ContextVar[Accesses | None] = ContextVar("active_accesses", default=None)


@cache
def _install_audit_hook() -> None:
    def record_access(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (accesses := _active_accesses.get()) is not None:
            path, _, flags = arguments
            if not isinstance(path, int):
                is_write = bool(flags & (os.O_WRONLY | os.O_RDWR))
                accesses.add((str(Path(os.fsdecode(path)).absolute()), is_write))

    sys.addaudithook(record_access)


@contextmanager
def record_reads(code: CodeReference) -> Iterator[None]:
    """Attribute to `code` the files that this thread opens in the block."""
    _install_audit_hook()
    token = _active_accesses.set(_accesses[code])
    try:
        yield
    finally:
        _active_accesses.reset(token)


def _is_user_file(path: Path) -> bool:
    """Exclude installed packages, the system's files, and hidden ones such as caches and credentials."""
    installed: list[Path | str] = [
        Path(os.__file__).parent,
        Path(__file__).parents[1],
        *site.getsitepackages(),
    ]
    roots = [*installed, site.getusersitepackages(), *SYSTEM_DIRECTORIES]
    parts = Path(os.path.relpath(path)).parts
    is_hidden = any(part.startswith(".") and part != ".." for part in parts)
    is_packaged = any(part == "site-packages" or part.endswith(METADATA_SUFFIXES) for part in parts)
    return path.is_file() and not (is_hidden or is_packaged or any(map(path.is_relative_to, roots)))


def list_read_files(code: CodeReference) -> set[Path]:
    """Return the user's files that `code` has read and not written. Bytecode stands for its source."""
    paths = set()
    for name in {name for name, _ in _accesses[code] if (name, True) not in _accesses[code]}:
        with suppress(ValueError):
            name = source_from_cache(name) if name.endswith(".pyc") else name
        paths.add(Path(name))
    return set(filter(_is_user_file, paths))
