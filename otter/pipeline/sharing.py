"""Group the requested systems that have runs in common, so that one job forecasts each member once.

A system's scores are the same alone or in a group, so groups are no part of any key. For each part, the
first system of a group that lacks it is the host: its job also writes that part for the others.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from pydantic import TypeAdapter

from otter.artifacts.spec import ArtifactSpec, Kind
from otter.core.jobs import SharedPart
from otter.pipeline.plan import Plan
from otter.pipeline.score_job import build_score_job
from otter.runtime.files import write_atomically


def get_shared_parts_path(part_directory: str | Path) -> Path:
    """Return the file that tells the job of `part_directory` which other parts to write."""
    return Path(part_directory).with_name(f".{Path(part_directory).name}.shared.json")


class SharedScoring:
    def __init__(self, plan: Plan, requested: Collection[ArtifactSpec]) -> None:
        """`requested` has the scores that may share their forecasts."""
        self.plan = plan
        self._guests: dict[Path, dict[str, Path]] = {}  # by the host's part: each other system's part
        for group in _group_systems(plan, requested):
            for parts in zip(*map(plan.list_score_parts, group)):
                missing = [(name, part) for name, part in zip(group, parts) if not part.exists()]
                self._guests |= {missing[0][1]: dict(missing[1:])} if missing else {}
        self._hosts = {part: host for host, guests in self._guests.items() for part in guests.values()}

    def get_host(self, part: Path) -> Path:
        """Return the marker of the job that writes the marker `part`."""
        return self._hosts.get(part, part)

    def get_guests(self, part: Path) -> dict[str, Path]:
        """Return, by system, the other markers that the job of the marker `part` writes."""
        return self._guests.get(part, {})

    def write_shared_parts(self, outputs: Iterable[Path]) -> None:
        """Replace the list of each scoring job among `outputs`, since an earlier one may be outdated."""
        for part in (path for path in outputs if Kind.SCORE_PARTS.subdirectory in path.parts[-4:-3]):
            guests = self.get_guests(part).items()
            parts = [SharedPart(job=build_score_job(self.plan, n), directory=p.parent) for n, p in guests]
            with write_atomically(get_shared_parts_path(part.parent)) as temporary_path:
                temporary_path.write_bytes(TypeAdapter(list[SharedPart]).dump_json(parts))


def _group_systems(plan: Plan, requested: Collection[ArtifactSpec]) -> list[list[str]]:
    """Return the unscored weather systems that runs connect, if they ask for the same device."""
    runs_by_system, groups = {}, defaultdict[object, list[list[str]]](list)
    for scores in dict.fromkeys(plan.artifacts.scores.values()):
        system = plan.experiment.systems[name := plan.get_system_name(scores)]
        if scores.kind is not Kind.SCORES or scores not in requested or plan.store.is_complete(scores):
            continue
        runs = {plan.artifacts.runs[trial.name] for run in system.runs for trial in run.trials or [run]}
        if runs:
            runs_by_system[name], site = runs, groups[system.runs[0].machine, system.runs[0].cluster]
            joined = [g for g in site if any(runs & runs_by_system[other] for other in g)]
            site[:] = [*(g for g in site if g not in joined), [*(n for g in joined for n in g), name]]
    return [group for site in groups.values() for group in site if len(group) > 1]
