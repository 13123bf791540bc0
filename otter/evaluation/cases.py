"""Forecast the cases of the paper's maps with one system, or the nearest cases that the data has."""

from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from otter.core.cases import CASE_FIELDS_FILE, CASES_FILE, CASES_FORMAT, MAP_CASES
from otter.core.jobs import ForecastCase
from otter.core.run_directory import read_cost
from otter.evaluation.driver import split_batches
from otter.evaluation.weatherbench import WeatherForecasts
from otter.runtime.checksums import write_artifact
from otter.runtime.files import write_record

STORED_MEMBERS = 2


class CaseIndices(NamedTuple):
    channel: int
    start: int  # the index of a frame
    lead_count: int


def _select_channels(forecasts: WeatherForecasts) -> Iterator[int]:
    """Yield each case's channel. A substitute is of the same variable if possible, and the least shown."""
    channels, headline = forecasts.layout.channels, forecasts.headline
    use_counts = Counter(headline[case.variable] for case in MAP_CASES if case.variable in headline)
    for case in MAP_CASES:
        if (index := headline.get(case.variable)) is None:
            variable, _, level = (forecasts.protocol.headline.get(case.variable) or "").rpartition("_")
            ranks = [
                (0, use_counts[i], abs(channel.level - int(level)))
                if channel.variable == variable and channel.level and level.isdigit()
                else (1, use_counts[i], i not in headline.values())
                for i, channel in enumerate(channels)
            ]
            use_counts[index := ranks.index(min(ranks))] += 1
        yield index


def _select_start(forecasts: WeatherForecasts, case: ForecastCase, lead_count: int) -> int:
    """Return the frame of the case's start, or of the start at its fraction of the test period."""
    starts = forecasts.dataset.find_starts("test", forecasts.job.history, lead_count)
    times, target = forecasts.dataset.times[starts], np.datetime64(case.start)
    if (same_hour := (times - target) % np.timedelta64(1, "D") == np.timedelta64(0, "D")).any():
        starts, times = starts[same_hour], times[same_hour]
    if target not in times:
        fraction = (target - target.astype("M8[Y]")) / np.timedelta64(366, "D")
        target = times[0] + (times[-1] - times[0]) * fraction
    return int(starts[np.abs(times - target).argmin()])


def select_cases(forecasts: WeatherForecasts) -> list[CaseIndices]:
    """Resolve `MAP_CASES` against the data and the protocol. All systems get the same result."""
    step_hours, cases = forecasts.dataset.task.step_hours, []
    for case, channel in zip(MAP_CASES, _select_channels(forecasts)):
        lead_count = min(max(1, round(case.lead_hours / step_hours)), forecasts.lead_count)
        cases.append(CaseIndices(channel, _select_start(forecasts, case, lead_count), lead_count))
    return cases


def _forecast_fields(forecasts: WeatherForecasts, cases: list[CaseIndices], batch_size: int) -> np.ndarray:
    """Return the `fields` of CASE_FIELDS_FILE. Each start is rolled out only to its case's lead."""
    fields, member_count = {}, STORED_MEMBERS * (forecasts.layout.members > 1)
    for lead_count in sorted({case.lead_count for case in cases}):
        indices = np.flatnonzero([case.lead_count == lead_count for case in cases])
        groups = split_batches(indices, forecasts.limit_batch_size(batch_size))
        starts = [np.array([cases[index].start for index in group]) for group in groups]
        for group, batch in zip(groups, forecasts.load_batches(starts, 0)):
            (state,) = deque(forecasts.iterate_states(batch, lead_count), maxlen=1)
            for index, members in zip(group, state):
                channel, start, _ = cases[index]
                planes = members[:, channel].cpu().numpy()
                truth = forecasts.dataset.read(start + lead_count, 1)[0, channel]
                fields[index] = [truth, planes.mean(0, dtype=float), *planes[:member_count]]
    return np.array([fields[index] for index in range(len(cases))], np.float32)


@torch.no_grad()
def write_cases(forecasts: WeatherForecasts, batch_size: int, output_directory: Path) -> None:
    dataset, task, cases = forecasts.dataset, forecasts.dataset.task, select_cases(forecasts)
    labels = {index: label for label, index in forecasts.headline.items()}
    record: dict[str, Any] = {"system": forecasts.job.system, "members": forecasts.layout.members}
    record |= task.model_dump(include={"latitude", "longitude"}) | forecasts.describe_origin()
    record["credits"] = [cost["credit"] for cost in map(read_cost, forecasts.job.runs) if "credit" in cost]
    record["cases"] = [
        {
            "variable": labels.get(channel, task.channels[channel].name),
            "channel": task.channels[channel].model_dump(),
            "start": str(np.datetime_as_string(dataset.times[start], "m")),
            "lead_hours": lead_count * task.step_hours,
        }
        for channel, start, lead_count in cases
    ]
    with write_artifact(output_directory) as directory:
        fields = _forecast_fields(forecasts, cases, batch_size)
        np.savez(directory / CASE_FIELDS_FILE, fields=fields, land=forecasts.land_mask)
        write_record(directory / CASES_FILE, CASES_FORMAT, record)
