"""Pack artifacts with the settings that give their keys, so that another installation recognises them."""

import io
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from otter.artifacts.inputs import Inputs, list_rival_files
from otter.artifacts.keys import Artifacts
from otter.config.code import pin_code_digests
from otter.config.tasks import WEATHER
from otter.core.dependencies import DEPENDENCIES_FILE
from otter.data.io.files import is_url
from otter.experiment.specs import Experiment
from otter.reporting.catalogue import PUBLISHED
from otter.runtime.checksums import verify_checksums
from otter.runtime.files import redact_credentials, write_atomically
from otter.runtime.source import KEPT_PATH
from otter.weights.source import is_on_hub


def build_bundle_settings(experiment: Experiment, inputs: Inputs, artifacts: Artifacts) -> dict[str, Any]:
    """Return the whole config without resources, credentials and local paths, which fingerprints replace."""
    settings = experiment.config.model_dump(mode="json", exclude={"machine", "cluster", "on_code_change"})
    fingerprints = {task: data.fingerprint for task, data in artifacts.datasets.items()}
    settings["dataset"]["fingerprint"] = fingerprints[WEATHER]
    if fingerprints[WEATHER]:
        location = inputs.weather.location or ""
        settings |= {"data": location} if is_url(location) else {"data": None, "source": None}
    for task in (task for task in experiment.tasks if fingerprints[task]):
        settings["tasks"][task] |= {"source": None, "fingerprint": fingerprints[task]}
    for name, fingerprint in inputs.weights.items():
        row, weights = settings["runs"][name], settings["runs"][name]["weights"]
        data = weights["data"] if is_url(weights["data"] or "") else None
        weights |= {"data": data, "statistics": None, "fingerprint": fingerprint}
        if not is_on_hub(weights["source"]):
            weights["source"] = Path(weights["source"]).name or "weights"
            row |= experiment.runs[name].config.to_dict()
    for name, row in ((name, row) for name, row in settings["forecasts"].items() if row):
        row["path"] = row["path"] if is_url(row["path"]) else Path(row["path"]).name or "forecasts"
        if name not in inputs.forecast_errors:  # missing files have no scores in the bundle either
            row["fingerprint"] = inputs.forecasts.get(name)
    return dict(_redact_values(pin_code_digests(settings, experiment.code_references, False)))


def _redact_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _redact_values(item) for name, item in value.items()}
    return redact_credentials(value) if isinstance(value, str) else value


def write_bundle(settings: dict[str, Any], directories: Sequence[Path], output: Path) -> None:
    """Archive `directories` at their relative paths, in a top directory where `otter run` works."""
    top, rivals = Path(f"otter-{output.stem}"), settings["report"]["rivals"]
    with (
        write_atomically(output) as temporary_path,
        tarfile.open(temporary_path, "w", dereference=True) as tar,
    ):
        for directory in dict.fromkeys(directories):
            verify_checksums(directory)
            tar.add(directory, top / directory, filter=_anonymise_entry)
        if KEPT_PATH.exists():
            tar.add(KEPT_PATH, top / KEPT_PATH, filter=_anonymise_entry)
        if rivals and rivals != PUBLISHED and not is_url(rivals):
            source = Path(rivals).expanduser()
            settings["report"]["rivals"] = f"rivals/{source.name}"
            for file in list_rival_files(source):
                tar.add(file, top / "rivals" / file.relative_to(source.parent), filter=_anonymise_entry)
        text = yaml.safe_dump(settings, sort_keys=False).encode()
        entry = tarfile.TarInfo(str(top / "otter.yaml"))
        entry.size = len(text)
        tar.addfile(entry, io.BytesIO(text))


def _anonymise_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Reviews may be blind. DEPENDENCIES_FILE has paths of this machine."""
    if Path(entry.name).name == DEPENDENCIES_FILE:
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
