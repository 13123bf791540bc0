"""The CPU fast path against eager torch. Torch emulates bf16 on processors that lack it."""

from contextlib import nullcontext
from functools import cache
from itertools import repeat

import numpy as np
import pytest
import torch

from otter.data.synthetic.noise import create_random_batch
from otter.inference.ensemble import load_forecaster
from otter.kernels.cpu import attention, muon, processor
from otter.kernels.cpu.kernels import apply_dropout_
from otter.kernels.engine import accelerate_forecasts, accelerate_network
from otter.model.layer import run_eager
from otter.model.randomness import RandomState, derive_member_keys
from otter.training import progress
from otter.training.muon import orthogonalise_batch
from otter.training.trainer import Trainer
from otter.weights.checkpoint import Checkpoint
from tests import tiny

CPU = torch.device("cpu")
# Overrides of the tiny model, and the grid shape.
VARIANTS = {
    "base": ({"dropout": 0.3, "drop_path": 0.3}, (9, 16)),
    "gelu, no rope": ({"ffn": "gelu", "rope": False, "drop_path": 0}, (9, 8)),
    "no dropout, patch 1": ({"dropout": 0, "drop_path": 0, "patch": 1, "harmonics_degree": None}, (4, 8)),
    "masked, padded, patch 3": ({"masked_seams": "all", "window": 3, "patch": 3, "depths": [1]}, (16, 17)),
    "adaln": ({"noise_channels": 4, "masked_seams": "poles"}, (9, 8)),
    "acoustics, heads 20 wide": (
        {"width": 40, "window": 4, "depths": [1], "history": 2, "harmonics_degree": None}
        | {"fourier_position": [4, 0.1, 720], "reversible_normalisation": True, "noise_channels": 4},
        (8, 16),
    ),
    "plus": (tiny.PLUS | {"heads": 1}, (9, 8)),
}


@pytest.fixture
def bf16(monkeypatch):
    monkeypatch.setattr(processor, "has_bf16", lambda: True)
    monkeypatch.setattr(processor, "MIN_BF16_WIDTH", 16)


def run_rollout(variant, precision, eager):
    model, shape = VARIANTS[variant]
    forecaster = tiny.create_forecaster(tiny.create_settings(model), shape)
    for parameter in forecaster.parameters():
        parameter.grad = torch.zeros_like(parameter)
    assert accelerate_network(forecaster.network, precision, eager).precision == precision
    assert (forecaster.network.stages[0].run is run_eager) == eager
    batch = create_random_batch(forecaster.task, 2, 2, 2, CPU)
    random_state = RandomState(0, derive_member_keys(batch.hours, range(2)), group=0)
    last = list(forecaster.rollout(batch, 2, random_state, recompute=int(not eager)))[-1]
    (last - batch.target[:, -1:]).square().mean().backward()
    results = {name: parameter.grad for name, parameter in forecaster.named_parameters()}
    with torch.no_grad():
        members, deterministic = (next(forecaster.rollout(batch, 1, state)) for state in (random_state, None))
    states = {"trained": last, "members": members, "deterministic": deterministic}
    return results | {name: state - batch.history[:, -1:] for name, state in states.items()}


@cache
def compute_reference(variant):
    return run_rollout(variant, "float32", True)


def find_max_error(variant, precision, backend=nullcontext):
    eager = compute_reference(variant)
    with backend():
        fused = run_rollout(variant, precision, False)
    return max(
        (np.nan_to_num(tiny.compute_relative_error(fused[name], eager[name]), nan=1), name) for name in eager
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_forecasts_and_gradients_match_in_float32(variant):
    assert find_max_error(variant, "float32") < (1e-5,)


@pytest.mark.parametrize("variant", VARIANTS)
def test_forecasts_and_gradients_match_with_selected_backend(variant):
    assert find_max_error(variant, "float32", processor.select_matmul_backend) < (1e-5,)


@pytest.mark.parametrize("variant", VARIANTS)
def test_forecasts_match_with_small_window_blocks(monkeypatch, variant):
    monkeypatch.setattr(attention, "MAX_BLOCK_SCORES", 100)
    assert find_max_error(variant, "float32") < (1e-5,)


@pytest.mark.parametrize("variant", VARIANTS)
def test_forecasts_and_gradients_match_in_bf16(bf16, variant):
    assert (1e-3,) < find_max_error(variant, "bf16") < (0.04,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_masks_match_eager(dtype):
    dropout = RandomState(-5, derive_member_keys(torch.arange(3), range(2))).create_dropout(0.3, 7, "ffn")
    x = torch.randn(6, 70, 33).to(dtype)
    assert torch.equal(apply_dropout_(x.flatten(0, 1).clone(), dropout), dropout(x).flatten(0, 1))


def test_bf16_preserves_small_change_of_large_state(bf16):
    """A change of 0.001 in a state near 1, a quarter of the bf16 spacing, reaches the first stage."""
    forecaster = tiny.create_forecaster(tiny.create_settings())
    network, recorded = forecaster.network, []
    accelerate_network(network, "bf16")
    network.stages[0].register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0]))
    x = torch.ones(1, network.embed.in_channels, 9, 16)
    with torch.no_grad():
        outputs = [network(x), network(x + 0.001)]
    assert (
        tiny.compute_relative_error(
            recorded[1] - recorded[0], 0.001 * network.embed.weight.sum((1, 2, 3)).expand_as(recorded[0])
        )
        < 0.01
    )
    assert all(y.dtype == torch.float32 and not torch.equal(y, y.bfloat16().float()) for y in outputs)


