"""The config of a rehearsal, and those of the targets that score the authors' models."""

from collections.abc import Mapping
from datetime import timedelta

import numpy as np

from otter.config.dataset import DatasetSettings, Dates
from otter.config.load import validate_record
from otter.config.record import Period
from otter.config.report import Listing
from otter.config.run import Length, ModelSettings, RunConfig
from otter.config.schema import Config, Released, RowScoring, RunRow, StageSettings
from otter.evaluation.selection import select_evenly
from otter.experiment.specs import MIN_HISTORY
from otter.experiment.sweeps import replace_training
from otter.reporting.catalogue import DOCUMENT, ReportDefinition
from otter.reporting.paper_items import ALL_FIGURES, ALL_TABLES
from otter.runtime.errors import OtterError

REHEARSAL_FRAMES = 224  # eight weeks at 6 h
REHEARSAL_FRACTIONS = (0.4, 0.2, 0.4)  # the test split holds forecasts of 10 days
REHEARSAL_STEPS, REHEARSAL_CHECKPOINT_STEP = 12, 6
# The first test start needs a history, and prepared data needs training and validation splits.
MARGIN, MINUTE = timedelta(days=2), timedelta(minutes=1)
SAMPLE_MODEL, SAMPLE_START_COUNT, SAMPLE_LEAD_HOURS = "otter", 48, 24


def shorten_config(config: Config) -> Config:
    """Reduce the data, starts and seeds. Models, batches, rollouts, members and resources keep their size."""
    if simulation := config.dataset.simulation:
        simulation = simulation.model_copy(update={"frames": min(simulation.frames, REHEARSAL_FRAMES)})
    dataset = {"split": None, "fractions": REHEARSAL_FRACTIONS, "simulation": simulation, "slices": 1}
    tasks = {}
    for name, task in config.tasks.items():
        waves = task.simulation and task.simulation.model_copy(update={"trajectories": (1, 1, 1)})
        tasks[name] = task.model_copy(update={"simulation": waves})
    changes = {
        "dataset": config.dataset.model_copy(update=dataset),
        "scoring": config.scoring.model_copy(update={"most_starts": max(2, config.scoring.batch), "jobs": 1}),
        "ablations": {n: row and row.model_copy(update={"seeds": 1}) for n, row in config.ablations.items()},
    }
    return config.model_copy(update=changes | {"tasks": tasks, "seeds": 1})


def shorten_run(run: RunConfig, config: Config) -> RunConfig:
    """Reduce `run` to a few steps of its longest rollout. Runs that differ in their schedule become equal."""
    rate, branch = config.training.learning_rate / 10, run.training.noise_branch
    schedule = {"learning_rate": rate, "warmup_steps": 0, "weight_decay": config.training.weight_decay}
    return replace_training(
        run,
        **schedule,
        noise_branch=branch and branch.model_copy(update=schedule),
        length=Length(count=REHEARSAL_STEPS, unit="step"),
        period=None,
        rollout=(run.training.rollout[1],) * 2,
        final_learning_rate=0.0,
        validations=1,
        validation_starts=min(4, run.training.validation_starts),
    )


def restrict_to_released_model(config: Config) -> Config:
    """Reduce `config` to the scoring of `config.released` on the test period."""
    if not (models := {name: model for name, model in (config.released or {}).items() if model}):
        raise OtterError("released is null in the config. Remove that line, or name the weights there.")
    listings = {
        section: _list_released_reports(reports, getattr(config.report, section), models)
        for section, reports in (("tables", ALL_TABLES), ("figures", ALL_FIGURES))
    }
    stages, runs = {}, {}
    for name, model in models.items():
        training = {"loss": "crps", "members": 2} if model.members else {}
        stages[name] = StageSettings(model=model.model, training=training)
        scoring = RowScoring(members=model.members)
        runs[name] = RunRow(label=model.label, stage=name, weights=model.weights, scoring=scoring)
    changes = {
        "dataset": _restrict_to_test_period(config.dataset, config.scoring.lead_hours),
        "stages": stages,
        "runs": runs,
        "report": config.report.model_copy(update=listings | {"crosscheck": None}),
    }
    return config.model_copy(update=changes | {"tasks": {}, "ablations": {}, "ensembles": {}, "plus": False})


