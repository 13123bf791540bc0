"""Parse YAML by the type of each setting, so that `account: 0123` stays text and `seed: 010` is ten.

YAML 1.1 guesses a type from the spelling alone: it reads these as octal, `12:00:00` as a number in base 60,
`1e3` as text, and a partition named `on` as a boolean.
"""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import BaseModel

MAX_VALUE_COUNT = 100_000
PLAIN_TAG, MERGE_TAG = "!plain", "tag:yaml.org,2002:merge"
NULLS = ("", "~", "null", "Null", "NULL")
BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")


class _Loader(yaml.CSafeLoader):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return MERGE_TAG if value == "<<" else PLAIN_TAG
        return super().resolve(kind, value, implicit)  # type: ignore[arg-type]


def parse_yaml(text: str | bytes, schema: Any, key: str | None = None) -> Any:
    """Parse `text` as a value of the type `schema`, or of its field `key`. This does not validate it."""
    loader = _Loader(text)
    if (root := loader.get_single_node()) is None:
        return None
    _check_nodes(root)

    def construct_value(node: yaml.Node, types: list[Any]) -> Any:
        if isinstance(node, yaml.MappingNode):
            loader.flatten_mapping(node)
            key_types = [t for kind in types for t in _list_key_types(kind)]
            names = [construct_value(name, key_types) for name, _ in node.value]
            return {
                name: construct_value(value, _list_field_types(types, name, schema))
                for name, (_, value) in zip(names, node.value)
            }
        if isinstance(node, yaml.SequenceNode):
            # A list in place of one value is a sweep.
            item_types = [
                t for kind in types for item in get_args(kind) or [kind] for t in _expand_type(item)
            ]
            return [construct_value(item, item_types) for item in node.value]
        return _parse_scalar(node.value, types) if node.tag == PLAIN_TAG else loader.construct_object(node)

    return construct_value(root, _list_field_types([schema], key, schema) if key else [schema])


def is_text_field(schema: type[BaseModel], key: str) -> bool:
    return _is_text(_list_field_types([schema], key, schema))


def _check_nodes(root: yaml.Node) -> None:
    """Reject a repeated key, which would drop a section, and aliases that expand without bound."""
    pending = [root]
    for _ in range(MAX_VALUE_COUNT):
        if not pending:
            return
        if isinstance(node := pending.pop(), yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            names = set()
            for name, _ in node.value:
                if not isinstance(name, yaml.ScalarNode):
                    raise yaml.YAMLError(f"line {name.start_mark.line + 1} has a list or a section as a key")
                if name.value in names:
                    raise yaml.YAMLError(f"line {name.start_mark.line + 1} repeats the key '{name.value}'")
                names.add(name.value)
            pending += chain(*node.value)
    raise yaml.YAMLError(f"with its aliases written out, it has over {MAX_VALUE_COUNT:,} values")


def _expand_type(annotation: Any) -> Iterator[Any]:
    """Yield the alternatives of `annotation`, without their constraints and without None."""
    annotation = getattr(annotation, "__value__", annotation)  # of a `type` statement
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from map(type, arguments)
    elif origin in (Annotated, Union, UnionType):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _expand_type(argument)
    elif annotation not in (NoneType, ...):
        yield annotation


def _get_fields(kind: Any) -> dict[str, Any]:
    return kind.model_fields if isinstance(kind, type) and issubclass(kind, BaseModel) else {}


def _list_key_types(kind: Any) -> list[Any]:
    if get_origin(kind) is dict:
        return list(_expand_type(get_args(kind)[0]))
    return [str] if _get_fields(kind) else []


def _list_field_types(types: list[Any], key: Any, schema: Any) -> list[Any]:
    annotations = []
    for kind in types:
        if get_origin(kind) is dict:
            annotations.append(get_args(kind)[1])
        elif field := _get_fields(kind).get(key):
            # A row's overrides have no type, and take that of the top-level section with the same name.
            is_override = field.annotation == dict[str, Any]
            annotations.append((_get_fields(schema).get(key, field) if is_override else field).annotation)
    return [kind for annotation in annotations for kind in _expand_type(annotation)]


def _is_text(types: list[Any]) -> bool:
    return bool(types) and all(kind in (str, Path) for kind in types)


def _parse_scalar(text: str, types: list[Any]) -> Any:
    """Dates and times of day stay text, which the setting that takes them parses."""
    if text in NULLS:
        return None
    if _is_text(types):
        return text
    if (flag := BOOLEANS.get(text.lower())) is not None:
        # Validation would take True for the number 1. It rejects the text.
        return text if flag and types and all(kind in (int, float) for kind in types) else flag
    if _INTEGER.fullmatch(text):
        return int(text)
    if re.fullmatch(r"[-+]?0x[0-9a-fA-F]+", text):
        return int(text, 16)
    if re.fullmatch(r"[-+]?\.inf|\.nan", text.lower()):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else text
