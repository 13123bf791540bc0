"""The result of drawing one of the paper's figures."""

from typing import TYPE_CHECKING, NamedTuple

from otter.reporting.tables.formats import Row

if TYPE_CHECKING:  # a table's job imports this module, and matplotlib is slow to import
    from matplotlib.figure import Figure

RUN, PAPER = "run", "paper"  # the values of the column `source`


class Chart(NamedTuple):
    figure: "Figure"
    rows: list[Row]  # the numbers that `figure` plots, each with `source` and `simulated`
