"""Resolve a preset with overrides."""

from otter.config.load import load_config
from otter.experiment.resolve import resolve_experiment


def resolve_preset(preset="demo", **overrides):
    return resolve_experiment(load_config(preset, overrides))
