"""One optimiser step, and validation, for both the training loop and `otter bench`."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from otter.config.run import TrainingSettings
from otter.core.batch import Batch
from otter.kernels.engine import accelerate_network, check_precision
from otter.kernels.selfcheck import FUSED, choose_kernels
from otter.model.custom_network import CustomNetwork
from otter.model.forecaster import Forecaster
from otter.model.layer import Layer
from otter.model.randomness import RandomState, derive_member_keys, fork_random_state, hash_int32
from otter.model.user_code import wrap_user_errors
from otter.training.distributed import DistributedContext
from otter.training.loss import Loss
from otter.training.memory import MemoryBudget
from otter.training.optimiser import Optimiser


class StepResult(NamedTuple):
    values: Tensor  # the loss and the gradient norm, still on the device
    flops: int  # of the forward and backward passes of all ranks, without recomputation


class Trainer:
    def __init__(
        self,
        forecaster: Forecaster,
        training: TrainingSettings,
        distributed: DistributedContext | None = None,
        micro_batch: int | None = None,
        eager: bool = False,
    ) -> None:
        self.forecaster, self.training, self.micro_batch = forecaster, training, micro_batch
        self.distributed = distributed = distributed or DistributedContext()
        model, network, device = forecaster.model, forecaster.network, forecaster.device
        check_precision(precision := training.precision, device)
        self.kernels = choose_kernels(model, forecaster.task.shape, device, precision, not eager)
        self.engine = accelerate_network(network, precision, self.kernels != FUSED)
        self.optimiser = Optimiser(network, training, distributed, self.engine.fused, self.engine.cpu_dtype)
        self.loss = Loss(forecaster.task, training, device)
        self.memory = MemoryBudget.measure(forecaster, training.members)
        if isinstance(network, CustomNetwork):
            network.require_stochastic(training.members)  # this also counts its FLOPs before timing starts
            if training.compile:
                network.compile_training()

    def split_micro_batches(self, leads: int) -> list[range]:
        """Split this rank's batch indices evenly into ranges that fit in memory and in one DropPath group."""
        max_size, ranges = self.micro_batch or self.memory.fit_micro_batch(leads), list[range]()
        for _, group in groupby(self.distributed.get_shard_indices(self.training.batch), self._get_group):
            indices = list(group)
            count = -(-len(indices) // max_size)
            bounds = [indices[0] + len(indices) * part // count for part in range(count + 1)]
            ranges += map(range, bounds[:-1], bounds[1:])
        return ranges

    def step(
        self,
        step: int,
        leads: int,
        learning_rate: float,
        batches: Iterator[Batch],
        noise_learning_rate: float | None = None,
    ) -> StepResult:
        """Train on one of `batches` per range of `split_micro_batches(leads)`, without a device sync.

        On several ranks, the new weights arrive during the next forward pass, or in `receive_weights`.
        """
        training, network, device = self.training, self.forecaster.network, self.forecaster.device
        key, total = hash_int32("train", training.seed, step), torch.zeros((), device=device)
        has_custom_code = self.forecaster.model.network or self.loss.custom_function
        gradients, micro_batches = self.optimiser.gradients, self.split_micro_batches(leads)
        for indices in micro_batches:
            samples = torch.arange(indices.start, indices.stop, device=device)
            member_keys = derive_member_keys(samples, range(training.members))
            state = RandomState(key, member_keys, self._get_group(indices.start))
            batch, recompute = next(batches), self.memory.count_recomputed_steps(len(indices), leads)
            with fork_random_state(hash_int32(key, indices.start), device), self.engine.select_backend():
                loss = self._compute_loss(self.loss, batch, state, recompute) / training.batch
                used_layers, is_last = self._iterate_used_layers(state, leads), indices is micro_batches[-1]
                with (
                    wrap_user_errors("The backward pass") if has_custom_code else nullcontext(),
                    gradients.overlap_reduction(loss, used_layers) if is_last else nullcontext(),
                ):
                    loss.backward()
            total += loss.detach()
        gradients.start_reduction()
        self.distributed.all_reduce(total)  # here, since it would otherwise wait for the new weights
        unused_layers, flops = set(network.select_layers()), 0
        for group, group_indices in groupby(range(training.batch), self._get_group):
            pass_count = len(list(group_indices)) * training.members
            for lead in range(leads):
                layers = network.select_layers(RandomState(key, total, group, lead))
                unused_layers.difference_update(layers)
                flops += 3 * pass_count * network.count_flops(layers)
        with self.engine.select_backend():
            norm = self.optimiser.step(learning_rate, unused_layers, noise_learning_rate)
        gradients.refresh_on_arrival(self.engine.refresh_weights)
        if isinstance(network, CustomNetwork):  # a checkpoint has only the buffers of rank 0
            tensors = network.state_dict(keep_vars=True).values()
            self.distributed.broadcast(x.detach() for x in tensors if not isinstance(x, torch.nn.Parameter))
        return StepResult(torch.stack([total, norm]), flops)

    def receive_weights(self) -> None:
        self.optimiser.gradients.receive_weights()

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> float:
        """Return the mean loss over the `batches` of all ranks, with fixed seeds for the members."""
        self.receive_weights()
        device, settings = self.forecaster.device, self.training.validation_settings
        sums = torch.zeros(2, dtype=torch.float64, device=device)
        loss = Loss(self.forecaster.task, settings, device) if self.training.validated_as else self.loss
        for batch in batches:
            member_keys = derive_member_keys(batch.hours, range(settings.members))
            state = RandomState(hash_int32("validation"), member_keys) if settings.is_ensemble else None
            with fork_random_state(0, device), self.engine.select_backend():
                sums[0] += self._compute_loss(loss, batch, state)
            sums[1] += len(batch.hours)
        self.distributed.all_reduce(sums)
        return float(sums[0] / sums[1])

    def _iterate_used_layers(self, state: RandomState, leads: int) -> Iterator[Layer]:
        for lead in range(leads):
            yield from self.forecaster.network.select_layers(replace(state, lead=lead))

    def _get_group(self, batch_index: int) -> int | None:
        model = self.forecaster.model
        return batch_index // model.drop_path_group if model.drop_path else None

    def _compute_loss(
        self, loss: Loss, batch: Batch, state: RandomState | None, recompute: int = 0
    ) -> Tensor:
        """Return the loss summed over samples and averaged over leads."""
        truths = batch.target.unbind(1)
        forecasts = self.forecaster.rollout(batch, len(truths), state, recompute)
        return torch.stack([loss(x, self.forecaster.normalise(y)) for x, y in zip(forecasts, truths)]).mean()
