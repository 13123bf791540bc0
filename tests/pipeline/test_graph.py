import pytest

from otter.pipeline.graph import JobGraph
from otter.pipeline.invocation import Invocation
from otter.runtime.errors import OtterError
from tests.commands import count_jobs, run_snakemake


def test_a_skipped_row_is_noted_and_stops_only_its_own_targets(monkeypatch):
    def open_graph(*targets):
        invocation = Invocation({"model": {"patch": 1}}, targets=targets)
        monkeypatch.setattr(Invocation, "from_workflow", lambda _: invocation)
        return JobGraph(None)

    plan = open_graph("all", "figures/pareto.pdf", "results/demo/scores/base/metrics.csv").plan
    notes = " ".join(plan.list_notes())
    assert all(name in notes for name in ("patch_1", *plan.experiment.skip_reasons))
    for name, target in {
        "patch_1": "ablation_patch_1",
        "xl_crps": "results/demo/scores/xl_crps/metrics.csv",
    }.items():
        with pytest.raises(OtterError, match=f"'{name}' is left out"):
            open_graph(target)


@pytest.mark.slow
def test_a_dry_run_does_not_import_torch(tmp_path, monkeypatch):
    """The import takes seconds, and every job on a cluster reads the Snakefile."""
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    output = run_snakemake(tmp_path, "--dry-run", forks=False)
    modules = {
        line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time:")
    }
    assert count_jobs(output)["train"] and "otter.pipeline.graph" in modules
    assert "torch" not in modules
