"""Locate the inputs that a config names, and identify local ones by their content."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import Field

from otter.artifacts.store import ArtifactStore
from otter.config.record import Record, compute_digest
from otter.config.run import RunConfig
from otter.config.schema import Config, Weights
from otter.config.tasks import RELEASES, SPLIT_DIRECTORIES, TaskSettings
from otter.data.io.digests import compute_file_digest, compute_file_digests, identify_files, identify_forecast
from otter.data.io.files import is_url
from otter.data.well.layout import list_split_files
from otter.experiment.specs import Experiment
from otter.reporting.catalogue import PUBLISHED, REPORTED
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, redact_credentials, write_record
from otter.runtime.source import Source
from otter.weights.layout import locate_network, read_settings
from otter.weights.source import identify_weights, is_on_hub, locate_model

ABSENT = "the files of this bundle: give them with --config data=PATH"
DATA_DIGESTS, WEIGHT_DIGESTS, FORECAST_DIGESTS = "contents.json", "weights.json", "forecasts.json"
TRAINING_SPLITS, TEST_SPLITS = ("train", "validation"), ("test",)


@dataclass(frozen=True)
class WeatherInput:
    location: str | None  # None for the simulation
    content: str | None = None  # the digest of local files
    names: dict[str, str] = field(default_factory=dict)  # their paths by content name
    files: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class TaskInput:
    """A data set in The Well's format. With no `directory`, it is simulated."""

    directory: Path | None = None  # has data/{train,valid,test}
    files: dict[str, list[Path]] = field(default_factory=dict)  # by split
    url: str | None = None  # of `directory`, if it is downloaded
    contents: tuple[str, str] | None = None  # the digests of local training files and test files


@dataclass(frozen=True)
class Inputs:
    weather: WeatherInput
    tasks: Mapping[str, TaskInput]
    weights: Mapping[str, str]  # the fingerprint of each imported run
    forecasts: Mapping[str, str]  # likewise, of each row of `forecasts`
    forecast_errors: Mapping[str, str]  # missing forecasts stop only the targets that need them
    rivals: list[str]


class Aliases(Record):
    """The digests under which the store has content that today has another digest."""

    digests: dict[str, str] = Field(default={})
    file_names: dict[str, dict[str, str]] = Field(default={})  # `DataSource.aliases`, by content digest

    @classmethod
    def read(cls, store: ArtifactStore) -> Self:
        return cls(**read_record(path, 1)) if (path := store.root / "aliases.json").exists() else cls()

    def write(self, store: ArtifactStore) -> None:
        write_record(store.root / "aliases.json", 1, self.model_dump())


def read_imported_config(weights: Weights, row_config: RunConfig) -> RunConfig:
    """Return the settings in local `weights`. `row_config` represents those that cannot be opened now."""
    if weights.fingerprint or is_on_hub(weights.source):
        return row_config
    files = [network.file] if (network := row_config.model.network) and network.file else []
    return locate_network(read_settings(locate_model(weights.source)), files, weights.source)


def list_unverifiable_sources(experiment: Experiment) -> list[Source]:
    """Return the network's source in each local weights file of a row that has no reference output."""
    named = (run.weights for run in experiment.runs.values() if run.weights and not run.weights.fingerprint)
    files = (locate_model(weights.source) for weights in named if not is_on_hub(weights.source))
    records = (file.record for file in files if not file.is_upstream)
    return [Source(**record.get("source", {})) for record in records if "reference_output" not in record]


def identify_inputs(experiment: Experiment, store: ArtifactStore) -> Inputs:
    config, weights, forecasts, errors = experiment.config, {}, {}, {}
    weather = _identify_weather(config, store.data_root / DATA_DIGESTS)
    tasks = {name: _identify_task(f"tasks.{name}", config.tasks[name], store) for name in experiment.tasks}
    for name, source in ((name, run.weights) for name, run in experiment.runs.items() if run.weights):
        try:
            weights[name] = source.fingerprint or identify_weights(source, store.root / WEIGHT_DIGESTS)
        except OtterError as error:
            raise OtterError(f"runs.{name}.weights: {error}") from None
    for name, row in ((name, system.stored) for name, system in experiment.systems.items() if system.stored):
        try:
            forecasts[name] = row.fingerprint or identify_forecast(row.path, store.root / FORECAST_DIGESTS)
        except OtterError as error:
            forecasts[name], errors[name] = "none", str(error)
    rivals = _identify_rivals(config.report.rivals) if config.report.rivals else []
    return Inputs(weather, tasks, weights, forecasts, errors, rivals)


def list_rival_files(path: Path) -> list[Path]:
    return sorted(path.glob("*_vs_*.nc")) if path.is_dir() else [path]


