"""What the config's listings select, and the workflow in a directory that holds only scores."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from otter.reporting.catalogue import FIGURES
from otter.reporting.paper_items import ALL_FIGURES
from otter.runtime.errors import OtterError
from otter.runtime.installation import WORKFLOW_DIRECTORY
from tests.reporting.planning import Report
from tests.reporting.synthetic import BOOTSTRAP_SAMPLES


def test_the_demos_first_figure_needs_few_runs():
    lineages = (system.lineage for system in Report().jobs["pareto"].systems.values())
    runs = {run.partition("_lr")[0] for lineage in lineages for run in lineage}
    assert runs == {"wide", "base", "otter", "crps", "otter_crps"}
    assert {*Report().build_ablation_job("crps_adaln").systems} == {"crps_adaln", "crps"}


def test_tables_follow_the_rows():
    report = Report(
        runs={"otter_xl": None}, ablations={"mine": {"model": {"heads": 2}, "seeds": 2}, "gelu": None}
    )
    assert "otter_xl" not in report.jobs["deterministic"].systems
    rows = report.jobs["ablation"].ablations
    assert "gelu" not in rows and rows["mine"].pairs == (("mine", "base"), ("mine_seed1", "base_seed1"))
    assert "maps" not in Report(report={"figures": {"maps": None}}).jobs


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"report": {"figures": {"pareto": ["oter"]}}},
            "report.figures.pareto: 'oter'.*Did you mean 'otter'",
        ),
        ({"report": {"figures": {"crps": ["base"]}}}, "report.figures.crps: 'base' cannot be listed"),
        ({"report": {"figures": {"paretto": ["base"]}}}, "report.figures: there is no 'paretto'"),
        ({"report": {"rivals": "nowhere.csv"}}, "report.rivals: nowhere.csv does not exist"),
        ({"scoring": {"regions": {"global": None}}}, "scoring.regions: the tables need"),
        ({"scoring": {"regions": {"south": [-20, -60]}}}, r"smaller end first: \[-60, -20\]"),
    ],
)
def test_the_error_names_the_invalid_setting(overrides, message):
    with pytest.raises(OtterError, match=message):
        Report(**overrides)


def test_a_setting_changes_only_the_keys_that_depend_on_it():
    def get_keys(**overrides):
        report = Report(**overrides)
        return report.get_run_key("base"), report.get_score_directory("base"), report.get_output_key("pareto")

    def find_changes(**overrides):
        return [new != old for new, old in zip(get_keys(**overrides), before)]

    before = get_keys()
    assert find_changes(scoring={"jobs": 7, "batch": 2}) == [False, False, False]
    assert find_changes(runs={"base": {"label": "Mine"}}) == [False, False, True]
    assert find_changes(report={"bootstrap_days": 3}) == [False, False, True]
    assert find_changes(scoring={"lead_hours": 48}) == [False, True, True]


def test_an_output_without_a_listing_selects_all_systems(monkeypatch):
    monkeypatch.setitem(ALL_FIGURES, "mine", FIGURES["crps"])
    assert {"crps", "otter_ensemble"} < {*Report().jobs["mine"].selected}


@pytest.mark.slow
def test_a_reviewer_redraws_from_scores_alone(tmp_path, bundle):
    directory = tmp_path / "my review"
    for store in ("results/paper/store/scores", "results/paper/store/task_scores"):
        shutil.copytree(bundle / store, directory / store, copy_function=os.link)
    settings = {"preset": "paper", "runs": {"otter": {"label": "It's {mine} $HOME"}}}
    settings["report"] = {"rivals": str(bundle / "rivals.csv"), "bootstrap_samples": BOOTSTRAP_SAMPLES}
    (directory / "review.yaml").write_text(yaml.safe_dump(settings))

    def run_snakemake(*arguments):
        command = [sys.executable, "-m", "snakemake", "-s", WORKFLOW_DIRECTORY / "Snakefile", *arguments]
        command += ["--configfile", "review.yaml"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert not process.returncode, process.stdout + process.stderr
        return process.stdout + process.stderr

    rules = set(re.findall(r"^(?:local)?rule (\w+):", run_snakemake("-n", "all"), re.MULTILINE))
    assert {rule for rule in rules if not rule.startswith("publish")} == {
        "all",
        "rivals",
        "table",
        "figure",
        "document",
    }
    table = "results/paper/tables/deterministic.md"
    output = run_snakemake("ablation_no_dropout", table)
    assert re.search(r"Gain at 24 h \(%\) +-17.61\n.*Paper: gain \(%\) +-17.61", output, re.DOTALL)
    assert r"| It's {mine} \$HOME | this run | IFS HRES | 11.54 |" in (directory / table).read_text()
    run_snakemake("--report", "partial.html")
    page = (directory / "partial.html").read_text()
    assert "deterministic.md" in page and "no verdicts for the current settings" in page
