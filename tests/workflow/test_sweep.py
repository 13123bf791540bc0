"""A sweep over the model, from its trials to a child of the best one."""

import json

import pandas as pd
import pytest

from otter.config.load import merge_layers
from otter.core.run_directory import read_cost
from tests.commands import list_trained, run_snakemake
from tests.workflow.small import SMALL

pytestmark = pytest.mark.slow


def test_the_child_of_a_sweep_has_the_best_trials_model(tmp_path):
    """The plan takes the wide trial for the best. After three steps, the narrow one is better."""
    sweep = {"model.width": [16, 24], "model.history": [2]}
    changes = {
        "runs": {"base": {"sweep": sweep}},
        "report": {"tables": {"learning_rates": ["base"]}},
    }
    targets = ("results/demo/tables/learning_rates.csv", "results/demo/runs/otter/weights.safetensors")
    output = run_snakemake(tmp_path, *targets, "--cores", "1", settings=merge_layers(SMALL, changes))
    runs, widths = tmp_path / "results/demo/runs", {f"base_history2_width{n}": n for n in (16, 24)}
    assert list_trained(output) == {*widths, "otter_lr0.001"}
    best = min(widths, key=lambda name: read_cost(runs / name)["validation_loss"])
    assert widths[best] == 16
    assert json.loads((runs / "otter/settings.json").read_text())["model"]["width"] == 16
    table = pd.read_csv(tmp_path / targets[0])
    assert [*table.system[table.chosen == "yes"]] == [best]
