"""The CRC-32 of each tensor in a safetensors file. It can be computed while torch is imported."""

import json
import mmap
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

try:
    from zlib_ng.zlib_ng import crc32 as crc32  # uses carry-less multiplication
except ImportError:  # as in a GPU vendor's container
    from zlib import crc32 as crc32

MAX_HEADER_BYTES, THREAD_COUNT = 2**26, 4
_prefetched: dict[tuple[int, ...], Future[dict[str, int]]] = {}  # by `identify_file`


def identify_file(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def read_spans(descriptor: int) -> dict[str, tuple[int, int]]:
    """Return each tensor's start and end in the file, in bytes."""
    header_bytes = min(int.from_bytes(os.pread(descriptor, 8, 0), "little"), MAX_HEADER_BYTES)
    header = json.loads(os.pread(descriptor, header_bytes, 8))
    offsets = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    return {
        name: (8 + header_bytes + start, 8 + header_bytes + end) for name, (start, end) in offsets.items()
    }


def _compute_checksums(descriptor: int) -> dict[str, int]:
    def compute_checksum(span: tuple[int, int]) -> int:
        """One call for each tensor, since each call waits for the interpreter's lock."""
        (start, end), skipped = span, span[0] % mmap.ALLOCATIONGRANULARITY
        if start == end:
            return 0
        with (
            mmap.mmap(
                descriptor, end - start + skipped, access=mmap.ACCESS_READ, offset=start - skipped
            ) as pages,
            memoryview(pages) as view,
        ):
            return crc32(view[skipped:])

    spans = read_spans(descriptor)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return dict(zip(spans, pool.map(compute_checksum, spans.values())))


def compute_checksums(descriptor: int) -> dict[str, int]:
    """Return the checksums of a valid file by tensor name: those prefetched, if it is unchanged since."""
    future = _prefetched.pop(identify_file(descriptor), None)
    return future.result() if future and not future.exception() else _compute_checksums(descriptor)


def prefetch_checksums(path: Path) -> None:
    """Start `compute_checksums` of `path`, if it is a file. Its reader reports any defect."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return
    descriptor, future = os.open(path, os.O_RDONLY), Future[dict[str, int]]()
    _prefetched[identify_file(descriptor)] = future

    def set_result() -> None:
        try:
            future.set_result(_compute_checksums(descriptor))
        except Exception as error:
            future.set_exception(error)
        finally:
            os.close(descriptor)

    threading.Thread(target=set_result, daemon=True).start()
