"""Scores by lead, each above its difference from a reference, and the paper's figures by lead."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from otter.reporting.figures import layout
from otter.reporting.figures.chart import Chart
from otter.reporting.figures.curves import Quantity, draw_variable_grid
from otter.reporting.figures.lines import Line, collect_lines, draw_line
from otter.reporting.figures.style import GREY
from otter.reporting.figures.text import escape_label, format_units
from otter.reporting.gains import MEAN, compute_gain_curves
from otter.reporting.reported import INVERSION_NOTE
from otter.reporting.results import Results
from otter.reporting.system import Scores

USEFUL_ACC = 0.6


def _compute_gains(results: Results, metric: str, lines: list[Line], reference: Scores | None) -> list[Line]:
    """Return the gains of `lines` over `reference`, without baselines, which would dominate the axis."""
    gains = []
    for line in lines:
        if line.system and line.system.is_baseline and line.system is not reference:
            continue
        if line.system:
            model, control = results.pair_curves(metric, line.system, reference)
        elif results.covers_rival_starts(reference):
            model = line.curves
            control = reference.compute_curves(metric) if reference else results.get_ifs_curves(metric)
        else:
            continue
        if metric == "acc":
            curves = {cell: 100 * (model[cell] - control[cell]) for cell in model.keys() & control.keys()}
        else:
            curves = compute_gain_curves(model, control)
        gains.append(replace(line, curves=curves).select_leads(last_hours=results.primary.lead_hours[-1]))
    return gains


def _draw_gains(axes: Axes, gains: Sequence[Line], variables: Collection[str]) -> None:
    """Draw the mean of `gains` over `variables`, at the leads that have them all, and its 95 % interval."""
    scored, published = [0.0], list[float]()  # the values that set the y limits
    for line in gains:
        hours = sorted({h for _, h in line.curves if all((v, h) in line.curves for v in variables)})
        if not hours:
            continue
        values = np.array([np.mean([line.curves[v, h] for v in variables], 0) for h in hours])
        draw_line(axes, replace(line, curves={(MEAN, h): row for h, row in zip(hours, values)}), MEAN)
        mask = np.isfinite(values[:, 0]) & (np.array(hours) >= (0 if line.system else 24))
        (scored if line.system else published).extend(values[mask, 0])
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 5, 10), min_n_ticks=3))
    layout.annotate_if_empty(axes)
    # A rival is clipped where its gain is far lower, or far higher before 24 h.
    low, high = min(scored), max(scored + published)
    if published and (span := max(high - low, 1)):
        axes.set_ylim(max(low - 0.5 * span, min([*published, low]) - 0.1 * span), high + 0.2 * span)


def _draw_by_lead(results: Results, metric: str, note: str = "") -> Figure:
    headline, last_hours = results.primary.headline, results.primary.lead_hours[-1]
    lines = collect_lines(results, metric)
    nearest = results.get_nearest_reference(metric)
    # The mean gain is also drawn over the tables' reference, if that differs.
    references = dict.fromkeys([nearest, *([] if metric == "acc" else [results.get_reference(metric)])])
    gains = {system: _compute_gains(results, metric, lines, system) for system in references}
    row_count, column_count = layout.compute_grid_shape(len(headline))
    figure = layout.create_figure(2.0 * row_count + 2.6 + 0.15 * (len(lines) // 4))
    grid = figure.add_gridspec(2, 1, height_ratios=(row_count * 1.6, 1))
    pairs = layout.add_panel_stacks(figure, grid[0], len(headline), column_count, (1, 1.4))
    gain_label = "Gain (points)" if metric == "acc" else "Gain (%)"
    for index, ((variable, channel), (upper, lower)) in enumerate(zip(headline.items(), pairs)):
        for line in lines:
            draw_line(upper, line, variable, last_hours)
        if metric == "acc":
            upper.axhline(USEFUL_ACC, color=GREY, linewidth=0.6, zorder=1)
            upper.set(title=escape_label(variable), ylim=(None, 1.03))
        else:
            upper.set(title=f"{escape_label(variable)} ({format_units(channel.units)})", ylim=(0, None))
            upper.yaxis.set_major_formatter("{x:g}")
        upper.yaxis.set_major_locator(MaxNLocator(3, steps=(1, 2, 2.5, 5, 10), min_n_ticks=3))
        _draw_gains(lower, gains[nearest], [variable])
        layout.set_lead_axis(lower, last_hours, labelled=index >= len(headline) - column_count)
        if index % column_count == 0:
            upper.set_ylabel(metric.upper())
            lower.set_ylabel(gain_label)
    for axes, reference in zip(grid[1].subgridspec(1, len(gains)).subplots(squeeze=False)[0], gains):
        variables = [v for v in headline if not reference or v in reference.headline]
        _draw_gains(axes, gains[reference], variables)
        name = escape_label(results.name_reference(metric, reference))
        axes.set(title=f"Mean gain over {name}", ylabel=gain_label)
        layout.set_lead_axis(axes, last_hours)
    figure.align_ylabels([axes for pair in pairs[::column_count] for axes in pair])
    layout.add_legend(figure, [upper for upper, _ in pairs])
    note = (
        f"Under each variable: the gain over {results.name_reference(metric, nearest)}; higher is better. "
        f"Bands: 95 % intervals over starts{', paired' * bool(nearest)}.{results.interval_warning} {note}"
    )
    has_rivals = any(not line.system for line in lines)
    layout.add_footnote(figure, results, note + " Rivals may leave those panels." * has_rivals)
    return figure


def draw_rmse(results: Results) -> Figure:
    has_ensemble = any(system.members > 1 for system in results.selected)
    return _draw_by_lead(results, "rmse", "An ensemble is shown by its mean." * has_ensemble)


def draw_crps(results: Results) -> Figure:
    has_single = any(line.system and line.system.members == 1 for line in collect_lines(results, "crps"))
    return _draw_by_lead(results, "crps", "A single forecast's CRPS is its mean absolute error." * has_single)


def draw_acc(results: Results) -> Figure:
    note = f"A point is 0.01. Grey: {USEFUL_ACC}, the usual limit of usefulness."
    return _draw_by_lead(results, "acc", note)


def draw_rmse_gain(results: Results) -> Chart:
    note = "The paper's figure is a bitmap, so its values are accurate to about 0.3 points."
    return draw_variable_grid(results, Quantity("rmse", True, "RMSE gain (%)"), note)


def draw_rmse_values(results: Results) -> Chart:
    note = "The paper's values are derived from its Figure 9. IFS HRES is scored against its own analysis."
    return draw_variable_grid(results, Quantity("rmse", False, "RMSE"), note)


def draw_crps_gain(results: Results) -> Chart:
    note = "The paper's curves of NeuralGCM ENS differ from WeatherBench 2's, which are drawn here."
    return draw_variable_grid(results, Quantity("crps", True, "CRPS gain (%)"), note)


def draw_calibration(results: Results) -> Chart:
    return draw_variable_grid(results, Quantity("spread_skill", False, "Spread/skill"), INVERSION_NOTE)
