"""`python -P server.py LIBRARY...` imports the libraries, and forks for each connection that it receives.

Standard input is the dispatcher's channel. A server that cannot fork safely closes each connection, and the
client then starts an ordinary process.
"""

import atexit
import ctypes
import gc
import importlib
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

PR_SET_PDEATHSIG = 1  # from linux/prctl.h
# These reach the whole process group. The server outlives them, to report how its jobs end.
GROUP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def identify_files(paths: list[str]) -> list[tuple[int, int]]:
    """Return the modification time and inode of each file, or [] if one is missing."""
    with suppress(OSError):
        return [(status.st_mtime_ns, status.st_ino) for status in map(os.stat, paths)]
    return []


def is_single_threaded() -> bool:
    """A fork has no other thread, so a thread pool or CUDA, which starts threads, would hang in it."""
    if not (process_id := os.fork()):  # OpenBLAS stops its idle threads at a fork, and restarts them on use
        os._exit(0)
    os.waitpid(process_id, 0)
    for _ in range(100):  # a joined thread stays listed for a moment
        if len(list(Path("/proc/self/task").iterdir())) == 1:
            return True
        time.sleep(0.01)
    return False


class Server:
    def __init__(self, libraries: list[str]) -> None:
        self.channel, self.environment = socket.socket(fileno=os.dup(0)), dict(os.environ)
        self.connections: dict[int, socket.socket] = {}  # by the job's process ID
        self.poller, self.process_id = select.poll(), os.getpid()
        start_time = time.time_ns()
        gc.disable()
        for name in libraries:
            importlib.import_module(name)
        gc.freeze()  # a collection in a fork would copy every page of these objects
        gc.enable()
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        self.paths = [file for file in files if file and Path(file).is_absolute() and Path(file).is_file()]
        self.identities = identify_files(self.paths)
        was_edited = any(start_time <= modified <= time.time_ns() for modified, _ in self.identities)
        self.can_fork = not was_edited and is_single_threaded()

    def serve(self) -> socket.socket:
        """Return only in a fork, with its client's connection. Exit once the channel and all jobs end."""
        wakeup_reader, wakeup_writer = socket.socketpair()
        wakeup_writer.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_BLOCK, GROUP_SIGNALS)
        self.poller.register(self.channel, select.POLLIN)
        self.poller.register(wakeup_reader, select.POLLIN)
        is_open = True
        while is_open or self.connections:
            events = dict(self.poller.poll())
            for process_id, connection in self.connections.items():
                if connection.fileno() in events:  # the client was killed
                    self.poller.unregister(connection)
                    signal_job(process_id, signal.SIGKILL)
            if wakeup_reader.fileno() in events:
                wakeup_reader.recv(4096)
                self.report_exits()
            if events.get(self.channel.fileno(), 0) & select.POLLHUP:
                is_open = False
                self.poller.unregister(self.channel)
                for process_id in self.connections:
                    signal_job(process_id, signal.SIGTERM)  # a training saves a checkpoint first
            elif self.channel.fileno() in events and (accepted := self.fork_job()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (self.channel, wakeup_reader, wakeup_writer, *self.connections.values()):
                    inherited.close()
                return accepted
        os._exit(0)

    def fork_job(self) -> socket.socket | None:
        """Receive a connection. Return it in the fork, and None in the server."""
        connection = socket.socket(fileno=socket.recv_fds(self.channel, 1, 1)[1][0])
        if not self.can_fork or identify_files(self.paths) != self.identities:
            connection.close()
            return None
        if not (process_id := os.fork()):
            return connection
        self.connections[process_id] = connection
        self.poller.register(connection, 0)  # only for POLLHUP
        return None

    def report_exits(self) -> None:
        for process_id in list(self.connections):
            if (result := os.waitpid(process_id, os.WNOHANG))[0]:
                with self.connections.pop(process_id) as connection:
                    with suppress(KeyError):
                        self.poller.unregister(connection)
                    with suppress(OSError):
                        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(result[1]))

    def receive_job(self, connection: socket.socket) -> dict[str, Any]:
        """In the fork, take over the client's standard streams, and return its request."""
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        try:
            with connection, connection.makefile("rb") as stream:
                connection.sendall(b"%d\n" % os.getpid())
                descriptors = socket.recv_fds(connection, 1, 3)[1]
                job = dict(json.loads(stream.readline()))
        except (OSError, ValueError):  # the client was killed
            os._exit(1)
        if os.getppid() != self.process_id:
            os._exit(1)
        for target, descriptor in enumerate(descriptors):
            os.dup2(descriptor, target)
            os.close(descriptor)
        return job


def signal_job(process_id: int, signal_number: int) -> None:
    (os.killpg if os.getpgid(process_id) == process_id else os.kill)(process_id, signal_number)


def adopt_client_state(job: dict[str, Any], server_environment: dict[str, str]) -> None:
    """Give this fork the state of a process that the client had started."""
    try:
        os.setpgid(0, job["process_group"])  # for Ctrl-Z, and for a debugger's access to the terminal
    except PermissionError:  # the client is in another session
        os.setpgid(0, 0)
    os.chdir(job["directory"])
    os.umask(job["umask"])
    # Variables that the libraries set during their import are kept.
    os.environ.update(dict(job["environment"].items() - server_environment.items()))
    for name in server_environment.keys() - job["environment"].keys():
        del os.environ[name]
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, job["directory"])
    sys.argv, sys.orig_argv = job["arguments"], [sys.executable, "-m", *job["arguments"]]
    # Each process seeds these generators from the system's entropy.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)


def exit_without_teardown(exit_code: int, preloaded_modules: set[str]) -> None:
    """Flush the open files and exit. Destroying torch's objects would take most of a small job's overhead."""
    modules = [module for name, module in list(sys.modules.items()) if name not in preloaded_modules]
    values = [value for module in modules for value in list(getattr(module, "__dict__", {}).values())]
    for value in (*values, sys.stdout, sys.stderr):
        if issubclass(type(value), io.BufferedIOBase | io.TextIOBase):
            with suppress(OSError, ValueError):  # it is closed
                value.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(exit_code)


def run_server(libraries: list[str]) -> None:
    exit_code, preloaded_modules = 1, set[str]()
    # Registered first, this runs after the job's threads have ended and after every other exit handler.
    atexit.register(lambda: exit_without_teardown(exit_code, preloaded_modules))
    interrupt_handler = signal.getsignal(signal.SIGINT)
    if interrupt_handler != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for Ctrl-C during the imports
    try:
        server = Server(libraries)
    except Exception:  # the ordinary process reports it in the job's log
        os._exit(1)
    preloaded_modules.update(sys.modules)
    job = server.receive_job(server.serve())
    adopt_client_state(job, server.environment)
    signal.signal(signal.SIGINT, interrupt_handler)
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        exit_code = 0
    except SystemExit as error:
        exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise


if __name__ == "__main__":
    run_server(sys.argv[1:])
