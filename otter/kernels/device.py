"""Device selection, and device memory queries."""

import os
import platform
import re
import resource
import sys

import psutil
import torch

from otter.runtime.errors import OtterError
from otter.runtime.nvidia import query_driver, read_driver_version

CPU = torch.device("cpu")
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
MIN_DRIVERS = {12: 525, 13: 580}  # by the major version of CUDA
OLDER_BUILD = "a build of torch (2.11 or newer) for CUDA 12.6"
CPU_REMEDY = "To compute on the CPU instead, set CUDA_VISIBLE_DEVICES to the empty string."
# The GPU that runs wide networks for this process while its device is the CPU: see `offload.py`.
_offload_device: torch.device | None = None


def get_offload_device() -> torch.device | None:
    return _offload_device


def set_offload_device(device: torch.device | None) -> None:
    global _offload_device
    _offload_device = device


def select_default_device() -> torch.device:
    return select_device(None)


def select_device(name: str | torch.device | None) -> torch.device:
    """Make the device `name` current and return it. The default is this rank's GPU, or else the CPU.

    Raise OtterError if the machine has an NVIDIA GPU that torch cannot use, unless `name` is the CPU.
    """
    name = None if name is None else str(name)
    has_mps = name in (None, "mps") and torch.backends.mps.is_available()
    set_offload_device(torch.device("mps") if has_mps else None)
    if name == "cpu" or has_mps:
        return CPU
    if not any(variable in os.environ for variable in ALLOCATOR_VARIABLES):
        # Rollouts of varying length would otherwise fragment gigabytes of the allocator's fixed segments.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if not (has_gpu := torch.cuda.is_available()):
        _reject_unusable_driver()
        if name is None:
            return CPU
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if has_gpu else 0)]
    name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name in (None, "cuda") and gpus else name
    if name not in gpus:
        choices = ["cpu", *gpus, *["mps"] * torch.backends.mps.is_available()]
        raise OtterError(f"There is no device '{name}' here. Choose from {', '.join(choices)}.")
    _reject_unsupported_gpu(device := torch.device(name))
    torch.cuda.set_device(device)
    return device


def _reject_unusable_driver() -> None:
    """Raise OtterError if NVIDIA's driver has a GPU, which torch does not find."""
    if not (driver := query_driver()).has_gpu:
        return
    build, version = f"torch {torch.__version__}", read_driver_version()
    found = f"{platform.node()} has a GPU with NVIDIA's driver" + (f" {version}" if version else "")
    found += ", for CUDA {}.{}".format(*driver.cuda_version) if driver.cuda_version else ""
    if not torch.version.cuda:
        raise OtterError(f"{found}, but {build} is built without CUDA. Install a CUDA build. {CPU_REMEDY}")
    major = int(torch.version.cuda.split(".")[0])
    min_driver = MIN_DRIVERS.get(major, max(MIN_DRIVERS.values()))
    has_old_version = version is not None and int(version.split(".")[0]) < min_driver
    if has_old_version or (driver.cuda_version and driver.cuda_version[0] < major):
        raise OtterError(
            f"{found}. That driver is too old for {build}, which is built for CUDA {torch.version.cuda}. "
            f"Update the driver to {min_driver} or newer, or install {OLDER_BUILD}, which runs on driver "
            f"{MIN_DRIVERS[12]} or newer. {CPU_REMEDY}"
        )
    raise OtterError(
        f"{found}, but {build}, for CUDA {torch.version.cuda}, cannot use it. Check that the driver is "
        f"{min_driver} or newer, and restart the machine if it was updated. {CPU_REMEDY}"
    )


def _reject_unsupported_gpu(device: torch.device) -> None:
    """Raise OtterError if torch's build has no code for a GPU as old as `device`, such as a V100."""
    versions = re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))  # such as sm_75 or compute_120
    major, minor = divmod(min(map(int, versions), default=0), 10)
    if (capability := get_nvidia_capability(device)) and capability < (major, minor):
        raise OtterError(
            f"The {get_device_name(device)} has compute capability {capability[0]}.{capability[1]}, and "
            f"torch {torch.__version__} is built for {major}.{minor} or newer. Install {OLDER_BUILD}, which "
            f"supports 5.0 or newer. {CPU_REMEDY}"
        )


def get_nvidia_capability(device: torch.device) -> tuple[int, ...]:
    """Return () for any other device. Torch calls AMD's GPUs `cuda` too, and numbers some as Hopper."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else ()


def check_gpu(required: bool) -> tuple[bool, str]:
    """Return whether a GPU works or is not `required`, and a message that describes the result."""
    try:
        select_default_device()
        torch.ones(2, 2, device="cuda").matmul(torch.ones(2, device="cuda")).sum().item()
    except OtterError as error:
        return False, str(error)
    except (RuntimeError, AssertionError) as error:
        problem = f"torch {torch.__version__} finds no GPU that it can use ({error})."
        remedy = "Install a build of torch that matches the driver." if required else "Jobs run on the CPU."
        return not required, f"On {platform.node()}, {problem} {remedy}"
    gib = torch.cuda.get_device_properties(0).total_memory / 2**30
    return True, f"torch {torch.__version__} computes on {torch.cuda.get_device_name(0)}, with {gib:.0f} GiB."


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU{' and Apple GPU' * (_offload_device is not None)}"


def synchronise_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def get_available_memory(device: torch.device) -> int:
    """Return the bytes available for activations. A CPU's is fixed, so results do not depend on load."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().total) // 4
    free, total = torch.cuda.mem_get_info(device)
    limit_bytes = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(limit_bytes, free + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)


def get_peak_memory(device: torch.device) -> int:
    """Return the peak bytes allocated: by tensors on a GPU, by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def limit_memory(device: torch.device, limit_bytes: int) -> None:
    """Limit this process to `limit_bytes` on `device`, to emulate a smaller GPU."""
    if device.type != "cuda":
        raise OtterError(f"A memory limit requires a GPU, but the device is {device}. Omit --memory-gib.")
    fraction = min(1.0, limit_bytes / torch.cuda.mem_get_info(device)[1])
    torch.cuda.set_per_process_memory_fraction(fraction, device)
