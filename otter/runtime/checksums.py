"""Checksums of an artifact's files, to detect corruption when they are read."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from otter.runtime.errors import OtterError
from otter.runtime.files import copy_file, read_record, write_atomically, write_record

CHECKSUMS_FILE, CORRUPTION_MARKER = "checksums.json", "damaged"
MANIFEST_FILE = "manifest.json"  # see otter.artifacts.manifest
HEADER_BYTES = 2**20
DEFAULT_REMEDY = "Run the same command again, or restore it from its bundle."


def compute_checksum(path: Path) -> str:
    """Return `<size>-<CRC>`. For safetensors the CRC covers the header, which has each tensor's CRC."""
    with path.open("rb") as file:
        content = file.read(HEADER_BYTES if path.suffix == ".safetensors" else -1)
    return f"{path.stat().st_size}-{zlib.crc32(content):08x}"


def write_checksums(directory: Path, files: Iterable[Path]) -> None:
    checksums = {str(file.relative_to(directory)): compute_checksum(file) for file in files}
    write_record(directory / CHECKSUMS_FILE, 1, {"files": checksums})


@contextmanager
def write_artifact(directory: Path) -> Iterator[Path]:
    """Replace `directory` as `write_atomically` does, adding checksums and preserving its manifest."""
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        yield temporary_path
        write_checksums(temporary_path, [path for path in temporary_path.rglob("*") if path.is_file()])
        if (directory / MANIFEST_FILE).exists():
            copy_file(directory / MANIFEST_FILE, temporary_path / MANIFEST_FILE)


def read_checksums(directory: Path) -> dict[str, str]:
    """Return the checksums by relative path, or {} if `directory` has no CHECKSUMS_FILE."""
    return read_record(path, 1)["files"] if (path := directory / CHECKSUMS_FILE).exists() else {}


def _find_corrupt_files(directory: Path, check_content: bool) -> Iterator[Path]:
    try:
        checksums = read_checksums(directory)
    except OtterError:
        yield directory / CHECKSUMS_FILE
        return
    for name, expected in checksums.items():
        size_matches = (path := directory / name).exists() and expected.startswith(f"{path.stat().st_size}-")
        if not size_matches or (check_content and compute_checksum(path) != expected):
            yield path


def is_corrupt(directory: Path) -> bool:
    """Check only the file sizes and CORRUPTION_MARKER, which is fast enough for a dry run."""
    return (directory / CORRUPTION_MARKER).exists() or any(_find_corrupt_files(directory, False))


def verify_checksums(directory: Path, remedy: str = DEFAULT_REMEDY) -> None:
    for path in _find_corrupt_files(directory, check_content=True):
        with suppress(OSError):
            (directory / CORRUPTION_MARKER).touch()
        raise OtterError(f"{path} is corrupt. {remedy}")
