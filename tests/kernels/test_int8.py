"""INT8: the CPU's reference against exact arithmetic, and the Triton kernels against the reference."""

import numpy as np
import pytest
import torch

from otter.data.synthetic.noise import create_random_batch
from otter.inference.ensemble import load_forecaster
from otter.kernels.cpu.kernels import CpuKernels
from otter.kernels.int8 import Int8Matmul
from otter.kernels.runner import install_kernels
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint
from tests import tiny

CPU = torch.device("cpu")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Tokens, inputs and outputs: partial tiles on every axis, then whole ones and a sum in several spans.
SHAPES = [(150, 40, 136), (2304, 128, 128)] + [(7200, 1536, 4096), (140_000, 320, 960)] * (DEVICE == "cuda")


def run_matmuls(matmul_class, shape, device="cpu"):
    """Return the inputs, and the three products. The tokens' gradients span two orders of magnitude."""
    torch.manual_seed(0)
    token_count, input_count, output_count = shape
    linear = torch.nn.Linear(input_count, output_count).requires_grad_(False)
    x, dy = torch.randn(token_count, input_count), torch.randn(token_count, output_count)
    dy *= 1e-6 * torch.logspace(0, -2, token_count)[:, None]
    dy[1] = 0
    inputs = x, dy, linear.weight.clone(), linear.bias.clone()
    linear.to(device)
    linear.weight.grad = torch.full_like(linear.weight, 1e-6)
    matmul = matmul_class(linear, torch.float32)
    matmul.refresh_weights([matmul])
    x_rows, dy_rows = matmul.quantise_rows(x.to(device)), matmul.quantise_rows(dy.to(device))
    products = (
        matmul.forward(x_rows),
        matmul.backward(x_rows.select_saved(), dy_rows),
        linear.weight.grad - 1e-6,
    )
    return inputs, [product.cpu() for product in products]


def round_rows(x):
    scales = np.abs(x).max(1, keepdims=True) / 127
    return np.rint(x / scales).astype(np.int64), scales


def test_reference_is_the_product_of_rounded_integers():
    (x, _, weight, bias), (y, _, _) = run_matmuls(Int8Matmul, SHAPES[0])
    (left, left_scales), (right, right_scales) = round_rows(x.numpy()), round_rows(weight.numpy())
    np.testing.assert_allclose(y, left @ right.T * left_scales * right_scales.T + bias.numpy(), atol=1e-6)


def test_reference_is_close_to_the_exact_products():
    (x, dy, weight, bias), products = run_matmuls(Int8Matmul, SHAPES[0])
    errors = list(map(tiny.compute_relative_error, products, (x @ weight.T + bias, dy @ weight, dy.T @ x)))
    assert all(0.002 < error < 0.03 for error in errors), errors


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_kernels_equal_the_reference(shape):
    kernels = pytest.importorskip("otter.kernels.int8_matmul", exc_type=ImportError)
    actual, expected = run_matmuls(kernels.TritonInt8Matmul, shape, DEVICE), run_matmuls(Int8Matmul, shape)
    errors = list(map(tiny.compute_relative_error, actual[1], expected[1]))
    # A GPU's division and square root are approximate, so a few values round to the next integer.
    assert all(error < (1e-3 if DEVICE == "cuda" else 1e-6) for error in errors), errors


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's attention rounds to 16 bits")
@pytest.mark.slow
def test_stage_in_the_interpreter_equals_the_cpu_reference(monkeypatch):
    from tests.kernels import test_stage

    actual = test_stage.run_stage(test_stage.SMALL, (5, 4), True, "int8")
    monkeypatch.setattr(
        test_stage,
        "fuse_network",
        lambda network, *_: install_kernels(network, CpuKernels(torch.float32, True)),
    )
    expected = test_stage.run_stage(test_stage.SMALL, (5, 4), True)
    errors = {name: tiny.compute_relative_error(actual[name], expected[name]) for name in expected}
    assert all(error < 1e-5 for error in errors.values()), errors


def test_cpu_trains_and_forecasts_with_rounded_products():
    losses = {}
    for precision in ("float32", "int8"):
        run = tiny.create_settings({"drop_path": 0, "scaled_output": True}, precision=precision)
        forecaster = tiny.create_forecaster(run)
        forecaster.network.head.weight.data.zero_()  # the first step's gradients are then rows of zeros
        trainer, batch = Trainer(forecaster, run.training), create_random_batch(forecaster.task, 4, 2, 1, CPU)
        losses[precision] = [float(trainer.step(step, 1, 1e-2, iter([batch])).values[0]) for step in range(6)]
        assert (trainer.kernels, trainer.engine.precision) == ("fused", precision)
    assert losses["int8"] != losses["float32"] and losses["int8"][-1] < losses["int8"][0]
    np.testing.assert_allclose(losses["int8"], losses["float32"], rtol=2e-3)
    checkpoint = Checkpoint(
        run, forecaster.task, forecaster.statistics, None, forecaster.network.state_dict(), {}
    )
    with torch.no_grad():
        expected = next(forecaster.rollout(batch, 1))
        rounded, exact = (
            next(load_forecaster(checkpoint, CPU, eager)[0].rollout(batch, 1)) for eager in (False, True)
        )
    assert torch.allclose(rounded, expected, atol=1e-6) and not torch.allclose(exact, expected, atol=1e-5)
