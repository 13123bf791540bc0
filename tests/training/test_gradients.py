"""The overlapped exchange of gradients and weights, and the sharded optimiser state."""

import shutil
from dataclasses import dataclass, field
from itertools import repeat
from types import SimpleNamespace

import pytest
import torch

from otter.config.load import load_config
from otter.core.jobs import TrainJob
from otter.data.synthetic.noise import create_random_batch, create_synthetic_task
from otter.model.forecaster import Forecaster
from otter.runtime.errors import Interrupted, OtterError
from otter.training.buckets import order_unet_parameters, plan_buckets
from otter.training.distributed import DistributedContext
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint
from tests import tiny
from tests.training.jobs import CPU, run_on_ranks, train_in_process

MODEL = {"drop_path": 0.3, "drop_path_group": 1, "time_periods": 2, "noise_channels": 4}
BRANCH = {"optimiser": "adamw", "learning_rate": 3e-3, "warmup_steps": 0, "weight_decay": 0.1}
CHECKPOINTED = """
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self, inputs, outputs, shape, outside=False):
        super().__init__()
        self.outside = outside
        self.first, self.shared = nn.Conv2d(inputs, 8, 1), nn.Conv2d(8, 8, 1)
        self.last = nn.Conv2d(8, outputs, 1)

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.shared, x, use_reentrant=True)
        return self.last(self.shared(x) if self.outside else x)
"""


@dataclass(frozen=True)
class RecordingContext(DistributedContext):
    """A rank without peers. It checks that no gradient changes after its transfer has started."""

    events: list[str] = field(default_factory=list)

    def all_reduce(self, x):
        self.events.append("all_reduce")
        return x

    def broadcast(self, tensors, source_rank=0):
        pass

    def start_reduce_scatter(self, x):
        in_backward, sent = torch._C._current_graph_task_id() != -1, x.clone()
        self.events.append("early" if in_backward else "late")
        return SimpleNamespace(wait=lambda: torch.testing.assert_close(x, sent, rtol=0, atol=0))

    def start_all_gather(self, x):
        return SimpleNamespace(wait=lambda: self.events.append("weights"))


def run_step(forecaster, training, leads, **options):
    trainer = Trainer(forecaster, training, distributed := RecordingContext(0, 2), 1, **options)
    trainer.memory = SimpleNamespace(count_recomputed_steps=lambda *_: leads - 1)
    trainer.step(0, leads, 1e-2, repeat(batch := create_random_batch(forecaster.task, 1, 2, leads, CPU)))
    return trainer, distributed.events, batch


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("leads", [1, 3])
def test_complete_gradients_are_sent_during_the_backward_pass(eager, leads):
    run = tiny.create_settings(MODEL, loss="crps", members=2)
    forecaster = tiny.create_forecaster(run)
    trainer, events, batch = run_step(forecaster, run.training, leads, eager=eager)
    assert events.count("early") > events.count("late")
    assert events[-2:] == ["all_reduce"] * 2  # so all ranks start the collectives in one order
    events.clear()
    forecaster.network.stages[1].register_forward_hook(lambda *_: events.append("middle stage"))
    next(forecaster.rollout(batch, 1))
    assert events[0] == events[-1] == "weights" and "middle stage" in events
    assert not trainer.optimiser.gradients.buffer.any()


def test_reentrant_checkpoints_never_send_an_incomplete_gradient(tmp_path):
    (tmp_path / "net.py").write_text(CHECKPOINTED)

    def run_network(**options):
        run = tiny.create_settings({"network": f"{tmp_path}/net.py:Net", "options": options})
        run_step(Forecaster(run.model, *create_synthetic_task((5, 8), 3, 1)), run.training, 1)

    run_network()
    with pytest.raises(OtterError, match="use_reentrant=False"):
        run_network(outside=True)


@pytest.mark.parametrize("world_size", [2, 3, 4, 8])
def test_the_papers_state_is_shared_equally_with_little_padding(world_size):
    with torch.device("meta"):
        network = Forecaster(load_config("paper").model, *create_synthetic_task((121, 240), 82, 5)).network
    parameters = dict(network.named_parameters())
    sizes = {name: parameters[name].numel() for name in order_unet_parameters(network)}
    states = {name: size * (1 if parameters[name].ndim == 2 else 2) for name, size in sizes.items()}
    buckets = plan_buckets(sizes, states, world_size)
    assert sorted(name for shards in buckets for names in shards for name in names) == sorted(parameters)
    for rank in range(world_size):
        owned = sum(states[name] for shards in buckets for name in shards[rank])
        assert owned == pytest.approx(sum(states.values()) / world_size, rel=0.05)
    padded = sum(world_size * max(sum(map(sizes.get, names)) for names in shards) for shards in buckets)
    assert padded < 1.12 * sum(sizes.values())


@pytest.mark.slow
@pytest.mark.usefixtures("single_thread")
def test_a_run_resumes_on_other_numbers_of_ranks(dataset_path, tmp_path):
    training = {"length": "6 steps", "rollout": [1, 2], "validations": 1, "validation_starts": 3}
    settings = tiny.create_settings(MODEL, **training, loss="crps", members=2, noise_branch=BRANCH)
    job = TrainJob(name="run", settings=settings, machine=load_config("demo").machine, run_directory=tmp_path)
    expected = train_in_process(job.model_copy(update={"run_directory": tmp_path / "one"}), dataset_path)
    with pytest.raises(Interrupted):
        train_in_process(job, dataset_path, interrupt=True)
    run_on_ranks(job, dataset_path, 3, interrupt=True)
    assert max(tmp_path.glob("resume/step-*")).name == "step-000000002.safetensors"
    shutil.copytree(tmp_path / "resume", tmp_path / "back" / "resume")
    run_on_ranks(job, dataset_path, 2)
    resumed = train_in_process(job.model_copy(update={"run_directory": tmp_path / "back"}), dataset_path)
    for actual in (Checkpoint.load(tmp_path), resumed):
        for name, weight in expected.weights.items():
            assert tiny.compute_relative_error(actual.weights[name], weight) < 1e-3, name
