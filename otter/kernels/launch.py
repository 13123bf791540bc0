"""Launch Triton kernels without Triton's lookup of the compiled variant.

At batch size 1 that lookup takes longer than many kernels run, and would leave the GPU idle in RFT.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from otter.kernels.device import get_nvidia_capability

# Parameters that vary between calls. Kernels are specialised on the value of every other integer.
UNSPECIALISED = ["row_count", "token_count", "span", "site", "threshold", "height", "width", "shift"]


@cache
def is_hopper(device: torch.device) -> bool:
    return get_nvidia_capability(device)[:1] == (9,)


@cache
def count_sms(device: torch.device) -> int:
    """Return the number of streaming multiprocessors. The interpreter's 3 divide no tile count evenly."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


class Kernel:
    """A decorator that replaces `triton.jit`. Every tensor argument must be 16-byte aligned."""

    def __init__(self, function: Callable[..., None]) -> None:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        self.jit = triton.jit(function, do_not_specialize=[name for name in names if name in UNSPECIALISED])
        self.specialised = [name not in UNSPECIALISED for name in names]
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, int, int], *arguments: Any, warps: int = 4, stages: int = 3) -> None:
        signature = [
            value.dtype if isinstance(value, Tensor) else float if type(value) is float else value
            for value, specialised in zip(arguments, self.specialised, strict=True)
            if specialised
        ]
        key = (warps, stages, *signature)
        if compiled := self.compiled.get(key):
            compiled[grid](*arguments)
        else:  # the interpreter compiles nothing, so it always takes this branch
            self.compiled[key] = self.jit[grid](*arguments, num_warps=warps, num_stages=stages)
