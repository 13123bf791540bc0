"""Window attention on a token grid with periodic boundaries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otter.config.run import ModelSettings
from otter.model.order import TokenOrder

ROPE_BASE = 10000


def build_rope_table(window: int, head_width: int) -> Tensor:
    """Return (window^2, head_width / 2, 2): the cosine and sine of each position's rotation angles."""
    pair_count = head_width // 4
    rates = ROPE_BASE ** (-torch.arange(pair_count, dtype=torch.float64) / pair_count)
    position = torch.arange(window**2)[:, None]
    angles = torch.cat([position // window * rates, position % window * rates], dim=1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()


class WindowAttention(nn.Module):
    """The parameter-free part of attention, for one token grid and one shift."""

    rope: Tensor | None
    attention_mask: Tensor | None

    def __init__(self, model: ModelSettings, grid: tuple[int, int], window: int, shifted: bool) -> None:
        super().__init__()
        self.grid, self.window, self.heads = grid, window, model.heads
        # The number of axes, rows first, whose periodic boundary attention must not cross.
        self.masked_axis_count = {"none": 0, "poles": 1, "all": 2}[model.masked_seams] if shifted else 0
        self.shift = shift = window // 2 if shifted else 0
        self.tiles = TokenOrder(grid, window, shift)
        mask = None
        if axis_count := self.masked_axis_count:
            row, column = self.tiles.order // grid[1], self.tiles.order % grid[1]
            region = (row >= grid[0] - shift) + 2 * (axis_count - 1) * (column >= grid[1] - shift)
            mask = region.view(-1, 1, window**2, 1) == region.view(-1, 1, 1, window**2)
        rope = build_rope_table(window, model.width // model.heads) if model.rope else None
        self.register_buffer("rope", rope, persistent=False)
        self.register_buffer("attention_mask", mask, persistent=False)

    def forward(self, x: Tensor, qkv: nn.Linear) -> Tensor:
        """Map (B, N, D) to (B, N, D), with tokens in the grid's row-major order."""
        windows = self.tiles.gather(x).view(-1, self.window**2, x.shape[2])
        q, k, v = (F.linear(windows, w).unflatten(2, (self.heads, -1)) for w in qkv.weight.chunk(3))
        if self.rope is not None:
            rotation = torch.view_as_complex(self.rope)[:, None].expand(-1, self.heads, -1).contiguous()
            q, k = _apply_rope(q, rotation), _apply_rope(k, rotation)
        mask = None if self.attention_mask is None else self.attention_mask.repeat(len(x), 1, 1, 1)
        output = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
        return self.tiles.scatter(output.transpose(1, 2).reshape(x.shape))


def _apply_rope(x: Tensor, rotation: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(-2).to(x.dtype)
