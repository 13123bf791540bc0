"""Score a row of `forecasts`: stored forecasts, with the protocol and the truth of the trained systems."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from otter.core.jobs import ScoreJob, StoredSource
from otter.data.io.catalogue import format_time
from otter.data.io.digests import identify_forecast
from otter.data.io.forecasts import StoredForecast
from otter.data.io.reader import Frames, Reader, resolve_locations
from otter.evaluation.diagnostics import format_names
from otter.evaluation.driver import PartSpec
from otter.evaluation.layout import find_nearest_leads
from otter.evaluation.matching import open_forecast
from otter.evaluation.pairs import Lookup, PairReader
from otter.evaluation.scorer import Lead
from otter.evaluation.weatherbench import FieldReader, StartGroup, WeatherForecasts
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)


def _open_source(source: StoredSource) -> StoredForecast:
    if identify_forecast(path := source.files.path, source.cache) != source.files.fingerprint:
        raise OtterError(f"'{path}' changed since planning. Remove the row's fingerprint, if any, and rerun.")
    reader = Reader(resolve_locations([path], source.downloads, source.attempts), source.attempts)
    return open_forecast(reader, source.files.member)


class ExternalForecasts(WeatherForecasts):
    """Stored forecasts, scored on the protocol's starts, leads and channels that the files contain."""

    def __init__(self, job: ScoreJob, device: torch.device) -> None:
        super().__init__(job, device)
        assert job.stored
        remedy = f"Set forecasts.{job.system}.skip_missing to true to skip such fields."
        self.remedy = None if job.stored.files.skip_missing else remedy
        self.test_start_count = len(self.starts)
        try:
            self.forecast = forecast = _open_source(job.stored)
            indices, leads = self._match_channels(), self._match_leads()
            self.starts = self._match_starts(leads)
        except OtterError as error:
            raise OtterError(f"forecasts.{job.system}: {error}") from None
        channels, hours = tuple(self.layout.channels[i] for i in indices), forecast.lead_hours[leads]
        self.headline = {label: indices.index(i) for label, i in self.headline.items() if i in indices}
        update = {"channels": channels, "lead_hours": tuple(hours), "members": len(forecast.members)}
        update["spectrum_hours"] = find_nearest_leads(hours, self.protocol.detail_hours)
        update["quantiles"] = job.quantiles if len(forecast.members) > 1 else ()
        self.layouts = [self.layout.model_copy(update=update)]

        def create_lookup(read: FieldReader) -> Lookup:
            # One frame at a time, because `indices` may select few of its channels.
            return Lookup(lambda times: Frames(np.stack([read(t)[0, indices] for t in times[:, None]]), {}))

        readers = [self._read_truth, *self.climatologies[: 2 if self.layout.quantiles else 1]]
        references = dict(zip(("truth", "climatology", "deviation"), map(create_lookup, readers)))
        self.pairs = PairReader(forecast, channels, leads, self.grid, references, self.remedy)

    def _read_truth(self, times: np.ndarray) -> np.ndarray:
        return self.dataset.read(int(np.searchsorted(self.dataset.times, times[0])), 1)

    def _match_channels(self) -> list[int]:
        expected, available = [c.name for c in self.layout.channels], [c.name for c in self.forecast.channels]
        headline = [expected[index] for index in self.headline.values()]
        if not {*headline} & {*available}:
            raise OtterError(
                f"it has {format_names(available)}, but the tables compare {format_names(headline)}. "
                "Add one of those to the files, or name a channel of both files and data in scoring.headline."
            )
        if missing := format_names(name for name in headline if name not in available):
            logger.warning(f"'{self.job.system}' is missing {missing}, so its gains use the other variables.")
        indices = [index for index, name in enumerate(expected) if name in available]
        variables = {self.layout.channels[index].variable for index in indices}
        for grid, file in {p.grid: p.file for p in self.forecast.parts if p.variable in variables}.items():
            grid.check_global(file)
            if not grid.matches(self.grid):
                logger.warning(f"{file} is regridded from {grid} to {self.grid}.")
        return indices

    def _match_leads(self) -> np.ndarray:
        expected, available = self.layout.lead_hours, self.forecast.lead_hours
        if not len(leads := np.flatnonzero(np.isin(available, expected))):
            raise OtterError(
                f"its leads are {format_names(f'{hours:g}' for hours in available)} h, but the protocol's "
                f"are every {expected[0]:g} h up to {expected[-1]:g} h (scoring.lead_hours). None matches."
            )
        if len(leads) < len(expected):
            logger.warning(f"'{self.job.system}' has {len(leads)} of the {len(expected)} leads.")
        return leads

    def _match_starts(self, leads: np.ndarray) -> np.ndarray:
        expected, available = self.dataset.times[self.starts], self.forecast.starts
        matches = np.isin(expected, available[self.forecast.present[:, leads].all(1)])
        missing = format_names(map(format_time, expected[~matches]))
        if not np.isin(expected, available).any():
            raise OtterError(
                f"it has none of the test's starts. Its {len(available)} run from "
                f"{format_time(available[0])} to {format_time(available[-1])}, but dataset.split, "
                f"scoring.start_hours and scoring.most_starts select {missing}."
            )
        if not matches.any():
            raise OtterError("none of the test's starts has all leads. Name files with the same leads.")
        if missing:
            logger.warning(
                f"'{self.job.system}' has {matches.sum()} of the {len(expected)} starts with all its leads, "
                f"and is missing {missing}. Its metrics and paired gains use only the starts that it has."
            )
        return np.asarray(self.starts[matches])

    def iterate_leads(self, groups: Sequence[StartGroup]) -> Iterator[Iterator[tuple[int, Lead]]]:
        indices = [np.searchsorted(self.forecast.starts, self.dataset.times[g.starts]) for g in groups]
        return (((0, lead) for lead in leads) for leads in self.pairs.iterate_batches(indices, self.device))

    def score_part(self, part: PartSpec, directory: Path) -> dict[str, Any]:
        part = part._replace(batch_size=min(part.batch_size, self.pairs.batch_size))
        metadata = super().score_part(part, directory)
        return metadata | {"test_starts": self.test_start_count, "advice": self.remedy}
