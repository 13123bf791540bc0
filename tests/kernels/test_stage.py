"""The fused stage against the eager one: in bf16 on a GPU, otherwise in float32 in Triton's interpreter."""

import pytest
import torch

from otter.kernels.operands import QUANTISED_DTYPES
from otter.model.randomness import RandomState, derive_member_keys
from tests import tiny

fuse_network = pytest.importorskip(
    "otter.kernels.stage", reason="Triton is not installed", exc_type=ImportError
).fuse_network

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.02) if GPU else ("cpu", torch.float32, 1e-4)
TOLERANCES = {None: TOLERANCE, "fp8": 0.2, "int8": 0.06}  # by 8-bit precision
SMALL = {"width": 32, "heads": 2, "window": 2, "depths": [1], "dropout": 0.3, "drop_path": 0.1}
# Overrides of SMALL, and the grid shape.
VARIANTS = {
    "base": ({}, (5, 8)),
    "padded head, two parts": ({"width": 40, "heads": 1, "window": 3}, (7, 6)),
    "narrow head, gelu, no rope": ({"heads": 4, "ffn": "gelu", "rope": False, "dropout": 0}, (5, 4)),
    "masked seams": ({"masked_seams": "all", "window": 3, "heads": 1}, (13, 6)),
    "adaln": ({"noise_channels": 4}, (5, 4)),
}


def run_stage(model, shape, fused, precision=None, batch_size=2):
    network = tiny.create_forecaster(tiny.create_settings(model), shape, DEVICE).network
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    if fused:
        fuse_network(network, DTYPE, QUANTISED_DTYPES.get(precision))
    stage = network.stages[0]
    x, dy = torch.randn(2, batch_size, stage.layers[0].tokens, model["width"]).to(DEVICE)
    random_state = RandomState(
        2, derive_member_keys(torch.arange(batch_size, device=DEVICE), range(1)), group=0
    )
    assert len(stage.select_layers(random_state)) == 2
    noise = random_state.generate_noise(4) if model.get("noise_channels") else None
    y = stage(x.requires_grad_(), random_state, noise, torch.float32)
    y.backward(dy)
    with torch.no_grad():
        evaluated = stage(x, None, None, torch.float32)
    # Subtract the residual path, which would dominate the relative error.
    results = {"y": y - x, "evaluated": evaluated - x, "dx": x.grad - dy}
    return results | {name: parameter.grad for name, parameter in stage.named_parameters()}


def compute_errors(model, shape, precision=None, batch_size=2):
    eager, fused = (
        run_stage(model, shape, use_kernels, precision, batch_size) for use_kernels in (False, True)
    )
    return {name: tiny.compute_relative_error(fused[name], eager[name]) for name in eager}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_outputs_and_gradients_match_eager(variant):
    overrides, shape = VARIANTS[variant]
    errors = compute_errors(SMALL | overrides, shape)
    assert all(value < TOLERANCE for value in errors.values()), errors


@pytest.mark.parametrize(("precision", "ffn"), [("fp8", "swiglu"), ("fp8", "gelu"), ("int8", "gelu")])
@pytest.mark.slow
def test_8_bits_match_within_rounding_error(precision, ffn):
    if GPU and precision == "fp8" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no FP8")
    errors = compute_errors(SMALL | {"ffn": ffn}, (5, 4), precision)
    assert errors["y"] > 0.002, "nothing was rounded"
    assert all(value < TOLERANCES[precision] for value in errors.values()), errors


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.slow
def test_matmuls_with_epilogues_match_eager(monkeypatch, precision):
    if GPU and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper uses them")
    monkeypatch.setattr("otter.kernels.epilogue.MIN_ROW_COUNT", 1)
    monkeypatch.setattr("otter.kernels.launch.is_hopper", lambda device: True)
    monkeypatch.setattr("otter.kernels.stage.apply_rope", None)
    monkeypatch.setattr("otter.kernels.stage.activation_forward", None)
    errors = compute_errors(SMALL | {"width": 256, "heads": 4}, (5, 4), precision)
    assert all(value < TOLERANCES[precision] for value in errors.values()), errors


@pytest.mark.skipif(not GPU, reason="the paper's sizes take hours in the interpreter")
@pytest.mark.parametrize(
    "overrides",
    [{}, {"width": 2304}, {"width": 1280}, {"window": 5}, {"masked_seams": "poles", "ffn": "gelu"}],
    ids=str,
)
def test_paper_sizes_match_eager(overrides):
    errors = compute_errors(SMALL | {"width": 1536, "heads": 16, "window": 15} | overrides, (61, 120))
    assert all(value < TOLERANCE for value in errors.values()), errors


@pytest.mark.skipif(not GPU, reason="the paper's sizes take hours in the interpreter")
@pytest.mark.parametrize(("width", "window", "shape"), [(1536, 15, (121, 240)), (320, 16, (129, 128))])
def test_paper_sizes_match_eager_in_int8(width, window, shape):
    errors = compute_errors(SMALL | {"width": width, "heads": 16, "window": window}, shape, "int8")
    assert all(value < TOLERANCES["int8"] for value in errors.values()), errors
