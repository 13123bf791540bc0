"""The verdicts, from full-size scores that equal the paper's or are worse."""

import contextlib
import shutil

import numpy as np
import pandas as pd
import pytest

from otter.evaluation.selection import select_evenly
from otter.reporting.claims import sampling
from otter.reporting.claims.claim import CONFIRMED, NOT_TESTABLE, REFUTED
from otter.reporting.gains import compute_paper_gain
from otter.reporting.paper_items import PAPER_ITEMS
from otter.reporting.results import Results
from otter.reporting.tables import formats
from otter.reporting.tables.ablation import build_ablation_table, build_grouped_table
from otter.reporting.tables.claims import build_reproduction_table
from otter.reporting.tables.skill import build_comparison_table
from otter.runtime.files import read_record, write_record
from tests.reporting.paper_scores import write_paper_scores
from tests.reporting.synthetic import STARTS, replace_scores

pytestmark = pytest.mark.slow
DAY_CLAIM = ("figure_1", "Otter: RMSE gain over IFS HRES, 24 h (%)")


@pytest.fixture
def report(paper_scores, monkeypatch):
    monkeypatch.chdir(paper_scores[0])
    return paper_scores[1]


def select_systems(report, *names):
    """Return the verdict job with only the systems `names`, and the ablations among them."""
    job = report.jobs["reproduction"]
    systems, task_systems = ({n: s[n] for n in names if n in s} for s in (job.systems, job.task_systems))
    ablations = {name: comparison for name, comparison in job.ablations.items() if name in names}
    update = {"systems": systems, "task_systems": task_systems, "ablations": ablations}
    return job.model_copy(update=update | {"selected": tuple(systems)})


def read_verdicts(job):
    """Return the rows that depend on the run, indexed by item and claim."""
    rows = pd.DataFrame(build_reproduction_table(job).rows).set_index(["item", "claim"])
    return rows[rows["source"] != "published scores"]


def list_tested(job):
    return read_verdicts(job).query("verdict != @NOT_TESTABLE")


def read_series(job, name):
    with np.load(job.systems[name].directory / "starts.npz") as arrays:
        return dict(arrays)


def test_every_claim_holds_with_the_papers_scores(report):
    table = build_reproduction_table(report.jobs["reproduction"])
    rows = pd.DataFrame(table.rows)
    assert {*rows["verdict"]} == {CONFIRMED} and not rows.duplicated(["item", "claim"]).any()
    without_numbers = {f"figure_{number}" for number in (2, *range(18, 27), 28)}
    assert [*rows["item"].unique()] == [
        *(item for item in PAPER_ITEMS if item not in without_numbers),
        "text",
    ]
    counts = rows.query("source != 'published scores'")["item"].value_counts()
    expected = {"table_2": 20 * 2, "figure_3": 19, "figure_4": 7 * 3, "figure_6": 16 * 2, "figure_27": 16}
    expected |= {
        "figure_9": 2 * 10,
        "figure_10": 2 * 9,
        "figure_13": 8 * 2,
        "figure_14": 4 * 10,
        "figure_17": 4 * 9,
    }
    assert counts[[*expected]].to_dict() == expected
    values = rows.set_index(["item", "claim"])[["paper_value", "value"]]
    for key, value in (
        (("table_1", "Otter-XL: RMSE gain over IFS HRES, 24-72 h (%)"), 16.12),
        (("figure_4", "Otter CRPS: CRPS gain over IFS ENS, 24-240 h (%)"), 4.7),
        (("figure_3", "Ablation, No dropout: RMSE gain, 6-24 h (%)"), -14.3),
        (("figure_8", "RFT at 2e-6: CRPS gain over IFS ENS, 24-240 h (%)"), 4.8),
        (("figure_12", "AdamW, 5e-6: CRPS gain over IFS ENS, 24-72 h (%)"), 4.26),
        (("figure_27", "Ablation, GELU: acoustic rollout VRMSE gain (%)"), -71.5),
    ):
        assert values.loc[key].tolist() == pytest.approx([value, value], abs=0.01)
    assert formats.format_latex(table).count(r"\begin{table}") == 9


def test_no_claim_on_the_run_holds_with_worse_scores(tmp_path):
    (root := tmp_path / "scores").mkdir()
    job = write_paper_scores(root, is_worse=True, report={"bootstrap_samples": 100}).jobs["reproduction"]
    with contextlib.chdir(root):
        assert {*read_verdicts(job)["verdict"]} == {REFUTED}
    shutil.rmtree(root)


