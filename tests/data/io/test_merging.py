"""The choice among copies of a field, in one call and in several."""

import numpy as np
import pytest

from otter.data.io.merging import FieldMerger


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    ("copies", "expected_index", "is_conflict"),
    [
        # Each copy is (offset of the values, rank, defective).
        ([(0, 6, False), (1, 0, False), (2, 6, False)], 1, False),
        ([(0, 0, True), (1, 6, False)], 0, False),
        ([(0, 0, True), (1, 0, False), (2, 0, True)], 1, False),
        ([(0, 0, False), (1e-4, 0, False)], 0, False),
        ([(0, 0, False), (1, 0, False), (0, 0, False)], 0, True),
        ([(0, 6, False), (1, 6, False), (2, 0, False)], 2, False),
    ],
)
def test_the_best_copy_is_kept_with_its_metadata(copies, expected_index, is_conflict, batch_size):
    offsets, ranks, defective = map(np.array, zip(*copies))
    values = (offsets[:, None, None] + np.eye(2)).astype(np.float32)
    merger = FieldMerger((2,), (2, 2), np.full(2, -1))
    for start in range(0, len(copies), batch_size):
        batch = np.arange(len(copies))[start : start + batch_size]
        merger.add_copies((0 * batch,), values[batch], batch, ranks[batch], defective[batch])
    assert np.array_equal(merger.values[0], values[expected_index])
    assert merger.metadata.tolist() == [expected_index, -1]
    assert merger.conflicts.tolist() == [is_conflict, False]
