"""Write a system's score directory: all that tables and figures read, without data or weights."""

import itertools
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from otter.core.run_directory import COST_FILE, CURVES_FILE, SETTINGS_FILE, WEIGHTS_FILE, verify_run
from otter.evaluation.diagnostics import check_finite
from otter.evaluation.layout import METADATA_FILE, PART_FORMAT, SCORES_FORMAT
from otter.evaluation.metrics import iterate_moments, merge_parts, write_metrics, write_ranks, write_spectra
from otter.runtime.checksums import CHECKSUMS_FILE, CORRUPTION_MARKER, verify_checksums, write_artifact
from otter.runtime.errors import OtterError
from otter.runtime.files import copy_file, read_record, write_record

logger = logging.getLogger(__name__)


def write_score_directory(parts: Sequence[Path], lineage: Mapping[str, Path], out: Path) -> None:
    """Merge `parts` into `out`. `lineage` has each run directory that counts in the cost, oldest first."""
    for part in parts:
        verify_checksums(part)
    for run_directory in lineage.values():
        if (run_directory / WEIGHTS_FILE).exists():  # an ancestor's weights may have been deleted
            verify_run(run_directory)
    records = [read_record(part / METADATA_FILE, PART_FORMAT) for part in parts]
    record = records[0] | {"lineage": list(lineage), "seconds": sum(r["seconds"] for r in records)}
    with write_artifact(out) as directory:
        # Copy the first part's files that need no merging: its maps, and VRMSE, which is scored in one part.
        excluded = (METADATA_FILE, CHECKSUMS_FILE, CORRUPTION_MARKER, "part.json", "moments.npy", "sums.npz")
        shutil.copytree(parts[0], directory, ignore=shutil.ignore_patterns(*excluded), dirs_exist_ok=True)
        if "headline" in record:
            record |= _write_metrics(parts, records[0], directory)
        for name, run_directory in lineage.items():
            for file in (COST_FILE, SETTINGS_FILE, CURVES_FILE):
                copy_file(run_directory / file, directory / "runs" / name / file)
        write_record(directory / "system.json", SCORES_FORMAT, record)


def _write_metrics(parts: Sequence[Path], metadata: dict[str, Any], directory: Path) -> dict[str, Any]:
    external = "test_starts" in metadata  # only external forecasts can have missing data
    totals, headline = merge_parts(parts, skip_missing=external), list(metadata["headline"].values())
    if list(totals.starts) != metadata["starts"]:
        raise OtterError(
            f"The parts in {parts[0].parent} hold {len(totals.starts)} starts, expected each of the test's "
            f"{len(metadata['starts'])} once. Delete that directory, and run again."
        )
    layout, counts = totals.layout, totals.finite_counts
    if external:
        check_finite(totals, parts, np.ones((len(totals.starts), len(counts)), bool), metadata["advice"])
    elif leads := np.flatnonzero((counts < len(totals.starts)).any(1)).tolist():
        logger.warning(f"Some forecasts are not finite at {layout.lead_hours[leads[0]]:g} h, and score nan.")
    write_metrics(directory / "metrics.csv", totals, skip_missing=external)
    write_ranks(directory / "ranks.csv", totals)
    write_spectra(directory / "spectra.csv", totals)
    region = list(layout.regions).index("global")  # `series` is (start, K, headline channel, moment)
    series = np.array([moments[:, headline, region] for moments in iterate_moments(parts)], np.float32)
    # Gains are paired by start, so a start with a missing headline field is excluded from all gains.
    complete = (np.isfinite(series).all(3) | (counts[:, headline] == 0)).all((1, 2)) | (not external)
    if external and not np.isfinite(series[complete]).any():
        raise OtterError("No start of the forecast is finite in all headline channels. Check the files.")
    np.savez(directory / "starts.npz", **dict(zip(layout.moments, np.moveaxis(series[complete], -1, 0))))
    return {"starts": list(itertools.compress(totals.starts, complete)), **layout.model_dump()}
