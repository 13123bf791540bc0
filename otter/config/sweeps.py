"""Normalise the ways to write a sweep to one form: dotted keys, each with a list of values."""

from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from otter.config.record import Period
from otter.config.run import ModelSettings, TrainingSettings

Sections = Mapping[str, type[BaseModel]]
SETTINGS: Sections = {"model": ModelSettings, "training": TrainingSettings}
# Under these keys a list is never a sweep, because only user code knows the value's type.
OPAQUE_KEYS = ("model.options",)


def normalise_sweep(entry: Mapping[str, Any], sections: Sections) -> dict[str, Any]:
    """Return the row or stage `entry`, with each list of alternative values moved into its `sweep`."""
    explicit = entry.get("sweep")
    if not isinstance(explicit, Mapping | None):
        raise ValueError("write sweep with a list for each setting, as in {model.width: [32, 64]}")
    inline = [pair for section in sections for pair in find_swept_settings(entry, section, sections)]
    sweep: dict[str, Any] = {}
    for name, values in (*_flatten_keys(explicit or {}), *inline):
        if values is None:  # a later config layer removes a setting from the sweep this way
            continue
        if name in sweep:
            raise ValueError(f"{name} has two lists of values. Keep one")
        _check_sweep(name, values, sections)
        sweep[name] = values
    rest = _remove_keys(entry, {name for name, _ in inline})
    return rest | {"sweep": dict(sorted(sweep.items()))}


def find_swept_settings(
    entry: Mapping[str, Any], section: str, sections: Sections
) -> Iterator[tuple[str, Any]]:
    """Yield the known settings of `section` that have a list of values instead of one value."""
    for name, value in _flatten_keys({section: entry.get(section)}):
        field = sections[section].model_fields.get(f"{name}.".split(".")[1])
        if not field or not isinstance(value, list | tuple) or name.startswith(OPAQUE_KEYS):
            continue
        if not _has_type(field.annotation, tuple, Period) or any(isinstance(v, list | tuple) for v in value):
            yield name, value


def _check_sweep(name: str, values: Any, sections: Sections) -> None:
    section, field, *inner = [*name.split("."), ""]
    if section not in sections or not field:
        parents = [parent for parent, kind in sections.items() if section in kind.model_fields]
        hint = f"Write {parents[0]}.{name}" if parents else f"Name a setting under {', '.join(sections)}"
        raise ValueError(f"sweep cannot vary '{name}'. {hint}")
    if not isinstance(values, list | tuple) or not values:
        raise ValueError(f"the sweep of {name} needs a list of values in brackets, not {values!r}")
    info = sections[section].model_fields.get(field)
    if info and _has_type(info.annotation, tuple) and all(isinstance(v, int | float | str) for v in values):
        raise ValueError(f"each value of {name} is itself a list, so write [{list(values)}, ...]")
    if info and inner[0] and not _has_type(info.annotation, dict):
        raise ValueError(f"sweep cannot vary '{name}'. Give whole values of {section}.{field}")


def _has_type(annotation: Any, *kinds: type) -> bool:
    """Return True if `annotation`, or a member of its union, is one of `kinds`."""
    if (origin := get_origin(annotation) or annotation) in (tuple, dict, Period):
        return origin in kinds
    return any(_has_type(member, *kinds) for member in get_args(annotation))


def _flatten_keys(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _remove_keys(values: Mapping[str, Any], names: set[str], prefix: str = "") -> dict[str, Any]:
    return {
        name: _remove_keys(value, names, f"{prefix}{name}.") if isinstance(value, Mapping) else value
        for name, value in values.items()
        if f"{prefix}{name}" not in names
    }


def nest_value(name: str, value: Any) -> dict[str, Any]:
    """Convert the dotted key `name` and its `value` to nested mappings."""
    section, _, rest = name.partition(".")
    return {section: nest_value(rest, value) if rest else value}


def format_value(value: Any) -> str:
    """Format `value` in YAML flow style."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {format_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:g}" if isinstance(value, float) else str(value)
