"""Finished runs with random weights, for the data of a scoring job."""

import torch

from otter.data.weather import WeatherDataset
from otter.model.forecaster import Forecaster
from otter.weights.checkpoint import Checkpoint
from tests import tiny
from tests.regression.inputs import write_run


def write_weather_run(job, run_directory, seed=0, crps=True, **cost):
    dataset = WeatherDataset(job.dataset_path)
    settings = tiny.create_settings(seed=seed, **({"loss": "crps", "members": 2} if crps else {}))
    torch.manual_seed(seed)
    weights = Forecaster(settings.model, dataset.task, dataset.statistics).network.state_dict()
    cost |= {"run": run_directory.name}
    checkpoint = Checkpoint(settings, dataset.task, dataset.statistics, dataset.static, weights, cost)
    return write_run(checkpoint, run_directory)
