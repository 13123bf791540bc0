"""Turn a stream of forecasts into a part: the statistics of some starts, in a directory.

A part holds `moments.npy` (start, lead, channel, region, moment), `sums.npz` (rank frequencies and
spectra, summed over its starts) and `part.json` (the layout and the starts).
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from otter.evaluation.layout import PART_FORMAT, Layout
from otter.evaluation.moments import compute_brier_sums, compute_zonal_spectrum, compute_zonal_sums
from otter.runtime.files import write_record

# One lead of a batch of starts: the forecast (B, M, C, H, W), then the truth and, if the layout needs them,
# the climatology and its standard deviation, each (B, C, H, W).
Lead = tuple[Tensor, ...]
# Values scored at once. A CPU is several times faster on a block that stays in its cache.
BLOCK_VALUES = {"cpu": 2**20}
DEVICE_BLOCK_VALUES = 2**26


class Scorer:
    def __init__(self, layout: Layout, device: torch.device, workspace: Tensor | None = None) -> None:
        """Scorers that run in turn can share one `workspace`, which is resized as needed."""
        self.layout = layout
        self.weights = torch.from_numpy(layout.compute_weights()).to(device)
        self.latitude = torch.tensor(layout.latitude, dtype=torch.float64, device=device)
        height, width = len(layout.latitude), len(layout.longitude)
        self.dither = torch.rand(height, width, generator=torch.Generator().manual_seed(0)).to(device)
        self.boxes = {
            region: (torch.from_numpy(rows[:, None]).to(device), torch.from_numpy(columns).to(device))
            for region, (rows, columns) in layout.boxes.items()
        }
        self.workspace = self.dither.new_empty(0) if workspace is None else workspace
        cells = len(layout.channels), len(layout.regions)
        self.ranks = self.weights.new_zeros(len(layout.lead_hours), *cells, layout.members + 1)
        # Axis 1 is the first member, then the truth.
        self.spectra = self.weights.new_zeros(len(layout.spectrum_hours), 2, *cells, width // 2 + 1)

    def score_lead(self, lead: int, forecast: Tensor, truth: Tensor, *climatologies: Tensor | None) -> Tensor:
        """Accumulate the ranks and spectra of lead index `lead`, and return its area means (B, C, R, Q)."""
        fields = [forecast, truth, *(field for field in climatologies if field is not None)]
        means, ranks = self._average(fields, self.dither, self.weights)
        for region, (rows, columns) in self.boxes.items():
            *cropped, dither = (field[..., rows, columns] for field in (*fields, self.dither))
            box = slice(region, region + 1)
            means[:, :, box], ranks[:, :, box] = self._average(cropped, dither, self.weights[rows[:, 0], box])
        is_finite = means.isfinite().flatten(2).all(2)[..., None, None]
        if self.layout.members > 1:
            self.ranks[lead] += (ranks * is_finite).sum(0)
        if (hours := self.layout.lead_hours[lead]) in self.layout.spectrum_hours:
            totals = self.spectra[self.layout.spectrum_hours.index(hours)]
            for total, source in zip(totals, (forecast[:, 0], truth)):
                spectrum = self.weights.T @ compute_zonal_spectrum(source, self.latitude)
                total += spectrum.where(is_finite, 0).sum(0)
        return means.float()

    def _average(self, fields: Sequence[Tensor], dither: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the area means of the moments (B, C, R, Q) and of the rank counts (B, C, R, M + 1)."""
        forecast, quantiles = fields[0], self.layout.quantiles
        starts, members, channels, height, width = forecast.shape
        sums = forecast.new_empty(starts, channels, len(self.layout.moments), height)
        counts = forecast.new_zeros(starts, channels, height, members + 1)
        offset = len(self.layout.moments) - len(self.layout.brier_names)
        field_size = members * height * width
        block_fields = max(1, BLOCK_VALUES.get(dither.device.type, DEVICE_BLOCK_VALUES) // field_size)
        if self.workspace.shape[-1] < (size := min(forecast.numel(), block_fields * field_size)):
            self.workspace.resize_(3, size)
        for rows in _split_slices(starts, max(1, block_fields // channels)):
            for columns in _split_slices(channels, block_fields):
                block, output = forecast[rows, :, columns], sums[rows, columns]
                truth, *others = (field[rows, columns] for field in fields[1:])
                mean = others[0] if others else None
                output[:, :, :offset], ranks = compute_zonal_sums(block, truth, mean, dither, self.workspace)
                if ranks is not None:
                    counts[rows, columns] = ranks
                if quantiles:
                    briers = compute_brier_sums(block, truth, others[0], others[1], quantiles, self.workspace)
                    output[:, :, offset:] = briers
        return (sums.double() @ weights / width).mT, weights.T @ counts.double() / width


def _split_slices(length: int, size: int) -> list[slice]:
    return [slice(first, first + size) for first in range(0, length, size)]


class PartWriter:
    """Writes the part of `starts` (datetime64) into `directory`, one batch at a time."""

    def __init__(self, directory: Path, scorer: Scorer, starts: np.ndarray) -> None:
        self.directory, self.scorer, self.starts = directory, scorer, starts
        self._path, self._means = directory / "moments.npy", list[Tensor]()
        shape = (len(starts), *scorer.ranks.shape[:3], len(scorer.layout.moments))
        directory.mkdir(parents=True, exist_ok=True)
        with self._path.open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )
            self._header_size = file.tell()

    def add_lead(self, lead: Lead) -> None:
        """Score the current batch's next lead."""
        self._means.append(self.scorer.score_lead(len(self._means), *lead))

    def end_batch(self) -> None:
        """Append the current batch's moments to the file. This is the only host sync."""
        self._append_moments(torch.stack(self._means, 1).cpu().numpy())
        self._means.clear()

    def get_progress(self) -> dict[str, np.ndarray]:
        return self._get_sums() | {"moments": np.fromfile(self._path, "<f4", offset=self._header_size)}

    def restore_progress(self, arrays: dict[str, np.ndarray]) -> None:
        """Continue from a result of `get_progress` if `arrays` holds one, and remove it from `arrays`."""
        if "moments" in arrays:
            self._append_moments(arrays.pop("moments"))
            self.scorer.ranks.copy_(torch.from_numpy(arrays.pop("ranks")))
            self.scorer.spectra.copy_(torch.from_numpy(arrays.pop("spectra")))

    def write_totals(self) -> None:
        np.savez(self.directory / "sums.npz", allow_pickle=False, **self._get_sums())
        record = {"layout": self.scorer.layout.model_dump()}
        times = np.datetime_as_string(self.starts, "m").tolist()
        write_record(self.directory / "part.json", PART_FORMAT, record | {"starts": times})

    def _append_moments(self, moments: np.ndarray) -> None:
        with self._path.open("ab") as file:
            file.write(moments.tobytes())

    def _get_sums(self) -> dict[str, np.ndarray]:
        return {"ranks": self.scorer.ranks.cpu().numpy(), "spectra": self.scorer.spectra.cpu().numpy()}


@torch.no_grad()
def write_part(
    directory: Path,
    layout: Layout,
    starts: np.ndarray,
    batches: Iterable[Iterable[Lead]],
    device: torch.device,
) -> None:
    """Score `starts` (datetime64) from `batches`, each of which yields every lead."""
    writer = PartWriter(directory, Scorer(layout, device), starts)
    for leads in batches:
        for lead in leads:
            writer.add_lead(lead)
        writer.end_batch()
    writer.write_totals()
