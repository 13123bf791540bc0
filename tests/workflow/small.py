"""The smallest workflow with a parent, a selection and an ablation, and edits of the source that runs it."""

import shutil
import tarfile

import pandas as pd

from otter.config.load import load_config, merge_layers
from otter.reporting.catalogue import FIGURES, TABLES
from tests.commands import ROOT, TINY_DEMO

SMALL = merge_layers(
    TINY_DEMO,
    {
        "dataset": {"simulation": {"frames": 80}, "grid": "8x5", "variables": ["z", "msl"], "levels": [500]},
        "model": {"depths": [1], "window": 2},
        "stages": {"rft": {"learning_rates": [1e-3]}},
        "runs": dict.fromkeys(load_config("paper").runs.keys() - {"base", "otter"}),
        "report": {
            "tables": dict.fromkeys(TABLES.keys() - {"deterministic", "ablation"}),
            "figures": dict.fromkeys(FIGURES),
            "crosscheck": None,
            "rivals": None,
        },
        "scoring": {"batch": 2},
    },
)
# The rules that make no data, weights or scores.
DRAWING_RULES = {
    "table",
    "figure",
    "all",
    *(f"publish_{k}" for k in ("run", "scores", "vrmse", "table", "figure")),
}
# The file, a text in it, and its replacement.
EDITS = {
    "schedule": ("otter/training/schedule.py", "math.cos(", "math.sin("),
    "gelu": ("otter/model/layer.py", "F.gelu(", "F.softplus("),
    "scorer": ("otter/evaluation/moments.py", "(error, error)]", "(2 * error, error)]"),
    "comment": ("otter/training/loss.py", "\nclass ", "\n# A comment.\nclass "),
    "unused": ("otter/training/loss.py", "\nclass ", "\nUNUSED = 1\nclass "),
}


def copy_checkout(root, *edits):
    for name in ("otter", "rules", "config", "envs", "profiles"):
        shutil.copytree(ROOT / name, root / name)
    shutil.copy(ROOT / "Snakefile", root)
    for file, old, new in map(EDITS.get, edits):
        text = (root / file).read_text()
        assert old in text
        (root / file).write_text(text.replace(old, new))
    return root


def unpack_bundle(directory, name, target):
    """Extract the bundle `name` of `directory` into `target`, and return its top directory."""
    with tarfile.open(directory / f"results/demo/bundles/{name}.tar") as archive:
        archive.extractall(target, filter="data")
    return target / f"otter-{name}"


def read_numbers(path):
    """Return the CSV file at `path` without its measured times."""
    return pd.read_csv(path).filter(regex="^(?!.*(seconds|device|_cost))")


def read_public_numbers(directory, preset="demo"):
    results = directory / "results" / preset
    paths = (
        path
        for pattern in ("tables/*.csv", "scores/*/*.csv", "runs/*/*.csv")
        for path in results.glob(pattern)
    )
    return {str(path.relative_to(results)): read_numbers(path) for path in paths}


def list_differences(actual, expected):
    """Return the names whose tables differ by more than the rounding of another batch size."""
    names = list(actual.keys() ^ expected.keys())
    for name in actual.keys() & expected.keys():
        try:
            pd.testing.assert_frame_equal(actual[name], expected[name], rtol=1e-4, atol=1e-3)
        except AssertionError:
            names.append(name)
    return names
