"""The table of each ablation against its control. Columns that begin with `paper_` are the paper's."""

import numpy as np

from otter.config.schema import BASE_RUN
from otter.core.jobs import DrawJob
from otter.reporting.gains import compute_matched_gain, select_cells, summarise_seed_gains
from otter.reporting.reported import load_reported
from otter.reporting.results import Results, get_recipe
from otter.reporting.tables.formats import INTERVAL, Row, Table
from otter.reporting.tables.vrmse import TaskScores, build_task_ablation_rows, sum_costs

ADALN_ABLATION = "crps_adaln"  # the paper finds AdaLN worse than MC dropout, but gives no gain at 24 h
OTHER_SIZE = "a change of another size"
COST_COLUMNS = {"Relative cost": "{relative_cost:.2f}", "Relative FLOPs": "{relative_flops:.2f}"}


def build_ablation_rows(results: Results) -> list[Row]:
    rows = []
    for name, comparison in results.job.ablations.items():
        if comparison.pairs[0][0] not in results.systems:  # the verdict job also has another task's
            continue
        variants, controls = ([results.systems[n] for n in side] for side in zip(*comparison.pairs))
        metric = "crps" if max(variants[0].members, controls[0].members) > 1 else "rmse"
        hours, at_day, up_to_day = results.day_lead_hours, [], []
        for variant, control in zip(variants, controls):
            curves = results.pair_curves(metric, variant, control, last_hours=hours)
            at_day.append(compute_matched_gain(metric, *curves, select_cells(curves[0], (hours, hours))))
            up_to_day.append(compute_matched_gain(metric, *curves, select_cells(curves[0], (0, hours))))
        seed_gains, mean_gain = np.array(at_day), summarise_seed_gains(np.array(up_to_day))
        cost, control_cost = results.sum_costs(variants), results.sum_costs(controls)
        paper = load_reported().ablations.get(name)
        row = {
            "ablation": name,
            "label": comparison.label,
            "source": results.source,
            "against": controls[0].name,
            "metric": metric,
            "seeds": len(seed_gains),
            **summarise_seed_gains(seed_gains),
            **{f"gain_6_to_24h{key.removeprefix('gain')}": value for key, value in mean_gain.items()},
            "relative_cost": cost.compute_ratio(control_cost),
            "relative_flops": cost.flops and control_cost.flops and cost.flops / control_cost.flops,
            "paper_gain": paper and paper.gain,
            "paper_relative_cost": paper and paper.cost,
            "paper_says": "worse" if name == ADALN_ABLATION else None,
            "recipe": get_recipe(variants[0]),
            "paper_for": OTHER_SIZE if paper and not comparison.matches_paper else None,
            "against_label": controls[0].label,
            "changes": "; ".join(comparison.changes),
            "resized": bool(paper) and not comparison.matches_paper,
            "group": paper and paper.group,
            "paper_label": paper and paper.label,
            "paper_gain_6_to_24h": paper and paper.gain_6_to_24h,
        }
        rows.append(row)
    return rows


def _describe_ablations(results: Results, rows: list[Row]) -> list[str]:
    conversion = results.sum_costs(results.systems.values()).describe_conversion()
    notes = [results.provenance_note, results.describe_interval(paired=True), conversion]
    if any(row["relative_cost"] is None for row in rows):
        notes.append("A relative cost is missing where the two runs' devices do not compare.")
    compared = (row[side] for row in rows if row["group"] for side in ("against", "ablation"))
    reasons = (results.systems[name].paper_mismatch for name in compared if name in results.systems)
    if reason := results.paper_mismatch or next(filter(None, reasons), None):
        notes.append(f"This run does not test the paper's values: {reason}.")
    return notes


