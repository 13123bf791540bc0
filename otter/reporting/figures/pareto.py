"""Skill against training cost: the paper's Figure 1."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from otter.reporting.figures import comparison, scatter
from otter.reporting.figures.chart import Chart
from otter.reporting.figures.labels import Point
from otter.reporting.figures.layout import create_figure
from otter.reporting.figures.style import BLUE, DARK, GREEN, GREY, RED, Style
from otter.reporting.figures.text import escape_label, format_number
from otter.reporting.gains import summarise_gain
from otter.reporting.reported import NEURALGCM_NOTE, load_points, load_reported
from otter.reporting.results import Results, get_recipe
from otter.reporting.rivals import IFS_LABELS, compute_published_gain
from otter.reporting.system import Scores
from otter.reporting.tables.formats import Row

KINDS = {"rmse": "Deterministic", "crps": "Probabilistic"}
MAX_HALF_PANEL_MODELS = 5  # a panel with more of this run's models takes the full width
PAPER_LEADS = {"rmse": "at 24 h", "crps": "days 1-10"}
MIN_RIVAL_GAIN = -9  # in percent: a rival below it and below this run is drawn at the axis's edge
PAPER_KIND = ("Otter, as reported", scatter.PAPER_STYLE)
RIVAL_KIND = ("Rivals, 1° or coarser", scatter.PAPER_STYLE | {"markersize": 5, "color": DARK})
FINE_RIVAL_KIND = (
    "Rivals, finer than 1°",
    RIVAL_KIND[1] | {"marker": "*", "markersize": 8.5, "markeredgewidth": 0.7},
)
# Above the point labels, whose backgrounds would otherwise erase parts of it.
REACHED_STYLE: Style = {
    "color": DARK,
    "alpha": 0.07,
    "linewidth": 0,
    "zorder": 3.6,
    "label": "Reached by a rival",
}
STORED_STYLE: Style = {"marker": "^", "markersize": 5, "color": DARK}


def _draw_frontier(axes: Axes, points: Sequence[Point], label: str, **style: Any) -> None:
    if len(best := scatter.find_frontier(points)) > 1:
        x, y = [point.x for point in best], [point.y for point in best]
        axes.plot(x, y, drawstyle="steps-post", label=label, zorder=1, scalex=False, **style)


def _build_paper_rows(metric: str) -> list[Row]:
    paper, rows = load_reported(), []
    for point in load_points(metric):
        row = comparison.build_paper_row(point.name, point.label)
        row |= {"metric": metric, "reference": IFS_LABELS[metric], "leads": PAPER_LEADS[metric]}
        row |= {"cost": point.a100_days, "cost_unit": comparison.A100_DAYS, "gain": point.gain}
        if point.name == "neuralgcm_ens" and (model := paper.find_model(point.name)):  # see NEURALGCM_NOTE
            gain = compute_published_gain(metric, point.name, paper.gain_hours[metric])
            row |= {"credit": comparison.PUBLISHED_CREDIT, "cost": model.a100_days, "gain": gain}
        rows.append(row | {"is_rival": not point.is_otter, "finer_than_1_degree": point.is_high_resolution})
    return rows


def _build_run_rows(
    results: Results, metric: str, systems: list[Scores], is_shared: bool
) -> dict[Scores, Row]:
    # Both of this run's panels have the same unit, unless one is shared with the paper.
    peers = systems if is_shared else [s for s in results.selected if not s.is_baseline]
    costs, unit = comparison.convert_costs([system.cost for system in peers])
    day = results.day_lead_hours
    hours, leads = (
        ((day, day), f"at {day:g} h") if metric == "rmse" else (None, results.describe_leads(metric))
    )
    reference = results.name_reference(metric, results.get_reference(metric))
    return {
        system: comparison.build_run_row(results, system)
        | {"metric": metric, "reference": reference, "leads": PAPER_LEADS[metric] if is_shared else leads}
        | {"cost": cost, "cost_unit": unit, "recipe": get_recipe(system)}
        | summarise_gain(results.compute_system_gain(metric, system, hours))
        for system, cost in zip(peers, costs)
        if system in systems
    }


def _draw_systems(axes: Axes, results: Results, rows: Mapping[Scores, Row]) -> list[Point]:
    """Draw a point for each of `rows`. A system of unknown cost is a horizontal line with a band."""
    is_mixed = any(system.beyond_paper for system in results.selected)
    unknown_cost = [system for system in results.selected if not system.cost.is_measured]
    points = {}
    for system, gain in rows.items():
        kind = ("This run, the paper's recipe" if is_mixed else "This run", scatter.RUN_STYLE)
        if system.is_stored:
            kind = ("Stored forecasts, scored here", STORED_STYLE)
        elif system.beyond_paper:
            kind = (scatter.PLUS_LABEL, scatter.PLUS_STYLE)
        if cost := gain["cost"]:
            points[system] = scatter.draw_point(axes, textwrap.fill(system.label, 15), cost, gain, *kind)
            continue
        label = f"{escape_label(system.label)}: cost not known{' in this unit' * system.cost.is_declared}"
        colour, dashes = kind[1]["color"], (6, 2, *(1, 2) * (unknown_cost.index(system) + 1))
        height = np.nan if gain["gain"] is None else gain["gain"]
        axes.axhline(height, color=colour, dashes=dashes, linewidth=1.1, label=label, zorder=2)
        if (low := gain["gain_low"]) is not None and (high := gain["gain_high"]) is not None:
            axes.axhspan(low, high, color=colour, alpha=0.08, linewidth=0)
    paper_points, plus_points = (
        [point for system, point in points.items() if system.beyond_paper == beyond and not system.is_stored]
        for beyond in (False, True)
    )
    label = "Frontier of the paper's recipe" if is_mixed else "This run's frontier"
    _draw_frontier(axes, paper_points, label, color=RED, linestyle="--", linewidth=1.1)
    _draw_frontier(axes, plus_points, "Frontier of our recipe", color=GREEN, linewidth=1.4)
    return list(points.values())


def _draw_zero_line(axes: Axes, name: str) -> None:
    axes.axhline(0, color=GREY, linewidth=0.9, zorder=1)
    style: Style = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
    axes.annotate(name, (1, 0), (-3, 2), ha="right", va="bottom", size=7, color=DARK, **style)


def _is_adjacent(paper_row: Row, run_row: Row) -> bool:
    """Return True if the rows are the same system at nearly the same position."""
    if run_row["system"] != paper_row["system"] or not run_row["cost"] or run_row["gain"] is None:
        return False
    return bool(
        0.7 < run_row["cost"] / paper_row["cost"] < 1.4 and abs(run_row["gain"] - paper_row["gain"]) < 0.4
    )


def _draw_reported_panel(
    axes: Axes, results: Results, paper_rows: list[Row], run_rows: Mapping[Scores, Row]
) -> list[Point]:
    """Draw the paper's points and `run_rows`, whose gain and cost must be comparable with them."""
    metric, points, rival_points = paper_rows[0]["metric"], [], []
    min_gain = min([MIN_RIVAL_GAIN, *(row["gain"] for row in run_rows.values() if row["gain"] is not None)])
    for row in paper_rows:
        kind = (
            FINE_RIVAL_KIND if row["finer_than_1_degree"] else RIVAL_KIND if row["is_rival"] else PAPER_KIND
        )
        name, gain = row["label"] + " (paper)" * bool(run_rows and not row["is_rival"]), row["gain"]
        if any(_is_adjacent(row, run_row) for run_row in run_rows.values()):
            name = ""  # this run's label names both points
        if gain < min_gain:
            name, gain = f"{name}: {format_number(gain, '.0f')} %", min_gain
            kind = ("_below the axis", kind[1] | {"marker": "v"})
        points.append(scatter.draw_point(axes, textwrap.fill(name, 17), row["cost"], {"gain": gain}, *kind))
        rival_points += [points[-1]] * row["is_rival"]
    _draw_frontier(
        axes, [p for p in points if p.y > 0], "Reported frontier", color=BLUE, linewidth=2, alpha=0.35
    )
    points += _draw_systems(axes, results, run_rows)
    scatter.set_log_axis(axes, points, 6)
    frontier = scatter.find_frontier([point for point in rival_points if point.y > 0])
    xs, ys = [*(p.x for p in frontier), axes.get_xlim()[1]], [*(p.y for p in frontier), frontier[-1].y]
    axes.fill_between(xs, ys, step="post", **REACHED_STYLE)
    if any(row["gain"] < min_gain for row in paper_rows):
        axes.set_ylim(bottom=min_gain - 0.03 * np.ptp(axes.get_ylim()))
    _draw_zero_line(axes, IFS_LABELS[metric])
    axes.set(
        title=f"{KINDS[metric]}: {'the paper and this run' if run_rows else 'as the paper reports'}",
        xlabel="Training cost (A100-days)",
        ylabel=f"{metric.upper()} gain over {IFS_LABELS[metric]}, {PAPER_LEADS[metric]} (%)",
    )
    return points


