"""The paper's targets, shared scoring and reproduction.pdf after a partial run."""

import shutil

import pandas as pd
import pytest
from pypdf import PdfReader

from otter.config.load import merge_layers
from tests.commands import count_jobs, run_snakemake
from tests.workflow.small import SMALL, list_differences, read_numbers

pytestmark = pytest.mark.slow
SETTINGS = merge_layers(
    SMALL,
    {
        "runs": {"crps": {}, "otter_crps": {}},
        "ensembles": {"otter_crps_10_members": {}, "otter_crps_50_members": {"members": 7}},
        "report": {"tables": {"reproduction": "all"}},
    },
)
SYSTEMS = ("otter_crps", "otter_ensemble", "otter_crps_10_members", "otter_crps_50_members")


def read_scores(directory):
    return {name: read_numbers(directory / "results/demo/scores" / name / "metrics.csv") for name in SYSTEMS}


def test_items_share_their_forecasts_and_the_document_names_what_is_missing(tmp_path):
    jobs = count_jobs(run_snakemake(tmp_path, "figure_5", "figure_11", settings=SETTINGS))
    assert (jobs["train"], jobs["score"]) == (4, 1), "base, crps and two rates, for four systems"
    assert {*pd.read_csv(tmp_path / "results/demo/figures/figure_5.csv")["source"]} == {"run", "paper"}
    shared = read_scores(tmp_path)

    jobs = count_jobs(run_snakemake(tmp_path, "reproduction"))
    assert jobs["document"] == 1 and not jobs.keys() & {"train", "score"}
    text = " ".join(
        page.extract_text() for page in PdfReader(tmp_path / "results/demo/reproduction.pdf").pages
    )
    text = " ".join(text.split())
    assert "snakemake figure_9 --config preset=demo" in text and "snakemake figure_5 " not in text
    assert "Runs to train: 1." in text and "tasks.acoustics.enabled" in text

    for name in ("scores", "store/scores", "store/score_parts"):
        shutil.rmtree(tmp_path / "results/demo" / name)
    for name in SYSTEMS[:2]:
        assert count_jobs(run_snakemake(tmp_path, f"results/demo/scores/{name}/metrics.csv"))["score"] == 1
    run_snakemake(tmp_path, *(f"results/demo/scores/{name}/metrics.csv" for name in SYSTEMS[2:]))
    assert not list_differences(read_scores(tmp_path), shared)
