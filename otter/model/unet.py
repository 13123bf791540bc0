"""The Swin U-Net."""

from collections.abc import Callable
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otter.config.run import ModelSettings
from otter.model.layer import Layer, Stage
from otter.model.order import TokenOrder
from otter.model.randomness import RandomState
from otter.model.tiling import Tiling


class Down(nn.Conv2d):
    """A 2 x 2 convolution of stride 2, as one matmul on the tokens of `grid`."""

    def __init__(self, width: int, grid: tuple[int, int]) -> None:
        super().__init__(width, width, 2, 2)
        self.blocks = TokenOrder(grid, 2)
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        blocks = self.blocks.gather(x).view(len(x), -1, 4 * self.in_channels)
        return F.linear(blocks, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias)


class Up(nn.ConvTranspose2d):
    """A 2 x 2 transposed convolution of stride 2, as one matmul that gives the tokens of `grid`."""

    def __init__(self, width: int, grid: tuple[int, int]) -> None:
        super().__init__(width, width, 2, 2)
        self.blocks = TokenOrder(grid, 2)
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        assert self.bias is not None
        blocks = F.linear(x, self.weight.permute(0, 2, 3, 1).flatten(1).T, self.bias.repeat(4))
        return self.blocks.scatter(blocks.view(len(x), -1, self.out_channels))


def tokenise(network: "UNet", x: Tensor) -> Tensor:
    """Map padded (B, inputs, H, W) to (B, N, D): the patch embedding plus the position embedding."""
    tokens = network.embed(x.contiguous(memory_format=torch.channels_last)).flatten(2).mT
    return tokens if network.position is None else tokens + network.position(network.harmonics)


def untokenise(network: "UNet", x: Tensor) -> Tensor:
    """Map (B, N, D) to padded (B, outputs, H, W): the head without its bias."""
    head = network.head
    patches = torch.bmm(head.weight.flatten(1).T.contiguous().expand(len(x), -1, -1), x.mT)
    return F.fold(patches, network.tiling.padded, head.kernel_size, stride=head.stride)


class UNet(nn.Module):
    """Convolution weights keep their four axes, which assigns them to AdamW instead of Muon.

    The embedding and the head do not use bf16, whose 8 bits would round away a tenth of a step's change
    in geopotential. `otter.kernels` sets `activation_dtype` and replaces `tokenise` and `untokenise`.
    """

    harmonics: Tensor | None  # (N, F)

    def __init__(
        self, model: ModelSettings, tiling: Tiling, inputs: int, outputs: int, harmonics: Tensor | None
    ) -> None:
        super().__init__()
        self.model, self.tiling, width, levels = model, tiling, model.width, tiling.levels
        self.activation_dtype = torch.float32
        self.tokenise: Callable[[UNet, Tensor], Tensor] = tokenise
        self.untokenise: Callable[[UNet, Tensor], Tensor] = untokenise
        kernel = (model.patch + 1, model.patch)
        self.embed = nn.Conv2d(inputs, width, kernel, model.patch)
        self.register_buffer("harmonics", harmonics, persistent=False)
        self.position = None if harmonics is None else nn.Linear(harmonics.shape[-1], width)
        grids = [(tiling.tokens[0] >> level, tiling.tokens[1] >> level) for level in range(levels + 1)]
        ends = [0, *accumulate(2 * depth for depth in model.depths)]
        self.stages = nn.ModuleList(
            Stage(model, grid, tiling.window, range(first, last))
            for grid, first, last in zip(grids + grids[-2::-1], ends, ends[1:])
        )
        self.down = nn.ModuleList(Down(width, grid) for grid in grids[:-1])
        self.up = nn.ModuleList(Up(width, grid) for grid in grids[-2::-1])
        self.fuse = nn.ModuleList(nn.Conv2d(2 * width, width, 1) for _ in range(levels))
        self.head = nn.ConvTranspose2d(width, outputs, kernel, model.patch)
        if model.scaled_output:  # the untrained network forecasts persistence
            for parameter in self.head.parameters():
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor, state: RandomState | None = None) -> Tensor:
        """Map (B, inputs, H, W) to (B, outputs, H, W)."""
        x = self.tokenise(self, self.tiling.pad(x))
        channels = self.model.noise_channels
        noise = state.generate_noise(channels) if state and channels else None
        stages, skips, dtype = iter(self.stages), [], self.activation_dtype
        with torch.autocast(x.device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
            for down in self.down:
                skips.append(next(stages)(x, state, noise, dtype))
                x = down(skips[-1])
            for up, fuse in zip(self.up, self.fuse):
                assert isinstance(fuse, nn.Conv2d)
                joined = torch.cat([up(next(stages)(x, state, noise, dtype)), skips.pop()], dim=-1)
                x = F.linear(joined, fuse.weight.flatten(1), fuse.bias)
            x = next(stages)(x, state, noise, torch.float32)
        assert self.head.bias is not None
        return self.tiling.crop(self.untokenise(self, x)) + self.head.bias[:, None, None]

    def select_layers(self, state: RandomState | None = None) -> list[Layer]:
        """Return the layers that DropPath does not skip in a pass with `state`."""
        return [layer for s in self.stages if isinstance(s, Stage) for layer in s.select_layers(state)]

    def select_muon_matrices(self, embedding: bool = False) -> dict[str, int]:
        """Map the name of each parameter for Muon to the number of matrices in it: 3 for Q, K and V."""
        names = [name for name, parameter in self.named_parameters() if parameter.ndim == 2]
        names += ["embed.weight"] * embedding
        return {name: 3 if name.endswith("qkv.weight") else 1 for name in names}

    def list_noise_parameters(self) -> list[str]:
        """Return the names of the parameters of AdaLN's noise branch."""
        return [name for name, _ in self.named_parameters() if name.endswith(".modulation")]

    def list_large_matrices(self) -> list[Tensor]:
        """Return the weights that a 16-bit forecast reads only in 16 bits: nearly all of the parameters."""
        modules = nn.ModuleList([self.stages, self.down, self.up, self.fuse]).modules()
        return [m.weight for m in modules if isinstance(m, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)]

    def count_flops(self, layers: list[Layer]) -> int:
        """Return the matmul FLOPs of one sample's pass through `layers`. A multiply-add counts as two."""
        tokens, model = self.tiling.tokens[0] * self.tiling.tokens[1], self.model
        total = tokens * (self.embed.weight.numel() + self.head.weight.numel())
        total += sum(tokens // 4**level * 4 * model.width**2 for level in range(self.tiling.levels))
        ffn = (3 if model.ffn == "swiglu" else 2) * model.hidden_width
        per_token = model.width * (4 * model.width + ffn + 2 * self.tiling.window**2)
        return 2 * (total + per_token * sum(layer.tokens for layer in layers))
