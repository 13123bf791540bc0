"""Build forecasters from checkpoints, and roll out their ensemble members."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from otter.config.run import RunConfig
from otter.core.batch import Batch
from otter.core.task import Task
from otter.kernels.cpu.processor import choose_matmul_dtype
from otter.kernels.engine import accelerate_forecasts, choose_forecast_precision
from otter.kernels.selfcheck import EAGER, FUSED, choose_kernels
from otter.model.forecaster import Forecaster
from otter.model.randomness import RandomState, derive_member_keys, hash_int32
from otter.runtime.errors import OtterError
from otter.weights.checkpoint import Checkpoint

Files = Sequence[Path]
MEMBER_BATCH_SIZE = 5  # members per forward pass, which bounds the memory of activations


def load_forecaster(
    checkpoint: Checkpoint, device: torch.device, eager: bool = False
) -> tuple[Forecaster, RunConfig, str]:
    """Return the accelerated forecaster, its settings and its kernels' name.

    8 bits fall back to bf16 where `device` lacks them.
    """
    model = checkpoint.settings.model
    precision = choose_forecast_precision(checkpoint.settings.training.precision, device)
    kernels = choose_kernels(model, checkpoint.task.shape, device, precision, not eager, False)
    eager, matmul_dtype = kernels != FUSED, torch.float32
    if device.type == "cpu" and not eager:  # no float32 copy of the weights is ever made
        matmul_dtype = choose_matmul_dtype(precision, model.width)
    forecaster = checkpoint.build_forecaster(device, matmul_dtype)
    accelerate_forecasts(forecaster.network, precision, eager)
    return forecaster, checkpoint.settings, kernels


def _roll_out_member(
    forecaster: Forecaster, batch: Batch, leads: int, key: int, member: int
) -> Iterator[Tensor]:
    """Roll out one `member` with DropPath, one start at a time, since each start skips other layers."""
    rollouts = []
    for index, sample in enumerate(derive_member_keys(batch.hours, range(member, member + 1)).split(1)):
        single = Batch(**{name: value[index : index + 1] for name, value in vars(batch).items()})
        rollouts.append(forecaster.rollout(single, leads, RandomState(key, sample, int(sample))))
    return (forecaster.denormalise(torch.cat(states)) for states in zip(*rollouts))


def _roll_out_members(
    forecaster: Forecaster, batch: Batch, leads: int, members: range, key: int | None
) -> Iterator[Tensor]:
    """Yield (B, len(members), C, H, W) in physical units. With `key` None, nothing is random."""
    if key is not None and _samples_drop_path(forecaster):
        return _roll_out_member(forecaster, batch, leads, key, members.start)
    random_state = None if key is None else RandomState(key, derive_member_keys(batch.hours, members))
    return map(forecaster.denormalise, forecaster.rollout(batch, leads, random_state))


def _samples_drop_path(forecaster: Forecaster) -> bool:
    return bool(forecaster.model.sampled_drop_path and forecaster.model.drop_path)


class MemberSource(NamedTuple):
    """A model and a random stream. With a seed and a start, they determine the member of each index."""

    forecaster: Forecaster
    stream: int | None  # None for a deterministic model

    def split_members(self, lead_counts: Sequence[int]) -> Iterator[range]:
        """Yield the members of each forward pass. Member m has `lead_counts[m]` leads, in falling order."""
        size = 1 if _samples_drop_path(self.forecaster) else MEMBER_BATCH_SIZE
        for _, members in itertools.groupby(range(len(lead_counts)), lead_counts.__getitem__):
            yield from (range(chunk[0], chunk[-1] + 1) for chunk in itertools.batched(members, size))

    def roll_out(self, batch: Batch, leads: int, members: range, seed: int) -> Iterator[Tensor]:
        def roll_out_with(purpose: str) -> Iterator[Tensor]:
            key = None if self.stream is None else hash_int32(purpose, seed, self.stream)
            return _roll_out_members(self.forecaster, batch, leads, members, key)

        if self.forecaster.spread_factors is None:
            return roll_out_with("forecast")
        pair = roll_out_with("forecast"), roll_out_with("twin")
        return map(self.forecaster.calibrate_member, *pair, range(leads))


@dataclass(frozen=True)
class Ensemble:
    """One run, or several whose members are pooled."""

    runs: tuple[tuple[Forecaster, RunConfig], ...]
    kernels: str = EAGER
    streams: tuple[int, ...] = ()  # the random stream of each run; empty: its index

    @classmethod
    def from_runs(
        cls, runs: Iterable[tuple[Forecaster, RunConfig, str]], streams: tuple[int, ...] = ()
    ) -> "Ensemble":
        """Pool the results of `load_forecaster`."""
        forecasters, settings, kernels = zip(*runs)
        return cls(tuple(zip(forecasters, settings)), "; ".join(dict.fromkeys(kernels)), streams)

    @classmethod
    def load(
        cls, run_directories: Sequence[Path], device: torch.device, eager: bool = False, code: Files = ()
    ) -> "Ensemble":
        """Load and pool `run_directories`. `code` lists the user's files that define custom networks."""
        checkpoints = [Checkpoint.load(path).locate_code(code, path) for path in run_directories]
        for path, checkpoint in zip(run_directories, checkpoints):
            if checkpoint.task != checkpoints[0].task:
                raise OtterError(f"Cannot pool {path} and {run_directories[0]}: channels or grid differ.")
        return cls.from_runs(load_forecaster(checkpoint, device, eager) for checkpoint in checkpoints)

    @property
    def task(self) -> Task:
        return self.runs[0][0].task

    @property
    def history(self) -> int:
        return max(settings.model.history for _, settings in self.runs)

    @property
    def sources(self) -> list[MemberSource]:
        pairs = zip(self.runs, self.streams or range(len(self.runs)), strict=True)
        return [MemberSource(model, i if run.training.is_ensemble else None) for (model, run), i in pairs]

    def rollout(self, batch: Batch, leads: int, members: int = 1, seed: int = 0) -> Iterator[Tensor]:
        """Yield (B, runs * members, C, H, W) in physical units for each lead.

        A member depends on the seed, its start time and its index, and not on the rest of the batch.
        """
        return (
            state for *_, state in roll_out_requests({0: RolloutRequest(self, members, leads)}, batch, seed)
        )


