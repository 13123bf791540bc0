"""The markers, frontiers and point labels that the scatter plots share."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from otter.reporting.figures.labels import Point, label_points
from otter.reporting.figures.layout import add_footnote, add_legend, set_log_ticks
from otter.reporting.figures.style import BLUE, GREEN, RED, Style
from otter.reporting.results import Results
from otter.reporting.tables.formats import Row

PAPER_STYLE: Style = {"marker": "o", "markersize": 6, "color": BLUE, "markerfacecolor": "white"}
RUN_STYLE: Style = {"marker": "D", "markersize": 3.8, "color": RED}
PLUS_STYLE: Style = {"marker": "P", "markersize": 6, "markeredgewidth": 0, "color": GREEN}
PLUS_LABEL = "This run, our recipe"


def find_frontier(points: Sequence[Point], sign: int = 1) -> list[Point]:
    """Return the Pareto frontier of `points`, cheapest first. `sign` is -1 if lower y is better."""
    frontier: list[Point] = []
    for point in sorted((p for p in points if np.isfinite(p.y)), key=lambda p: (p.x, -sign * p.y)):
        if not frontier or sign * point.y > sign * frontier[-1].y:
            frontier.append(point)
    return frontier


def draw_point(axes: Axes, name: str, x: float, gain: Row, legend_label: str, style: Style) -> Point:
    y = np.nan if gain["gain"] is None else gain["gain"]
    axes.plot(x, y, linestyle="", label=legend_label, zorder=4, **style)
    if gain.get("gain_low") is not None:
        ends = gain["gain_low"], gain["gain_high"]
        axes.plot([x, x], ends, color=style["color"], linewidth=0.9, alpha=0.5, zorder=3)
    return Point(name, x, y, style["color"])


def set_log_axis(axes: Axes, points: Sequence[Point], margin: float) -> None:
    costs = [point.x for point in points] or [1.0]
    axes.set(xscale="log", xlim=(min(costs) / margin, max(costs) * margin))
    set_log_ticks(axes.xaxis)
    axes.margins(y=0.14)


def finalise_scatter(figure: Figure, results: Results, points: dict[Axes, list[Point]], note: str) -> Figure:
    """Add the legend, the footnote and the point labels."""
    add_legend(figure, list(points))
    omitted = dict.fromkeys(p.label for panel in points.values() for p in panel if not np.isfinite(p.y))
    note = f"Bars: 95 % intervals over starts.{results.interval_warning} {note}"
    note += f" No finite score, so not drawn: {', '.join(omitted)}." * bool(omitted)
    add_footnote(figure, results, note)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes, panel in points.items():
        label_points(axes, [point for point in panel if point.label])
    return figure
