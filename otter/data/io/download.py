"""Download one file with fsspec, and resume where an earlier attempt stopped."""

import io
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from filelock import FileLock

from otter.config.record import compute_digest
from otter.data.io import remote
from otter.runtime.errors import OtterError
from otter.runtime.files import redact_credentials

logger = logging.getLogger(__name__)


def resolve_url(url: str, download_directory: Path, attempts: int) -> dict[str, str]:
    """Return where to read each match of `url`: a zarr store's URL, or a file's path after its download."""
    paths = {}
    for match in remote.retry_request(lambda: remote.expand_url(url), url, attempts):
        paths[match] = match
        if remote.is_file_url(match):
            path = download_directory / compute_digest(match) / PurePosixPath(urlsplit(match).path).name
            if not path.exists():
                logger.info("Downloading %s", redact_credentials(match))
                download_file(match, path, attempts)
            paths[match] = str(path)
    return paths


def download_file(url: str, path: Path, attempts: int, check: Callable[[Path], object] = Path.stat) -> None:
    """Download `url` to a hidden file, and rename it to `path` once it is complete and passes `check`."""
    partial, version, lock = (path.with_name(f".{path.name}.{kind}") for kind in ("part", "version", "lock"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        # Only failures without progress count against `attempts`.
        while not remote.retry_request(lambda: _resume_download(url, partial, version), url, attempts):
            logger.info("The connection was lost after %d bytes. Resuming.", partial.stat().st_size)
        try:
            check(partial)
            partial.replace(path)
        finally:
            version.unlink(missing_ok=True)
            partial.unlink(missing_ok=True)


class _PartialFile(io.BufferedWriter):
    """Appends an HTTP response to `path`, or replaces the content if the response is the whole file."""

    def __init__(self, path: Path, version_path: Path) -> None:
        super().__init__(io.FileIO(str(path), "a"))
        self.version_path = version_path
        self.new_version: str | None = None

    async def check_headers(self, response: aiohttp.ClientResponse) -> None:
        response.raise_for_status()
        if (size := response.content_length or 0) > (free := shutil.disk_usage(self.name).free):
            raise OtterError(
                f"Downloading to {self.name} needs {size / 1e9:.1f} GB more, and the disk has "
                f"{free / 1e9:.1f} GB free. Free some space, or set cluster.scratch."
            )
        if response.status != 206:
            self.new_version = response.headers.get("Last-Modified") or response.headers.get("ETag", "")

    def write(self, block: Any) -> int:
        if self.new_version is not None:
            remote.check_response(block[:64])  # before an error page can replace valid bytes
            self.truncate(self.seek(0))
            self.version_path.write_text(self.new_version)
            self.new_version = None
        return super().write(block)


def _resume_download(url: str, path: Path, version_path: Path) -> bool:
    """Return whether `path` is now complete. A failure is raised only if the file did not grow."""
    filesystem, remote_path = remote.open_filesystem(url)
    if not remote.is_http(url):  # the object stores' libraries retry their own requests
        filesystem.get_file(remote_path, str(path))
        return True
    offset = path.stat().st_size if path.exists() and version_path.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    if offset and (version := version_path.read_text()):
        headers["If-Range"] = version  # if the file has changed, the server sends all of it
    options = {"headers": headers, "auto_decompress": False}
    with _PartialFile(path, version_path) as file:
        try:
            filesystem.get_file(remote_path, file, raise_for_status=file.check_headers, **options)
        except (OSError, aiohttp.ClientError) as error:
            if offset and remote.get_status(error) == 416:  # there is no byte after `offset`
                return True
            if file.tell() <= offset or not version_path.exists():
                raise
            return False
        finally:
            if not file.tell():
                path.unlink()
        file.flush()
        os.fsync(file.fileno())
    return True
