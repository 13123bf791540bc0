import pytest
import torch

from otter.model.attention import WindowAttention
from tests import tiny

attention = pytest.importorskip(
    "otter.kernels.attention", reason="Triton is not installed", exc_type=ImportError
)
rope = pytest.importorskip("otter.kernels.rope")

DEVICE, DTYPE, TOLERANCE = (
    ("cuda", torch.bfloat16, 0.02) if torch.cuda.is_available() else ("cpu", torch.float32, 1e-5)
)


WEATHER = [(96, 1, 15, seams) for seams in ("none", "poles", "all")] + [
    (80, 1, 15, "none"),
    (144, 1, 15, "none"),
]
ACOUSTICS = [(head_width, 2, 16, "none") for head_width in (20, 24, 36, 40)]


@pytest.mark.parametrize(("head_width", "heads", "window", "seams"), WEATHER + ACOUSTICS)
@pytest.mark.slow
def test_paper_size_window_and_head_match_eager_attention(head_width, heads, window, seams):
    """225 tokens need several programs and several loop iterations, the last of which is partly masked.

    A narrow head is padded in registers, and must not read or write its neighbour's columns.
    """
    width, grid = heads * head_width, (window if seams == "none" else 2 * window, window)
    torch.manual_seed(0)
    model = tiny.create_settings({"width": width, "heads": heads, "masked_seams": seams}).model
    windows = WindowAttention(model, grid, window, shifted=True).to(DEVICE)
    linear = torch.nn.Linear(width, 3 * width, bias=False, device=DEVICE)
    x, dy = 3 * torch.randn(2, 1, grid[0] * grid[1], width, device=DEVICE)
    expected = windows(x.requires_grad_(), linear)
    expected.backward(dy)
    qkv = linear(x[0]).detach().to(DTYPE)
    rope.apply_rope(qkv, windows)
    out, log_sum = attention.attention_forward(qkv, windows)
    d_qkv = attention.attention_backward(qkv, out, log_sum, dy[0].to(DTYPE), windows).float()
    assert tiny.compute_relative_error(out, expected[0]) < TOLERANCE
    for part, expected_part in zip((d_qkv.T @ x[0]).chunk(3), linear.weight.grad.chunk(3)):
        assert tiny.compute_relative_error(part, expected_part) < TOLERANCE
