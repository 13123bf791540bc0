"""CPU backend selection. It depends only on CPU features and settings, so runs are reproducible."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from otter.config.run import Precision

# In narrower models, matmuls are too small a part of a step for bf16 to offset its conversions.
MIN_BF16_WIDTH = 256
MIN_ONEDNN_SIZE = 2**15  # multiply-adds per matrix of a batch
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def has_bf16() -> bool:
    """Return whether bf16 matmuls run in hardware. Emulated, they are ten times slower than float32."""
    return _has_onednn_bf16()


def _has_onednn_bf16() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"  # which follows ATEN_CPU_CAPABILITY
        and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


@contextmanager
def _use_onednn(enabled: bool = True) -> Iterator[None]:
    """Torch uses oneDNN for float32 matmuls only in bf16 math mode. Without AMX, oneDNN does not round."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous, matmul.fp32_precision = matmul.fp32_precision, "bf16" if enabled else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def _is_onednn_rounding() -> bool:
    x, identity = torch.linspace(1, 2, 2 * 256**2).view(2, 256, 256), torch.eye(256).repeat(2, 1, 1)
    with _use_onednn():
        return not (torch.equal(x @ identity, x) and torch.equal(x[0] @ identity[0], x[0]))


@cache
def prefers_onednn() -> bool:
    """Return whether oneDNN is faster for float32: MKL ignores AVX-512 on AMD CPUs (detected by SSE4a)."""
    features = torch.cpu.get_capabilities()
    amd_without_amx = bool(features.get("sse4a")) and not features.get("amx_bf16")
    return _has_onednn_bf16() and amd_without_amx and not _is_onednn_rounding()


def select_matmul_backend(multiply_adds: int = MIN_ONEDNN_SIZE) -> AbstractContextManager[None]:
    """Select the backend for float32 matmuls of size `multiply_adds`. Torch's attention is slow in oneDNN."""
    return _use_onednn(multiply_adds >= MIN_ONEDNN_SIZE) if prefers_onednn() else nullcontext()


def choose_matmul_dtype(precision: Precision, width: int) -> torch.dtype:
    use_bf16 = precision not in ("float32", "int8") and width >= MIN_BF16_WIDTH and has_bf16()
    return torch.bfloat16 if use_bf16 else torch.float32


def enable_huge_pages() -> None:
    """Avoid most page faults of a large model. Training a small model becomes a few per cent slower.

    Torch reads the variable at its first allocation, so this has no effect once a tensor exists.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@cache
def retain_freed_memory() -> None:
    """Stop glibc from returning activations to the system, which makes each step fault their pages in again.

    The process then reuses blocks of up to 32 MiB, and retains up to 1 GiB of free memory.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