@pytest.mark.parametrize(
    ("features", "onednn_built", "precision", "width", "dtype", "uses_onednn"),
    [
        ("AVX512 avx512_bf16 sse4a", True, "bf16", 256, torch.bfloat16, True),
        ("AVX512 avx512_bf16", True, "bf16", 1536, torch.bfloat16, False),
        ("AVX512 avx512_bf16 sse4a amx_bf16", True, "bf16", 1536, torch.bfloat16, False),
        ("AVX512 avx512_bf16 sse4a rounds", True, "bf16", 1536, torch.bfloat16, False),
        ("AVX512 avx512_bf16 sse4a", True, "bf16", 128, torch.float32, True),
        ("AVX512 avx512_bf16", True, "float32", 1536, torch.float32, False),
        ("AVX512 avx512_bf16 sse4a", False, "bf16", 1536, torch.float32, False),
        ("AVX512", True, "bf16", 1536, torch.float32, False),
        ("AVX2 sse4a", True, "bf16", 1536, torch.float32, False),
        ("DEFAULT neon bf16", False, "bf16", 1536, torch.float32, False),
    ],
)
def test_cpu_features_and_settings_select_dtype_and_backend(
    monkeypatch, features, onednn_built, precision, width, dtype, uses_onednn
):
    capability, *flags = features.split()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: onednn_built)
    supported = (lambda: True) if onednn_built else None
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", supported, raising=False)
    original_matmul = torch.matmul

    def emulate_onednn(a, b):
        allowed = torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        a = a.bfloat16() if allowed and "rounds" in flags else a
        return original_matmul(a.double(), b.double()).float()

    monkeypatch.setattr(torch.Tensor, "__matmul__", emulate_onednn)
    assert processor.choose_matmul_dtype(precision, width) == dtype
    assert processor.prefers_onednn.__wrapped__() == uses_onednn


def test_backend_is_restored_after_each_step(monkeypatch):
    """The setting is process-wide, so it must be restored, also after an exception."""
    monkeypatch.setattr(processor, "prefers_onednn", lambda: True)
    matmul, forecaster, recorded = (
        torch.backends.mkldnn.matmul,
        tiny.create_forecaster(tiny.create_settings()),
        [],
    )
    previous, network = matmul.fp32_precision, forecaster.network
    network.stages[0].register_forward_pre_hook(lambda *_: recorded.append(matmul.fp32_precision))
    batch = create_random_batch(forecaster.task, 2, 2, 1, CPU)
    for eager in (True, False):
        trainer = Trainer(forecaster, tiny.create_settings().training, eager=eager)
        recorded.clear()
        trainer.step(0, 1, 1e-3, repeat(batch))
        trainer.validate([batch])
        assert set(recorded) == {previous if eager else "bf16"} and matmul.fp32_precision == previous
    accelerate_forecasts(network, "float32")
    with torch.no_grad(), pytest.raises(RuntimeError):
        network(torch.ones(1, 1, 9, 16))
    assert matmul.fp32_precision == previous


@pytest.mark.parametrize("shape", [(2, 260, 260), (1, 900, 390), (2, 24, 100)], ids=str)
def test_symmetric_matmul_preserves_newton_schulz_result(shape):
    torch.manual_seed(0)
    x = torch.randn(shape)
    x /= torch.linalg.matrix_norm(x, keepdim=True)
    actual = orthogonalise_batch(x, muon.multiply_symmetric)
    assert tiny.compute_relative_error(actual, orthogonalise_batch(x.double())) < 2e-5


