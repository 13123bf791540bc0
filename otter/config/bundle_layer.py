"""A bundle's otter.yaml is a whole config. Rows and settings that a preset gains later must not join it."""

from collections.abc import Mapping
from typing import Any

from otter.config.schema import Config, Overrides, Row

BUNDLE_KEYS = {
    "dataset",
    "model",
    "training",
    "stages",
    "runs",
    "ablations",
    "ensembles",
    "scoring",
    "report",
}


def complete_bundle_layer(preset: Config, layer: Mapping[str, Any]) -> Mapping[str, Any]:
    """If `layer` is a bundle's, add the values that undo what only `preset` has. Else return it unchanged."""
    if not (layer.keys() >= BUNDLE_KEYS and "fingerprint" in (layer["dataset"] or ())):
        return layer
    completed: dict[str, Any] = {"bundle_format": 1, **layer}
    completed["tasks"] = {
        name: {"rollout_start": None, **task} for name, task in layer.get("tasks", {}).items()
    }
    for section in ("stages", "runs", "ablations", "ensembles"):
        entries = getattr(preset, section)
        completed[section] = ({} if section == "stages" else dict.fromkeys(entries)) | layer[section]
        for name, entry in layer[section].items():
            if entry and isinstance(preset_entry := entries.get(name), Overrides):
                completed[section][name] = _complete_entry(entry, preset_entry, preset, layer)
    return completed


def _complete_entry(
    entry: Mapping[str, Any], preset_entry: Overrides, preset: Config, layer: Mapping[str, Any]
) -> dict[str, Any]:
    """Where `preset_entry` has a setting that the row or stage `entry` lacks, give it the bundle's base's."""
    completed: dict[str, Any] = {"choose": None, **entry} if isinstance(preset_entry, Row) else dict(entry)
    for section in ("model", "training"):
        base = getattr(preset, section).model_dump(mode="json") | layer[section]
        completed[section] = {key: base[key] for key in getattr(preset_entry, section)} | entry.get(
            section, {}
        )
    return completed
