"""Spread/skill by lead, and rank histograms."""

import numpy as np
from matplotlib.figure import Figure

from otter.reporting.figures import layout
from otter.reporting.figures.lines import collect_lines, draw_line
from otter.reporting.figures.style import GREY
from otter.reporting.figures.text import escape_label
from otter.reporting.results import Results


def draw_spread_skill(results: Results) -> Figure:
    primary, lines = results.primary, collect_lines(results, "spread_skill")
    headline, leads = primary.headline, primary.record["spectrum_hours"]
    row_count, column_count = layout.compute_grid_shape(len(headline))
    figure = layout.create_figure(1.4 * row_count + 2.9)
    grid = figure.add_gridspec(2, 1, height_ratios=(row_count, 1))
    upper = grid[0].subgridspec(row_count, column_count)
    axes = [figure.add_subplot(upper[index]) for index in range(len(headline))]
    for index, (variable, panel) in enumerate(zip(headline, axes)):
        for line in lines:
            draw_line(panel, line, variable, primary.lead_hours[-1])
        panel.axhline(1, color=GREY, linewidth=0.9, zorder=1)
        panel.set(title=escape_label(variable), ylabel="Spread/skill" * (index % column_count == 0))
        layout.set_lead_axis(panel, primary.lead_hours[-1], labelled=index >= len(headline) - column_count)
    tables = [(line, line.system.read_details("ranks.csv")) for line in lines if line.system]
    panels = grid[1].subgridspec(1, len(leads)).subplots(squeeze=False, sharey=True)[0]
    for hours, panel in zip(leads, panels):
        for line, table in tables:
            ranks = table[table["headline"].notna() & (table["lead_hours"] == hours)]
            frequencies = ranks.groupby("rank")["frequency"].mean()
            if len(frequencies):
                edges, heights = np.linspace(0, 100, len(frequencies) + 1), frequencies * len(frequencies)
                panel.stairs(heights, edges, baseline=None, color=line.style["color"], linewidth=1.2)
                marker = line.style | {"linestyle": "", "markevery": -(-len(frequencies) // 12)}
                panel.plot((edges[1:] + edges[:-1]) / 2, heights, **marker)
        panel.axhline(1, color=GREY, linewidth=0.9, zorder=1)
        panel.set(title=f"Ranks at {hours:g} h", xlabel="Rank of the truth (%)", xlim=(0, 100))
    panels[0].set(ylabel="Frequency (flat = 1)", ylim=(0, 1.1 * panels[0].get_ylim()[1]))
    layout.add_legend(figure, axes)
    note = "Spread/skill is debiased for the number of members. Ranks pool the variables above."
    layout.add_footnote(figure, results, note)
    return figure
