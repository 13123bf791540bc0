"""A job in a fork must be indistinguishable from an ordinary process."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from otter.runtime.fork_server import client
from otter.runtime.fork_server.dispatcher import IS_SUPPORTED, Dispatcher
from tests.commands import run_snakemake
from tests.workflow.small import SMALL

pytestmark = pytest.mark.skipif(not IS_SUPPORTED, reason="the fork server needs Linux")
# Arguments: the address, the libraries, then those of `python -m`.
CLIENT = f"""
import os, sys
sys.path.append({str(Path(client.__file__).parent)!r})
import client
os.seteuid(int(os.environ.get("CLIENT_USER", os.geteuid())))
client.run_in_fork(sys.argv[1], sys.argv[3:], sys.argv[2].split(), os.environ)
print("not served")
"""
WAITING_JOB = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (print("saved", flush=True), os._exit(75)))
signal.signal(signal.SIGINT, lambda *_: os._exit(130))
print(os.getpid(), os.getppid(), flush=True)
time.sleep(60)
"""
# Stands in for Snakemake.
WORKFLOW = """
import os, signal, subprocess, sys
from otter.runtime.fork_server.dispatcher import serve_jobs
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit SIG_IGN
os.environ.pop("OTTER_FORK_SERVER", None)
serve_jobs()
subprocess.run([sys.executable, "-I", "-S", "-c", sys.argv[1], os.environ["OTTER_FORK_SERVER"], "", "job"])
"""


@pytest.fixture
def dispatcher():
    yield (dispatcher := Dispatcher())
    dispatcher.close()


@pytest.fixture
def start_job(dispatcher, tmp_path):
    def start_client(source, *arguments, libraries="", **variables):
        (tmp_path / "job.py").write_text(source)
        command = [sys.executable, "-I", "-S", "-c", CLIENT, dispatcher.address, libraries, "job", *arguments]
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"} | variables
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, umask=0o027, **streams)

    return start_client


def read_output(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output.strip()


def wait_until_ended(*process_ids):
    deadline = time.monotonic() + 20
    for process_id in process_ids:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"process {process_id} is still running"
                time.sleep(0.02)


def test_a_job_has_the_arguments_streams_directory_and_environment_of_its_client(start_job, tmp_path):
    source = """
import atexit, json, os, sys, threading
state = [sys.argv[1:], os.getcwd(), os.environ["CUDA_VISIBLE_DEVICES"], os.umask(0), input(), os.getpgrp()]
print(json.dumps(state))
import colorsys as module
module.file = open("unclosed.txt", "w")
module.file.write("buffered")
threading.Timer(0.1, lambda: print("thread", file=sys.stderr)).start()
atexit.register(lambda: print("handler", file=sys.stderr))
"""
    arguments = ["two words", "line\nbreak", "x" * 100_000]
    for gpu in "01":
        output, errors = start_job(source, *arguments, CUDA_VISIBLE_DEVICES=gpu).communicate("typed\n")
        assert json.loads(output) == [arguments, str(tmp_path), gpu, 0o027, "typed", os.getpgrp()]
        assert errors == "thread\nhandler\n" and (tmp_path / "unclosed.txt").read_text() == "buffered"


@pytest.mark.parametrize(
    ("source", "exit_code", "message"),
    [
        ("raise SystemExit(75)", 75, ""),
        ("raise SystemExit('Error: text')", 1, "Error: text"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", -9, ""),
        ("import os; os.kill(os.getpid(), 15)", -15, ""),
    ],
)
def test_the_client_exits_as_the_job_does(start_job, source, exit_code, message):
    process = start_job(source)
    assert message in process.communicate()[1] and process.returncode == exit_code


def test_libraries_are_imported_once_and_never_used_after_an_edit(start_job, tmp_path):
    (library := tmp_path / "library.py").write_text("import os; IMPORTER = os.getpid()")
    source = "import library, os; print(library.IMPORTER == os.getppid(), {})"
    assert [read_output(start_job(source.format(n), libraries="library")) for n in (1, 2)] == [
        "True 1",
        "True 2",
    ]
    library.write_text("IMPORTER = 0")
    assert read_output(start_job(source, libraries="library")) == "not served"


@pytest.mark.parametrize(
    "library", ["import threading, time; threading.Thread(target=time.sleep, args=[60]).start()", "1 / 0"]
)
def test_a_library_that_starts_a_thread_or_fails_is_not_forked(start_job, tmp_path, library):
    (tmp_path / "library.py").write_text(library)
    assert [read_output(start_job("", libraries="library")) for _ in range(2)] == ["not served"] * 2


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
def test_another_user_is_not_served(start_job, dispatcher):
    assert read_output(start_job("print('served')", CLIENT_USER="65534")) == "not served"
    assert not dispatcher._servers


def test_a_signal_to_the_client_reaches_the_job(start_job):
    process = start_job(WAITING_JOB)
    process.stdout.readline()
    time.sleep(0.2)  # the client installs its handlers as the job starts
    process.terminate()
    assert process.communicate()[0] == "saved\n" and process.returncode == 75


@pytest.mark.parametrize("target", ["client", "server"])
def test_the_job_ends_when_its_client_or_server_is_killed(start_job, target):
    process = start_job(WAITING_JOB)
    job_id, server_id = map(int, process.stdout.readline().split())
    os.kill(server_id if target == "server" else process.pid, signal.SIGKILL)
    process.communicate(timeout=20)
    assert process.returncode == -signal.SIGKILL
    wait_until_ended(job_id)


@pytest.mark.parametrize(
    ("send_signal", "number"),
    [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL), (os.killpg, signal.SIGINT)],
)
def test_no_process_outlives_the_workflow(tmp_path, send_signal, number):
    (tmp_path / "job.py").write_text(WAITING_JOB)
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "text": True,
        "start_new_session": True,
    }
    with subprocess.Popen([sys.executable, "-c", WORKFLOW, CLIENT], cwd=tmp_path, **options) as workflow:
        workflow.stdout.readline()
        descendants = [process.pid for process in psutil.Process(workflow.pid).children(recursive=True)]
        assert len(descendants) == 3
        send_signal(workflow.pid, number)
        wait_until_ended(workflow.pid, *descendants)
        assert send_signal is os.killpg or workflow.stdout.read() == "saved\n"


