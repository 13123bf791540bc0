"""The loss curves of runs, and skill against optimiser steps."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from otter.reporting.figures import layout
from otter.reporting.figures.scatter import draw_point, finalise_scatter
from otter.reporting.figures.style import BLUE, RED, cycle_model_styles
from otter.reporting.figures.text import escape_label
from otter.reporting.gains import summarise_gain
from otter.reporting.results import Results
from otter.runtime.errors import OtterError

MAX_POINT_COUNT = 400  # a longer training curve is averaged in groups of steps


def _set_step_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=(1, 2, 5, 10)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def draw_training(results: Results) -> Figure:
    runs = {run: s for s in results.selected for run, cost in s.runs.items() if "imported" not in cost}
    if not runs:
        raise OtterError("report.figures.training lists only imported weights, which have no loss curves.")
    row_count, column_count = layout.compute_grid_shape(len(runs))
    figure = layout.create_figure(max(2.4, 1.9 * row_count) + 0.7)
    for index, (run, system) in enumerate(runs.items()):
        panel = figure.add_subplot(row_count, column_count, index + 1)
        table = pd.read_csv(system.get_curves_path(run))
        group_size = -(-len(table) // MAX_POINT_COUNT)
        smoothed = table[["step", "loss"]].groupby(np.arange(len(table)) // group_size).mean()
        validated = table.set_index("step")["validation_loss"].dropna()
        panel.plot(smoothed["step"], smoothed["loss"], color=BLUE, linewidth=0.7, label="Training")
        panel.plot(validated, "o--", color=RED, linewidth=0.9, label="Validation")
        panel.set_title(escape_label(textwrap.fill(results.get_label(system.runs[run]["run"]), 30)))
        panel.set(xlabel="Optimiser steps", ylabel="Loss (weighted z-scores)" * (index % 3 == 0))
        _set_step_axis(panel)
    layout.add_legend(figure, figure.axes)
    note = "In rollout fine-tuning the training loss rises as the rollout grows."
    layout.add_footnote(figure, results, note)
    return figure


def draw_steps(results: Results) -> Figure:
    figure, reference = layout.create_figure(3.9), results.get_reference("rmse")
    left, right = figure.subplots(1, 2, sharex=True)
    points = []
    for system, style in zip(results.selected, cycle_model_styles()):
        curves = [pd.read_csv(system.get_curves_path(name)) for name in system.runs]
        parent_steps = sum(curve["rollout_steps"].sum() for curve in curves[:-1])
        validated = curves[-1].assign(step=parent_steps + curves[-1]["rollout_steps"].cumsum())
        validated = validated.dropna(subset="validation_loss")
        last = validated.iloc[-1]
        style["markevery"] = 1
        left.plot(validated["step"], validated["validation_loss"], label=escape_label(system.label), **style)
        if system is results.primary:
            left.axhline(last["validation_loss"], color=style["color"], linewidth=0.7, linestyle=":")
        gain = summarise_gain(results.compute_day_gain("rmse", system, reference))
        marker = {"color": style["color"], "marker": style["marker"], "markersize": 5}
        points.append(draw_point(right, system.label, last["step"], gain, "_", marker))
    left.set(title="Along the run: validation period", ylabel="Loss (weighted z-scores)", yscale="log")
    layout.set_log_ticks(left.yaxis)
    name = escape_label(results.name_reference("rmse", reference))
    right.set(title="At its end: test period")
    right.set_ylabel(f"RMSE gain over {name},\n{results.day_lead_hours:g} h (%)")
    right.margins(y=0.14)
    for axes in (left, right):
        axes.set(xlabel="Steps, times their rollout's length", xlim=(0, 1.15 * max(p.x for p in points)))
        _set_step_axis(axes)
    note = f"One seed each. Dotted: the last loss of {results.primary.label}."
    return finalise_scatter(figure, results, {left: [], right: points}, note)
