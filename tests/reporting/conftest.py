import contextlib
import json
import shutil

import pytest

from otter.config.load import merge_layers
from otter.reporting.rivals import collect_rivals
from tests.reporting import synthetic
from tests.reporting.paper_scores import write_paper_scores
from tests.reporting.planning import Report


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    """Keep the planner away from any results in the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """A reviewer's directory: only the paper preset's score directories and the rivals' scores."""
    root = tmp_path_factory.mktemp("bundle")
    synthetic.write_rivals(root / "rivals.csv")
    with contextlib.chdir(root):
        synthetic.write_scores(Report("paper").plan, root)
    return root


@pytest.fixture(scope="module")
def paper_scores(tmp_path_factory):
    root = tmp_path_factory.mktemp("paper_scores")
    yield root, write_paper_scores(root, report={"bootstrap_samples": 100})
    shutil.rmtree(root)


@pytest.fixture(scope="session")
def report_cache():
    return {}


@pytest.fixture
def plan_report(bundle, report_cache, monkeypatch):
    """Change to the bundle, and return a function from config overrides to a `Report` that tests share."""
    monkeypatch.chdir(bundle)

    def get_report(**overrides):
        if (key := json.dumps(overrides)) not in report_cache:
            defaults = {"report": {"rivals": "rivals.csv", "bootstrap_samples": synthetic.BOOTSTRAP_SAMPLES}}
            report = report_cache[key] = Report("paper", **merge_layers(defaults, overrides))
            if rivals_path := report.begin_rivals():
                settings, headline = report.config.report, report.config.scoring.headline
                source = settings.rivals, settings.rivals_grid, settings.rivals_year
                collect_rivals(*source, headline, rivals_path)
        return report_cache[key]

    return get_report
