import pytest

from tests.data.server import serve_directory
from tests.weights.hub import Golden, serve_hub


@pytest.fixture(scope="session")
def golden(shared):
    return Golden(shared)


@pytest.fixture(scope="session")
def _servers(golden, tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    with serve_hub(root) as hub, serve_directory(golden.statistics) as statistics:
        yield hub, statistics, tmp_path_factory.mktemp("hub_cache")


@pytest.fixture(autouse=True)
def hub(_servers, monkeypatch):
    """Redirect every test to loopback servers, so that none reaches the real hub or upstream repository."""
    hub, statistics, cache = _servers
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(cache))
    monkeypatch.setenv("OTTER_STATISTICS_URL", statistics.url)
    hub.requests.clear()
    return hub
