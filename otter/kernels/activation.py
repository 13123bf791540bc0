"""SwiGLU or GELU fused with dropout: one pass over memory, forward and backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from otter.kernels.dropout import apply_dropout, hash_columns, unpack_dropout
from otter.kernels.launch import Kernel
from otter.kernels.operands import Rows
from otter.kernels.rows import compute_scale, next_power_of_two, split_tokens, store_part, store_row
from otter.model.randomness import Dropout

# Programs per launch, elements per thread, and prefetched rows.
FORWARD, BACKWARD = (2**22, 16, 1), (2112, 8, 4)
MAX_COLUMNS = 1024  # per program, unless quantisation needs the whole row to compute its scale
MAX_PREFETCH_COLUMNS = 3 * 4096  # of three 16-bit inputs, which then fit 99 KiB of shared memory


@triton.jit
def _compute_activation(x, GATED: tl.constexpr):
    """Return SiLU (if `GATED`) or GELU of `x`, and its derivative. Both have the form x * cdf(x)."""
    if GATED:
        cdf = tl.sigmoid(x)
        pdf = cdf * (1 - cdf)
    else:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        pdf = tl.exp(-0.5 * x * x) * 0.3989422804014327
    return x * cdf, cdf + x * pdf


@Kernel
def _activation_forward(
    X, Values, Quantised, Scales, scale, Samples, site, threshold, token_count, span,
    WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sample, first_token = tl.program_id(2), tl.program_id(0) // tl.cdiv(WIDTH, BLOCK) * span
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    mask, keys = columns < WIDTH, hash_columns(columns, site)
    for token in tl.range(first_token, tl.minimum(first_token + span, token_count), num_stages=STAGES):
        row = sample.to(tl.int64) * token_count + token
        source = X + row * (WIDTH + GATED * WIDTH) + columns
        hidden, _derivative = _compute_activation(tl.load(source, mask, 0.0).to(tl.float32), GATED)
        if GATED:
            hidden *= tl.load(source + WIDTH, mask, 0.0).to(tl.float32)
        hidden = scale * apply_dropout(hidden, Samples, sample, token, keys, site, threshold)
        store_row(hidden, row, row * WIDTH + columns, mask, Values, Quantised, Scales)


@Kernel
def _activation_backward(
    X, DHidden, DBias, Values, Quantised, Scales, scale, Samples, site, threshold, token_count, span,
    WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    sample, first_token = tl.program_id(2), tl.program_id(0) // tl.cdiv(WIDTH, BLOCK) * span
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    mask, keys = columns < WIDTH, hash_columns(columns, site)
    d_gate_bias = tl.zeros([BLOCK], tl.float32)
    d_value_bias = d_gate_bias
    for token in tl.range(first_token, tl.minimum(first_token + span, token_count), num_stages=STAGES):
        row = sample.to(tl.int64) * token_count + token
        offsets = row * (WIDTH + GATED * WIDTH) + columns
        d_hidden = tl.load(DHidden + row * WIDTH + columns, mask, 0.0).to(tl.float32)
        d_hidden = scale * apply_dropout(d_hidden, Samples, sample, token, keys, site, threshold)
        activated, derivative = _compute_activation(tl.load(X + offsets, mask, 0.0).to(tl.float32), GATED)
        d_gate = d_hidden * derivative
        if GATED:
            d_gate *= tl.load(X + offsets + WIDTH, mask, 0.0).to(tl.float32)
            d_value = d_hidden * activated
            d_value_bias += d_value
            row_scale = 1.0
            if Quantised is not None:
                row_scale = compute_scale(tl.maximum(tl.abs(d_gate), tl.abs(d_value)), Quantised)
                tl.store(Scales + row, row_scale)
            store_part(d_gate, offsets, mask, row_scale, Values, Quantised)
            store_part(d_value, offsets + WIDTH, mask, row_scale, Values, Quantised)
        else:
            store_row(d_gate, row, offsets, mask, Values, Quantised, Scales)
        d_gate_bias += d_gate
    tl.atomic_add(DBias + columns, d_gate_bias, mask, sem="relaxed")
    if GATED:
        tl.atomic_add(DBias + WIDTH + columns, d_value_bias, mask, sem="relaxed")


def _launch_kernel(
    kernel: Kernel, tuning: tuple[int, int, int], inputs: tuple[Tensor, ...], out: Rows, dropout: Dropout,
    batch_size: int, gated: bool,
) -> Rows:  # fmt: skip
    token_count, width = len(inputs[0]) // batch_size, inputs[0].shape[1] // (1 + gated)
    program_count, per_thread, stages = tuning
    block = next_power_of_two(width if out.quantised is not None else min(width, MAX_COLUMNS))
    program_count = max(1, program_count * MAX_COLUMNS // next_power_of_two(width))
    span, span_count = split_tokens(batch_size, token_count, program_count)
    dropout_args = (1 / (1 - dropout.rate), *unpack_dropout(dropout))
    stages = min(stages, 1 + MAX_PREFETCH_COLUMNS // block)
    sizes = (token_count, span, width, int(gated), block, stages)
    warps = min(16, max(1, block // (32 * per_thread)))
    grid = (span_count * -(-width // block), 1, batch_size)
    kernel(grid, *inputs, *out, *dropout_args, *sizes, warps=warps)
    return out


def activation_forward(
    x: Tensor, dropout: Dropout, batch_size: int, gated: bool, quantised_dtype: torch.dtype | None, save: bool
) -> Rows:
    """Apply the activation and `dropout` to `x`: (B * N, hidden), or (B * N, 2 * hidden), gate first."""
    out = Rows.allocate(len(x), x.shape[1] // (1 + gated), x, quantised_dtype, save)
    return _launch_kernel(_activation_forward, FORWARD, (x,), out, dropout, batch_size, gated)


def activation_backward(
    x: Tensor,
    d_hidden: Tensor,
    d_bias: Tensor,
    dropout: Dropout,
    batch_size: int,
    gated: bool,
    quantised_dtype: torch.dtype | None,
) -> Rows:
    """Return the gradient of `x`, and add its sum over tokens to `d_bias`."""
    out = Rows.allocate(len(x), x.shape[1], x, quantised_dtype, save=True)
    inputs = (x, d_hidden, d_bias)
    return _launch_kernel(_activation_backward, BACKWARD, inputs, out, dropout, batch_size, gated)
