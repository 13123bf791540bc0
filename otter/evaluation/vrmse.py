"""The Well's protocol and the paper's, each with its VRMSE, derived from the scorer's moments."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otter.config.tasks import ROLLOUT_STEPS, SPLIT_DIRECTORIES
from otter.core.jobs import ScoreJob, WellProtocol
from otter.core.task import Task
from otter.data.well.trajectories import TrajectoryDataset
from otter.evaluation.driver import Forecasts, PartSpec, split_batches
from otter.evaluation.layout import Layout
from otter.evaluation.metrics import write_rows
from otter.evaluation.scorer import Scorer
from otter.evaluation.selection import select_evenly

logger = logging.getLogger(__name__)
EPSILON, PAPER_EPSILON = 1e-7, 1e-6
MAPPED_STEPS = (1, 6, 12, 30)
TRAJECTORY_STEPS = (5, 20, 35, 50, 65)  # of the paper's Figure 28


def create_scorer(task: Task, members: int, device: torch.device) -> Scorer:
    axes = task.model_dump(include={"channels", "latitude", "longitude", "flat"})
    axes |= {"regions": {"global": (-90, 90)}, "lead_hours": (0,), "spectrum_hours": ()}
    return Scorer(Layout(**axes, members=members, anomalies=True), device)


def compute_vrmses(scorer: Scorer, forecast: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return The Well's VRMSE (B, C) and the paper's, of the member mean of `forecast` (B, M, C, H, W).

    Each is sqrt(MSE / (variance + epsilon)) in physical units, with the spatial variance of `truth`
    (B, C, H, W). The Well's variance is the unbiased one, and the paper's divides by the cell count.
    """
    # With a frame's spatial mean as its climatology, the mean square of its anomaly is its variance.
    mean = truth.mean((-2, -1), keepdim=True).expand_as(truth)
    means = dict(zip(scorer.layout.moments, scorer.score_lead(0, forecast, truth, mean)[:, :, 0].unbind(-1)))
    error, variance = means["squared_error"], means["truth_anomaly"]
    cell_count = truth.shape[-2] * truth.shape[-1]
    unbiased = variance * (cell_count / (cell_count - 1))
    return (error / (unbiased + EPSILON)).sqrt(), (error / (variance + PAPER_EPSILON)).sqrt()