def test_each_job_has_its_own_cpu_time_and_peak_memory_and_the_workflow_their_total(start_job, dispatcher):
    source = """
import resource, sys, time
start = time.process_time()
block = b"x" * int(sys.argv[1])
while time.process_time() < start + 0.3: pass
print(start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
    cpu_before = sum(os.times()[2:4])
    large, small = ([*map(float, read_output(start_job(source, str(n))).split())] for n in (10**8, 0))
    assert large[1] > 10**8 > small[1] and small[0] < 0.2
    dispatcher.close()
    assert sum(os.times()[2:4]) - cpu_before > 0.58


@pytest.mark.slow
def test_torch_and_numpy_have_the_threads_and_results_of_an_ordinary_process(start_job, tmp_path):
    source = """
import hashlib, numpy, torch
x = numpy.random.default_rng(0).standard_normal((300, 3000), "float32")
y = torch.from_numpy(x)
results = (x @ x.T).tobytes() + (y @ y.T).numpy().tobytes() + y.sum().numpy().tobytes()
print(torch.get_num_threads(), hashlib.sha256(results).hexdigest())
print(numpy.random.rand())
print(torch.rand(4).tolist())
"""
    variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "2")
    libraries = " ".join(client.LIBRARIES["train"])
    first, second = (
        read_output(start_job(source, libraries=libraries, **variables)).splitlines() for _ in "12"
    )
    expected = subprocess.check_output(
        [sys.executable, tmp_path / "job.py"], env=os.environ | variables, text=True
    )
    assert first[0] == second[0] == expected.splitlines()[0]
    assert first[1] != second[1] and first[2] != second[2], "unseeded generators differ between processes"


@pytest.mark.slow
def test_the_workflow_forks_its_jobs_and_computes_the_same(tmp_path):
    weights, scores = "results/demo/runs/base/weights.safetensors", "results/demo/scores/base/metrics.csv"
    results = []
    for name, value in (("forked", ""), ("ordinary", client.DISABLED)):
        (directory := tmp_path / name).mkdir()
        prefix = ["env", f"{client.ADDRESS_VARIABLE}={value}", "PYTHONPROFILEIMPORTTIME=1"]
        run_snakemake(directory, scores, "--cores", "2", settings=SMALL, prefix=prefix, forks=False)
        for log in [next(directory.glob(f"results/demo/logs/{rule}/*")) for rule in ("train", "score")]:
            assert bool(re.search(r"\| +torch$", log.read_text(), re.MULTILINE)) == (name == "ordinary")
        tensors = {key: x.tobytes() for key, x in load_file(directory / weights).items()}
        results.append((tensors, (directory / scores).read_bytes()))
    assert results[0] == results[1]
