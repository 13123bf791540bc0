"""Small weather models with random weights, and synthetic inputs for them."""

import subprocess
import sys

import numpy as np
import pandas as pd
import torch
import xarray as xr

from otter.config.variables import GRAVITY, VARIABLES
from otter.core.task import Channel, Statistics, Task
from otter.data.io.grid import Grid
from otter.model.forecaster import Forecaster
from otter.weights.checkpoint import Checkpoint
from tests import tiny
from tests.data.samples import STEP

Z, Q, T2M, MSL = "geopotential", "specific_humidity", "2m_temperature", "mean_sea_level_pressure"
LEAD = "prediction_timedelta"
# Each channel's mean and standard deviation.
MOMENTS = {
    (Z, 500): (5500 * GRAVITY, 900),
    (Z, 850): (1450 * GRAVITY, 500),
    (Q, 850): (1e-4, 2e-4),
    (T2M, None): (280, 5),
    (MSL, None): (101000, 600),
}
MEAN, STD = np.array(list(MOMENTS.values())).T


def write_model(
    run_directory, seed=0, crps=False, grid="12x7", channels=tuple(MOMENTS), head_scale=0.1, **cost
):
    run = tiny.create_settings({"history": 4}, seed=seed, **({"loss": "crps", "members": 2} if crps else {}))
    plane = Grid.from_name(grid)
    task = Task(
        channels=[
            Channel(variable=name, level=level, units=VARIABLES[name].units) for name, level in channels
        ],
        statics=["land_sea_mask"],
        latitude=plane.latitude,
        longitude=plane.longitude,
        step_hours=6,
    )
    mean, std = np.array([MOMENTS[channel] for channel in channels], float).T
    statistics = Statistics(mean, std, std, np.zeros(1), np.ones(1))
    torch.manual_seed(seed)
    weights = Forecaster(run.model, task, statistics).network.state_dict()
    weights |= {name: weights[name] * head_scale for name in ("head.weight", "head.bias")}
    land = np.random.default_rng(0).random((1, *plane.shape), np.float32)
    Checkpoint(run, task, statistics, land, weights, cost).save(run_directory)
    return run_directory


def make_weather(frames=4, first="2020-01-01", grid="12x7", step=STEP):
    """Return noise with the models' moments, in WeatherBench 2's names."""
    plane, random = Grid.from_name(grid), np.random.default_rng(1)
    z5, z8, q, t2m, msl = (
        (mean + std * random.standard_normal((frames, *plane.shape))).astype(np.float32)
        for mean, std in MOMENTS.values()
    )
    surface = ("time", "latitude", "longitude")
    upper = ("time", "level", *surface[1:])
    fields = {
        Z: (upper, np.stack([z5, z8], 1)),
        Q: (upper, np.abs(np.stack([q / 2, q], 1))),
        T2M: (surface, t2m),
        MSL: (surface, msl),
    }
    return xr.Dataset(
        {name: (*field, {"units": VARIABLES[name].units}) for name, field in fields.items()},
        {
            "time": np.datetime64(first, "s") + step * np.arange(frames),
            "level": [500, 850],
            "latitude": list(plane.latitude),
            "longitude": list(plane.longitude),
        },
    )


def make_grib_messages(frame, height=False, **keys):
    """Return `frame`'s fields for `write_grib`, ordered north to south and starting at 180 degrees."""
    frame = frame.isel(latitude=slice(None, None, -1)).roll(longitude=frame.sizes["longitude"] // 2)
    rows, columns = frame[MSL].shape
    time = pd.Timestamp(frame["time"].values)
    keys = {
        "Ni": columns,
        "Nj": rows,
        "iDirectionIncrementInDegrees": 360 / columns,
        "jDirectionIncrementInDegrees": 180 / (rows - 1),
        "longitudeOfFirstGridPointInDegrees": 180,
        "longitudeOfLastGridPointInDegrees": 180 - 360 / columns,
        "dataDate": int(f"{time:%Y%m%d}"),
        "dataTime": 100 * time.hour,
        "bitsPerValue": 16,
    } | keys
    upper = [("gh", frame[Z] / GRAVITY) if height else ("z", frame[Z]), ("q", frame[Q])]
    return [
        *(
            (field.sel(level=level).values, keys | {"shortName": name, "level": level})
            for level in frame["level"].values.tolist()
            for name, field in upper
        ),
        *(
            (frame[variable].values, keys | {"shortName": name})
            for name, variable in (("2t", T2M), ("msl", MSL))
        ),
    ]


def stack_channels(data):
    """Return (..., C, H, W) in the models' order of channels."""
    return np.stack([data[name].sel({"level": level} if level else {}) for name, level in MOMENTS], -3)


def compute_max_difference(actual, expected):
    """Return the largest absolute difference, in standard deviations."""
    return np.abs((stack_channels(actual) - stack_channels(expected)) / STD[:, None, None]).max()


def run_otter(directory, *arguments):
    command = [sys.executable, "-m", "otter", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)