def _draw_run_panel(axes: Axes, results: Results, rows: Mapping[Scores, Row]) -> list[Point]:
    points, first_row = _draw_systems(axes, results, rows), next(iter(rows.values()))
    scatter.set_log_axis(axes, points, 1.8)
    metric, name = first_row["metric"], escape_label(first_row["reference"])
    # The zero line is drawn only if it is in range, since including it would compress the y axis.
    if np.prod(axes.get_ylim()) < 0 and results.get_reference(metric) not in rows:
        axes.set_ylim(top=max(axes.get_ylim()[1], -0.1 * axes.get_ylim()[0]))  # room for its label
        _draw_zero_line(axes, name[0].upper() + name[1:])
    axes.set(
        title=f"{KINDS[metric]}: this run{', simulated data' if results.simulated else ''}",
        xlabel=f"Training cost ({first_row['cost_unit']})" if points else "Training cost: not known",
        ylabel=f"{metric.upper()} gain over {name},\n{first_row['leads']} (%)",
        facecolor=comparison.RUN_BACKGROUND,
    )
    axes.tick_params(which="both", labelbottom=bool(points))
    return points


def _has_a100_days(systems: Sequence[Scores]) -> bool:
    return comparison.convert_costs([system.cost for system in systems])[1] == comparison.A100_DAYS


