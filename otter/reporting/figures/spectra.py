"""Zonal spectra, each above its ratios to the truth's and to a reference's."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from otter.reporting.figures import layout
from otter.reporting.figures.style import DARK, Style, cycle_model_styles, draw_curve
from otter.reporting.figures.text import escape_label, format_units
from otter.reporting.results import Results

RATIO_TICKS = (1, 0.5, 2, 0.1, 10, 1e-3, 1e3, 1e6, 1e-6, 0.8, 1.25, 0.2, 5, 0.01, 100, 0.9, 1.1, 0.95, 1.05)
LINEAR_WIDTH = 0.4  # the logarithm of the ratio up to which its axis is not compressed
TRUTH_STYLE: Style = {"color": DARK, "linestyle": "--", "linewidth": 1, "zorder": 4}


def _set_ratio_axis(axes: Axes) -> None:
    """Set a y scale that is fine near 1 and compresses the large ratios where the truth has little energy."""

    @np.errstate(invalid="ignore", divide="ignore")
    def transform_ratio(ratio: np.ndarray) -> np.ndarray:
        return np.arcsinh(np.log(ratio) / LINEAR_WIDTH)

    functions = lambda r: np.exp(transform_ratio(r)), lambda y: np.exp(LINEAR_WIDTH * np.sinh(np.log(y)))
    axes.set_yscale("functionlog", functions=functions)
    low, high = transform_ratio(np.array(axes.get_ylim()))
    ticks: list[float] = []
    for ratio, position in zip(RATIO_TICKS, transform_ratio(np.array(RATIO_TICKS))):
        gaps = np.abs(transform_ratio(np.array(ticks)) - position)
        if low < position < high and (gaps > (high - low) / 6).all():
            ticks.append(ratio)
    axes.yaxis.set(major_locator=FixedLocator(ticks), minor_locator=NullLocator(), major_formatter="{x:g}")


def draw_spectra(results: Results) -> Figure:
    primary = results.primary
    reference = results.named_reference or (results.selected[0] if len(results.selected) > 1 else None)
    leads, depth = primary.record["spectrum_hours"], 2 + bool(reference)
    # Wavenumber 0 is the mean, and regridding can empty the last one.
    max_wavenumber = max(2, (len(primary.record["longitude"]) - 1) // 2)
    variables = list(primary.headline.items())[:: max(1, len(primary.headline) // 3)][:3]
    figure = layout.create_figure((0.7 * depth + 0.45) * len(variables) + 1.3)
    region = figure.add_gridspec()[0]
    stacks = layout.add_panel_stacks(figure, region, len(variables) * len(leads), len(leads), (1,) * depth)
    tables = {
        s: s.read_details("spectra.csv").query(f"0 < wavenumber <= {max_wavenumber}").set_index("wavenumber")
        for s in dict.fromkeys([*results.selected, *filter(None, [reference])])
    }
    cells = ((*pair, hours) for pair in variables for hours in leads)
    for index, (stack, (variable, channel, hours)) in enumerate(zip(stacks, cells)):
        rows = {s: t[(t["headline"] == variable) & (t["lead_hours"] == hours)] for s, t in tables.items()}
        # Stored forecasts may have other starts, so each is first divided by its own truth.
        ratios = {s: (row["forecast"] / row["truth"]).where(row["truth"] > 0) for s, row in rows.items()}
        truth = rows.get(primary, rows[results.selected[0]])["truth"]
        stack[0].plot(truth, label="Truth", **TRUTH_STYLE)
        stack[1].axhline(1, **TRUTH_STYLE)
        for system, style in zip(tables, cycle_model_styles()):
            series = rows[system]["forecast"], ratios[system], ratios[system] / ratios[reference or system]
            style["label"] = escape_label(system.label)
            for axes, values in zip(stack, series):
                draw_curve(axes, values.index, values.where(values > 0), **style)
        stack[0].set(title=f"{escape_label(variable)} at {hours:g} h", xscale="log", xlim=(1, max_wavenumber))
        stack[0].set_yscale("log" if (truth > 0).any() else "linear")
        stack[0].yaxis.set_minor_locator(NullLocator())
        layout.set_log_ticks(stack[-1].xaxis)
        for axes in stack[1:]:
            if not layout.annotate_if_empty(axes):
                _set_ratio_axis(axes)
        names = f"Energy\n({format_units(channel.units, 2)} m)", "Ratio to\ntruth", "Ratio to\nreference"
        for axes, name in zip(stack, names if index % len(leads) == 0 else ()):
            axes.set_ylabel(name, size=7)
        if index >= len(stacks) - len(leads):
            stack[-1].set_xlabel("Zonal wavenumber")
    figure.align_ylabels()
    layout.add_legend(figure, [stack[0] for stack in stacks])
    note = f"The reference is {results.name_reference('rmse', reference)}. " if reference else ""
    note += "Ratios are on a scale that is finest near 1. An ensemble is shown by its first member."
    layout.add_footnote(figure, results, f"Global mean of the zonal spectra. {note}")
    return figure
