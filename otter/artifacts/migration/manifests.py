"""Give a manifest to each directory that has a stamp (0.3.0 to 0.5.0) or nothing (up to 0.2.0)."""

import json
import math
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from otter.artifacts.claims import CLAIMS_DIRECTORY, read_claim, write_claim
from otter.artifacts.manifest import Manifest, read_manifest
from otter.artifacts.public import list_public_files
from otter.artifacts.publish import record_copy
from otter.artifacts.spec import ArtifactSpec, Kind
from otter.artifacts.store import DIRECTORY_NAME, ArtifactStore
from otter.config.record import compute_digest
from otter.core.run_directory import COST_FILE, WEIGHTS_FILE
from otter.runtime import checksums
from otter.runtime.errors import OtterError
from otter.runtime.files import copy_file, read_record
from otter.runtime.source import Source

Miniatures = dict[str, dict[str, list[float]]]  # by name, groups of sample outputs
STAMP_FILE = "stamp.json"
UNSTAMPED_TRAINING_ID = "0.2.0"
MINIATURE_TOLERANCE = 2e-5  # of the norm of a group of values
# The stages that each miniature stood for, where they are not its namesake.
STAGES_OF_MINIATURE = {"brier": ("statistics",), "scoring": ("scoring", "stored_scoring")}


def list_unmigrated(store: ArtifactStore, *kinds: Kind) -> list[Path]:
    paths = (path for kind in kinds for path in store.get_parent_directory(kind).glob("[!.]*"))
    return [
        p for p in paths if DIRECTORY_NAME.fullmatch(p.name) and not (p / checksums.MANIFEST_FILE).exists()
    ]


def read_stamp(directory: Path) -> dict[str, Any]:
    return read_record(directory / STAMP_FILE, 1) if (directory / STAMP_FILE).exists() else {}


def migrate_manifests(store: ArtifactStore, specs: Iterable[ArtifactSpec], jump_factor: float) -> None:
    """`specs` come after their inputs."""
    paths = ((spec, path) for spec in specs for _, path in store.list_directories(spec))
    pending = [
        (spec, path) for spec, path in paths if not read_manifest(path) and _is_from_old_release(spec, path)
    ]
    if pending and store.data_root != store.root:  # other working directories may use any of this data
        claim = store.data_root / CLAIMS_DIRECTORY / "before-upgrade.json"
        shared = list_unmigrated(store, *(kind for kind in Kind if kind.is_data))
        write_claim(claim, read_claim(claim) | {path.resolve() for path in shared})
    if not all(read_stamp(path) for _, path in pending):
        _adopt_public_copies(store)
    stamped_runs = store.root.glob(f"runs/*/{STAMP_FILE}") if pending else ()
    run_stamps = [read_stamp(path.parent).get("code", {}) for path in stamped_runs]
    for spec, path in pending:
        stamp = read_stamp(path)
        trainings = (run.key for run in (*spec.ancestors, spec) if run.kind is Kind.TRAINING)
        sources = _recover_sources(stamp.get("code", {}), run_stamps)
        inputs = (_find_unstamped(store, direct) for direct in spec.inputs if spec.kind.is_data)
        defect = None if stamp else _find_defect(store, spec, path, jump_factor)
        if not stamp:
            _add_checksums(spec, path)
        Manifest(
            stages=spec.stages,
            sources={stage: (sources.get(stage, Source()),) for stage in spec.all_stages},
            training_ids={
                key: stamp.get("trainings", {}).get(key, UNSTAMPED_TRAINING_ID) for key in trainings
            },
            # A stamp lists the simulation of the weather too, which is no artifact.
            input_directories=tuple(stamp["reads"] if stamp and spec.inputs else (p.name for p in inputs)),
            defect=defect,
        ).write(path)


def _read_provenance(record: Path) -> dict[str, Any]:
    with suppress(OtterError, OSError):
        return dict(read_record(record, 1).get("provenance", {}))
    return {}


def _is_from_old_release(spec: ArtifactSpec, path: Path) -> bool:
    """Return False for a later release's result that has lost its manifest."""
    records = (path / COST_FILE, path / Kind.SCORES.marker_name, *path.glob("*/about.json"))
    versions = (_read_provenance(record).get("versions", {}).get("otter-weather") for record in records)
    has_own_record = spec.kind is not Kind.SELECTION  # a selection has a copy of its trial's record
    return bool(read_stamp(path)) or all(re.match(r"0\.[1-5]\.", v) for v in versions if v and has_own_record)


def _find_unstamped(store: ArtifactStore, spec: ArtifactSpec) -> Path:
    """Return the directory of `spec` that 0.2.0 wrote, which may have been deleted."""
    paths = (path for _, path in store.list_directories(spec) if not (path / STAMP_FILE).exists())
    return next(paths, store.get_parent_directory(spec.kind) / f"{spec.name}-{spec.key}")