def _iterate_rows(arrays: dict[str, np.ndarray], channels: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of vrmse.csv. Each protocol's array is (window, C) or (trajectory, step, C)."""
    for protocol, array in arrays.items():
        for step, values in enumerate(array.swapaxes(0, 1) if array.ndim == 3 else [array], 1):
            for name, column in zip([*channels, "all"], [*values.T, values.mean(1)]):
                yield protocol, step, name, f"{column.mean(dtype=float):.7g}", f"{np.median(column):.7g}"


class WellForecasts(Forecasts):
    dataset: TrajectoryDataset

    def __init__(self, job: ScoreJob, device: torch.device) -> None:
        super().__init__(job, TrajectoryDataset(job.dataset_path), device)
        self.scorer = create_scorer(self.dataset.task, job.members, device)

    def _score_rollouts(self, name: str, starts: np.ndarray, lead_count: int, part: PartSpec) -> np.ndarray:
        """Return both VRMSEs (2, start, K, C), kept on the device and checkpointed in journal `name`."""
        journal, groups = part.open_journal(f"{name}_vrmses"), split_batches(starts, part.batch_size)
        zeros = np.zeros((2, len(starts), lead_count, len(self.dataset.task.channels)), np.float32)
        values = torch.from_numpy(journal.arrays.get("values", zeros)).to(self.device)
        batches = self.load_batches(groups[journal.batch_count :], lead_count)
        for batch, rows in zip(batches, values.split(part.batch_size, 1)[journal.batch_count :]):
            for lead, state in enumerate(self.iterate_states(batch, lead_count)):
                rows[:, :, lead] = torch.stack(compute_vrmses(self.scorer, state, batch.target[:, lead]))
            journal.advance(lambda: {"values": values.cpu().numpy()}, journal.batch_count + 1 == len(groups))
        return values.cpu().numpy()

    def _forecast_fields(self, start: int, steps: Sequence[int]) -> np.ndarray:
        """Return (step, first member or truth, C, H, W) at the ascending `steps` after frame `start`."""
        (batch,) = self.load_batches([np.array([start])], steps[-1])
        fields = [
            torch.stack([state[0, 0], batch.target[0, lead]]).cpu().numpy()
            for lead, state in enumerate(self.iterate_states(batch, steps[-1]))
            if lead + 1 in steps
        ]
        return np.stack(fields)

    def _write_maps(self, start: int, step_count: int, directory: Path) -> None:
        steps = sorted({min(step, step_count) for step in MAPPED_STEPS})
        # `fields` is (mapped step, forecast or truth, H, W) of channel 0; `static` is the first one, if any.
        fields, static = self._forecast_fields(start, steps)[:, :, 0], self.dataset.read_sample_static(start)
        np.savez(directory / "maps.npz", fields=fields, steps=steps, static=static[:1])

    def _write_trajectory(self, start: int, step_count: int, directory: Path) -> None:
        """Write all channels at TRAJECTORY_STEPS, which are scaled down to fit a shorter rollout."""
        factor = min(1, step_count / TRAJECTORY_STEPS[-1])
        steps = sorted({max(1, round(factor * step)) for step in TRAJECTORY_STEPS})
        first_frame = start + 1 - self.dataset.offsets[self.dataset.find_trajectory(start)]
        fields = self._forecast_fields(start, steps)
        np.savez(directory / "trajectory.npz", fields=fields, steps=steps, first_frame=first_frame)

    def _score_paper_rollouts(
        self, first_frame: int, starts: np.ndarray, step_count: int, part: PartSpec, directory: Path
    ) -> dict[str, np.ndarray]:
        """Score rollouts that predict `first_frame` and all later frames, if the trajectories allow them.

        `starts` has each trajectory's first window, from which the shortest allows `step_count` steps.
        """
        offset, history = first_frame - self.job.history, self.job.history
        if not 0 <= offset < step_count:
            logger.warning(
                f"The paper's rollouts are not scored: rollout_start is {first_frame}, and must be from "
                f"{history} (the input frames) to {history + step_count - 1} (the last frame)."
            )
            self._write_trajectory(starts[0], step_count, directory)
            return {}
        self._write_trajectory(starts[0] + offset, step_count - offset, directory)
        _, values = self._score_rollouts("paper_rollout", starts + offset, step_count - offset, part)
        return {"paper_rollout": values}

    def score_part(self, part: PartSpec, directory: Path) -> dict[str, Any]:
        """Score one step from every test window, and each protocol's rollout of every test trajectory."""
        job, dataset, task = self.job, self.dataset, self.dataset.task
        assert isinstance(job.protocol, WellProtocol) and part.total == 1
        starts = dataset.find_starts("test", job.history, 1)
        trajectories = dataset.find_trajectory(starts)
        selected = np.isin(trajectories, select_evenly(np.unique(trajectories), job.protocol.trajectories))
        starts, trajectories = starts[selected], trajectories[selected]
        _, first_windows, window_counts = np.unique(trajectories, return_index=True, return_counts=True)
        first_starts, step_count = starts[first_windows], int(window_counts.min())
        one_step, paper_one_step = self._score_rollouts("one_step", starts, 1, part)[:, :, 0]
        rollout, _ = self._score_rollouts("rollout", first_starts, min(ROLLOUT_STEPS, step_count), part)
        arrays: dict[str, Any] = {"one_step": one_step, "rollout": rollout}
        if first_frame := job.protocol.rollout_start:
            arrays["paper_one_step"] = paper_one_step
            arrays |= self._score_paper_rollouts(first_frame, first_starts, step_count, part, directory)
        if not all(np.isfinite(values).all() for values in arrays.values()):
            logger.warning("Some forecasts are not finite, and score nan.")
        names = [channel.name for channel in task.channels]
        columns = ("protocol", "step", "variable", "mean", "median")
        write_rows(directory / "vrmse.csv", columns, _iterate_rows(arrays, names))
        # A one-step array is (window, C), `owners` each window's trajectory, a rollout (trajectory, step, C).
        np.savez(directory / "vrmse.npz", **{"one_step": one_step, "owners": trajectories} | arrays)
        self._write_maps(starts[0], rollout.shape[1], directory)
        return {
            "dataset": job.protocol.dataset,
            "shape": task.shape,
            "channels": names,
            "statics": task.statics,
            "frames": int(np.diff(dataset.offsets).min()),
            "trajectories": {split: int((dataset.splits == split).sum()) for split in SPLIT_DIRECTORIES},
            "history": job.history,
            "members": job.members,
        } | ({"rollout_start": first_frame} if first_frame else {})
