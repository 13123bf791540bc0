"""Identify the user's files by their content, so that moving or touching them rebuilds nothing."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from otter.config.record import compute_digest
from otter.data.io.files import find_training_files, is_url, list_files
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record

MIN_CACHED_BYTES = 10**8  # less data is fast enough to hash every time


def list_store_files(path: Path) -> list[Path]:
    """Return the files of the zarr store `path`, or `path` itself if it is a file."""
    files = (Path(parent, name) for parent, _, names in os.walk(path, followlinks=True) for name in names)
    return sorted(file for file in files if file.name != ".DS_Store") if path.is_dir() else [path]


def compute_file_digest(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_digests(files: Iterable[Path], cache_path: Path) -> dict[Path, str]:
    """Return the SHA-256 of `files`. A cached file is rehashed only if its size, times or inode change."""
    cache: dict[str, str] = {}
    try:
        stats = {file: file.stat() for file in files}
        # No tool can set ctime back, so an edit that preserves size and mtime is still detected.
        keys = {f: f"{s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for f, s in stats.items()}
        with suppress(OtterError):
            cache = read_record(cache_path, 1)["digests"]
        uncached = [file for file in stats if keys[file] not in cache]
        total = sum(stats[file].st_size for file in uncached)
        bar = tqdm(None, "Identifying the data", total, unit="B", unit_scale=True, delay=3, mininterval=3)
        with ThreadPoolExecutor(4) as pool, bar:
            for file, digest in zip(uncached, pool.map(compute_file_digest, uncached)):
                cache[keys[file]] = digest
                bar.update(stats[file].st_size)
    except OSError as error:
        raise OtterError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if uncached and sum(stat.st_size for stat in stats.values()) > MIN_CACHED_BYTES:
        write_record(cache_path, 1, {"digests": cache})
    return {file: cache[key] for file, key in keys.items()}


def identify_files(
    location: str, cache_path: Path, find_paths: Callable[[str], list[Path]] = find_training_files
) -> tuple[dict[str, str], list[Path]]:
    """Return each distinct file or store at `location` by its content digest, sorted; and all files."""
    stores = {path: list_store_files(path) for path in find_paths(location)}
    digests = compute_file_digests((file for files in stores.values() for file in files), cache_path)
    paths = {}
    for path, files in stores.items():
        digest = compute_digest([(str(file.relative_to(path)), digests[file]) for file in files])
        paths[f"{digest}-{sum(file.stat().st_size for file in files)}"] = str(path)
    return dict(sorted(paths.items())), list(digests)


def identify_forecast(location: str, cache_path: Path) -> str:
    """Return a digest of the content of the files at `location`, or of its text if it is a URL."""
    if is_url(location):
        return compute_digest(location.rstrip("/"))
    return compute_digest(list(identify_files(location, cache_path, list_files)[0]))
