"""Batches for training and scoring, prefetched by threads."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from otter.core.batch import Batch
from otter.data.dataset import Dataset
from otter.data.windows import EPOCH

THREADS = 8  # they mostly wait for the file system, without the GIL
TASK_BYTES = 2**24  # for smaller read tasks the scheduling overhead exceeds the gain
PREFETCH_BATCHES, PREFETCH_BYTES = 4, 2**30  # one batch is always prefetched, whatever its size


@dataclass(frozen=True)
class _PendingBatch:
    tensors: list[torch.Tensor]  # history, hours, target and per-sample static fields
    nbytes: int  # of history and target
    reads: list[Future[None]]


def iterate_batches(
    dataset: Dataset, requests: Iterable[tuple[Sequence[int], int]], history: int, device: torch.device
) -> Iterator[Batch]:
    """Yield one batch for each (starts, leads) of `requests`, in order. `history` and `leads` may be 0."""
    static = torch.from_numpy(dataset.static).to(device)
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    queue: deque[_PendingBatch] = deque()
    pool = ThreadPoolExecutor(THREADS, "loader")
    try:
        for starts, leads in requests:
            queue.append(_submit_reads(pool, dataset, np.asarray(starts), history, leads, stream is not None))
            while len(queue) > (PREFETCH_BATCHES if sum(b.nbytes for b in queue) <= PREFETCH_BYTES else 1):
                yield _transfer_batch(queue.popleft(), static, stream)
        while queue:
            yield _transfer_batch(queue.popleft(), static, stream)
    finally:
        pool.shutdown(cancel_futures=True)


def _submit_reads(
    pool: Executor, dataset: Dataset, starts: np.ndarray, history: int, leads: int, pinned: bool
) -> _PendingBatch:
    def allocate_tensor(*dimensions: int) -> torch.Tensor:
        shape = (len(starts), *dimensions, *dataset.task.shape)
        if pinned:
            return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True)
        return torch.from_numpy(np.empty(shape, np.float32))  # numpy requests huge pages: fewer page faults

    inputs, targets = (allocate_tensor(count, len(dataset.task.channels)) for count in (history, leads))
    static = allocate_tensor(len(dataset.task.statics) - len(dataset.static))
    input_array, target_array, static_array = inputs.numpy(), targets.numpy(), static.numpy()

    def read_samples(samples: np.ndarray) -> None:
        for sample in samples:
            dataset.read(starts[sample] - history + 1, history, input_array[sample])
            dataset.read(starts[sample] + 1, leads, target_array[sample])
            static_array[sample] = dataset.read_sample_static(starts[sample])

    nbytes = inputs.nbytes + targets.nbytes
    groups = np.array_split(np.arange(len(starts)), min(len(starts), 1 + nbytes // TASK_BYTES))
    reads = [pool.submit(read_samples, samples) for samples in groups]
    hours = torch.from_numpy((dataset.times[starts] - EPOCH) / np.timedelta64(1, "h"))
    return _PendingBatch([inputs, hours.pin_memory() if pinned else hours, targets, static], nbytes, reads)


def _transfer_batch(pending: _PendingBatch, static: torch.Tensor, stream: torch.cuda.Stream | None) -> Batch:
    for read in pending.reads:
        read.result()
    if stream is None:
        tensors = [tensor.to(static.device) for tensor in pending.tensors]
    else:
        # On a separate stream the copy overlaps the previous step, which the device is still computing.
        with torch.cuda.stream(stream):
            tensors = [tensor.to(static.device, non_blocking=True) for tensor in pending.tensors]
        compute_stream = torch.cuda.current_stream(static.device)
        compute_stream.wait_stream(stream)
        for tensor in tensors:
            tensor.record_stream(compute_stream)
    history, hours, target, sample_static = tensors
    return Batch(history, torch.cat([static.expand(len(hours), -1, -1, -1), sample_static], 1), hours, target)
