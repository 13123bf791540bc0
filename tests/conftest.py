import logging
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from otter.config.tasks import AcousticSimulation
from otter.data.synthetic.acoustics import write_acoustics
from otter.data.well.trajectories import index_trajectories
from tests.commands import ROOT
from tests.data.prepared import prepare_simulated_dataset

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

os.environ["XDG_CACHE_HOME"] = str(ROOT / ".pytest_cache" / "home")  # for the source's digests
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"  # the hub is on loopback, and rejects a very large value
SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_collection_modifyitems(items):
    """The workflow's files take minutes each, and would leave workers idle if they came last."""
    items.sort(key=lambda item: item.path.parent.name != "workflow")


@pytest.fixture(autouse=True)
def reset_logger():
    """A command that ran in this process leaves a handler, which would hide later records from caplog."""
    logger = logging.getLogger("otter")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def shared():
    """Reference data and golden outputs, which lie beside the checkout and are not part of the project."""
    if not (SHARED / "golden").is_dir():
        reason = "the reference data is not beside this checkout"
        pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)
    return SHARED


@pytest.fixture(scope="session")
def dataset_path(tmp_path_factory):
    """The path of dataset.json of a short simulated dataset."""
    return prepare_simulated_dataset(tmp_path_factory.mktemp("prepared"))


@pytest.fixture(scope="session")
def acoustics(tmp_path_factory):
    """A data set's directory, as The Well's downloader leaves it."""
    directory = tmp_path_factory.mktemp("well") / "datasets" / "acoustic_scattering_inclusions"
    write_acoustics(
        directory.name, AcousticSimulation(cells=16, trajectories=(3, 2, 3), frames=36), directory
    )
    return directory


@pytest.fixture(scope="session")
def indexed(acoustics, tmp_path_factory):
    index_path = tmp_path_factory.mktemp("store") / "well" / "index" / "trajectories.json"
    index_trajectories(acoustics, ["density"], index_path)
    return index_path


@pytest.fixture(scope="session")
def the_well():
    """The package pins fsspec, so it is installed without its dependencies."""
    if not find_spec("the_well"):
        reason = "needs: pip install --no-deps the_well==1.2.0 einops"
        pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)
