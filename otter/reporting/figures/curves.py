"""A panel by lead for each headline variable: the layout of the paper's Figures 9, 10 and 14 to 17."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from otter.reporting.figures import comparison, layout
from otter.reporting.figures.chart import PAPER, RUN, Chart
from otter.reporting.figures.lines import Line, draw_line
from otter.reporting.figures.style import DARK, Style, cycle_model_styles, cycle_rival_styles
from otter.reporting.figures.text import escape_label, format_units
from otter.reporting.gains import MEAN, Curves, compute_gain_curves
from otter.reporting.reported import load_curves, load_reported
from otter.reporting.results import Results
from otter.reporting.rivals import IFS_LABELS, REFERENCES, get_rival_label, load_published_scores

COLUMN_COUNT = 5
GRAMS_PER_KILOGRAM = 1000
PAPER_UNITS = {"Z": "m**2 s**-2", "Q": "kg kg**-1", "T": "K", "M": "Pa", "U": "m s**-1", "V": "m s**-1"}


class Quantity(NamedTuple):
    metric: str
    is_gain: bool
    label: str

    @property
    def name(self) -> str:
        return f"{self.metric}_gain_percent" if self.is_gain else self.metric


def build_paper_style(colour: object, is_connected: bool) -> Style:
    """Return the style of the paper's values: open markers, on a line unless this run's is beside them."""
    style = {"color": colour, "marker": "o", "markersize": 2.8, "markerfacecolor": "white", "zorder": 4}
    return style | {"markeredgewidth": 0.7, "linewidth": 0.7, "linestyle": "-" if is_connected else ""}


def _compute_rival_curves(quantity: Quantity, name: str) -> Curves:
    scores = load_published_scores().scores[quantity.metric]
    if not quantity.is_gain:
        return scores[name]
    curves = compute_gain_curves(scores[name], scores[REFERENCES[quantity.metric]])
    has_headline = {variable for variable, _ in curves} >= {*load_reported().headline}
    return {cell: values for cell, values in curves.items() if has_headline or cell[0] != MEAN}


def _collect_lines(results: Results, quantity: Quantity, is_shared: bool) -> list[Line]:
    """Return this run's lines, the paper's own, and its rivals' from their published scores."""
    metric, kind = quantity.metric, "rmse" if quantity.metric == "rmse" else "crps"
    plotted = load_curves(int(results.job.name.removeprefix("figure_")))
    paper_names = comparison.list_paper_systems(results.job.name)
    step_hours = min(hours for _, hours in plotted[paper_names[0]])
    styles = dict(zip(dict.fromkeys([*paper_names, *results.job.selected]), cycle_model_styles()))
    reference, lines = results.get_reference(kind), []
    run_columns = {"reference": results.name_reference(kind, reference)} if quantity.is_gain else {}
    paper_columns = {"reference": IFS_LABELS[kind]} if quantity.is_gain else {}
    for system in results.selected:
        if quantity.is_gain:
            curves = compute_gain_curves(*results.pair_curves(metric, system, reference))
        else:
            curves = system.compute_curves(metric)
        style = styles[system.name] | {"markersize": 2.5, "linewidth": 1.1}
        if is_shared:  # a full line needs no markers besides the paper's, but a short one would be hidden
            is_short = system.lead_hours[-1] <= 3 * step_hours
            style |= {"markevery": None, "markersize": 4.5} if is_short else {"marker": ""}
        columns = comparison.build_run_row(results, system) | run_columns
        line = Line(escape_label(system.label), curves, style, system, columns)
        lines.append(line.select_leads(step_hours * is_shared))
    for name in paper_names:
        model = load_reported().find_model(name)
        assert model
        style = build_paper_style(styles[name]["color"], not (is_shared and name in results.job.selected))
        style["marker"] = styles[name]["marker"]
        columns = comparison.build_paper_row(name, model.label) | paper_columns
        lines.append(Line(f"{model.label} (paper)", plotted[name], style, None, columns))
    # The best rival gets the first style, and the IFS the last. A gain over the IFS needs no line for it.
    models = sorted(load_reported().get_models(kind), key=lambda model: -model.gain)
    rival_names = [m.published for m in models if m.published and m.published in plotted]
    rival_names += [] if quantity.is_gain else [REFERENCES[kind]]
    dashes = cycle_rival_styles()
    for name in dict.fromkeys(rival_names):
        label = get_rival_label(kind, name)
        columns = comparison.build_paper_row(name, label, comparison.PUBLISHED_CREDIT) | paper_columns
        line = Line(label, _compute_rival_curves(quantity, name), next(dashes), None, columns)
        lines.append(line.select_leads(step_hours, load_reported().gain_hours["crps"][1]))
    return lines


