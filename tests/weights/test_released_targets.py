"""The targets that score the authors' models."""

import re
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from pypdf import PdfReader

from otter.config.load import load_config, merge_layers, validate_record
from otter.config.schema import Config
from otter.core.training_period import AUTHORS_CREDIT
from otter.data.windows import Timeline
from otter.evaluation.selection import select_evenly
from otter.experiment.specs import Variant
from otter.inference.importing import UNKNOWN_COST
from otter.pipeline.data_sizes import measure_data_sizes
from otter.pipeline.invocation import Invocation
from otter.pipeline.plan import Plan
from otter.reporting.catalogue import SAMPLE_TABLE
from otter.reporting.draw import draw
from otter.reporting.paper_items import ALL_FIGURES, ALL_TABLES
from otter.reporting.results import list_protocol_starts
from otter.reporting.rivals import collect_rivals
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record
from otter.weights.source import ModelFiles, parse_hub_url
from tests.commands import run_otter, run_snakemake
from tests.data.server import serve_directory, write_weatherbench2_store
from tests.reporting import synthetic
from tests.reporting.paper_scores import PaperValues
from tests.reporting.planning import begin_artifact
from tests.weights.hub import ENSEMBLE

PAPER = load_config("paper")
REPOSITORIES = {name: parse_hub_url(model.weights.source)[0] for name, model in PAPER.released.items()}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "repository", [*REPOSITORIES.values(), "jonasscholz/otter-xl-0.25deg", "Blubfisch/otter-xl-crps"]
)
def test_the_authors_repositories_have_their_credit_and_licence(repository, golden):
    credit = ModelFiles(golden.hub / "model.safetensors", f"hf://{repository}", repository).credit
    assert AUTHORS_CREDIT in credit and credit.endswith("licence: MIT")


@pytest.mark.parametrize(
    ("variant", "frame_count"), [(Variant.RELEASED, (4 + 366 + 10) * 4), (Variant.SAMPLE, 8 + 48 * 8)]
)
def test_only_the_scored_frames_are_planned(variant, frame_count):
    plan = Plan(PAPER, variant)
    assert measure_data_sizes(plan)["weather"].frame_count == frame_count
    frozen = validate_record(Config, plan.experiment.user_config.model_dump(mode="json"))
    assert Plan(frozen, variant).artifacts.scores["otter"].key == plan.artifacts.scores["otter"].key


def test_the_sample_shares_no_results_with_the_year():
    sample = Plan(PAPER, Variant.SAMPLE)
    year = Plan(load_config("paper", {"scoring": sample.config.scoring.to_dict()}), Variant.RELEASED)
    assert sample.public.originals.keys().isdisjoint(year.public.originals)
    assert sample.artifacts.split.key != year.artifacts.split.key
    with pytest.raises(OtterError, match="name no other"):
        assert Invocation(targets=["released_sample", "released_otter"]).variant
    with pytest.raises(OtterError, match=r"released\.otter is null"):
        Plan(load_config("paper", {"released": {"otter": None}}), Variant.SAMPLE)


@pytest.mark.parametrize("start_count", [1, 8, 48, 147, 148, 183, 1000])
def test_the_prepared_frames_give_the_sampled_starts(start_count):
    dataset = Plan(
        load_config("paper", {"scoring": {"most_starts": start_count}}), Variant.SAMPLE
    ).config.dataset
    times = np.arange("2019-12-01", "2021-02-01", timedelta(hours=6), "datetime64[m]")
    timeline = Timeline(times, np.ones(len(times), bool), 6, {})
    times = times[np.any([timeline.mask_period(p) for p in dataset.subperiods or [dataset.period]], 0)]
    starts = times[
        Timeline(times, np.ones(len(times), bool), 6, dict(dataset.split)).find_starts("test", 4, 4)
    ]
    starts = select_evenly(starts[np.isin(starts, list_protocol_starts(2020))], start_count)
    np.testing.assert_array_equal(starts, select_evenly(list_protocol_starts(2020), start_count))
    assert (len(times) == 8 + 8 * start_count) == (start_count <= 147)


@pytest.mark.slow
def test_the_deterministic_models_plan_at_most_three_a100_hours(tmp_path):
    output = run_otter(tmp_path, "plan", "released_otter", "released_otter_xl")
    assert 0.5 < float(re.search(r"([\d.]+) A100-hours", output)[1]) <= 3
    assert re.findall(r"'(\w+)' should have", output) == ["otter", "otter_xl"]


def write_imported_scores(plan, root, is_worse=False):
    """Write the paper's scores for the systems of `plan`, with the cost records of imported weights."""
    synthetic.write_scores(plan, root, PaperValues(is_worse))
    for path in root.glob("results/**/runs/*/cost.json"):
        write_record(
            path, 1, read_record(path, 1) | UNKNOWN_COST | {"imported": {}, "credit": "Their weights"}
        )
    marker = begin_artifact(plan, plan.artifacts.rivals)
    collect_rivals("published", "240x121", 2020, plan.config.scoring.headline, marker)


