"""AdaLN's second parameter group."""

import pytest
import torch
from pydantic import ValidationError

from otter.config.load import load_config
from otter.core.jobs import TrainJob
from otter.data.synthetic.noise import create_random_batch
from otter.kernels.engine import accelerate_network
from otter.model.randomness import RandomState, derive_member_keys
from otter.training.distributed import DistributedContext
from otter.training.loop import initialise_forecaster
from otter.training.optimiser import Optimiser
from otter.training.schedule import Schedule
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint
from tests import tiny

CPU = torch.device("cpu")
ADALN = {"noise_channels": 128, "dropout": 0, "drop_path": 0}
BRANCH = {"optimiser": "adamw", "learning_rate": 2e-4, "warmup_steps": 500, "weight_decay": 0.1}
CRPS = {"loss": "crps", "members": 2}


@pytest.mark.parametrize(
    ("peak", "expected"), [(5e-6, [5e-6 / 6, 5e-6, 2e-6]), (5e-7, [5e-7 / 6, 5e-7, 5e-7])]
)
def test_each_group_has_its_own_schedule(peak, expected):
    settings = {"learning_rate": peak, "warmup_steps": 3000, "length": "18001 steps", "noise_branch": BRANCH}
    training = tiny.create_settings(ADALN, **CRPS, **settings).training
    schedule = Schedule(training, 100)
    assert [schedule.get_learning_rate(step) for step in (499, 2999, 18_000)] == pytest.approx(expected)
    rates = [schedule.get_learning_rate(step, training.noise_branch) for step in (249, 499, 9250, 18_000)]
    assert rates == pytest.approx([1e-4, 2e-4, 1.01e-4, 2e-6])


def test_the_branch_follows_torch_adamw_and_the_backbone_is_unaffected():
    settings = CRPS | {"weight_decay": 0, "gradient_clip": 1e9}
    runs = [tiny.create_settings(ADALN, **settings, noise_branch=branch) for branch in (BRANCH, None)]
    networks = [tiny.create_forecaster(run).network for run in runs]
    grouped, single = (Optimiser(n, run.training, DistributedContext()) for n, run in zip(networks, runs))
    expected = {n: p.detach().clone() for n, p in grouped.gradients.parameters.items() if "modulation" in n}
    assert expected.keys() <= single.muon.keys()
    reference = torch.optim.AdamW(expected.values(), 0.3, betas=(0.9, 0.95), weight_decay=0.1)
    for _ in range(2):
        single.gradients.buffer.copy_(grouped.gradients.buffer.normal_())
        for name, weight in expected.items():
            weight.grad = grouped.gradients.parameters[name].grad.clone()
        grouped.step(1e-2, noise_learning_rate=0.3)
        single.step(1e-2)
        reference.step()
    torch.testing.assert_close(networks[0].state_dict(), networks[1].state_dict() | expected)


@pytest.mark.parametrize("eager", [False, True])
def test_a_child_starts_from_its_parents_forecasts_and_learns_a_spread(tmp_path, eager):
    parent_run, run = tiny.create_settings(), tiny.create_settings(ADALN, **CRPS, noise_branch=BRANCH)
    parent = tiny.create_forecaster(parent_run)
    static, weights = torch.zeros(1, *parent.task.shape).numpy(), parent.network.state_dict()
    Checkpoint(parent_run, parent.task, parent.statistics, static, weights, {}).save(tmp_path)
    machine = load_config("paper").machine
    job = TrainJob(name="child", settings=run, machine=machine, run_directory=tmp_path / "c", parent=tmp_path)
    child = initialise_forecaster(job, parent, 100, CPU)
    trainer, batch = Trainer(child, run.training, eager=eager), create_random_batch(child.task, 4, 2, 1, CPU)
    accelerate_network(parent.network, "float32", eager)
    state = RandomState(0, derive_member_keys(torch.arange(4), range(2)))
    with torch.no_grad():
        expected, members = next(parent.rollout(batch, 1)), next(child.rollout(batch, 1, state))
    torch.testing.assert_close(members, expected.expand_as(members), atol=1e-5, rtol=0)
    trainer.step(0, 1, 1e-6, iter([batch]), 1e-2)
    with torch.no_grad():
        assert next(child.rollout(batch, 1, state)).std(1).mean() > 1e-3


@pytest.mark.parametrize(
    ("model", "training", "message"),
    [
        ({}, {"noise_branch": BRANCH}, "needs model.noise_channels"),
        ({}, {"loss": "mae", "members": 2}, "MAE loss takes members: 1"),
        (ADALN, {"noise_branch": BRANCH, "final_learning_rate": 1e-3}, "noise_branch.learning_rate"),
    ],
)
def test_inconsistent_settings_are_refused(model, training, message):
    with pytest.raises(ValidationError, match=message):
        tiny.create_settings(model, **training)
