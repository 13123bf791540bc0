"""Stop a job early enough to save its state, and resume it in a new allocation.

Under SLURM's default process tracking no signal reaches child processes, so a job polls its time limit.
"""

import logging
import math
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from otter.runtime.errors import Interrupted
from otter.runtime.slurm import run_slurm

# The time limit can change: an administrator extends it, or a preemption's grace time begins.
POLL_SECONDS = 60


class StopSignal(threading.Event):
    """An event that SIGTERM and Ctrl-C set, with the allocation's deadline."""

    def __init__(self, margin_seconds: float = 0, requeues: bool = False) -> None:
        super().__init__()
        self.margin_seconds, self.requeues, self.deadline = margin_seconds, requeues, math.inf
        self._is_requested = False

    def request_once(self) -> None:
        """Set the event from a signal handler. A second signal inside `set` would deadlock on its lock."""
        if not self._is_requested:
            self._is_requested = True
            self.set()

    def is_due(self, needed_seconds: float) -> bool:
        """Return True if the job must save now, given that saving later could take `needed_seconds`."""
        return self.is_set() or time.monotonic() + self.margin_seconds + needed_seconds >= self.deadline


def parse_seconds_left(text: str) -> float:
    """Parse squeue's [days-][hours:]minutes:seconds, UNLIMITED, or INVALID (the limit has passed)."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())):
        return 0 if "INVALID" in text else math.inf
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1)))


def _poll_deadline(stop: StopSignal, job_id: str) -> None:
    while True:
        request_time = time.monotonic()
        with suppress(subprocess.SubprocessError):  # if the controller is busy, keep the last deadline
            text = run_slurm("squeue", ["--all", "--noheader", f"--jobs={job_id}", "--format=%L"])
            stop.deadline = request_time + parse_seconds_left(text)
        time.sleep(POLL_SECONDS if stop.deadline < math.inf else POLL_SECONDS / 4)


@contextmanager
def watch_for_stop(margin_seconds: float = 0, requeue: bool = False) -> Iterator[StopSignal]:
    """Yield a StopSignal. Set `requeue` only if the allocation is for this job alone, not the user's."""
    job_id = os.environ.get("SLURM_JOB_ID")
    stop = StopSignal(margin_seconds, requeue and job_id is not None)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop.request_once())
    if job_id and os.environ.get("RANK", "0") == "0":
        threading.Thread(target=_poll_deadline, args=(stop, job_id), daemon=True).start()
    try:
        yield stop
    except Interrupted as reason:
        if stop.requeues and not stop.is_set():
            logging.getLogger(__name__).info("%s Queueing the job again.", reason)
            # This ends the job. If SLURM rejects it, the job fails instead and Snakemake retries it.
            try:
                run_slurm("scontrol", ["requeue", str(job_id)])
            except subprocess.SubprocessError as error:
                logging.getLogger(__name__).warning("scontrol failed: %s", getattr(error, "stderr", error))
        raise
