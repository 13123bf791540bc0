"""Divide a network's parameters into buckets, the unit of a transfer, and each bucket among the ranks."""

from collections.abc import Mapping

from torch import Tensor, nn

from otter.model.layer import Layer
from otter.model.unet import UNet

MAX_BUCKET_COUNT = 32
MAX_PADDING_FACTOR = 1.1  # a collective needs shards of equal size
Shards = list[list[str]]  # the names of each rank's parameters in one bucket


def list_layer_matrices(layer: Layer) -> list[Tensor]:
    return [linear.weight for linear in (layer.qkv, layer.out, layer.ffn_in, layer.ffn_out)]


def order_unet_parameters(network: UNet) -> dict[str, int]:
    """Map each name, in the order of the forward pass, to the last stage that starts before its use.

    The layers' small parameters come first, since their gradients are known to be complete only at the end.
    """
    resampling: list[list[nn.Module]] = [[down] for down in network.down]
    resampling += [[*pair] for pair in zip(network.up, network.fuse)]
    resampling.append([network.head])
    stage_indices: dict[int, int] = {}
    for index, (stage, following) in enumerate(zip(network.stages, resampling)):
        layers = (module for module in stage.modules() if isinstance(module, Layer))
        parameters = [matrix for layer in layers for matrix in list_layer_matrices(layer)]
        parameters += [parameter for module in following for parameter in module.parameters()]
        stage_indices |= dict.fromkeys(map(id, parameters), index)
    names = {id(parameter): name for name, parameter in network.named_parameters()}
    first = {name: 0 for key, name in names.items() if key not in stage_indices}
    return first | {names[key]: index for key, index in stage_indices.items()}


def _split_evenly(sizes: Mapping[str, int], world_size: int) -> tuple[Shards, int]:
    """Return shards of about equal size, and the largest size."""
    shards, totals = [list[str]() for _ in range(world_size)], [0] * world_size
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        index = totals.index(min(totals))
        shards[index].append(name)
        totals[index] += sizes[name]
    return shards, max(totals)


def plan_buckets(sizes: Mapping[str, int], state_sizes: Mapping[str, int], world_size: int) -> list[Shards]:
    """Return buckets of consecutive names of `sizes`, in its order. Each rank gets an equal `state_sizes`."""
    buckets, pending, min_size = list[Shards](), dict[str, int](), sum(sizes.values()) / MAX_BUCKET_COUNT
    for remaining, name in reversed(list(enumerate(sizes))):
        pending[name] = sizes[name]
        if (total := sum(pending.values())) >= min_size or not remaining:
            shards, shard_size = _split_evenly(pending, world_size)
            if shard_size * world_size <= MAX_PADDING_FACTOR * total or not remaining:
                buckets.insert(0, shards)
                pending = {}

    def count_state(names: list[str]) -> int:
        return sum(state_sizes[name] for name in names)

    loads = [0] * world_size
    for shards in sorted(buckets, key=lambda b: min(map(count_state, b)) - max(map(count_state, b))):
        ranks = sorted(range(world_size), key=loads.__getitem__)
        for rank, names in zip(ranks, sorted(shards, key=count_state, reverse=True)):
            shards[rank] = names
            loads[rank] += count_state(names)
    return buckets
