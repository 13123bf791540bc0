"""reproduction.pdf, read back by another library."""

import json

import pytest
from matplotlib.figure import Figure
from pypdf import PdfReader

from otter.config.load import load_config
from otter.config.report import Analysis
from otter.core.jobs import DocumentItem, DocumentJob, DrawJob
from otter.reporting import document
from otter.reporting.claims.claim import CONFIRMED, NOT_TESTABLE, REFUTED
from otter.reporting.document_tables import fit_table
from otter.reporting.figures.style import apply_theme
from otter.reporting.tables.formats import Table, format_html
from otter.runtime.checksums import write_artifact
from otter.runtime.errors import OtterError
from tests.reporting.synthetic import copy_scores

LABEL = '#panic("x") *b* $a_1$ <i> @r // \\ & ñ Ж'
COLUMNS = {"Claim": "{claim}", "Here": "{value:.2f}", "Verdict": "{verdict}", "Reason": "{reason}"}
VERDICTS = [
    {"item": "figure_1", "claim": f"claim-{index}.", "value": 1.0, "verdict": verdict, "reason": reason}
    for index, (verdict, reason) in enumerate(
        [(CONFIRMED, None)] * 150 + [(NOT_TESTABLE, "it was not run")] * 90 + [(REFUTED, None)]
    )
]


def create_item(name, directory=None, missing_reason=""):
    texts = {"title": f"Title of {name}", "caption": f"Caption of {name}.", "missing_reason": missing_reason}
    return DocumentItem(name=name, directory=directory, **texts)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A figure that is higher than a page, a table, and a missing item."""
    monkeypatch.setattr(document, "draw", lambda _: Table("", VERDICTS, COLUMNS, ["A note."], "Totals."))
    apply_theme()
    with write_artifact(tmp_path / "figure") as directory:
        figure = Figure((7, 14))
        figure.text(0.5, 0.01, "Text in the figure")
        figure.savefig(directory / "figure_1.pdf")
    with write_artifact(tmp_path / "table") as directory:
        rows = [{"label": LABEL, "gain": 1.25}, {"label": "水獭\x01", "gain": None}]
        table = Table("", rows, {"Model": "{label}", "Gain": "{gain:.2f}"}, ["A note of the table."])
        (directory / "table_1.html").write_text(format_html(table), encoding="utf-8")
    items = (
        create_item("figure_1", tmp_path / "figure"),
        create_item("table_1", tmp_path / "table"),
        create_item("figure_2", None, "Run: snakemake figure_2\n3 A100-days"),
    )
    settings = {"name": "reproduction", "function": "", "preset": "demo", "selected": (), "systems": {}}
    analysis = load_config("demo", {}).report.extract_section(Analysis)
    verdicts = DrawJob(**settings, analysis=analysis, ablations={}, sweeps={})
    return DocumentJob(preset="demo", verdicts=verdicts, items=items)


def read_pages(job, directory):
    document.write_document(job, directory)
    reader = PdfReader(directory / "reproduction.pdf")
    return reader, [" ".join(page.extract_text().split()) for page in reader.pages]


def test_the_verdicts_precede_every_item_and_all_text_is_searchable(job, tmp_path):
    reader, pages = read_pages(job, tmp_path / "out")
    expected = ["1 not held, 150 held", "Not held (1)", "claim-240.", "90 it was not run Figure 1"]
    expected += ["claim-0.", "claim-149.", "Caption of figure_1.", "Text in the figure", f"{LABEL} 1.25"]
    expected += ["A note of the table.", "Caption of figure_2.", "snakemake figure_2 3 A100-days"]
    text = " ".join(pages)
    positions = [text.index(part) for part in expected]
    assert positions == sorted(positions)
    assert "claim-150." not in text and "SIMULATED" not in text
    assert not any(page.images for page in reader.pages)
    bookmarks = {entry.title: reader.get_destination_page_number(entry) for entry in reader.outline[-1]}
    assert [title.partition(":")[0] for title in bookmarks] == ["Figure 1", "Table 1", "Figure 2"]
    assert "Text in the figure" in pages[bookmarks["Figure 1: Title of figure_1"]]


def test_the_same_inputs_give_the_same_bytes(job, tmp_path):
    for name in ("first", "second"):
        document.write_document(job, tmp_path / name)
    first, second = ((tmp_path / name / "reproduction.pdf").read_bytes() for name in ("first", "second"))
    assert first == second and b"CreationDate" not in first
    assert json.loads((tmp_path / "first" / "provenance.json").read_text())["settings"] == job.to_dict()


def test_a_corrupt_figure_is_an_error_and_leaves_no_output(job, tmp_path):
    (tmp_path / "figure" / "figure_1.pdf").write_text("truncated")
    with pytest.raises(OtterError, match=r"figure_1\.pdf is corrupt"):
        document.write_document(job, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_simulated_maps_are_labelled_on_the_first_page(job, tmp_path):
    with write_artifact(tmp_path / "maps") as directory:
        Figure().savefig(directory / "figure_18.pdf")
        (directory / "figure_18.csv").write_text("source,simulated\nrun,True\n")
    job = job.model_copy(update={"items": (create_item("figure_18", tmp_path / "maps"),)})
    assert "SIMULATED DATA. This run's weather results" in read_pages(job, tmp_path / "out")[1][0]


def test_the_real_verdicts_need_no_weather_scores(plan_report, tmp_path):
    verdicts = plan_report().jobs["reproduction"]
    entry = verdicts.task_systems["acoustics"]
    directory = copy_scores(entry.directory, tmp_path / "scores", simulated=True)
    changes = {"systems": {}, "selected": (), "ablations": {}, "crosscheck": None}
    changes["task_systems"] = {"acoustics": entry.model_copy(update={"directory": directory})}
    job = DocumentJob(preset="paper", verdicts=verdicts.model_copy(update=changes), items=())
    _, pages = read_pages(job, tmp_path / "out")
    assert "SIMULATED DATA. This run's acoustic results" in pages[0] and "the data is simulated" in pages[1]


@pytest.mark.parametrize(("column_count", "is_landscape"), [(2, False), (12, True), (40, True)])
def test_columns_fit_the_page_and_their_words(column_count, is_landscape):
    rows = [["0123456789"] * (column_count - 1) + ["many words " * 4]]
    table = fit_table(["A"] * column_count, [True] * (column_count - 1) + [False], rows)
    assert table["is_landscape"] == is_landscape
    assert sum(table["widths"]) <= ((297 if is_landscape else 210) - 32) * 72 / 25.4
    digit_width = 1303 / 2048 * table["font_size"]  # of DejaVu Sans
    assert table["widths"][0] - 6 == pytest.approx(10 * digit_width + 1, abs=0.5)
