"""Record what each config and working directory uses, so that no cleaning or publishing deletes it.

A claim is a file in the store that it protects, with absolute paths.
"""

import glob
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from otter.artifacts.store import ArtifactStore
from otter.config.record import compute_digest
from otter.config.schema import Config, RunRow
from otter.data.io.files import is_url
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record

CLAIMS_DIRECTORY = "claims"


def list_named_paths(config: Config, code_files: Iterable[str | None] = ()) -> set[Path]:
    """Return the existing local paths that `config` names, with symbolic links resolved."""
    weights = [row.weights for row in config.runs.values() if isinstance(row, RunRow) and row.weights]
    weights += [model.weights for model in (config.released or {}).values() if model]
    locations = [config.data, config.report.rivals, *config.dataset.sources.values(), *code_files]
    locations += [task.source for task in config.tasks.values()]
    locations += [row.path for row in config.forecasts.values() if row]
    locations += [str(path) for w in weights for path in (w.source, w.data, w.statistics) if path]
    local = (text.removeprefix("file://") for text in locations if text and not is_url(text))
    patterns = [str(Path(text).expanduser()) for text in local]
    paths = {Path(p) for pattern in patterns for p in (pattern, *glob.glob(pattern, recursive=True))}  # noqa: PTH207
    # A directory of links, such as a selection of forecasts, names the links' targets too.
    paths |= {child for path in paths if path.is_dir() for child in path.iterdir() if child.is_symlink()}
    return {path.resolve() for path in paths if path.exists()}


def _find_roots(path: Path) -> Iterator[Path]:
    """Yield the store that `path` is in or is a public copy from, in any working directory."""
    for parent in (path, *path.parents):
        if (parent / CLAIMS_DIRECTORY).is_dir() and (parent / "frames").is_dir():
            yield parent
        elif parent.parent.name == "results" and (parent / "store").is_dir():
            yield parent / "store"


def read_claim(claim: Path) -> set[Path]:
    return set(map(Path, read_record(claim, 1)["paths"])) if claim.exists() else set()


def write_claim(claim: Path, paths: set[Path]) -> None:
    if paths != read_claim(claim):
        record = {"directory": str(Path.cwd()), "paths": sorted(map(str, paths))}
        write_record(claim, 1, record) if paths else claim.unlink()


class Claims:
    def __init__(self, store: ArtifactStore, named_paths: set[Path], invocation: object) -> None:
        """`invocation` tells this directory's configs apart. Each replaces only its own earlier claim."""
        self.store, self.named_paths = store, named_paths
        self._config_claim = f"config-{compute_digest(str(Path.cwd()), store.results.name, invocation)}.json"
        self.data_claim = store.data_root / CLAIMS_DIRECTORY / f"data-{compute_digest(str(Path.cwd()))}.json"

    @property
    def claimed_data(self) -> set[Path]:
        """The directories of a shared data store that this working directory has planned to use."""
        return read_claim(self.data_claim)

    def register(self, data_directories: Iterable[Path]) -> None:
        """Claim the config's named paths, and `data_directories` if the data store may be shared."""
        # The claim in this store has the paths in other stores too, so that those can be released.
        local_root = self.store.root.resolve()
        earlier = read_claim(local_root / CLAIMS_DIRECTORY / self._config_claim)
        roots = [local_root, *(root for path in earlier for root in _find_roots(path))]
        by_root = {root: set[Path]() for root in roots}
        for path, root in ((p, r) for p in self.named_paths for r in _find_roots(p)):
            by_root.setdefault(root, set()).add(path)
            by_root[local_root].add(path)
        for root, paths in by_root.items():
            with suppress(OSError):  # another user's store may be read-only
                write_claim(root / CLAIMS_DIRECTORY / self._config_claim, paths)
        if self.store.data_root != self.store.root:
            with suppress(OSError):
                write_claim(self.data_claim, self.claimed_data | {d.resolve() for d in data_directories})

    @cached_property
    def _other_claims(self) -> dict[Path, set[Path]]:
        roots, excluded = {self.store.root, self.store.data_root}, (self._config_claim, self.data_claim.name)
        claims = (claim for root in roots for claim in (root / CLAIMS_DIRECTORY).glob("*.json"))
        return {claim: read_claim(claim) for claim in claims if claim.name not in excluded}

    def find_user(self, path: Path) -> str | None:
        """Say who uses `path`, a file in it or a directory around it, if anyone does."""
        # A config that names a whole working directory, as in data=., does not mean the results in it.
        roots, path = (self.store.results.resolve(), self.store.data_root.resolve()), path.resolve()
        enclosing = [p for p in (path, *path.parents) if not any(root.is_relative_to(p) for root in roots)]
        for claim, paths in ((None, self.named_paths), *self._other_claims.items()):
            if not paths.isdisjoint(enclosing) or any(path in named.parents for named in paths):
                return f"{claim} claims it" if claim else "the config names it"
        return None

    def check_replaceable(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.exists() and (user := self.find_user(path)):
                raise OtterError(
                    f"A job would replace {path}, but {user}. Copy it elsewhere and name the copy in that "
                    "config, or move it away to have it made again."
                )
