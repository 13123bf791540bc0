"""Test error against training FLOPs and against parameter count."""

from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from otter.config.sweeps import format_value
from otter.reporting.cost import choose_flop_unit
from otter.reporting.figures.labels import Point
from otter.reporting.figures.layout import create_figure
from otter.reporting.figures.scatter import draw_point, finalise_scatter, find_frontier, set_log_axis
from otter.reporting.figures.style import DARK, GREY, Style, cycle_model_styles
from otter.reporting.figures.text import escape_label
from otter.reporting.gains import summarise_gain
from otter.reporting.results import Results
from otter.reporting.system import Scores
from otter.reporting.tables.sweeps import find_best_trial

MAX_LABELLED_TRIALS = 9  # with more trials, only those on a frontier are labelled
RING_STYLE: Style = {
    "marker": "o",
    "markersize": 10,
    "linestyle": "",
    "mfc": "none",
    "mew": 0.7,
    "color": DARK,
}


def _iterate_groups(results: Results) -> Iterator[tuple[str, dict[Scores, str]]]:
    """Yield a legend label and the point labels for each sweep, and for each system outside the sweeps."""
    for row, trials in results.job.sweeps.items():
        keys = [key.rpartition(".")[2].replace("_", " ") for key in next(iter(trials.values()))]
        names = {results.systems[n]: " / ".join(map(format_value, v.values())) for n, v in trials.items()}
        yield f"{results.get_label(row)}: {' / '.join(keys)}", names
    for system in results.selected:
        if not any(system.name in trials for trials in results.job.sweeps.values()):
            yield system.label, {system: ""}


def draw_scaling(results: Results) -> Figure:
    figure, reference = create_figure(4.4), results.get_nearest_reference("rmse")
    by_flops, by_size = figure.subplots(1, 2, sharey=True)
    size, unit = choose_flop_unit(max(system.cost.flops or 0 for system in results.selected))
    gains = {system: results.compute_day_gain("rmse", system, reference) for system in results.selected}
    errors = {s: summarise_gain(None if gain is None else 100 - gain) for s, gain in gains.items()}
    best_trials = {find_best_trial(results, row) for row in results.job.sweeps}
    label_all = sum(map(len, results.job.sweeps.values())) <= MAX_LABELLED_TRIALS
    points: dict[Axes, list[Point]] = {by_flops: [], by_size: []}
    for (label, names), line in zip(_iterate_groups(results), cycle_model_styles()):
        style = {"color": line["color"], "marker": line["marker"], "markersize": 4.5}
        for axes, panel in points.items():
            group = []
            for system, name in names.items():
                flops, parameters = system.cost.flops, system.cost.parameter_count
                if x := (flops and flops / size if axes is by_flops else parameters and parameters / 1e6):
                    group.append(draw_point(axes, name, x, errors[system], escape_label(label), style))
                    if system.name in best_trials:
                        axes.plot(x, group[-1].y, label="Chosen on validation data", **RING_STYLE)
                elif (error := errors[system]["gain"]) is not None:
                    dashed: Style = line | {"linestyle": "--", "linewidth": 1, "markevery": None}
                    axes.axhline(error, label=f"{escape_label(label)} (cost or size not known)", **dashed)
            frontier = find_frontier(group, sign=-1)
            xs, ys = [p.x for p in frontier], [p.y for p in frontier]
            axes.plot(xs, ys, color=style["color"], linewidth=1, zorder=2)
            panel += [Point(p.label * (label_all or p in frontier), p.x, p.y, DARK) for p in group]
    for axes, panel in points.items():
        set_log_axis(axes, panel, 2.5 if best_trials else 1.6)
        if reference in results.selected:
            axes.axhline(100, color=GREY, linewidth=0.9, zorder=1)
    name = escape_label(results.name_reference("rmse", reference))
    by_flops.set_xlabel(f"Training cost ({unit})")
    by_flops.set_ylabel(f"Test RMSE at {results.day_lead_hours:g} h (% of {name})")
    by_size.set(xlabel="Parameters (millions)")
    note = "Mean over the headline variables; lower is better. A model's cost includes its parents'."
    note += " A line joins the candidates that no smaller one of their sweep beats." * bool(best_trials)
    return finalise_scatter(figure, results, points, note)
