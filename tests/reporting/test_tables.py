"""The paper preset's tables, from synthetic score directories whose gains and costs are known."""

import csv
import html
import io
import re

import docutils.core
import jinja2
import numpy as np
import pandas as pd
import pytest

from otter.reporting import draw
from otter.reporting.catalogue import TABLES
from otter.reporting.cost import Cost
from otter.reporting.gains import compute_bootstrap_weights
from otter.reporting.results import Results
from otter.reporting.tables import formats
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_record
from tests.reporting import synthetic
from tests.reporting.inspection import read_table
from tests.reporting.synthetic import replace_scores


@pytest.mark.parametrize("name", [*TABLES, "acoustics"])
def test_each_table_is_written_in_each_format_and_discloses_kept_edits(tmp_path, plan_report, name):
    job = plan_report().jobs[name].model_copy(update={"kept_files": ("otter/a.py", "otter/b.py")})
    draw.write_output(job, tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / f"{name}.csv")
    texts = {path.suffix: path.read_text() for path in (tmp_path / "out").glob(f"{name}.*")}
    assert not re.search(r"_lr|otter\\_|patch\\_1|\| (base|crps|rmse) ", texts[".md"])
    assert name == "recipe" or table.filter(regex="^paper_").notna().any(axis=None)
    for suffix, row_marker, header_count in (
        (".md", "\n| ", 2),
        (".tex", " \\\\\n", texts[".tex"].count("toprule")),
        (".html", "<tr>", 1),
    ):
        assert texts[suffix].count(row_marker) == len(table) + header_count
    assert table.columns[-1] == "kept_edits" and {*table["kept_edits"]} == {"otter/a.py; otter/b.py"}
    for suffix in (".md", ".tex", ".html", ".rst"):
        assert "Rests on results made before edits to otter/a.py, otter/b.py, kept with" in texts[suffix]
    if name == "reproduction":  # Snakemake's report renders it as a Jinja template, then as reStructuredText
        page = docutils.core.publish_parts(jinja2.Template(texts[".rst"]).render(), writer="html")["body"]
        assert page.count('held">') == len(table) and "weatherbench2 package" in page


def test_kept_edits_add_only_a_note_and_a_column(plan_report):
    job, files = plan_report().build_ablation_job("gelu"), tuple(f"{letter}.py" for letter in "abcdefgh")
    kept_job = job.model_copy(update={"kept_files": files})
    table, kept_table = read_table(job), read_table(kept_job)
    assert kept_table.pop("kept_edits").tolist() == ["; ".join(files)] and kept_table.equals(table)
    *notes, disclosure = draw.draw(kept_job).notes
    assert notes == draw.draw(job).notes and disclosure.endswith("f.py and 2 more, kept with `otter keep`.")
    assert "a.py" in formats.format_text(draw.draw(kept_job))


@pytest.mark.slow
def test_gains_and_costs_are_listed_with_the_papers(plan_report):
    single, ensembles = (read_table(plan_report().jobs[name]) for name in ("deterministic", "probabilistic"))
    columns = ["gain", "gain_like_for_like", "gain_24h", "a100_days", "paper_gain", "paper_a100_days"]
    np.testing.assert_allclose(
        single.loc["otter_xl", columns].astype(float), [14, 14, 14, 2.85 * 4.9, 16.12, 10], 1e-4
    )
    assert single.loc["otter", "gain_low"] < 11.5 < 11.6 < single.loc["otter", "gain_high"]
    assert single.loc["graphcast", "source"] == "published scores" and {*single["reference"].dropna()} == {
        "IFS HRES"
    }
    # Pretraining, CRPS, and all three learning rates: 3.9 + 4 + 3 x 2 H100-days
    deep = ensembles.loc["otter_xl_ensemble", ["gain", "spread_skill", "a100_days", "members"]]
    np.testing.assert_allclose(deep.astype(float), [9.7, 0.95, 2.85 * 13.9, 9], 1e-4)
    assert read_table(plan_report().jobs["cost"]).loc["otter", "runs"] == "base + otter_lr2e-06"
    rates = read_table(plan_report().jobs["learning_rates"])
    chosen = rates[rates["chosen"] == "yes"]["learning_rate"].dropna().to_dict()
    # The paper's rate is chosen, although 2e-6 has the lowest validation loss.
    assert chosen["otter_lr2e-06"] == 2e-6 and chosen["otter_crps_lr5e-06"] == 5e-6 and len(chosen) == 5


