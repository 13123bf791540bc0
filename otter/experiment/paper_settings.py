"""Compare a system's settings with those that the paper states, in config/published/runs.yaml."""

from functools import cache
from typing import Any

from otter.config.load import merge_layers, read_yaml
from otter.config.record import Period
from otter.config.schema import Config
from otter.config.sweeps import format_value
from otter.config.tasks import WEATHER
from otter.experiment.specs import Experiment, RunSpec
from otter.experiment.sweeps import describe_run
from otter.runtime.installation import WORKFLOW_DIRECTORY


@cache
def load_paper_table() -> dict[str, Any]:
    return read_yaml(WORKFLOW_DIRECTORY / "config" / "published" / "runs.yaml")


@cache
def get_paper_settings(name: str) -> dict[str, Any]:
    """Return the `parent` of the paper's run `name`, and each model or training setting that it states."""
    entry = load_paper_table()["runs"][name]
    settings = merge_layers(get_paper_settings(entry["like"]) if "like" in entry else {"parent": None}, entry)
    if entry.get("period"):
        settings["period"] = str(Period.model_validate(entry["period"]))
    return {
        key: value for key, value in settings.items() if key not in ("like", "open", *entry.get("open", ()))
    }


def find_run_mismatch(run: RunSpec, paper_name: str) -> str | None:
    """Return the first difference of `run`, or of an ancestor, from the paper's run `paper_name`."""
    expected, sections = get_paper_settings(paper_name), describe_run(run.config)
    if run.weights or bool(run.parent) != bool(expected["parent"]):
        return f"{run.row} does not start from the same weights as the paper's run"
    if run.parent and (mismatch := find_run_mismatch(run.parent, expected["parent"])):
        return mismatch
    if run.trials:
        return f"{run.row} is the best of a sweep on validation data, and not the paper's run"
    if run.config.beyond_paper:
        return f"{run.row} was trained with this project's recipe or with custom code"
    actual = sections["model"] | sections["training"]
    if actual["precision"].endswith("8"):
        return f"{run.row} has precision {actual['precision']}, and the paper's runs have 16 bits"
    for key in (key for key in expected if key != "parent" and actual[key] != expected[key]):
        return (
            f"{run.row} has {key} {format_value(actual[key])}, not the paper's {format_value(expected[key])}"
        )
    return None


def _find_data_mismatch(config: Config) -> str | None:
    dataset, expected = config.dataset, load_paper_table()["dataset"]
    train = Period.model_validate(expected["train"])
    stored = dataset.period or train
    is_whole = stored.first <= train.first and stored.last >= train.last and not dataset.subperiods
    if not (is_whole and dataset.split and dataset.split.train == train):
        return "the training period is not the paper's, {}-{}".format(*expected["train"])
    has_fields = all(
        {*(getattr(dataset, key) or ())} == {*expected[key]} for key in ("variables", "levels", "statics")
    )
    if not has_fields or dataset.step_hours != expected["step_hours"]:
        return "the variables, levels, static fields or time step are not the paper's"
    return None


def find_system_mismatch(experiment: Experiment, name: str) -> str | None:
    """Return why the system `name` cannot stand for the paper's system of that name, or None."""
    system, table = experiment.systems[name], load_paper_table()
    if experiment.variant.is_released and system.runs:
        return None
    # A further seed of a row stands for the same run.
    paper_name = system.runs[0].row if name not in table["runs"] and name in experiment.runs else name
    paper_runs = table["systems"].get(paper_name) or [paper_name] * (paper_name in table["runs"])
    if not (paper_runs and system.runs):
        return "it is not one of the paper's systems"
    if len(system.runs) != len(paper_runs):
        return f"it pools {len(system.runs)} runs, not the paper's {len(paper_runs)}"
    if len(paper_runs) > 1 and system.members != table["pooled_members"]:
        return f"it has {system.members} members from each run, not the paper's {table['pooled_members']}"
    runs = sorted(system.runs, key=lambda run: run.config.training.learning_rate)
    mismatch = next(filter(None, map(find_run_mismatch, runs, paper_runs)), None)
    return mismatch or (_find_data_mismatch(experiment.config) if system.task == WEATHER else None)
