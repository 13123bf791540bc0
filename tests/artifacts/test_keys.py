"""The directory names of every preset, as releases gave them. A change orphans users' results.

To pin those of a new release: python -m tests.artifacts.test_keys > tests/released/VERSION/keys.json
"""

import json
import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

from otter.config.load import load_config
from otter.experiment.specs import Variant
from otter.pipeline.plan import Plan

RELEASES = Path(__file__).resolve().parents[1] / "released"
PINNED = {path.parent.name: json.loads(path.read_text()) for path in sorted(RELEASES.glob("*/keys.json"))}
# What CHANGELOG.md names as trained, imported or scored again since each release.
CORRECTED = r"acoustics.*|crps(_adaln)?(_seed1)?|xl_crps|otter(_xl)?_(crps.*|ensemble)|released|rivals"
REDONE = {"0.5.0": {"paper": rf"{CORRECTED}|otter(_xl)?", "other": CORRECTED}}


def list_directories(case):
    preset, variant = case.split()
    overrides = {"seeds": 2, "plus": True} if variant == "seeds" else {}
    if preset == "local":
        Path("era5.nc").write_bytes(b"CDF\x01 pinned content")
        overrides["data"] = "era5.nc"
    plan = Plan(load_config(preset, overrides), Variant.FULL if variant == "seeds" else Variant(variant))
    names = defaultdict(list)
    for directory in plan.directories.values():
        names[directory.parent.name].append(directory.name)
    assert sorted(names.pop("score_parts")) == sorted(names["scores"] + names.get("task_scores", []))
    return names


CASES = [case for case in PINNED["0.5.0"] if "rehearsal" not in case]  # a rehearsal's results are disposable


@pytest.mark.parametrize("case", CASES)
def test_only_what_the_changelog_names_is_made_again(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = list_directories(case)
    for release, pinned in PINNED.items():
        pattern = REDONE.get(release, {}).get("paper" if "paper" in case else "other", "(?!)")
        for kind, directories in pinned[case].items():
            lost = {name.rpartition("-")[0] for name in {*directories.split()} - {*names[kind]}}
            assert not [name for name in lost if not re.fullmatch(pattern, name)], (release, kind)


def test_the_changelogs_settings_keep_the_crps_runs_of_0_5_0(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (RELEASES.parents[1] / "CHANGELOG.md").read_text().partition("## 0.7.0")[2]
    plan = Plan(load_config("paper", yaml.safe_load(text.partition("```yaml")[2].partition("```")[0])))
    lost = {*PINNED["0.5.0"]["paper full"]["runs"].split()} - {
        path.name for path in plan.directories.values()
    }
    assert {name.rpartition("-")[0] for name in lost} == {"acoustics", "acoustics_masked", "crps_adaln"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        listings = {case: list_directories(case) for case in CASES}
    print(
        json.dumps({c: {k: " ".join(sorted(v)) for k, v in n.items()} for c, n in listings.items()}, indent=1)
    )
