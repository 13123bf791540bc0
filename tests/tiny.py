"""Models and data small enough for any test."""

import torch

from otter.config.load import load_config
from otter.config.run import RunConfig
from otter.data.synthetic.noise import create_synthetic_task
from otter.model.forecaster import Forecaster

MODEL = {"width": 16, "heads": 2, "depths": [1, 1, 1], "window": 2, "history": 2, "harmonics_degree": 2}
PLUS = {"scaled_output": True, "history_differences": True, "clock": "solar"}
TRAINING = {"batch": 4, "learning_rate": 1e-2, "warmup_steps": 0, "precision": "float32"}


def create_settings(model=None, **training):
    config = load_config("paper")
    return RunConfig(
        model=config.model.to_dict() | MODEL | (model or {}),
        training=config.training.to_dict() | TRAINING | training,
    )


def create_forecaster(run, shape=(9, 16), device="cpu"):
    """Return a forecaster with perturbed norms, AdaLN and zero head, whose initial values would hide bugs."""
    torch.manual_seed(0)
    forecaster = Forecaster(run.model, *create_synthetic_task(shape, 3, 1))
    with torch.no_grad():
        for name, parameter in forecaster.named_parameters():
            if "norm" in name or "modulation" in name or ("head" in name and run.model.scaled_output):
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return forecaster.to(device)


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm().clamp(min=1e-30))
