"""Report a run's progress: its curves, TensorBoard and the progress bar."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from otter.core.run_directory import PROGRESS_FILE
from otter.runtime.errors import OtterError
from otter.runtime.files import write_record
from otter.training.progress import COLUMNS, Progress
from otter.training.trainer import StepResult

REPORT_INTERVAL_SECONDS = 5


class DivergenceError(OtterError):
    """The loss or the gradient is not finite."""


class Monitor:
    """Reads each step's loss only after the next step is queued, so that a GPU never waits for the host."""

    def __init__(self, name: str, progress: Progress, steps: int, directory: Path, enabled: bool) -> None:
        self.progress, done = progress, len(progress.curves)
        # The lead count, learning rate and result of the last step, and the event that ends its transfer.
        self.pending: list[tuple[int, float, StepResult, torch.cuda.Event | None]] = []
        self.origin = time.perf_counter() - progress.seconds
        self.cpu_origin = time.process_time() - (progress.cpu_seconds or 0)
        self.report_path, self.next_report_time = directory / PROGRESS_FILE if enabled else None, 0.0
        interval = 0.5 if sys.stderr.isatty() else 20
        self.bar = tqdm(
            desc=name, total=steps, initial=done, unit="step", disable=not enabled, mininterval=interval
        )
        self.writer = None
        if enabled:  # `purge_step` hides what an interrupted job logged after its last checkpoint
            self.writer = SummaryWriter(directory / "tensorboard", purge_step=done + 1, flush_secs=30)

    def record_step(self, leads: int, learning_rate: float, result: StepResult) -> None:
        host_result = result._replace(values=result.values.to("cpu", non_blocking=True))
        copy_event = torch.cuda.current_stream().record_event() if result.values.is_cuda else None
        self._flush_pending()
        self.pending.append((leads, learning_rate, host_result, copy_event))

    def record_validation(self, loss: float, seconds: float) -> None:
        _require_finite("validation loss", loss, len(self.progress.curves))
        self.progress.curves[-1][-1] = loss
        self.progress.validation_seconds += seconds
        self._log_scalars({"validation_loss": loss})

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude the block from the training time. On entry, all steps so far are complete and finite."""
        self._flush_pending()
        start, cpu_start = time.perf_counter(), time.process_time()
        if self.progress.cpu_seconds is not None:
            self.progress.cpu_seconds = cpu_start - self.cpu_origin
        yield
        self.cpu_origin += time.process_time() - cpu_start
        self.origin += time.perf_counter() - start

    def close(self) -> None:
        self.bar.close()
        if self.writer:
            self.writer.close()

    def _flush_pending(self) -> None:
        while self.pending:
            leads, learning_rate, result, copy_event = self.pending.pop()
            if copy_event:
                copy_event.synchronize()
            step, (loss, norm) = len(self.progress.curves) + 1, result.values.tolist()
            _require_finite("loss", loss, step)
            _require_finite("gradient", norm, step)
            row = [step, time.perf_counter() - self.origin, leads, learning_rate, loss, norm, math.nan]
            self.progress.curves.append(row)
            self.progress.flops += result.flops
            self._log_scalars(dict(zip(COLUMNS[2:-1], row[2:-1])))
            self.bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            self.bar.update()
            self._write_report()

    def _write_report(self) -> None:
        """Update the file that `otter status` reads."""
        curves, steps = self.progress.curves, self.bar.total
        if self.report_path and (time.monotonic() >= self.next_report_time or len(curves) == steps):
            first, last = curves[-min(len(curves), 100)], curves[-1]
            step_seconds = (last[1] - first[1]) / (last[0] - first[0]) if len(curves) > 1 else last[1]
            report = {"step": len(curves), "steps": steps, "loss": last[4], "step_seconds": step_seconds}
            write_record(self.report_path, 1, report)
            self.next_report_time = time.monotonic() + REPORT_INTERVAL_SECONDS

    def _log_scalars(self, scalars: dict[str, float]) -> None:
        if self.writer:
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, len(self.progress.curves))


def _require_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise DivergenceError(f"The {name} is {value} at step {step}. Try a lower training.learning_rate.")