class RolloutRequest(NamedTuple):
    ensemble: Ensemble
    members: int  # from each run
    lead_count: int


def _count_member_leads(requests: Iterable[RolloutRequest]) -> dict[MemberSource, list[int]]:
    """Return, for each member of each source, the largest lead count among the `requests` that use it."""
    lead_counts: dict[MemberSource, list[int]] = {}
    for ensemble, members, lead_count in requests:
        for source in ensemble.sources:
            if members > 1 and source.stream is None:
                raise OtterError(f"The model is deterministic. For {members} members, train it on CRPS.")
            pairs = itertools.zip_longest(lead_counts.get(source, ()), [lead_count] * members, fillvalue=0)
            lead_counts[source] = [max(pair) for pair in pairs]
    return lead_counts


@torch.no_grad()
def roll_out_requests(
    requests: Mapping[int, RolloutRequest], batch: Batch, seed: int
) -> Iterator[tuple[int, int, Tensor]]:
    """Yield (request key, lead index, forecast (B, runs * members, C, H, W)), in the order of the leads.

    A member that several `requests` use is rolled out once. Forecasts may share memory: do not modify them.
    """
    lead_counts = _count_member_leads(requests.values())
    rollouts = {
        (source, members): source.roll_out(batch, counts[members.start], members, seed)
        for source, counts in lead_counts.items()
        for members in source.split_members(counts)
    }
    for lead in range(max((request.lead_count for request in requests.values()), default=0)):
        # Dropping a finished rollout frees its input frames.
        rollouts = {
            (s, members): r for (s, members), r in rollouts.items() if lead < lead_counts[s][members[0]]
        }
        states = {key: next(rollout) for key, rollout in rollouts.items()}
        for index, request in requests.items():
            if lead < request.lead_count:
                yield index, lead, _gather_members(states, request)
        states.clear()


def _gather_members(states: dict[tuple[MemberSource, range], Tensor], request: RolloutRequest) -> Tensor:
    parts = [
        state[:, : request.members - members.start]
        for expected_source in request.ensemble.sources
        for (source, members), state in states.items()
        if source == expected_source and members.start < request.members
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
