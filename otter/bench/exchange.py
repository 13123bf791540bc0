"""Time the training steps of two CPU ranks whose link is so slow that it needs half of a backward pass."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

from otter.config.load import load_config
from otter.config.run import RunConfig
from otter.core.batch import Batch
from otter.data.synthetic.noise import create_random_batch, create_synthetic_task
from otter.model.forecaster import Forecaster
from otter.model.randomness import RandomState, derive_member_keys
from otter.runtime.temporary import create_temporary_directory
from otter.training.distributed import DistributedContext, Transfer
from otter.training.trainer import Trainer

# The paper's depths and batch. Without DropPath, all steps do the same work.
MODEL = {"width": 64, "heads": 2, "window": 4, "harmonics_degree": 4, "drop_path": 0}
SHAPE, CHANNEL_COUNT, MICRO_BATCH = (33, 64), 4, 4
WORLD_SIZE, ROUND_COUNT, STEP_COUNT, BACKWARD_FRACTION = 2, 5, 3, 0.5
Mode = Literal["overlapped", "blocking", "none"]
MODES: tuple[Mode, ...] = ("overlapped", "blocking", "none")


class _DelayedTransfer(NamedTuple):
    transfer: Transfer | None
    end_time: float

    def wait(self) -> None:
        if self.transfer:
            self.transfer.wait()
        time.sleep(max(0, self.end_time - time.perf_counter()))


@dataclass
class _Link:
    """A link that carries one transfer at a time."""

    mode: Mode = "blocking"
    seconds_per_element: float = 0
    end_time: float = 0

    def delay_transfer(self, transfer: Transfer, x: Tensor) -> Transfer:
        self.end_time = max(self.end_time, time.perf_counter()) + x.numel() * self.seconds_per_element
        delayed = _DelayedTransfer(transfer, self.end_time)
        if self.mode == "overlapped":
            return delayed
        delayed.wait()
        return _DelayedTransfer(None, 0)


@dataclass(frozen=True)
class _SlowContext(DistributedContext):
    link: _Link = field(default_factory=_Link)
    gathered: dict[int, Tensor] = field(default_factory=dict)  # realistic weights for the mode "none"

    def all_reduce(self, x: Tensor) -> Tensor:
        _DelayedTransfer(None, self.link.end_time).wait()
        return super().all_reduce(x)

    def start_reduce_scatter(self, x: Tensor) -> Transfer:
        if self.link.mode == "none":
            return _DelayedTransfer(None, 0)
        return self.link.delay_transfer(super().start_reduce_scatter(x), x)

    def start_all_gather(self, x: Tensor) -> Transfer:
        if self.link.mode == "none":
            x.copy_(self.gathered[x.data_ptr()])
            return _DelayedTransfer(None, 0)
        transfer = self.link.delay_transfer(super().start_all_gather(x), x)
        if x.data_ptr() not in self.gathered:  # the first step is blocking
            self.gathered[x.data_ptr()] = x.clone()
        return transfer


def _time_backward_pass(trainer: Trainer, batch: Batch) -> float:
    trainer.receive_weights()
    state = RandomState(0, derive_member_keys(batch.hours, range(1)))
    with trainer.engine.select_backend():
        loss = trainer.loss(next(trainer.forecaster.rollout(batch, 1, state)), batch.target[:, 0])
        start_time = time.perf_counter()
        loss.backward()
    seconds = time.perf_counter() - start_time
    trainer.optimiser.gradients.buffer.zero_()
    return seconds


def _run_rank(rank: int, directory: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", (directory / "store").as_uri(), rank=rank, world_size=WORLD_SIZE)
    paper, distributed = load_config("paper"), _SlowContext(rank, WORLD_SIZE)
    run = RunConfig.model_validate({"model": paper.model.to_dict() | MODEL, "training": paper.training})
    forecaster = Forecaster(run.model, *create_synthetic_task(SHAPE, CHANNEL_COUNT, 1))
    trainer, link = Trainer(forecaster, run.training, distributed, MICRO_BATCH), distributed.link
    batch = create_random_batch(forecaster.task, MICRO_BATCH, run.model.history, 1, forecaster.device)

    def time_step() -> float:
        start_time = time.perf_counter()
        trainer.step(0, 1, run.training.final_learning_rate, repeat(batch))
        return time.perf_counter() - start_time

    time_step()
    pass_seconds = min(_time_backward_pass(trainer, batch) for _ in range(2 * STEP_COUNT))
    total = distributed.all_reduce(torch.tensor(pass_seconds * len(trainer.split_micro_batches(1))))
    backward_seconds, element_count = float(total) / WORLD_SIZE, len(trainer.optimiser.gradients.buffer)
    link.seconds_per_element = BACKWARD_FRACTION * backward_seconds / (2 * element_count)
    times = defaultdict(list)
    for mode in MODES * ROUND_COUNT:
        link.mode = mode
        time_step()  # a step includes the arrival of the previous one's weights
        times[mode].append(sum(time_step() for _ in range(STEP_COUNT)) / STEP_COUNT)
        trainer.receive_weights()
    seconds = {mode: min(values) for mode, values in times.items()}
    state_size = torch.tensor(sum(x.numel() for x in trainer.optimiser.state.values()))
    record = {
        "seconds": seconds["overlapped"],
        "plain_seconds": seconds["blocking"],
        "no_exchange_seconds": seconds["none"],
        "overhead_percent": 100 * (seconds["overlapped"] / seconds["none"] - 1),
        "backward_seconds": backward_seconds,
        "link_seconds": BACKWARD_FRACTION * backward_seconds,
        "state_fraction": int(state_size) / int(distributed.all_reduce(state_size)),
        "parameters": sum(parameter.numel() for parameter in forecaster.parameters()),
    }
    (directory / f"{rank}.json").write_text(json.dumps(record))
    dist.destroy_process_group()


def measure_exchange(device: torch.device) -> dict[str, Any]:
    """Return rank 0's step times in the fastest rounds. It uses two CPU cores, whatever `device` is."""
    with create_temporary_directory() as directory:
        spawn(_run_rank, (directory.absolute(),), WORLD_SIZE)
        return dict(json.loads((directory / "0.json").read_text())) | {"device": "2 CPU ranks"}
