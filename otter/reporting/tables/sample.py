"""The verdicts that `snakemake released_sample` prints."""

from otter.reporting.claims.evidence import Evidence
from otter.reporting.claims.models import FIRST_DAY
from otter.reporting.reported import load_points
from otter.reporting.results import Results
from otter.reporting.tables.claims import COLUMNS
from otter.reporting.tables.formats import Table


def build_sample_table(results: Results) -> Table:
    """Return the claim of Figure 1 on the RMSE gain at 24 h, for each selected system."""
    evidence = Evidence(results.job)
    rows = [
        evidence.build_gain_claim("figure_1", point.label, point.name, "rmse", FIRST_DAY, point.gain).to_row()
        for point in load_points("rmse")
        if point.name in results.job.selected
    ]
    return Table("The verdict on a sample of starts", rows, COLUMNS, [results.provenance_note])
