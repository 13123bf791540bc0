"""The diagram of a network, from its settings. Coordinates are in inches, from the top left corner."""

# ruff: noqa: RUF001
import textwrap
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from otter.config.run import ModelSettings
from otter.core.jobs import DrawJob
from otter.reporting.figures.layout import WIDTH_INCHES, create_figure
from otter.reporting.figures.style import DARK
from otter.reporting.figures.text import escape_label

Point = tuple[float, float]
DATA, EMBEDDING, UNIT, RESAMPLING, NORM, ATTENTION, FFN = (
    *("#f2f2f2", "#d9d4ec", "#fbe3bd", "#cfe6f5"),
    *("#fdf6cf", "#f3d0e4", "#cdebdd"),
)
ENCODER_X, DECODER_X, COLUMN_WIDTH, UNIT_X = 1.0, 3.25, 1.75, 5.25
LINE_HEIGHT, GAP, SUM_RADIUS = 0.125, 0.16, 0.06


class Box(NamedTuple):
    x: float  # of its centre
    top: float
    bottom: float
    width: float

    @property
    def y(self) -> float:
        return (self.top + self.bottom) / 2

    def get_side(self, direction: int) -> Point:
        """Return the middle of the left (-1) or the right (1) side."""
        return self.x + direction * self.width / 2, self.y


def _add_text(axes: Axes, x: float, y: float, text: str, va: str = "center", weight: str = "normal") -> None:
    axes.text(x, y, escape_label(text), ha="center", va=va, size=7, color=DARK, weight=weight)


def _add_box(axes: Axes, x: float, top: float, text: str, colour: str, width: float = COLUMN_WIDTH) -> Box:
    box = Box(x, top, top + LINE_HEIGHT * len(text.splitlines()) + 0.08, width)
    corner, shape = (x - width / 2, top), "round,pad=0,rounding_size=0.04"
    axes.add_patch(FancyBboxPatch(corner, width, box.bottom - top, shape, fc=colour, ec=DARK, lw=0.5))
    _add_text(axes, x, box.y, text)
    return box


def _add_sum(axes: Axes, x: float, y: float) -> Box:
    axes.add_patch(Circle((x, y), SUM_RADIUS, fc="white", ec=DARK, lw=0.5))
    _add_text(axes, x, y, "+")
    return Box(x, y - SUM_RADIUS, y + SUM_RADIUS, 2 * SUM_RADIUS)


def _add_arrow(axes: Axes, *points: Point, dashed: bool = False) -> None:
    style = "--" if dashed else "-"
    axes.add_patch(
        FancyArrowPatch(path=Path(points), arrowstyle="-|>", mutation_scale=6, color=DARK, lw=0.6, ls=style)
    )


def _connect_downwards(axes: Axes, boxes: list[Box]) -> None:
    for upper, lower in pairwise(boxes):
        _add_arrow(axes, (upper.x, upper.bottom), (upper.x, lower.top))


def _describe_inputs(model: ModelSettings) -> str:
    frames = "1 frame" if model.history == 1 else f"{model.history} frames"
    lines = [f"Input: {frames}, in z-scores"]
    lines += ["older ones as differences"] * (model.history_differences and model.history > 1)
    lines += ["divided by their RMS"] * model.reversible_normalisation
    clock = f"{2 * model.time_periods} time features" if model.time_periods else "no time features"
    return "\n".join([*lines, f"static fields, {'solar time' if model.clock == 'solar' else clock}"])


def _describe_position(model: ModelSettings) -> str:
    if model.fourier_position:
        return f"+ Fourier, {model.fourier_position[0]} periods"
    if model.harmonics_degree is None:
        return "no absolute position"
    return f"+ harmonics to degree {model.harmonics_degree}"


def _describe_stage(model: ModelSettings, index: int) -> str:
    divisor = model.patch << min(index, len(model.depths) - 1 - index)
    shape = f"H/{divisor} × W/{divisor}" if divisor > 1 else "H × W"
    return f"Swin unit × {model.depths[index]}\n{shape} × {model.width}"


