"""Number the ensemble members of all files by their labels, and select those that a query asks for."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from otter.data.io.aggregates import classify_label
from otter.data.io.axes import MEMBER_NAMES, find_coordinate
from otter.data.io.catalogue import ENSEMBLE_MEAN, ENSEMBLE_STATISTIC, Label, Part, Query, SkippedField
from otter.data.io.grid import Grid
from otter.data.io.times import Coordinates, find_start_name
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)
FieldReader = Callable[[Part, int | None, Grid], np.ndarray]  # reads one level of a part's first entry
_CONTROL = re.compile("(?<![a-z])(control|ctrl|ctl|cf|(ge)?c0+)(?![a-z])", re.IGNORECASE)
_STATISTICS = (ENSEMBLE_MEAN, ENSEMBLE_STATISTIC)
TOLERANCE = 0.02  # of the ensemble's spread: a field that is closer to a statistic is that statistic


def _parse_label(value: object) -> Label:
    """Return 1 for 1, 1.0, '001' and b'1', and other labels as text."""
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    if re.fullmatch(r"-?\d+(\.0*)?", text):
        return int(text.partition(".")[0])
    return None if text in ("", "nan") else classify_label(text) or text


def find_members(
    coords: Coordinates, sizes: Mapping[str, int]
) -> tuple[tuple[Label, ...], str | None, Coordinates]:
    """Return the members' labels, their dimension, and `coords` without times repeated along it."""
    name = find_coordinate(coords, "member")
    dims = coords[name].dims if name else ()
    axes = [dim for dim in sizes if dim in dims or dim.lower() in MEMBER_NAMES]
    for axis in sorted(axes, key=lambda dim: sizes[dim] == 1):
        times = {n: x for n, x in coords.items() if axis in x.dims and x.dtype.kind in "mM"}
        first = {n: x.isel({axis: 0}) for n, x in times.items()}
        is_constant = all(times[n].broadcast_equals(first[n]) for n in times)
        # ACE's `sample` counts the starts.
        if axis.lower() == "sample" and (not is_constant or (sizes[axis] == 1 and find_start_name(times))):
            coords = {n: x for n, x in coords.items() if n != axis}
            name = find_coordinate(coords, "member")
            continue
        along = {n: x for n, x in coords.items() if x.dims == (axis,) and n not in times}
        label_name = find_coordinate(along, "member") or next(
            (n for n, x in along.items() if x.dtype.kind in "OSUT"), None
        )
        if not label_name and sizes[axis] == 1:
            continue
        labels = _read_labels(along[label_name]) if label_name else ()
        states = [label for label in labels if label not in _STATISTICS]
        if not labels or None in labels or len(set(states)) < len(states):
            labels = (None,) * sizes[axis]
        return labels, axis, {**coords, **(first if is_constant else {})}
    return _read_labels(coords[name]) if name and not coords[name].dims else (None,), None, coords


def _read_labels(coord: xr.Variable) -> tuple[Label, ...]:
    return tuple(map(_parse_label, np.atleast_1d(coord.values).tolist()))


def _number_labels(labels: set[Label]) -> dict[Label, int]:
    """Map 'm03' to 3 and 'control' to 0. If that is not unique, number the texts in natural order."""
    texts = [label for label in labels if isinstance(label, str) and label not in _STATISTICS]
    controls = [text for text in texts if _CONTROL.search(text) and 0 not in labels]
    digits = {text: re.findall(r"\d+", text) or ["0"] * (text in controls) for text in texts}
    numbers: dict[Label, int] = {text: int(groups[0]) for text, groups in digits.items() if len(groups) == 1}
    if len(set(numbers.values())) == len(texts):
        return numbers
    first = max((label + 1 for label in labels if isinstance(label, int)), default=0)
    texts.sort(key=lambda text: (re.sub(r"\d+", lambda match: match[0].zfill(9), text), text))
    return {text: number for number, text in enumerate(texts, first)}


