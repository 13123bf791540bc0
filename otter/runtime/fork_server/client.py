"""`python -I -S client.py ARGUMENTS` acts as `python ARGUMENTS`, through a fork server if there is one."""

import json
import os
import signal
import socket
import struct
import sys
from collections.abc import Mapping, Sequence

ADDRESS_VARIABLE = "OTTER_FORK_SERVER"  # the name of the dispatcher's abstract socket
DISABLED = "0"
_COMMON = (
    "numpy",
    "numpy.random",
    "pydantic.main",
    "pydantic.fields",
    "pydantic.types",
    "tqdm",
    "typer",
    "yaml",
)
_TORCH = (*_COMMON, "filelock", "psutil", "torch", "safetensors.torch", "torch.utils.tensorboard")
_PLOTTING = (*_COMMON, "seaborn", "matplotlib.backends.backend_agg", "matplotlib.backends.backend_pdf")
# By `otter job` subcommand, or by module. The others run too few times to repay a server.
LIBRARIES = {"train": _TORCH, "score": _TORCH, "merge-scores": _COMMON, "draw": _PLOTTING}
LIBRARIES["otter.artifacts.publish"] = ("difflib", "logging", "shutil", "tempfile", "typing")
SHELL_VARIABLES = ("_", "OLDPWD", "PWD", "SHLVL")  # jobs that differ only in these share a server


def is_same_user(connection: socket.socket) -> bool:
    """Check the peer's user ID. An abstract socket has no file permissions."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def run_in_fork(
    address: str, arguments: Sequence[str], libraries: Sequence[str], server_environment: Mapping[str, str]
) -> None:
    """Run `python -m` with `arguments` in a fork, and exit as it does. Return if no server takes the job."""
    os.umask(umask := os.umask(0))
    server = {"executable": sys.executable, "libraries": libraries, "environment": dict(server_environment)}
    job = {"arguments": arguments, "environment": dict(os.environ), "umask": umask}
    job |= {"directory": os.getcwd(), "process_group": os.getpgrp()}  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        try:
            connection.connect(f"\0{address}")
            if not is_same_user(connection):
                return
            connection.sendall(json.dumps(server, sort_keys=True).encode() + b"\n")
            process_id = int(replies.readline())
            socket.send_fds(connection, [b"\n"], [0, 1, 2])
            connection.sendall(json.dumps(job).encode() + b"\n")
        except (OSError, ValueError):
            return
        _forward_signals(process_id)
        # The job is killed together with its server, which then sends no exit code.
        _exit_like(int(replies.readline() or -signal.SIGKILL))


def _forward_signals(process_id: int) -> None:
    def forward_signal(signal_number: int, frame: object) -> None:
        try:  # noqa: SIM105 (importing contextlib would slow each job)
            (os.killpg if os.getpgid(process_id) == process_id else os.kill)(process_id, signal_number)
        except ProcessLookupError:
            pass

    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:
            signal.signal(signal.Signals[name], forward_signal)


def _exit_like(exit_code: int) -> None:
    """A negative `exit_code` is the signal that ended the job."""
    if exit_code < 0:
        if -exit_code != signal.SIGKILL:
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # keeps the job's core file
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


def run_python(arguments: list[str]) -> None:
    address = os.environ.get(ADDRESS_VARIABLE, DISABLED)
    if address != DISABLED and arguments[:1] == ["-m"]:
        words = arguments[1:]
        if words[:2] == ["otter", "job"]:
            words = words[4:] if words[2:3] == ["--planned"] else words[2:]
        if words and words[0] in LIBRARIES:
            # Libraries read thread counts and much else at import, so each environment has its own server.
            environment = {name: value for name, value in os.environ.items() if name not in SHELL_VARIABLES}
            run_in_fork(address, arguments[1:], LIBRARIES[words[0]], environment)
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback while the server imports
    run_python(sys.argv[1:])
