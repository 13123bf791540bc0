"""Checkpoint a scoring job's progress, so that it can resume after a time limit."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from otter.data.store import read_arrays, write_arrays
from otter.runtime.errors import Interrupted
from otter.runtime.stopping import StopSignal

SAVE_MINUTES = 30  # limits the work lost to a crash or a preemption
ArrayGetter = Callable[[], dict[str, np.ndarray]]


class Journal:
    """The progress of one pass over batches: `arrays` holds the results of the first `batch_count`."""

    def __init__(self, path: Path, stop: StopSignal) -> None:
        self.path, self.stop = path, stop
        record, self.arrays = read_arrays(path) if path.exists() else ({"done": 0}, {})
        self.batch_count: int = record["done"]
        self.saved_at = self.advanced_at = time.monotonic()

    def advance(self, get_arrays: ArrayGetter, save: bool = False) -> None:
        advance_journals({self: get_arrays}, save)


def advance_journals(journals: Mapping[Journal, ArrayGetter], save: bool = False) -> None:
    """Count one batch in each journal. Save it with its getter's arrays if `save` is set or a save is due."""
    now, latest = time.monotonic(), max(journals, key=lambda journal: journal.advanced_at)
    is_stopping = latest.stop.is_due(2 * (now - latest.advanced_at))
    for journal, get_arrays in journals.items():
        journal.batch_count, journal.advanced_at = journal.batch_count + 1, now
        if save or is_stopping or now - journal.saved_at > 60 * SAVE_MINUTES:
            write_arrays(journal.path, {"done": journal.batch_count}, **journal.arrays | get_arrays())
            journal.saved_at = time.monotonic()
    if is_stopping:
        raise Interrupted(f"Saved the scores of {latest.batch_count} batches. Run it again to continue.")
