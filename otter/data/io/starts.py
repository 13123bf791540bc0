"""Resolve the starts and leads that a single file leaves open, from all the files of a forecast."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from otter.data.io.catalogue import OpenTimes, Part, Query, format_time
from otter.data.io.producers import AURORA_NOTE, AURORA_STEP
from otter.runtime.errors import OtterError

HOUR = np.timedelta64(3600, "s")
# From the times and leads of entries, as scanned, to their valid times and leads.
Correction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def _is_complete(starts: np.ndarray, leads: np.ndarray) -> bool:
    """Return whether the distinct pairs (`starts`, `leads`) have several leads, and all for each start."""
    lead_count = len(np.unique(leads))
    return lead_count > 1 and len(np.unique(starts)) * lead_count == len(starts)


def _resolve_role(
    times: np.ndarray, leads: np.ndarray, question: OpenTimes, start: np.datetime64 | None
) -> Correction | None:
    """Decide whether the coordinate that was scanned as the start is one. Return None if it is."""
    labels = times - leads
    is_start, is_valid = _is_complete(labels, leads), _is_complete(labels - leads, leads)
    if start is not None and not (is_start or is_valid):
        is_start = start in labels
        is_valid = start in labels - leads and not (is_start and question.kind == "start")
    if is_valid and not is_start and question.kind != "start":
        return lambda times, leads: (times - leads, leads)
    if not is_valid and (question.kind == "start" or (is_start and question.kind == "either")):
        return None
    raise OtterError(question.message)


def _resolve_rollout(times: np.ndarray, leads: np.ndarray, question: OpenTimes) -> Correction:
    """Find the model's step and the sub-steps in Aurora's files, which only count the main steps."""
    starts, counts = times - leads, leads // AURORA_STEP
    phases = np.unique(starts.astype(np.int64) % AURORA_STEP.astype(np.int64))

    def round_up(starts: np.ndarray) -> np.ndarray:
        return starts + (np.datetime64(0, "s") - starts) % AURORA_STEP

    if len(phases) > 1:  # a sub-step precedes the main step with the same count
        if np.isin(round_up(starts), starts).all():
            return lambda times, leads: (times, times - round_up(times - leads))
    elif len(np.unique(times - 2 * leads)) < len(np.unique(starts)):  # the models with steps of 12 h
        return lambda times, leads: (times, 2 * leads)
    elif not phases[0] or _is_complete(starts, counts):
        return lambda times, leads: (times, leads)
    raise OtterError(
        f"{question.message} gives only a valid time and rollout_step, and the files suggest a start at "
        f"{format_time(starts[round_up(starts) != starts][0])} or a sub-step of a later one. "
        "Include the main steps, add the coordinate init_time, or give `otter score` the --start."
    )


def resolve_open_times(parts: Sequence[Part], query: Query) -> list[Part]:
    """Return `parts` with their `open_times` resolved. Raise an OtterError if the files do not decide."""
    groups = defaultdict(list)
    for part in parts:
        if part.open_times:
            groups[part.open_times.kind].append(part)
    resolved = {}
    for kind, group in groups.items():
        entries = {id(part.entries): part.entries for part in group}  # a file's variables share theirs
        rows = np.concatenate(list(entries.values()))
        pairs = np.unique(np.stack([rows["time"].astype(np.int64), rows["lead"].astype(np.int64)]), axis=1)
        question, times, leads = group[0].open_times, pairs[0].astype("M8[s]"), pairs[1].astype("m8[s]")
        assert question
        correct = None
        if kind == "rollout":
            correct = _resolve_rollout(times, leads, question)
        else:
            # A file at lead 0 needs no decision, but it completes the set of leads.
            correct = _resolve_role(*_add_lead_zero(parts, times, leads), question, query.start)
        for key, rows in entries.items() if correct else ():
            assert correct
            entries[key] = corrected = rows.copy()
            corrected["time"], corrected["lead"] = correct(rows["time"], rows["lead"])
            corrected["rank"] += (corrected["lead"] - rows["lead"]) / HOUR
        # Several counts of steps reveal the step's length.
        is_known = kind == "rollout" and len(np.unique(leads)) > 1
        for part in group:
            note = "" if is_known and part.note == AURORA_NOTE else part.note
            resolved[part] = replace(part, entries=entries[id(part.entries)], open_times=None, note=note)
    return [resolved.get(part, part) for part in parts]


def _add_lead_zero(
    parts: Sequence[Part], times: np.ndarray, leads: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """If there is one distinct lead, add the entries of `parts` at lead 0 to (`times`, `leads`)."""
    if len(np.unique(leads)) > 1:
        return times, leads
    initial = np.unique(np.concatenate([p.entries["time"][p.entries["lead"] == 0 * HOUR] for p in parts]))
    return np.concatenate([times, initial]), np.concatenate([leads, initial - initial])