def list_published_files() -> list[Path]:
    return sorted((REPORTED.parent / PUBLISHED).glob("*.csv"))


def _identify_rivals(source: str) -> list[str]:
    if source == PUBLISHED:
        return list(map(compute_file_digest, list_published_files()))
    if is_url(source):
        return [redact_credentials(source)]
    if not (path := Path(source).expanduser()).exists():
        raise OtterError(f"report.rivals: {source} does not exist. Give a CSV file, a directory or null.")
    return [file.name + compute_file_digest(file) for file in list_rival_files(path)]


def _identify_weather(config: Config, cache: Path) -> WeatherInput:
    if config.dataset.fingerprint and not config.data:
        return WeatherInput(ABSENT)
    sources = {name: url for name, url in config.dataset.sources.items() if url}
    if config.source is not None and config.source not in sources:
        choices = f"Choose from {', '.join(sources)}." if sources else "Name your files with data=PATH."
        raise OtterError(f"source: the {config.preset} preset has no source '{config.source}'. {choices}")
    if not config.data and config.source is None and config.dataset.simulation:
        return WeatherInput(None)
    if not (config.data or sources):
        raise OtterError(
            f"The {config.preset} preset reads your own files. "
            "Name them with --config data=PATH: a file, directory, glob or URL."
        )
    if is_url(location := config.data or sources[config.source or next(iter(sources))]):
        return WeatherInput(location)
    names, files = identify_files(location, cache)
    return WeatherInput(location, compute_digest(list(names)), names, files)


def _identify_task(location: str, settings: TaskSettings, store: ArtifactStore) -> TaskInput:
    source, dataset, parent = settings.source, settings.dataset, store.data_root / "well"
    if source and not is_url(source):
        directory = _find_task_directory(Path(source.removeprefix("file://")).expanduser(), dataset, location)
        files = list_split_files(directory)
        contents = _digest_task_files(files, directory, location, store.data_root / DATA_DIGESTS)
        return TaskInput(directory, files, contents=contents)
    if settings.fingerprint:
        return TaskInput(parent / "absent" / dataset)
    if dataset not in RELEASES:
        raise OtterError(
            f"{location}.dataset: '{dataset}' can only be read from a directory, named as {location}.source. "
            f"These can also be downloaded or simulated: {', '.join(RELEASES)}."
        )
    if not source:
        if not settings.simulation:
            raise OtterError(f"{location}.source: name a directory or URL, or set {location}.simulation.")
        return TaskInput()
    if not re.match("https?://", source):
        raise OtterError(f"{location}.source: give a directory, or a URL that begins with https://.")
    url = f"{source.rstrip('/').removesuffix(f'/{dataset}')}/{dataset}"
    directory = parent / f"download-{compute_digest(url, settings.revision)}" / dataset
    files = {
        split: sorted(
            directory / "data" / SPLIT_DIRECTORIES[split] / f"{dataset}_chunk_{k}.hdf5" for k in chunks
        )
        for split, chunks in RELEASES[dataset].chunks.items()
    }
    return TaskInput(directory, files, url)


def _find_task_directory(source: Path, dataset: str, location: str) -> Path:
    """`source` may be any directory from the base of The Well's downloader down to the data set's `data`."""
    source = source.resolve()
    innermost = source.parent if source.name == "data" and (source / "train").is_dir() else source
    for directory in (source / "datasets" / dataset, source / dataset, innermost):
        if (directory / "data" / "train").is_dir():
            if (name := directory.name) != dataset and name in RELEASES:
                raise OtterError(f"{location}.source holds {name}. Set {location}.dataset to that name.")
            return directory
    raise OtterError(f"{location}.source: there is no {dataset}/data/train in {source}.")


def _digest_task_files(
    files: dict[str, list[Path]], directory: Path, location: str, cache: Path
) -> tuple[str, str]:
    digests = compute_file_digests((path for paths in files.values() for path in paths), cache)
    first_seen: dict[str, tuple[str, Path]] = {}
    for split, paths in files.items():
        if not paths:
            empty = directory / "data" / SPLIT_DIRECTORIES[split]
            raise OtterError(f"{location}.source: {empty} holds no .hdf5 file.")
        for path in paths:
            if (other := first_seen.setdefault(digests[path], (split, path)))[0] != split:
                raise OtterError(
                    f"{location}.source: {other[1]} and {path} are the same. Keep it in one split."
                )
    by_split = {split: [digests[path] for path in paths] for split, paths in files.items()}
    return compute_digest(*map(by_split.get, TRAINING_SPLITS)), compute_digest(
        *map(by_split.get, TEST_SPLITS)
    )
