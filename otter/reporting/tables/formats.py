"""Format a table as CSV, Markdown, LaTeX, HTML or plain text, escaping user-defined labels in each.

pandas' Styler writes no Markdown, and escapes neither a `[` that opens a LaTeX row nor the braces that
Snakemake's report would evaluate.
"""

import csv
import html
import io
import itertools
import math
import re
import string
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Row = dict[str, Any]
# A format string over a row's keys, or several, of which the first with no missing value is used.
Pattern = str | tuple[str, ...]
LATEX_PAGE_ROWS = 50  # a longer table continues in further floats
INTERVAL = "{gain_low:z.2f} to {gain_high:z.2f}"
LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"} | {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\ or \midrule it would open an optional argument
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
CSS = (
    ".otter{font:14px sans-serif;margin:1em}.otter h2{font-size:1.4em;font-weight:bold}"
    ".otter table{border-collapse:collapse}"
    ".otter td,.otter th{padding:.25em .6em;border-bottom:1px solid #ccc;text-align:left}"
    ".otter .number{text-align:right;white-space:nowrap}.otter p{margin:.5em 0}"
    ".otter .summary{font-size:1.2em;font-weight:bold}.otter summary{margin:.8em 0;cursor:pointer}"
    ".otter .held{background:#cfe6f5}.otter .not-held{background:#f8d9bd;font-weight:bold;white-space:nowrap}"
    # The first page of Snakemake's report is narrow, and centres tall content so that its top is cut off.
    ".prose:has(.otter){max-width:none;width:calc(100vw - 22rem)}"
    ".h-screen:has(.otter){align-items:flex-start;justify-content:flex-start}"
)


@dataclass(frozen=True)
class CollapsedRows:
    """Rows of a table that are hidden until the reader expands `heading`. LaTeX omits the rows."""

    heading: str
    rows: list[Row]


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]  # the CSV file has all their keys
    columns: Mapping[str, Pattern]  # the columns of the other formats, by heading
    notes: list[str]
    summary: str = ""  # precedes the table
    collapsed: CollapsedRows | None = None
    constants: Row = field(default_factory=dict)  # final CSV columns, with the same value in every row
    is_grouped: bool = False  # whether the first column is shown only where its value changes

    def split_sections(self) -> list[tuple[str, "Table"]]:
        """Return the visible rows with the heading "", then the collapsed rows. Omit an empty section."""
        hidden = self.collapsed or CollapsedRows("", [])
        hidden_ids = {id(row) for row in hidden.rows}
        sections = (
            ("", [row for row in self.rows if id(row) not in hidden_ids]),
            (hidden.heading, hidden.rows),
        )
        return [(heading, replace(self, rows=rows, collapsed=None)) for heading, rows in sections if rows]

    def format_cells(self) -> tuple[list[str], list[bool], list[list[str]]]:
        """Return the headings, whether each column is numeric, and the rows. Omit empty columns."""
        non_empty = {
            heading: (":" in "".join(pattern), cells)
            for heading, pattern in self.columns.items()
            if any(cells := [_format_cell(pattern, row) for row in self.rows])
        }
        numeric, columns = zip(*non_empty.values())
        rows = [list(row) for row in zip(*columns)]
        for row, previous_group in zip(rows[1:] if self.is_grouped else (), columns[0]):
            row[0] = "" if row[0] == previous_group else row[0]
        return list(non_empty), list(numeric), rows


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        """Support the conversions `!u`, to upper case, and `!w`, from `figure_4` to "Figure 4"."""
        if conversion == "w":
            return value.replace("_", " ").capitalize()
        return value.upper() if conversion == "u" else super().convert_field(value, conversion)


def _format_cell(pattern: Pattern, row: Row) -> str:
    if not isinstance(pattern, str):
        return next(filter(None, (_format_cell(alternative, row) for alternative in pattern)), "")
    values = [row.get(name) for _, name, _, _ in string.Formatter().parse(pattern) if name]
    if None in values:
        return ""
    if any(isinstance(value, float) and not math.isfinite(value) for value in values):
        return "not finite"
    return " ".join(_Formatter().vformat(pattern, (), row).split())


