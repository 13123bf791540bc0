"""No request reaches a server before the time that its Retry-After gives."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import ThreadingHTTPServer

import pytest

from otter.data.io import remote, throttling
from otter.data.io.download import download_file
from otter.runtime.errors import OtterError
from otter.weights.source import locate_model
from tests.data.server import Handler, run_server
from tests.inference.models import write_model
from tests.weights.hub import Hub


def serve_throttled(handler_type, retry_after="1", status=429, **options):
    """Refuse every request for 0.9 s after the first."""

    class ThrottledHandler(handler_type):
        def do_GET(self):
            self.server.times.append(time.monotonic())
            if self.server.times[-1] > self.server.times[0] + 0.9:
                return super().do_GET()
            self.server.refusal_count += 1
            self.send_response(status)
            self.send_header("Retry-After", retry_after)
            self.send_header("Content-Length", "0")
            return self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(ThrottledHandler, **options))
    server.times, server.refusal_count, server.queries, server.credentials = [], 0, set(), []
    server.fault, server.requests = lambda *_: None, {"/a.nc": 0}
    return run_server(server)


@pytest.fixture(autouse=True)
def remove_backoff(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(throttling, "_resume_times", {})
    (tmp_path / "a.nc").write_bytes(b"content")


def fetch_content(url):
    return remote.retry_request(lambda: remote.fetch_bytes(url), url, 2)


@pytest.mark.parametrize("status", [429, 503])
def test_a_download_waits(tmp_path, status):
    with serve_throttled(Handler, status=status, directory=tmp_path) as server:
        download_file(f"{server.url}/a.nc", tmp_path / "copy.nc", attempts=2)
    assert (tmp_path / "copy.nc").read_bytes() == b"content" and server.refusal_count == 1


def test_other_connections_to_the_server_wait_too(tmp_path):
    with serve_throttled(Handler, directory=tmp_path) as server, ThreadPoolExecutor() as pool:
        first = pool.submit(fetch_content, f"{server.url}/a.nc")
        while not throttling._resume_times and not first.done():
            time.sleep(0.01)
        assert fetch_content(f"{server.url}/a.nc") == first.result() == b"content"
    assert server.refusal_count == 1


def test_a_bucket_waits(tmp_path, monkeypatch):
    with serve_throttled(Handler, "2.5", directory=tmp_path) as server:  # gcsfs would retry within 2 s
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("GCE_METADATA_HOST", server.url.removeprefix("http://"))
        assert fetch_content("gs://bucket/a.nc") == b"content"
    assert server.times[1] - server.times[0] >= 2.5


def test_the_hub_waits(tmp_path, monkeypatch):
    (tmp_path / "org/name").mkdir(parents=True)
    expected = (write_model(tmp_path / "org/name") / "weights.safetensors").read_bytes()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with serve_throttled(Hub) as server:
        server.root, server.requests = tmp_path, []
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        assert locate_model("hf://org/name").weights.read_bytes() == expected
    assert server.refusal_count == 1


def test_a_delay_of_hours_is_an_error_that_names_it(tmp_path):
    with (
        serve_throttled(Handler, "7200", directory=tmp_path) as server,
        pytest.raises(OtterError, match=r"2\.0 h"),
    ):
        fetch_content(f"{server.url}/a.nc")
    assert len(server.times) == 1


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("30", 30),
        ("Fri, 01 Jan 2021 00:01:30 GMT", 90),
        ("Thu Dec 31 00:00:00 2020", 0),
        ("soon", None),
        ("-1", None),
    ],
)
def test_seconds_and_dates_are_parsed(value, expected):
    headers = {"Retry-After": value, "Date": "Fri, 01 Jan 2021 00:00:00 GMT"}
    assert throttling.parse_retry_after(headers) == expected
