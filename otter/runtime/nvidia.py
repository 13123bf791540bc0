"""What NVIDIA's driver reports. Unlike torch's view, it includes GPUs that the installed torch cannot use."""

import ctypes
import os
import shutil
import subprocess
from functools import cache
from typing import NamedTuple

VERSION_MISMATCH_CODES = (803, 804)  # of cuInit: the driver's library and its kernel module differ


class Driver(NamedTuple):
    cuda_version: tuple[int, int] | None  # the newest that it runs
    has_gpu: bool


def _run_nvidia_smi(*options: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, check=False).stdout


@cache
def list_visible_gpus() -> list[str]:
    """Return their names for CUDA_VISIBLE_DEVICES. Importing torch for this would slow every dry run."""
    count = sum(line.startswith("GPU ") for line in _run_nvidia_smi("-L").splitlines())
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not count:
        return [str(index) for index in range(count)]
    return [name for name in selection.split(",") if name not in ("", "-1")]


def read_driver_version() -> str | None:
    """Return a version such as 535.183.01."""
    words = _run_nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader").split()
    return words[0] if words and words[0][0].isdigit() else None


def query_driver() -> Driver:
    """Ask the driver's library, which a container can have without nvidia-smi."""
    version, has_gpu = ctypes.c_int(), bool(list_visible_gpus())
    try:
        library = ctypes.CDLL("libcuda.so.1")
        library.cuDriverGetVersion(ctypes.byref(version))
        has_gpu = has_gpu or library.cuInit(0) in (0, *VERSION_MISMATCH_CODES)
    except (OSError, AttributeError):
        return Driver(None, has_gpu)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    cuda_version = (version.value // 1000, version.value % 1000 // 10) if version.value else None
    return Driver(cuda_version, has_gpu and not is_hidden)
