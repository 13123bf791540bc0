"""An adapter that gives a user-defined network the interface that the trainer and the forecaster use."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from otter.config.run import ModelSettings
from otter.model.file_reads import record_reads
from otter.model.randomness import RandomState, fork_random_state, get_generator_states, hash_int32
from otter.model.user_code import format_definition, load_definition, wrap_user_errors
from otter.runtime.errors import OtterError

MAX_COMPILED_SHAPES = 64  # longer rollouts have smaller micro-batches


class CustomNetwork(nn.Module):
    """The wrapped module uses the global random generators, which are reseeded for each pass."""

    def __init__(self, model: ModelSettings, inputs: int, outputs: int, shape: tuple[int, int]) -> None:
        super().__init__()
        assert model.network
        self.title, self.inputs, self.outputs, self.shape = model.network.title, inputs, outputs, shape
        self.autocast, self.frozen_norms = False, False  # `otter.kernels` sets `autocast`
        self.code = model.network
        self._compiled: Callable[[Tensor], Any] | None = None
        build = load_definition(model.network)
        call = ", ".join([f"{inputs}, {outputs}, {shape}", *(f"{k}={v!r}" for k, v in model.options.items())])
        definition = build.__init__ if inspect.isclass(build) else build
        with wrap_user_errors(f"{self.title}({call})", definition), record_reads(self.code):
            with torch.device("cpu"):  # so that a seed gives the same weights on every device
                self.module: nn.Module = build(inputs, outputs, shape, **copy.deepcopy(model.options))
            if not isinstance(self.module, nn.Module):
                raise TypeError(f"it returned a {type(self.module).__name__}, expected a torch.nn.Module")
            if any(map(nn.parameter.is_lazy, self.parameters())):
                self.module.eval()(torch.zeros(1, inputs, *shape, device="cpu"))
            self._check_tensors()

    def _check_tensors(self) -> None:
        for name, value in self.module.state_dict().items():
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} in its state_dict is not a tensor, and only tensors are saved")
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and parameter.dtype not in (torch.float32, torch.complex64):
                raise TypeError(f"{name} is {parameter.dtype}, but training needs float32 or complex64")
            parameter.data = parameter.data.contiguous()
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise TypeError("it has no trainable parameter. Layers in a list need an nn.ModuleList")

    def compile_training(self) -> None:
        """Use torch.compile for the passes with gradients. The `state_dict` is unchanged."""
        # With static shapes, the kernels do not depend on earlier steps, so a resumed run has the same ones.
        # Inductor's conversion to channels-last breaks the backward pass of replicate padding.
        options: dict[str, Any] = {"layout_optimization": False}
        self._compiled = torch.compile(self.module.__call__, dynamic=False, options=options)

    def forward(self, x: Tensor, state: RandomState | None = None) -> Tensor:
        """Map (B, inputs, H, W) to (B, outputs, H, W)."""
        if state is None:
            self.module.eval()
            return self._call_seeded(x, 0)
        seeds = [hash_int32(state.key, state.lead, sample) for sample in state.samples.tolist()]
        if torch.is_grad_enabled():
            self._set_training_mode(self.frozen_norms)
            return self._call_seeded(x, seeds[0])
        self._set_training_mode(frozen_norms=True)
        members = []
        for sample, seed in zip(x.split(1), seeds):  # singly, so that none depends on the rest of the batch
            with self.preserve_buffers():
                members.append(self._call_seeded(sample, seed))
        return torch.cat(members)

    def _set_training_mode(self, frozen_norms: bool) -> None:
        """Enable every kind of dropout. With `frozen_norms`, norm layers use their running statistics."""
        self.module.train()
        for module in self.modules() if frozen_norms else ():
            if isinstance(module, _NormBase):
                module.eval()

    def _call_seeded(self, x: Tensor, seed: int) -> Tensor:
        with fork_random_state(seed, x.device):
            return self._call_module(x)

    def _call_module(self, x: Tensor) -> Tensor:
        autocast = torch.autocast(x.device.type, torch.bfloat16, self.autocast, cache_enabled=False)
        action = f"The forward pass of {self.title} on {tuple(x.shape)}"
        if self._compiled and torch.is_grad_enabled() and not self.frozen_norms:
            limit = torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_SHAPES)
            with wrap_user_errors(f"{action} with training.compile", self.module), autocast, limit:
                output = self._compiled(x)
        else:
            with wrap_user_errors(action, self.module), autocast, record_reads(self.code):
                output = self.module(x)
        shape = (len(x), self.outputs, *self.shape)
        return validate_output(output, shape, "(B, outputs, H, W)", self.title, self.module)

    @contextmanager
    def preserve_buffers(self) -> Iterator[None]:
        """Restore the persistent buffers, such as BatchNorm's statistics, on exit."""
        saved = [(module, *item) for module in self.modules() for item in module._buffers.items()]
        for module, name, buffer in saved:
            if buffer is not None and name not in module._non_persistent_buffers_set:
                module._buffers[name] = buffer.clone()
        try:
            yield
        finally:
            for module, name, buffer in saved:
                module._buffers[name] = buffer

    @contextmanager
    def enter_measurement_mode(self) -> Iterator[None]:
        """Allow a training pass on one dummy sample, which BatchNorm must neither reject nor record."""
        self.frozen_norms = True
        try:
            with self.preserve_buffers():
                yield
        finally:
            self.frozen_norms = False

    @cached_property
    def _profile(self) -> tuple[int, bool]:
        """The FLOP count of one sample's forward pass, and whether the pass uses a random generator."""
        from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

        def count_attention_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
            return int(sdpa_flop_count(q, k, v))

        cpu_counters = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention_flops}
        device = next(self.parameters()).device
        self._set_training_mode(frozen_norms=True)
        with self.preserve_buffers(), fork_random_state(0, device), torch.enable_grad():
            x = torch.randn(1, self.inputs, *self.shape, device=device)
            initial_states = get_generator_states(device)
            with FlopCounterMode(display=False, custom_mapping=cpu_counters) as counter:
                self._call_module(x)
            return counter.get_total_flops(), get_generator_states(device) != initial_states

    def require_stochastic(self, members: int) -> None:
        if not self._profile[1] and members > 1:
            raise OtterError(
                f"{self.title} has no dropout and uses no other random numbers, so its {members} members "
                "would be identical. Add dropout with a rate above 0, or train it with members: 1 and a "
                f"loss other than the CRPS.{format_definition(self.module)}"
            )

    def select_layers(self, state: RandomState | None = None) -> list[Any]:
        return []  # DropPath does not apply to a custom network

    def count_flops(self, layers: list[Any]) -> int:
        """Return the FLOPs of the matmuls, convolutions and attention in one sample's forward pass."""
        return self._profile[0]

    def select_muon_matrices(self, embedding: bool = False) -> dict[str, int]:
        """As in `UNet`: select linear layers and ungrouped convolutions (one filter per row), except the
        last layer and, unless `embedding` is set, the first."""
        layers = [module for module in self.modules() if isinstance(module, nn.Linear | _ConvNd)]
        dense_layers = (layer for layer in layers[1 - embedding : -1] if getattr(layer, "groups", 1) == 1)
        counts = {id(layer._parameters.get("weight")): 1 for layer in dense_layers}
        counts |= {id(m.in_proj_weight): 3 for m in self.modules() if hasattr(m, "in_proj_weight")}
        parameters = ((name, p) for name, p in self.named_parameters() if not p.is_complex())
        return {name: counts[id(p)] for name, p in parameters if id(p) in counts}


def validate_output(output: Any, shape: tuple[int, ...], axes: str, title: str, definition: Any) -> Tensor:
    """Return the `output` of user code as float32. Raise OtterError unless it is floats of `shape`."""
    if not isinstance(output, Tensor):
        actual = f"a {type(output).__name__}"
    elif output.shape != shape or not output.is_floating_point():
        actual = f"the shape {tuple(output.shape)}" if output.shape != shape else str(output.dtype)
    else:
        return output.float()
    location = format_definition(definition)
    raise OtterError(f"{title} returned {actual}, but must return floats of {axes} = {shape}.{location}")