def _find_mismatch(results: Results, metric: str, systems: list[Scores]) -> str | None:
    """Return why `systems` are not comparable with the paper's points, or None."""
    if metric == "crps":
        reason = comparison.find_crps_gain_mismatch(results, systems)
    else:
        reason = comparison.find_reference_mismatch(results, metric)
        reason = reason or (None if results.day_lead_hours == 24 else "it has no lead of 24 h")
    return reason or (None if _has_a100_days(systems) else "its device has no conversion to A100-days")


def draw_pareto(results: Results) -> Chart:
    models = [system for system in results.selected if not system.is_baseline]
    groups = {metric: [s for s in models if (s.members > 1) == (metric == "crps")] for metric in KINDS}
    mismatches = {
        metric: reason
        for metric, group in groups.items()
        if group and (reason := _find_mismatch(results, metric, group))
    }
    is_crowded = max(map(len, groups.values())) > MAX_HALF_PANEL_MODELS
    paper_keys, run_keys = [f"paper {metric}" for metric in KINDS], [f"run {metric}" for metric in mismatches]
    mosaic = [[key] * 2 for key in paper_keys] if is_crowded and not run_keys else [paper_keys]
    mosaic += [run_keys] if len(run_keys) == 2 and not is_crowded else [[key] * 2 for key in run_keys]
    figure = create_figure({1: 5.0, 2: 7.6 + 1.0 * is_crowded, 3: 9.4}[len(mosaic)])
    panels, points, rows = figure.subplot_mosaic(mosaic), {}, []  # type: ignore[arg-type]
    for metric, systems in groups.items():
        is_shared, axes = metric not in mismatches, panels[f"paper {metric}"]
        paper_rows, run_rows = _build_paper_rows(metric), _build_run_rows(results, metric, systems, is_shared)
        points[axes] = _draw_reported_panel(axes, results, paper_rows, run_rows if is_shared else {})
        if not is_shared:
            axes = panels[f"run {metric}"]
            points[axes] = _draw_run_panel(axes, results, run_rows)
        rows += [*run_rows.values(), *paper_rows]
    notes = [
        results.describe_costs([s for s in models if s.is_stored or _has_a100_days(models)]),
        comparison.describe_comparison(next(iter(mismatches.values()), None)),
        NEURALGCM_NOTE,
    ]
    return Chart(scatter.finalise_scatter(figure, results, points, " ".join(notes)), rows)
