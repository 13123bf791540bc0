"""Read a stored forecast block by block, validate it, and pair each field with its truth."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from otter.config.variables import VARIABLES, create_unknown_variable
from otter.core.task import Channel
from otter.data.io.catalogue import format_time
from otter.data.io.defects import DefectKind
from otter.data.io.forecasts import ForecastBlock, StoredForecast
from otter.data.io.grid import Grid
from otter.data.io.reader import Frames, describe_implausible
from otter.evaluation.prefetch import prefetch_items
from otter.evaluation.scorer import Lead
from otter.runtime.errors import OtterError

logger = logging.getLogger(__name__)
BLOCK_VALUES = 2**25  # values per read, so that a small grid is not read one field at a time
BlockIndex = tuple[np.ndarray, np.ndarray]  # indices of the forecast's starts, and of its leads


class Lookup(NamedTuple):
    """Access to the fields of a truth or a climatology."""

    read: Callable[[np.ndarray], Frames]  # takes ascending stored times
    map_times: Callable[[np.ndarray], np.ndarray] = np.asarray  # from valid times to stored times


@dataclass
class PairReader:
    forecast: StoredForecast
    channels: Sequence[Channel]
    leads: np.ndarray
    grid: Grid
    references: Mapping[str, Lookup]  # "truth", then optionally "climatology" and "deviation"
    remedy: str | None  # ends the error message for an invalid field; None skips such fields instead

    def __post_init__(self) -> None:
        forecast, channels, cell_count = self.forecast, self.channels, math.prod(self.grid.shape)
        self.valid_times = forecast.starts[:, None] + forecast.leads
        variables = [
            VARIABLES.get(c.variable) or create_unknown_variable(c.variable, c.units) for c in channels
        ]
        self.bounds = np.array([v.get_bounds(c.level) for v, c in zip(variables, channels)]).T
        self.peaks = np.array([v.get_min_peak(c.level) for v, c in zip(variables, channels)])
        self.warned: set[tuple[str, int]] = set()
        # Stores keep several leads in one chunk, so a block extends along the leads first.
        lead_size = len(forecast.members) * len(channels) * cell_count
        grid_ratio = max(math.prod(part.grid.shape) for part in forecast.parts) / cell_count
        capacity = max(1, int(BLOCK_VALUES / lead_size / max(1, grid_ratio)))
        self.batch_size, self.block_leads = max(1, capacity // len(self.leads)), 2 ** int(math.log2(capacity))

    def iterate_batches(self, groups: Sequence[np.ndarray], device: torch.device) -> Iterator[Iterator[Lead]]:
        """Yield the leads of each of `groups`, which holds up to `batch_size` indices of starts."""
        # Split at the store's chunk boundaries, even if its first leads are not scored.
        spans = np.split(self.leads, np.flatnonzero(np.diff(self.leads // self.block_leads)) + 1)
        blocks = prefetch_items(self._read_block, itertools.product(groups, spans), 1)

        def iterate_leads() -> Iterator[Lead]:
            for states, references in itertools.islice(blocks, len(spans)):
                for lead, state in enumerate(states.to(device).unbind(1)):
                    yield state, *(frames[indices[:, lead]].to(device) for frames, indices in references)

        return (iterate_leads() for _ in tqdm(groups, "Scoring", unit="batch", disable=None))

    def _read_block(self, index: BlockIndex) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Return the forecast (B, K, M, C, H, W), and each reference's frames and frame indices (B, K)."""
        block = self.forecast.read(self.channels, *index, self.grid)
        present = self.forecast.present[np.ix_(*index)]
        # The forecast is NaN at a start's missing leads, so any existing frame can be used as its truth.
        fallback_time = self.valid_times[index[0][0]][self.forecast.present[index[0][0]]][0]
        valid_times = np.where(present, self.valid_times[np.ix_(*index)], fallback_time).ravel()
        references, unchecked = [], np.empty(0, bool)
        for kind, (read, map_times) in self.references.items():
            times, first, inverse = np.unique(map_times(valid_times), return_index=True, return_inverse=True)
            frames = read(times)
            if kind == "truth":
                unchecked = self._check_forecast(block, index, frames)
            for (row, channel), defect in sorted(frames.defects.items()):
                checked = not (unchecked[channel] or kind == "deviation")
                if defect.kind is DefectKind.CONFLICT or (defect.kind is DefectKind.OUT_OF_RANGE and checked):
                    self._reject_field(kind, channel, f"at {format_time(valid_times[first[row]])} {defect}")
                    frames.values[row, channel] = np.nan
            indices = torch.from_numpy(inverse.reshape(present.shape))
            references.append((torch.from_numpy(frames.values), indices))
        return torch.from_numpy(block.values), references

    def _check_forecast(self, block: ForecastBlock, index: BlockIndex, truth: Frames) -> np.ndarray:
        """Reject fields with no value in range (wrong unit, or never written), and warn of other outliers.

        Return the mask (C,) of channels that are out of range in `truth` too, as anomalies are.
        """
        low, high = self.bounds
        invalid = (block.high < self.peaks) | (block.low > high)
        outliers = (block.low < low) | (block.high > high) | invalid
        defective = [c for (_, c), defect in truth.defects.items() if defect.kind is DefectKind.OUT_OF_RANGE]
        unchecked = np.bincount(defective, minlength=len(self.channels)) == len(truth.values)
        unchecked &= (outliers | np.isnan(block.low)).all((0, 1, 2)) & outliers.any((0, 1, 2))
        for channel in np.flatnonzero(outliers.any((0, 1, 2))).tolist():
            if unchecked[channel]:
                self._warn_once(channel, "is outside the plausible range in both files, and is scored as is")
                continue
            is_invalid = invalid[..., channel].any()
            field = (*np.argwhere((invalid if is_invalid else outliers)[..., channel])[0], channel)
            start, lead = index[0][field[0]], index[1][field[1]]
            detail = (
                f"at {self.forecast.lead_hours[lead]:g} h from {format_time(self.forecast.starts[start])} "
                f"spans {block.low[field]:.6g} to {block.high[field]:.6g} {self.channels[channel].units}, "
                f"{describe_implausible(block.low[field], block.high[field], self.bounds[:, channel])}"
            )
            if is_invalid:
                self._reject_field("forecast", channel, detail)
                block.values[:, :, :, channel][invalid[..., channel]] = np.nan
            else:
                self._warn_once(channel, "is scored, although the forecast ", detail)
        return unchecked

    def _reject_field(self, kind: str, channel: int, detail: str) -> None:
        if self.remedy:
            name = self.channels[channel].name
            raise OtterError(f"In the {kind}, {name} {detail}. Check the file. {self.remedy}")
        self._warn_once(channel, f"is skipped where the {kind} is invalid. The first such field ", detail)

    def _warn_once(self, channel: int, message: str, detail: str = "") -> None:
        if (message, channel) not in self.warned:
            self.warned.add((message, channel))
            logger.warning(f"{self.channels[channel].name} {message}{detail}.")
