"""Each row's trials, the differences between two rows, and the rows that the base model rules out."""

from collections.abc import Iterator
from functools import cache

from otter.config.load import ConfigError, load_preset, validate_record
from otter.config.run import UNET_FIELDS, ModelSettings, RunConfig
from otter.config.schema import BASE_RUN, Ablation, Config, RunRow
from otter.config.sweeps import format_value
from otter.experiment.rows import SECTIONS, get_location, list_enabled_rows, remove_row, require_row
from otter.experiment.sweeps import SweepTrial, describe_model, describe_run, expand_row, find_largest
from otter.runtime.errors import OtterError


class RowTable:
    """The enabled rows of `config`, each expanded on first use."""

    def __init__(self, config: Config) -> None:
        self.config, self.rows = config, list_enabled_rows(config)
        self._trials: dict[str, tuple[SweepTrial, ...]] = {}
        self._models: dict[str, list[ModelSettings]] = {}  # every model that a row's weights may have

    def get_lineage(self, name: str) -> list[str]:
        """Return the ancestors of the row `name`, oldest first, and `name` itself."""
        names = [name]
        while parent := self.rows[names[0]].parent:
            location = f"{get_location(self.config, names[0])}.parent"
            if require_row(self.rows, parent, location, self.rows[names[0]].task) in names:
                raise OtterError(f"{location}: '{names[0]}' would start from itself. Break the cycle.")
            names.insert(0, parent)
        return names

    def has_imported_weights(self, name: str) -> bool:
        """Return True if the row `name` or any ancestor sets `weights`."""
        return any(isinstance(row := self.rows[n], RunRow) and row.weights for n in self.get_lineage(name))

    def get_trials(self, name: str) -> tuple[SweepTrial, ...]:
        """Validate the row `name` for each model that its parent may have, and expand it for the largest."""
        if name not in self._trials:
            row, location, models = self.rows[name], get_location(self.config, name), [self.config.model]
            if row.stage not in self.config.stages:
                raise OtterError(f"{location}.stage: choose from {', '.join(self.config.stages)}.")
            if row.parent:
                largest = find_largest(self.get_trials(self.get_lineage(name)[-2])).config.model
                models = [largest, *(model for model in self._models[row.parent] if model != largest)]
            expansions = [expand_row(self.config, location, row, model) for model in models]
            possible = (trial.config.model for trials in expansions for trial in trials)
            self._trials[name] = expansions[0]
            self._models[name] = list({model.model_dump_json(): model for model in possible}.values())
        return self._trials[name]

    def set_imported_config(self, name: str, config: RunConfig) -> None:
        """Replace the settings of the row `name` by `config`, which its weights file gives."""
        self._trials[name], self._models[name] = (SweepTrial(config),), [config.model]

    def list_changes(self, name: str, control: str) -> tuple[str, ...]:
        """Describe each setting in which the row `name` differs from the row `control`."""
        old, new = dict(self._describe_settings(control)), dict(self._describe_settings(name))
        ignored = UNET_FIELDS if (old["network"], new["network"]) != ("null", "null") else ()
        return tuple(f"{k} {old[k]} -> {new[k]}" for k in new if old[k] != new[k] and k not in ignored)

    def _describe_settings(self, name: str) -> Iterator[tuple[str, str]]:
        yield "parent", self.rows[name].parent or "none"
        trainings = [describe_run(trial.config)["training"] for trial in self.get_trials(name)]
        for section in (list(map(describe_model, self._models[name])), trainings):
            for key in (key for key in section[0] if key != "validated_as"):
                values = list(dict.fromkeys(format_value(settings[key]) for settings in section))
                yield key, "best of " * (len(values) > 1) + " or ".join(values)

    def validate_row(self, name: str) -> None:
        """Raise ConfigError unless the row `name` can be trained and, as an ablation, changes something."""
        row, location = self.rows[name], get_location(self.config, name)
        runs = [trial.config for trial in self.get_trials(name)]
        if not isinstance(row, Ablation):
            return
        if self.has_imported_weights(
            control := require_row(self.rows, row.against, f"{location}.against", row.task)
        ):
            return
        control_runs = [trial.config for trial in self.get_trials(control)]
        names_network = row.parent or "network" in row.model or "model.network" in row.sweep
        if {r.model.network for r in runs} != {r.model.network for r in control_runs} and not names_network:
            reason = f"would have another network than '{control}'"
            remedy = "Name its model.network, or write network: null for otter's U-Net."
            raise ConfigError(f"{location} {reason}.\n  {remedy}", f"it {reason}")
        if row.parent == self.rows[control].parent and runs == control_runs:
            raise build_no_change_error(location, control)


def build_no_change_error(location: str, control: str) -> ConfigError:
    reason = f"has the same settings as '{control}'"
    return ConfigError(f"{location} {reason}. Change one, or remove it.", f"it {reason}")


@cache
def _load_paper_table() -> RowTable:
    return RowTable(load_preset("paper"))


def list_paper_changes(name: str) -> tuple[str, ...] | None:
    """Return the changes of the paper's ablation `name`, if it has one."""
    row = load_preset("paper").ablations.get(name)
    return _load_paper_table().list_changes(name, row.against) if row else None


def skip_infeasible_rows(config: Config) -> tuple[RowTable, dict[str, str]]:
    """Disable the rows that `config.model` and `config.training` rule out, and return each one's reason.

    A row that also fails with the preset's model and training is an error.
    """
    validate_record(RunConfig, {"model": config.model, "training": config.training})
    reasons: dict[str, str] = {}
    while infeasible := _find_infeasible_row(table := RowTable(config)):
        name, reason = infeasible
        config = remove_row(config, name)
        reasons[name] = reason
        for section in SECTIONS:
            enabled = (other for other, row in getattr(table.config, section).items() if row)
            removed = (other for other in enabled if other != name and not getattr(config, section)[other])
            reasons |= dict.fromkeys(removed, f"it needs {name}")
    return table, reasons


def _find_infeasible_row(table: RowTable) -> tuple[str, str] | None:
    """Check parents and controls first, so that a failure is attributed to the row that causes it."""
    rows = table.rows
    controls = (row.against for row in rows.values() if isinstance(row, Ablation) and row.against in rows)
    for name in dict.fromkeys(n for last in (*controls, *rows) for n in table.get_lineage(last)):
        if reason := rows[name].left_out:
            return name, reason
        if table.has_imported_weights(name):
            continue
        try:
            table.validate_row(name)
        except ConfigError as error:
            if name == BASE_RUN or not _is_valid_in_preset(table.config, name):
                raise
            return name, error.reason
        if "xl" in (row := rows[name]).tags and row.parent and "patch" in row.model:
            patches = {trial.config.model.patch for n in (name, row.parent) for trial in table.get_trials(n)}
            if len(patches) == 1:
                return name, f"it has the same patch as '{row.parent}'"
    return None


def _is_valid_in_preset(config: Config, name: str) -> bool:
    preset = load_preset(config.preset)
    runs = config.runs | {BASE_RUN: preset.runs[BASE_RUN]}
    config = config.model_copy(update={"model": preset.model, "training": preset.training, "runs": runs})
    try:
        RowTable(config).validate_row(name)
    except OtterError:
        return False
    return True
