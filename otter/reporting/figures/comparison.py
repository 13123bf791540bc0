"""Whether this run shares its axes with the paper's numbers, and the CSV columns that distinguish the two."""

from collections.abc import Sequence

from matplotlib.figure import Figure, SubFigure

from otter.reporting.cost import Cost, choose_flop_unit
from otter.reporting.figures.chart import PAPER, RUN
from otter.reporting.paper_items import PAPER_ITEMS
from otter.reporting.reported import load_reported
from otter.reporting.results import MAX_LISTED_NAMES, Results
from otter.reporting.system import Scores
from otter.reporting.tables.formats import Row

A100_DAYS = "A100-days"
RUN_BACKGROUND = "#fdf7f2"  # of the axes that are not comparable with the paper's
REPORTED_CREDIT, PUBLISHED_CREDIT = "Diaconu et al., arXiv 2606.26421", "WeatherBench 2"


def find_score_mismatch(results: Results) -> str | None:
    """Return why the scores are not on the paper's data, starts and variables, or None."""
    has_headline = {*results.primary.headline} == {*load_reported().headline}
    return results.paper_mismatch or (None if has_headline else "the headline variables are not the paper's")


def find_reference_mismatch(results: Results, metric: str) -> str | None:
    """Return why a gain in `metric` at one lead is not comparable with the paper's, or None."""
    reason = find_score_mismatch(results) or results.find_rival_mismatch(metric)
    return reason or ("its gains are measured from report.reference" if results.named_reference else None)


def find_crps_gain_mismatch(results: Results, systems: Sequence[Scores]) -> str | None:
    """Return why the CRPS gains of `systems` are not the paper's gain over days 1 to 10, or None."""
    reason = find_reference_mismatch(results, "crps") or results.find_gain_mismatch("crps")
    return reason or find_lead_mismatch(systems, load_reported().gain_hours["crps"][1])


def find_lead_mismatch(systems: Sequence[Scores], last_hours: float) -> str | None:
    short = (s for s in systems if s.lead_hours[-1] < last_hours)
    return next((f"the leads of {s.label} end at {s.lead_hours[-1]:g} h" for s in short), None)


def find_settings_mismatch(systems: Sequence[Scores]) -> str | None:
    labels = [system.label for system in systems if system.paper_mismatch]
    names = ", ".join(labels) if len(labels) <= MAX_LISTED_NAMES else f"{len(labels)} systems"
    return f"the settings of {names} are not the paper's" if labels else None


def describe_comparison(mismatch: str | None, systems: Sequence[Scores] = ()) -> str:
    """Return the footnote's sentence on `mismatch`, or else on those of `systems` with other settings."""
    if mismatch:
        return f"Tinted panels do not compare with the paper's: {mismatch}."
    reason = find_settings_mismatch(systems)
    return f"The data and scoring are the paper's, but {reason}." if reason else ""


def list_paper_systems(name: str) -> tuple[str, ...]:
    """Return the systems or ablations that the paper shows in its figure `name`."""
    return PAPER_ITEMS[name].default or ()


def add_blocks(figure: Figure, is_shared: bool, simulated: bool) -> dict[tuple[str, ...], SubFigure]:
    """Return one subfigure for both sources, or a titled one for each, keyed by the sources that it shows."""
    if is_shared:
        return {(RUN, PAPER): figure.add_subfigure(figure.add_gridspec()[0])}
    upper, lower = figure.subfigures(2, 1, squeeze=False)[:, 0]
    for block, title in ((upper, f"This run{', simulated data' * simulated}"), (lower, "The paper")):
        block.suptitle(title, size=9, weight="bold")
    return {(RUN,): upper, (PAPER,): lower}


def get_background(sources: Sequence[str]) -> str:
    return "white" if PAPER in sources else RUN_BACKGROUND


def build_run_row(results: Results, system: Scores) -> Row:
    row = {"source": RUN, "simulated": results.simulated, "credit": results.describe_source(system)}
    return row | {"system": system.name, "label": system.label}


def build_paper_row(name: str, label: str, credit: str = REPORTED_CREDIT) -> Row:
    return {"source": PAPER, "simulated": False, "credit": credit, "system": name, "label": label}


def convert_costs(costs: Sequence[Cost]) -> tuple[list[float | None], str]:
    """Return `costs` and their unit: A100-days, or FLOPs if a measured cost has no conversion factor."""
    if not any(cost.runs and cost.is_measured and not cost.a100_days for cost in costs):
        return [cost.a100_days for cost in costs], A100_DAYS
    size, unit = choose_flop_unit(max(cost.flops or 0 for cost in costs))
    return [cost.flops and cost.flops / size for cost in costs], unit
