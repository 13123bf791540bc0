"""Build a table or figure, and write it to a directory in all its formats."""

import textwrap
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from otter.core.jobs import DrawJob
from otter.reporting.catalogue import TABLES
from otter.reporting.figures.chart import Chart
from otter.reporting.paper_items import PAPER_ITEMS
from otter.reporting.results import Results, describe_kept_edits
from otter.reporting.tables.formats import FORMATTERS, Row, Table, format_csv, format_html_body
from otter.runtime.checksums import write_artifact
from otter.runtime.files import write_record
from otter.runtime.provenance import collect_provenance


def _build_constants(job: DrawJob) -> Row:
    return {"kept_edits": "; ".join(job.kept_files)} if job.kept_files else {}


def draw(job: DrawJob) -> Any:
    """Return the `Table` or matplotlib `Figure` of `job`, or a `Chart` if it is a figure with a CSV file."""
    is_verdict_table = job.function == TABLES["reproduction"].function  # it may have no systems
    takes_results = job.systems and not job.task and not is_verdict_table
    output = resolve_name(f"otter.reporting.{job.function}")(Results(job) if takes_results else job)
    if isinstance(output, Chart):
        return output if job.name in PAPER_ITEMS else output.figure
    # A figure's footnote already discloses the kept edits.
    if isinstance(output, Table) and job.kept_files:
        notes = [*output.notes, describe_kept_edits(job)]
        return replace(output, notes=notes, constants=_build_constants(job))
    return output


def write_output(job: DrawJob, output_directory: Path) -> None:
    output = draw(job)
    with write_artifact(output_directory) as directory:
        # The job names the score directories, which hold the provenance of the scores and of their runs.
        write_record(directory / "provenance.json", 1, collect_provenance() | {"settings": job.to_dict()})
        if isinstance(output, Chart):
            text = format_csv(Table(job.name, output.rows, {}, [], constants=_build_constants(job)))
            (directory / f"{job.name}.csv").write_text(text, encoding="utf-8")
            output = output.figure
        if isinstance(output, Table):
            texts = {suffix: formatter(output) for suffix, formatter in FORMATTERS.items()}
            # The first page of Snakemake's report is reStructuredText.
            texts["rst"] = ".. raw:: html\n\n" + textwrap.indent(format_html_body(output), "   ") + "\n"
            for suffix, text in texts.items():
                (directory / f"{job.name}.{suffix}").write_text(text, encoding="utf-8")
        else:
            output.savefig(directory / f"{job.name}.png")
            output.set_layout_engine("none")
            # Without a date, the same scores give the same bytes.
            output.savefig(directory / f"{job.name}.pdf", metadata={"CreationDate": None})
