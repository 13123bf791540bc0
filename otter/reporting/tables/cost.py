"""The table of training costs. Columns that begin with `paper_` are the paper's."""

from otter.reporting.cost import Cost
from otter.reporting.reported import load_reported
from otter.reporting.results import Results, get_recipe
from otter.reporting.tables.formats import Table


def build_cost_table(results: Results) -> Table:
    paper = load_reported()
    paper_days = {model.system: model.a100_days for model in (*paper.deterministic, *paper.probabilistic)}
    rows = []
    for system in results.selected:
        # Neither a deep ensemble nor an import has a separate training run.
        last_run = {} if system.is_imported else system.runs.get(system.name, {})
        row = {
            "system": system.name,
            "label": system.label,
            "source": results.describe_source(system),
            "runs": " + ".join(run["run"] for run in system.cost.runs),
            "parameters": system.cost.parameter_count,
            "steps": last_run.get("steps"),
            "precision": last_run.get("precision"),
            "own_device_seconds": Cost((last_run,), {}).device_seconds if last_run else None,
            "peak_memory_gib": last_run["peak_memory_bytes"] / 2**30 if last_run else None,
            "flops": system.cost.flops,
            **system.cost.to_columns(),
            "paper_a100_days": paper_days.get(system.name),
            "recipe": None if system.is_stored else get_recipe(system),
            "run_labels": " + ".join(results.get_label(run["run"]) for run in system.cost.runs),
        }
        rows.append(row)
    columns = {
        "Model": "{label}",
        "Runs counted": "{run_labels}",
        "Parameters": "{parameters:,}",
        "Last run: steps": "{steps:,}",
        "Last run: peak memory (GiB)": "{peak_memory_gib:.1f}",
        "FLOPs": "{flops:.2e}",
        "Device time": "{device_time:s}",
        "A100-days": "{a100_days:.3g}",
        "Paper: A100-days": "{paper_a100_days:g}",
    }
    notes = [
        results.provenance_note,
        "A model's cost is the training steps of all the runs that made its weights. Validation, and "
        "candidates that were tried and not used, are not counted.",
        results.describe_costs(results.selected),
    ]
    return Table("Training cost", rows, columns, notes)
