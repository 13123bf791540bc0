"""Read back tables and figures."""

import io
import itertools

import pandas as pd
from matplotlib.text import Annotation, Text

from otter.reporting.draw import draw
from otter.reporting.tables.formats import format_csv


def read_table(job):
    """Return the CSV form of the table of `job`, indexed by its first column."""
    return pd.read_csv(io.StringIO(format_csv(draw(job))), index_col=0)


def get_points(axes, label):
    return [tuple(line.get_xydata()[0].round(2)) for line in axes.lines if line.get_label() == label]


def get_footnote(figure):
    return figure.get_supxlabel().replace("\n", " ")


def draw_checked(job):
    return check_layout(draw(job))


def check_layout(figure):
    """Return `figure`, after asserting that it fits a page with legible, disjoint labels."""
    if figure.get_constrained_layout():  # a scatter plot's layout is already fixed
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    artists = [*figure.legends, *figure.texts]
    for axes in figure.axes:
        artists += [text for text in (axes.title, axes.xaxis.label, axes.yaxis.label) if text.get_text()]
        artists += [text for text in axes.texts if isinstance(text, Annotation)]
    boxes = [(artist, artist.get_window_extent().padded(-0.5)) for artist in artists]
    assert not [(a, b) for (a, one), (b, other) in itertools.combinations(boxes, 2) if one.overlaps(other)]
    assert not [a for a, box in boxes if not all(figure.bbox.contains(*xy) for xy in (box.min, box.max))]
    assert figure.get_figwidth() == 7 and figure.get_figheight() < 9.5
    texts = [text for text in figure.findobj(Text) if text.get_text()]
    assert min(text.get_fontsize() for text in texts) >= 7
    assert not [text for text in texts if "_" in text.get_text() and "$" not in text.get_text()]
    return figure