def restrict_to_sample(config: Config) -> Config:
    """Reduce `config` to the verdicts on SAMPLE_MODEL at SAMPLE_LEAD_HOURS, from a sample of the starts."""
    if not (model := (config.released or {}).get(SAMPLE_MODEL)):
        raise OtterError(f"released.{SAMPLE_MODEL} is null in the config, and released_sample scores it.")
    # One job with one start at a time limits the peak memory.
    scoring = {"lead_hours": SAMPLE_LEAD_HOURS, "jobs": 1, "batch": 1}
    scoring["most_starts"] = config.scoring.most_starts or SAMPLE_START_COUNT
    changes = {"released": {SAMPLE_MODEL: model}, "scoring": config.scoring.model_copy(update=scoring)}
    config = restrict_to_released_model(config.model_copy(update=changes))
    settings = validate_record(
        ModelSettings, config.model.to_dict() | model.model, f"released.{SAMPLE_MODEL}.model"
    )
    history = max(MIN_HISTORY, settings.history)
    dataset = {"subperiods": _list_sample_periods(config, history), "slices": 1}
    report = {
        "tables": dict.fromkeys(ALL_TABLES) | {DOCUMENT: (SAMPLE_MODEL,)},
        "figures": dict.fromkeys(ALL_FIGURES),
        "paper_items": False,
    }
    return config.model_copy(
        update={
            "dataset": config.dataset.model_copy(update=dataset),
            "report": config.report.model_copy(update=report),
            "forecasts": {},
        }
    )


def _list_sample_periods(config: Config, history: int) -> tuple[Period, ...] | None:
    """Return the periods that the sampled starts and the other splits need, or None for the whole period.

    The scorer selects among the starts whose frames are all prepared. Those are exactly the sampled starts
    only if a gap separates their windows.
    """
    split, step_hours, scoring = config.dataset.split, config.dataset.step_hours, config.scoring
    if not (split and step_hours):
        return None
    step = timedelta(hours=step_hours)
    times = (split.test.first + n * step for n in range((split.test.last - split.test.first) // step + 1))
    candidates = [time for time in times if not scoring.start_hours or time.hour in scoring.start_hours]
    starts = select_evenly(np.array(candidates), scoring.most_starts)
    before, after = (history - 1) * step, -(-scoring.lead_hours // step_hours) * step
    if not candidates or (np.diff(starts) <= before + after + step).any():
        return None
    validation = Period(first=split.test.first - before, last=split.validation.last)
    return (split.train, validation, *(Period(first=start - before, last=start + after) for start in starts))


def _list_released_reports(
    reports: Mapping[str, ReportDefinition], listings: Mapping[str, Listing], models: Mapping[str, Released]
) -> dict[str, Listing]:
    """Return the listing of each of `reports`. One that is None in `listings` stays disabled."""
    return {
        name: _list_released(report, models)
        if report.shows_released and listings.get(name, listings.get(report.listing or name, ())) is not None
        else None
        for name, report in reports.items()
    }


def _list_released(report: ReportDefinition, models: Mapping[str, Released]) -> tuple[str, ...]:
    kinds = {"ensembles": {True}, "single": {False}}.get(report.accepts, {False, True})
    names = (name for name, model in models.items() if bool(model.members) in kinds)
    return tuple(n for n in names if n in (report.default or models))


def _restrict_to_test_period(dataset: DatasetSettings, lead_hours: int) -> DatasetSettings:
    if not dataset.split:  # with fractions, the test period is unknown until the data is read
        return dataset
    test = dataset.split.test
    first, middle = test.first - 2 * MARGIN, test.first - MARGIN
    train = Period(first=first, last=middle - MINUTE)
    validation = Period(first=middle, last=test.first - MINUTE)
    period = Period(first=first, last=test.last + timedelta(hours=lead_hours))
    split = Dates(train=train, validation=validation, test=test)
    return dataset.model_copy(update={"split": split, "period": period})