def test_without_any_system_the_rivals_are_recomputed_and_the_errata_are_stated(report):
    table = build_reproduction_table(select_systems(report))
    tested = pd.DataFrame(table.rows).query("verdict != @NOT_TESTABLE")
    assert {*tested["verdict"]} == {CONFIRMED} and {*tested["source"]} == {"published scores"}
    assert sorted(tested.query("item == 'table_1'")["value"].round(2)) == [
        *(-15.27, 5.84, 6.11, 7.79, 8.86, 14.44, 14.61, 16.32)
    ]
    for erratum in ("GenCast 0.95, not 1.06", "gain is 2.72 %, not 2.88 %", "7680 A100-days, not 3840"):
        assert erratum in " ".join(table.notes)


def test_a_curve_fails_on_one_lead_and_names_it(tmp_path, report):
    series = read_series(job := select_systems(report, "otter"), "otter")
    variable_index = [*Results(job).primary.headline].index("T850")
    series["squared_error"][:, 168 // 6 - 1, variable_index] *= 1.03**2
    refuted = read_verdicts(replace_scores(job, tmp_path, series=series)).query("verdict == @REFUTED")
    assert refuted["reason"].to_dict() == {
        (item, f"Otter, T850: {quantity} by lead"): "19 of 20 leads hold; the worst is 168 h"
        for item, quantity in (("figure_9", "RMSE gain (%)"), ("figure_10", "RMSE"))
    }


def test_a_diverged_model_holds_only_its_costs(tmp_path, report):
    series = {"squared_error": np.full((732, 40, 9), np.nan, "f4")}
    tested = list_tested(replace_scores(select_systems(report, "otter"), tmp_path, series=series))
    is_cost = tested.index.get_level_values("claim").str.contains("A100-days")
    assert ((tested["verdict"] == CONFIRMED) == is_cost).all() and len(tested) > 20


@pytest.mark.parametrize("name", ["otter", "base", "gelu", "acoustics", "acoustics_gelu"])
def test_only_the_papers_settings_get_a_verdict(report, name):
    control = {"gelu": "base", "acoustics_gelu": "acoustics"}.get(name)
    variant = {"base": "gelu", "acoustics": "acoustics_gelu"}.get(name)
    job = select_systems(report, *filter(None, [name, control, variant]))
    field = "systems" if name in job.systems else "task_systems"
    systems = getattr(job, field)
    changed = systems | {name: systems[name].model_copy(update={"paper_mismatch": "it has batch 8"})}
    remaining = list_tested(job.model_copy(update={field: changed}))
    expected = list_tested(select_systems(report, *filter(None, [control])))
    assert remaining.index.equals(expected.index) and len(list_tested(job)) > len(remaining)


def test_imported_weights_test_skill_but_no_cost(tmp_path, report):
    job = replace_scores(select_systems(report, "otter", "otter_xl", "otter_xl_crps"), tmp_path)
    for path in tmp_path.glob("*/runs/*/cost.json"):
        write_record(path, 1, read_record(path, 1) | {"imported": {}, "seconds": 0})
    tested = list_tested(job).reset_index()
    assert {*tested["verdict"]} == {CONFIRMED} and not tested["claim"].str.contains("A100|cheaper").any()
    assert {*tested["item"]} == {"table_1", "text", *(f"figure_{n}" for n in (1, 5, 9, 10, 16, 17))}


def write_sample(report, directory, indices, error_factor=1.0, noise=0.05):
    """Return the verdict job of `otter` on the starts `indices`, scored to 24 h."""
    job = select_systems(report, "otter")
    errors = read_series(job, "otter")["squared_error"].mean(0)[:4] * error_factor**2
    series = {"squared_error": errors * (1 + noise * (-1) ** np.arange(len(indices)))[:, None, None]}
    starts = STARTS[indices].astype(str).tolist()
    return replace_scores(job, directory, series=series, starts=starts, lead_hours=[6, 12, 18, 24])


@pytest.mark.parametrize(
    ("count", "error_factor", "noise", "verdict", "reason"),
    [
        (16, 1.0, 0.05, CONFIRMED, "16 of the 732 starts, so ± 1.23 points"),
        (16, 1.015, 0.05, CONFIRMED, "16 of the 732"),  # 1.4 points lower is within the sampling error
        (128, 1.015, 0.05, REFUTED, "128 of the 732"),
        (16, 1.04, 0.05, REFUTED, "16 of the 732"),
        (16, 1.0, 0.2, NOT_TESTABLE, "too small to tell"),
        (16, 1.2, 0.2, REFUTED, "16 of the 732"),
        (4, 1.0, 0.0, NOT_TESTABLE, "too small to tell"),
    ],
)
def test_a_sample_gets_a_verdict_at_24_hours(tmp_path, report, count, error_factor, noise, verdict, reason):
    job = write_sample(report, tmp_path, select_evenly(np.arange(732), count), error_factor, noise)
    rows = read_verdicts(job)
    assert rows.loc[DAY_CLAIM, "verdict"] == verdict and reason in rows.loc[DAY_CLAIM, "reason"]
    assert rows.loc[DAY_CLAIM, "value"] == pytest.approx(100 - 90.4 * error_factor, abs=0.01)
    assert (
        rows.loc[("table_1", "Otter: RMSE gain over IFS HRES, 24-72 h (%)"), "reason"]
        == "the leads end at 24 h"
    )


@pytest.mark.parametrize("indices", [np.arange(32), np.arange(0, 732, 2)], ids=["January", "00 UTC"])
def test_an_unrepresentative_sample_gets_no_verdict(tmp_path, report, indices):
    row = read_verdicts(write_sample(report, tmp_path, indices)).loc[DAY_CLAIM]
    assert row["verdict"] == NOT_TESTABLE and "starts are not the 732" in row["reason"]


def test_every_value_of_most_starts_gives_a_representative_sample():
    assert all(sampling.is_spread_evenly(select_evenly(STARTS, count), STARTS) for count in range(2, 733))


@pytest.mark.parametrize("count", [8, 16, 32, 256])
@pytest.mark.parametrize("seasonal_amplitude", [0, 0.15])
def test_the_samples_interval_covers_the_years_gain(count, seasonal_amplitude):
    """The squared errors are skewed, correlated over days and between variables, and may have seasons."""
    generator, year_count = np.random.default_rng(0), 500
    noise = generator.standard_normal((732, year_count, 3)) + generator.standard_normal((732, year_count, 1))
    for start in range(1, 732):
        noise[start] += 0.75 * noise[start - 1]
    seasons = seasonal_amplitude * np.cos(2 * np.pi * np.arange(732) / 732)[:, None, None]
    errors = np.exp(0.06 * noise + seasons)

    def compute_gains(mean_errors):
        curves = {(name, 24): np.sqrt(mean_errors[..., index]) for index, name in enumerate("abc")}
        return compute_paper_gain("rmse", curves, dict.fromkeys(curves, np.ones(1)), (24, 24))

    gains = compute_gains(
        np.tensordot(sampling.compute_jackknife_weights(count), select_evenly(errors, count), 1)
    )
    widths = [sampling.compute_half_width(year, 732) for year in gains.T]
    coverage = np.mean(abs(gains[0] - compute_gains(errors.mean(0))) <= widths)
    # An even sample is more precise than a random one if it resolves the seasons or the correlation.
    assert 0.925 < coverage <= (1 if seasonal_amplitude or count > 16 else 0.98)


def test_table_1_has_the_run_in_the_papers_row_only_if_the_two_compare(tmp_path, report):
    job = report.jobs["table_1"]
    table = pd.DataFrame(build_comparison_table(Results(job)).rows).set_index("system")
    columns = ["gain", "paper_gain", "a100_days", "paper_a100_days"]
    np.testing.assert_allclose(table.loc["otter_xl", columns].astype(float), [16.12, 16.12, 10, 10], 1e-4)
    simulated = replace_scores(job, tmp_path, simulated=True).model_copy(update={"rivals": None})
    table = pd.DataFrame(build_comparison_table(Results(simulated)).rows)
    assert table.dropna(subset=["gain", "paper_gain"]).empty
    assert {*table.dropna(subset="gain")["group"]} == {"This run (simulated data), against persistence"}
    rivals = table.dropna(subset="recomputed_gain")
    assert len(rivals) == 9 and (rivals["recomputed_gain"].round(2) == rivals["paper_gain"]).all()


def test_table_2_lists_the_papers_ablations_by_group_even_if_they_are_not_run(report):
    job = report.jobs["table_2"]
    table = build_grouped_table(
        Results(job.model_copy(update={"ablations": {"wide": job.ablations["wide"]}}))
    )
    cells = table.format_cells()[2]
    assert len(cells) == 20 + 9 and [row[:6] for row in cells[:3]] == [
        ["Backbone", "D = 1536, [2, 8, 4] (base)", "", "", "", ""],
        ["", "D = 1280, [3, 12, 8]", "1.13", "+0.17", "", ""],
        ["", "D = 2304, [1, 4, 1]", "1.00", "-0.05", "1.00", "-0.05"],
    ]


def test_an_acoustic_ablation_has_a_table_of_one_row(report):
    headings, _, (cells,) = build_ablation_table(report.build_ablation_job("acoustics_muon_5")).format_cells()
    row = dict(zip(headings, cells))
    assert [row[key] for key in ("One-step gain (%)", "Rollout gain (%)", "Relative cost")] == [
        "-51.70",
        "-40.10",
        "0.50",
    ]
