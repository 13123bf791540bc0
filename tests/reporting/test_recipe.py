"""The recipe table, on errors computed by hand, and the outputs that rows with `ours: true` appear in."""

import pandas as pd
import pytest

from otter.reporting import draw
from otter.reporting.tables.formats import format_markdown
from tests.reporting.planning import Report
from tests.reporting.synthetic import replace_scores

PLUS_CONFIG = {
    "runs": {
        "tiny_plus": {"ours": True, "model": {"clock": "solar"}},
        "otter_plus": {"ours": True, "stage": "rft", "parent": "plus"},
        "crps_plus": {"ours": True, "stage": "crps_rft", "parent": "plus"},
    },
    "ensembles": {"pooled_plus": {"of": "crps_plus", "members": 2}},
}
# Two channels with the standard deviations 2 and 50. At 24 h the first row's z-scores are 0.1 and 0.4.
ERRORS = {
    "base": (0.2, 20),
    "gelu": (0.4, 10),
    "plus": (0.1, 10),
    "wide": (0.2, 5.0 * 9 / 4),
    "crps": (0.2, 5),
}
SEEDS = {"base": ("base", "gelu"), "plus": ("plus", "wide"), "crps": ("crps",)}


def build_table(plan_report, directory, **record):
    job = plan_report(report={"tables": {"recipe": list(ERRORS)}}).jobs["recipe"]
    job = replace_scores(job, directory, **record)
    for name in job.systems:
        rows = [
            (metric, variable, level, region, hours, value * (1 if region == "global" else 7))
            for (variable, level), error in zip((("t", 850), ("msl", None)), ERRORS[name])
            for hours in range(24, 241, 24)
            for metric, value in (
                ("rmse", error * hours / 24),
                ("crps", error / 2),
                ("spread_skill", hours / 100 + (0.1 if level else -0.1)),
            )
            for region in ("global", "tropics")
        ]
        table = pd.DataFrame(rows, columns=["metric", "variable", "level", "region", "lead_hours", "value"])
        (directory / name / "metrics.csv").unlink()  # a hard link
        table.to_csv(directory / name / "metrics.csv", index=False)

    return draw.draw(job.model_copy(update={"seeds": SEEDS}))


def test_errors_are_geometric_means_in_z_scores_over_seeds(plan_report, tmp_path):
    table = build_table(plan_report, tmp_path, std=[2, 50])
    base, plus, crps = table.rows
    assert (base["rmse_24h"], base["rmse_120h"], base["rmse_24h_std"]) == pytest.approx((0.2, 1, 0))
    assert (plus["rmse_24h"], plus["rmse_24h_std"]) == pytest.approx((0.125, 0.05 / 2**0.5))
    assert (crps["crps_72h"], crps["flops_ratio"], crps["tflop"]) == pytest.approx((0.05, 2.25, 54e6))
    assert (crps["spread_skill_lowest"], crps["spread_skill_highest"]) == pytest.approx((0.24, 1.2))
    assert "crps_24h" not in plus
    assert "| 2 | 2.4e+07 | 1.00 | 0.1250 ± 0.0354 (0.625) |" in format_markdown(table)


def test_scores_without_standard_deviations_give_ratios(plan_report, tmp_path):
    table = build_table(plan_report, tmp_path, std=None)
    assert "rmse_24h" not in table.rows[1] and "| 0.625 ± 0.177 |" in format_markdown(table)


def test_it_lists_base_and_the_plus_pretraining_runs_with_their_seeds():
    seeds = Report(seeds=2, **PLUS_CONFIG).jobs["recipe"].seeds
    assert {"base", "tiny_plus", "plus", "plus_half"} <= seeds.keys() and "otter_plus" not in seeds
    assert next(iter(seeds.values())) == ("base", "base_seed1")
    assert seeds["tiny_plus"] == ("tiny_plus", "tiny_plus_seed1")
    job = Report(report={"tables": {"recipe": ["otter"]}}, plus=True, seeds=2).jobs["recipe"]
    assert job.seeds == {"otter": ("otter", "otter_seed1")}


def test_plus_rows_are_included_only_with_plus_true():
    single, ensembles = {"tiny_plus", "otter_plus"}, {"crps_plus", "pooled_plus"}
    assert not (single | ensembles) & {
        name for job in Report(**PLUS_CONFIG).default_jobs.values() for name in job.systems
    }
    jobs = Report(plus=True, **PLUS_CONFIG).jobs
    included = {name: {*job.selected} & (single | ensembles) for name, job in jobs.items()}
    assert (included["deterministic"], included["probabilistic"]) == (single, ensembles)
    assert included["pareto"] == included["cost"] == single | ensembles