def _build_task_table(job: DrawJob) -> Table:
    rows = build_task_ablation_rows(job)
    columns = {
        "Ablation": "{label}",
        "Change": "{changes}",
        "Against": "{against_label}",
        "Seeds": "{seeds:d}",
    }
    for name, key in (("One-step", "one_step"), ("Rollout", "rollout")):
        columns[f"{name} gain (%)"] = f"{{{key}_gain:+z.2f}}"
        columns[f"{name}: 95 % interval"] = INTERVAL.replace("gain", f"{key}_gain")
    columns |= COST_COLUMNS | {
        "Paper: one-step gain (%)": "{paper_one_step_gain:+.2f}",
        "Paper: rollout gain (%)": "{paper_rollout_gain:+.2f}",
        "Paper: relative cost": "{paper_relative_cost:.2f}",
        "Paper: for": "{paper_for}",
    }
    systems = [TaskScores(job, name) for name in job.task_systems]
    notes = [
        systems[0].provenance_note,
        "A gain is the reduction of the paper's VRMSE. Its interval resamples the trajectories of both sides "
        "together. With several seeds, it also covers their gains.",
        sum_costs(systems).describe_conversion(),
    ]
    if any(row["paper_relative_cost"] for row in rows) and (reason := systems[0].paper_mismatch):
        notes.append(f"This run does not test the paper's values: {reason}.")
    rows = [row | {"paper_for": OTHER_SIZE if row["resized"] else None} for row in rows]
    return Table("Ablations", rows, columns, notes)


def build_ablation_table(results: Results | DrawJob) -> Table:
    """Return the table of weather ablations, or for a `DrawJob` those of its task."""
    if isinstance(results, DrawJob):
        return _build_task_table(results)
    rows = build_ablation_rows(results)
    columns = {
        "Ablation": "{label}",
        "Change": "{changes}",
        "Against": "{against_label}",
        "Metric": "{metric!u}",
        "Seeds": "{seeds:d}",
        "Gain at 24 h (%)": "{gain:+z.2f}",
        "95 % interval": INTERVAL,
        "Std over seeds": "{gain_seed_std:.2f}",
        "Gain up to 24 h (%)": "{gain_6_to_24h:+z.2f}",
        **COST_COLUMNS,
        "Paper: gain (%)": "{paper_gain:+.2f}",
        "Paper: relative cost": "{paper_relative_cost:.2f}",
        "Paper: finding": "{paper_says}",
        "Paper: for": "{paper_for}",
    }
    return Table("Ablations", rows, columns, _describe_ablations(results, rows))


def build_grouped_table(results: Results) -> Table:
    """Return the paper's Table 2: each group's base setting, then its variations."""
    paper, measured = load_reported(), build_ablation_rows(results)
    keys = ("source", "seeds", "relative_cost", "gain", "gain_low", "gain_high")
    remaining = {
        row["ablation"]: {key: row[key] for key in keys}
        | {"changes": row["changes"] if row["resized"] or not row["group"] else None}
        for row in measured
    }
    rows: list[Row] = []
    for group, base_setting in paper.ablation_groups.items():
        rows.append(
            {"group": group, "ablation": BASE_RUN, "label": f"{base_setting} (base)", "source": "paper only"}
        )
        for name, ablation in paper.ablations.items():
            if ablation.group == group:
                row: Row = {"group": group, "ablation": name, "label": ablation.label, "source": "paper only"}
                row |= remaining.pop(name, {})
                rows.append(row | {"paper_relative_cost": ablation.cost, "paper_gain": ablation.gain})
    for name, values in remaining.items():
        rows.append(
            {"group": "Not in the paper", "ablation": name, "label": results.job.ablations[name].label}
            | values
        )
    columns = {
        "Group": "{group}",
        "Variation": "{label}",
        "Paper: relative cost": "{paper_relative_cost:.2f}",
        "Paper: gain at 24 h (%)": "{paper_gain:+.2f}",
        "Here: relative cost": "{relative_cost:.2f}",
        f"Here: gain at {results.day_lead_hours:g} h (%)": "{gain:+z.2f}",
        "95 % interval": INTERVAL,
        "Here: change, if not the paper's": "{changes}",
    }
    return Table("Ablations at 24 h", rows, columns, _describe_ablations(results, measured), is_grouped=True)
