"""Record the digests under which earlier releases stored what today has another digest."""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from otter.artifacts.inputs import TEST_SPLITS, TRAINING_SPLITS, Aliases, Inputs, WeatherInput
from otter.artifacts.migration.manifests import STAMP_FILE, list_unmigrated
from otter.artifacts.spec import Kind
from otter.artifacts.store import DIRECTORY_NAME, ArtifactStore
from otter.config.record import compute_digest
from otter.config.report import QUANTILES
from otter.config.schema import Config
from otter.data.io.digests import compute_file_digest, list_store_files
from otter.data.io.files import ZARR_MARKERS
from otter.runtime.files import read_record

# Above these sizes, 0.2.0 identified the weather by samples. It always did so for The Well.
MAX_HASHED_BYTES, MAX_ZARR_FILES = 8 * 10**9, 20_000
SAMPLE_COUNT, SAMPLE_BYTES = 32, 4096
# The content digest of some files, the fingerprint that a bundle expects, the files, and 0.2.0's digest.
SampledInput = tuple[str, str | None, list[Path], Callable[[], str | None]]


def migrate_aliases(store: ArtifactStore, config: Config, inputs: Inputs) -> None:
    before = Aliases.read(store)
    digests, file_names = dict(before.digests), dict(before.file_names)
    if (path := store.root / "sampled_names.json").exists():
        digests |= read_record(path, 1)["names"]
    # Up to 0.3.0 ensembles had no Brier score, and their keys no quantiles.
    keys = {
        DIRECTORY_NAME.findall(d.name)[0][0] for d in list_unmigrated(store, Kind.SCORES, Kind.SCORE_PARTS)
    }
    digests |= {brier: key for key in keys if (brier := compute_digest(key, QUANTILES)) not in keys}
    # Sampled files are taken as unchanged if none is newer than what 0.2.0 made.
    directories = list_unmigrated(store, Kind.FRAMES, Kind.TRAJECTORIES, Kind.TRAINING)
    records = [d / name for d in directories for name in ("layout.json", "trajectories.json", "cost.json")]
    times = [
        path.stat().st_mtime for path in records if path.exists() and not path.with_name(STAMP_FILE).exists()
    ]
    for content, expected, files, sample in _list_sampled_inputs(config, inputs):
        if content in digests or expected == content:
            continue
        is_candidate = expected or (times and max(file.stat().st_mtime for file in files) <= max(times))
        if (
            is_candidate
            and (old := sample())
            and (old == expected if expected else old not in digests.values())
        ):
            digests[content] = old
    if (content := inputs.weather.content or "") in digests.keys() - file_names.keys():
        file_names[content] = _sample_names(inputs.weather)
    if (after := Aliases(digests=digests, file_names=file_names)) != before:
        after.write(store)


def _list_sampled_inputs(config: Config, inputs: Inputs) -> Iterator[SampledInput]:
    def sample_weather() -> str | None:
        return compute_digest(sorted(names.values())) if (names := _sample_names(inputs.weather)) else None

    if inputs.weather.content:
        yield inputs.weather.content, config.dataset.fingerprint, inputs.weather.files, sample_weather
    for name, task in inputs.tasks.items():
        expected = (config.tasks[name].fingerprint or "").partition("+")[::2]
        for content, fingerprint, splits in zip(
            task.contents or (), expected, (TRAINING_SPLITS, TEST_SPLITS)
        ):
            groups = [task.files[split] for split in splits]
            yield (
                content,
                fingerprint,
                [f for group in groups for f in group],
                partial(_sample_groups, groups),
            )


def _sample_groups(groups: list[list[Path]]) -> str:
    return compute_digest(*(list(map(_sample_file, group)) for group in groups))


def _sample_file(path: Path) -> str:
    if (size := path.stat().st_size) <= SAMPLE_COUNT * SAMPLE_BYTES:
        return compute_file_digest(path)
    with path.open("rb", buffering=0) as file:
        offsets = (index * (size - SAMPLE_BYTES) // (SAMPLE_COUNT - 1) for index in range(SAMPLE_COUNT))
        samples = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in offsets)
    return f"{size}-{hashlib.sha256(samples).hexdigest()}"


def _sample_names(weather: WeatherInput) -> dict[str, str]:
    """Map each input's content name to the name that 0.2.0 gave it. It is empty if they are the same."""
    members = {name: list_store_files(Path(path)) for name, path in weather.names.items()}
    patterns = (*ZARR_MARKERS, "*/.zarray", "*/.zattrs", "*/zarr.json", "*time/**/*")
    large = {
        name: sorted(
            f for pattern in patterns for f in Path(weather.names[name]).glob(pattern) if f.is_file()
        )
        for name, files in members.items()
        if len(files) > MAX_ZARR_FILES
    }
    sizes = {name: sum(file.stat().st_size for file in files) for name, files in (members | large).items()}
    digest_file = (
        compute_file_digest if (is_small := sum(sizes.values()) <= MAX_HASHED_BYTES) else _sample_file
    )
    names = {}
    for name, files in (members | large).items() if large or not is_small else ():
        entries = [(str(file.relative_to(weather.names[name])), digest_file(file)) for file in files]
        names[name] = f"{compute_digest(entries)}-{sizes[name]}"
    return names
