"""Plans of the working directory, and their keys."""

from otter.artifacts.bundle import build_bundle_settings
from otter.config.load import load_config
from otter.experiment.specs import Variant
from otter.pipeline.plan import Plan


def build_plan(preset="demo", variant=Variant.FULL, on_cluster=False, **overrides):
    return Plan(load_config(preset, overrides), variant, on_cluster)


def get_run_keys(plan):
    return {name: spec.key for name, spec in plan.artifacts.runs.items()}


def get_score_keys(plan):
    return {name: spec.key for name, spec in plan.artifacts.scores.items()}


def find_changed(old_keys, new_keys):
    """Return the names in `new_keys` that `old_keys` lacks or maps to another key."""
    return {name for name, _ in new_keys.items() - old_keys.items()}


def get_bundle_settings(plan):
    return build_bundle_settings(plan.experiment, plan.inputs, plan.artifacts)
