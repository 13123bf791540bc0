"""Forecast maps: each system's first test forecast, and the cases of the paper's Figures 18 to 26."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from otter.core.cases import CASE_FIELDS_FILE, CASES_FILE, CASES_FORMAT, MAP_CASES
from otter.core.jobs import DrawJob
from otter.core.task import Channel
from otter.reporting.figures.chart import RUN, Chart
from otter.reporting.figures.layout import add_footnote, create_figure
from otter.reporting.figures.map_panels import (
    MapGrid,
    MapRow,
    compute_height_inches,
    draw_map_rows,
    get_display_units,
)
from otter.reporting.figures.text import escape_label
from otter.reporting.results import Results, describe_recipes
from otter.runtime.checksums import verify_checksums
from otter.runtime.files import read_record

MAX_ROW_COUNT = 6  # of `draw_maps`; with many systems, each shows fewer variables
MAX_CSV_POINTS = 2500
FOOTNOTE_INCHES, TITLE_INCHES = 0.55, 0.25


def _format_time(start: np.datetime64 | str, hours: float) -> str:
    return f"{str(start).replace('T', ' ')} UTC + {hours:g} h"


def draw_maps(results: Results) -> Figure:
    """Draw each system's first test forecast, the truth, and their difference."""
    primary, groups = results.primary, defaultdict[tuple[str, Channel], list[MapRow]](list)
    hours = primary.record["spectrum_hours"][:2][-1]
    for system in results.selected:
        record, arrays = system.record, dict(np.load(system.directory / "maps.npz"))
        labels = {index: label for label, index in record["headline"].items()}
        lead = np.abs(np.array(record["spectrum_hours"]) - hours).argmin()
        time = system.starts[0], record["spectrum_hours"][lead]
        truth_title = "Truth" + f", {_format_time(*time)}" * (time != (primary.starts[0], hours))
        title = system.label + ", member 0" * (system.members > 1)
        indices = arrays["channels"][: max(1, MAX_ROW_COUNT // len(results.selected))].tolist()
        for index, (forecast, truth) in zip(indices, arrays["fields"][lead]):
            key = labels[index], Channel(**record["channels"][index])
            groups[key].append(MapRow(title, forecast, truth, truth_title))
    grid = MapGrid(primary.record["latitude"], primary.record["longitude"], arrays["land"])
    heights = [compute_height_inches(len(rows)) for rows in groups.values()]
    figure = create_figure(sum(heights) + FOOTNOTE_INCHES + 0.1 * len(heights))
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for axes, ((label, channel), rows) in zip(panels, groups.items()):
        draw_map_rows(axes, grid, channel, label, rows)
    add_footnote(figure, results, f"The forecast from {_format_time(primary.starts[0], hours)}.")
    return figure


class _CaseForecasts:
    """One case as forecast by the systems of `job`, which all have the same truth."""

    def __init__(self, job: DrawJob) -> None:
        assert job.case is not None
        self.job, self.rows, credits = job, dict[str, MapRow](), list[str]()
        for name, system in job.cases.items():
            verify_checksums(system.directory)
            record = read_record(system.directory / CASES_FILE, CASES_FORMAT)
            with np.load(system.directory / CASE_FIELDS_FILE) as arrays:
                (truth, mean, *members), land = arrays["fields"][job.case], arrays["land"]
            truth_title = "ERA5" if job.analysis.era5 and not record["simulated"] else "Truth"
            title = system.label + f", mean of {record['members']}" * bool(members)
            self.rows[f"forecast_{name}"] = MapRow(title, mean, truth, truth_title)
            for index, member in enumerate(members):
                row = MapRow(f"{system.label}, member {index}", member, truth, truth_title)
                self.rows[f"forecast_{name}_member_{index}"] = row
            credits += record["credits"]
        self.truth, self.grid = truth, MapGrid(record["latitude"], record["longitude"], land)
        self.case, self.expected_case = record["cases"][job.case], MAP_CASES[job.case]
        self.channel, self.simulated, self.credits = (
            Channel(**self.case["channel"]),
            record["simulated"],
            credits,
        )

    @property
    def provenance_note(self) -> str:
        (height, width), expected = self.truth.shape, self.expected_case
        is_substitute = any(self.case[key] != value for key, value in expected.to_dict().items())
        paper_case = f"{expected.variable} from {_format_time(expected.start, expected.lead_hours)}"
        return (
            f"{'SIMULATED DATA. ' * self.simulated}This run: preset {self.job.preset}, grid {width}x{height}."
            + f" The paper shows {paper_case}, which this run's test does not include." * is_substitute
            + describe_recipes(self.job.cases.values())
            + "".join(f" {credit}." for credit in dict.fromkeys(self.credits))
        )

    @property
    def title(self) -> str:
        channel = self.channel
        name = (
            "geopotential height"
            if channel.variable == "geopotential"
            else channel.variable.replace("_", " ")
        )
        name = name[0].upper() + name[1:] + f" at {channel.level} hPa" * bool(channel.level)
        return f"{name}: forecast from {_format_time(self.case['start'], self.case['lead_hours'])}"

    def iterate_points(self) -> Iterator[dict[str, Any]]:
        """Yield the plotted values at every n-th latitude and longitude: about MAX_CSV_POINTS at most."""
        units, stride = (
            get_display_units(self.channel),
            math.ceil(math.sqrt(self.truth.size / MAX_CSV_POINTS)),
        )
        constants = {"source": RUN, "simulated": self.simulated, "units": units.name}
        constants |= {key: self.case[key] for key in ("variable", "start", "lead_hours")}
        fields = dict(zip(("latitude", "longitude"), np.meshgrid(*self.grid[:2], indexing="ij")))
        fields["truth"] = units.convert(self.truth)
        fields |= {name: units.convert(row.forecast) for name, row in self.rows.items()}
        for values in zip(*(field[::stride, ::stride].ravel().tolist() for field in fields.values())):
            yield constants | {name: float(f"{value:.6g}") for name, value in zip(fields, values)}


def draw_case(job: DrawJob) -> Chart:
    """Draw one of `MAP_CASES`: a row for each deterministic system, and three for each ensemble."""
    forecasts = _CaseForecasts(job)
    rows = list(forecasts.rows.values())
    figure = create_figure(compute_height_inches(len(rows)) + FOOTNOTE_INCHES + TITLE_INCHES)
    draw_map_rows(figure.add_subplot(), forecasts.grid, forecasts.channel, forecasts.case["variable"], rows)
    figure.suptitle(escape_label(forecasts.title), size=10)
    add_footnote(figure, forecasts)
    return Chart(figure, list(forecasts.iterate_points()))
