"""The disk space that a plan needs."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from otter.pipeline.plan import Plan
from otter.runtime.files import find_existing_ancestor


class DiskUsage(NamedTuple):
    """In bytes."""

    data: float
    weights: float  # with their public copies
    checkpoints: float  # of one run in progress

    @classmethod
    def from_plan(cls, plan: Plan, data_bytes: float, parameter_counts: Sequence[int]) -> Self:
        """A run has two checkpoints while it writes a third, each with the weights and up to two moments."""
        copies = 1 if plan.experiment.is_rehearsal else 2
        return cls(data_bytes, 4 * copies * sum(parameter_counts), 36 * max(parameter_counts, default=0))

    def group_by_disk(self, plan: Plan) -> Iterator[tuple[Path, float, int]]:
        """Yield a directory on each file system, with the bytes needed and free there. Quotas are ignored."""
        needed, paths = Counter[int](), {}
        for root, size in (
            (plan.store.data_root, self.data),
            (plan.store.root, self.weights + self.checkpoints),
        ):
            path = find_existing_ancestor(root)
            needed[path.stat().st_dev] += int(size)
            paths[path.stat().st_dev] = path
        return ((paths[disk], size, shutil.disk_usage(paths[disk]).free) for disk, size in needed.items())
