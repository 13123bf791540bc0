"""From the stored frames to a dataset: bad frames, the split, statistics, climatology and the report."""

import logging
import os
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from otter.config.dataset import SPLITS, SplitSettings
from otter.config.record import Period
from otter.core.task import Task
from otter.data.climatology import write_climatology
from otter.data.io.catalogue import format_time
from otter.data.prepare.quality import find_constant_channels, find_defects
from otter.data.prepare.report import group_defects, write_report
from otter.data.statistics import compute_moments, merge_statistics
from otter.data.store import FIELDS_STORE, FORMAT, open_task_array, read_arrays, write_arrays
from otter.data.windows import Timeline
from otter.runtime.errors import OtterError
from otter.runtime.files import remove_partial_files, write_record

logger = logging.getLogger(__name__)


def summarise_frames(
    moments_path: Path, settings: SplitSettings, dataset_path: Path, simulated: bool, threads: int
) -> None:
    record, arrays = read_arrays(moments_path)
    task, times, static = Task.model_validate(record["task"]), arrays["times"], arrays["static"]
    store, directory = moments_path.parent / FIELDS_STORE, dataset_path.parent
    state = open_task_array(store, "state", task, arrays["states"][:, 0])
    defects = find_defects(task, arrays, dict(record["faults"]), state, settings.jump_factor)
    timeline = Timeline(times, ~np.isin(np.arange(len(times)), list(defects)), task.step_hours, {})
    _check_bad_fraction(timeline, defects, settings.max_bad_fraction)
    valid_times = times[timeline.valid_frames]
    periods = dict(settings.split) if settings.split else _split_by_fractions(valid_times, settings.fractions)
    timeline = replace(timeline, periods=periods)
    for name, period in periods.items():
        if not (timeline.valid_steps & timeline.mask_period(period)).any():
            raise OtterError(
                f"The {name} period ({period}) is empty: valid frames span {format_time(valid_times[0])} to "
                f"{format_time(valid_times[-1])}, and it needs two consecutive ones. Change dataset.split."
            )

    training = np.flatnonzero(timeline.mask_period(periods["train"]) & timeline.valid_frames)
    if not len(steps := timeline.find_starts("train", 1, 1) + 1):
        raise OtterError(f"The train period ({periods['train']}) has no two consecutive valid frames.")
    static_moments = compute_moments(static)[None]
    statistics = merge_statistics(arrays["states"][training], arrays["increments"][steps], static_moments)
    directory.mkdir(parents=True, exist_ok=True)
    remove_partial_files(directory)
    calendar = write_climatology(directory / "climatology.zarr", state, task, times, training, threads)
    metadata = {"times": times, "good": timeline.valid_frames, "static": static}
    write_arrays(directory / "arrays.npz", {}, **metadata, **vars(statistics))
    constant = find_constant_channels(task, arrays["states"][timeline.valid_frames])
    notes = [*record["notes"], *(f"{name} is the same everywhere, in every frame." for name in constant)]
    report = directory / "data_report.md"
    write_report(report, task, timeline, defects, notes, statistics, calendar, store, simulated)
    content = {
        "kind": "weather",
        "simulated": simulated,
        "store": os.path.relpath(store, directory),
        "periods": {name: period.to_dict() for name, period in periods.items()},
        "climatology": calendar,
        "task": task.model_dump(),
    }
    write_record(dataset_path, FORMAT, content)
    gap_count = (~timeline.consecutive).sum() - 1
    logger.info("%d frames; bad: %d; gaps: %d. Data report: %s", len(times), len(defects), gap_count, report)


def _check_bad_fraction(timeline: Timeline, defects: dict[int, str], limit: float) -> None:
    times, valid = timeline.times, timeline.times[timeline.valid_frames]
    if len(defects) <= limit * len(times) and len(valid):
        return
    groups = group_defects(times, defects)
    raise OtterError(
        f"{len(defects)} of {len(times)} frames are bad, more than dataset.max_bad_fraction ({limit:g}):"
        + "".join(f"\n  {span}: {reason}" for span, _, reason in groups[:10])
        + "\n  ..." * (len(groups) > 10)
        + (f"\nValid frames span {format_time(valid[0])} to {format_time(valid[-1])}." if len(valid) else "")
        + "\nRepair the data, or raise the limit to train without these frames."
    )


def _split_by_fractions(valid_times: np.ndarray, fractions: tuple[float, float, float]) -> dict[str, Period]:
    times = valid_times.astype("datetime64[s]").tolist()
    edges = [0, *(round(fraction * len(times)) for fraction in np.cumsum(fractions))]
    if min(np.diff(edges)) < 1:
        raise OtterError(
            f"The data has only {len(times)} valid frames, from {times[0]} to {times[-1]}: too few to split "
            "into training, validation and test periods."
        )
    return {name: Period(first=times[a], last=times[b - 1]) for name, (a, b) in zip(SPLITS, pairwise(edges))}
