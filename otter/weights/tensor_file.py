"""Safetensors files with a checksum for each tensor, and the loading of their weights into a network."""

import json
import os
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from otter.runtime.errors import OtterError
from otter.runtime.files import write_atomically
from otter.weights.source import read_metadata
from otter.weights.tensor_checksums import compute_checksums, crc32, identify_file, read_spans

BLOCK_BYTES = 2**22  # of one read, which then stays in the CPU's cache
MIN_SHARED_BYTES = 2**22  # smaller tensors are copied, which gives them torch's usual alignment


class MappedTensors(dict[str, Tensor]):
    """A file's memory-mapped tensors. The file stays open, so it can be moved or replaced."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._identity = identify_file(self.descriptor)
        try:
            with safe_open(path, "pt") as file:
                super().__init__(file.get_tensors())
        except SafetensorError as error:
            raise OtterError(f"{path} is corrupt ({error}). Copy it again.") from None
        if not os.path.samestat(os.fstat(self.descriptor), path.stat()):
            raise self._build_change_error()
        self._offsets = {id(self[name]): start for name, (start, _) in read_spans(self.descriptor).items()}
        # If True, a network on the CPU uses large tensors in place. Its user must call `check_unchanged`.
        self.shares_memory = False

    def _build_change_error(self) -> OtterError:
        return OtterError(f"{self.path} changed while it was being read. Try again.")

    def check_unchanged(self) -> None:
        if identify_file(self.descriptor) != self._identity:
            raise self._build_change_error()

    def _iterate_blocks(self, tensor: Tensor) -> Iterator[memoryview]:
        """Read `tensor` into one reused buffer. Pages of the mapping would stay in the process's memory."""
        buffer = memoryview(bytearray(min(BLOCK_BYTES, tensor.nbytes)))
        for start in range(0, tensor.nbytes, BLOCK_BYTES):
            block = buffer[: tensor.nbytes - start]
            if os.preadv(self.descriptor, [block], self._offsets[id(tensor)] + start) != len(block):
                raise self._build_change_error()
            yield block

    def copy_tensor(self, tensor: Tensor, target: Tensor) -> Tensor:
        """Copy `tensor`, which need not be one of this file's, into `target`, converting its dtype."""
        if id(tensor) not in self._offsets or target.device.type != "cpu":
            return target.copy_(tensor)
        if not target.is_contiguous():
            return target.copy_(self.read(tensor))
        for index, block in enumerate(self._iterate_blocks(tensor)):
            values = torch.frombuffer(block, dtype=tensor.dtype)
            target.view(-1).narrow(0, index * BLOCK_BYTES // tensor.itemsize, len(values)).copy_(values)
        return target

    def read(self, tensor: Tensor) -> Tensor:
        """Return `tensor` without touching the mapping."""
        if id(tensor) not in self._offsets:
            return tensor
        return self.copy_tensor(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))


@torch.no_grad()
def load_weights(network: torch.nn.Module, weights: Mapping[str, Tensor], file: MappedTensors | None) -> None:
    """Load `weights`, which have the names and shapes of the network's state, and may be from `file`."""
    for name, target in network.state_dict(keep_vars=True).items():
        weight = weights[name]
        is_same_layout = all(getattr(target, key) == getattr(weight, key) for key in ("dtype", "device"))
        if file is None:
            target.copy_(weight)
        elif (
            file.shares_memory
            and is_same_layout
            and target.is_contiguous()
            and weight.nbytes >= MIN_SHARED_BYTES
        ):
            target.data = weight
        else:
            file.copy_tensor(weight, target)


def _compute_checksum(tensor: Tensor) -> int:
    """Return the CRC-32 of a contiguous `tensor`, which can have any stride if it has under two elements."""
    return crc32(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)


def _compute_checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(tensors, pool.map(_compute_checksum, tensors.values())))


def write_tensors(path: Path, version: int, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
    contiguous, addresses = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().contiguous().cpu()
        address = tensor.untyped_storage().data_ptr()  # the format has no tied weights
        contiguous[name] = tensor.clone() if address in addresses else tensor
        addresses.add(address)
    metadata = json.dumps({"format": version, **record, "crc32": _compute_checksums(contiguous)})
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        try:
            save_file(contiguous, temporary_path, {"otter": metadata})
        except SafetensorError as error:
            raise OtterError(f"Cannot write {path}: {error}") from None
        temporary_path.chmod(mode)  # safetensors sets mode 0600, but runs are shared between users


def read_tensors(path: Path, version: int) -> tuple[MappedTensors, dict[str, Any]]:
    """Return the verified tensors of `path`, on the CPU, and its metadata record."""
    try:
        tensors, record = MappedTensors(path), read_metadata(path, version)
    except FileNotFoundError:
        raise OtterError(f"{path} does not exist. A model is the directory of a finished run.") from None
    # Weights are copied to a GPU from the mapping, so there the checksum pages it in.
    checksums = (
        _compute_checksums(tensors) if torch.cuda.is_available() else compute_checksums(tensors.descriptor)
    )
    if record.pop("crc32", None) != checksums:
        raise OtterError(f"{path} is corrupt: its checksums do not match. Copy it again.")
    return tensors, record
