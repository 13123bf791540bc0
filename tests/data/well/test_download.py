"""Downloads from a loopback server that supports ranges and injects faults."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from otter.data.io import remote
from otter.data.well.download import download_well_file
from otter.runtime.errors import OtterError

TRUNCATED_BYTES = 50_000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, offset = self.server, int(self.headers.get("Range", "bytes=0-")[6:-1])
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault in ("no ranges", "error page") or self.headers.get("If-Range") != server.version:
            offset = 0
        body = b"<html>Sorry.</html>" if fault == "error page" else server.content[offset:]
        server.offsets.append(offset)
        if not body:
            return self.send_error(416)
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", len(body) + (fault == "overstate length"))
        self.send_header("ETag", server.version)
        self.end_headers()
        self.wfile.write(body[:TRUNCATED_BYTES] if fault == "truncate" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(acoustics, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = next(acoustics.glob("data/train/*")).read_bytes()
        server.faults, server.offsets, server.version = [], [], '"a"'
        server.url = f"http://127.0.0.1:{server.server_port}/chunk_0.hdf5"
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "offsets"),
    [
        (
            ["truncate", 503, "truncate", "truncate"],
            [0, TRUNCATED_BYTES, 2 * TRUNCATED_BYTES, 3 * TRUNCATED_BYTES],
        ),
        (["truncate", "error page"], [0, 0, TRUNCATED_BYTES]),
        (["truncate", "no ranges"], [0, 0]),
    ],
)
def test_an_interrupted_download_resumes(server, tmp_path, faults, offsets):
    server.faults = faults
    download_well_file(server.url, tmp_path / "out.hdf5", 2)
    assert (tmp_path / "out.hdf5").read_bytes() == server.content
    assert server.offsets == offsets
    assert not list(tmp_path.glob("*.part"))


@pytest.mark.parametrize(
    ("fault", "version"), [("truncate", '"a"'), ("truncate", '"b"'), ("overstate length", '"a"')]
)
def test_a_later_job_resumes_unless_the_file_has_changed(server, tmp_path, fault, version):
    server.faults = [fault, 503]
    with pytest.raises(OtterError):
        download_well_file(server.url, tmp_path / "out.hdf5", 1)
    assert not (tmp_path / "out.hdf5").exists()
    server.version = version
    download_well_file(server.url, tmp_path / "out.hdf5", 1)
    assert (tmp_path / "out.hdf5").read_bytes() == server.content
    downloaded_bytes = TRUNCATED_BYTES if fault == "truncate" else len(server.content)
    assert server.offsets == [0, downloaded_bytes if version == '"a"' else 0]


@pytest.mark.parametrize(
    ("faults", "message"),
    [([503] * 3, "503"), ([404], "404"), (["error page"] * 3, "web page"), ([], "truncated")],
)
def test_an_error_is_never_saved_as_data(server, tmp_path, faults, message):
    server.faults, server.content = faults, server.content[:-100]
    with pytest.raises(OtterError, match=f"chunk_0.hdf5.*{message}"):
        download_well_file(server.url, tmp_path / "out.hdf5", 3)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


def test_a_full_disk_is_not_retried(server, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OtterError, match="Free some space"):
        download_well_file(server.url, tmp_path / "out.hdf5", 3)
    assert len(server.offsets) == 1
