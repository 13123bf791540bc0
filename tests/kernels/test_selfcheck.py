"""The kernels' self-check. Stubs on the CPU replace the GPU kernels."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from otter.config.load import load_config
from otter.config.run import ModelSettings
from otter.data.synthetic.noise import create_random_batch
from otter.experiment.resolve import resolve_experiment
from otter.inference.ensemble import load_forecaster
from otter.kernels import selfcheck
from otter.kernels.cpu import matmul, processor
from otter.model.layer import Layer, run_eager
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint
from tests import tiny

CPU = torch.device("cpu")


def run_with_wrong_dropout(x, calls, dtype):
    return run_eager(
        x, [call._replace(ffn_dropout=call.ffn_dropout._replace(site=1)) for call in calls], dtype
    )


def raise_compiler_error(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("run", "defect"),
    [(run_eager, "None"), (run_with_wrong_dropout, "differ from"), (raise_compiler_error, "C compiler")],
)
def test_wrong_or_uncompilable_kernel_is_detected(monkeypatch, training, run, defect):
    def install_stub(network, precision):
        network.stages[0].run = run
        return SimpleNamespace(fused=True)

    monkeypatch.setattr(selfcheck, "accelerate_network", install_stub)
    compare = partial(
        selfcheck._compare_on_device,
        tiny.create_settings({"dropout": 0.5}).model,
        (9, 16),
        CPU,
        "bf16",
    )
    with torch.set_grad_enabled(training):
        assert defect in str(selfcheck.find_defect(compare, "bf16"))


@pytest.mark.parametrize("training", [True, False])
def test_wrong_bf16_matmul_is_detected_only_where_used(monkeypatch, training):
    def multiply_without_bias(a, b, bias=None):
        return multiply_matrices(a, b, None if a.dtype == torch.bfloat16 else bias)

    def choose_kernels(precision, width):
        model = tiny.create_settings({"width": width}).model
        return selfcheck.choose_kernels(model, (9, 16), CPU, precision, True, training)

    multiply_matrices = matmul.multiply_matrices
    monkeypatch.setattr(processor, "has_bf16", lambda: True)
    assert choose_kernels("bf16", 256) == "fused"
    monkeypatch.setattr(matmul, "multiply_matrices", multiply_without_bias)
    assert "differ from eager torch" in choose_kernels("bf16", 256)
    assert choose_kernels("float32", 256) == choose_kernels("bf16", 128) == "fused"


@pytest.mark.slow
def test_every_row_passes_on_cpu(monkeypatch):
    monkeypatch.setattr(processor, "has_bf16", lambda: True)  # so that both dtypes are checked
    models = {run.config.model for run in resolve_experiment(load_config("paper")).runs.values()}
    assert {selfcheck.choose_kernels(model, (9, 16), CPU, "bf16") for model in models} == {"fused"}


def test_forecast_falls_back_to_eager_on_request_or_failure(monkeypatch, caplog):
    forecaster = tiny.create_forecaster(run := tiny.create_settings())
    checkpoint = Checkpoint(
        run, forecaster.task, forecaster.statistics, None, forecaster.network.state_dict(), {}
    )

    def choose_kernels(eager):
        forecaster, _, kernels = load_forecaster(checkpoint, CPU, eager)
        return kernels, forecaster.network.stages[0].run is run_eager

    assert [choose_kernels(False), choose_kernels(True)] == [("fused", False), ("plain", True)]
    monkeypatch.setattr("otter.kernels.cpu.kernels.CpuKernels.activation_forward", raise_compiler_error)
    kernels, is_eager = choose_kernels(False)
    assert is_eager and "C compiler" in kernels
    assert "Falling back to eager torch" in caplog.text


def scale_in_training(layer, x, call):
    return x * 1.01 if layer.training else x


# An edit of a layer's output, and whether the fused kernels are still used in training and in forecasts.
EDITS = {
    "none": (lambda layer, x, call: x, True, True),
    "slight": (lambda layer, x, call: x * 1.001, False, False),
    "on large values": (lambda layer, x, call: x.clamp(-1e4, 1e4), False, False),
    "in training": (scale_in_training, False, True),
    "rare dropout": (lambda layer, x, call: F.dropout(x, 1e-9, layer.training), False, True),
    "gradient": (lambda layer, x, call: x * 0.5 + x.detach() * 0.5, False, False),
    "with DropPath": (lambda layer, x, call: x * call.scale, False, False),
    "without random state": (lambda layer, x, call: x if call.ffn_dropout.rate else x * 2, True, False),
}


@pytest.mark.parametrize(("edit", "trains", "forecasts"), EDITS.values(), ids=EDITS)
def test_edited_layer_falls_back_to_eager(monkeypatch, edit, trains, forecasts):
    forward, model = Layer.forward, tiny.create_settings().model
    monkeypatch.setattr(Layer, "forward", lambda layer, x, call: edit(layer, forward(layer, x, call), call))
    choices = [selfcheck.choose_kernels(model, (9, 16), CPU, "bf16", True, value) for value in (True, False)]
    assert [value == "fused" for value in choices] == [trains, forecasts], choices


def test_unknown_option_trains_with_eager_autograd(monkeypatch):
    class WithGain(ModelSettings):
        gain: bool = False

    def init_with_gain(layer, model, *arguments):
        original(layer, model, *arguments)
        layer.gain = torch.nn.Parameter(torch.ones(model.width)) if getattr(model, "gain", False) else None

    def forward_with_gain(layer, x, call):
        modes.add(layer.training)
        return forward(layer, x if layer.gain is None else x * layer.gain, call)

    original, forward, run, modes = (
        Layer.__init__,
        Layer.forward,
        tiny.create_settings({"drop_path": 0}),
        set(),
    )
    monkeypatch.setattr(Layer, "__init__", init_with_gain)
    monkeypatch.setattr(Layer, "forward", forward_with_gain)
    assert selfcheck.choose_kernels(WithGain(**run.model.to_dict()), (9, 16), CPU, "bf16") == "fused"
    forecaster = tiny.create_forecaster(
        run.model_copy(update={"model": WithGain(**run.model.to_dict(), gain=True)})
    )
    trainer, batch = Trainer(forecaster, run.training), create_random_batch(forecaster.task, 4, 2, 1, CPU)
    assert trainer.kernels == "plain, since the fused kernels lack model.gain"
    modes.clear()
    trainer.step(0, 1, 1e-2, iter([batch]))
    assert modes == {True} and forecaster.network.select_layers()[0].gain.std() > 1e-3
    modes.clear()
    trainer.validate([batch])
    assert modes == {False}
