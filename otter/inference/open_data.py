"""Download step 0 of the latest IFS runs from ECMWF's open data: only the fields that a model needs.

Each GRIB file has an index with one JSON line per field, which gives its byte range. ecmwf-opendata supplies
the URLs. Its downloader is not used: it has one connection and no timeout, and only warns of a missing field.
"""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from ecmwf.opendata.client import HOURLY_PATTERN, Client
from ecmwf.opendata.urls import URLS
from platformdirs import user_cache_path
from tqdm import tqdm

from otter.config.record import compute_digest
from otter.config.variables import find_variable
from otter.core.task import Channel, Task
from otter.data.io.catalogue import format_time
from otter.data.io.remote import fetch_bytes, join_url, retry_request
from otter.inference.history import compute_frame_times, format_channels
from otter.inference.request import HOUR
from otter.runtime.errors import OtterError
from otter.runtime.files import redact_credentials, write_atomically

logger = logging.getLogger(__name__)
MIRRORS = {name: URLS[name] for name in ("ecmwf", "aws", "google")}
RUN_HOURS, MAX_ATTEMPTS = 6, 6
SEARCH_HOURS = 72  # ECMWF's server retains about four days
CONNECTIONS = 8  # ECMWF's server allows 500 across all users
Span = tuple[int, int]  # offset and length, in bytes


def build_run_url(root: str, time: np.datetime64, suffix: str = "") -> str:
    """Return the URL of step 0 of the run at `time`. `suffix` is .grib2 or .index."""
    run = time.astype("M8[s]").item()
    keys = {"_yyyymmdd": f"{run:%Y%m%d}", "_H": f"{run:%H}", "_yyyymmddHHMMSS": f"{run:%Y%m%d%H%M%S}"}
    keys |= {"model": "ifs", "resol": "0p25", "stream": "oper", "type": "fc", "step": "0", "_levfile": ""}
    path = HOURLY_PATTERN.format(_url="", _extension="", _stream=Client("aws").patch_stream(keys), **keys)
    return join_url(root, path.strip("/.") + suffix)


def parse_index(text: bytes) -> dict[tuple[str, int | None], Span]:
    spans = {}
    # `z` sorts last, so it takes precedence over `gh`.
    for entry in sorted(map(json.loads, text.strip().splitlines()), key=lambda e: e["param"] == "z"):
        variable = find_variable(entry["param"])
        if variable and entry["levtype"] == {"upper": "pl", "surface": "sfc"}.get(variable.kind):
            level = int(entry["levelist"]) if variable.kind == "upper" else None
            spans[variable.name, level] = int(entry["_offset"]), int(entry["_length"])
    if not spans:
        raise ValueError("the index lists no field")
    return spans


@dataclass(frozen=True)
class _Server:
    root: str
    channels: Sequence[Channel]
    directory: Path

    def get_cache_path(self, time: np.datetime64) -> Path:
        return self.directory / f"{time.astype('M8[h]')}-{compute_digest(self.root, self.channels)}.grib2"

    def fetch_spans(self, time: np.datetime64) -> list[Span]:
        """Return the byte ranges of the channels in the run at `time`, or [] if it is not published."""
        url = build_run_url(self.root, time, ".index")
        if (index := retry_request(partial(_fetch_index, url), url, MAX_ATTEMPTS)) is None:
            return []
        if missing := format_channels(c for c in self.channels if (c.variable, c.level) not in index):
            raise OtterError(f"ECMWF's run of {format_time(time)} is missing {missing}, which is required.")
        return sorted(index[channel.variable, channel.level] for channel in self.channels)

    def download(self, time: np.datetime64, spans: Sequence[Span]) -> bool:
        """Cache `spans` of the run at `time`. Return False if only its index is published so far."""
        url = build_run_url(self.root, time, ".grib2")
        size_mb = sum(length for _, length in spans) / 1e6
        logger.info("Downloading %d fields (%.3g MB) of %s", len(spans), size_mb, redact_credentials(url))
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            actions = [partial(_fetch_field, url, *span) for span in spans]
            responses = pool.map(lambda action: retry_request(action, url, MAX_ATTEMPTS), actions)
            fields = list(tqdm(responses, total=len(spans), unit="field", leave=False, disable=None))
        if all(fields):
            with write_atomically(self.get_cache_path(time)) as temporary_path:
                temporary_path.write_bytes(b"".join(fields))
        return all(fields)


def _fetch_index(url: str) -> dict[tuple[str, int | None], Span] | None:
    text = fetch_bytes(url)
    try:
        return None if text is None else parse_index(text)
    except (json.JSONDecodeError, KeyError, TypeError):
        raise ValueError("the response is not an index of GRIB fields") from None


def _fetch_field(url: str, offset: int, length: int) -> bytes:
    """Return one GRIB message, or no bytes if `url` does not exist."""
    if (message := fetch_bytes(url, offset, offset + length)) is None:
        return b""
    if len(message) != length or not (message.startswith(b"GRIB") and message.endswith(b"7777")):
        raise ValueError("the response is not the GRIB field that the index lists")
    return message


def fetch_analyses(
    task: Task, frames: int, start: np.datetime64 | None, mirror: str, directory: Path | None
) -> dict[str, str]:
    """Return the cached path of each frame by its URL: up to `start`, or else the latest published."""
    if mirror not in MIRRORS and not mirror.startswith(("http://", "https://")):
        choices = f"{', '.join(MIRRORS)} or an http(s) URL"
        raise OtterError(f"There is no mirror '{redact_credentials(mirror)}'. Give {choices}.")
    if task.step_hours % RUN_HOURS and frames > 1:
        raise OtterError(f"ECMWF's runs are {RUN_HOURS} h apart, and the model's frames {task.step_hours} h.")
    if start is not None and start.astype(np.int64) % (3600 * RUN_HOURS):
        raise OtterError(f"ECMWF's runs start at 00, 06, 12 and 18 UTC: none at {format_time(start)}.")
    root = MIRRORS.get(mirror, mirror).rstrip("/")
    server = _Server(root, task.channels, directory or user_cache_path("otter") / "ecmwf-open-data")
    fetch_spans, base_url = cache(server.fetch_spans), redact_credentials(root)
    unpublished: list[np.datetime64] = []
    now = np.datetime64("now", "s")
    newest = now - (now - np.datetime64(0, "s")) % (RUN_HOURS * HOUR)
    for last in newest - np.arange(0, SEARCH_HOURS + 1, RUN_HOURS) * HOUR if start is None else [start]:
        times = compute_frame_times(last, task, frames)
        if any(time in times for time in unpublished):
            continue
        needed = [time for time in times[::-1] if not server.get_cache_path(time).exists()]
        # Every index is checked before any field is fetched.
        absent = next((time for time in needed if not fetch_spans(time)), None)
        if absent is None:
            absent = next((time for time in needed if not server.download(time, fetch_spans(time))), None)
        if absent is None:
            return {
                build_run_url(base_url, time, ".grib2"): str(server.get_cache_path(time)) for time in times
            }
        unpublished.append(absent)
    if start is None:
        problem = f"{base_url} has no {frames} consecutive runs from the last {SEARCH_HOURS} h"
        raise OtterError(f"{problem}. Check this machine's clock, or use another mirror.")
    reason = (
        "A run appears 7 to 9 h after its time. Omit the start to get the latest."
        if now - unpublished[0] < 24 * HOUR
        else "ECMWF's server keeps about four days. The mirrors aws and google keep older runs."
    )
    raise OtterError(f"The run of {format_time(unpublished[0])} UTC is not published at {base_url}. {reason}")