@pytest.mark.slow
@pytest.mark.parametrize(("is_worse", "verdict"), [(False, "held"), (True, "not held")])
def test_the_models_get_verdicts_on_their_items(is_worse, verdict, tmp_path):
    write_imported_scores(plan := Plan(PAPER, Variant.RELEASED), tmp_path, is_worse)
    job = plan.draw_jobs["reproduction"]
    rows = pd.DataFrame(draw(job).rows)
    rows = rows[rows["source"].str.startswith("imported", na=False) & rows["verdict"].str.endswith("held")]
    assert {*rows["verdict"]} == {verdict}
    assert {*rows["item"]} >= {"table_1", *(f"figure_{number}" for number in (1, 9, 10, 16, 17))}
    assert not rows["claim"].str.contains("A100-days|deep ensemble").any()
    (row,) = draw(job.model_copy(update={"function": SAMPLE_TABLE, "selected": ("otter",)})).rows
    assert (row["paper_value"], row["verdict"]) == (pytest.approx(9.6, abs=0.05), verdict)


def write_repositories(golden, root):
    """Write a distinct small model to each of REPOSITORIES. That of `otter` has a reference forecast."""
    for index, (name, repository) in enumerate(REPOSITORIES.items()):
        config = {"data_source": {"path": str(golden.input)}} | (ENSEMBLE if "crps" in name else {})
        golden.write_variant(
            root / repository, config, lambda x, i=index: x["final_conv.bias"].add_(0.01 * i), not index
        )


def build_settings(data_url):
    split = {"train": 2018, "validation": 2019, "test": ["2020-01-01", "2020-01-10"]}
    return {
        "data": data_url,
        "dataset": {"grid": "32x17", "split": split, "slices": 1},
        "released": {"otter": {"model": {"patch": 1}}, "otter_xl_crps": {"members": 2}},
        "scoring": {"lead_hours": 24, "detail_hours": [24], "most_starts": 2, "jobs": 1},
        "machine": {"threads": 1},
    }


@pytest.mark.slow
def test_the_targets_run_from_a_hub_and_a_store(golden, hub, shared, tmp_path):
    write_repositories(golden, hub.root)
    write_weatherbench2_store(shared, tmp_path / "era5.zarr", "32x17", frames=56, chunk=8)
    results = tmp_path / "results/paper-released"

    def run_target(target, **overrides):
        """Return the output of `target`, and the models that it requested from the hub."""
        hub.requests.clear()
        settings = merge_layers(build_settings(f"{store.url}/era5.zarr"), overrides)
        output = run_snakemake(tmp_path, target, "-c1", "--config", "preset=paper", settings=settings)
        paths = " ".join(path + "/" for _, path in hub.requests)
        return output, {name for name, repository in REPOSITORIES.items() if f"/{repository}/" in paths}

    def list_plotted_systems(name):
        rows = pd.DataFrame(draw(plan.draw_jobs[name]).rows)
        return {*rows[rows["source"] == "run"]["system"]} - {"persistence"}

    with serve_directory(tmp_path) as store:
        output, models = run_target("released_sample")
        assert models == {"otter"} and not results.exists()
        assert re.search(r"Verdict +not testable", output) and "2 starts from 2020-01-01 to" in output
        chunks = {
            int(path.split("/")[-1][0]) for path in store.requests if re.search(r"/temperature/\d", path)
        }
        assert chunks == {0, 1, 2, 5, 6}, "frames 0 to 3, 9 to 16 and 47 to 54"

        # Drawing takes the most time, so the workflow draws one figure and three tables.
        tables = dict.fromkeys(ALL_TABLES.keys() - {"deterministic", "probabilistic", "reproduction"})
        report = {"figures": dict.fromkeys(ALL_FIGURES), "tables": tables, "paper_items": False}
        assert run_target("released_otter", report=report)[1] == {"otter"}
        assert not (results / "tables/probabilistic.csv").exists()
        config = load_config("paper", build_settings(f"{store.url}/era5.zarr"))
        plan = Plan(config, Variant.RELEASED, targets=["released_otter_xl_crps"])
        assert {*plan.draw_jobs["deterministic"].selected} == {"otter", "otter_xl_crps"}
        report = merge_layers(report, {"figures": {"figure_1": "all"}, "paper_items": True})
        assert run_target("released", report=report)[1] == {"otter_xl", "otter_xl_crps"}
        plan = Plan(config, Variant.RELEASED)

    sample_path = tmp_path / "results/paper-released_sample/scores/otter/metrics.csv"
    sample, year = (pd.read_csv(path) for path in (sample_path, results / "scores/otter/metrics.csv"))
    pd.testing.assert_frame_equal(sample, year, rtol=1e-3, atol=1e-6)
    assert "acc" not in {*year["metric"]}
    assert list_plotted_systems("figure_9") == list_plotted_systems("figure_10") == {"otter", "otter_xl"}
    rows = pd.read_csv(results / "figures/figure_1.csv")
    assert {*rows[rows["source"] == "run"]["system"]} - {"persistence"} == {*REPOSITORIES}
    assert list_plotted_systems("figure_16") == list_plotted_systems("figure_17") == {"otter_xl_crps"}
    assert {*plan.default_reports} >= {"pareto", "crps", "spread_skill", "table_1", "figure_9", "figure_16"}
    assert (results / "tables/probabilistic.csv").exists()
    verdicts = (results / "tables/reproduction.md").read_text()
    assert all(f"hf://{repository} at" in verdicts for repository in REPOSITORIES.values())
    assert "Otter-XL CRPS (authors" in "".join(
        p.extract_text() for p in PdfReader(results / "reproduction.pdf").pages
    )
