"""Temporary directories that are deleted when their block ends or a signal stops the process."""

import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event, current_thread, main_thread

_active_directories: set[str] = set()


@contextmanager
def create_temporary_directory(
    parent_directory: Path | None = None, prefix: str = "otter-"
) -> Iterator[Path]:
    directory = tempfile.TemporaryDirectory(prefix=prefix, dir=parent_directory)
    _active_directories.add(directory.name)
    try:
        with directory:
            yield Path(directory.name)
    finally:
        _active_directories.discard(directory.name)


def exit_on_signals() -> None:
    """Make Ctrl-C and SIGTERM delete the temporary directories and end the process immediately."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # a shell's background jobs ignore Ctrl-C
            signal.signal(signal_number, _handle_signal)


def _handle_signal(signal_number: int, frame: object) -> None:
    """Exit without unwinding, which could deadlock xarray's clean-up on its file lock."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a job gets Ctrl-C from the terminal and from its client
        signal.signal(number, signal.SIG_IGN)
    # Block the other threads at their next file operation, so that they stop writing to the directories.
    sys.addaudithook(lambda *_: current_thread() is main_thread() or Event().wait())
    time.sleep(0.1)  # lets operations in progress finish
    os.closerange(3, 2**16)  # NFS cannot remove a directory that contains an open file
    for path in list(_active_directories):
        shutil.rmtree(path, ignore_errors=True)
    os._exit(128 + signal_number)
