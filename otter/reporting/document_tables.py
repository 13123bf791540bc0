"""Read a table's cells from its HTML file, and fit its columns to a page of reproduction.pdf.

Typst shares a narrow page equally among wide columns, even if their words then overlap.
"""

import math
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font, LoadFlags

Content = dict[str, Any]  # a part of content.json, which the template reads
FONT_DIRECTORY = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
# In points, as in the template: the text's width on A4, and the padding of a cell with some slack.
PORTRAIT_WIDTH, LANDSCAPE_WIDTH, CELL_PADDING, FONT_SIZE = 504, 751, 7, 7
MAX_WORD_LENGTH = 27  # the template breaks longer words anywhere


@cache
def load_font(bold: bool = False) -> FT2Font:
    return FT2Font(str(FONT_DIRECTORY / f"DejaVuSans{'-Bold' * bold}.ttf"))


@cache
def _measure_character(character: str, bold: bool) -> float:
    """Return the width in points at FONT_SIZE. A character of a fallback font is assumed to be square."""
    font = load_font(bold)
    if not (index := font.get_char_index(ord(character))):
        return FONT_SIZE
    font.set_size(FONT_SIZE, 72)
    return font.load_glyph(index, LoadFlags.NO_HINTING).linearHoriAdvance / 2**16


def _measure_text(text: str, bold: bool = False) -> float:
    return sum(_measure_character(character, bold) for character in text)


def _measure_column(heading: str, cells: tuple[str, ...]) -> tuple[float, float, float]:
    """Return the minimum width, the width that breaks no text, and the mean width of `cells`."""
    is_short = max(map(len, cells)) <= MAX_WORD_LENGTH  # such as numbers or intervals, which stay whole
    words = {word for cell in cells for word in ([cell] if is_short else cell.split())}
    word_widths = [_measure_text(word[:MAX_WORD_LENGTH]) for word in words]
    minimum = max([*word_widths, *(_measure_text(word, bold=True) for word in heading.split())])
    widths = list(map(_measure_text, cells))
    return minimum, max(_measure_text(heading, bold=True), *widths), sum(widths) / len(widths)


def fit_table(
    headings: list[str], numeric: list[bool], rows: list[list[str]], allow_landscape: bool = True
) -> Content:
    """Return the table with its font size and column widths. Columns with more text get more spare width."""
    widths, max_widths, means = np.array(list(map(_measure_column, headings, zip(*rows)))).T
    padding = CELL_PADDING * len(headings)
    is_landscape = allow_landscape and bool(np.maximum(widths, means).sum() + padding > PORTRAIT_WIDTH)
    available = (LANDSCAPE_WIDTH if is_landscape else PORTRAIT_WIDTH) - padding
    for _ in range(math.floor(available - widths.sum())):
        if (widths >= max_widths).all():
            break
        widths[np.argmax((widths < max_widths) * (means + 0.2 * max_widths) / widths)] += 1
    scale = min(1, available / widths.sum())
    return {"headings": headings, "numeric": numeric, "rows": rows, "is_landscape": is_landscape} | {
        "font_size": FONT_SIZE * scale,
        "widths": (widths * scale + CELL_PADDING).tolist(),
    }


class TableReader(HTMLParser):
    """The cells and notes of a table's HTML file. Its CSV file has neither headings nor rounded values."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.notes: list[str] = []
        self._tables: list[tuple[list[list[str]], list[bool]]] = []  # the rows, and which cells are numeric
        self._texts: list[str] | None = None  # the list whose last text is being read
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table":
            self._tables.append(([], []))
        elif tag == "tr":
            self._tables[-1][0].append([])
        elif tag in ("th", "td"):
            self._texts = self._tables[-1][0][-1]
            self._tables[-1][1].append(("class", "number") in attrs)
        elif tag in ("p", "summary"):
            self._texts = self.notes
        if self._texts is not None:
            self._texts.append("")

    def handle_endtag(self, tag: str) -> None:
        self._texts = None

    def handle_data(self, data: str) -> None:
        if self._texts is not None:
            self._texts[-1] += data

    def fit_tables(self) -> list[Content]:
        return [fit_table(header, numeric[-len(header) :], rows) for (header, *rows), numeric in self._tables]
