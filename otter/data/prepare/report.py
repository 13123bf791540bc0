"""The data report: what was prepared, and what was excluded and why."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

import numpy as np

from otter.core.task import Statistics, Task
from otter.data.io.catalogue import format_time
from otter.data.windows import Split, Timeline
from otter.runtime.files import write_atomically

HISTORY = 4  # windows are counted with the paper's pretraining history


def group_defects(times: np.ndarray, defects: dict[int, str]) -> list[tuple[str, int, str]]:
    """Return (time span, frame count, reason) for each run of consecutive frames with the same reason."""
    groups = []
    for (_, reason), run in groupby(enumerate(defects), lambda item: (item[1] - item[0], defects[item[1]])):
        run_times = [format_time(times[frame]) for _, frame in run]
        groups.append((" to ".join(run_times[:1] + run_times[1:][-1:]), len(run_times), reason))
    return groups


def _format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else "None."


def write_report(
    path: Path,
    task: Task,
    timeline: Timeline,
    defects: dict[int, str],
    notes: Sequence[str],
    statistics: Statistics,
    calendar: dict[str, Any],
    store: Path,
    simulated: bool,
) -> None:
    times, step, splits = timeline.times, np.timedelta64(task.step_hours, "h"), []
    all_times = np.arange(times[0], times[-1] + step, step)
    all_valid = [replace(timeline, times=t, valid_frames=np.ones(len(t), bool)) for t in (times, all_times)]
    for split in get_args(Split):
        usable, stored, ideal = (len(t.find_starts(split, HISTORY, 1)) for t in (timeline, *all_valid))
        frame_count = timeline.mask_period(period := timeline.periods[split]).sum()
        splits.append((split, period, frame_count, usable, stored - usable, ideal - stored))
    gaps = [
        (format_time(times[n - 1]), format_time(times[n]), (times[n] - times[n - 1]) // step - 1)
        for n in np.flatnonzero(~timeline.consecutive)[1:]
    ]
    channels = (
        (channel.name, f"`{channel.units}`", *(f"{value:.5g}" for value in values))
        for channel, *values in zip(task.channels, statistics.mean, statistics.std, statistics.increment_std)
    )
    grouping = "hour of day and day of year" if calendar["days"] > 1 else "hour of day"
    span = " to ".join(format_time(np.datetime64(calendar[end])) for end in ("first", "last"))
    first, last, last_valid = map(format_time, (times[0], times[-1], times[timeline.valid_frames][-1]))
    facts = [
        *(["**The data is simulated.** It is not real weather."] if simulated else []),
        f"Frames: {len(times)}, every {task.step_hours} h from {first} to {last} UTC.",
        f"The last complete frame is {last_valid}.",
        f"Grid: {task.shape[1]}x{task.shape[0]}. Predicted channels: {len(task.channels)}.",
        f"Static fields: {', '.join(task.statics) or 'none'}.",
        f"Climatology: by {grouping}, from {span}.",
        f"Store: `{store}`.",
        *(note.replace("<", "&lt;") for note in notes),
    ]
    split_header = ("Split", "Period", "Frames", "Windows", "Lost to bad frames", "Lost to gaps")
    sections = [
        "# Data report\n\n" + "\n".join(f"- {fact}" for fact in facts),
        f"## Split\n\nA window here is {HISTORY} input frames and one target.",
        _format_table(split_header, splits),
        "## Bad frames\n\n" + _format_table(("Time", "Frames", "Reason"), group_defects(times, defects)),
        "## Gaps\n\n" + _format_table(("After", "Before", "Frames missing"), gaps),
        "## Statistics of the training period",
        _format_table(("Channel", "Unit", "Mean", "Std", "Std of one step"), channels),
    ]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
