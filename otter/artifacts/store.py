"""Find each artifact's directory, and decide whether it is current.

A directory's name ends in the artifact's key. It is current if its manifest matches the present source and
trainings. If no directory is, the artifact gets another, `<name>-<key>_2`. File times play no part.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from pathlib import Path

from otter.artifacts.manifest import Manifest, read_manifest
from otter.artifacts.spec import ArtifactSpec, Kind
from otter.core.dependencies import describe_changed_dependencies
from otter.runtime.checksums import is_corrupt
from otter.runtime.errors import OtterError
from otter.runtime.source import Source, get_source, is_equivalent
from otter.runtime.temporary import create_temporary_directory

DIRECTORY_NAME = re.compile(r"(?:.*-)?([0-9a-f]{10})(?:_(\d+))?")


class Status(StrEnum):
    MISSING = "missing"
    PARTIAL = "partial"
    CURRENT = "current"
    STALE = "stale"
    CORRUPT = "corrupt"


@dataclass(frozen=True)
class StaleDirectory:
    """A directory with an artifact's key that cannot be used."""

    path: Path
    reason: str
    manifest: Manifest | None = None
    changed_sources: dict[str, Source] = field(default_factory=dict)  # as recorded, by stage
    has_changed_dependencies: bool = False  # files that its custom code reads


@dataclass
class _Entry:
    directory: Path
    manifest: Manifest | None = None  # None until the artifact is begun
    stale: list[StaleDirectory] = field(default_factory=list)  # the most complete and newest is last


def rename_aside(path: Path, reason: str) -> Path:
    """Rename `path` to `<name>.<reason>-<timestamp>` and return the new path."""
    suffix = path.suffix if path.is_file() else ""
    name = f"{path.name.removesuffix(suffix)}.{reason}-{datetime.now():%Y%m%dT%H%M%S%f}{suffix}"
    return path.rename(path.with_name(name))


def _list_sources(spec: ArtifactSpec, manifest: Manifest) -> list[tuple[str, Source]]:
    return [(stage, s) for stage in spec.all_stages for s in manifest.sources.get(stage, [Source("unknown")])]


