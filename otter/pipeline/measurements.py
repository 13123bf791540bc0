"""The step times that rehearsals measured, and the value of a device in A100s that follows from them."""

import re
import statistics
from collections import defaultdict
from typing import Any

from otter.artifacts.store import ArtifactStore
from otter.runtime.files import read_record, write_record

Measurements = dict[str, dict[str, Any]]  # by `digest_step_settings`


def read_measurements(store: ArtifactStore) -> Measurements:
    path = store.root / "rehearsal.json"
    return dict(read_record(path, 1)["runs"]) if path.exists() else {}


def add_measurements(store: ArtifactStore, measurements: Measurements) -> None:
    write_record(store.root / "rehearsal.json", 1, {"runs": read_measurements(store) | measurements})


def is_a100(device: str) -> bool:
    return bool(re.search(r"\bA100\b", device)) and "MIG" not in device


def measure_a100_factors(measurements: Measurements) -> dict[str, float]:
    """Return each device's median speed relative to an A100, over the steps that both have rehearsed."""
    seconds, ratios = defaultdict[str, dict[str, float]](dict), defaultdict[str, list[float]](list)
    for entry in (entry for entry in measurements.values() if "step" in entry):
        seconds[entry["step"]][entry["device"]] = entry["step_seconds"] * entry["devices"]
    for by_device in seconds.values():
        if references := [value for device, value in by_device.items() if is_a100(device)]:
            for device in (device for device in by_device if not is_a100(device)):
                ratios[device].append(statistics.mean(references) / by_device[device])
    return {device: round(statistics.median(values), 2) for device, values in ratios.items()}
