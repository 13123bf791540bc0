"""Accept the clients' connections, and start a server for each distinct environment and set of libraries."""

import atexit
import json
import os
import secrets
import shlex
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from otter.runtime.fork_server import client
from otter.runtime.process import ENVIRONMENT_DEFAULTS

SERVER_PATH = Path(__file__).with_name("server.py")
# macOS's system libraries are not safe after a fork, and abstract sockets exist only on Linux.
IS_SUPPORTED = sys.platform == "linux"
REQUEST_TIMEOUT_SECONDS = 10


class Dispatcher:
    """The servers are children of this process, so its CPU time and peak memory include their jobs'."""

    def __init__(self) -> None:
        self.address = f"otter-{secrets.token_hex(16)}"
        self._servers: dict[bytes, tuple[subprocess.Popen[bytes], socket.socket]] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen()
        self._thread = threading.Thread(target=self._accept_clients, daemon=True)
        self._thread.start()

    def _accept_clients(self) -> None:
        with suppress(OSError), self._listener:  # until `close`
            while True:
                # A client whose connection is closed starts an ordinary process.
                with self._listener.accept()[0] as connection, suppress(OSError, ValueError):
                    if client.is_same_user(connection):
                        self._dispatch_client(connection)

    def _dispatch_client(self, connection: socket.socket) -> None:
        connection.settimeout(REQUEST_TIMEOUT_SECONDS)
        with connection.makefile("rb") as stream:
            request = stream.readline()
        connection.setblocking(True)
        if request not in self._servers:
            self._servers[request] = _start_server(**json.loads(request))
        socket.send_fds(self._servers[request][1], [b"\n"], [connection.fileno()])

    def close(self) -> None:
        """Stop the servers and their jobs, and wait for them."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for _, channel in self._servers.values():
            channel.close()
        for process, _ in self._servers.values():
            process.wait()


def _start_server(
    executable: str, libraries: list[str], environment: dict[str, str]
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Return the process and its channel. It exits when the channel closes, even by `kill -9`."""
    channel, server_end = socket.socketpair()
    with server_end:
        command = [executable, "-P", str(SERVER_PATH), *libraries]
        environment = ENVIRONMENT_DEFAULTS | environment
        process = subprocess.Popen(
            command, env=environment, stdin=server_end.fileno(), stdout=subprocess.DEVNULL
        )
    return process, channel


def serve_jobs() -> None:
    """Serve the jobs that this process starts, until it exits. No server starts before its first job."""
    if IS_SUPPORTED and os.environ.get(client.ADDRESS_VARIABLE) != client.DISABLED:
        with suppress(OSError):  # a sandbox may forbid sockets
            dispatcher = Dispatcher()
            atexit.register(dispatcher.close)
            os.environ[client.ADDRESS_VARIABLE] = dispatcher.address


def wrap_python_command(python: str) -> str:
    """Return a shell command that acts as the interpreter `python`, through a fork server."""
    return f"{python} -I -S {shlex.quote(client.__file__)}" if IS_SUPPORTED else python
