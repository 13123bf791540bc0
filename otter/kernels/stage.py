"""A stage's GPU kernels. `runner.py` calls them in layer order."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from otter.kernels.activation import activation_backward, activation_forward
from otter.kernels.attention import attention_backward, attention_forward
from otter.kernels.embed import tokenise
from otter.kernels.epilogue import can_fuse_epilogue, multiply_gated, multiply_rotated
from otter.kernels.fp8_matmul import Fp8Matmul
from otter.kernels.int8_matmul import TritonInt8Matmul
from otter.kernels.matmul import Matmul
from otter.kernels.norm import add_norm, add_norm_backward
from otter.kernels.operands import FP8, INT8, Affine, Branch, Rows, SavedNorm, Stream
from otter.kernels.rope import apply_rope
from otter.kernels.rows import create_rows
from otter.kernels.runner import RefreshWeights, install_kernels
from otter.model.attention import WindowAttention
from otter.model.layer import LayerCall
from otter.model.unet import UNet

MATMULS: dict[torch.dtype | None, type[Matmul]] = {None: Matmul, FP8: Fp8Matmul, INT8: TritonInt8Matmul}


@dataclass(frozen=True)
class TritonKernels:
    template: Tensor  # has the dtype and device of the activations
    quantised_dtype: torch.dtype | None

    def create_matmul(self, linear: nn.Linear) -> Matmul:
        return MATMULS[self.quantised_dtype](linear, self.template.dtype)

    def create_rows(self, x: Tensor) -> Rows:
        return create_rows(x, self.quantised_dtype)

    def add_norm(
        self, stream: Stream, affine: Affine | None, save: bool, dtype: torch.dtype = torch.float32
    ) -> tuple[Stream, Rows, Tensor | None, Tensor | None]:
        return add_norm(stream, affine, self.template, self.quantised_dtype, save, dtype)

    def add_norm_backward(
        self, d_sum: Tensor, norm: SavedNorm | None, branch: Branch | None, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Rows]:
        """Between norms the gradient is stored in 16 bits, like every other activation gradient."""
        dtype = dtype or self.template.dtype
        return add_norm_backward(d_sum, norm, branch, self.template, self.quantised_dtype, dtype)

    def attention_forward(
        self, x: Tensor, normed: Rows, qkv: Matmul, windows: WindowAttention, save: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        if windows.rope is None:
            rotated = qkv.forward(normed)
        elif can_fuse_epilogue(x):
            rotated = multiply_rotated(normed, qkv, windows)
        else:
            apply_rope(rotated := qkv.forward(normed), windows)
        return rotated, *attention_forward(rotated, windows)

    def attention_backward(
        self, qkv: Tensor, context: Tensor, softmax: Tensor, d_context: Tensor, windows: WindowAttention
    ) -> Tensor:
        return attention_backward(qkv, context, softmax, d_context, windows)

    def activation_forward(
        self, x: Tensor, normed: Rows, ffn_in: Matmul, call: LayerCall, save: bool
    ) -> tuple[Tensor | None, Rows]:
        if call.layer.gated and can_fuse_epilogue(x):
            projected, values = multiply_gated(normed, ffn_in, call.ffn_dropout, call.layer.tokens, save)
            return projected, self.create_rows(values)
        projected, gated = ffn_in.forward(normed), call.layer.gated
        hidden = activation_forward(projected, call.ffn_dropout, len(x), gated, self.quantised_dtype, save)
        return projected, hidden

    def activation_backward(
        self, projected: Tensor, d_hidden: Tensor, d_bias: Tensor, call: LayerCall
    ) -> Rows:
        batch_size, gated = len(projected) // call.layer.tokens, call.layer.gated
        return activation_backward(
            projected, d_hidden, d_bias, call.ffn_dropout, batch_size, gated, self.quantised_dtype
        )


def fuse_network(
    network: UNet, dtype: torch.dtype, quantised_dtype: torch.dtype | None = None
) -> RefreshWeights:
    """Install the Triton kernels in `network`. Return a function that refreshes the weight copies."""
    network.tokenise = tokenise
    return install_kernels(
        network, TritonKernels(network.embed.weight.new_empty(0, dtype=dtype), quantised_dtype)
    )
