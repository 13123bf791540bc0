"""Read `--config` as otter.yaml is read. Snakemake's parser would silently change or drop some settings."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import yaml

from otter.config.load import merge_layers
from otter.config.parsing import NULLS, is_text_field, parse_yaml
from otter.config.schema import Config
from otter.runtime.errors import OtterError

# Snakemake uses only the last occurrence of each of these options.
_ALIASES = {"--config": ("--config", "-C"), "--configfile": ("--configfile", "--configfiles")}


def validate_config_option(arguments: Sequence[str], parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `--config` in `arguments`, over Snakemake's `parsed`, which has a profile's."""
    tokens = _split_tokens(arguments)
    for name, aliases in _ALIASES.items():
        if sum(token in aliases for token in tokens) > 1:
            raise OtterError(
                f"{name} is given twice, and only the last applies. Pass all values to one {name}."
            )
    settings: dict[str, Any] = {}
    for name, _, text in (token.partition("=") for token in _list_values(tokens, "--config")):
        value = _parse_setting(name, text)
        if name in settings and not (isinstance(value, Mapping) and isinstance(settings[name], Mapping)):
            raise OtterError(f"--config sets {name} twice, and only the last applies. Set it once.")
        settings = merge_layers(settings, {name: value})
    return {**parsed, **settings}


def _parse_setting(name: str, text: str) -> Any:
    if text not in NULLS and is_text_field(Config, name):  # a path may have any of YAML's special characters
        return text[1:-1] if len(text) > 2 and text[0] == text[-1] in "'\"" else text
    try:
        return parse_yaml(text, Config, name)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise OtterError(f"Cannot read --config {name}: {error}") from None


def list_config_files(arguments: Sequence[str]) -> list[str]:
    return _list_values(_split_tokens(arguments), "--configfile")


def _split_tokens(arguments: Sequence[str]) -> list[str]:
    tokens = []
    for argument in arguments:
        if argument.startswith("-C") and argument != "-C":
            tokens += ["-C", argument[2:].removeprefix("=")]
        else:
            tokens += argument.split("=", 1) if argument.startswith("--") else [argument]
    return tokens


def _list_values(tokens: list[str], option: str) -> list[str]:
    """After `--option=value`, as in Snakemake, a word without "=" is a target."""
    first = next((n + 1 for n, token in enumerate(tokens) if token in _ALIASES[option]), len(tokens))
    values = takewhile(lambda token: not token.startswith("-"), tokens[first:])
    return [value for value in values if option != "--config" or "=" in value]
