"""Commands that get Ctrl-C or SIGTERM inside a critical section."""

import signal
import subprocess
import sys

import pytest

from tests.data.samples import save_dataset
from tests.inference.models import make_weather, write_model

pytestmark = pytest.mark.slow

# The signal arrives while xarray holds its lock on the output, which its clean-up needs.
WHILE_LOCKED = """
import signal, traceback
from xarray.backends.locks import CombinedLock
from otter.cli import main

release, sent = CombinedLock.__exit__, []
def release_after_signal(*arguments):
    if not sent and any(frame.name == "dump_to_store" for frame in traceback.extract_stack()):
        sent.append(True)
        signal.raise_signal({number})
    release(*arguments)
CombinedLock.__exit__ = release_after_signal
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
# Like zarr, the thread creates missing directories.
WHILE_WRITING = """
import itertools, pathlib, signal, threading
from otter.runtime.files import write_atomically
from otter.runtime.temporary import exit_on_signals

def write():
    for number in itertools.count():
        (temporary_path / str(number)).mkdir(parents=True)
        if number == 500:
            is_writing.set()

signal.signal(signal.SIGINT, signal.SIG_IGN)
exit_on_signals()
with write_atomically(pathlib.Path("-it's $(touch expanded).zarr")) as temporary_path:
    is_writing = threading.Event()
    threading.Thread(target=write, daemon=True).start()
    is_writing.wait()
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGTERM)
"""
# Replacing a directory takes two renames, and the signal arrives between them.
WHILE_SWAPPING = """
import pathlib, signal
from otter.runtime.files import write_atomically
from otter.runtime.temporary import exit_on_signals

exit_on_signals()
pathlib.Path.replace = lambda *_: signal.raise_signal(signal.SIGTERM)
with write_atomically(pathlib.Path("f.zarr")) as temporary_path:
    temporary_path.mkdir()
"""


def run_program(directory, program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert not process.stderr
    return process.returncode


@pytest.mark.parametrize(
    ("command", "number"),
    [
        ("forecast --model run --input in.nc", signal.SIGINT),
        ("regrid in.nc --grid 8x4", signal.SIGTERM),
    ],
)
def test_a_signal_inside_xarray_exits_and_leaves_no_output(tmp_path, command, number):
    save_dataset(make_weather(), tmp_path / "in.nc")
    write_model(tmp_path / "run", head_scale=0)
    program = WHILE_LOCKED.format(number=int(number))
    assert run_program(tmp_path, program, *command.split(), "--out", "new/f.nc") == 128 + number
    assert not any((tmp_path / "new").iterdir())


def test_sigterm_halts_writer_threads_and_keeps_the_old_output_while_sigint_is_ignored(tmp_path):
    (old := tmp_path / "-it's $(touch expanded).zarr").mkdir()
    (old / "0").write_text("old content")
    assert run_program(tmp_path, WHILE_WRITING) == 128 + signal.SIGTERM
    assert sorted(tmp_path.rglob("*")) == [old, old / "0"]


def test_a_signal_between_the_renames_preserves_the_old_directory(tmp_path):
    (old := tmp_path / "f.zarr").mkdir()
    (old / "0").write_text("old content")
    assert run_program(tmp_path, WHILE_SWAPPING) == 128 + signal.SIGTERM
    assert [file.read_text() for file in tmp_path.glob(".f.zarr.*.old/0")] == ["old content"]


def test_a_command_that_loaded_triton_exits_without_output(tmp_path):
    pytest.importorskip("triton")
    program = "from otter.runtime.process import *\n"
    program += "with run_as_command(), pause_garbage_collection():\n    import otter.kernels.stage"
    assert run_program(tmp_path, program) == 0
