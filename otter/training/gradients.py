"""The flat gradient buffer, and its exchange among ranks while the backward and forward passes run.

Each parameter has one owner. A bucket's gradients are summed onto their owners as soon as the last backward
pass of a step has completed them. The owners' new weights return through the same buffer, and the next
forward pass waits for each stage's weights only when it reaches that stage.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from otter.model.custom_network import CustomNetwork
from otter.model.layer import Layer, Stage
from otter.model.unet import UNet
from otter.runtime.errors import OtterError
from otter.training.buckets import list_layer_matrices, order_unet_parameters, plan_buckets
from otter.training.distributed import DistributedContext, Transfer

ALIGNMENT = 64  # elements; matmuls and vector loads need aligned addresses
Refresh = Callable[..., None]  # `Engine.refresh_weights`


def _compute_norm(flat: Tensor) -> Tensor:
    """Sum row by row, because a single float32 sum of a billion squares loses precision on a CPU."""
    norm: Tensor = torch.linalg.vector_norm(flat.view(ALIGNMENT, -1), dim=1).norm()
    return norm


class Gradients:
    """The gradients of a single rank, which owns every parameter."""

    def __init__(self, network: nn.Module) -> None:
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        detached = {name: parameter.detach() for name, parameter in self.parameters.items()}
        self.weights = {name: torch.view_as_real(x) if x.is_complex() else x for name, x in detached.items()}
        self.sizes = {name: -(-x.numel() // ALIGNMENT) * ALIGNMENT for name, x in self.weights.items()}
        self.owners, self.views = dict.fromkeys(self.parameters, 0), dict[str, Tensor]()
        self._allocate()

    def _allocate(self) -> None:
        self.buffer = next(iter(self.weights.values())).new_zeros(sum(self.sizes.values()))
        self._assign_views(list(self.parameters), self.buffer)

    def _assign_views(self, names: Sequence[str], flat: Tensor) -> None:
        for name in names:
            weight, parameter = self.weights[name], self.parameters[name]
            self.views[name] = view = flat.as_strided(weight.shape, weight.stride())
            parameter.grad = torch.view_as_complex(view) if parameter.is_complex() else view
            flat = flat[self.sizes[name] :]

    @contextmanager
    def overlap_reduction(self, loss: Tensor, used_layers: Iterable[Layer]) -> Iterator[None]:
        """Enclose a step's last backward pass, from `loss`. `used_layers` has each layer once per lead."""
        yield

    def start_reduction(self) -> None:
        """Start all transfers of gradients that have not started. Other collectives must follow this call."""

    def finish_reduction(self) -> Tensor:
        """Wait until this rank has the summed gradients of its parameters, and return the norm of all."""
        return _compute_norm(self.buffer)

    def update_weights(self, update: Callable[[list[str]], None]) -> None:
        """Call `update` on groups of this rank's parameters, distribute the weights, and zero the buffer."""
        update(list(self.parameters))
        self.buffer.zero_()

    def refresh_on_arrival(self, refresh: Refresh) -> None:
        refresh()

    def receive_weights(self) -> None:
        """Wait for all weights of the last update."""


class _Bucket(NamedTuple):
    flat: Tensor
    names: list[str]
    stage_index: int  # the first stage that needs any of its weights