def format_csv(table: Table) -> str:
    def format_value(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            return f"'{value}"  # a spreadsheet would run it as a formula
        return f"{value:.8g}" if isinstance(value, float) else value

    text = io.StringIO()
    keys = [*dict.fromkeys(key for row in table.rows for key in row), *table.constants]
    writer = csv.DictWriter(text, keys, lineterminator="\n")
    writer.writeheader()
    writer.writerows({k: format_value(v) for k, v in (row | table.constants).items()} for row in table.rows)
    return text.getvalue()


def format_markdown(table: Table) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", text)

    blocks = [f"# {escape_text(table.title)}", table.summary and f"**{escape_text(table.summary)}**"]
    for heading, section in table.split_sections():
        headings, numeric, rows = section.format_cells()
        lines = [map(escape_text, headings), ("---:" if number else "---" for number in numeric)]
        body = "\n".join(
            f"| {' | '.join(line)} |" for line in (*lines, *(map(escape_text, row) for row in rows))
        )
        opening = f"<details><summary>{html.escape(heading, quote=False)}</summary>"
        blocks += [opening, body, "</details>"] if heading else [body]
    return "\n\n".join(filter(None, [*blocks, *map(escape_text, table.notes)])) + "\n"


def format_latex(table: Table) -> str:
    def escape_text(text: str) -> str:
        return text.translate(str.maketrans(LATEX_ESCAPES))

    def stack_heading(heading: str) -> str:
        lines = map(escape_text, textwrap.wrap(heading, 14, break_long_words=False))
        return r"\shortstack{" + r"\\".join(lines) + "}"

    def format_tabular(headings: list[str], numeric: list[bool], rows: Iterable[list[str]]) -> list[str]:
        return [
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join('r' if number else 'l' for number in numeric)}}}",
            r"\toprule",
            " & ".join(map(stack_heading, headings)) + r" \\",
            r"\midrule",
            *(" & ".join(map(escape_text, row)) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}}",
        ]

    sections = table.split_sections()
    caption = [table.title + ".", table.summary, *(heading for heading, _ in sections), *table.notes]
    tabulars = []
    for headings, numeric, rows in (section.format_cells() for heading, section in sections if not heading):
        tabulars += [
            format_tabular(headings, numeric, page) for page in itertools.batched(rows, LATEX_PAGE_ROWS)
        ]
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_text(' '.join(filter(None, caption)))}}}",
        *next(iter(tabulars), ()),
        r"\end{table}",
    ]
    for tabular in tabulars[1:]:
        lines += [r"\clearpage", r"\begin{table}", r"\centering", *tabular, r"\end{table}"]
    return "\n".join(lines) + "\n"


def format_html_body(table: Table) -> str:
    """Return `table` as HTML. Braces are escaped, since Snakemake's report renders it as a Jinja template."""

    def format_tag(name: str, text: str, css_class: str = "") -> str:
        escaped = html.escape(" ".join(text.split())).replace("{", "&#123;")
        attribute = f' class="{css_class}"' if css_class else ""
        return f"<{name}{attribute}>{escaped}</{name}>"

    def format_row(name: str, cells: list[str], numeric: list[bool]) -> str:
        verdicts = {"held": "held", "not held": "not-held"}
        classes = ("number" if number else verdicts.get(cell, "") for cell, number in zip(cells, numeric))
        return f"<tr>{''.join(format_tag(name, *pair) for pair in zip(cells, classes))}</tr>\n"

    blocks = [format_tag("h2", table.title), table.summary and format_tag("p", table.summary, "summary")]
    blocks += [format_tag("p", note) for note in table.notes]
    for heading, section in table.split_sections():
        headings, numeric, rows = section.format_cells()
        body = format_row("th", headings, [False] * len(headings)) + "".join(
            format_row("td", r, numeric) for r in rows
        )
        body = f"<table>\n{body}</table>"
        blocks.append(f"<details>{format_tag('summary', heading)}{body}</details>" if heading else body)
    return f'<div class="otter"><style>{CSS}</style>' + "\n".join(filter(None, blocks)) + "</div>"


def format_html(table: Table) -> str:
    head = f'<!doctype html>\n<meta charset="utf-8">\n<title>{html.escape(table.title)}</title>'
    return f"{head}\n{format_html_body(table)}\n"


def format_text(table: Table) -> str:
    """Return `table` transposed, for a terminal."""
    headings, _, rows = table.format_cells()
    width = max(map(len, headings))
    lines = ["  ".join([heading.ljust(width), *cells]).rstrip() for heading, *cells in zip(headings, *rows)]
    return "\n".join([*lines, "", *(textwrap.fill(note, 100) for note in table.notes)])


FORMATTERS = {"csv": format_csv, "md": format_markdown, "tex": format_latex, "html": format_html}
