"""Check that the fast path agrees with eager torch on this machine, before a job uses it.

The kernels reimplement `otter.model` by hand, so they do not follow an edit of the model. Triton recompiles
them for each of its versions and each GPU type, and can miscompile. On a CPU, bf16 matmuls use a different
library from float32 ones, which selects its code by processor.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from otter.config.run import FORECASTER_FIELDS, ModelSettings, Precision
from otter.kernels import offload
from otter.kernels.cpu.kernels import EPSILON
from otter.kernels.cpu.processor import choose_matmul_dtype
from otter.kernels.device import (
    get_device_name,
    get_nvidia_capability,
    get_offload_device,
    set_offload_device,
)
from otter.kernels.engine import AMPERE, Engine, accelerate_network, accelerate_on_cpu, offload_network
from otter.kernels.probe import TASK, build_probe, generate_noise
from otter.kernels.references import NETWORK_REFERENCES, find_edit
from otter.model.attention import WindowAttention
from otter.model.layer import LayerCall, Stage, run_eager
from otter.model.randomness import RandomState
from otter.model.tiling import Tiling
from otter.model.unet import UNet

logger = logging.getLogger(__name__)

Comparisons = Iterable[tuple[str, Tensor, Tensor]]  # a label, the fused result and the eager result
# Relative errors. Rounding causes about 1e-6, 0.01, 0.1 and, with the probe's large weights, 0.05.
TOLERANCE = {"float32": 5e-5, "bf16": 0.1, "fp8": 0.4, "bf16 probe": 0.25}
TOLERANCE |= {"int8": 0.2, "muon": 0.03, "offload": 1e-3}  # and 0.05, 0.005 and 1e-6
FUSED, EAGER = "fused", "plain"  # as stored in cost.json
# A comparison misses operations that affect only large values or models, such as a clamp, so the supported
# settings and layer operations are also listed. Extend the lists together with the kernels.
KNOWN_OPTIONS = FORECASTER_FIELDS | {
    *("width", "depths", "heads", "window", "patch", "ffn", "rope", "masked_seams", "noise_channels"),
    *("harmonics_degree", "harmonics_rows", "fourier_position"),
    *("dropout", "drop_path", "drop_path_group", "sampled_drop_path"),
}
KNOWN_MODULES = (nn.Linear, nn.LayerNorm, WindowAttention)
KNOWN_OPERATIONS = {
    *("add", "mul", "div", "to", "contiguous", "index_select"),
    *("linear", "layer_norm", "silu", "gelu", "scaled_dot_product_attention"),
}


class _UnknownOperationError(Exception):
    pass


class _RejectUnknownOperations(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.strip("_")
        # Views compute nothing, nor do operations that return their input, such as dropout in inference.
        computes = isinstance(result, Tensor) and result.is_floating_point() and not result._is_view()
        in_place = func.__name__.endswith("_") or (kwargs or {}).get("inplace")
        if computes and not (args and result is args[0] and not in_place) and name not in KNOWN_OPERATIONS:
            raise _UnknownOperationError(name)
        return result


def _run_restricted(x: Tensor, calls: Sequence[LayerCall], dtype: torch.dtype) -> Tensor:
    for module in (module for call in calls for module in call.layer.children()):
        if type(module) not in KNOWN_MODULES or getattr(module, "eps", EPSILON) != EPSILON:
            raise _UnknownOperationError(repr(module))
    with _RejectUnknownOperations():
        return run_eager(x, calls, dtype)


def choose_kernels(
    model: ModelSettings,
    shape: tuple[int, int],
    device: torch.device,
    precision: Precision,
    enabled: bool = True,
    training: bool = True,
) -> str:
    """Return FUSED, EAGER, or EAGER with a reason. Stop using Apple's GPU unless it suits `model`."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.set_grad_enabled(training):
        if offload_device := get_offload_device():
            suits_model = enabled and not model.network and model.width >= offload.MIN_WIDTH
            if suits_model and precision != "int8" and _check_offload(model, offload_device):
                return FUSED
            set_offload_device(None)
        if not enabled or model.network or (device.type != "cpu" and precision == "float32"):
            return EAGER
        if not (defect := _find_kernel_defect(model, shape, device, precision)):
            return FUSED
    name = get_device_name(device)
    logger.warning("The fused kernels %s on %s. Falling back to eager torch, which is slower.", defect, name)
    return f"{EAGER}, since the fused kernels {defect}"


def _check_offload(model: ModelSettings, device: torch.device) -> bool:
    """Return whether `device` has the memory for `model`, and computes what the CPU does."""
    weight_bytes = 4 * model.layer_count * model.width * (4 * model.width + 3 * model.hidden_width)
    if device.type == "mps" and offload.WEIGHT_COPIES * weight_bytes > torch.mps.recommended_max_memory():
        return False
    compare = partial(_compare_probe, model, partial(offload_network, device=device), restricted=False)
    if defect := find_defect(compare, "offload"):
        logger.warning("The kernels of Apple's GPU %s. Falling back to the CPU.", defect)
    else:
        logger.warning("Using Apple's GPU, which passed a check against the CPU but is otherwise untried.")
    return not defect


