"""A forecast step in chunks of a few samples."""

from dataclasses import replace

import torch
from torch import Tensor

from otter.kernels.cpu.processor import select_matmul_backend
from otter.model.randomness import RandomState
from otter.model.unet import UNet

# Limit for the widest activation, which then fits the cache and the blocks that the allocator reuses.
CHUNK_BYTES = 2**24


class ChunkedForward:
    """Replace the `forward` of `network`, so that its memory does not grow with the batch size."""

    def __init__(self, network: UNet) -> None:
        self.forward = network.forward
        (row_count, column_count), model = network.tiling.tokens, network.model
        max_width = max(network.embed.weight[0].numel(), 2 * model.hidden_width, 3 * model.width)
        self.max_samples = max(1, CHUNK_BYTES // (4 * row_count * column_count * max_width))

    def __call__(self, x: Tensor, random_state: RandomState | None = None) -> Tensor:
        with select_matmul_backend():
            return self._run_chunks(x, random_state)

    def _run_chunks(self, x: Tensor, random_state: RandomState | None) -> Tensor:
        if (chunk_count := -(-len(x) // self.max_samples)) == 1:
            return self.forward(x, random_state)
        if random_state is None:
            return torch.cat([*map(self.forward, x.tensor_split(chunk_count))])
        chunks = zip(x.tensor_split(chunk_count), random_state.samples.tensor_split(chunk_count))
        return torch.cat([self.forward(chunk, replace(random_state, samples=keys)) for chunk, keys in chunks])