def _draw_block(
    block: SubFigure,
    lines: Sequence[Line],
    quantity: Quantity,
    units: Mapping[str, str],
    sources: Sequence[str],
) -> None:
    variables = [*units, *[MEAN] * quantity.is_gain]
    column_count = min(COLUMN_COUNT, len(variables))
    grid = block.add_gridspec(math.ceil(len(variables) / column_count), column_count)
    last_hours = max((hours for line in lines for _, hours in line.curves), default=24)
    for index, variable in enumerate(variables):
        axes = block.add_subplot(grid[index], facecolor=comparison.get_background(sources))
        for line in lines:
            draw_line(axes, line, variable)
        title = "Mean" if variable == MEAN else escape_label(variable)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
        layout.annotate_if_empty(axes)
        if quantity.name == "rmse":
            is_humidity = units[variable] == PAPER_UNITS["Q"]
            title += f" ({format_units('g kg**-1' if is_humidity else units[variable])})"
            scale = GRAMS_PER_KILOGRAM if is_humidity else 1
            axes.yaxis.set_major_formatter(partial(_format_scaled_tick, scale))
            axes.set_ylim(bottom=0)
        # Gains over persistence are far from 0, so a line there would compress the axis.
        elif not quantity.is_gain or PAPER in sources or math.prod(axes.get_ylim()) < 0:
            axes.axhline(0 if quantity.is_gain else 1, color=DARK, linewidth=0.7, zorder=1)
        axes.set_title(title, size=8, y=1, pad=3)
        if index % column_count == 0:
            reference = lines[0].columns.get("reference")
            axes.set_ylabel(quantity.label + (f"\nover {escape_label(reference)}" if reference else ""))
        layout.set_day_axis(axes, last_hours, labelled=index >= len(variables) - column_count)


def draw_variable_grid(results: Results, quantity: Quantity, note: str) -> Chart:
    if quantity.is_gain:
        mismatch = comparison.find_reference_mismatch(results, quantity.metric)
    else:
        mismatch = comparison.find_score_mismatch(results)
    lines = _collect_lines(results, quantity, not mismatch)
    units = {
        RUN: {name: channel.units for name, channel in results.primary.headline.items()},
        PAPER: {name: PAPER_UNITS[name[0]] for name in load_reported().headline},
    }
    figure, rows = layout.create_figure(8.6 if mismatch else 5.4), []
    for sources, block in comparison.add_blocks(figure, not mismatch, results.simulated).items():
        block_units = units[sources[-1]]
        selected = [
            replace(line, curves={c: v for c, v in line.curves.items() if c[0] in (*block_units, MEAN)})
            for line in lines
            if line.columns["source"] in sources
        ]
        _draw_block(block, selected, quantity, block_units, sources)
        for row in (row for line in selected for row in line.build_rows(quantity=quantity.name)):
            rows.append(row | ({"units": block_units[row["variable"]]} if quantity.name == "rmse" else {}))
    layout.add_legend(figure, figure.axes, [line.label for line in lines])
    notes = [
        "Open markers are read from the paper. Dashed lines are from WeatherBench 2's published scores.",
        f"Bands: 95 % intervals over starts.{results.interval_warning}" * quantity.is_gain,
        note,
        comparison.describe_comparison(mismatch, results.selected),
    ]
    layout.add_footnote(figure, results, " ".join(notes))
    return Chart(figure, rows)


def _format_scaled_tick(scale: float, value: float, _: int) -> str:
    return f"{scale * value:g}"
