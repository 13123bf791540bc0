"""The panels, axes, legend and footnote that all figures share."""

import math
import textwrap
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, MultipleLocator, NullFormatter, NullLocator

from otter.reporting.figures.style import DARK, DPI, RUST, Style, apply_theme
from otter.reporting.figures.text import escape_label, typeset_minus
from otter.reporting.results import HasProvenance, describe_kept_edits

WIDTH_INCHES, FOOTNOTE_LINE_LENGTH = 7.0, 124
GAIN_TICKS = (1, 2, 5, 10, 20, 50, 100)


def create_figure(height_inches: float) -> Figure:
    apply_theme()
    # Text is measured at the resolution of the files, since its width is rounded to pixels.
    return Figure((WIDTH_INCHES, height_inches), DPI, layout=ConstrainedLayoutEngine(w_pad=0.06))


def compute_grid_shape(panel_count: int) -> tuple[int, int]:
    return math.ceil(panel_count / 3), min(3, panel_count)


def add_panel_stacks(
    figure: Figure, region: SubplotSpec, count: int, column_count: int, heights: tuple[float, ...]
) -> list[list[Axes]]:
    """Add `count` stacks of panels with relative `heights`. The panels of a stack share their x axis."""
    row_count, depth, stacks = math.ceil(count / column_count), len(heights), []
    grid = region.subgridspec(depth * row_count, column_count, hspace=0, height_ratios=heights * row_count)
    for index in range(count):
        (row, column), stack = divmod(index, column_count), list[Axes]()
        for level in range(depth):
            axes = figure.add_subplot(grid[depth * row + level, column], sharex=stack[0] if stack else None)
            axes.tick_params(labelbottom=level == depth - 1)
            stack.append(axes)
        stacks.append(stack)
    return stacks


def annotate_if_empty(axes: Axes) -> bool:
    """Label `axes` and return True if it has no finite value, as for a missing reference variable."""
    if is_empty := not any(np.isfinite(np.asarray(line.get_ydata())).any() for line in axes.lines):
        axes.set_yticks([])
        axes.text(0.5, 0.5, "Nothing to compare", ha="center", va="center", size=7, transform=axes.transAxes)
    return is_empty


def set_lead_axis(axes: Axes, last_hours: float, labelled: bool = True) -> None:
    axes.set(xlabel="Lead (h)" * labelled, xlim=(0, 1.02 * last_hours))
    axes.xaxis.set_major_locator(MultipleLocator(6 if last_hours <= 36 else 24 * -(-last_hours // 120)))


def set_day_axis(axes: Axes, last_hours: float, labelled: bool = True) -> None:
    """Label a narrow panel's leads, which are in hours, in days unless they end within two."""
    if last_hours < 48:
        return set_lead_axis(axes, last_hours, labelled)
    axes.set(xlabel="Lead (days)" * labelled, xlim=(0, 1.04 * last_hours))
    axes.xaxis.set_major_locator(MultipleLocator(24 * -(-last_hours // 120)))
    axes.xaxis.set_major_formatter(lambda hours, _: f"{hours / 24:g}")


def set_gain_axis(axes: Axes, name: Literal["x", "y"], max_tick_count: int = 8) -> None:
    """Give the axis `name` a scale that is linear between -1 and 1, and logarithmic beyond."""
    axis = axes.xaxis if name == "x" else axes.yaxis
    getattr(axes, f"set_{name}scale")("symlog", linthresh=1, linscale=0.6)
    getattr(axes, f"set_{name}margin")(0.06)
    low, high = getattr(axes, f"get_{name}lim")()
    low, high = min(low, -1.2), max(high, 1.2)
    for sizes in (GAIN_TICKS, (1, 5, 20, 100), (1, 10, 100), (10, 1000)):
        ticks = [0, *(tick for size in sizes for tick in (-size, size) if low < tick < high)]
        if len(ticks) <= max_tick_count:
            break
    axis.set_ticks(ticks, [typeset_minus(f"{tick}") for tick in ticks])
    axes.set(**{f"{name}lim": (low, high)})
    axis.set_minor_locator(NullLocator())


def set_log_ticks(axis: Axis) -> None:
    """Put decimal ticks at the powers of ten, and between them if `axis` spans few decades."""
    low, high = axis.get_view_interval()
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def add_legend(figure: Figure, panels: Sequence[Axes], order: Sequence[str] = ()) -> None:
    """Add one legend above `panels`, in the fewest rows that fit the page. The labels `order` come first."""
    entries = {label: line for axes in panels for line, label in zip(*axes.get_legend_handles_labels())}
    entries = {label: entries[label] for label in (*order, *entries) if label in entries}
    style: Style = {"frameon": False, "columnspacing": 1.2, "handletextpad": 0.5}
    for ncols in sorted({math.ceil(len(entries) / n) for n in range(1, len(entries) + 1)}, reverse=True):
        legend = figure.legend(entries.values(), entries, loc="outside upper center", ncols=ncols, **style)
        if ncols == 1 or legend.get_window_extent().width < 0.97 * figure.bbox.width:
            return
        legend.remove()


def add_footnote(figure: Figure, results: HasProvenance, note: str = "") -> None:
    """Write the provenance of `results`, `note` and any kept edits below the panels."""
    text = " ".join(f"{results.provenance_note} {note} {describe_kept_edits(results.job)}".split())
    lines = textwrap.wrap(escape_label(text), FOOTNOTE_LINE_LENGTH)
    figure.supxlabel("\n".join(lines), size=7, color=RUST if results.simulated else DARK)
