"""The checks of prepared data that 0.2.0 lacked. They read stored records, and never the source."""

import logging
from pathlib import Path

import numpy as np

from otter.core.task import Task
from otter.data.io.catalogue import ANALYSIS_RANK_LIMIT, Catalogue, format_time, group_parts_by_channel
from otter.data.prepare.forecast_steps import compute_lead_hours, describe_leads, drop_long_steps
from otter.data.prepare.quality import find_defects
from otter.data.store import FIELDS_STORE, open_task_array, read_arrays

logger = logging.getLogger(__name__)


def check_frames(frames: Path) -> str | None:
    """Say which times or leads in the directory `frames` were misread, if any."""
    record, arrays = read_arrays(frames / "index.npz")
    if "lead" in (arrays["entries"].dtype.names or ()):
        return None
    parts, times = Catalogue.from_record(record["catalogue"], arrays["entries"]).parts, arrays["times"]
    for part in (part for part in parts if part.name and part.axes.get("time") in ("time", "date")):
        if np.ptp(part.entries["rank"]) > 2 * ANALYSIS_RANK_LIMIT:
            return f"the lead of '{part.name}' was added to a time that may already have held it"
    channels = Task.model_validate(record["task"]).channels
    hours = compute_lead_hours(group_parts_by_channel(parts, channels), times)
    expected = compute_lead_hours(group_parts_by_channel(drop_long_steps(parts, []), channels), times)
    if (mixed := hours != expected).any():
        return (
            f"{mixed.sum()} frames from {format_time(times[mixed][0])} on are forecast steps among analyses"
        )
    for text in describe_leads(hours):
        logger.warning("in %s, %s", frames, text)
    return None


def check_split(frames: Path, split: Path, jump_factor: float) -> str | None:
    """Say which bad frames the directory `split` takes as good, if any."""
    if (split / "checked.json").exists():  # by a release from 0.3.0 on
        return None
    record, arrays = read_arrays(frames / "moments.npz")
    task, is_valid = Task.model_validate(record["task"]), read_arrays(split / "arrays.npz")[1]["good"]
    state = open_task_array(frames / FIELDS_STORE, "state", task)
    defects = find_defects(task, arrays, dict(record["faults"]), state, jump_factor)
    if not (missed := [frame for frame in defects if is_valid[frame]]):
        return None
    time = format_time(arrays["times"][missed[0]])
    return f"{len(missed)} bad frames were used. At {time}, {defects[missed[0]]}"
