"""The theme, colours and line styles of all figures. Lines differ in more than colour."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

DPI = 200
BLUE, ORANGE, GREEN, RED, PINK, BROWN, _, GREY, _, SKY = sns.color_palette("colorblind")
DARK = "#333333"
RUST = "#9c3d00"  # RED, dark enough for small text
Style = dict[str, Any]  # keyword arguments of a matplotlib artist


def apply_theme() -> None:
    rc: Style = {"axes.labelsize": 8, "axes.titlesize": 8.5, "legend.fontsize": 7.5, "font.size": 8}
    rc |= {"xtick.labelsize": 7, "ytick.labelsize": 7, "xtick.major.pad": 1, "ytick.major.pad": 1}
    rc |= {"grid.color": ".92", "lines.markersize": 3.5, "lines.markeredgewidth": 1}
    rc |= {"savefig.dpi": DPI, "pdf.fonttype": 42}  # journals reject Type 3 fonts
    sns.set_theme("paper", "whitegrid", "colorblind", font="DejaVu Sans", rc=rc)


def cycle_model_styles() -> Iterator[Style]:
    """Yield styles with staggered markers, so that overlapping curves stay visible."""
    colours = itertools.cycle((BLUE, RED, GREEN, PINK, ORANGE, SKY, BROWN))
    for index, (colour, marker) in enumerate(zip(colours, itertools.cycle("osD^vP"))):
        yield {"color": colour, "marker": marker, "markevery": (0.07 * index % 0.25, 0.25), "zorder": 3}


def cycle_rival_styles() -> Iterator[Style]:
    """Yield styles for rivals and baselines: thin, dashed and without markers."""
    dashes = ("--", ":", "-.", (0, (6, 1)), (0, (3, 1, 1, 1, 1, 1)))
    for colour, dash in zip(itertools.cycle((DARK, GREY, BROWN, SKY)), itertools.cycle(dashes)):
        yield {"color": colour, "linestyle": dash, "linewidth": 1}


def draw_curve(axes: Axes, x: ArrayLike, y: ArrayLike, **style: Any) -> None:
    # Matplotlib cannot space markers along a line without a finite point, such as a diverged model's.
    style |= {} if np.isfinite(np.asarray(y)).any() else {"markevery": None}
    axes.plot(x, y, **style)
