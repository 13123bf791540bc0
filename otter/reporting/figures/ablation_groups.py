"""Ablations as grouped bars: the layout of the paper's Figures 3, 6 and 27."""

import itertools
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from otter.reporting.figures import comparison
from otter.reporting.figures.bar_panel import annotate_above, compute_positions, draw_bars, wrap_label
from otter.reporting.figures.chart import PAPER
from otter.reporting.figures.layout import add_legend, create_figure, set_gain_axis
from otter.reporting.figures.style import DARK
from otter.reporting.tables.formats import Row

MAX_PANEL_ABLATIONS = 10
MIN_PANEL_WIDTH = 6  # in category widths, so that a few bars are not stretched across the page
PANEL_LINE_LENGTH = 104  # characters across a panel
OTHER_GROUP = "Not in the paper"


def _split_panels(rows: Sequence[Row], group_names: Sequence[str]) -> list[list[Row]]:
    """Return the rows of each panel. A group is split only if it exceeds MAX_PANEL_ABLATIONS."""
    panels: list[list[str]] = []
    for group in (*group_names, OTHER_GROUP):
        names = dict.fromkeys(row["system"] for row in rows if row["group"] == group)
        for batch in itertools.batched(names, MAX_PANEL_ABLATIONS):
            if not panels or len(panels[-1]) + len(batch) > MAX_PANEL_ABLATIONS:
                panels.append([])
            panels[-1] += batch
    return [[row for name in names for row in rows if row["system"] == name] for names in panels]


def _draw_panel(axes: Axes, rows: list[Row], width: float, base_settings: Mapping[str, str]) -> None:
    positions, line_length = compute_positions(rows), int(PANEL_LINE_LENGTH / width)
    # The paper's row comes first, and its label takes precedence.
    labels = {row["system"]: wrap_label(row["label"], line_length) for row in reversed(rows)}
    line_count = draw_bars(axes, rows, "gain", "+z.2f", labels, has_costs=True)
    for group, members in itertools.groupby(rows, lambda row: row["group"]):
        xs = sorted({positions[row["system"]] for row in members})
        axes.axvspan(xs[0] - 0.5, xs[-1] + 0.5, color=DARK, alpha=0.05, linewidth=0)
        centre, length = (xs[0] + xs[-1]) / 2, line_length * len(xs)
        base = wrap_label(f"({base_settings[group]})", length) if group in base_settings else ""
        if base:
            annotate_above(axes, base, centre, line_count + 0.3, color=".35")
        heading_index = line_count + 0.3 + len(base.splitlines())
        annotate_above(axes, wrap_label(group, length), centre, heading_index, weight="bold")
    axes.set_xlim(-0.55, width - 0.45)


def draw_groups(
    rows: list[Row], base_settings: Mapping[str, str], y_label: str, is_shared: bool, simulated: bool
) -> Figure:
    """Draw `rows` in the groups of `base_settings`, which has the paper's base setting for each."""
    figure, panel_count = create_figure(1), 0
    for sources, block in comparison.add_blocks(figure, is_shared, simulated).items():
        panels = _split_panels([row for row in rows if row["source"] in sources], list(base_settings))
        width = max(MIN_PANEL_WIDTH, *(max(compute_positions(panel).values()) + 1 for panel in panels))
        style = {"facecolor": comparison.get_background(sources)}
        column = block.subplots(len(panels), 1, sharey=True, squeeze=False, subplot_kw=style)[:, 0]
        for axes, panel in zip(column, panels):
            _draw_panel(axes, panel, width, base_settings if PAPER in sources else {})
            axes.set_ylabel(y_label)
        set_gain_axis(column[0], "y", max_tick_count=6)
        panel_count = max(panel_count, len(panels))
    figure.set_figheight((2.6 if is_shared else 4.1) * panel_count + 1.2)
    add_legend(figure, figure.axes)
    return figure
