"""The fair CRPS of one model at several ensemble sizes: the paper's Figure 11."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from otter.reporting.figures import comparison, layout
from otter.reporting.figures.chart import PAPER, RUN, Chart
from otter.reporting.figures.curves import build_paper_style
from otter.reporting.figures.lines import Line, draw_line
from otter.reporting.figures.style import DARK, cycle_model_styles
from otter.reporting.figures.text import escape_label
from otter.reporting.gains import MEAN, Curves, compute_gain_curves
from otter.reporting.reported import load_curves
from otter.reporting.results import Results
from otter.reporting.system import Scores

PAPER_MEMBER_COUNTS = (5, 10, 50)


def _compute_scales(results: Results) -> tuple[dict[str, float], str]:
    """Return the divisor of each variable's CRPS, and the resulting unit."""
    if record := next((s.record for s in results.selected if "std" in s.record), None):
        return {name: record["std"][index] for name, index in record["headline"].items()}, "z-scores"
    curves, hours = results.primary.compute_curves("crps"), results.primary.lead_hours[0]
    return {name: curves[name, hours][0] for name in results.primary.headline}, f"relative to {hours:g} h"


def _average_variables(system: Scores, scales: dict[str, float], last_hours: float) -> Curves:
    curves = system.compute_curves("crps", last_hours=last_hours)
    return {
        (MEAN, hours): np.mean([curves[name, hours] / scale for name, scale in scales.items()], 0)
        for hours in system.lead_hours
        if all((name, hours) in curves for name in scales)
    }


def _iterate_run_lines(results: Results, scales: dict[str, float]) -> Iterator[tuple[Line, Line | None]]:
    """Yield each system's CRPS, and its gain over the largest ensemble unless it is that one."""
    last_hours = min(system.lead_hours[-1] for system in results.selected)
    largest = max(results.selected, key=lambda system: system.members)
    is_one_model = len({tuple(system.runs) for system in results.selected}) == 1
    for system, style in zip(results.selected, cycle_model_styles()):
        label = f"{system.members} members" if is_one_model else escape_label(system.label)
        columns = comparison.build_run_row(results, system) | {"members": system.members}
        line = Line(label, _average_variables(system, scales, last_hours), style, system, columns)
        gains = compute_gain_curves(*results.pair_curves("crps", system, largest, last_hours=last_hours))
        gain = replace(line, curves={cell: values for cell, values in gains.items() if cell[0] == MEAN})
        yield line, None if system is largest else gain


def _iterate_paper_lines() -> Iterator[tuple[Line, Line | None]]:
    plotted = {count: load_curves(11)[f"otter_crps_{count}_members"] for count in PAPER_MEMBER_COUNTS}
    for (count, curves), style in zip(plotted.items(), cycle_model_styles()):
        columns = comparison.build_paper_row(f"otter_crps_{count}_members", f"Otter CRPS, {count} members")
        open_style = build_paper_style(style["color"], True) | {"marker": style["marker"], "markersize": 3.5}
        line = Line(f"{count} members (paper)", curves, open_style, None, columns | {"members": count})
        gain = replace(line, curves=compute_gain_curves(curves, plotted[max(plotted)]))
        yield line, None if count == max(plotted) else gain


def draw_member_counts(results: Results) -> Chart:
    scales, unit = _compute_scales(results)
    mismatch = comparison.find_score_mismatch(results)
    lines = {RUN: [*_iterate_run_lines(results, scales)], PAPER: [*_iterate_paper_lines()]}
    titles = {RUN: f"This run{', simulated data' * results.simulated}", PAPER: "The paper"}
    figure, rows = layout.create_figure(5.2), []
    columns = figure.subplots(2, 2, sharex="col", height_ratios=(3, 2)).T
    if not mismatch:
        columns[1][1].sharey(columns[0][1])
    for (source, pairs), (upper, lower) in zip(lines.items(), columns):
        units = unit if source == RUN else "units not stated"
        reference = f"{max(line.columns['members'] for line, _ in pairs)} members"
        for line, gain in pairs:
            draw_line(upper, line, MEAN)
            rows += line.build_rows(quantity="crps", units=units)
            if gain:
                draw_line(lower, gain, MEAN)
                rows += gain.build_rows(quantity="crps_gain_percent", reference=reference)
        if not layout.annotate_if_empty(lower):
            lower.axhline(0, color=DARK, linewidth=0.7, zorder=1)
        upper.set(title=titles[source], ylabel=f"Fair CRPS ({units})", ylim=(0, None))
        lower.set_ylabel(f"Gain over\n{reference} (%)")
        layout.set_lead_axis(lower, max(hours for line, _ in pairs for _, hours in line.curves))
        for axes in (upper, lower) if source == RUN and mismatch else ():
            axes.set_facecolor(comparison.RUN_BACKGROUND)
    layout.add_legend(figure, figure.axes)
    note = (
        "This run's CRPS is the mean over the headline variables. The paper names no variable, so at most "
        f"the gains compare. Bands: paired 95 % intervals over starts.{results.interval_warning} "
    )
    layout.add_footnote(figure, results, note + comparison.describe_comparison(mismatch, results.selected))
    return Chart(figure, rows)
