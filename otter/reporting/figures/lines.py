"""The curves by lead of systems and rivals, and their gains over a reference."""

from dataclasses import dataclass, field, replace

import numpy as np
from matplotlib.axes import Axes

from otter.reporting.figures.style import Style, cycle_model_styles, cycle_rival_styles, draw_curve
from otter.reporting.figures.text import escape_label
from otter.reporting.gains import Curves, select_cells, summarise_gain
from otter.reporting.results import Results
from otter.reporting.system import Scores
from otter.reporting.tables.formats import Row


@dataclass(frozen=True)
class Line:
    label: str
    curves: Curves
    style: Style
    system: Scores | None = None  # None: published scores
    columns: Row = field(default_factory=dict)  # that identify it in a CSV file

    def select_leads(self, step_hours: float = 0, last_hours: float = np.inf) -> "Line":
        """Return this line at the multiples of `step_hours` up to `last_hours`."""
        return replace(
            self, curves={c: self.curves[c] for c in select_cells(self.curves, (1, last_hours), step_hours)}
        )

    def build_rows(self, **columns: str) -> list[Row]:
        """Return a CSV row for each variable and lead, with `columns` before the value."""
        return [
            self.columns
            | {"variable": variable, "lead_hours": hours, **columns}
            | {key.replace("gain", "value"): value for key, value in summarise_gain(values).items()}
            for (variable, hours), values in sorted(self.curves.items())
        ]


def collect_lines(results: Results, metric: str) -> list[Line]:
    """Return the selected systems and the reference, then the rivals or, without rivals, the baselines."""
    rivals = results.select_rivals(metric)
    others = [s for s in results.systems.values() if s not in results.selected and s.has_metric(metric)]
    models = [*results.selected, *(system for system in others if not system.is_baseline)]
    baselines = [s for s in others if s.is_baseline and (not rivals or s is results.named_reference)]
    styles, dashes = cycle_model_styles(), cycle_rival_styles()
    return [
        *(Line(escape_label(s.label), s.compute_curves(metric), next(styles), s) for s in models),
        *(Line(s.label, s.compute_curves(metric), next(dashes), s) for s in baselines),
        *(Line(f"{label} (published)", curves, next(dashes)) for label, curves in rivals.items()),
    ]


def draw_line(axes: Axes, line: Line, variable: str, last_hours: float = np.inf) -> None:
    """Draw the curve of `variable`, and a band for its 95 % interval if it has bootstrap replicates."""
    if not (hours := sorted(h for name, h in line.curves if name == variable and h <= last_hours)):
        return
    values = np.array([line.curves[variable, h] for h in hours])
    draw_curve(axes, hours, values[:, 0], label=line.label, gid=line.label, **line.style)
    if values.shape[1] > 1:
        band = np.percentile(values[:, 1:], [2.5, 97.5], axis=1)
        axes.fill_between(hours, *band, color=line.style["color"], alpha=0.15, linewidth=0, zorder=1.5)