@pytest.mark.parametrize("decay", [0, 1, 3])
@pytest.mark.parametrize("shape", [(64, 64), (200, 48)], ids=str)
def test_newton_schulz_is_stable_in_bf16(shape, decay):
    """Gradients are nearly low-rank, where iterating on the Gram matrix would diverge."""
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    x = u * torch.arange(1.0, min(shape) + 1) ** -decay @ v
    result = orthogonalise_batch((x / x.norm()).bfloat16()[None])[0].float()
    assert torch.linalg.matrix_norm(result, 2) < 1.25
    assert (u.T @ result @ v.T).diagonal()[:4].min() > 0.6


@pytest.mark.parametrize("variant", ["base", "adaln"])
@pytest.mark.parametrize("stochastic", [False, True])
def test_chunked_forecast_matches_eager(variant, stochastic):
    def run_forecast(eager):
        forecaster = tiny.create_forecaster(tiny.create_settings(model), shape)
        network = forecaster.network
        accelerate_forecasts(network, "float32", eager)
        network.stages[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        if not eager:
            network.forward.max_samples = 3
        torch.manual_seed(0)
        batch = create_random_batch(forecaster.task, 7, 2, 0, CPU)
        random_state = RandomState(3, derive_member_keys(torch.arange(7), range(1))) if stochastic else None
        with torch.no_grad():
            return next(forecaster.rollout(batch, 1, random_state)) - batch.history[:, -1:]

    (model, shape), sizes = VARIANTS[variant], []
    assert tiny.compute_relative_error(run_forecast(False), run_forecast(True)) < 1e-5
    assert sizes == [3, 2, 2, 7]


def train_steps(trainer, steps):
    for step in steps:
        torch.manual_seed(step)
        batch = create_random_batch(trainer.forecaster.task, 4, 2, 1, CPU)
        trainer.step(step, 1, 1e-2, iter([batch]))
    return torch.cat([parameter.detach().flatten() for parameter in trainer.forecaster.parameters()])


def create_trainer(precision, eager=False):
    run = tiny.create_settings(precision=precision)
    return Trainer(tiny.create_forecaster(run), run.training, eager=eager)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bf16", 0.2)])
def test_training_matches_eager(bf16, precision, tolerance):
    fused, eager = create_trainer(precision), create_trainer(precision, eager=True)
    assert (fused.engine.precision, eager.engine.precision) == (precision, "float32")
    start = train_steps(eager, [])
    assert (
        tiny.compute_relative_error(
            train_steps(fused, range(3)) - start, train_steps(eager, range(3)) - start
        )
        < tolerance
    )


def test_resuming_in_bf16_is_bit_identical(bf16, tmp_path):
    stopped, resumed = create_trainer("bf16"), create_trainer("bf16")
    train_steps(stopped, range(2))
    progress.save_progress(tmp_path, stopped, progress.Progress("run", curves=[[0.0] * 7] * 2))
    progress.restore_progress(tmp_path, resumed, "run")
    assert torch.equal(train_steps(resumed, range(2, 4)), train_steps(create_trainer("bf16"), range(4)))


@pytest.mark.parametrize(("precision", "dtype"), [("float32", torch.float32), ("bf16", torch.bfloat16)])
def test_forecast_holds_one_copy_of_weights(bf16, tmp_path, precision, dtype):
    run = tiny.create_settings(precision=precision)
    trained = tiny.create_forecaster(run)
    weights, static = trained.network.state_dict(), np.ones((1, 9, 16), np.float32)
    Checkpoint(run, trained.task, trained.statistics, static, weights, {}).save(tmp_path)
    loaded, *_ = load_forecaster(Checkpoint.load(tmp_path), CPU)
    network = loaded.network
    for layer, matmuls in network.stages[0].run.layers.items():
        for name, matmul in matmuls._asdict().items():
            assert (matmul.weight.data_ptr(), matmul.weight.dtype) == (
                getattr(layer, name).weight.data_ptr(),
                dtype,
            )
    assert network.down[0].weight.dtype == dtype
    assert network.embed.weight.dtype == network.head.weight.dtype == torch.float32
    accelerate_forecasts(trained.network, precision)
    batch = create_random_batch(trained.task, 2, 2, 0, CPU)
    with torch.no_grad():
        assert torch.equal(next(loaded.rollout(batch, 1)), next(trained.rollout(batch, 1)))
    eager, *_ = load_forecaster(Checkpoint.load(tmp_path), CPU, eager=True)
    torch.testing.assert_close(eager.network.state_dict(), weights, rtol=0, atol=0)