@pytest.mark.slow
def test_ablations_are_paired_with_their_control(plan_report):
    table = read_table(plan_report().jobs["ablation"])
    as_reported = table.drop(["gelu", "crps_adaln", "crps_scratch"])
    for column, paper_column in (("gain", "gain"), ("gain_low", "gain"), ("relative_cost", "relative_cost")):
        np.testing.assert_allclose(as_reported[column], as_reported[f"paper_{paper_column}"], atol=1e-3)
    assert table.loc["crps_adaln", ["metric", "against"]].tolist() == ["crps", "crps"]
    assert table.loc["crps_adaln", "gain"] == pytest.approx(100 * (1 - 0.99 / 0.97), abs=1e-3)


def test_seeds_are_averaged(plan_report):
    job = plan_report().jobs["ablation"]
    pairs = {"pairs": (("no_rope", "base"), ("patch_1", "base"))}
    row = read_table(
        job.model_copy(update={"ablations": {"x": job.ablations["gelu"].model_copy(update=pairs)}})
    )
    expected = [2, (5.28 - 1.18) / 2, (5.28 + 1.18) / 2**0.5]
    np.testing.assert_allclose(row.loc["x", ["seeds", "gain", "gain_seed_std"]].astype(float), expected, 1e-4)
    assert row.loc["x", "gain_low"] < -1.18 and row.loc["x", "gain_high"] > 5.28


def test_a_diverged_trial_is_named(tmp_path, plan_report):
    job, name = (
        plan_report(report={"tables": {"learning_rates": ["otter"]}}).jobs["learning_rates"],
        "otter_lr1e-06",
    )
    job = replace_scores(job, tmp_path, [name], {"squared_error": np.full((732, 40, 9), np.nan, "f4")})
    path = tmp_path / name / "runs" / name / "cost.json"
    write_record(path, 1, read_record(path, 1) | {"diverged": "The loss is nan.", "validation_loss": None})
    table = draw.draw(job)
    assert [row["chosen"] for row in table.rows] == ["diverged", "yes", "no"]
    assert "| diverged |" in formats.format_markdown(table)


def test_systems_whose_leads_end_early_are_compared_on_the_common_leads(plan_report):
    job = plan_report(report={"tables": {"probabilistic": ["crps_10_members", "crps"]}}).jobs["probabilistic"]
    assert read_table(job)["leads"].iloc[:2].tolist() == [3, 10]
    notes = " ".join(draw.draw(job).notes)
    assert "has only 12 of the 40 leads" in notes and "at 24, 48, 72 h." in notes


@pytest.mark.slow
def test_a_claim_without_its_run_is_not_testable(plan_report):
    report = plan_report(ablations={"wide": None}, runs={"adaln_7": None})
    verdicts = read_table(report.jobs["reproduction"])["verdict"]
    untested = verdicts[verdicts == "not testable at this preset"].index
    subjects = {claim.partition(":")[0] for claim in untested}
    assert subjects == {"Ablation, D = 2304, [1, 4, 1]", "AdaLN 64, 5e-6, 2e-4, 0.1"}
    assert "wide" not in read_table(report.jobs["ablation"]).index


