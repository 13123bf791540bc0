"""WeatherBench 2's protocol: forecast the test period, and score each lead as it is produced."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from otter.config.regions import Region
from otter.config.report import ScoringProtocol
from otter.core.jobs import ScoreJob, SharedPart
from otter.core.training_period import require_no_training_overlap
from otter.data.io.grid import Grid
from otter.data.weather import WeatherDataset
from otter.evaluation.driver import Forecasts, PartSpec, split_batches
from otter.evaluation.journal import Journal, advance_journals
from otter.evaluation.layout import Layout, find_nearest_leads, select_headline, select_regions
from otter.evaluation.prefetch import prefetch_items
from otter.evaluation.scorer import Lead, PartWriter, Scorer
from otter.evaluation.selection import select_evenly
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)
MAPPED_CHANNELS = 3
PREFETCH_FRAMES = 6
# Of one lead of all members and starts in memory: 67 states of 82 x 121 x 240. Each has its input frames too.
MAX_STATE_VALUES = 160_000_000
FieldReader = Callable[[np.ndarray], np.ndarray]  # from times to fields (len(times), C, H, W)


class StartGroup(NamedTuple):
    """Starts that are forecast at once."""

    starts: np.ndarray
    systems: Sequence[int] = (0,)  # the indices of the systems that forecast them


def select_starts(dataset: WeatherDataset, protocol: ScoringProtocol, history: int) -> tuple[np.ndarray, int]:
    """Return the starts and the lead count. Beyond 24 h, leads end where half the starts would be lost."""

    def find_starts(lead_count: int) -> np.ndarray:
        starts, allowed = dataset.find_starts("test", history, lead_count), protocol.start_hours
        hours = dataset.times[starts].astype("datetime64[h]").astype(int) % 24
        if allowed is not None and not len(starts := starts[np.isin(hours, allowed)]):
            raise OtterError(f"No test forecast starts at {list(allowed)} UTC. Change scoring.start_hours.")
        return starts

    step_hours, min_starts = dataset.task.step_hours, len(find_starts(1)) / 2
    min_leads = -(-24 // step_hours)
    for lead_count in range(protocol.lead_hours // step_hours, min_leads, -1):
        with suppress(OtterError):
            if len(starts := find_starts(lead_count)) >= min_starts:
                return select_evenly(starts, protocol.most_starts), lead_count
    return select_evenly(find_starts(min_leads), protocol.most_starts), min_leads


class WeatherForecasts(Forecasts):
    dataset: WeatherDataset

    def __init__(self, job: ScoreJob, device: torch.device, shared: Sequence[SharedPart] = ()) -> None:
        super().__init__(job, WeatherDataset(job.dataset_path), device, shared)
        assert isinstance(job.protocol, ScoringProtocol)
        self.protocol, task = job.protocol, self.dataset.task
        self.starts, self.lead_count = select_starts(self.dataset, job.protocol, job.history)
        self.grid = Grid(task.latitude, task.longitude)
        self.headline = select_headline(task.channels, job.protocol.headline)
        deviation = next((job.deviation for job in self.jobs if job.deviation), None)
        self.climatologies: list[FieldReader] = [self.dataset.read_climatology] * job.anomalies
        self.climatologies += [self.dataset.open_deviation(deviation)] if deviation else []
        regions = select_regions(self.grid, job.protocol.enabled_regions)
        self.layouts = [self._create_layout(job, regions) for job in self.jobs]
        for runs, layout in zip((job.runs for job in self.jobs), self.layouts):
            frames = self.starts[:, None] + np.arange(1, len(layout.lead_hours) + 1)
            require_no_training_overlap(runs, self.dataset.times[frames], self.dataset.simulated)

    def _create_layout(self, job: ScoreJob, regions: dict[str, Region]) -> Layout:
        task = self.dataset.task
        hours = task.step_hours * np.arange(1, self.lead_count + 1)
        hours = hours[hours <= max(hours[0], job.max_lead_hours or hours[-1])]
        return Layout(
            **task.model_dump(include={"channels", "latitude", "longitude"}),
            regions=regions,
            lead_hours=tuple(hours),
            spectrum_hours=find_nearest_leads(hours, self.protocol.detail_hours),
            members=max(1, len(job.runs) * job.members),
            anomalies=job.anomalies,
            quantiles=job.quantiles,
        )

    @property
    def layout(self) -> Layout:
        return self.layouts[0]

    @property
    def land_mask(self) -> np.ndarray:
        """The land-sea mask (1, H, W), or (0, H, W) if the data has none."""
        return self.dataset.static[[name == "land_sea_mask" for name in self.dataset.task.statics]]

    def limit_batch_size(self, batch_size: int, systems: Sequence[int] = (0,)) -> int:
        """Return at most `batch_size` starts: as many as fit in MAX_STATE_VALUES with all of `systems`."""
        member_count = sum(self.layouts[system].members for system in systems)
        value_count = member_count * len(self.layout.channels) * math.prod(self.grid.shape)
        return min(batch_size, max(1, MAX_STATE_VALUES // value_count))

    def iterate_leads(self, groups: Sequence[StartGroup]) -> Iterator[Iterator[tuple[int, Lead]]]:
        """Yield an iterator of (system index, its next lead) for each group. Exhaust each before the next."""
        lead_counts = [{i: len(self.layouts[i].lead_hours) for i in group.systems} for group in groups]
        frames = [
            (group.starts + lead + 1).tolist()
            for group, counts in zip(groups, lead_counts)
            for lead in range(max(counts.values()))
        ]
        references = self._iterate_references(frames)
        for batch, counts in zip(self.load_batches([group.starts for group in groups], 0), lead_counts):
            yield self._attach_references(self.roll_out_systems(batch, counts), references)

    def _attach_references(
        self, states: Iterator[tuple[int, int, Tensor]], references: Iterator[tuple[Tensor, ...]]
    ) -> Iterator[tuple[int, Lead]]:
        current_lead, fields = -1, tuple[Tensor, ...]()
        for system, lead, state in states:
            if lead != current_lead:
                current_lead, fields = lead, next(references)
            yield system, (fields[1][:, None] if self.job.system == "climatology" else state, *fields)

    def estimate_time_fractions(self) -> list[float]:
        step_counts = [layout.members * len(layout.lead_hours) for layout in self.layouts]
        return [count / sum(step_counts) for count in step_counts]

    def score_part(self, part: PartSpec, directory: Path) -> dict[str, Any]:
        dataset, step_hours = self.dataset, self.dataset.task.step_hours
        if (self.lead_count + 1) * step_hours <= self.protocol.lead_hours:
            logger.warning(f"The test period is short, so leads end at {self.lead_count * step_hours:g} h.")
        # Parts consist of whole batches, so the number of parts changes no forecast.
        batches = split_batches(self.starts, part.batch_size)
        batches = [batches[i] for i in np.array_split(np.arange(len(batches)), part.total)[part.number]]
        times = dataset.times[[start for batch in batches for start in batch]]
        workspace, directories = torch.empty(0, device=self.device), [directory, *part.shared_directories]
        writers = [
            PartWriter(path, Scorer(layout, self.device, workspace), times)
            for path, layout in zip(directories, self.layouts)
        ]
        journals = [part.open_journal("starts", system) for system in range(len(writers))]
        for writer, journal in zip(writers, journals):
            writer.restore_progress(journal.arrays)
        self._score_batches(batches, writers, journals)
        labels: dict[str, Any] = {"channels": self._mapped_channels, "land": self.land_mask}
        for writer, journal in zip(writers, journals):
            writer.write_totals()
            # `fields` is (detail lead, mapped channel, first member or truth, H, W), for the first start.
            if (fields := journal.arrays.get("maps")) is not None:
                np.savez(writer.directory / "maps.npz", fields=fields, **labels)
        starts = np.datetime_as_string(dataset.times[self.starts], "m").tolist()
        # Reports use each channel's "std" to convert errors to z-scores.
        return {"headline": self.headline, "std": dataset.statistics.std.tolist(), "starts": starts}

    @property
    def _mapped_channels(self) -> list[int]:
        return [*self.headline.values()][:: max(1, len(self.headline) // MAPPED_CHANNELS)][:MAPPED_CHANNELS]

    def _score_batches(
        self, batches: Sequence[np.ndarray], writers: Sequence[PartWriter], journals: Sequence[Journal]
    ) -> None:
        """Score each batch for the systems whose journals lack it."""
        pending = []
        for index, batch in enumerate(batches):
            if systems := [i for i, journal in enumerate(journals) if journal.batch_count <= index]:
                size = self.limit_batch_size(len(batch), systems)
                pending.append([StartGroup(starts, systems) for starts in split_batches(batch, size)])
        streams = self.iterate_leads([group for groups in pending for group in groups])
        for groups in pending:
            for group, leads in zip(groups, streams):
                is_first = group.starts[0] == self.starts[0]
                for system, lead in self._record_maps(leads, journals) if is_first else leads:
                    writers[system].add_lead(lead)
                for system in group.systems:
                    writers[system].end_batch()
            advance_journals({journals[system]: writers[system].get_progress for system in groups[0].systems})

    def _record_maps(
        self, leads: Iterator[tuple[int, Lead]], journals: Sequence[Journal]
    ) -> Iterator[tuple[int, Lead]]:
        """Yield `leads`, and store the maps of their first start in each system's journal."""
        hours, channels = [iter(layout.lead_hours) for layout in self.layouts], self._mapped_channels
        maps: dict[int, list[Tensor]] = defaultdict(list)
        for system, lead in leads:
            if next(hours[system]) in self.layouts[system].spectrum_hours:
                maps[system].append(torch.stack([lead[0][0, 0, channels], lead[1][0, channels]], 1))
            yield system, lead
        for system, fields in maps.items():
            journals[system].arrays["maps"] = torch.stack(fields).cpu().numpy()

    def _iterate_references(self, frame_lists: list[list[int]]) -> Iterator[tuple[Tensor, ...]]:
        """Yield the truth and each of `climatologies`, all (B, C, H, W), for each of `frame_lists`.

        Starts 12 h apart need the same frame two leads apart, so the last two lists are cached on the device.
        """
        recent = [set[int]().union(*frame_lists[max(0, i - 2) : i]) for i in range(len(frame_lists))]
        misses = (f for frames, cached in zip(frame_lists, recent) for f in frames if f not in cached)
        host_frames = prefetch_items(self._read_frame, misses, PREFETCH_FRAMES)
        loaded = (fields.to(self.device, non_blocking=True) for fields in host_frames)
        cache: dict[int, Tensor] = {}
        for frames, cached in zip(frame_lists, recent):
            cache = {f: cache[f] for f in cached} | {f: next(loaded) for f in frames if f not in cached}
            yield torch.stack([cache[frame] for frame in frames], 1).unbind()

    def _read_frame(self, frame: int) -> Tensor:
        shape = 1 + len(self.climatologies), len(self.dataset.task.channels), *self.dataset.task.shape
        fields = torch.empty(shape, pin_memory=self.device.type == "cuda")
        self.dataset.read(frame, 1, fields.numpy()[:1])
        for out, read in zip(fields.numpy()[1:], self.climatologies):
            out[:] = read(self.dataset.times[frame : frame + 1])[0]
        return fields
