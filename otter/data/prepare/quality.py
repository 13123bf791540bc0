"""Find frames that are inconsistent with their neighbours: flipped, shifted, zeroed or of another date."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from otter.config.variables import VARIABLES
from otter.core.task import Task
from otter.data.io.catalogue import format_time
from otter.data.statistics import CONSTANT_TOLERANCE
from otter.data.store import FrameArray
from otter.data.windows import Timeline

JUMP_SIGMAS = 8  # beyond the spread of a channel's log increments, seasons and time of day included
MAX_EPISODE = np.timedelta64(32, "D")
FLIP_LATITUDE = partial(np.flip, axis=1)
# The ways in which a file's values can disagree with its coordinates. Each is its own inverse.
TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "upside down": FLIP_LATITUDE,
    "shifted by 180 degrees": lambda fields: np.roll(fields, fields.shape[2] // 2, 2),
    "mirrored from east to west": partial(np.flip, axis=2),
}
MAX_RESIDUAL = 0.6  # a transform that reduces an increment to this fraction is taken as its cause


def find_defects(
    task: Task, arrays: Mapping[str, np.ndarray], prior: dict[int, str], state: FrameArray, factor: float
) -> dict[int, str]:
    """Return the reason for each bad frame, by ascending index. `arrays` has the times and the moments."""
    times, names = arrays["times"], [channel.name for channel in task.channels]
    frames = np.arange(len(times))
    defects = prior | _find_blank_frames(arrays["states"], np.setdiff1d(frames, list(prior)), names)
    timeline = Timeline(times, ~np.isin(frames, list(defects)), task.step_hours, {})
    steps, valid = np.flatnonzero(timeline.valid_steps), np.flatnonzero(timeline.valid_frames)
    constant = find_constant_channels(task, arrays["states"][valid])
    # A transform may begin at a frame that jumps, or that no valid step connects to the previous frame.
    suspects = set(np.setdiff1d(valid[1:], steps).tolist())
    anomalies: dict[int, str] = {}
    limits = np.zeros(len(names))  # the largest RMS increment that is never a jump
    for n, channel in enumerate(task.channels):
        rms = np.sqrt(arrays["increments"][steps, 0, n] ** 2 + arrays["increments"][steps, 1, n])
        limits[n] = factor * np.median(rms) if len(rms) else np.inf
        suspects |= _find_jumps(rms, times, steps, channel.name, factor, anomalies)
        # Repeats are valid in constant channels, and in sea ice and sea temperature (analysed once a day).
        daily = channel.variable in VARIABLES and VARIABLES[channel.variable].masked
        if channel.name not in constant and not (daily and 0 < np.count_nonzero(rms) < len(rms) / 2):
            for frame in steps[rms == 0].tolist():
                anomalies.setdefault(frame, f"{channel.name} repeats the frame before")
    transformed = _find_transformed_frames(state, timeline, suspects, limits, names)
    return dict(sorted((transformed | anomalies | defects).items()))


def find_constant_channels(task: Task, states: np.ndarray) -> list[str]:
    return [task.channels[n].name for n in np.flatnonzero(_is_uniform(states).all(0)).tolist()]


def _is_uniform(states: np.ndarray) -> np.ndarray:
    """Map moments (N, 2, C) to a mask (N, C). Regridding leaves rounding errors in a constant field."""
    return np.asarray(states[:, 1] <= (CONSTANT_TOLERANCE * states[:, 0]) ** 2)


def _find_blank_frames(states: np.ndarray, frames: np.ndarray, names: Sequence[str]) -> dict[int, str]:
    """Return those of `frames` in which a channel is spatially uniform. Unwritten data often reads as 0."""
    blank = _is_uniform(states[frames])
    if not blank.all():  # accept a channel that is always uniform, provided that another one varies
        blank &= ~blank.all(0)
    return {
        int(frames[row]): f"{names[int(n)]} is the same everywhere" for row, n in np.argwhere(blank)[::-1]
    }


def _find_jumps(
    rms: np.ndarray, times: np.ndarray, steps: np.ndarray, name: str, factor: float, defects: dict[int, str]
) -> set[int]:
    """Add the bad frames of channel `name` to `defects`, and return the frames at which it jumps.

    `rms` is its increment at each of `steps`. Frames between a jump and the next are bad, since the second
    reverses the first. For an isolated jump either side may be wrong, so both of its frames are bad.
    """
    nonzero = rms[rms > 0]
    if len(nonzero) < max(4, len(rms) / 2):
        return set()
    median = np.median(nonzero)
    spread = 1.4826 * np.median(np.abs(np.log(nonzero / median)))  # a robust std
    pending = np.flatnonzero(rms > median * max(factor, np.exp(JUMP_SIGMAS * spread))).tolist()
    jumps = set(steps[pending].tolist())
    while pending:
        jump = pending.pop(0)
        frames = range(steps[jump] - 1, steps[jump] + 1)
        if pending and times[steps[pending[0]]] - times[steps[jump]] <= MAX_EPISODE:
            frames = range(steps[jump], steps[pending.pop(0)])
        for frame in frames:
            defects.setdefault(frame, f"{name} jumps by {rms[jump] / median:.1f} times its median step")
    return jumps


def _find_transformed_frames(
    state: FrameArray, timeline: Timeline, suspects: set[int], limits: np.ndarray, names: Sequence[str]
) -> dict[int, str]:
    """Return the frames from each transform to its reversal or to the end. A transform is never weather."""
    times, valid = timeline.times, np.flatnonzero(timeline.valid_frames)
    # By transform and frame, the first channel that shows it. Channels differ in how clearly they do.
    edges: dict[str, dict[int, str]] = {}
    for frame in sorted(suspects):
        previous = int(valid[np.searchsorted(valid, frame) - 1])
        if times[frame] - times[previous] > MAX_EPISODE:  # over longer, the seasons swap the hemispheres
            continue
        old, new = state.read([previous, frame])
        increment = (new - old).std((1, 2))
        for description, transform in TRANSFORMS.items():
            residual = (transform(new) - old).std((1, 2))
            detected = (increment > limits) & (residual < MAX_RESIDUAL * increment)
            # Waves travel from west to east, so a transform in longitude must leave only a normal increment.
            if (detected := detected & ((transform is FLIP_LATITUDE) | (residual < limits))).any():
                edges.setdefault(description, {})[frame] = names[detected.argmax()]
    defects: dict[int, str] = {}
    for description, channels in edges.items():
        bounds = list(channels)
        if bounds[0] == valid[1] and len(bounds) % 2:  # the first frame is the outlier, and already bad
            del bounds[0]
        for first, end in zip(bounds[::2], [*bounds[1::2], len(times)]):
            reason = f"{channels[first]} is {description} from {format_time(times[first])} on"
            defects = dict.fromkeys(range(first, end), f"{reason}, compared with the frames before") | defects
    return defects
