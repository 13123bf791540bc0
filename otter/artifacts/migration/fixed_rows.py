"""Rows that did not scale with the base: all up to 0.3.0, and later those with `follow_base: false`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import yaml

from otter.artifacts.migration.manifests import list_unmigrated, read_stamp
from otter.artifacts.spec import ArtifactSpec, Kind
from otter.artifacts.store import ArtifactStore
from otter.config.load import load_config, load_preset, merge_layers, validate_record
from otter.config.schema import BASE_RUN, Config
from otter.runtime.errors import OtterError

SETTING = "follow_base"


def check_fixed_rows(
    store: ArtifactStore,
    overrides: Mapping[str, Any],
    follows_base: Any,
    build_runs: Callable[[Config], Mapping[str, ArtifactSpec]],
) -> None:
    """Raise, with the settings that retain them, if scaling the rows would abandon stored runs.

    `follows_base` is the value of the removed setting, which `overrides` no longer has.
    """
    choice, preset = str(follows_base).lower(), overrides["preset"]
    fixed_directories = {d for d in list_unmigrated(store, Kind.TRAINING) if not read_stamp(d).get(SETTING)}
    if choice == "true" or (choice != "false" and not fixed_directories):
        return
    scaled = load_config(preset, overrides)
    fixed = validate_record(Config, merge_layers(load_preset(preset).model_dump(mode="json"), overrides))
    if not (settings := _list_differences(fixed, scaled)):
        return
    reason, alternative = f"The setting {SETTING} no longer exists. Remove it.", ""
    if choice != "false":
        runs, scaled_runs = build_runs(fixed), set(build_runs(scaled).values())
        stored = {n for n, s in runs.items() if fixed_directories & {p for _, p in store.list_directories(s)}}
        abandoned = [name for name in runs if name in stored and runs[name] not in scaled_runs]
        if not abandoned or (BASE_RUN in runs and BASE_RUN not in stored) or scaled.on_code_change == "rerun":
            return
        reason = (
            f"{', '.join(abandoned)} began with the preset's fixed sizes, and rows now scale with your base."
        )
        alternative = "To train them again at the new sizes, run once with --config on_code_change=rerun."
    text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None)
    raise OtterError(
        f"{reason} To keep the rows as they are, add this to otter.yaml:\n\n{text}\n{alternative}"
    )


def _list_differences(fixed: Config, scaled: Config) -> dict[str, Any]:
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    for section in ("stages", "runs", "ablations"):
        for name, row in ((name, row) for name, row in getattr(fixed, section).items() if row):
            before, after = (entry.model_dump(mode="json") for entry in (row, getattr(scaled, section)[name]))
            values = {
                part: changed
                for part in ("model", "training")
                if (
                    changed := {
                        key: value for key, value in before[part].items() if value != after[part][key]
                    }
                )
            }
            values |= (
                {"left_out": before["left_out"]} if before.get("left_out") != after.get("left_out") else {}
            )
            settings[section] |= {name: values} if values else {}
    return {section: rows for section, rows in settings.items() if rows}
