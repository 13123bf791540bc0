"""Otter's own exported forecasts, added under `forecasts`."""

import shutil

import pandas as pd
import pytest
import xarray as xr

from otter.config.load import load_config, merge_layers
from tests.commands import count_jobs, list_scored, list_trained, run_snakemake
from tests.workflow.small import SMALL, unpack_bundle

pytestmark = pytest.mark.slow

KEYS = ["metric", "variable", "level", "region", "lead_hours"]
COPIES = {"single": "base", "several": "crps"}
SETTINGS = merge_layers(
    SMALL,
    {
        "runs": {"otter": None, "crps": load_config("paper").runs["crps"].to_dict()},
        "ablations": {"gelu": None},
        "scoring": {"regions": {"europe": True}},
        "forecasts": {name: f"results/demo/forecasts/{system}.zarr" for name, system in COPIES.items()},
        "report": {"tables": {"deterministic": ["base"], "ablation": None}},
    },
)


def read_metrics(directory, name):
    return pd.read_csv(directory / f"results/demo/scores/{name}/metrics.csv").set_index(KEYS)["value"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("forecasts")
    output = run_snakemake(directory, "single", settings=SETTINGS, succeeds=False)
    assert "no job was started" in output and "forecasts.single.path: There is no file at" in output
    run_snakemake(directory, *SETTINGS["forecasts"].values())
    run_snakemake(
        directory, *COPIES, *(f"results/demo/scores/{name}/metrics.csv" for name in COPIES.values())
    )
    return directory


@pytest.mark.parametrize(("name", "system"), COPIES.items())
def test_an_export_gets_the_scores_of_the_system_that_made_it(finished, name, system):
    actual, expected = read_metrics(finished, name), read_metrics(finished, system)
    assert ("brier_0.9" in actual.index) == (system == "crps")
    pd.testing.assert_series_equal(actual, expected, rtol=1e-5)


def test_a_changed_file_is_scored_again_alone_and_a_bundle_needs_no_file(finished, tmp_path):
    directory = shutil.copytree(finished, tmp_path / "copy", symlinks=True)
    fields = xr.load_dataset(directory / SETTINGS["forecasts"]["single"], engine="zarr")
    fields.isel(time=[0, 2]).drop_encoding().to_netcdf(directory / "it's $mine.nc")
    row = {"path": "it's $mine.nc", "label": "Mine", "flops": 1e12}
    settings = merge_layers(SETTINGS, {"forecasts": {"single": row, "several": None}})
    output = run_snakemake(directory, "bundle_scores", settings=settings)
    assert list_scored(output) == {"single", "persistence", "climatology"} and not list_trained(output)
    assert "has 2 of the 3 starts" in output
    unpack_bundle(directory, "scores", tmp_path)
    output = run_snakemake(tmp_path / "otter-scores", "single", "results/demo/tables/deterministic.csv")
    assert count_jobs(output).keys() <= {"single", "table", "publish_table", "publish_scores"}
    assert "'single' is scored on 2 of the 3 starts" in output
    assert "Mine" in (tmp_path / "otter-scores/results/demo/tables/deterministic.csv").read_text()
