"""The jobs that make tables and figures."""

import gc
import json
from pathlib import Path

import typer

jobs = typer.Typer()


@jobs.command("rivals")
def fetch_rivals(source: str, grid: str, year: int, headline: str, out: Path) -> None:
    """Collect the rivals' published scores."""
    from otter.reporting.rivals import collect_rivals

    collect_rivals(source, grid, year, json.loads(headline), out)


@jobs.command("draw")
def draw_report(job: str, out: Path | None = None) -> None:
    """Write a table or figure into a directory, or print a table."""
    gc.disable()  # a figure's many objects all live to the end
    from otter.core.jobs import DrawJob, read_argument
    from otter.reporting.draw import draw, write_output
    from otter.reporting.tables.formats import format_text

    parameters = DrawJob.model_validate_json(read_argument(job))
    write_output(parameters, out) if out else print(format_text(draw(parameters)))
