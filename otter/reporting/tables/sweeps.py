"""The table of the trials of each sweep, including the learning rates of fine-tuning."""

import re

from otter.config.sweeps import format_value
from otter.core.run_directory import rank_trial
from otter.reporting.gains import summarise_gain
from otter.reporting.reported import load_reported
from otter.reporting.results import Results
from otter.reporting.tables.formats import INTERVAL, Table

LEARNING_RATE_KEY = "training.learning_rate"


def find_best_trial(results: Results, row: str) -> str:
    """Return the trial that the row `row` refers to: the one that it chooses, else the best on validation."""
    if row in results.systems and (trial := results.systems[row].runs[row]["run"]) in results.job.sweeps[row]:
        return str(trial)
    return min(results.job.sweeps[row], key=lambda name: rank_trial(results.systems[name].runs[name]))


def build_sweep_table(results: Results) -> Table:
    rows, sweeps = [], results.job.sweeps
    # Braces, dots and colons are syntax in a format string, so each setting's key is sanitised.
    settings = [*{key: None for row in sweeps.values() for swept in row.values() for key in swept}]
    keys = {key: "learning_rate" if key == LEARNING_RATE_KEY else re.sub(r"\W", "_", key) for key in settings}
    for name, trials in sweeps.items():
        metric = "crps" if results.systems[name].members > 1 else "rmse"
        paper = next((model for model in load_reported().get_models(metric) if model.system == name), None)
        for trial, swept in trials.items():
            system, is_best = results.systems[trial], trial == find_best_trial(results, name)
            row = {
                "system": trial,
                "label": results.get_label(name),
                "source": results.source,
                **{
                    column: format_value(swept[key]) if key in swept else None for key, column in keys.items()
                },
                "validation_loss": system.runs[trial]["validation_loss"],
                "chosen": "diverged" if "diverged" in system.runs[trial] else "yes" if is_best else "no",
                "metric": metric,
                "reference": results.name_reference(metric, results.get_reference(metric)),
                **summarise_gain(results.compute_system_gain(metric, system)),
                "paper_gain": paper.gain if paper and is_best else None,
            }
            rows.append(row)
    leaves = [key.rpartition(".")[2] for key in settings]
    headings = [leaf if leaves.count(leaf) == 1 else key for key, leaf in zip(settings, leaves)]
    columns = {
        "Model": "{label}",
        **{re.sub("[_.]", " ", h).capitalize(): f"{{{key}:s}}" for h, key in zip(headings, keys.values())},
        "Validation loss": "{validation_loss:.5g}",
        "Chosen": "{chosen}",
        "Metric": "{metric!u}",
        "Against": "{reference}",
        "Test gain (%)": "{gain:z.2f}",
        "95 % interval": INTERVAL,
        "Paper: gain over the IFS (%)": "{paper_gain:.2f}",
    }
    notes = [
        results.provenance_note,
        "The lowest validation loss chooses the candidate, unless its row names one with `choose`. "
        "The test gain decides nothing.",
        f"Leads: {results.describe_leads('rmse')} for RMSE, {results.describe_leads('crps')} for CRPS.",
        results.describe_interval(paired=bool(results.get_reference("rmse"))),
    ]
    return Table("Learning rates" if settings == [LEARNING_RATE_KEY] else "Sweeps", rows, columns, notes)