def _draw_unet(axes: Axes, model: ModelSettings, top: float) -> tuple[list[Box], list[Box], str]:
    """Return the encoder's boxes and the decoder's, each from the top, and a summary of the network."""
    kernel = f"{model.patch + 1} × {model.patch}, stride {model.patch}"
    embedding = f"Patch embedding\n{kernel}\n{_describe_position(model)}"
    encoder = [_add_box(axes, ENCODER_X, top, embedding, EMBEDDING)]
    decoder = [_add_box(axes, DECODER_X, top, f"Transposed convolution\n{kernel}\nto the grid", EMBEDDING)]
    middle_x, last = (ENCODER_X + DECODER_X) / 2, len(model.depths) - 1
    for level in range(last // 2):
        top = encoder[-1].bottom + GAP
        stage = _add_box(axes, ENCODER_X, top, _describe_stage(model, level), UNIT)
        decoder.append(_add_box(axes, DECODER_X, top, _describe_stage(model, last - level), UNIT))
        top = stage.bottom + GAP
        encoder += [stage, _add_box(axes, ENCODER_X, top, "Down: 2 × 2 convolution,\nstride 2", RESAMPLING)]
        decoder.append(_add_box(axes, DECODER_X, top, "Up, concatenation,\n1 × 1 convolution", RESAMPLING))
        corners = (middle_x, stage.y), (middle_x, decoder[-1].y)
        _add_arrow(axes, stage.get_side(1), *corners, decoder[-1].get_side(-1), dashed=True)
    text, width = _describe_stage(model, last // 2), DECODER_X - ENCODER_X + COLUMN_WIDTH
    bottleneck = _add_box(axes, middle_x, encoder[-1].bottom + GAP, text, UNIT, width)
    summary = f"A U-Net of {model.layer_count} layers on an H × W grid."
    return [*encoder, bottleneck._replace(x=ENCODER_X)], [*decoder, bottleneck], summary


def _draw_custom_network(axes: Axes, model: ModelSettings, top: float) -> tuple[list[Box], list[Box], str]:
    assert model.network
    lines = [f"Custom network: {model.network.name}", *(f"{k} = {v}" for k, v in model.options.items())]
    text = "\n".join(textwrap.shorten(line, 60, placeholder=" …") for line in lines[:12])
    width = DECODER_X - ENCODER_X + COLUMN_WIDTH
    box = _add_box(axes, (ENCODER_X + DECODER_X) / 2, top, text + "\n…" * (len(lines) > 12), UNIT, width)
    return [box._replace(x=ENCODER_X)], [box], "Its layers are defined in its Python file."


def _draw_forecaster(axes: Axes, model: ModelSettings) -> tuple[float, str]:
    """Draw one step of a forecast, and return its bottom edge and a summary of the network."""
    inputs = _add_box(axes, ENCODER_X, 0.55, _describe_inputs(model), DATA)
    output = _add_box(axes, DECODER_X, 0.1, "Next frame", DATA)
    total = _add_sum(axes, DECODER_X, inputs.y)
    _add_arrow(axes, inputs.get_side(1), total.get_side(-1), dashed=True)
    _add_text(axes, (inputs.get_side(1)[0] + DECODER_X) / 2, inputs.y - 0.03, "newest frame", "bottom")
    scales = ["× its std"] * model.scaled_output + ["× the RMS"] * model.reversible_normalisation
    increment = _add_box(axes, DECODER_X, inputs.bottom + GAP / 2, " ".join(["Increment", *scales]), DATA)
    draw_network = _draw_custom_network if model.network else _draw_unet
    encoder, decoder, summary = draw_network(axes, model, increment.bottom + GAP)
    _connect_downwards(axes, [inputs, *encoder])
    for upper, lower in pairwise([output, total, increment, *decoder]):
        _add_arrow(axes, (DECODER_X, lower.top), (DECODER_X, upper.bottom))
    return encoder[-1].bottom, summary


def _draw_windows(axes: Axes, model: ModelSettings, y: float, shifted: bool) -> None:
    """Sketch the windows of a grid. The parts of a window that wraps around an edge share a colour."""
    rows, columns = (np.arange(6) + shifted) % 6 // 2, (np.arange(8) + shifted) % 8 // 2
    wraps_rows = (rows == 0)[:, None] * (shifted and model.masked_seams == "none")
    wraps_columns = (columns == 0) * (shifted and model.masked_seams != "all")
    xs, ys = np.linspace(6.15, 6.83, 9), np.linspace(y - 0.255, y + 0.255, 7)
    colours = ListedColormap(["white", "#9ecae9", "#f6c37e", "#a9dcc3"])
    axes.pcolormesh(xs, ys, wraps_rows + 2 * wraps_columns, cmap=colours, vmin=0, vmax=3, lw=0)
    axes.vlines([xs[0], *xs[2 - shifted : -1 : 2], xs[-1]], ys[0], ys[-1], DARK, lw=0.5)
    axes.hlines([ys[0], *ys[2 - shifted : -1 : 2], ys[-1]], xs[0], xs[-1], DARK, lw=0.5)
    size = f"{model.window} × {model.window}" if model.window else "Fitted size"
    edges = {"none": "No mask", "poles": "Poles masked", "all": "Edges masked"}[model.masked_seams]
    _add_text(axes, xs.mean(), ys[-1] + 0.04, edges if shifted else size, "top")


def _draw_unit(axes: Axes, model: ModelSettings) -> float:
    """Draw the two layers of a Swin unit, and return the bottom edge."""
    _add_text(axes, 5.65, 0.22, "One Swin unit", weight="bold")
    norm = f"AdaLN, {model.noise_channels} noise" if model.noise_channels else "LayerNorm"
    ffn = f"{'SwiGLU' if model.ffn == 'swiglu' else 'GELU'}, width {model.hidden_width}"
    heads = f"{model.heads} head{'s' * (model.heads > 1)}{', RoPE' * model.rope}"
    blocks = [(f"Window attention\n{heads}", ATTENTION), (ffn, FFN)]
    blocks += [(f"Shifted attention\n{heads}", ATTENTION), (ffn, FFN)]
    previous = Box(UNIT_X, 0.36, 0.36, 0)
    for index, (text, colour) in enumerate(blocks):
        first = _add_box(axes, UNIT_X, previous.bottom + GAP, norm, NORM, 1.3)
        second = _add_box(axes, UNIT_X, first.bottom, text, colour, 1.3)
        total = _add_sum(axes, UNIT_X, second.bottom + GAP)
        _connect_downwards(axes, [previous, first])
        _connect_downwards(axes, [second, total])
        y, x = previous.bottom + 0.04, UNIT_X - 0.75
        _add_arrow(axes, (UNIT_X, y), (x, y), (x, total.y), total.get_side(-1), dashed=True)
        if colour == ATTENTION:
            _draw_windows(axes, model, second.top + 0.06, shifted=index > 0)
        previous = total
    _add_arrow(axes, (UNIT_X, previous.bottom), (UNIT_X, previous.bottom + GAP))
    bottom = previous.bottom + 3 * GAP
    _add_text(axes, 5.65, bottom - GAP, f"Dropout {model.dropout:g}, DropPath {model.drop_path:g}")
    shape = "round,pad=0,rounding_size=0.08"
    axes.add_patch(FancyBboxPatch((4.36, 0.1), 2.58, bottom - 0.1, shape, fc=UNIT, alpha=0.3, lw=0, zorder=0))
    return bottom


def draw_architecture(job: DrawJob) -> Figure:
    model, figure = job.model, create_figure(1)
    assert model
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    bottom, summary = _draw_forecaster(axes, model)
    bottom = max(bottom, 0 if model.network else _draw_unit(axes, model))
    note = f"This run: preset {job.preset}. {summary} Dashed: residual and skip connections."
    left = (ENCODER_X + DECODER_X - WIDTH_INCHES) / 2 if model.network else 0  # centres the only panel
    _add_text(axes, left + WIDTH_INCHES / 2, bottom + 0.17, note)
    figure.set_figheight(bottom + 0.3)
    axes.set(xlim=(left, left + WIDTH_INCHES), ylim=(bottom + 0.3, 0))
    return figure
