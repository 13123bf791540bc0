"""Float32 attention, on heads that a single gather arranges window by window."""

import torch
from torch import Tensor

from otter.model.attention import WindowAttention

MAX_BLOCK_SCORES = 2**20  # inference processes windows in blocks of this many scores, which fit the cache


class HeadLayout:
    """Indices for one grid, shift and batch size. Q, K and V are (3, B * windows * heads, window^2, head)."""

    def __init__(self, windows: WindowAttention, batch_size: int) -> None:
        self.heads, self.token_count, order = windows.heads, windows.window**2, windows.tiles.order
        tokens = (order + len(order) * torch.arange(batch_size)[:, None]).view(-1, 1, self.token_count)
        # The row index in (B * N * part_count * heads, head) of each head of each token.
        self.gather, self.scatter = {}, {}
        for part_count in (1, 3):
            first_row = (tokens * part_count + torch.arange(part_count).view(-1, 1, 1, 1)) * self.heads
            self.gather[part_count] = indices = (first_row + torch.arange(self.heads)[:, None]).int()
            self.scatter[part_count] = indices.new_empty(indices.numel())
            self.scatter[part_count][indices.flatten()] = torch.arange(indices.numel(), dtype=torch.int32)
        self.rotation = None if windows.rope is None else torch.view_as_complex(windows.rope)
        allowed = windows.attention_mask
        self.mask = None if allowed is None else allowed.float().log().repeat(batch_size, 1, 1, 1)

    def attend_block(self, qkv: Tensor, block: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """Map `qkv` (B * N, 3 D) to the rotated Q, K and V, the output and the softmax of `block`'s windows.

        Windows are small, so saving the softmax is cheaper than recomputing it as flash attention does.
        """
        qkv = self._gather_heads(qkv, self.gather[3][:, block])
        if self.rotation is not None:
            _view_as_complex(qkv[:2]).mul_(self.rotation)
        q, k, v = qkv
        scores = q.new_empty(len(q), self.token_count, self.token_count)
        scores.baddbmm_(q, k.mT, beta=0, alpha=_get_scale(q))
        if self.mask is not None:
            scores.view(-1, self.heads, self.token_count, self.token_count).add_(self.mask[block])
        softmax = torch.softmax(scores, -1, out=scores)
        return qkv, torch.bmm(softmax, v), softmax

    def attend_all(self, qkv: Tensor) -> Tensor:
        """Return only the attention output, in the dtype of `qkv`."""
        window_count = self.gather[1].shape[1]
        max_windows = max(1, MAX_BLOCK_SCORES // (self.heads * self.token_count**2))
        blocks = (slice(start, start + max_windows) for start in range(0, window_count, max_windows))
        context = [self.attend_block(qkv, block)[1].to(qkv.dtype) for block in blocks]
        return torch.cat(context) if window_count > max_windows else context[0]

    def backward(self, qkv: Tensor, softmax: Tensor, d_context: Tensor) -> Tensor:
        """Return the gradient of the `qkv` that was passed to `attend_block`."""
        (q, k, v), (dy,), d_qkv = qkv, self._gather_heads(d_context, self.gather[1]), torch.empty_like(qkv)
        dq, dk, dv = d_qkv
        torch.bmm(softmax.mT, dy, out=dv)
        d_scores = torch.bmm(dy, v.mT)
        torch.ops.aten._softmax_backward_data.out(d_scores, softmax, -1, softmax.dtype, grad_input=d_scores)
        dq.baddbmm_(d_scores, k, beta=0, alpha=_get_scale(q))
        dk.baddbmm_(d_scores.mT, q, beta=0, alpha=_get_scale(q))
        if self.rotation is not None:
            _view_as_complex(d_qkv[:2]).mul_(self.rotation.conj_physical())
        return self.scatter_heads(d_qkv, 3, d_context.dtype)

    def _gather_heads(self, x: Tensor, indices: Tensor) -> Tensor:
        head_width = x.shape[1] // (len(indices) * self.heads)
        rows = x.view(-1, head_width).index_select(0, indices.flatten())
        return rows.float().view(len(indices), -1, self.token_count, head_width)

    def scatter_heads(self, x: Tensor, part_count: int, dtype: torch.dtype) -> Tensor:
        """Rearrange heads in window order to (B * N, part_count * D)."""
        rows = x.to(dtype).reshape(-1, x.shape[-1]).index_select(0, self.scatter[part_count])
        return rows.view(-1, part_count * self.heads * x.shape[-1])


def _view_as_complex(x: Tensor) -> Tensor:
    return x.view(torch.complex64)


def _get_scale(q: Tensor) -> float:
    return float(q.shape[-1] ** -0.5)
