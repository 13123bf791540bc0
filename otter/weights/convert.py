"""Convert upstream tensors to otter's layout. Each is read once, directly into its target."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from otter.core.task import Channel, Task
from otter.runtime.errors import OtterError
from otter.weights.layout import PREFIX, Architecture, list_upstream_blocks
from otter.weights.tensor_file import MappedTensors

RENAMED_MODULES = {"norm1": "ln1", "norm2": "ln2", "out": "efficient_mha_layer.proj"}


def get_upstream_name(channel: Channel) -> str:
    return channel.variable if channel.level is None else f"{channel.variable}/level_{channel.level}"


def compute_harmonic_signs(degree: int) -> Tensor:
    """Return the Condon-Shortley phase, which the upstream harmonics lack."""
    return torch.tensor([(-1.0) ** m for n in range(degree + 1) for m in range(-n, n + 1)])


class Converter:
    def __init__(self, tensors: Mapping[str, Tensor], architecture: Architecture, task: Task) -> None:
        self.unread = {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}
        self.architecture, self.model, self.task = architecture, architecture.settings.model, task
        self.read = tensors.read if isinstance(tensors, MappedTensors) else Tensor.detach

    def convert_weights(self) -> dict[str, Tensor]:
        """Return the state dict. An upstream tensor that has no counterpart is an error."""
        self.unread.pop("freq_cis", None)  # RoPE's table
        weights = dict([*self._convert_embedding_and_head(), *self._convert_resampling()])
        for stage, blocks in enumerate(list_upstream_blocks(self.model.depths)):
            for index, block in enumerate(blocks):
                weights.update(self._convert_layer(f"stages.{stage}.layers.{index}", block))
        for name in self.unread:
            raise OtterError(f"Otter cannot compute a model with the tensor {name}.")
        if invalid := [name for name, weight in weights.items() if not weight.sum().isfinite()]:
            raise OtterError(f"The weights are corrupt: {invalid[0]} holds NaN or infinite values.")
        return weights

    def _read_tensor(self, name: str, *shape: int) -> Tensor:
        return self._read_into(torch.empty(shape), name)

    def _read_into(self, target: Tensor, name: str) -> Tensor:
        if (source := self.unread.pop(name, None)) is None or source.shape != target.shape:
            actual = "absent" if source is None else list(source.shape)
            raise OtterError(f"Tensor {name} is {actual}; config and statistics imply {list(target.shape)}.")
        return target.copy_(self.read(source))

    def _read_module(self, target: str, source: str, *shape: int) -> Iterator[tuple[str, Tensor]]:
        yield f"{target}.weight", self._read_tensor(f"{source}.weight", *shape)
        yield f"{target}.bias", self._read_tensor(f"{source}.bias", self.model.width)

    def _convert_embedding_and_head(self) -> Iterator[tuple[str, Tensor]]:
        """Upstream frames are ordered newest first, each with its static fields and channels sorted."""
        model, width, statics = self.model, self.model.width, self.task.statics
        names = [get_upstream_name(channel) for channel in self.task.channels]
        frame, kernel = sorted([*names, *statics]), self.unread["tokeniser.conv.weight"].shape[2:]
        fields, clock = model.history * len(frame), 2 * model.time_periods
        clock_start = fields + self.architecture.zero_input_count
        embed = self._read_tensor("tokeniser.conv.weight", width, clock_start + clock, *kernel)
        frames = embed[:, :fields].unflatten(1, (model.history, -1)).flip(1)
        parts = [
            frames[:, :, [frame.index(name) for name in names]].flatten(1, 2),
            frames[:, :, [frame.index(name) for name in statics]].sum(1),
            embed[:, clock_start:],
        ]
        outputs = [sorted(names).index(name) for name in names]
        head = self._read_tensor("final_conv.weight", width, len(names), *kernel)[:, outputs]
        rows = (0, 0, 0, model.patch + 1 - kernel[0])  # a zero row for patches that do not overlap
        yield "embed.weight", torch.nn.functional.pad(torch.cat(parts, 1), rows)
        yield "embed.bias", self._read_tensor("tokeniser.conv.bias", width)
        yield "head.weight", torch.nn.functional.pad(head, rows)
        yield "head.bias", self._read_tensor("final_conv.bias", len(names))[outputs]
        if model.fourier_position:
            yield from self._read_module("position", "embedding.linear", width, 4 * model.fourier_position[0])
        elif model.harmonics_degree is not None:
            signs = compute_harmonic_signs(model.harmonics_degree)
            yield "position.weight", self._read_tensor("embedding.linear.weight", width, len(signs)) * signs
            yield "position.bias", self._read_tensor("embedding.linear.bias", width)

    def _convert_resampling(self) -> Iterator[tuple[str, Tensor]]:
        width = self.model.width
        for level in range(len(self.model.depths) // 2):
            for way in ("down", "up"):
                upstream_name = f"patch_{way}sampling_layers.{level}"
                yield from self._read_module(f"{way}.{level}", upstream_name, width, width, 2, 2)
            if self.architecture.summed_skips:
                for part in ("weight", "bias"):
                    self.unread.pop(f"fusion_conv_layers.{level}.{part}", None)
                yield f"fuse.{level}.weight", torch.eye(width).repeat(1, 2)[..., None, None]
                yield f"fuse.{level}.bias", torch.zeros(width)
            else:
                upstream_name = f"fusion_conv_layers.{level}"
                yield from self._read_module(f"fuse.{level}", upstream_name, width, 2 * width, 1, 1)

    def _convert_layer(self, target: str, source: str) -> Iterator[tuple[str, Tensor]]:
        width, hidden = self.model.width, self.model.hidden_width
        for name, source_name in RENAMED_MODULES.items():
            shape = [width, width] if name == "out" else [width]
            yield from self._read_module(f"{target}.{name}", f"{source}.{source_name}", *shape)
        qkv = torch.empty(3 * width, width)
        for part, name in zip(qkv.chunk(3), ("Uq", "Uk", "Uv")):
            self._read_into(part, f"{source}.efficient_mha_layer.{name}.weight")
        yield f"{target}.qkv.weight", qkv
        units = self.unread.get(f"{source}.ffn.w3_proj.weight", torch.empty(0, hidden)).shape[-1]
        if units > hidden:
            raise OtterError(f"Otter cannot compute a hidden_ratio above 8/3: {units} units, width {width}.")
        ffn = {
            "ffn_in.weight": self._read_tensor(f"{source}.ffn.w1_w2_proj.weight", 2 * units, width),
            "ffn_in.bias": self._read_tensor(f"{source}.ffn.w1_w2_proj.bias", 2 * units),
            **dict(self._read_module("ffn_out", f"{source}.ffn.w3_proj", width, units)),
        }
        if units < hidden:  # hidden units with zero weights do not change the output
            for name in ("ffn_in.weight", "ffn_in.bias"):
                zeros = torch.zeros(hidden - units, *ffn[name].shape[1:])
                ffn[name] = torch.cat([part for half in ffn[name].chunk(2) for part in (half, zeros)])
            ffn["ffn_out.weight"] = torch.nn.functional.pad(ffn["ffn_out.weight"], (0, hidden - units))
        yield from ((f"{target}.{name}", tensor) for name, tensor in ffn.items())
