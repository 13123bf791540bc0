"""The key and the inputs of every artifact. A changed key orphans users' results, so a test pins them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from otter.artifacts.inputs import ABSENT, Inputs, TaskInput, WeatherInput, list_published_files
from otter.artifacts.spec import ArtifactSpec, Kind
from otter.artifacts.streams import assign_streams, choose_distinct_streams
from otter.config.dataset import DatasetSettings, Selection
from otter.config.forecasts import ForecastFiles
from otter.config.record import Record, compute_digest
from otter.config.report import QUANTILES, ScoringProtocol
from otter.config.tasks import WEATHER, TaskSettings
from otter.core.jobs import WellProtocol
from otter.data.io.digests import compute_file_digest
from otter.data.io.files import is_url
from otter.experiment.specs import Experiment, RunSpec, SystemSpec
from otter.reporting.catalogue import REPORTED
from otter.runtime.errors import OtterError
from otter.runtime.files import redact_credentials
from otter.runtime.source import Source

DigestAliases = Mapping[str, str]  # from a computed digest to the one under which the store has that content


@dataclass(frozen=True)
class DatasetArtifacts:
    dataset: ArtifactSpec  # the split of the weather, or a task's index
    key: str  # of all that training and scoring read
    training_key: str  # the same without the test split
    origin: str  # of the raw data
    fingerprint: str | None  # replaces, in a bundle, local files or a URL with credentials


@dataclass(frozen=True)
class SystemArtifacts:
    parts: ArtifactSpec
    scores: ArtifactSpec
    protocol: ScoringProtocol | WellProtocol
    quantiles: tuple[float, ...] = ()  # of the Brier score
    omits_brier: bool = False  # whether its stored scores lack the default Brier score
    streams: tuple[int, ...] = ()  # as in `ScoreJob`
    trial_streams: tuple[int, ...] = ()  # of the trials, if the system is a selection


class Artifacts:
    """The specs of an experiment's artifacts, except its reports."""

    def __init__(
        self, experiment: Experiment, inputs: Inputs, aliases: DigestAliases, on_cluster: bool
    ) -> None:
        self._experiment, self._inputs, self._aliases = experiment, inputs, aliases
        config, weather = (
            experiment.config,
            _build_weather(experiment.config.dataset, inputs.weather, aliases),
        )
        self.datasets = {WEATHER: weather}
        self.datasets |= {
            n: _build_task(n, config.tasks[n], task, aliases) for n, task in inputs.tasks.items()
        }
        self.split, (self.frames,) = weather.dataset, weather.dataset.inputs
        key = compute_digest(weather.key, "climatology_std")
        self.deviation = ArtifactSpec(Kind.DEVIATION, "deviation", key, ("statistics",), (self.split,))
        self.runs: dict[str, ArtifactSpec] = {}
        for name, run in experiment.runs.items():
            self.runs[name] = self._build_run(run, on_cluster)
        self._streams = assign_streams(experiment, self.runs)
        self.systems = {name: self._build_system(name) for name in experiment.systems}
        self.scores = {name: system.scores for name, system in self.systems.items()}
        self.exports = {
            name: self._derive_spec(name, Kind.EXPORT) for name in experiment.list_systems(WEATHER)
        }
        mapped = (name for report in experiment.figures.values() for name in report.cases)
        self.cases = {name: self._derive_spec(name, Kind.CASES) for name in dict.fromkeys(mapped)}
        checked, report = experiment.crosschecked_system, config.report
        self.crosscheck = self._derive_spec(checked, Kind.CROSSCHECK) if checked else None
        key = compute_digest(inputs.rivals, report.rivals_grid, report.rivals_year, config.scoring.headline)
        self.rivals = ArtifactSpec(Kind.RIVALS, "rivals", key, ("rivals",)) if report.rivals else None

    def __iter__(self) -> Iterator[ArtifactSpec]:
        """Yield each artifact after its inputs. Of specs with one key, the first names the directory."""
        specs = [data.dataset for data in self.datasets.values()] + [*self.runs.values(), self.deviation]
        specs += [
            *self.scores.values(),
            *self.exports.values(),
            *self.cases.values(),
            *filter(None, [self.crosscheck, self.rivals]),
        ]
        return iter(dict.fromkeys(ancestor for spec in specs for ancestor in (*spec.ancestors, spec)))

    def _build_run(self, run: RunSpec, on_cluster: bool) -> ArtifactSpec:
        if run.weights:
            return ArtifactSpec(
                Kind.TRAINING, run.name, self._inputs.weights[run.name], ("network", "importing")
            )
        if trials := tuple(self.runs[trial.name] for trial in run.trials):
            key = compute_digest([trial.key for trial in trials])
            return ArtifactSpec(Kind.SELECTION, run.name, key, ("selection",), trials)
        data, parent = self.datasets[run.task], run.parent and self.runs[run.parent.name]
        settings = run.config if run.model_changes is None else [run.config.training, run.model_changes]
        # A rehearsal also tests the resources, so other resources need another one.
        resources = [run.machine, run.cluster, on_cluster] * self._experiment.is_rehearsal
        key = compute_digest(settings, parent and parent.key, data.training_key, *resources)
        inputs = (data.dataset, parent) if parent else (data.dataset,)
        return ArtifactSpec(Kind.TRAINING, run.name, key, ("network", "training"), inputs)

    def _build_system(self, name: str) -> SystemArtifacts:
        config, system = self._experiment.config, self._experiment.systems[name]
        scoring, data, history = (
            config.scoring,
            self.datasets[system.task],
            self._experiment.get_history(system.task),
        )
        runs = [self.runs[run.name] for run in system.runs]
        streams, trial_streams = self._list_streams(system)
        sampling = {"streams": streams, "trial_streams": trial_streams, "lead_hours": system.lead_hours}
        sampling = {key: value for key, value in sampling.items() if value}
        identity: object = compute_digest(
            [run.key for run in runs] or system.name, system.members, *[sampling] * bool(sampling)
        )
        inputs, quantiles, omits_brier = [data.dataset, *runs], tuple[float, ...](), False
        protocol: ScoringProtocol | WellProtocol
        if system.task == WEATHER:
            kind, stage, protocol = Kind.SCORES, "scoring", scoring.extract_section(ScoringProtocol)
            if system.stored:
                stage, files = "stored_scoring", system.stored.extract_section(ForecastFiles)
                identity = files.model_dump(exclude={"path"}) | {"fingerprint": self._inputs.forecasts[name]}
            # A digest ignores the order of a mapping, but the headline's order is that of the panels.
            shared = [data.key, history, protocol, list(scoring.headline)]
            shared += [True] * _reaches_training(config.dataset, scoring.lead_hours)
            key = compute_digest(identity, compute_digest(*shared))
            if (system.stored or system.is_ensemble) and not self._experiment.variant.is_released:
                quantiles = QUANTILES if scoring.brier_quantiles is None else scoring.brier_quantiles
                omits_brier = (
                    scoring.brier_quantiles is None and compute_digest(key, quantiles) in self._aliases
                )
            if quantiles := () if omits_brier else quantiles:
                key, inputs = compute_digest(key, quantiles), [*inputs, self.deviation]
        else:
            kind, stage, task = Kind.TASK_SCORES, "vrmse", config.tasks[system.task]
            seed = scoring.seed if system.members > 1 else 0
            protocol = WellProtocol(
                dataset=task.dataset,
                trajectories=task.scored_trajectories,
                seed=seed,
                rollout_start=task.rollout_start,
            )
            key = compute_digest(
                identity, data.key, history, protocol.trajectories, seed, *filter(None, [task.rollout_start])
            )
        parts = ArtifactSpec(Kind.SCORE_PARTS, name, key, (stage,), tuple(inputs))
        lineage = (self.runs[run.name] for run in system.lineage)
        scores = ArtifactSpec(kind, name, key, ("merging",), (parts, *lineage))
        return SystemArtifacts(parts, scores, protocol, quantiles, omits_brier, streams, trial_streams)

    def _list_streams(self, system: SystemSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the streams of the system's runs, and of a selection's trials. Each is empty by default."""
        streams = choose_distinct_streams([self.runs[run.name] for run in system.runs], self._streams)
        trials = [self._streams.get(self.runs[trial.name], 0) for run in system.runs for trial in run.trials]
        return tuple(streams) * (streams != [*range(len(streams))]), tuple(trials) * any(trials)

    def _derive_spec(self, name: str, kind: Kind) -> ArtifactSpec:
        """Return the export, the cases or the crosscheck of the system `name`. All forecast anew."""
        parts = self.systems[name].parts
        if kind is Kind.CROSSCHECK:
            return ArtifactSpec(kind, name, parts.key, (*parts.stages, "crosscheck"), parts.inputs)
        if kind is Kind.CASES:
            return ArtifactSpec(kind, name, parts.key, (*parts.stages, "cases"), parts.inputs)
        key = compute_digest(parts.key, self._experiment.config.report.export)
        return ArtifactSpec(kind, name, key, (*parts.stages, "export"), parts.inputs)


def build_report_artifact(
    name: str, job: Record, inputs: list[ArtifactSpec], drawing: Source, *extras: str
) -> ArtifactSpec:
    """The `drawing` source is part of the key, so `otter keep` never keeps a table or figure."""
    key = compute_digest(job.model_dump_json(), drawing.identity, _digest_reported_values(), *extras)
    return ArtifactSpec(Kind.REPORT, name, key, (), tuple(inputs))


@cache
def _digest_reported_values() -> str:
    return compute_digest([compute_file_digest(path) for path in (REPORTED, *list_published_files())])


def _reaches_training(dataset: DatasetSettings, lead_hours: int) -> bool:
    """Return True if a forecast from the test period could end in the training period."""
    gap = dataset.split.train.first - dataset.split.test.last if dataset.split else timedelta()
    return timedelta() < gap <= timedelta(hours=lead_hours)


def _match_fingerprint(
    content: str, expected: str | None, aliases: DigestAliases, location: str, key: str
) -> str:
    """Return the store's digest of `content`, which must be `expected` if the setting `key` gives that."""
    if expected and expected not in (content, aliases.get(content)):
        raise OtterError(
            f"'{location}' is not the data that the results here were made from. Give the same files, "
            f"or remove {key} from otter.yaml to start afresh on these."
        )
    return expected or aliases.get(content, content)


def _build_weather(
    settings: DatasetSettings, source: WeatherInput, aliases: DigestAliases
) -> DatasetArtifacts:
    location, fingerprint, stages = source.location, settings.fingerprint, ["regridding"]
    if location is None:
        # The simulation is deleted once it is regridded, so it is no artifact itself.
        stages += [
            "speedy" if settings.simulation and settings.simulation.model == "speedy" else "atmosphere"
        ]
        origin, fingerprint = compute_digest(settings.simulation), None
    elif source.content:
        origin = _match_fingerprint(source.content, fingerprint, aliases, location, "dataset.fingerprint")
        fingerprint = origin
    else:
        origin = str(fingerprint) if location == ABSENT else location.rstrip("/")
    selection = settings.extract_section(Selection)
    frames_key = compute_digest(origin, selection, settings.revision)
    if location and is_url(location):
        # With the frames' key in its fingerprint, a bundle is recognised under any credentials, or none.
        public_key = compute_digest(redact_credentials(origin), selection, settings.revision)
        if fingerprint and fingerprint.startswith(public_key):
            frames_key = fingerprint.removeprefix(public_key)
        fingerprint = None if frames_key == public_key else public_key + frames_key
    periods = (split.train, split.validation) if (split := settings.split) else settings.fractions
    training_key = compute_digest(frames_key, periods, settings.jump_factor)
    key = compute_digest(training_key, split and split.test)
    frames = ArtifactSpec(Kind.FRAMES, "frames", frames_key, tuple(stages))
    dataset = ArtifactSpec(Kind.SPLIT, "split", key, ("statistics",), (frames,))
    return DatasetArtifacts(dataset, key, training_key, origin, fingerprint)


def _build_task(
    name: str, settings: TaskSettings, source: TaskInput, aliases: DigestAliases
) -> DatasetArtifacts:
    """`origin` identifies the training files and, after a plus sign, local test files."""
    inputs, fingerprint = tuple[ArtifactSpec, ...](), settings.fingerprint
    if not source.directory:
        key = compute_digest(settings.dataset, settings.simulation)
        inputs = (ArtifactSpec(Kind.WAVES, "simulation", key, ("waves",), marker_name=settings.dataset),)
        origin = f"simulation-{key}"
    elif source.contents:
        expected, setting = (fingerprint or "").partition("+")[::2], f"tasks.{name}.fingerprint"
        pairs = zip(source.contents, expected)
        origin = fingerprint = "+".join(
            _match_fingerprint(*p, aliases, str(settings.source), setting) for p in pairs
        )
    else:
        origin = fingerprint or source.directory.parent.name
    training_files, _, test_files = origin.partition("+")
    training_key = compute_digest(
        settings.dataset, training_files, sorted(settings.logarithmic), settings.revision
    )
    key = compute_digest(training_key, test_files)
    # The index has the path of local files, so a move makes another index and retrains nothing.
    index_key = compute_digest(key, fingerprint and str(source.directory))
    if source.url and source.url != redact_credentials(source.url):
        fingerprint = origin
    dataset = ArtifactSpec(Kind.TRAJECTORIES, name, index_key, ("trajectories",), inputs)
    return DatasetArtifacts(dataset, key, training_key, origin, fingerprint)
