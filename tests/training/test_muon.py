import pytest
import torch

from otter.training.distributed import DistributedContext
from otter.training.muon import A, B, C, Matrix, MuonOps, apply_muon_step, orthogonalise_batch
from otter.training.optimiser import Optimiser
from tests import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(144, 144), (144, 144), (400, 144), (48, 200), (24, 41)]
if DEVICE == "cuda":
    SHAPES += [(1536, 1536), (8192, 1536), (1536, 4096), (1536, 441), (1536, 2034)]


@pytest.fixture(params=["eager", "fused"])
def ops(request):
    if request.param == "eager":
        return MuonOps()
    kernels = pytest.importorskip(
        "otter.kernels.muon", reason="Triton is not installed", exc_type=ImportError
    )
    return MuonOps(kernels.compute_directions, kernels.multiply_symmetric, kernels.apply_updates)


@pytest.mark.slow
def test_update_matches_torch(ops):
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape, device=DEVICE) for shape in SHAPES]
    expected = [weight.clone().requires_grad_() for weight in initial_weights]
    matrices = [
        Matrix(weight.clone(), torch.zeros_like(weight), torch.zeros_like(weight))
        for weight in initial_weights
    ]
    reference = torch.optim.Muon(expected, lr=0.1, weight_decay=0.15, adjust_lr_fn="match_rms_adamw")
    for scale in (1e-4, 3e-4):
        for parameter, matrix in zip(expected, matrices):
            parameter.grad = 0.5 * matrix.gradient.normal_(std=scale)
        reference.step()
        apply_muon_step(matrices, torch.tensor(0.5, device=DEVICE), 0.1, 0.95, 0.15, ops)
    for start, parameter, matrix in zip(initial_weights, expected, matrices):
        decayed = start * (1 - 0.1 * 0.15) ** 2
        # torch iterates in bf16, which alone puts it 1 to 2 % from the exact answer.
        assert tiny.compute_relative_error(matrix.weight - decayed, parameter - decayed) < 0.03
        assert (
            tiny.compute_relative_error(matrix.momentum, reference.state[parameter]["momentum_buffer"]) < 1e-5
        )


@pytest.mark.slow
def test_the_embedding_can_be_optimised_by_muon(ops):
    run = tiny.create_settings({"depths": [1]}, muon_embedding=True)
    network = tiny.create_forecaster(run, device=DEVICE).network
    optimiser, weight = Optimiser(network, run.training, DistributedContext()), network.embed.weight
    optimiser.ops, start = ops, weight.detach().flatten(1).clone()
    expected = start.clone().requires_grad_()
    expected.grad = weight.grad.normal_(std=1e-3).flatten(1).clone()
    torch.optim.Muon([expected], lr=0.1, weight_decay=0.15, adjust_lr_fn="match_rms_adamw").step()
    optimiser.step(0.1)
    assert tiny.compute_relative_error(weight.flatten(1) - start, expected - start) < 0.03
    assert (
        "embed.weight" not in Optimiser(network, tiny.create_settings().training, DistributedContext()).muon
    )


@pytest.mark.parametrize("decay", [0, 1, 3])
@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
@pytest.mark.slow
def test_fp16_iteration_is_stable_and_more_accurate_than_the_standard_bf16_one(ops, shape, decay):
    """Gradients are nearly of low rank. The exact answer applies the polynomial to the singular values."""
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape, dtype=torch.float64, device=DEVICE), full_matrices=False)
    values = torch.arange(1, min(shape) + 1, dtype=torch.float64, device=DEVICE) ** -decay
    values /= values.norm()
    x = (u * values @ v)[None]
    bf16_result = x[0].bfloat16()
    for _ in range(5):
        values = A * values + B * values**3 + C * values**5
        gram = bf16_result @ bf16_result.T
        bf16_result = A * bf16_result + (B * gram + C * gram @ gram) @ bf16_result
    result = orthogonalise_batch(x.half(), ops.multiply_symmetric)[0].double()
    assert tiny.compute_relative_error(result, u * values @ v) < tiny.compute_relative_error(
        bf16_result, u * values @ v
    )
    assert torch.linalg.matrix_norm(result, 2) < 1.25