class ShardedGradients(Gradients):
    def __init__(
        self, network: UNet | CustomNetwork, distributed: DistributedContext, moment_counts: Mapping[str, int]
    ) -> None:
        """`moment_counts` has, for each parameter, the number of optimiser tensors of its size."""
        self.network, self.distributed, self.moment_counts = network, distributed, moment_counts
        super().__init__(network)
        self._reductions, self._gathers = list[Transfer](), deque[tuple[_Bucket, Transfer]]()
        self._complete_ids, self._remaining_uses = set[int](), Counter[Layer]()
        self._backward_id: int | None = None  # autograd's, during the overlapped backward pass
        self._stale_stages: deque[tuple[int, Stage]] = deque()
        self._refresh: Refresh = lambda *_: None
        for name, parameter in self.parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(self._record_gradient, name))
        for layer in network.select_layers():
            layer.after_backward = partial(self._record_layer_use, layer)
        stages = network.stages if isinstance(network, UNet) else ()
        self._stages = [stage for stage in stages if isinstance(stage, Stage)]
        network.register_forward_pre_hook(partial(self._receive_before_forward, 0 if self._stages else None))
        for index, stage in enumerate(self._stages):
            stage.register_forward_pre_hook(partial(self._receive_before_forward, index))

    def _allocate(self) -> None:
        order = {name: index for index, name in enumerate(self.parameters)}
        if isinstance(self.network, UNet):
            order = {n: index for n, index in order_unet_parameters(self.network).items() if n in order}
        sizes, world_size = {name: self.sizes[name] for name in order}, self.distributed.world_size
        plan = plan_buckets(sizes, {n: size * self.moment_counts[n] for n, size in sizes.items()}, world_size)
        lengths = [world_size * max(sum(map(sizes.__getitem__, names)) for names in b) for b in plan]
        self.buffer, self.buckets = next(iter(self.weights.values())).new_zeros(sum(lengths)), list[_Bucket]()
        for shards, flat in zip(plan, self.buffer.split(lengths)):
            for rank, (names, shard) in enumerate(zip(shards, flat.chunk(world_size))):
                self._assign_views(names, shard)
                self.owners |= dict.fromkeys(names, rank)
            names = [name for shard_names in shards for name in shard_names]
            self.buckets.append(_Bucket(flat, names, min(map(order.__getitem__, names))))

    @contextmanager
    def overlap_reduction(self, loss: Tensor, used_layers: Iterable[Layer]) -> Iterator[None]:
        self._remaining_uses = Counter(used_layers)
        skipped = (layer for layer in self.network.select_layers() if layer not in self._remaining_uses)
        self._complete_ids = {id(matrix) for layer in skipped for matrix in list_layer_matrices(layer)}

        def record_backward_id(_: Tensor) -> None:
            self._backward_id = torch._C._current_graph_task_id()

        if loss.requires_grad:
            loss.register_hook(record_backward_id)
        try:
            yield
        finally:
            self._backward_id = None

    def _record_gradient(self, name: str, parameter: Tensor) -> None:
        if self._backward_id is None:
            return
        # Reentrant checkpointing runs nested backward passes, of which several may reach a parameter.
        if torch._C._current_graph_task_id() == self._backward_id:
            self._complete_ids.add(id(parameter))
            self._start_complete_buckets()
        elif id(parameter) in self._complete_ids:
            raise OtterError(
                f"{name} is used both inside and outside a reentrant checkpoint, which training on several "
                "GPUs does not support. Pass use_reentrant=False to checkpoint."
            )

    def _record_layer_use(self, layer: Layer) -> None:
        if self._backward_id is not None:
            self._remaining_uses[layer] -= 1
            if not self._remaining_uses[layer]:
                self._complete_ids.update(map(id, list_layer_matrices(layer)))
                self._start_complete_buckets()

    def _start_complete_buckets(self, all_complete: bool = False) -> None:
        """Start from the last bucket and skip none, since all ranks must start them in the same order."""
        for bucket in reversed(self.buckets[: len(self.buckets) - len(self._reductions)]):
            if not (all_complete or all(id(self.parameters[n]) in self._complete_ids for n in bucket.names)):
                return
            self._reductions.append(self.distributed.start_reduce_scatter(bucket.flat))

    def start_reduction(self) -> None:
        self.receive_weights()  # a rank without samples has run no forward pass
        self._start_complete_buckets(all_complete=True)

    def finish_reduction(self) -> Tensor:
        self.start_reduction()
        while self._reductions:
            self._reductions.pop(0).wait()
        norms = [_compute_norm(self.distributed.get_shard(bucket.flat)) for bucket in self.buckets]
        return self.distributed.all_reduce(torch.stack(norms).square().sum()).sqrt()

    def update_weights(self, update: Callable[[list[str]], None]) -> None:
        rank = self.distributed.rank
        for _, group in groupby(self.buckets, lambda bucket: bucket.stage_index):
            buckets = list(group)
            if names := [name for bucket in buckets for name in bucket.names if self.owners[name] == rank]:
                update(names)
                torch._foreach_copy_([self.views[n] for n in names], [self.weights[n] for n in names])
            self._gathers.extend((b, self.distributed.start_all_gather(b.flat)) for b in buckets)

    def refresh_on_arrival(self, refresh: Refresh) -> None:
        self._refresh, self._stale_stages = refresh, deque(enumerate(self._stages))

    def receive_weights(self) -> None:
        self._receive_before_forward(None)

    @torch.no_grad()
    def _receive_before_forward(self, stage_index: int | None, *_: Any) -> None:
        """Wait for the weights that are used before the stage after `stage_index`, or with None for all."""
        while self._gathers and (stage_index is None or self._gathers[0][0].stage_index <= stage_index):
            bucket, transfer = self._gathers.popleft()
            transfer.wait()
            if names := [name for name in bucket.names if self.owners[name] != self.distributed.rank]:
                torch._foreach_copy_([self.weights[n] for n in names], [self.views[n] for n in names])
            bucket.flat.zero_()
        while self._stale_stages and (stage_index is None or self._stale_stages[0][0] <= stage_index):
            with torch.autocast(self.buffer.device.type, enabled=False):
                self._refresh(self._stale_stages.popleft()[1].select_layers(None))
