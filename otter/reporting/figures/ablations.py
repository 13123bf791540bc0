"""The ablation figures: each ablation's gain and cost, in this run and in the paper."""

import itertools
import textwrap
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from otter.config.schema import BASE_RUN
from otter.core.jobs import DrawJob
from otter.reporting.cost import Cost
from otter.reporting.figures import comparison
from otter.reporting.figures.ablation_groups import OTHER_GROUP, draw_groups
from otter.reporting.figures.bar_panel import RELATIVE_UNITS
from otter.reporting.figures.chart import RUN, Chart
from otter.reporting.figures.layout import add_footnote, add_legend, create_figure, set_gain_axis
from otter.reporting.figures.scatter import PAPER_STYLE, PLUS_LABEL, PLUS_STYLE, RUN_STYLE
from otter.reporting.figures.style import BLUE, DARK, GREY, Style
from otter.reporting.figures.text import escape_label, typeset_minus
from otter.reporting.reported import ReportedAblation, load_reported
from otter.reporting.results import HasProvenance, Results
from otter.reporting.tables.ablation import build_ablation_rows
from otter.reporting.tables.formats import Row
from otter.reporting.tables.vrmse import TaskScores, build_task_ablation_rows, sum_costs

MAX_CHANGE_COUNT = 3
LINE_INCHES = 0.13
LINE_LENGTH = 38  # characters in a line of a row's label
MARKER_OFFSET = 0.5  # in lines: this run's marker is above the row's centre, and the paper's below
COST_TICKS = (1, 2, 0.5, 4, 0.25, 8, 0.125, 1.2, 0.8)
REPORTED_STYLE = PAPER_STYLE | {"markersize": 5, "label": "The paper, as reported"}
RESIZED_LABEL = "The paper, for a change of another size"
RESIZED_STYLE = PAPER_STYLE | {"marker": "s", "markersize": 4.5, "label": RESIZED_LABEL}


def _get_style(row: Row, source: str) -> Style:
    return PLUS_STYLE | {"label": PLUS_LABEL} if row["recipe"] == "ours" else RUN_STYLE | {"label": source}


def _format_details(row: Row) -> list[str]:
    """Return the lines below a row's label: its changes if they differ from the paper's, and its control."""
    changes = row["changes"].replace("->", "→").replace("_", " ").split("; ") if row["resized"] else []
    lines = [*changes[:MAX_CHANGE_COUNT], *([f"against {row['against_label']}"] * (row["against"] != "base"))]
    return [textwrap.shorten(line, LINE_LENGTH, placeholder=" …") for line in lines]


def _draw_row_labels(axes: Axes, rows: list[Row]) -> np.ndarray:
    """Label `rows` on the y axis, and return their edges in lines of text."""
    names = [(textwrap.wrap(row["label"], LINE_LENGTH), _format_details(row)) for row in rows]
    edges = np.cumsum([0, *(max(2, len(name) + len(details)) + 0.5 for name, details in names)])
    positions, lines, are_details = [], [], []
    for (name, details), centre in zip(names, (edges[1:] + edges[:-1]) / 2):
        count = len(name) + len(details)
        positions += [*(centre + np.arange(count) - (count - 1) / 2)]
        lines += [*name, *details]
        are_details += [False] * len(name) + [True] * len(details)
    axes.set(yticks=positions, yticklabels=[*map(escape_label, lines)], ylim=(edges[-1], 0))
    for text, is_detail in zip(axes.get_yticklabels(), are_details):
        text.set(**{"color": ".4", "style": "italic"} if is_detail else {"size": 7.5})
    return edges


def _draw_numbers(axes: Axes, rows: dict[float, Row], key: str, paper_key: str, pattern: str) -> None:
    for y, row in rows.items():
        for x, value, colour in ((0.95, row[key], DARK), (1.95, row[paper_key], BLUE)):
            if value is not None:
                text = typeset_minus(format(value, pattern)) if np.isfinite(value) else "not finite"
                axes.text(x, y, text, ha="right", va="center", size=7, color=colour, in_layout=False)
    axes.set(xlim=(0, 2), xticks=[0.6, 1.6], xticklabels=["Here", "Paper"])
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.get_xticklabels()[1].set_color(BLUE)
    axes.spines[:].set_visible(False)
    axes.grid(False)


