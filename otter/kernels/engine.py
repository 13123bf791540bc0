"""Install the fast path of a network's device. Parameter names and shapes are unchanged."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from otter.config.run import Precision
from otter.kernels.cpu import patches
from otter.kernels.cpu.chunks import ChunkedForward
from otter.kernels.cpu.kernels import CpuKernels
from otter.kernels.cpu.processor import (
    choose_matmul_dtype,
    has_bf16,
    retain_freed_memory,
    select_matmul_backend,
)
from otter.kernels.cuda_graph import CudaGraph
from otter.kernels.device import get_device_name, get_nvidia_capability, get_offload_device
from otter.kernels.offload import OffloadedForward
from otter.kernels.operands import QUANTISED_DTYPES
from otter.kernels.runner import RefreshWeights, install_kernels
from otter.model.custom_network import CustomNetwork
from otter.model.unet import UNet
from otter.runtime.errors import OtterError

AMPERE, HOPPER = (8, 0), (9, 0)


@dataclass(frozen=True)
class Engine:
    precision: Precision  # the effective precision, which can differ from the requested one
    fused: bool = False  # whether the Triton kernels are in use
    refresh_weights: RefreshWeights = lambda layers=None: None  # call after every weight update
    cpu_dtype: torch.dtype | None = None  # of the matmuls, on the CPU fast path

    def select_backend(self) -> AbstractContextManager[None]:
        """Return the context in which to run the forward pass, the backward pass and the optimiser."""
        return select_matmul_backend() if self.cpu_dtype else nullcontext()


def list_precisions(device: torch.device) -> tuple[Precision, ...]:
    """Return the precisions that `device` can compute in. A CPU's int8 is a reference, and is slow."""
    if device.type == "cpu":
        return ("float32", "bf16", "int8") if has_bf16() else ("float32", "int8")
    if (capability := get_nvidia_capability(device)) >= AMPERE:
        return ("float32", "bf16", "int8", "fp8") if capability >= HOPPER else ("float32", "bf16", "int8")
    return ("float32", "bf16") if torch.version.hip else ("float32",)


def choose_forecast_precision(precision: Precision, device: torch.device) -> Precision:
    """Return bf16 for a model of 8 bits if `device` lacks them, and otherwise `precision`."""
    return "bf16" if precision in QUANTISED_DTYPES and precision not in list_precisions(device) else precision


def check_precision(precision: Precision, device: torch.device) -> None:
    if choose_forecast_precision(precision, device) != precision:
        generation = "Hopper" if precision == "fp8" else "Ampere"
        raise OtterError(
            f"{precision} needs NVIDIA's {generation} or newer, not {get_device_name(device)}. Use bf16."
        )


def accelerate_network(network: UNet | CustomNetwork, precision: Precision, eager: bool = False) -> Engine:
    """Use float32 on a device without bf16. `eager` selects stock torch, under bf16 autocast on a GPU."""
    device = next(network.parameters()).device
    check_precision(precision, device)
    if device.type == "cpu" and not eager and isinstance(network, UNet):
        if offload_device := get_offload_device():
            return offload_network(network, offload_device)
        return accelerate_on_cpu(
            network, choose_matmul_dtype(precision, network.model.width), precision == "int8"
        )
    if device.type != "cuda" or "bf16" not in list_precisions(device):
        return Engine("float32")
    # TF32 has the 10 mantissa bits of fp16, which the embedding and the head need.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    if precision == "float32":
        return Engine(precision)
    if isinstance(network, CustomNetwork):
        network.autocast = True
        return Engine("bf16")
    network.activation_dtype = torch.bfloat16
    if eager or get_nvidia_capability(device) < AMPERE:
        return Engine("bf16")
    from otter.kernels.stage import fuse_network  # imports Triton, which CPU builds of torch lack

    return Engine(precision, True, fuse_network(network, torch.bfloat16, QUANTISED_DTYPES.get(precision)))


def accelerate_on_cpu(network: UNet, dtype: torch.dtype, int8: bool = False) -> Engine:
    """Install the CPU kernels, with matmuls in `dtype`. With `int8`, the layers' operands are rounded."""
    retain_freed_memory()
    network.activation_dtype = dtype
    network.tokenise, network.untokenise = patches.tokenise, patches.untokenise
    refresh_weights = install_kernels(network, CpuKernels(dtype, int8))
    precision: Precision = "int8" if int8 else "bf16" if dtype == torch.bfloat16 else "float32"
    return Engine(precision, False, refresh_weights, dtype)


def offload_network(network: UNet, device: torch.device) -> Engine:
    network.forward = forward = OffloadedForward(network, device)  # type: ignore[method-assign]
    return Engine("float32", False, forward.refresh_weights, torch.float32)


def accelerate_forecasts(network: UNet | CustomNetwork, precision: Precision, eager: bool = False) -> Engine:
    """Accelerate `network` for inference only: it cannot be trained afterwards."""
    engine = accelerate_network(network, precision, eager)
    if engine.fused:
        network.forward = CudaGraph(network.forward)  # type: ignore[assignment]
    elif engine.cpu_dtype and isinstance(network, UNet):
        network.forward = ChunkedForward(network)  # type: ignore[assignment]
    return engine
