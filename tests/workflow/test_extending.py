"""docs/extending.md, followed to the letter on a tiny config."""

import re
import shlex
import sys

import pandas as pd
import pytest
import yaml

from otter.config.load import merge_layers
from tests.commands import ROOT, list_trained, run_command
from tests.workflow.small import SMALL

PAGE = (ROOT / "docs/extending.md").read_text()
SETTINGS = merge_layers(SMALL, {"runs": {"otter": None}, "ablations": {"gelu": None}})
SETTINGS["report"] = {"rivals": None}


def list_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_page_shows_the_examples_rows():
    assert yaml.safe_load(list_blocks("yaml")[0]) == yaml.safe_load((ROOT / "examples/rows.yaml").read_text())


@pytest.mark.slow
def test_from_the_examples_to_an_ablation_row_a_scaling_figure_and_a_forecast(tmp_path):
    def run_line(command, **options):
        return run_command(tmp_path, sys.executable, "-m", *shlex.split(command), **options)

    (tmp_path / "otter.yaml").write_text(yaml.safe_dump(SETTINGS))
    init, ablations, scaling, *forecast = "".join(list_blocks("sh")).splitlines()
    run_line(init)
    text = (network := tmp_path / "examples/convnet.py").read_text()
    network.write_text(text.replace("return self.head(x)", "return self.haed(x)"))
    output = run_line(ablations, succeeds=False)
    assert list_blocks("text")[0].partition("failed.")[2] in output and "Traceback" not in output
    assert "no job was started" in output and not (tmp_path / "results").exists()

    network.write_text(text)
    output = run_line(ablations)
    assert list_trained(output) == {"base", "convnets_width32", "huber"}  # the first row with those settings
    assert "Convolutional network" in output and "Huber loss" in output
    assert list_trained(run_line(scaling)) == {"convnets_width16", "convnets_width64"}
    assert (tmp_path / "figures/scaling.pdf").read_bytes().startswith(b"%PDF")
    assert pd.read_csv(tmp_path / "results/demo/scores/convnet/metrics.csv")["value"].notna().any()
    assert "Wrote mine.nc" in "".join(map(run_line, forecast))
