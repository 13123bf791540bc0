"""The scorecard: RMSE gain by model, variable and lead."""

import numpy as np
from matplotlib.colors import AsinhNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from otter.reporting.figures.layout import add_footnote, compute_grid_shape, create_figure
from otter.reporting.figures.text import escape_label, typeset_minus
from otter.reporting.results import Results

LEAD_HOURS = (6, 24, 48, 72, 120, 168, 240)
# Gains in percent, in order of priority.
TICKS = (0, 50, -100, 20, -25, 90, -900, 10, -10, 30, -50, 75, -300, 5, -5, 2, -2, 1, -1)
MAX_ERROR_RATIO = 100  # limits the colour scale, so that a diverged model does not dominate it


def _create_norm(logs: np.ndarray) -> AsinhNorm:
    """Return a symmetric norm that spans `logs`, log(reference / model), and is finer below their median."""
    sizes = np.abs(logs[np.isfinite(logs) & (logs != 0)])
    limit = np.clip(sizes.max(initial=0), 0.01, np.log(MAX_ERROR_RATIO))
    return AsinhNorm(max(limit / 5, 2 * np.median(sizes) if len(sizes) else 0), -limit, limit)


@np.errstate(invalid="ignore", divide="ignore")
def draw_scorecard(results: Results) -> Figure:
    primary, reference = results.primary, results.get_reference("rmse")
    name = results.name_reference("rmse", reference)
    reference_curves = reference.compute_curves("rmse") if reference else results.get_ifs_curves("rmse")
    systems = [system for system in results.selected if system is not reference] or results.selected
    models = [(s.label, *results.pair_curves("rmse", s, reference, resampled=False)) for s in systems]
    rivals = results.select_rivals("rmse") if results.covers_rival_starts(reference) else {}
    rivals = {label: curves for label, curves in rivals.items() if reference or label != name}
    models += [(f"{label} †", curves, reference_curves) for label, curves in rivals.items()]
    hours = [h for h in primary.lead_hours if h in LEAD_HOURS or h == primary.lead_hours[-1]][-6:]
    row_count, column_count = compute_grid_shape(len(primary.headline))
    figure = create_figure(row_count * (0.17 * len(models) + 0.45) + 1.4)
    ratios = np.full((len(primary.headline), len(models), len(hours)), np.nan)
    for v, m, k in np.ndindex(ratios.shape):
        (_, model, control), cell = models[m], ([*primary.headline][v], hours[k])
        if cell in model and cell in control:
            ratios[v, m, k] = model[cell][0] / control[cell][0]
    norm = _create_norm(-np.log(ratios))
    decimals = int(not (np.abs(ratios - 1) >= 0.0995).any())
    for index, (variable, ratio) in enumerate(zip(primary.headline, ratios)):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        mesh = axes.pcolormesh(-np.log(ratio), cmap="RdBu", norm=norm, edgecolors="white", linewidth=0.5)
        for (row, column), value in np.ma.ndenumerate(np.ma.masked_invalid(ratio)):
            colour = "white" if abs(norm(-np.log(value)) - 0.5) > 0.3 else "black"
            text = typeset_minus(f"{100 * (1 - value):z.{decimals}f}") if value < 10.99 else "≪ 0"
            position = column + 0.5, row + 0.54
            axes.text(*position, text, ha="center", va="center", size=7, color=colour, in_layout=False)
        axes.set_xticks(np.arange(len(hours)) + 0.5, [f"{h:g}" for h in hours])
        labels = [escape_label(label) * (index % column_count == 0) for label, *_ in models]
        axes.set_yticks(np.arange(len(models)) + 0.5, labels)
        axes.set(title=escape_label(variable), ylim=(len(models), 0))
        axes.set_xlabel("Lead (h)" * (index >= len(ratios) - column_count))
        axes.grid(False)
    label = f"RMSE gain over {escape_label(name)} (%)"
    bar = figure.colorbar(mesh, ax=figure.axes, location="top", shrink=0.6, aspect=40, label=label)
    ticks: dict[float, str] = {}
    for gain, position in zip(TICKS, -np.log(1 - np.array(TICKS) / 100)):
        if 0 <= norm(position) <= 1 and all(abs(norm(position) - norm(other)) > 0.08 for other in ticks):
            ticks[position] = typeset_minus(f"{gain}")
    bar.set_ticks(list(ticks), labels=list(ticks.values()))
    bar.ax.xaxis.set_minor_locator(NullLocator())
    note = "Half the error is as blue as twice the error is red."
    note += " † Published scores." * bool(rivals)
    note += " An empty cell has no score." * bool(np.isnan(ratios).any())
    add_footnote(figure, results, note)
    return figure
