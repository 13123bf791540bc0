"""The size of each task's data, from what is prepared or else from the settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Self

from otter.config import tasks
from otter.config.dataset import DatasetSettings, parse_grid_size
from otter.config.record import Period
from otter.config.report import ScoringProtocol
from otter.config.run import RunConfig
from otter.config.tasks import SPLIT_DIRECTORIES, TRAJECTORIES_PER_FILE, WEATHER, TaskSettings
from otter.config.variables import VARIABLES
from otter.core.task import Task
from otter.data.opening import open_dataset
from otter.experiment.specs import MIN_HISTORY
from otter.experiment.variants import REHEARSAL_FRAMES
from otter.experiment.windows import Span
from otter.pipeline.plan import Plan
from otter.runtime.files import read_record


class Fields(NamedTuple):
    shape: tuple[int, int]
    channel_count: int
    static_count: int

    @classmethod
    def from_task(cls, task: Task) -> Self:
        return cls(task.shape, len(task.channels), len(task.statics))


@dataclass(frozen=True)
class WeatherSize:
    fields: Fields
    step_hours: int
    frame_count: int
    train: Period
    test: Period

    @classmethod
    def from_spans(cls, task: Task, frame_count: int, spans: Mapping[str, Span]) -> Self:
        train, test = (Period(first=spans[name][0], last=spans[name][1]) for name in ("train", "test"))
        return cls(Fields.from_task(task), task.step_hours, frame_count, train, test)

    @property
    def bytes(self) -> int:
        return 4 * self.frame_count * self.fields.channel_count * math.prod(self.fields.shape)

    def count_windows(self, run: RunConfig) -> int:
        return _count_steps(self.train, self.step_hours, run.training.period)

    def count_forecast_steps(self, scoring: ScoringProtocol, lead_hours: int) -> int:
        starts = _count_steps(self.test, self.step_hours)
        if scoring.start_hours:
            starts = min(starts, _count_steps(self.test, 24) * len(scoring.start_hours))
        return min(starts, scoring.most_starts or starts) * lead_hours // self.step_hours


@dataclass(frozen=True)
class TrajectorySize:
    fields: Fields
    frame_count: int  # of each trajectory
    counts: dict[str, int]  # of trajectories, by split
    settings: TaskSettings

    @property
    def bytes(self) -> int:
        field_count = self.frame_count * self.fields.channel_count + self.fields.static_count
        return 4 * sum(self.counts.values()) * field_count * math.prod(self.fields.shape)

    @property
    def file_bytes(self) -> int:
        return self.bytes * TRAJECTORIES_PER_FILE // sum(self.counts.values())

    def count_windows(self, run: RunConfig) -> int:
        window_length = run.model.history + run.training.rollout[1]
        return max(1, self.counts["train"] * (self.frame_count - window_length + 1))

    def count_forecast_steps(self, scoring: ScoringProtocol, lead_hours: int) -> int:
        count, windows = self.counts["test"], self.frame_count - MIN_HISTORY
        paper_steps = max(0, self.frame_count - (self.settings.rollout_start or self.frame_count))
        steps = windows + min(windows, tasks.ROLLOUT_STEPS) + paper_steps
        return min(count, self.settings.scored_trajectories or count) * steps


DataSizes = dict[str, WeatherSize | TrajectorySize]  # by task


def measure_data_sizes(plan: Plan) -> DataSizes:
    """Return the size of each task, unless only the user's unread files can tell."""
    sizes = {WEATHER: _measure_weather(plan), **{t: _measure_task(plan, t) for t in plan.experiment.tasks}}
    return {task: size for task, size in sizes.items() if size}


def get_configured_fields(settings: DatasetSettings) -> Fields | None:
    if not (settings.grid and settings.variables):
        return None
    level_count, (columns, rows) = len(settings.levels or ()), parse_grid_size(settings.grid)
    channel_count = sum(level_count if VARIABLES[name].kind == "upper" else 1 for name in settings.variables)
    return Fields((rows, columns), channel_count, len(settings.statics or ()))


def _measure_weather(plan: Plan) -> WeatherSize | None:
    if (path := plan.get_dataset_path(WEATHER)).exists():
        dataset = open_dataset(path)
        spans = {name: (period.first, period.last) for name, period in dataset.timeline.periods.items()}
        return WeatherSize.from_spans(dataset.task, len(dataset.times), spans)
    settings = plan.experiment.user_config.dataset
    fields = get_configured_fields(settings)
    if not (fields and settings.step_hours and settings.period and settings.split):
        return None
    frame_count = _count_steps(settings.period, settings.step_hours)
    if settings.subperiods:
        step = timedelta(hours=settings.step_hours)
        times = (settings.period.first + index * step for index in range(frame_count + 1))
        frame_count = sum(any(p.first <= time <= p.last for p in settings.subperiods) for time in times)
    frame_count = min(REHEARSAL_FRAMES, frame_count) if plan.experiment.is_rehearsal else frame_count
    return WeatherSize(fields, settings.step_hours, frame_count, settings.split.train, settings.split.test)


def _measure_task(plan: Plan, name: str) -> TrajectorySize | None:
    settings, source = plan.config.tasks[name], plan.inputs.tasks[name]
    if (path := plan.get_dataset_path(name)).exists():
        files = (record := read_record(path, 1))["trajectory_files"]
        counts = {s: sum(f["trajectories"] for f in files if f["split"] == s) for s in SPLIT_DIRECTORIES}
        fields, frame_count = Fields.from_task(Task.model_validate(record["task"])), files[0]["frames"]
        return TrajectorySize(fields, frame_count, counts, settings)
    if not (release := tasks.RELEASES.get(settings.dataset)):
        return None
    cells, frame_count = tasks.CELLS, release.frames
    counts = {
        s: TRAJECTORIES_PER_FILE * len(source.files.get(s, release.chunks[s])) for s in SPLIT_DIRECTORIES
    }
    if not source.directory and (simulation := settings.simulation):
        cells, frame_count = simulation.cells, simulation.frames or frame_count
        counts = dict(zip(SPLIT_DIRECTORIES, simulation.trajectories))
    elif plan.locate_task(name) != source:  # a rehearsal's sample
        counts = dict.fromkeys(SPLIT_DIRECTORIES, 1)
    fields = Fields((cells, cells), tasks.CHANNELS, tasks.STATICS)
    return TrajectorySize(fields, frame_count, counts, settings)


def _count_steps(period: Period, hours: int, within: Period | None = None) -> int:
    first, last = max(period.first, (within or period).first), min(period.last, (within or period).last)
    return max(1, round((last - first) / timedelta(hours=hours)))