@pytest.mark.slow
def test_the_verdict_count_comes_first_and_a_resized_ablation_is_not_testable(plan_report):
    job = plan_report(report={"tables": {"reproduction": ["window_5", "gelu"]}}).jobs["reproduction"]
    resized = {"changes": ("window 15 -> 2",), "matches_paper": False}
    ablations = job.ablations | {"window_5": job.ablations["window_5"].model_copy(update=resized)}
    job = job.model_copy(update={"ablations": ablations})
    table = draw.draw(job)
    claim = next(row for row in table.rows if "Window 5" in row["claim"])
    assert (claim["value"], claim["measured_instead"]) == (None, "-1.03 for window 15 -> 2")
    # The 30 claims on rivals and GELU's cost hold. GELU's two gains and the base model's cost do not.
    count = f"Of {len(table.rows)} claims: 31 held, 3 not held, {len(table.rows) - 34} not testable"
    for formatter in (formats.format_markdown, formats.format_html):
        visible, collapsed = formatter(table).split("<details>")
        assert (
            visible.index(count) < visible.index("GELU")
            and "Window 5" not in visible
            and "Window 5" in collapsed
        )
    latex = formats.format_latex(table)
    assert count in latex and "GELU" in latex and "Window 5" not in latex and "another change" in latex


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"latitude": list(range(32)), "longitude": list(range(64))}, "the grid is 64x32, not 240x121"),
        (
            {"starts": (synthetic.STARTS + np.timedelta64(366, "D")).astype(str).tolist()},
            "starts are not the 732",
        ),
        ({"simulated": True}, "simulated"),
    ],
)
@pytest.mark.slow
def test_other_grids_years_and_data_are_not_compared_with_the_rivals(tmp_path, plan_report, changes, reason):
    tables = plan_report(report={"tables": {"reproduction": ["otter"]}}).jobs
    single = read_table(replace_scores(tables["deterministic"], tmp_path / "a", **changes))
    assert single.loc["otter", "reference"] == "persistence"
    assert single.loc["otter", "gain"] == pytest.approx(100 * (1 - 0.8846 / 4))
    claim = read_table(replace_scores(tables["reproduction"], tmp_path / "b", **changes)).iloc[0]
    assert claim["verdict"] == "not testable at this preset" and reason in claim["reason"]
    assert np.isnan(claim["value"])


@pytest.mark.parametrize("report", [{"era5": False}, {"rivals": None}, {"rivals_year": 2022}])
@pytest.mark.slow
def test_without_comparable_rivals_the_reference_is_persistence(plan_report, report):
    assert (
        read_table(plan_report(report=report).jobs["probabilistic"]).loc["otter_crps", "reference"]
        == "persistence"
    )


def test_systems_with_different_starts_are_rejected(tmp_path, plan_report):
    job = plan_report().build_ablation_job("gelu")
    job = replace_scores(job, tmp_path, ["gelu"], starts=["2020-01-01T00:00"])
    with pytest.raises(OtterError, match="differ in starts"):
        Results(job)


def test_the_interval_covers_the_mean_of_correlated_errors():
    """The errors are correlated over days, like the weather's, so blocks of one start give too low
    coverage."""
    noise, series = np.random.default_rng(0).standard_normal((732, 400)), np.zeros((732, 400))
    for start in range(732):
        series[start] = 0.75 * series[start - 1] + noise[start]

    def compute_coverage(days):
        low, high = np.percentile(
            compute_bootstrap_weights(synthetic.STARTS, days, 500)[1:] @ series, [2.5, 97.5], axis=0
        )
        return np.mean((low < 0) & (high > 0))

    assert 0.89 < compute_coverage(14) < 0.98 and compute_coverage(0.5) < 0.65
    assert compute_bootstrap_weights(synthetic.STARTS[:3], 14, 500).shape == (1, 3)


def test_only_known_devices_are_converted_or_compared():
    def build_cost(*devices):
        run = {"seconds": 43200, "devices": 2, "device_type": "cuda"}
        return Cost(
            tuple(run | {"device": name} for name in devices), {"A100": 1, "H100": 2, "H100 PCIe": 1.5}
        )

    assert build_cost("NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe").a100_days == 4.5
    assert (
        build_cost("NVIDIA A100", "NVIDIA RTX A1000").a100_days
        is build_cost("A100 MIG 1g.5gb").a100_days
        is None
    )
    assert (
        build_cost("L4", "L4").compute_ratio(build_cost("L4"))
        == build_cost("H100").compute_ratio(build_cost("A100"))
        == 2
    )
    assert build_cost("L4").compute_ratio(build_cost("A100")) is None
    assert "1 day on H100 = 2 A100-days" in build_cost("H100").describe_conversion()


def test_labels_are_escaped():
    label = "=1+1 | <b> 5% $x_1$ \\input{a} {{ 7 }}"
    table = formats.Table(
        "T", [{"label": label, "gain": np.nan}], {"Model": "{label}", "G": "{gain:.1f}"}, []
    )
    assert list(csv.reader(io.StringIO(formats.format_csv(table))))[1] == [f"'{label}", "nan"]
    assert r"| =1+1 \| \<b\> 5% \$x\_1\$ \\input{a} {{ 7 }} | not finite |" in formats.format_markdown(table)
    assert r"5\% \$x\_1\$ \textbackslash{}input\{a\}" in formats.format_latex(table)
    page = formats.format_html(table)
    assert "<b>" not in page and "{{" not in page and label in html.unescape(page)
