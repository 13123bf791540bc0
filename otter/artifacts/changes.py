"""The results that a change of the source outdates: their cost, and `otter keep`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from otter.artifacts.spec import ArtifactSpec, Kind
from otter.artifacts.store import ArtifactStore, StaleDirectory, Status
from otter.core.run_directory import COST_FILE, PROGRESS_FILE
from otter.evaluation.layout import METADATA_FILE
from otter.runtime.checksums import MANIFEST_FILE
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record
from otter.runtime.source import STAGES, Source, declare_equivalent, is_equivalent

MAX_DISCARDED_SECONDS = 3600  # of device time that is redone without asking
HISTORY_FILE = "used_sources.json"
VERBS = {"data": "prepared", "runs": "trained", "scores": "scored"}


def describe_stale_results(store: ArtifactStore) -> Iterator[str]:
    """Say why complete results are not used, and which are made again."""
    names: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for spec in (spec for spec in store.specs if spec.kind.category in VERBS and not store.is_complete(spec)):
        for stale in store.list_stale(spec)[-1:]:
            if store.get_marker(spec, stale.path).exists():
                names[stale.reason][VERBS[spec.kind.category]].append(spec.name)
    for reason, groups in names.items():
        yield f"{reason}. The old results stay in the store. As far as a target needs them:"
        yield from (f"  To be {verb} again: {', '.join(group)}" for verb, group in groups.items())


def list_outdated_work(store: ArtifactStore, spec: ArtifactSpec) -> list[StaleDirectory]:
    """Return the non-empty directories of `spec` that a change of the source outdated, until it is redone."""
    if store.is_complete(spec):
        return []
    changed = (stale for stale in store.list_stale(spec) if stale.changed_sources)
    return [stale for stale in changed if any(path.name != MANIFEST_FILE for path in stale.path.iterdir())]


def _read_seconds(path: Path, gpu_count: int = 1) -> float:
    with suppress(OtterError):
        record = read_record(path, 1)
        seconds = record["step"] * record["step_seconds"] if path.name == PROGRESS_FILE else record["seconds"]
        return float(seconds * record.get("devices", gpu_count))
    return 0


def _list_costs(
    store: ArtifactStore, spec: ArtifactSpec, path: Path, gpus: int
) -> Iterator[tuple[str, float]]:
    """Yield the key and the recorded device-seconds of the work that redoing `spec` in `path` repeats."""
    if spec.kind is Kind.TRAINING:
        yield spec.key, _read_seconds(path / COST_FILE) or _read_seconds(path / PROGRESS_FILE, gpus)
    elif spec.kind is Kind.SCORE_PARTS:
        yield spec.key, sum(map(_read_seconds, path.glob(f"*/{METADATA_FILE}")))
    elif spec.kind.is_scores:
        parts, *runs = spec.inputs
        if not store.is_begun(parts):  # otherwise they are only merged again
            yield spec.key, _read_seconds(store.get_marker(spec, path))
        # Without their weights, as in a bundle, the runs are trained again too.
        absent = (run for run in runs if store.get_status(run) is Status.MISSING)
        yield from ((run.key, _read_seconds(path / "runs" / run.name / COST_FILE)) for run in absent)


def describe_costly_change(store: ArtifactStore, gpu_counts: dict[ArtifactSpec, int]) -> str | None:
    """Return the message that stops the workflow, if edits outdate more than MAX_DISCARDED_SECONDS."""
    seconds, files = defaultdict[str, float](float), set[str]()
    for spec, stale in ((s, old) for s in store.specs for old in list_outdated_work(store, s)):
        for key, cost in _list_costs(store, spec, stale.path, gpu_counts.get(spec, 1)):
            seconds[key] = max(seconds[key], cost)  # scores have the key of their parts
        for stage, source in stale.changed_sources.items():
            files.update(source.list_changed_files(store.get_source(stage)))
    if (total := sum(seconds.values())) <= MAX_DISCARDED_SECONDS:
        return None
    return (
        f"Changes to {', '.join(sorted(files))} outdate {total / 3600:,.1f} device-hours of finished work.\n"
        "  If they do not change the results, keep those:   otter keep\n"
        "  To redo the work, add to this command:           --config on_code_change=rerun"
    )


def is_redone_for_change(store: ArtifactStore, outputs: Collection[Path]) -> bool:
    """Return True if a job that writes `outputs` replaces work that a change of the source outdated."""
    return any(list_outdated_work(store, spec) for spec in store.list_containing(outputs))


def _read_history(store: ArtifactStore) -> dict[str, list[str]]:
    return read_record(path, 1)["stages"] if (path := store.root / HISTORY_FILE).exists() else {}


def record_used_sources(store: ArtifactStore) -> None:
    """Put each stage's present identity first among those with which a workflow has used `store`."""
    history = _read_history(store)
    stages = {s: [*dict.fromkeys([store.get_source(s).identity, *history.get(s, ())])] for s in STAGES}
    write_record(store.root / HISTORY_FILE, 1, {"stages": stages})


def keep_results(store: ArtifactStore, network_sources: Iterable[Source] = ()) -> list[str]:
    """Declare that the present source computes what made the outdated results. Return the changed files.

    A store may also hold the results of abandoned edits. So for each stage, only the recorded source that
    differs in the fewest files is accepted, and of those the one used last. `network_sources` are those of
    weights outside the store.
    """
    history, options = _read_history(store), defaultdict[str, list[tuple[tuple[float, ...], Source]]](list)
    specs = (spec for spec in store.specs if spec.kind is not Kind.REPORT)
    for stale in (stale for spec in specs for stale in list_outdated_work(store, spec)):
        for stage, source in stale.changed_sources.items():
            recency = [*history.get(stage, ()), source.identity].index(source.identity)
            age = -stale.manifest.created.timestamp() if stale.manifest else 0
            file_count = len(source.list_changed_files(store.get_source(stage)))
            options[stage].append(((file_count, recency, age), source))
    recorded = [(stage, min(options[stage], key=lambda option: option[0])[1]) for stage in options]
    pairs = (
        (s, old, store.get_source(s)) for s, old in [*recorded, *(("network", n) for n in network_sources)]
    )
    if declarations := [pair for pair in pairs if not is_equivalent(*pair)]:
        declare_equivalent(declarations)
    return sorted({name for _, old, new in declarations for name in old.list_changed_files(new)})
