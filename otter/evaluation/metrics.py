"""Merge parts and derive the metrics. Every root and ratio is taken after the mean over starts."""

import csv
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from otter.evaluation.layout import BRIER, PART_FORMAT, Layout
from otter.runtime.errors import OtterError
from otter.runtime.files import read_record, write_atomically

CELL_COLUMNS = ("variable", "level", "region", "lead_hours")
# A formula takes a function from a name in `Layout.moments` to its mean over starts, and the member count.
Formula = Callable[[Callable[[str], np.ndarray], int], np.ndarray]
METRICS: dict[str, Formula] = {
    "rmse": lambda mean, _: np.sqrt(mean("squared_error")),
    "mae": lambda mean, _: mean("absolute_error"),
    "bias": lambda mean, _: mean("error"),
    "acc": lambda mean, _: (
        mean("anomaly_product") / np.sqrt(mean("forecast_anomaly") * mean("truth_anomaly"))
    ),
    "acc_per_start": lambda mean, _: mean("acc_per_start"),
    "crps": lambda mean, members: mean("crps" if members > 1 else "absolute_error"),
    "spread": lambda mean, _: np.sqrt(mean("variance")),
    # The mean of M members has a sampling error of variance / M, which an infinite ensemble would not.
    "spread_skill": lambda mean, members: np.sqrt(
        mean("variance") / (mean("squared_error") - mean("variance") / members)
    ),
}


def get_formula(metric: str) -> Formula:
    """Return the formula of one of `METRICS`, or of a Brier score such as brier_0.9, which is a mean."""
    return (lambda mean, _: mean(metric)) if metric.rpartition("_")[0] in BRIER else METRICS[metric]


@dataclass(frozen=True)
class Totals:
    """Means over the starts of one or more parts."""

    layout: Layout
    starts: tuple[str, ...]
    means: dict[str, np.ndarray]  # (K, C, R) for each moment, and for "acc_per_start"
    finite_counts: np.ndarray  # (K, C): the number of starts whose moments are all finite
    ranks: np.ndarray  # (K, C, R, M + 1) frequencies
    spectra: np.ndarray  # (spectrum lead, forecast or truth, C, R, wavenumber)

    @property
    @np.errstate(invalid="ignore", divide="ignore")
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric (K, C, R) whose moments were stored. The climatology baseline has no ACC."""
        values, anomalies = {}, np.any(self.means.get("forecast_anomaly", 0))
        for name in (*METRICS, *self.layout.brier_names):
            with suppress(KeyError):
                values[name] = get_formula(name)(self.means.__getitem__, self.layout.members)
        return {name: value for name, value in values.items() if anomalies or not name.startswith("acc")}


def iterate_moments(parts: Sequence[Path]) -> Iterator[np.ndarray]:
    """Yield the moments (K, C, R, Q) of each start in `parts`, without loading a whole part."""
    for part in parts:
        with (part / "moments.npy").open("rb") as file:
            np.lib.format.read_magic(file)
            (count, *shape), _, dtype = np.lib.format.read_array_header_1_0(file)
            for _ in range(count):
                yield np.fromfile(file, dtype, math.prod(shape)).reshape(shape).astype(np.float64)


@np.errstate(invalid="ignore", divide="ignore")
def merge_parts(parts: Sequence[Path], skip_missing: bool = False) -> Totals:
    """Average the starts of `parts` one by one in order, so that the metrics do not depend on the split."""
    records = [read_record(part / "part.json", PART_FORMAT) for part in parts]
    starts = tuple(start for record in records for start in record["starts"])
    layout, *others = (Layout.model_validate(record["layout"]) for record in records)
    if any(other != layout for other in others) or len(set(starts)) < len(starts):
        raise OtterError(f"The parts in {parts[0].parent} overlap or differ in layout. Delete them.")
    names = [*layout.moments, *(["acc_per_start"] if layout.anomalies else [])]
    counts = np.zeros((len(layout.lead_hours), len(layout.channels)), int)
    total = np.zeros((*counts.shape, len(layout.regions), len(names)))
    for moments in iterate_moments(parts):
        is_finite = np.isfinite(moments).all((2, 3))
        if layout.anomalies:
            acc = METRICS["acc"](dict(zip(names, np.moveaxis(moments, -1, 0))).__getitem__, layout.members)
            moments = np.concatenate([moments, acc[..., None]], -1)
        counts += is_finite
        total += np.where(is_finite[..., None, None], moments, 0 if skip_missing else np.nan)
    means = dict(zip(names, np.moveaxis(total / counts[..., None, None], -1, 0)))
    ranks, spectra = (sum(_load_sum(part, name) for part in parts) for name in ("ranks", "spectra"))
    spectrum_counts = counts[[layout.lead_hours.index(hours) for hours in layout.spectrum_hours]]
    ranks, spectra = ranks / counts[..., None, None], spectra / spectrum_counts[:, None, :, None, None]
    return Totals(layout, starts, means, counts, ranks, spectra)


def _load_sum(part: Path, name: str) -> Any:
    with np.load(part / "sums.npz") as arrays:
        return arrays[name]


def write_metrics(path: Path, totals: Totals, skip_missing: bool = False) -> None:
    cells = list(_iterate_cells(totals, totals.layout.lead_hours, skip_missing))
    rows = ((name, *cell, f"{array[i]:.9g}") for name, array in totals.metrics.items() for i, cell in cells)
    write_rows(path, ("metric", *CELL_COLUMNS, "value"), rows)


def write_ranks(path: Path, totals: Totals) -> None:
    """Write the rank histograms. At rank 0 the truth is below every member. One member gives no rows."""
    cells = _iterate_cells(totals, totals.layout.lead_hours if totals.layout.members > 1 else (), True)
    rows = (
        (*cell, rank, f"{frequency:.6g}")
        for index, cell in cells
        for rank, frequency in enumerate(totals.ranks[index].tolist())
    )
    write_rows(path, (*CELL_COLUMNS, "rank", "frequency"), rows)


def write_spectra(path: Path, totals: Totals) -> None:
    """Write the zonal spectra. A box contains no complete latitude circle, so it has no rows."""
    boxes, cells = totals.layout.boxes, _iterate_cells(totals, totals.layout.spectrum_hours, True)
    rows = (
        (*cell, wavenumber, f"{forecast:.6g}", f"{truth:.6g}")
        for (lead, channel, region), cell in cells
        if region not in boxes
        for wavenumber, (forecast, truth) in enumerate(totals.spectra[lead, :, channel, region].T.tolist())
    )
    write_rows(path, (*CELL_COLUMNS, "wavenumber", "forecast", "truth"), rows)


def _iterate_cells(
    totals: Totals, lead_hours: Sequence[float], skip_missing: bool
) -> Iterator[tuple[tuple[int, int, int], tuple[str, int | None, str, str]]]:
    """Yield the index (lead, channel, region) of each row, and its `CELL_COLUMNS`."""
    layout = totals.layout
    axes = enumerate(layout.channels), enumerate(layout.regions), enumerate(lead_hours)
    for (c, channel), (r, region), (k, hours) in itertools.product(*axes):
        if not skip_missing or totals.finite_counts[layout.lead_hours.index(hours), c]:
            yield (k, c, r), (channel.variable, channel.level, region, f"{hours:g}")


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(itertools.chain([header], rows))
