"""Choose the micro-batch size and the recomputed rollout steps that fit in device memory."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from otter.core.batch import Batch
from otter.kernels.device import get_available_memory
from otter.model.custom_network import CustomNetwork
from otter.model.forecaster import Forecaster
from otter.model.randomness import RandomState

# In addition to saved activations: the temporaries of the backward pass and Muon, and library workspaces.
OVERHEAD_FACTOR, RESERVE_BYTES = 1.1, 2 * 2**30
# Live tensors per lead and sample, even if recomputed: the forecast, loss terms and (prefetched) targets.
FIELDS_PER_LEAD = 6


def measure_activation_bytes(forecaster: Forecaster) -> int:
    """Return the bytes that one step of one sample saves for the backward pass, without DropPath."""
    task, network, zeros = forecaster.task, forecaster.network, forecaster.mean.new_zeros
    history = zeros(1, forecaster.model.history, len(task.channels), *task.shape)
    batch = Batch(history, zeros(1, len(task.statics), *task.shape), zeros(1).double(), history[:, :0])
    storages = {}

    def record_storage(saved: Tensor) -> None:
        if saved.layout == torch.strided:  # a sparse tensor has no single storage
            storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage()

    mode = network.enter_measurement_mode() if isinstance(network, CustomNetwork) else nullcontext()
    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: history), mode:
        next(forecaster.rollout(batch, 1, RandomState(0, zeros(1).int())))
    for parameter in forecaster.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@dataclass(frozen=True)
class MemoryBudget:
    available_bytes: int
    step_bytes: int  # for one sample, with all its members
    lead_bytes: int

    @classmethod
    def measure(cls, forecaster: Forecaster, members: int) -> "MemoryBudget":
        task, device = forecaster.task, forecaster.device
        step_bytes = max(1, int(measure_activation_bytes(forecaster) * OVERHEAD_FACTOR))
        field_bytes = 4 * len(task.channels) * task.shape[0] * task.shape[1]
        available_bytes = get_available_memory(device) - (RESERVE_BYTES if device.type == "cuda" else 0)
        return cls(available_bytes, members * step_bytes, members * FIELDS_PER_LEAD * field_bytes)

    def fit_micro_batch(self, leads: int) -> int:
        """Return the largest micro-batch size that needs no recomputation, and at least 1."""
        return max(1, self.available_bytes // (leads * (self.step_bytes + self.lead_bytes)))

    def count_recomputed_steps(self, samples: int, leads: int) -> int:
        """Return the minimum number of rollout steps to recompute. The last step never is."""
        free_bytes = self.available_bytes - samples * leads * self.lead_bytes
        return leads - min(leads, max(1, free_bytes // (samples * self.step_bytes)))
