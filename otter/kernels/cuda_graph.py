"""A deterministic forecast step as a CUDA graph, because its 600 kernel launches are host-bound."""

from collections.abc import Callable

import torch
from torch import Tensor

from otter.model.randomness import RandomState

Forward = Callable[[Tensor, RandomState | None], Tensor]


class CudaGraph:
    """Replace a network's `forward`, without gradients. Each call overwrites the previous output."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None
        self.last_shape: torch.Size | None = None

    def __call__(self, x: Tensor, random_state: RandomState | None = None) -> Tensor:
        # The first pass for a shape compiles the kernels, which is not possible during capture.
        same_shape, self.last_shape = self.last_shape == x.shape, x.shape
        if not same_shape:
            self.captured = None
        if random_state is not None or not same_shape:
            return self.forward(x, random_state)
        if self.captured is None:
            graph, static_input = torch.cuda.CUDAGraph(), x.clone()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # loader threads keep working
                self.captured = graph, static_input, self.forward(static_input, None)
        graph, static_input, static_output = self.captured
        static_input.copy_(x)
        graph.replay()
        return static_output
