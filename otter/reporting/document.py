"""Typeset reproduction.pdf: a summary, the verdicts, and each of the paper's tables and figures."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import typst

from otter.core.jobs import DocumentItem, DocumentJob, ScoredSystem
from otter.reporting.claims.claim import CONFIRMED, NOT_TESTABLE, REFUTED
from otter.reporting.document_tables import FONT_DIRECTORY, Content, TableReader, fit_table, load_font
from otter.reporting.document_template import TEMPLATE
from otter.reporting.draw import draw
from otter.reporting.paper_items import PAPER_ITEMS
from otter.reporting.system import read_score_records
from otter.reporting.tables.formats import Row, Table
from otter.runtime.checksums import verify_checksums, write_artifact
from otter.runtime.errors import OtterError
from otter.runtime.files import write_record
from otter.runtime.provenance import collect_provenance
from otter.runtime.temporary import create_temporary_directory

DOCUMENT_FILE = "reproduction.pdf"


def _group_by_reason(rows: list[Row]) -> Table:
    groups = []
    for reason, count in Counter(row["reason"] for row in rows).most_common():
        items = dict.fromkeys(row["item"] for row in rows if row["reason"] == reason)
        groups.append({"count": count, "reason": reason, "items": ", ".join(map(_format_number, items))})
    return Table("", groups, {"Claims": "{count:d}", "Reason": "{reason}", "In": "{items}"}, [])


def _build_verdict_sections(table: Table) -> list[Content]:
    """List the claims that did not hold, count the untestable ones by reason, and list those that held."""
    sections = []
    columns = {heading: pattern for heading, pattern in table.columns.items() if pattern != "{verdict}"}
    for verdict in (REFUTED, NOT_TESTABLE, CONFIRMED):
        if rows := [row for row in table.rows if row["verdict"] == verdict]:
            section = _group_by_reason(rows) if verdict == NOT_TESTABLE else Table("", rows, columns, [])
            title = f"{verdict.capitalize()} ({len(rows)})"
            sections.append({"title": title} | fit_table(*section.format_cells(), allow_landscape=False))
    return sections


def _format_number(name: str) -> str:
    """Return "Figure 4" for "figure_4"."""
    return name.replace("_", " ").capitalize()


def _build_item(item: DocumentItem, verdicts: list[Row], root: Path) -> Content:
    """Return the content of `item`. A figure is copied to `root`, outside which Typst reads nothing."""
    counts = Counter(row["verdict"] for row in verdicts if row["item"] == item.name)
    totals = [f"{counts[verdict]} {verdict}" for verdict in (REFUTED, CONFIRMED) if counts[verdict]]
    content: Content = item.model_dump(exclude={"directory"}) | {
        "number": _format_number(item.name),
        "status": "included" if item.directory else "missing",
        "claims": ", ".join(totals),
        "has_failed": bool(counts[REFUTED]),
    }
    if not item.directory:
        return content
    verify_checksums(item.directory)
    if (path := item.directory / f"{item.name}.pdf").exists():
        shutil.copyfile(path, root / path.name)
        return content | {"figure": path.name}
    if not (path := path.with_suffix(".html")).exists():
        raise OtterError(f"{item.directory} has no {item.name}.pdf or .html. Delete it, and run again.")
    reader = TableReader(path)
    return content | {"tables": reader.fit_tables(), "notes": reader.notes}


def _shows_simulated_maps(item: DocumentItem) -> bool:
    """Return True if `item` has maps of simulated data. They can exist before any system is scored."""
    if not item.directory or PAPER_ITEMS[item.name].case is None:
        return False
    with (item.directory / f"{item.name}.csv").open(newline="", encoding="utf-8") as stream:
        return next(csv.DictReader(stream))["simulated"] == "True"


def _has_simulated_scores(systems: dict[str, ScoredSystem]) -> bool:
    """The systems of one task share their data, so only the first is read."""
    return bool(systems) and bool(read_score_records(next(iter(systems.values())))[0]["simulated"])


def _describe_simulation(job: DocumentJob) -> str:
    """Return the warning that names the tasks whose data is simulated, or ""."""
    is_simulated = {
        "weather": _has_simulated_scores(job.verdicts.systems) or any(map(_shows_simulated_maps, job.items)),
        "acoustic": _has_simulated_scores(job.verdicts.task_systems),
    }
    names = " and ".join(filter(is_simulated.get, is_simulated))
    return names and f"SIMULATED DATA. This run's {names} results say nothing about the paper's."


def _build_content(job: DocumentJob, root: Path) -> Content:
    table = draw(job.verdicts)
    counts, drawn_count = (
        Counter(row["verdict"] for row in table.rows),
        sum(bool(i.directory) for i in job.items),
    )
    return {
        "title": "Otter Weather: a reproduction",
        "subtitle": f"Preset {job.preset}, against Diaconu et al., arXiv 2606.26421.",
        "footer": f"Otter Weather, preset {job.preset}",
        "simulated": _describe_simulation(job),
        "summary": f"{table.summary} Tables and figures: {drawn_count} of {len(job.items)} included.",
        "totals": [{"verdict": name, "count": counts[name]} for name in (CONFIRMED, REFUTED, NOT_TESTABLE)],
        "notes": table.notes,
        "sections": _build_verdict_sections(table),
        "items": [_build_item(item, table.rows, root) for item in job.items],
    }


def _compile_document(job: DocumentJob) -> bytes:
    with create_temporary_directory() as root:
        text = json.dumps(_build_content(job, root), ensure_ascii=False)
        (root / "content.json").write_text(text, encoding="utf-8", errors="replace")
        (root / "main.typ").write_text(TEMPLATE, encoding="utf-8")
        # The machine's fonts serve only for characters that the figures' font lacks.
        is_covered = set(map(ord, text)) <= load_font().get_charmap().keys()
        try:
            return typst.compile(
                root / "main.typ", font_paths=[FONT_DIRECTORY], ignore_system_fonts=is_covered
            )
        except typst.TypstError as error:
            raise OtterError(f"Cannot typeset {DOCUMENT_FILE}: {error.message}") from None


def write_document(job: DocumentJob, output_directory: Path) -> None:
    document = _compile_document(job)
    with write_artifact(output_directory) as directory:
        (directory / DOCUMENT_FILE).write_bytes(document)
        write_record(directory / "provenance.json", 1, collect_provenance() | {"settings": job.to_dict()})
