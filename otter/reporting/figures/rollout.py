"""Truth, forecast and error along a rollout, for a task other than the weather."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.image import AxesImage

from otter.config.tasks import WINDOWS
from otter.core.jobs import DrawJob
from otter.reporting.figures.chart import RUN, Chart
from otter.reporting.figures.layout import add_footnote, create_figure, set_log_ticks
from otter.reporting.figures.style import DARK, Style, cycle_model_styles, cycle_rival_styles, draw_curve
from otter.reporting.figures.text import escape_label
from otter.reporting.results import describe_recipes
from otter.reporting.tables.vrmse import TaskScores


def _draw_field(axes: Axes, field: np.ndarray, **scale: Any) -> AxesImage:
    axes.set(xticks=[], yticks=[])
    return axes.imshow(field.T, origin="lower", **scale)


def _compute_scale(fields: np.ndarray) -> Style:
    limit = np.percentile(np.abs(np.nan_to_num(fields, posinf=0, neginf=0)), 99.5) or 1
    return {"cmap": sns.color_palette("vlag", as_cmap=True), "vmin": -limit, "vmax": limit}


def _format_name(name: str) -> str:
    return escape_label(name.replace("_", " "))


def _draw_channel(
    figure: Figure, region: SubplotSpec, fields: np.ndarray, steps: Sequence[int], label: str, channel: str
) -> None:
    """Draw `fields` (step, forecast or truth, H, W) in three rows: truth, the forecast `label`, and error."""
    grid = region.subgridspec(
        3, len(steps) + 1, width_ratios=[1] * len(steps) + [0.09], wspace=0.05, hspace=0.05
    )
    forecast, truth = fields.swapaxes(0, 1)
    error = forecast - truth
    scales = [_compute_scale(truth)] * 2 + [_compute_scale(error)]
    images = {}
    for row, (name, maps) in enumerate((("Truth", truth), (label, forecast), ("Error", error))):
        for column, (step, field) in enumerate(zip(steps, maps)):
            axes = figure.add_subplot(grid[row, column])
            images[row] = _draw_field(axes, field, **scales[row])
            axes.set_ylabel(name * (column == 0))
            axes.set_title(f"Step {step}" * (row == 0), y=1, pad=3)
    figure.colorbar(images[0], figure.add_subplot(grid[:2, -1]), label=_format_name(channel), extend="both")
    figure.colorbar(images[2], figure.add_subplot(grid[2, -1]), extend="both")


def _read_trajectory(scores: TaskScores) -> tuple[np.ndarray, list[int], int]:
    """Return the fields (step, forecast or truth, C, H, W), their steps, and the first predicted frame."""
    if (path := scores.directory / "trajectory.npz").exists():
        with np.load(path) as arrays:
            return arrays["fields"], arrays["steps"].tolist(), int(arrays["first_frame"])
    with np.load(scores.directory / "maps.npz") as arrays:  # The Well's protocol stores only channel 0
        return arrays["fields"][:, :, None], arrays["steps"].tolist(), scores.record["history"]


def draw_trajectory(job: DrawJob) -> Chart:
    """Draw each channel of the first system along the first test trajectory. The rows summarise each map."""
    scores = TaskScores(job, next(iter(job.selected or job.task_systems)))
    fields, steps, first_frame = _read_trajectory(scores)
    channels = scores.record["channels"][: fields.shape[2]]
    # Constrained layout would take most of the time, so positions are computed in inches.
    panel_size, title_size = 0.84, 0.28
    figure = create_figure(1)
    figure.set_layout_engine("none")
    note = f"{scores.label} on the first test trajectory. Step 1 is frame {first_frame}."
    add_footnote(figure, scores, f"{note} Error: forecast minus truth.{describe_recipes([scores])}")
    footnote_size = 0.2 + 0.12 * len(figure.get_supxlabel().splitlines())
    figure.set_figheight(height := footnote_size + len(channels) * (3 * panel_size + title_size))
    margin = (1 - panel_size * (len(steps) + 0.14) / figure.get_figwidth()) / 2
    bounds: dict[str, Any] = {
        "left": margin,
        "right": 1 - margin,
        "bottom": footnote_size / height,
        "top": 1 - title_size / height,
    }
    grid = figure.add_gridspec(len(channels), hspace=title_size / (3 * panel_size), **bounds)
    for index, channel in enumerate(channels):
        _draw_channel(figure, grid[index], fields[:, :, index], steps, "Forecast", channel)
    rows = [
        {"system": scores.name, "source": RUN, "simulated": scores.simulated, "variable": channel}
        | {"step": step, "frame": first_frame + step - 1, "truth_std": float(truth.std(dtype=float))}
        | {"rmse": float(np.sqrt(np.square(forecast - truth, dtype=float).mean()))}
        for index, channel in enumerate(channels)
        for step, (forecast, truth) in zip(steps, fields[:, :, index])
    ]
    return Chart(figure, rows)


def draw_rollout(job: DrawJob) -> Figure:
    """Draw maps of the first system on the first test trajectory, and curves over all trajectories."""
    systems = [TaskScores(job, name) for name in job.task_systems]
    primary, figure = systems[0], create_figure(7.6)
    with np.load(primary.directory / "maps.npz") as arrays:
        fields, steps, static = arrays["fields"], arrays["steps"], arrays["static"]
    grid = figure.add_gridspec(2, height_ratios=(3, 1.15))
    _draw_channel(figure, grid[0], fields, steps, escape_label(primary.label), primary.record["channels"][0])
    widths = [1] * len(static) + [2.4]
    lower = grid[1].subgridspec(1, len(widths), width_ratios=widths).subplots(squeeze=False)
    for axes, field, name in zip(lower[0], static, primary.record["statics"]):
        figure.colorbar(_draw_field(axes, field, cmap="viridis"), ax=axes, aspect=12, pad=0.03)
        axes.set(title=_format_name(name), xlabel="x", ylabel="y")
    _draw_curves(lower[0, -1], systems)
    note = "The maps show the first test trajectory. Error: forecast minus truth. Shaded: The Well's windows."
    add_footnote(figure, primary, note + describe_recipes(systems))
    return figure


def _draw_curves(axes: Axes, systems: list[TaskScores]) -> None:
    model_styles, baseline_styles = cycle_model_styles(), cycle_rival_styles()
    steps = np.arange(systems[0].rollout.shape[1]) + 1
    for system in systems:
        style = next(model_styles if system.cost.runs else baseline_styles)
        draw_curve(axes, steps, system.rollout.mean(0), label=escape_label(system.label), **style)
    for first, last in WINDOWS:
        axes.axvspan(first - 0.3, last + 0.3, color=DARK, alpha=0.06, linewidth=0)
    axes.set(xlabel="Step", ylabel="VRMSE", yscale="log", xlim=(0.5, steps[-1] + 0.5))
    set_log_ticks(axes.yaxis)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, borderaxespad=0)
