"""The training stages of a deep ensemble, as bars as long as their cost: the paper's Figures 7 and 8."""

import math
import textwrap

from matplotlib.axes import Axes

from otter.reporting.cost import Cost
from otter.reporting.figures import comparison
from otter.reporting.figures.bar_panel import BAR_STYLES, TEXT_COLOURS
from otter.reporting.figures.chart import Chart
from otter.reporting.figures.layout import add_footnote, add_legend, create_figure
from otter.reporting.figures.style import GREY
from otter.reporting.figures.text import escape_label, format_number
from otter.reporting.gains import summarise_gain
from otter.reporting.reported import load_reported
from otter.reporting.results import Results
from otter.reporting.rivals import IFS_LABELS
from otter.reporting.tables.formats import Row

STAGE, POOLED, ENSEMBLE = "stage", "pooled run", "deep ensemble"  # the values of the column `role`


def _add_start_costs(rows: list[Row]) -> list[Row]:
    """Add the cost before each row. The pooled runs all start from the last stage."""
    return [
        row | {"start_cost": sum(r["cost"] or 0 for r in rows[:index] if r["role"] == STAGE)}
        for index, row in enumerate(rows)
    ]


def _build_paper_rows(name: str) -> list[Row]:
    pipeline, model = load_reported().pipelines[name], load_reported().find_model(name)
    assert model
    constants = {"cost_unit": comparison.A100_DAYS, "reference": IFS_LABELS["crps"]}
    rows = [
        comparison.build_paper_row(stage.system or name, stage.label)
        | {"role": role, "cost": stage.a100_days, **constants, "gain": stage.gain}
        for role, stages in ((STAGE, pipeline.stages), (POOLED, pipeline.pooled))
        for stage in stages
    ]
    ensemble = {"role": ENSEMBLE, "cost": None, **constants, "gain": model.gain}
    return _add_start_costs([*rows, comparison.build_paper_row(name, model.label) | ensemble])


def _build_run_rows(results: Results) -> list[Row]:
    final = results.selected[0]
    entry = results.job.systems[final.name]
    roles = dict.fromkeys(entry.stage_ends, STAGE) | dict.fromkeys(entry.pooled, POOLED)
    roles.setdefault(final.name, ENSEMBLE if entry.pooled else STAGE)
    systems = [results.systems[name] for name in roles if name in results.systems]
    costs, unit = comparison.convert_costs([Cost(s.cost.runs[-1:], s.cost.factors) for s in systems])
    reference = results.name_reference("crps", results.get_reference("crps"))
    rows = [
        comparison.build_run_row(results, system)
        | {"role": roles[system.name], "cost": None if roles[system.name] == ENSEMBLE else cost}
        | {"cost_unit": unit, "reference": reference}
        | summarise_gain(results.compute_system_gain("crps", system) if system.members > 1 else None)
        for system, cost in zip(systems, costs)
    ]
    return _add_start_costs(rows)


def _describe_row(row: Row) -> str:
    parts = [] if row["role"] == ENSEMBLE else [f"cost {format_number(row['cost'], '.3g')}"]
    if row["gain"] is not None:
        parts.append(f"gain {format_number(row['gain'], 'z.1f')} %")
    if row.get("gain_low") is not None:
        parts[-1] += " ({} to {})".format(*(format_number(row[k], "z.1f") for k in ("gain_low", "gain_high")))
    return ", ".join(parts)


def _draw_pipeline(axes: Axes, rows: list[Row], shift: float, height: float) -> None:
    source, ys = rows[0]["source"], [index + shift for index in range(len(rows))]
    starts, costs = [row["start_cost"] for row in rows], [row["cost"] or 0 for row in rows]
    axes.barh(
        ys,
        [cost or math.nan for cost in costs],
        height,
        starts,
        linewidth=0.8,
        zorder=2,
        **BAR_STYLES[source],
    )
    parent_y = None
    for y, start, cost, row in zip(ys, starts, costs, rows):
        style = {"va": "center", "size": 7, "color": TEXT_COLOURS[source], "textcoords": "offset points"}
        axes.annotate(_describe_row(row), (start + cost, y), (4, 0), **style)
        if parent_y is not None:
            axes.plot([start, start], [parent_y, y], color=GREY, linewidth=0.6, zorder=1)
        parent_y = y if row["role"] == STAGE else parent_y


def _describe_paper_total(name: str, rows: list[Row]) -> str:
    """Return a sentence if the paper's stages do not sum to its cost of the deep ensemble `name`."""
    total, model = round(sum(row["cost"] or 0 for row in rows), 1), load_reported().find_model(name)
    if not model or total == model.a100_days:
        return ""
    return f"The paper's stages sum to {total:g} A100-days, and its Figure 4 states {model.a100_days:g}."


def draw_stages(results: Results) -> Chart:
    (name,) = comparison.list_paper_systems(results.job.name)
    final, run_rows, paper_rows = results.selected[0], _build_run_rows(results), _build_paper_rows(name)
    has_days = run_rows[0]["cost_unit"] == comparison.A100_DAYS
    has_same_stages = final.name == name and [r["role"] for r in run_rows] == [r["role"] for r in paper_rows]
    mismatch = (
        comparison.find_crps_gain_mismatch(results, [results.systems[row["system"]] for row in run_rows])
        or comparison.find_settings_mismatch([final])
        or (None if has_days else "its device has no conversion to A100-days")
        or (None if has_same_stages else "its stages are not the paper's")
    )
    figure = create_figure(0.27 * (len(run_rows) + len(paper_rows)) + (2.4 if mismatch else 1.2))
    for sources, block in comparison.add_blocks(figure, not mismatch, results.simulated).items():
        pipelines = [rows for rows in (run_rows, paper_rows) if rows[0]["source"] in sources]
        axes = block.add_subplot(facecolor=comparison.get_background(sources))
        height = 0.8 / len(pipelines)
        for index, rows in enumerate(pipelines):
            _draw_pipeline(axes, rows, (index - (len(pipelines) - 1) / 2) * height, 0.85 * height)
        total = max(row["start_cost"] + (row["cost"] or 0) for rows in pipelines for row in rows)
        rows = pipelines[-1]
        axes.set_yticks(range(len(rows)), [escape_label(textwrap.fill(row["label"], 28)) for row in rows])
        axes.set(xlim=(0, 1.75 * (total or 1)), ylim=(len(rows) - 0.45, -0.55))
        axes.set_xlabel(f"Training cost ({rows[0]['cost_unit']})")
        axes.grid(False)
    add_legend(figure, figure.axes)
    notes = [
        f"Each gain is in CRPS after that stage: here over {run_rows[0]['reference']},",
        f"{results.describe_leads('crps')}; in the paper over IFS ENS, days 1-10.",
        "The deep ensemble pools the runs that start from the last stage.",
        _describe_paper_total(name, paper_rows),
        f"In brackets: 95 % intervals over starts.{results.interval_warning}",
        results.describe_costs([final]) * has_days,
        comparison.describe_comparison(mismatch),
    ]
    add_footnote(figure, results, " ".join(notes))
    return Chart(figure, run_rows + paper_rows)
