"""Merge the copies of a field that several files, or several entries of one file, provide."""

import numpy as np

TOLERANCE = 1e-3  # as a fraction of a field's range: above the error of packing into 12 bits


class FieldMerger:
    """Keeps one copy of each field, and its `metadata`: the lowest rank wins, then a copy without a defect.

    A field without a copy has rank inf. `conflicts` marks fields whose equally ranked copies differ.
    """

    def __init__(self, shape: tuple[int, ...], grid_shape: tuple[int, int], metadata: np.ndarray) -> None:
        self.values, self.metadata = np.empty((*shape, *grid_shape), np.float32), metadata
        self.ranks = np.full(shape, np.inf, np.float32)
        self.defective, self.conflicts = np.ones(shape, bool), np.zeros(shape, bool)

    def add_copies(self, indices: tuple[np.ndarray, ...], *copies: np.ndarray) -> None:
        """Merge `copies`, which are (values, metadata, ranks, defective), into the fields at `indices`."""
        indices = tuple(np.broadcast_arrays(*indices))
        shape, targets = indices[0].shape, (self.values, self.metadata, self.ranks, self.defective)
        is_unique = len(np.unique(np.ravel_multi_index(indices, self.ranks.shape))) == indices[0].size
        if is_unique and np.isinf(self.ranks[indices]).all():
            for target, source in zip(targets, copies):
                target[indices] = source
            return
        sources = [np.broadcast_to(array, shape + array.shape[len(shape) :]) for array in copies]
        values, _, ranks, defective = sources
        for copy in np.ndindex(shape):
            field = tuple(axis[copy] for axis in indices)
            new, current = (ranks[copy], defective[copy]), (self.ranks[field], self.defective[field])
            if new == current and not defective[copy]:
                difference = np.abs(self.values[field] - values[copy]).max()
                self.conflicts[field] |= difference > TOLERANCE * np.ptp(self.values[field])
            elif new <= current:
                self.conflicts[field] = False
                for target, source in zip(targets, sources):
                    target[field] = source[copy]
