"""Make glibc reuse large freed blocks. Faulting in new pages otherwise takes most of a large read's time."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8  # from glibc's malloc.h
DEFAULT_MMAP_MAX = 65536


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def use_single_arena() -> None:
    """Call it before any thread starts. Other threads' arenas return every large block to the system."""
    if libc := _load_glibc():
        libc.mallopt(M_ARENA_MAX, 1)


@contextmanager
def reuse_large_blocks() -> Iterator[None]:
    """Allocate blocks of any size from the heap, and release its free pages at the end."""
    if not (libc := _load_glibc()):
        yield
        return
    # Any setting stops glibc from raising these two thresholds by itself, so they are set for good.
    libc.mallopt(M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(M_MMAP_MAX, 0)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_MAX, DEFAULT_MMAP_MAX)
        libc.malloc_trim(0)
