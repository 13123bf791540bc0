"""The probe: a tiny seeded network that takes the same code paths as a given model."""

import zlib

import numpy as np
import torch

from otter.config.run import ModelSettings
from otter.core.task import Channel, Statistics, Task
from otter.model.forecaster import Forecaster
from otter.model.unet import UNet

TASK = Task(
    channels=tuple(Channel(variable="field", level=level, units="1") for level in (300, 500, 700)),
    statics=("land_sea_mask",),
    latitude=(-80, -40, 0, 40, 80),
    longitude=tuple(range(0, 360, 45)),
    step_hours=6,
)
_GENERATOR = np.random.RandomState()  # reseeding is much faster than constructing


def generate_noise(label: str, *shape: int) -> torch.Tensor:
    """Return standard normal values seeded by `label`. NumPy guarantees that this stream never changes."""
    _GENERATOR.seed(zlib.crc32(label.encode()))
    return torch.from_numpy(_GENERATOR.randn(*shape)).float()


def _shrink_settings(model: ModelSettings) -> ModelSettings:
    values = model.to_dict() | {"width": 16, "heads": 2, "window": model.window and 3}
    values |= {
        name: min(2, getattr(model, name)) for name in ("patch", "history", "time_periods", "noise_channels")
    }
    values["depths"] = [1] * min(3, len(model.depths))
    values["harmonics_degree"] = None if model.harmonics_degree is None else 2
    # This DropPath rate keeps every layer, but still scales the branches.
    values |= {"dropout": 0.25 * bool(model.dropout), "drop_path": 0.01 * bool(model.drop_path)}
    return ModelSettings.model_validate(values)


@torch.no_grad()
def build_probe(model: ModelSettings) -> UNet:
    """Return the probe of `model`. Weights are seeded by name, so the initialisation has no effect."""
    statistics = Statistics(*np.ones((3, 3)), *np.ones((2, 1)))
    network = Forecaster(_shrink_settings(model), TASK, statistics).network
    assert isinstance(network, UNet)
    for name, weight in network.named_parameters():
        std = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5
        weight.copy_(generate_noise(name, *weight.shape) * std + ("norm" in name and name.endswith("weight")))
    return network
