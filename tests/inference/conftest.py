import pytest

import otter
from tests.inference.models import write_model


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def crps(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("crps"), crps=True)


@pytest.fixture(scope="session")
def loaded(run):
    return otter.load(run, device="cpu")


@pytest.fixture(scope="session")
def loaded_crps(crps):
    return otter.load(crps, device="cpu")
