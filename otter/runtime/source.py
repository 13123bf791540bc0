"""The identity of each stage's source code, and the edits that the user has accepted with `otter keep`.

`stages.json` ships the digest of each module and a version for each stage. Unedited source is identified by
that version, which an upgrade keeps if it computes the same. Edited source is also identified by its edits.
"""

import hashlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from otter.runtime.files import read_record, write_record
from otter.runtime.syntax import scan_package

INITIAL_VERSION = "1"
LOCK_PATH = Path(__file__).with_name("stages.json")
KEPT_PATH = Path("results") / "kept.json"
# A stage's source is these files or directories of the package, and all that they import.
# The imports of those under cli/ and pipeline/ are not followed: they only pass parameters to many stages.
STAGES = {
    "atmosphere": ["data/synthetic/atmosphere.py", "cli/data_jobs.py"],
    "speedy": ["data/synthetic/speedy.py", "cli/data_jobs.py"],
    "waves": ["data/synthetic/acoustics.py", "cli/data_jobs.py"],
    "regridding": ["data/prepare/frames.py", "cli/data_jobs.py"],
    "statistics": ["data/prepare/summary.py", "data/weather.py", "cli/data_jobs.py"],
    "trajectories": ["data/well/trajectories.py", "data/well/sample.py", "cli/data_jobs.py"],
    "network": ["model/forecaster.py"],
    "training": ["training/job.py", "cli/training_jobs.py"],
    "selection": ["training/selection.py", "cli/training_jobs.py"],
    "importing": ["inference/importing.py"],
    "scoring": ["evaluation/weatherbench.py", "cli/scoring_jobs.py", "pipeline/score_job.py"],
    "stored_scoring": ["evaluation/external.py", "cli/scoring_jobs.py", "pipeline/score_job.py"],
    "vrmse": ["evaluation/vrmse.py", "cli/scoring_jobs.py", "pipeline/score_job.py"],
    "merging": ["evaluation/score_directory.py", "cli/scoring_jobs.py"],
    "export": ["evaluation/export.py"],
    "cases": ["evaluation/cases.py"],
    "crosscheck": ["evaluation/crosscheck.py"],
    "rivals": ["reporting/rivals.py", "cli/report_jobs.py"],
    "drawing": [
        "reporting/draw.py",
        "reporting/document.py",
        "reporting/tables/",
        "reporting/figures/",
        "cli/report_jobs.py",
    ],
}
# These compute no result. The first three only deliver settings, which are part of each artifact's key.
EXEMPT = ("otter/config/load.py", "otter/config/schema.py", "otter/core/jobs.py", "otter/runtime/")


@dataclass(frozen=True)
class Source:
    version: str = INITIAL_VERSION
    edits: dict[str, str] = field(default_factory=dict)  # the digest of each file that is not as shipped

    @property
    def identity(self) -> str:
        text = json.dumps([self.version, self.edits], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16] if self.edits else self.version

    def list_changed_files(self, other: "Source") -> list[str]:
        """Return the files whose edits differ in `other`. Other versions' files are not known."""
        files = sorted({name for name, _ in self.edits.items() ^ other.edits.items()})
        return files + ["the source of another version"] * (self.version != other.version)


def list_stage_files(stage: str) -> list[str]:
    modules, entries = scan_package(), tuple(f"otter/{entry}" for entry in STAGES[stage])
    files, pending = set(), [name for name in modules if name.startswith(entries)]
    while pending:
        if (name := pending.pop()) in modules and name not in files and not name.startswith(EXEMPT):
            files.add(name)
            imports = () if name.startswith(("otter/cli/", "otter/pipeline/")) else modules[name][1]
            for parts in (imported.split(".") for imported in imports if imported.startswith("otter.")):
                prefixes = ("/".join(parts[:end]) for end in range(2, len(parts) + 1))
                pending += (prefix + suffix for prefix in prefixes for suffix in (".py", "/__init__.py"))
    return sorted(files)


@cache
def get_source(stage: str) -> Source:
    lock, modules = read_record(LOCK_PATH, 1), scan_package()
    digests = {name: modules[name][0] for name in list_stage_files(stage)}
    edits = {name: digest for name, digest in digests.items() if lock["files"].get(name) != digest}
    return Source(lock["versions"].get(stage, INITIAL_VERSION), edits)


def write_lock(unchanged_stages: Collection[str]) -> None:
    """Ship the present source. Each edited stage gets a new version, unless it is in `unchanged_stages`."""
    sources = {stage: get_source(stage) for stage in STAGES}
    versions = {name: s.version if name in unchanged_stages else s.identity for name, s in sources.items()}
    files = sorted({name for stage in STAGES for name in list_stage_files(stage)})
    write_record(LOCK_PATH, 1, {"versions": versions, "files": {n: scan_package()[n][0] for n in files}})


def _read_kept() -> dict[str, list[list[str]]]:
    """Return, for each stage, the groups of identities that are declared to compute the same."""
    return read_record(KEPT_PATH, 1)["stages"] if KEPT_PATH.exists() else {}


def is_kept(stage: str, recorded: Source, current: Source) -> bool:
    return any({recorded.identity, current.identity} <= {*group} for group in _read_kept().get(stage, ()))


def is_equivalent(stage: str, recorded: Source, current: Source) -> bool:
    return recorded.identity == current.identity or is_kept(stage, recorded, current)


def declare_equivalent(declarations: Iterable[tuple[str, Source, Source]]) -> None:
    """Record, for this working directory, that each stage computes the same with both its sources."""
    kept = _read_kept()
    for stage, *sources in declarations:
        identities, groups = {source.identity for source in sources}, kept.get(stage, [])
        merged = identities.union(*(group for group in groups if identities & {*group}))
        kept[stage] = [group for group in groups if not identities & {*group}] + [sorted(merged)]
    write_record(KEPT_PATH, 1, {"stages": kept})