def _find_kernel_defect(
    model: ModelSettings, shape: tuple[int, int], device: torch.device, precision: Precision
) -> str | None:
    if device.type == "cuda" and get_nvidia_capability(device) < AMPERE:
        return "need NVIDIA's Ampere or newer, and do not run"
    unknown = (f"lack model.{name}" for name in model.to_dict() if name not in KNOWN_OPTIONS)
    compare = partial(_compare_probe, model, partial(accelerate_on_cpu, dtype=torch.float32))
    if defect := next(unknown, None) or find_edit(NETWORK_REFERENCES) or find_defect(compare, "float32"):
        return defect
    if device.type != "cpu":
        return find_defect(partial(_compare_on_device, model, shape, device, precision), precision)
    if (dtype := choose_matmul_dtype(precision, model.width)) == torch.bfloat16:
        return find_defect(
            partial(_compare_probe, model, partial(accelerate_on_cpu, dtype=dtype)), "bf16 probe"
        )
    return None


def find_defect(compare: Callable[[], Comparisons], tolerance_key: str) -> str | None:
    """Return what is wrong with the fast routines in `compare`, as a predicate, or None."""
    try:
        for label, fused, eager in compare():
            difference = float((fused - eager).norm() / eager.norm().clamp(min=1e-30))
            if not difference < TOLERANCE[tolerance_key]:
                return f"differ from eager torch in {label} by {100 * difference:.2g} %"
    except torch.OutOfMemoryError:
        raise
    except _UnknownOperationError as error:
        return f"lack the layer operation {error}"
    except Exception as error:  # Triton's exceptions share no base class
        return f"cannot run ({' '.join(repr(error).split())[:300]})"
    return None


def _compare_probe(
    model: ModelSettings, accelerate: Callable[[UNet], Engine], restricted: bool = True
) -> Comparisons:
    """Run the probe with and without `accelerate`. In float32 even a small edit of the model is detected.

    With `restricted`, raise _UnknownOperationError unless the kernels implement each operation of a layer.
    """
    training, results = torch.is_grad_enabled(), []
    random_state = RandomState(0, torch.arange(2, dtype=torch.int32), 0)
    for eager in (False, True):
        network = build_probe(model).train(training)
        engine = Engine("float32") if eager else accelerate(network)
        for stage in network.stages if eager and restricted else ():
            assert isinstance(stage, Stage)
            stage.run = _run_restricted
        x = generate_noise("input", 2, network.embed.in_channels, *TASK.shape)
        with engine.select_backend():
            if training:
                tensors = _zero_gradients(network, "")
                y = network(x, random_state)
                (y * generate_noise("slope", *y.shape)).sum().backward()  # `y.backward(dy)` imports SymPy
            else:
                y, tensors = network(x, random_state), {"the deterministic output": network(x)}
        results.append({"the network's output": y.detach(), **tensors})
    return ((label, results[0][label], expected) for label, expected in results[1].items())


def _compare_on_device(
    model: ModelSettings,
    shape: tuple[int, int],
    device: torch.device,
    precision: Precision,
) -> Comparisons:
    """Run the first and the middle stage, which differ most in size and so may use different kernels. The
    weights are freshly initialised, so their rounding error is known."""
    tiling = Tiling.from_settings(model, shape)
    with torch.device(device):
        network = UNet(model.model_copy(update={"depths": (1,) * len(model.depths)}), tiling, 1, 1, None)
    if not accelerate_network(network.train(torch.is_grad_enabled()), precision).fused:
        return
    for stage in {network.stages[0], network.stages[tiling.levels]}:
        assert isinstance(stage, Stage)
        layers = stage.select_layers(None)
        x, dy = torch.randn(2, 1, layers[0].tokens, model.width, device=device)
        random_state = RandomState(0, torch.zeros(1, dtype=torch.int32, device=device))
        calls = [stage.create_call(layer, x, random_state, None) for layer in layers]
        fused, eager = (_run_pass(run, calls, x, dy) for run in (stage.run, run_eager))
        yield from ((label, fused[label], eager[label]) for label in eager)


def _zero_gradients(module: nn.Module, label_suffix: str) -> dict[str, Tensor]:
    """Allocate the gradients of `module`, in which the kernels accumulate, and return them by label."""
    gradients = {}
    for name, parameter in module.named_parameters():
        parameter.grad = gradients[f"the gradient of {name}{label_suffix}"] = torch.zeros_like(parameter)
    return gradients


def _run_pass(run: Callable[..., Tensor], calls: list[LayerCall], x: Tensor, dy: Tensor) -> dict[str, Tensor]:
    stage = f"layers {calls[0].layer.index} and {calls[1].layer.index}"
    if not torch.is_grad_enabled():
        return {f"the output of {stage}": run(x.clone(), calls, torch.float32) - x}
    x, gradients = x.clone().requires_grad_(), dict[str, Tensor]()
    for layer, *_ in calls:
        gradients |= _zero_gradients(layer, f" in layer {layer.index}")
    y = run(x, calls, torch.float32)
    (y * dy).sum().backward()
    assert x.grad is not None
    return {f"the output of {stage}": (y - x).detach(), f"the gradient into {stage}": x.grad - dy} | gradients
