import re

import numpy as np
import torch

from otter.config.load import load_config
from otter.model.tiling import Tiling
from otter.model.unet import UNet


def test_network_reproduces_the_authors_output(shared):
    golden = {name: torch.tensor(value) for name, value in np.load(shared / "golden/backbone.npz").items()}
    x, expected = golden.pop("input"), golden.pop("output")
    sizes = {"width": 32, "heads": 2, "window": 3, "depths": [1, 1, 1, 1, 1]}
    model = load_config("paper", {"model": sizes}).model
    network = UNet(model, Tiling.from_settings(model, (25, 48)), 7, 3, None)
    weights = {}
    for name, value in golden.items():
        if ".q." in name:
            value = torch.cat([golden[name.replace(".q.", f".{part}.")] for part in "qkv"])
        if ".k." not in name and ".v." not in name:
            name = re.sub(r"(stage|layer)(\d)", r"\1s.\2", re.sub(r"(down|up|fuse)(\d)", r"\1.\2", name))
            weights[name.replace(".q.", ".qkv.").replace("gate_value", "ffn_in")] = value
    network.load_state_dict(weights)
    assert (network(x) - expected).abs().max() < 1e-4