def _set_cost_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.margins(x=0.12)
    low, high = axes.get_xlim()
    low, high, ticks = min(low, 0.78), max(high, 1.25), list[float]()
    for tick in COST_TICKS:
        if low < tick < high and all(abs(np.log(tick / other)) > np.log(high / low) / 5 for other in ticks):
            ticks.append(tick)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(low, high)
    axes.xaxis.set_minor_locator(NullLocator())


def _choose_cost_column(total: Cost) -> str:
    return "relative_cost" if total.a100_days else "relative_flops"


def _describe_intervals(rows: list[Row], units: str) -> str:
    seed_count = max(row["seeds"] for row in rows)
    seed_note = "one seed" if seed_count == 1 else f"up to {seed_count} seeds, whose gains they cover"
    return f"paired 95 % intervals over {units}, for {seed_note}."


def draw_ablations(results: Results) -> Figure:
    rows, source = build_ablation_rows(results), results.source.capitalize()
    cost = _choose_cost_column(results.sum_costs(results.systems.values()))
    figure = create_figure(1)
    panels = figure.subplots(1, 4, sharey=True, width_ratios=(2.5, 1.1, 1.1, 0.85))
    gains, gain_numbers, costs, cost_numbers = panels
    edges = _draw_row_labels(gains, rows)
    figure.set_figheight(LINE_INCHES * edges[-1] + 1.6)
    rows_by_y = dict(zip((edges[1:] + edges[:-1]) / 2, rows))
    for centre, row in rows_by_y.items():
        style, paper = _get_style(row, source), RESIZED_STYLE if row["resized"] else REPORTED_STYLE
        offset = MARKER_OFFSET * (row["paper_gain"] is not None)
        if row["gain_low"] is not None:
            gains.plot([row["gain_low"], row["gain_high"]], [centre - offset] * 2, color=style["color"])
        for axes, key, paper_key in ((gains, "gain", "paper_gain"), (costs, cost, "paper_relative_cost")):
            for value, shift, marker in ((row[key], -offset, style), (row[paper_key], offset, paper)):
                if value is not None:
                    axes.plot(value, centre + shift, linestyle="", zorder=3, **marker)
    for axes, band in itertools.product(panels, zip(edges[::2], edges[1::2])):
        axes.axhspan(*band, color=DARK, alpha=0.05, linewidth=0)
    for axes, neutral in ((gains, 0), (costs, 1)):
        axes.axvline(neutral, color=GREY, linewidth=0.9, zorder=1)
        axes.grid(False, axis="y")
    set_gain_axis(gains, "x")
    _set_cost_axis(costs)
    _draw_numbers(gain_numbers, rows_by_y, "gain", "paper_gain", "+z.2f")
    _draw_numbers(cost_numbers, rows_by_y, cost, "paper_relative_cost", ".2f")
    gains.set_xlabel(f"Gain at {results.day_lead_hours:g} h (%), log scale beyond 1")
    costs.set_xlabel("Relative cost")
    add_legend(figure, [gains])
    control = next((row["against_label"] for row in rows if row["against"] == "base"), None)
    note = (
        f"Gain in RMSE, or for ensembles in CRPS{f', against {control} unless stated' if control else ''}. "
        f"Bars: {_describe_intervals(rows, 'starts')}{results.interval_warning} "
        f"The cost here is {'measured time' if cost == 'relative_cost' else 'FLOPs'}."
    )
    if reason := results.paper_mismatch:
        note += f" This run does not test the paper's values: {reason}."
    add_footnote(figure, results, note)
    return figure


