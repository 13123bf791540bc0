"""Collective operations among the processes of a training run under torchrun."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class Transfer(Protocol):
    def wait(self) -> Any:
        """Make later operations follow the transfer. On a GPU this does not block the host."""


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    host_group: Any = None  # a gloo group, whose operations wait for neither a GPU nor other transfers

    def get_shard_indices(self, count: int) -> range:
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def get_shard(self, x: Tensor) -> Tensor:
        return x.chunk(self.world_size)[self.rank]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(x)
        return x

    def start_reduce_scatter(self, x: Tensor) -> Transfer:
        """Start to sum each rank's shard of `x` over the ranks, in place."""
        transfer = dist.reduce_scatter_tensor(self.get_shard(x), x, async_op=True)
        assert transfer is not None
        return transfer

    def start_all_gather(self, x: Tensor) -> Transfer:
        """Start to copy each rank's shard of `x` to the other ranks, in place."""
        transfer = dist.all_gather_into_tensor(x, self.get_shard(x), async_op=True)
        assert transfer is not None
        return transfer

    def broadcast(self, tensors: Iterable[Tensor], source_rank: int = 0) -> None:
        """Overwrite `tensors` with the values of `source_rank`."""
        for x in tensors if self.world_size > 1 else ():
            dist.broadcast(contiguous := x.contiguous(), source_rank)
            x.copy_(contiguous)

    def reduce_flags(self, *flags: bool) -> list[bool]:
        """Return, for each of `flags`, whether any rank has set it."""
        if self.world_size == 1:
            return list(flags)
        dist.all_reduce(counts := torch.tensor(flags, dtype=torch.int32, device="cpu"), group=self.host_group)
        return [count > 0 for count in counts.tolist()]

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier()


@contextmanager
def join_process_group(device: torch.device) -> Iterator[DistributedContext]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext()
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield DistributedContext(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    dist.destroy_process_group()
