"""Resolve a model's name to its files: a directory, a weights file, or a Hugging Face repository."""

import json
import os
import re
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from otter.config.record import compute_digest
from otter.config.schema import Weights
from otter.core.run_directory import WEIGHTS_FILE
from otter.data.io.digests import compute_file_digests, identify_files, list_store_files
from otter.data.io.files import is_url
from otter.runtime.errors import OtterError
from otter.runtime.files import parse_record, redact_credentials

HUB_ATTEMPTS = 6  # while the hub answers with Retry-After
FORMAT, HUB = 1, "hf://"
CONFIG, REFERENCE = "config.yaml", "reference_forecast.zarr"
DEFAULT_NAMES = (WEIGHTS_FILE, "model.safetensors")
# The licence of each of the authors' repositories.
RELEASED = {f"jonasscholz/otter{suffix}": "MIT" for suffix in ("", "-xl", "-xl-crps", "-xl-0.25deg")}
# Their account's former name identifies the downloads that are in huggingface_hub's cache under that name.
RELEASED |= {f"Blubfisch/otter{suffix}": "MIT" for suffix in ("-xl-crps", "-xl-0.25deg")}
PAPER = "Otter Weather (Diaconu et al., arXiv 2606.26421)"
MAX_HEADER_BYTES = 2**26


def read_header(path: Path) -> dict[str, Any]:
    """Return the raw safetensors header of `path`, which the library does not expose. It loads no torch."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            return dict(json.loads(file.read(size if size < MAX_HEADER_BYTES else 0)))
        except (ValueError, TypeError):
            raise OtterError(f"{path} is corrupt, or not a safetensors file, the only format read.") from None


def read_metadata(path: Path, version: int) -> dict[str, Any]:
    return parse_record((read_header(path).get("__metadata__") or {}).get("otter", ""), version, path)


@dataclass(frozen=True)
class ModelFiles:
    weights: Path
    source: str  # a URL, or a name without its parent directories
    repository: str | None = None
    revision: str | None = None  # the repository's commit

    @cached_property
    def header(self) -> dict[str, Any]:
        return read_header(self.weights)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(entry["shape"]) for name, entry in self.header.items() if name != "__metadata__"}

    @property
    def is_upstream(self) -> bool:
        return any(name.startswith("backbone_network.") for name in self.header)

    @property
    def record(self) -> dict[str, Any]:
        return read_metadata(self.weights, FORMAT)

    @property
    def config(self) -> Path:
        return self.weights.with_name(CONFIG)

    @property
    def reference(self) -> Path | None:
        return path if (path := self.weights.with_name(REFERENCE)).exists() else None

    @property
    def licence(self) -> str:
        card = self.weights.with_name("README.md")
        text = card.read_text(errors="replace") if card.is_file() else ""
        match = re.match(r"---\n(?:(?!---).*\n)*?license: *([\w.+-]+)", text)
        return RELEASED.get(self.repository or "") or (match[1] if match else "not stated")

    @property
    def credit(self) -> str:
        origin = self.source + (f" at {self.revision[:10]}" if self.revision else "")
        attribution = f", made with the code of {PAPER}" if self.is_upstream else ""
        attribution = f", by the authors of {PAPER}" if self.repository in RELEASED else attribution
        return f"Weights from {origin}{attribution}; licence: {self.licence}"

    def compute_fingerprint(self, cache: Path) -> str:
        """Return a digest of the content. In otter's layout, the header has every tensor's checksum."""
        if not self.is_upstream:
            return compute_digest(self.header)
        files = [self.weights, *[self.config] * self.config.exists()]
        files += list_store_files(self.reference) if self.reference else []
        return compute_digest(list(compute_file_digests(files, cache).values()))


def is_on_hub(source: str) -> bool:
    return source.startswith(HUB)


def parse_hub_url(source: str) -> tuple[str, str | None, PurePosixPath]:
    """Return the repository, the revision, and the path within the repository."""
    match = re.fullmatch(rf"{HUB}(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?((?:/\w[\w.+=-]*)*)/?", source)
    if not match:
        raise OtterError(f"Write '{source}' as hf://org/name, with @revision and /path after it if needed.")
    return match[1], match[2], PurePosixPath(match[3].lstrip("/"))


def locate_model(source: str) -> ModelFiles:
    """Return the files of `source`. A repository goes to huggingface_hub's cache, which works offline."""
    if is_on_hub(source):
        return _download_model(source)
    path = Path(source).expanduser()
    return ModelFiles(_find_weights_file(path, source), path.resolve().name)


def _find_weights_file(path: Path, source: str) -> Path:
    if path.is_file():
        return path
    defaults = [path / name for name in DEFAULT_NAMES if (path / name).is_file()]
    matches = defaults[:1] or sorted(path.glob("*.safetensors"))
    if len(matches) > 1:
        raise OtterError(f"{source} holds {', '.join(file.name for file in matches)}. Name one of them.")
    if not matches:
        missing = f"{source.rstrip('/')}/{WEIGHTS_FILE}" if path.is_dir() else source
        forms = "the directory of a finished run, a safetensors file, or hf://org/name"
        raise OtterError(f"{missing} does not exist. A model is {forms}.")
    return matches[0]


def _download_model(source: str) -> ModelFiles:
    from huggingface_hub import snapshot_download

    from otter.data.io.throttling import retry_throttled

    repo_id, revision, subpath = parse_hub_url(source)

    def fetch_files(revision: str | None, *paths: PurePosixPath) -> Path:
        patterns, endpoint = list(map(str, paths)), os.environ.get("HF_ENDPOINT")
        download = partial(
            snapshot_download, repo_id, revision=revision, allow_patterns=patterns, endpoint=endpoint
        )
        try:
            root = retry_throttled(download, source, HUB_ATTEMPTS)
        except Exception as error:  # those of the hub and of its HTTP client share no base class
            raise OtterError(
                f"Cannot download {source}: {' '.join(str(error).split())[:400]}\nCheck its name and this "
                "machine's network. A private repository needs HF_TOKEN."
            ) from None
        return Path(root)

    directory = subpath.parent if subpath.suffix == ".safetensors" else subpath
    weights = [subpath] if directory != subpath else [directory / name for name in DEFAULT_NAMES]
    siblings = [directory / name for name in (CONFIG, f"{REFERENCE}/*", "README.md")]
    snapshot = fetch_files(revision, *weights, *siblings)
    if directory == subpath and not any((snapshot / path).exists() for path in weights):
        fetch_files(snapshot.name, directory / "*.safetensors")
    name = HUB + str(PurePosixPath(repo_id) / subpath)
    return ModelFiles(_find_weights_file(snapshot / subpath, source), name, repo_id, snapshot.name)


def identify_weights(weights: Weights, cache: Path) -> str:
    """Return a digest of `weights`: of the content of local files, and of the text of URLs."""
    source, data = weights.source, weights.data
    parts: list[Any] = [source if is_on_hub(source) else locate_model(source).compute_fingerprint(cache)]
    if weights.statistics:
        paths = sorted(weights.statistics.expanduser().glob("*.nc"))
        parts.append(list(compute_file_digests(paths, cache).values()))
    if data:
        parts.append(redact_credentials(data) if is_url(data) else list(identify_files(data, cache)[0]))
    return compute_digest(parts)
