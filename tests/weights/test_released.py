"""Files that a released version wrote, with the forecast that it made from them."""

from pathlib import Path

import numpy as np
import pytest
import torch

from otter.core.batch import Batch
from otter.inference.ensemble import Ensemble

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("released/*/forecast.npy"))


@pytest.mark.parametrize("directory", RELEASES, ids=lambda directory: directory.name)
def test_released_weights_give_the_same_forecast(directory):
    history = torch.arange(240.0).sin().view(1, 2, 3, 5, 8)
    batch = Batch(history, torch.ones(1, 1, 5, 8), torch.tensor([350_001.0]).double(), history[:, :0])
    forecast = torch.cat(list(Ensemble.load([directory], torch.device("cpu")).rollout(batch, 2)))
    np.testing.assert_allclose(forecast, np.load(directory / "forecast.npy"), atol=1e-5)