def _compute_keys(part: Part) -> np.ndarray:
    """Return an integer for the valid time and lead of each entry."""
    leads = np.where(np.isnat(part.entries["lead"]), 0, part.entries["lead"].astype(np.int64) // 60)
    return np.asarray(part.entries["time"].astype(np.int64) * 2**20 + leads)


def _select_member(part: Part, index: int) -> Part:
    axes = {role: dim for role, dim in part.axes.items() if role != "member"}
    fixed = {part.axes["member"]: index} if "member" in part.axes else {}
    return replace(part, members=(None,), axes=axes, fixed=fixed | part.fixed)


class _Overlaps:
    """Finds the `parts` that hold the same channel as another part, at the same time and lead."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts: dict[tuple[str, int | None, int], list[Part]] = defaultdict(list)
        self._unindexed: dict[str, list[Part]] = defaultdict(list)
        for part in parts:
            self._unindexed[part.variable].append(part)

    def find_field(self, candidates: Iterable[Part]) -> tuple[Part, int | None, int] | None:
        """Return (part, level, key) of the latest field of the first of `candidates` that overlaps."""
        for part in sorted(candidates, key=lambda part: -part.entries["rank"].max()):
            for other in self._unindexed.pop(part.variable, ()):
                for level in set(other.levels) - {0}:
                    for key in _compute_keys(other).tolist():
                        self.parts[other.variable, level, key].append(other)
            for key in np.sort(_compute_keys(part))[::-1].tolist():
                for level in part.levels:
                    if (part.variable, level, key) in self.parts:
                        return part, level, key
        return None


def _classify_unlabelled(parts: Sequence[Part], overlaps: _Overlaps, read: FieldReader) -> Label:
    """Return what the `parts` of one file without a label are: 0 for a control, a statistic, or None."""
    if not (field := overlaps.find_field(parts)):
        return None
    part, level, key = field

    def read_members(source: Part) -> list[np.ndarray]:
        source = replace(source, entries=source.entries[_compute_keys(source) == key][:1])
        indices = [n for n, label in enumerate(source.members) if label not in _STATISTICS]
        return [read(_select_member(source, n), level, part.grid.ordered) for n in indices]

    sources = overlaps.parts[part.variable, level, key]
    if sum(len(source.members) for source in sources) < 2 or _CONTROL.search(Path(part.file).name):
        return 0
    members = np.array([field for source in sources for field in read_members(source)], float)
    values, spread = read_members(part)[0], members.std(0)
    statistics = [(ENSEMBLE_MEAN, members.mean(0))]
    statistics += [(ENSEMBLE_STATISTIC, x) for x in (spread, members.std(0, ddof=1))]
    for label, statistic in statistics if np.isfinite(values + spread).any() else ():
        if np.nansum((values - statistic) ** 2) <= TOLERANCE**2 * np.nansum(spread**2):
            return label
    return 0


def _list_numbers(parts: Iterable[Part]) -> set[int]:
    return {label for part in parts for label in part.members if isinstance(label, int)}


def _number_members(parts: Sequence[Part], read: FieldReader) -> list[Part]:
    """Return `parts` with a number, a statistic or None for each member."""
    numbers = _number_labels({label for part in parts for label in part.members})
    numbered, is_positional = [], False
    for part in parts:
        members = tuple(numbers.get(label, label) for label in part.members)
        if len(members) > 1 and None in members:
            members, is_positional = tuple(range(len(members))), True
        numbered.append(part if members == part.members else replace(part, members=members))
    if not (used := _list_numbers(numbered)) - {0}:
        return numbered
    unlabelled = defaultdict(list)
    for part in numbered:
        if part.members == (None,):
            unlabelled[part.file].append(part)
    overlaps = _Overlaps(part for part in numbered if _list_numbers([part]))
    labels = {file: _classify_unlabelled(group, overlaps, read) for file, group in unlabelled.items()}
    control = max(used) + 1 if is_positional else 0
    if controls := [Path(file).name for file, label in labels.items() if label == 0]:
        names = controls[0] + f" (and {len(controls) - 1} more)" * (len(controls) > 1)
        logger.warning(f"{names} has no member number, so it is the ensemble's control, member {control}.")
    labels = {file: control if label == 0 else label for file, label in labels.items()}
    return [replace(p, members=(labels[p.file],)) if p.members == (None,) else p for p in numbered]


def _drop_statistics(parts: Sequence[Part], skipped: set[SkippedField]) -> list[Part]:
    """Keep an ensemble's mean only where there is no member, and never its other statistics."""
    if not any(label in _STATISTICS for part in parts for label in part.members):
        return list(parts)
    states = [part for part in parts if set(part.members) - set(_STATISTICS)]
    overlaps, is_ensemble, remaining = _Overlaps(states), len(_list_numbers(parts)) > 1, []
    for part in parts:
        if ENSEMBLE_MEAN in part.members and not is_ensemble and not overlaps.find_field([part]):
            remaining.append(_select_member(part, part.members.index(ENSEMBLE_MEAN)))
            continue
        for label in set(part.members) & set(_STATISTICS):
            skipped.add(SkippedField(part.name or part.variable, f"where it is {label}, which is no member"))
        if set(part.members) - set(_STATISTICS):
            remaining.append(part)
    return remaining


def _check_selection(parts: Sequence[Part], query: Query, origin: str) -> None:
    """Raise an OtterError if `parts` have several members and `query` selects none of them."""
    numbers = sorted(_list_numbers(parts))
    if len(numbers) < 2 or query.member in numbers:
        return
    if query.member is None and all(len(part.members) == 1 for part in parts):
        # Analyses may lie beside a member of a forecast, or be joined in time from differently numbered runs.
        files, keys = defaultdict(set), defaultdict(list)
        for part in parts:
            for number in _list_numbers([part]):
                files[part.file].add(number)
                keys[number].append(_compute_keys(part))
        merged = np.concatenate([np.unique(np.concatenate(arrays)) for arrays in keys.values()])
        if max(map(len, files.values())) == 1 and len(np.unique(merged)) == len(merged):
            return
    raise OtterError(
        f"{origin} holds {len(numbers)} ensemble members, numbered {numbers[0]} to {numbers[-1]}. "
        f"Choose one with {query.option}."
    )


def resolve_members(
    parts: Sequence[Part], query: Query, skipped: set[SkippedField], origin: str, read: FieldReader
) -> list[Part]:
    """Return `parts`, in order, with numbered members if `query.ensemble` and else with the selected one."""
    if all(part.members == (None,) for part in parts):
        return list(parts)
    is_exempt = [part.static or (part.is_otter and query.analyses) for part in parts]
    # The order of the scan decides between equally ranked copies of a field.
    parts = [replace(part, order=n) for n, part in enumerate(parts)]
    exempt = [part for part in parts if is_exempt[part.order]]
    states = _drop_statistics(_number_members([p for p in parts if not is_exempt[p.order]], read), skipped)
    selected = [
        _select_member(part, part.members.index(query.member) if query.member in part.members else 0)
        for part in exempt
    ]
    if query.ensemble:
        return sorted(selected + states, key=lambda part: part.order)
    _check_selection(states, query, origin)
    for part in states:
        index = next((n for n, label in enumerate(part.members) if label not in _STATISTICS), 0)
        if query.member is None or part.members[index] is None:
            selected.append(_select_member(part, index))
        elif query.member in part.members:
            selected.append(_select_member(part, part.members.index(query.member)))
        elif len(part.members) == 1:
            reason = f"where it belongs to another member than {query.member}"
            skipped.add(SkippedField(part.name or part.variable, reason))
    return sorted(selected, key=lambda part: part.order)
