"""Read a preset, merge the user's overrides into it, and describe invalid settings."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from otter.config.bundle_layer import complete_bundle_layer
from otter.config.parsing import parse_yaml
from otter.config.scaling import scale_rows_to_base
from otter.config.schema import Config
from otter.runtime.errors import OtterError
from otter.runtime.installation import WORKFLOW_DIRECTORY

PRESETS = ("demo", "gcm", "local", "small", "paper")
USER_CONFIG_PATH = Path("otter.yaml")  # the working directory's overrides of every preset


class ConfigError(OtterError):
    """An invalid setting. `reason` is a short form, for the note on a skipped row."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message


def read_yaml(path: Path, schema: Any = Config) -> dict[str, Any]:
    """`schema` gives the type of each unquoted value. Pass `Any` for a file that is not a config."""
    try:
        content = parse_yaml(path.read_bytes(), schema) or {}
    except yaml.MarkedYAMLError as error:
        lines, index = path.read_bytes().splitlines(), error.problem_mark.line if error.problem_mark else 0
        # The cause may be on the line before. `repr` shows a tab or a no-break space.
        text = b"\n".join(lines[max(0, index - 1) : index + 1]).decode(errors="replace")
        raise OtterError(f"Cannot read {path}, line {index + 1}: {error.problem}, in {text!r}") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise OtterError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise OtterError(f"{path} must hold 'key: value' lines.")
    return content


def merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. Mappings merge key by key; anything else is replaced."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
            merged[name] = merge_layers(merged[name], value) if both else value
    return merged


@cache
def _load_preset_layers(preset: str) -> tuple[dict[str, Any], Config]:
    if preset not in PRESETS:
        raise OtterError(f"preset: there is no '{preset}'. Choose from {', '.join(PRESETS)}.")
    layer = read_yaml(WORKFLOW_DIRECTORY / "config" / f"{preset}.yaml") | {"preset": preset}
    return (layer, validate_record(Config, layer)) if preset == "paper" else _apply_layer("paper", layer)


def _apply_layer(preset: str, layer: Mapping[str, Any]) -> tuple[dict[str, Any], Config]:
    """Merge `layer` into `preset`, whose rows are first scaled to the layer's `model` and `training`."""
    values, before = _load_preset_layers(preset)
    layer = complete_bundle_layer(before, layer)
    after = validate_record(Config, merge_layers(values, layer))
    values = merge_layers(values, scale_rows_to_base(load_preset("paper"), before, after, layer), layer)
    return values, validate_record(Config, values)


def load_preset(preset: str) -> Config:
    """Return the shared, cached config of `preset`."""
    return _load_preset_layers(preset)[1]


def load_config(preset: str, overrides: Mapping[str, Any] | None = None) -> Config:
    return _apply_layer(preset, {**(overrides or {}), "preset": preset})[1]


def validate_record[R: BaseModel](kind: type[R], values: Mapping[str, Any], location: str = "") -> R:
    """Validate `values`, which are at the dotted key `location` of the config."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        lines = dict.fromkeys(_describe_problem(problem, kind, location) for problem in error.errors())
        reason = _describe_problem(error.errors()[0], kind, "").removeprefix(": ")
        raise ConfigError("The config is not valid:\n  " + "\n  ".join(lines), reason) from None


def _describe_problem(problem: Mapping[str, Any], kind: type[BaseModel], location: str) -> str:
    path = ".".join(str(part) for part in (location, *problem["loc"]) if part != "")
    if problem["type"] == "extra_forbidden":
        *section, key = map(str, problem["loc"])
        close = difflib.get_close_matches(key, _list_keys(kind, section), n=1)
        hint = f"Did you mean '{close[0]}'?" if close and not _has_key(kind, key) else ""
        return f"{path}: unknown key. {hint or 'Remove it, or see config/paper.yaml for where it belongs.'}"
    if problem["type"] == "value_error":
        return f"{path}: {problem['ctx']['error']}"
    if problem["type"] == "missing":
        return f"{path}: a value is needed"
    return f"{path}: {problem['msg']}, not {problem['input']!r}"


def _has_key(kind: type[BaseModel], key: str) -> bool:
    """Return True if any section of `kind` has `key`, which is then misplaced and not misspelt."""
    sections = (record for field in kind.model_fields.values() for record in _find_records(field.annotation))
    return key in kind.model_fields or any(_has_key(section, key) for section in sections)


def _list_keys(kind: type[BaseModel], section: Sequence[str]) -> list[str]:
    """Return the keys allowed at the path `section`. A part of it that is no field is a row's name."""
    fields = kind.model_fields
    for part in section:
        if part in fields:
            records = _find_records(fields[part].annotation)
            fields = {name: field for record in records for name, field in record.model_fields.items()}
    return list(fields)


def _find_records(annotation: Any) -> Iterator[type[BaseModel]]:
    if inner := get_args(annotation):
        for argument in inner:
            yield from _find_records(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
