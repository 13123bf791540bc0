"""Anonymous access to URLs, with a limited number of attempts."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlsplit

import aiohttp
import fsspec
import tenacity
from zarr.abc.store import Store
from zarr.storage import FsspecStore, WrapperStore

from otter.data.io.files import SUFFIXES, ZARR_MARKERS
from otter.data.io.throttling import delay_request
from otter.runtime.errors import OtterError
from otter.runtime.files import redact_credentials

logger = logging.getLogger(__name__)
FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS = 0.5, 60


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _split_query(url: str) -> tuple[str, str]:
    """Return `url` without its query, and the query. In a bucket's URL, "?" is a glob character."""
    base_url, _, query = url.partition("?") if is_http(url) else (url, "", "")
    return base_url, query


def join_url(url: str, name: str) -> str:
    """Return the URL of `name` in the directory `url`. The query is kept, as it may hold an access token."""
    base_url, query = _split_query(url)
    return f"{base_url.rstrip('/')}/{name}" + f"?{query}" * bool(query)


def _build_options(url: str) -> dict[str, Any]:
    """Return fsspec options that stop the cloud libraries from seeking credentials or a metadata server."""
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=60, sock_read=120)
    session = {"trust_env": True, "middlewares": (delay_request,)}
    http: dict[str, Any] = {"client_kwargs": {"timeout": timeout, **session}}
    http["retries"] = 0  # fsspec's own would exceed the attempt limit, and log the URL's credentials
    if query := _split_query(url)[1]:
        http["params"] = parse_qsl(query, keep_blank_values=True)
    options: dict[str, dict[str, Any]] = {"http": http, "https": http, "s3": {"anon": True}}
    options["gs"] = options["gcs"] = {"token": "anon", "session_kwargs": session}
    # Use HTTPS only, which proxies allow. By default gcsfs first queries a gRPC service about the bucket.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    os.environ.setdefault("NO_GCE_CHECK", "true")  # even without credentials, it probes for its telemetry
    return options.get(urlsplit(url).scheme, {})


def get_status(error: BaseException) -> Any:
    """Return the HTTP status of `error`, or None."""
    return getattr(error, "status", None) or getattr(error, "code", None)


def _is_permanent(error: BaseException) -> bool:
    is_client_error = get_status(error) in range(400, 500) and get_status(error) not in (408, 429)
    return is_client_error or isinstance(error, FileNotFoundError | PermissionError | ImportError)


def _build_policy(url: str, attempts: int) -> dict[str, Any]:
    """Return tenacity's arguments for exponential backoff, with an OtterError after the last attempt."""
    url = redact_credentials(url)

    def describe_error(state: Any) -> str:
        return redact_credentials(str(error := state.outcome.exception())) or type(error).__name__

    def log_failure(state: Any) -> None:
        logger.info("Attempt %d of %d failed: %s", state.attempt_number, attempts, describe_error(state))

    def raise_error(state: Any) -> NoReturn:
        if isinstance((error := state.outcome.exception()).__cause__, OtterError):  # fsspec wraps it
            raise error.__cause__
        if get_status(error) == 404:
            raise OtterError(f"There is no data at {url} (404). Check the URL.")
        if isinstance(error, FileNotFoundError):
            raise OtterError(f"There is no data at {url}. Name a zarr store, or .nc or .grib files.")
        raise OtterError(
            f"Cannot read {url} (attempts: {state.attempt_number}): {describe_error(state)}. "
            "Check the URL and this machine's network, then run the same command again."
        )

    backoff = tenacity.wait_exponential(FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS)
    return {
        "retry": tenacity.retry_if_exception_type() & tenacity.retry_if_not_exception_type(OtterError),
        "stop": lambda state: state.attempt_number >= attempts or _is_permanent(state.outcome.exception()),
        "wait": backoff + tenacity.wait_random(0, FIRST_WAIT_SECONDS),
        "before_sleep": log_failure,
        "retry_error_callback": raise_error,
    }


def retry_request[T](action: Callable[[], T], url: str, attempts: int) -> T:
    """Call `action` up to `attempts` times. A response that cannot be decoded counts as a failure."""
    return tenacity.Retrying(**_build_policy(url, attempts))(action)


def check_response(first_bytes: bytes) -> None:
    if not first_bytes or first_bytes.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise ValueError("the server sent a web page or an empty response")


def open_zarr_store(url: str, attempts: int) -> Store:
    """Return a store that retries each request separately, so that one failure does not fail a long read."""

    class RetryingStore(WrapperStore[FsspecStore]):
        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            async def fetch_key() -> Any:
                response = await self._store.get(key, prototype, byte_range)
                if response is not None:
                    check_response(response[:64].to_bytes())
                return response

            return await tenacity.AsyncRetrying(**_build_policy(join_url(url, key), attempts))(fetch_key)

    return RetryingStore(FsspecStore.from_url(_split_query(url)[0], _build_options(url), read_only=True))


def is_file_url(url: str) -> bool:
    return PurePosixPath(urlsplit(url).path).suffix.lower() in {*SUFFIXES, ".zip"}


def open_filesystem(url: str) -> tuple[Any, str]:
    try:
        return fsspec.url_to_fs(_split_query(url)[0], **_build_options(url))
    except (ValueError, ImportError) as error:
        raise OtterError(redact_credentials(f"Cannot open {url} ({error}).")) from None


def fetch_size(url: str) -> int:
    """Return the size of `url` in bytes, after checking its first bytes. Does not retry."""
    filesystem, path = open_filesystem(url)
    with filesystem.open(path, block_size=0) as file:
        check_response(file.read(64))
    return int(filesystem.size(path) or 0)


def fetch_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes | None:
    """Return the bytes from `start` to `end` of `url`, or None if it does not exist. Does not retry."""
    filesystem, path = open_filesystem(url)
    with suppress(FileNotFoundError):
        return bytes(filesystem.cat_file(path, start, end))
    return None


def expand_url(url: str) -> list[str]:
    """Return the files and zarr stores at `url`: itself, or the contents of a glob or directory."""
    base_url, query = _split_query(url)
    base_url, suffix = base_url.rstrip("/"), f"?{query}" * bool(query)
    filesystem, path = open_filesystem(base_url + suffix)
    if "*" not in base_url:
        # The markers are read, because `exists` returns False on a transient server error.
        markers = (fetch_bytes(join_url(url, marker)) is not None for marker in ZARR_MARKERS)
        if is_file_url(url) or base_url.endswith(".zarr") or any(markers):
            return [base_url + suffix]
        path += "/*"
    matches = sorted(filesystem.unstrip_protocol(match).rstrip("/") for match in filesystem.glob(path))
    matches = [match + suffix for match in matches if is_file_url(match) or match.endswith(".zarr")]
    if not matches:
        raise FileNotFoundError(url)
    return matches
