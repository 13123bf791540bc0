"""Expand and validate the names of variables and channels in a config."""

import re
from collections.abc import Mapping

from otter.config.load import load_preset
from otter.config.schema import Config
from otter.config.variables import VARIABLES, find_variable
from otter.runtime.errors import OtterError, suggest_choice

PREDICTED = [name for name, variable in VARIABLES.items() if variable.kind != "static"]


def expand_variable_weights(weights: Mapping[str, float], location: str) -> dict[str, float]:
    """Key `weights` by full variable names. Of two names for one variable, the later wins."""
    expanded = {}
    for name, weight in weights.items():
        if not (variable := find_variable(name)) or variable.name not in PREDICTED:
            hint = suggest_choice(name, PREDICTED)
            raise OtterError(f"{location}: there is no predicted variable '{name}'. {hint}")
        expanded[variable.name] = weight
    return expanded


def expand_channel_name(name: str, location: str) -> str:
    """Return the full form of `name`, such as geopotential_500 for z_500 or Z500."""
    variable, level = find_variable(name), None
    if not variable and (match := re.fullmatch(r"(.+?)[_ ]?(\d+)", name)):
        variable, level = find_variable(match[1]), int(match[2])
    if not variable or variable.name not in PREDICTED:
        raise OtterError(f"{location}: there is no channel '{name}'. {suggest_choice(name, PREDICTED)}")
    if variable.kind == "upper" and level is None:
        raise OtterError(f"{location}: '{name}' needs a level. Write {variable.name}_500.")
    if variable.kind != "upper" and level is not None:
        raise OtterError(f"{location}: '{name}' has no levels. Write {variable.name}.")
    return variable.name + f"_{level}" * (level is not None)


def expand_headline(config: Config) -> Config:
    names = config.scoring.headline.items()
    headline = {label: n and expand_channel_name(n, f"scoring.headline.{label}") for label, n in names}
    return config.model_copy(update={"scoring": config.scoring.model_copy(update={"headline": headline})})


def list_required_channels(
    weights: Mapping[str, float], headline: Mapping[str, str | None]
) -> dict[str, str]:
    """Map each name that the data must have to its setting. The paper's own entries are optional."""
    paper = load_preset("paper")
    custom_weights = weights.items() - paper.training.variable_weights.items()
    custom_headline = headline.items() - paper.scoring.headline.items()
    required = {name: "training.variable_weights" for name, _ in custom_weights}
    return required | {name: f"scoring.headline.{label}" for label, name in custom_headline if name}