class ArtifactStore:
    def __init__(
        self, results: Path, scratch: Path | None = None, get_source: Callable[[str], Source] = get_source
    ) -> None:
        """Artifacts are under `results`/store, but data is under `scratch` if that is given."""
        self.results, self.root, self.get_source = results, results / "store", get_source
        self.data_root = scratch / results.name if scratch else self.root
        self._entries: dict[ArtifactSpec, _Entry] = {}  # each after its inputs
        self._listings: dict[Path, dict[str, list[tuple[int, Path]]]] = {}

    @property
    def specs(self) -> list[ArtifactSpec]:
        """The artifacts that have been looked up."""
        return list(self._entries)

    def get_parent_directory(self, kind: Kind) -> Path:
        return (self.data_root if kind.is_data else self.root) / kind.subdirectory

    def list_directories(self, spec: ArtifactSpec) -> list[tuple[int, Path]]:
        """Return the number and path of each directory with the key of `spec`, whatever its name."""
        if (parent := self.get_parent_directory(spec.kind)) not in self._listings:
            listing = self._listings[parent] = defaultdict(list)
            for path in sorted(parent.glob("[!.]*")):
                if match := DIRECTORY_NAME.fullmatch(path.name):
                    listing[match[1]].append((int(match[2] or 1), path))
        return self._listings[parent][spec.key]

    def get_directory(self, spec: ArtifactSpec) -> Path:
        return self._get_entry(spec).directory

    def get_marker(self, spec: ArtifactSpec, directory: Path | None = None) -> Path:
        """Return the file whose presence shows that `spec` is complete in `directory`, by default its own."""
        return (directory or self.get_directory(spec)) / (spec.marker_name or spec.kind.marker_name)

    def is_begun(self, spec: ArtifactSpec) -> bool:
        return self._get_entry(spec).manifest is not None

    def is_complete(self, spec: ArtifactSpec) -> bool:
        return self.is_begun(spec) and self.get_marker(spec).exists()

    def get_status(self, spec: ArtifactSpec) -> Status:
        if not self.is_begun(spec):
            return Status.STALE if self.list_stale(spec) else Status.MISSING
        if not self.is_complete(spec):
            return Status.PARTIAL
        return Status.CORRUPT if is_corrupt(self.get_directory(spec)) else Status.CURRENT

    def list_stale(self, spec: ArtifactSpec) -> list[StaleDirectory]:
        return self._get_entry(spec).stale

    def list_kept_files(self, specs: Iterable[ArtifactSpec]) -> tuple[str, ...]:
        """Return the files that were edited after `specs` or their ancestors were made."""
        files: set[str] = set()
        for spec in {ancestor for last in specs for ancestor in (*last.ancestors, last)}:
            if manifest := self._get_entry(spec).manifest:
                files.update(manifest.kept_files)
                for stage, recorded in _list_sources(spec, manifest):
                    if recorded.identity != (current := self.get_source(stage)).identity:
                        files.update(recorded.list_changed_files(current))
        return tuple(sorted(files))

    def list_containing(self, paths: Iterable[Path]) -> list[ArtifactSpec]:
        """Return the artifacts whose directories contain any of `paths`, each after its inputs."""
        directories = {parent for path in paths for parent in path.parents}
        return [spec for spec, entry in self._entries.items() if entry.directory in directories]

    def begin(self, outputs: Iterable[Path], forced: Collection[ArtifactSpec] = ()) -> None:
        """Write the manifests of the artifacts that contain `outputs`. Those in `forced` start afresh."""
        scheduled, renewed = set(self.list_containing(outputs)), set[ArtifactSpec]()
        for spec, entry in self._entries.items():
            is_replaced = (spec in scheduled and spec in forced) or not renewed.isdisjoint(spec.ancestors)
            if entry.manifest and is_replaced:
                entry.manifest = None
                if spec in scheduled:
                    rename_aside(entry.directory, "replaced")
            if spec in scheduled and entry.manifest:
                self._add_present_sources(spec, entry.manifest)
            elif spec in scheduled:
                self._create_directory(spec)
                renewed |= {spec} if spec.kind is Kind.TRAINING else set()

    def _create_directory(self, spec: ArtifactSpec) -> None:
        entry, new_id = self._entries[spec], {spec.key: secrets.token_hex(8)}
        entry.manifest = Manifest(
            stages=spec.stages,
            sources={stage: (self.get_source(stage),) for stage in spec.all_stages},
            training_ids=self._get_training_ids(spec) | (new_id if spec.kind is Kind.TRAINING else {}),
            input_directories=self._list_input_directories(spec),
            kept_files=self.list_kept_files(spec.inputs),
        )
        entry.directory.parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(entry.directory.parent, ".manifest.partial-") as parent:
            entry.manifest.write(parent / "new")
            try:
                (parent / "new").rename(entry.directory)  # it fails rather than replace any files
            except OSError:
                raise OtterError(f"Another workflow has begun {entry.directory}. Run this again.") from None

    def _add_present_sources(self, spec: ArtifactSpec, manifest: Manifest) -> None:
        """Record that work on `spec` goes on with edits that the user has kept."""
        sources = dict(manifest.sources)
        for stage, current in ((stage, self.get_source(stage)) for stage in spec.all_stages):
            if current.identity not in (source.identity for source in sources[stage]):
                sources[stage] += (current,)
        if sources != manifest.sources:
            self._entries[spec].manifest = manifest = manifest.model_copy(update={"sources": sources})
            manifest.write(self.get_directory(spec))

    def _get_entry(self, spec: ArtifactSpec) -> _Entry:
        if spec not in self._entries:
            for direct in spec.inputs:
                self._get_entry(direct)
            numbered = self.list_directories(spec)
            suffix = f"_{max(numbered)[0] + 1}" if numbered else ""
            entry = _Entry(self.get_parent_directory(spec.kind) / f"{spec.name}-{spec.key}{suffix}")
            # Of several current directories, a complete one wins, and then the newest.
            for _, path in sorted(numbered, key=lambda item: (self.get_marker(spec, item[1]).exists(), item)):
                if stale := self._find_staleness(spec, path, manifest := read_manifest(path)):
                    entry.stale.append(stale)
                else:
                    entry.directory, entry.manifest = path, manifest
            self._entries[spec] = entry
        return self._entries[spec]

    def _find_staleness(
        self, spec: ArtifactSpec, path: Path, manifest: Manifest | None
    ) -> StaleDirectory | None:
        if not manifest:
            return StaleDirectory(path, "A manifest is missing")
        if manifest.defect:
            return StaleDirectory(path, manifest.defect)
        recorded = _list_sources(spec, manifest)
        if changed := {s: old for s, old in recorded if not is_equivalent(s, old, self.get_source(s))}:
            files = {
                name for s, old in changed.items() for name in old.list_changed_files(self.get_source(s))
            }
            return StaleDirectory(
                path, f"The code has changed ({', '.join(sorted(files))})", manifest, changed
            )
        if manifest.input_directories != self._list_input_directories(spec):
            return StaleDirectory(path, "The data was prepared again", manifest)
        if spec.kind is Kind.TRAINING and (reason := describe_changed_dependencies(path)):
            return StaleDirectory(path, reason, manifest, has_changed_dependencies=True)
        for run in (ancestor for ancestor in spec.ancestors if ancestor.kind is Kind.TRAINING):
            for stale in (stale for stale in self.list_stale(run) if stale.has_changed_dependencies):
                if stale.manifest and stale.manifest.training_ids.items() <= manifest.training_ids.items():
                    return StaleDirectory(path, stale.reason, manifest)
            # A run that is absent, as in a bundle, invalidates nothing until it is trained again.
            if self.is_begun(run) and self._get_training_ids(run)[run.key] != manifest.training_ids.get(
                run.key
            ):
                return StaleDirectory(path, f"'{run.name}' was trained again", manifest)
        return None

    def _get_training_ids(self, spec: ArtifactSpec) -> dict[str, str]:
        if manifest := self._get_entry(spec).manifest:
            return dict(manifest.training_ids)
        return {key: value for direct in spec.inputs for key, value in self._get_training_ids(direct).items()}

    def _list_input_directories(self, spec: ArtifactSpec) -> tuple[str, ...]:
        return tuple(self.get_directory(direct).name for direct in spec.inputs if spec.kind.is_data)
