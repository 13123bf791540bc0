"""A panel of bars: this run's filled and the paper's outlined, below a table of their values."""

import itertools
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from otter.reporting.figures.chart import PAPER, RUN
from otter.reporting.figures.style import BLUE, DARK, RED, RUST, Style
from otter.reporting.figures.text import escape_label, format_number
from otter.reporting.tables.formats import Row

BAR_STYLES: dict[str, Style] = {
    RUN: {"facecolor": RED, "edgecolor": RED, "label": "This run"},
    PAPER: {"facecolor": "#e3f0f7", "edgecolor": BLUE, "label": "The paper"},
}
TEXT_COLOURS = {RUN: RUST, PAPER: BLUE}
SOURCE_HEADINGS = {RUN: "Here", PAPER: "Paper"}
RELATIVE_UNITS = {"relative_cost": "rel. cost", "relative_flops": "rel. FLOPs"}  # by ablation table column
LINE_POINTS = 9
GROUP_GAP = 0.3  # in category widths


def wrap_label(label: str, line_length: int) -> str:
    """Wrap `label` without breaking a bracketed list, an equation or a count."""
    protected = re.sub(
        r"\[.*?\]| = |\d (?=epochs|frames)", lambda match: match[0].replace(" ", "\N{NO-BREAK SPACE}"), label
    )
    return escape_label(textwrap.fill(protected, line_length + 1, max_lines=4, placeholder="…"))


def compute_positions(rows: Sequence[Row]) -> dict[str, float]:
    """Return the x coordinate of each system of `rows`, with a gap wherever `group` changes."""
    groups = {row["system"]: row.get("group") for row in rows}
    positions: dict[str, float] = {}
    for gap_count, (_, names) in enumerate(itertools.groupby(groups, groups.get)):
        for name in names:
            positions[name] = len(positions) + GROUP_GAP * gap_count
    return positions


def annotate_above(axes: Axes, text: str, x: float | None, line_index: float, **style: Any) -> None:
    """Write `text` `line_index` lines above `axes`, centred at `x`, or in the left margin if `x` is None."""
    style = {"size": 7, "va": "bottom", "ha": "right" if x is None else "center", **style}
    coordinates = axes.transAxes if x is None else axes.get_xaxis_transform()
    offset = (-2 * (x is None), 2 + LINE_POINTS * line_index)
    axes.annotate(text, (x or 0, 1), offset, coordinates, "offset points", annotation_clip=False, **style)


def draw_bars(
    axes: Axes,
    rows: Sequence[Row],
    key: str,
    pattern: str,
    labels: Mapping[str, str],
    has_costs: bool = False,
) -> int:
    """Draw the column `key` of `rows`, with a tick label for each system. Return the table's line count."""
    positions = compute_positions(rows)
    sources = [source for source in (RUN, PAPER) if any(row["source"] == source for row in rows)]
    width, lines_per_source = min(0.6, 0.8 / len(sources)), 1 + has_costs
    for index, source in enumerate(sources):
        selected = [row for row in rows if row["source"] == source]
        shift = (index - (len(sources) - 1) / 2) * width
        xs = [positions[row["system"]] + shift for row in selected]
        heights = [
            row[key] if row[key] is not None and math.isfinite(row[key]) else math.nan for row in selected
        ]
        axes.bar(xs, heights, 0.9 * width, linewidth=0.8, zorder=2, **BAR_STYLES[source])
        for x, row in zip(xs, selected):
            if row.get(f"{key}_low") is not None:
                axes.plot([x, x], [row[f"{key}_low"], row[f"{key}_high"]], color=DARK, linewidth=0.9)
        line_index, colour = (len(sources) - index) * lines_per_source - 1, TEXT_COLOURS[source]
        annotate_above(axes, SOURCE_HEADINGS[source], None, line_index, color=colour)
        if has_costs:
            annotate_above(axes, selected[0]["cost_unit"], None, line_index - 1, color=colour, style="italic")
        for row in selected:
            x, style = positions[row["system"]], {"color": colour, "in_layout": False}
            annotate_above(axes, format_number(row[key], pattern), x, line_index, **style)
            if has_costs:
                cost = format_number(
                    row["cost"], ".2f" if row["cost_unit"] in RELATIVE_UNITS.values() else ".3g"
                )
                annotate_above(axes, cost, x, line_index - 1, style="italic", **style)
    axes.axhline(0, color=DARK, linewidth=0.8, zorder=3)
    axes.set_xticks(list(positions.values()), [labels[name] for name in positions])
    axes.set_xlim(-0.55, max(positions.values()) + 0.55)
    axes.grid(False, axis="x")
    return len(sources) * lines_per_source