def _build_paper_rows(name: str, ablations: Mapping[str, ReportedAblation], field: str) -> list[Row]:
    return [
        comparison.build_paper_row(system, ablation.label)
        | {
            "group": ablation.group,
            "gain": getattr(ablation, field),
            "cost": ablation.cost,
            "cost_unit": RELATIVE_UNITS["relative_cost"],
        }
        for system, ablation in ablations.items()
        if system in comparison.list_paper_systems(name)
    ]


def _build_run_rows(scores: HasProvenance, rows: list[Row], key: str, total: Cost) -> list[Row]:
    """Return the CSV rows for the gain `key` of the ablation table's `rows`."""
    cost, base = _choose_cost_column(total), scores.job.task or BASE_RUN
    return [
        {"source": RUN, "simulated": scores.simulated, "credit": row["source"], "system": row["ablation"]}
        | {"label": row["label"] + f", against {row['against_label']}" * (row["against"] != base)}
        | {"group": row["group"] or OTHER_GROUP, "against": row["against"], "changes": row["changes"]}
        | {f"gain{suffix}": row[f"{key}{suffix}"] for suffix in ("", "_low", "_high")}
        | {"cost": row[cost], "cost_unit": RELATIVE_UNITS[cost]}
        for row in rows
    ]


def _find_ablation_mismatch(job: DrawJob, rows: list[Row]) -> str | None:
    """Return why the models of those `rows` that the paper has are not the paper's, or None."""
    systems = job.systems | job.task_systems
    names = {row[side] for row in rows if row["group"] for side in ("ablation", "against")} & systems.keys()
    has_other_settings = any(row["resized"] for row in rows) or any(systems[n].paper_mismatch for n in names)
    return "the models' settings are not the paper's" if has_other_settings else None


def _finalise_groups(figure: Figure, scores: HasProvenance, note: str, mismatch: str | None) -> None:
    common = "The axis is logarithmic beyond 1. In italics: relative cost. In brackets: the paper's base."
    add_footnote(figure, scores, f"{note} {common} {comparison.describe_comparison(mismatch)}")


def draw_weather_ablations(results: Results) -> Chart:
    paper, measured = load_reported(), build_ablation_rows(results)
    mismatch = comparison.find_score_mismatch(results) or _find_ablation_mismatch(results.job, measured)
    rows = _build_paper_rows(results.job.name, paper.ablations, "gain_6_to_24h")
    rows += _build_run_rows(results, measured, "gain_6_to_24h", results.sum_costs(results.systems.values()))
    figure = draw_groups(rows, paper.ablation_groups, "Gain (%)", not mismatch, results.simulated)
    metric = "RMSE" if all(row["metric"] == "rmse" for row in measured) else "RMSE, or for ensembles in CRPS,"
    note = f"Gain in {metric} over the base, up to {results.day_lead_hours:g} h. Black lines: "
    _finalise_groups(
        figure, results, note + _describe_intervals(measured, "starts") + results.interval_warning, mismatch
    )
    return Chart(figure, rows)


def _draw_task_ablations(job: DrawJob, key: str, paper_field: str, description: str) -> Chart:
    paper, measured = load_reported().acoustics, build_task_ablation_rows(job)
    systems = [TaskScores(job, name) for name in job.task_systems]
    mismatch = systems[0].paper_mismatch or _find_ablation_mismatch(job, measured)
    rows = _build_paper_rows(job.name, paper.ablations, paper_field)
    rows += _build_run_rows(systems[0], measured, key, sum_costs(systems))
    figure = draw_groups(rows, paper.ablation_groups, "Gain (%)", not mismatch, systems[0].simulated)
    note = f"Gain in VRMSE over the base, {description}. Black lines: "
    _finalise_groups(figure, systems[0], note + _describe_intervals(measured, "trajectories"), mismatch)
    return Chart(figure, rows)


def draw_one_step_ablations(job: DrawJob) -> Chart:
    return _draw_task_ablations(job, "one_step_gain", "gain", "after one step")


def draw_rollout_ablations(job: DrawJob) -> Chart:
    return _draw_task_ablations(job, "rollout_gain", "rollout_gain", "along the whole rollout")
