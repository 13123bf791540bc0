"""The path for Apple's GPU. Another GPU, or else the CPU itself, replaces that device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from otter.data.synthetic.noise import create_random_batch
from otter.kernels import device as devices
from otter.kernels import offload
from otter.training.trainer import Trainer
from tests import tiny

CPU, DEVICE = torch.device("cpu"), torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def allow_tiny_models(monkeypatch):
    monkeypatch.setattr(offload, "MIN_WIDTH", 16)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    yield
    devices.set_offload_device(None)


def train(device, model=None):
    """Return the trainer, and its losses and gradient norms with a validation after each step."""
    devices.set_offload_device(device)
    run = tiny.create_settings({"noise_channels": 4} | (model or {}), loss="crps", members=2)
    trainer, values = Trainer(tiny.create_forecaster(run), run.training), []
    batch = create_random_batch(trainer.forecaster.task, 4, 2, 2, CPU)
    for step in range(3):
        values += [*trainer.step(step, 2, 1e-2, iter([batch])).values.tolist(), trainer.validate([batch])]
    return trainer, values


def test_offloaded_training_matches_the_cpu(caplog):
    (_, expected), (trainer, actual) = train(None), train(DEVICE)
    assert isinstance(trainer.forecaster.network.forward, offload.OffloadedForward)
    assert actual == pytest.approx(expected, rel=1e-3)
    assert "untried" in caplog.text and "Apple GPU" in devices.get_device_name(CPU)


def test_wrong_device_falls_back_to_the_cpu(monkeypatch, caplog):
    class WrongSilu(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (
                func(*args, **kwargs or {}) * 1.1 if func.__name__ == "silu" else func(*args, **kwargs or {})
            )

    original = offload.functional_call

    def call_with_defect(*arguments):
        with WrongSilu():
            return original(*arguments)

    monkeypatch.setattr(offload, "functional_call", call_with_defect)
    assert train(DEVICE)[1] == train(None)[1]
    assert "Falling back to the CPU" in caplog.text


def test_apple_gpu_is_the_default_unless_the_cpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name, expected in ((None, torch.device("mps")), ("cpu", None), ("mps", torch.device("mps"))):
        assert (devices.select_device(name), devices.get_offload_device()) == (CPU, expected)
