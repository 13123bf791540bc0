"""A sweep with a diverging trial, of a custom network that reads a data file."""

import pandas as pd
import pytest

from otter.config.load import merge_layers
from tests.commands import list_scored, list_trained, run_snakemake
from tests.workflow.small import SMALL

NETWORK = """
from pathlib import Path

from torch import nn

class Net(nn.Conv2d):
    def __init__(self, inputs, outputs, shape):
        super().__init__(inputs, outputs, 1)
        self.factor = float(Path(__file__).with_name("factor.txt").read_text())

    def forward(self, x):
        return super().forward(x) * self.factor
"""
ROW = {"model": {"network": "net.py:Net"}, "sweep": {"training.learning_rate": [1e-3, 1e30]}}
CHANGES = {"runs": {"custom": ROW}, "report": {"tables": {"learning_rates": ["custom"]}}}
TABLE, SOUND, DIVERGED = "results/demo/tables/learning_rates.csv", "custom_lr0.001", "custom_lr1e+30"


@pytest.mark.slow
def test_the_sweep_has_a_winner_with_public_code_until_its_data_file_changes(tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    (factor := tmp_path / "factor.txt").write_text("0.1")
    run_snakemake(tmp_path, TABLE, "--cores", "1", settings=merge_layers(SMALL, CHANGES))
    table = pd.read_csv(tmp_path / TABLE)
    assert dict(zip(table.system, table.chosen)) == {SOUND: "yes", DIVERGED: "diverged"}
    public_code = tmp_path / "results/demo/runs/custom/code/network"
    assert (public_code / "net.py").read_text() == NETWORK

    factor.write_text("0.1")
    assert not list_trained(run_snakemake(tmp_path, TABLE, "--dry-run"))
    factor.write_text("0.2")
    output = run_snakemake(tmp_path, TABLE, "--cores", "1")
    assert list_trained(output) == {SOUND, DIVERGED} and SOUND in list_scored(output)
    assert "custom code reads have changed (factor.txt)" in output
    assert (public_code / "factor.txt").read_text() == "0.2"