@cache
def _read_released_miniatures() -> Miniatures:
    return dict(json.loads(Path(__file__).with_name("miniatures.json").read_text()))


def _recover_sources(miniatures: Miniatures, other_stamps: list[Miniatures]) -> dict[str, Source]:
    """A stamp has sample outputs of each stage. If they are not the release's, the source was edited.

    For options that no preset combines, an edit shows only as a difference from `other_stamps`.
    """
    sources, released = dict[str, Source](), _read_released_miniatures()
    for name, groups in miniatures.items():
        for expected in (
            [released[name]] if name in released else (s[name] for s in other_stamps if name in s)
        ):
            if groups.keys() != expected.keys() or not all(_is_close(expected[n], groups[n]) for n in groups):
                stage = name.partition(" ")[0]
                sources |= dict.fromkeys(STAGES_OF_MINIATURE.get(stage, [stage]), Source(f"edited-{stage}"))
    return sources


def _is_close(expected: list[float], actual: list[float]) -> bool:
    if list(map(math.isfinite, expected)) != list(map(math.isfinite, actual)):
        return False
    expected, actual = (list(filter(math.isfinite, values)) for values in (expected, actual))
    return math.dist(expected, actual) <= MINIATURE_TOLERANCE * math.hypot(*expected)


def _find_defect(store: ArtifactStore, spec: ArtifactSpec, path: Path, jump_factor: float) -> str | None:
    """Say why a result of 0.2.0 cannot be used, if it cannot."""
    from otter.artifacts.migration.data_checks import check_frames, check_split

    for ancestor in spec.ancestors:
        directory = _find_unstamped(store, ancestor)
        if (manifest := read_manifest(directory)) and manifest.defect:
            return manifest.defect
        # 0.2.0 retained what was made from a run that was then forced. Only the records' times show that.
        is_derived = ancestor.kind is Kind.TRAINING and (spec.kind is Kind.TRAINING or spec.kind.is_scores)
        created = _read_provenance(store.get_marker(spec, path)).get("time") if is_derived else None
        if created and directory.exists():
            trained = _read_provenance(directory / COST_FILE).get("time")
            if created < trained if trained else not (directory / WEIGHTS_FILE).exists():
                return f"'{ancestor.name}' was trained again"
    problem = None
    with suppress(OtterError, FileNotFoundError):  # unfinished data is checked by the jobs that finish it
        if spec.kind is Kind.FRAMES:
            problem = check_frames(path)
        elif spec.kind is Kind.SPLIT:
            problem = check_split(_find_unstamped(store, spec.inputs[0]), path, jump_factor)
    return problem and f"The data that 0.2.0 prepared is wrong: {problem}"


def _add_checksums(spec: ArtifactSpec, path: Path) -> None:
    is_finished_run = spec.kind.marker_name == COST_FILE and (path / COST_FILE).exists()
    if (is_finished_run or spec.kind.is_scores) and not checksums.read_checksums(path):
        files = [file for pattern in ("*.csv", "*.npz", "*.safetensors") for file in path.glob(pattern)]
        truncated = [f for f in files if f.suffix == ".csv" and not f.read_bytes().endswith(b"\n")]
        if truncated or not all(zipfile.is_zipfile(file) for file in files if file.suffix == ".npz"):
            (path / checksums.CORRUPTION_MARKER).touch()
        checksums.write_checksums(path, files)


def _adopt_public_copies(store: ArtifactStore) -> None:
    """0.2.0 had no ledger, and published weights as hard links, through which `cp` overwrites originals."""
    roots = {store.root, store.data_root, *Path("results").glob("*/store")}
    originals: dict[str, list[Path]] = {}
    for path in (path for root in roots for path in root.glob("*/*/*") if path.is_file()):
        if not any(path.with_name(name).exists() for name in (STAMP_FILE, checksums.CHECKSUMS_FILE)):
            originals.setdefault(path.name, []).append(path)
    for copy in (copy for copy in list(list_public_files(store.results, True)) if copy.is_file()):
        row = copy.parent.name if copy.parent.parent.name in ("runs", "scores") else None
        matches = (p for p in originals.get(copy.name, ()) if row in (None, p.parent.name.rpartition("-")[0]))
        if checksums.compute_checksum(copy) in map(checksums.compute_checksum, matches):
            record_copy(copy, copy)
            if copy.stat().st_nlink > 1:
                copy_file(copy, copy)
    (reports := store.get_parent_directory(Kind.REPORT)).mkdir(parents=True, exist_ok=True)
    for path in store.root.glob("exhibits/*"):  # so that `otter clean` finds them
        path.rename(reports / f"{path.name}.replaced-{compute_digest(path.name)}")
