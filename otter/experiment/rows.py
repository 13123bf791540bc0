"""The enabled rows of a config, and the removal of a row with its dependants."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from otter.config.load import load_preset
from otter.config.schema import Ablation, Config, DeepEnsemble, Row, RunRow
from otter.config.tasks import WEATHER
from otter.reporting.paper_items import ALL_FIGURES, ALL_TABLES
from otter.runtime.errors import OtterError

BASELINES = ("persistence", "climatology")
SECTIONS = ("runs", "ablations", "ensembles")


def get_tags(row: Row) -> frozenset[str]:
    return frozenset((*row.tags, *["ours"] * (isinstance(row, RunRow) and row.ours)))


def get_location(config: Config, name: str) -> str:
    """Return the dotted key of the row `name`, for messages."""
    return f"runs.{name}" if config.runs.get(name) else f"ablations.{name}"


def _list_links(row: Row | DeepEnsemble) -> list[str | None]:
    """Return the rows that `row` cannot do without."""
    if isinstance(row, DeepEnsemble):
        return [row.of]
    return [row.parent, row.requires, row.against if isinstance(row, Ablation) else None]


def remove_row(config: Config, name: str) -> Config:
    """Disable the row `name`, and each row that starts from it, is an ablation of it or pools it."""
    sections: dict[str, dict[str, Any]] = {section: dict(getattr(config, section)) for section in SECTIONS}
    dependants = []
    for rows in sections.values():
        rows |= {name: None} if name in rows else {}
        dependants += [other for other, row in rows.items() if row and name in _list_links(row)]
    return reduce(remove_row, dependants, config.model_copy(update=sections))


def apply_switches(config: Config) -> Config:
    """Disable the rows tagged `xl` unless `config.xl`, and the preset's rows that need a disabled one."""
    paper, disabled = load_preset("paper"), set[str]()
    for section in ("runs", "ablations"):
        disabled |= {name for name, row in getattr(config, section).items() if row is None}
    disabled -= {name for name, row in (*config.runs.items(), *config.ablations.items()) if row}
    names = []
    for section in SECTIONS:
        for name, row in ((name, row) for name, row in getattr(config, section).items() if row):
            is_optional = name in getattr(paper, section) or getattr(row, "ours", False)
            is_large = "xl" in getattr(row, "tags", ()) and not config.xl
            names += [name] * (is_large or (is_optional and not disabled.isdisjoint(_list_links(row))))
    return reduce(remove_row, names, config)


def list_enabled_rows(config: Config) -> dict[str, Row]:
    for name in config.tasks.keys() & {WEATHER, "data", "atmosphere", *ALL_TABLES, *ALL_FIGURES}:
        raise OtterError(f"tasks.{name}: this name is reserved. Choose another.")
    rows: dict[str, Row] = {}
    reserved = {*BASELINES, *(f"{task}_persistence" for task in config.tasks)}
    tasks = {WEATHER: True} | {name: task.enabled for name, task in config.tasks.items()}
    for section, entries in (("runs", config.runs), ("ablations", config.ablations)):
        for name, row in entries.items():
            if row is not None and row.task not in tasks:
                raise OtterError(f"{section}.{name}.task: choose from {', '.join(tasks)}.")
            if row is None or not tasks[row.task]:
                continue
            if name in rows:
                raise OtterError(
                    f"runs.{name} and ablations.{name} have one name. Rename yours, or set the other to null."
                )
            if name in reserved or name.rstrip("0123456789").endswith(("_seed", "_lr")):
                raise OtterError(f"{section}.{name}: this name is reserved. Choose another.")
            rows[name] = row
    return rows


def require_row(rows: Mapping[str, Row], name: str, location: str, task: str = WEATHER) -> str:
    """Return `name`, which the setting at `location` gives, if it is an enabled row of `task`."""
    if name not in rows:
        raise OtterError(f"{location}: there is no row '{name}'. Choose from {', '.join(rows)}.")
    if (actual := rows[name].task) != task:
        raise OtterError(f"{location}: '{name}' is trained on {actual}. Choose a row whose task is {task}.")
    return name
