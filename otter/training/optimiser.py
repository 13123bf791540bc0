"""Muon for the matrices and AdamW for the other parameters, each on the rank that owns it."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from otter.config.run import TrainingSettings
from otter.kernels.operands import skip_view_tracking
from otter.model.custom_network import CustomNetwork
from otter.model.unet import UNet
from otter.training.distributed import DistributedContext
from otter.training.gradients import Gradients, ShardedGradients
from otter.training.muon import Matrix, apply_muon_step, select_muon_ops

_apply_adamw = partial(adamw, fused=True, amsgrad=False, eps=1e-8, maximize=False)


class Optimiser:
    def __init__(
        self,
        network: UNet | CustomNetwork,
        training: TrainingSettings,
        distributed: DistributedContext,
        fused: bool = False,
        cpu_dtype: torch.dtype | None = None,
    ) -> None:
        """`fused` and `cpu_dtype` come from the `Engine`."""
        self.training, self.distributed, self.noise_names = training, distributed, set[str]()
        if training.noise_branch and isinstance(network, UNet):
            self.noise_names.update(network.list_noise_parameters())
        groups = dict.fromkeys(self.noise_names, training.noise_branch)
        self.matrix_counts = {
            name: count
            for name, count in network.select_muon_matrices(training.muon_embedding).items()
            if (groups.get(name) or training).optimiser == "muon"
        }
        if distributed.world_size == 1:
            self.gradients = Gradients(network)
        else:
            moment_counts = {n: 1 if n in self.matrix_counts else 2 for n, _ in network.named_parameters()}
            self.gradients = ShardedGradients(network, distributed, moment_counts)
        # These three have only the parameters that this rank owns.
        self.state: dict[str, Tensor] = {}
        self.muon: dict[str, list[Matrix]] = {}
        self.adam: dict[str, tuple[Tensor, ...]] = {}
        for name in (name for name, rank in self.gradients.owners.items() if rank == distributed.rank):
            self.state |= (state := self._create_state(name))
            tensors = self.gradients.weights[name], self.gradients.views[name], *state.values()
            if matrix_count := self.matrix_counts.get(name):
                views = (x.view(len(x), -1).chunk(matrix_count) for x in tensors)
                self.muon[name] = list(map(Matrix, *views))
            else:
                self.adam[name] = tensors
        shapes = [matrix.weight.shape for matrices in self.muon.values() for matrix in matrices]
        self.ops = select_muon_ops(shapes, self.gradients.buffer.device, fused, cpu_dtype)

    @skip_view_tracking()
    def step(
        self,
        learning_rate: float,
        unused_modules: Collection[nn.Module] = (),
        noise_learning_rate: float | None = None,
    ) -> Tensor:
        """Sum and clip the gradients, update all but `unused_modules`, and return the norm.

        `noise_learning_rate` applies to `training.noise_branch`, and defaults to `learning_rate`.
        """
        training, parameters = self.training, self.gradients.parameters
        norm = self.gradients.finish_reduction()
        clip = (training.gradient_clip / (norm + 1e-6)).clamp(max=1)
        unused_ids = {id(parameter) for module in unused_modules for parameter in module.parameters()}

        def update_groups(owned_names: list[str]) -> None:
            names = [name for name in owned_names if id(parameters[name]) not in unused_ids]
            backbone_names = [name for name in names if name not in self.noise_names]
            self._update(backbone_names, clip, learning_rate, training.weight_decay)
            if training.noise_branch:
                rate = learning_rate if noise_learning_rate is None else noise_learning_rate
                noise_names = [name for name in names if name in self.noise_names]
                self._update(noise_names, clip, rate, training.noise_branch.weight_decay)

        self.gradients.update_weights(update_groups)
        return norm

    def gather_state(self) -> dict[str, Tensor]:
        """Return, on rank 0, the state of all parameters on the CPU. Every rank must call this."""
        gathered: dict[str, Tensor] = {}
        for name, owner in self.gradients.owners.items():
            for key, placeholder in self._create_state(name).items():
                self.distributed.broadcast([value := self.state.get(key, placeholder)], owner)
                gathered |= {key: value.cpu()} if self.distributed.rank == 0 else {}
        return gathered

    def _create_state(self, name: str) -> dict[str, Tensor]:
        weight = self.gradients.weights[name]
        state = {f"{name}.momentum": torch.zeros_like(weight)}
        if name not in self.matrix_counts:
            state |= {f"{name}.square": torch.zeros_like(weight), f"{name}.steps": weight.new_zeros(())}
        return state

    def _update(self, names: list[str], clip: Tensor, rate: float, decay: float) -> None:
        matrices = [matrix for name in names for matrix in self.muon.get(name, ())]
        apply_muon_step(matrices, clip, rate, self.training.muon_momentum, decay, self.ops)
        if adam_tensors := [self.adam[name] for name in names if name in self.adam]:
            weights, gradients, means, squares, steps = map(list, zip(*adam_tensors))
            torch._foreach_mul_(gradients, clip)
            beta1, beta2 = self.training.adam_betas
            tensors = weights, gradients, means, squares, list[Tensor](), steps
            _apply_adamw(*tensors, beta1=beta1, beta2=beta2, lr=rate, weight_decay=decay)
