"""Seeded inputs of the regression tests. Changing any of them changes expected.json."""

import zlib

import eccodes
import h5py
import numpy as np
import torch
import xarray as xr

from otter.config.run import ModelSettings, RunConfig
from otter.core.run_directory import CURVES_FILE, finalise_run
from otter.core.task import Channel, Statistics, Task
from otter.data.climatology import write_climatology
from otter.data.store import FIELDS_STORE, FORMAT, create_store, write_arrays
from otter.data.well.trajectories import index_trajectories
from otter.model.forecaster import Forecaster
from otter.runtime.files import write_record
from otter.weights.checkpoint import Checkpoint

SHAPE = (5, 8)
TASK = Task(
    channels=(
        Channel(variable="field", level=300, units="1"),
        Channel(variable="field", level=700, units="1"),
        Channel(variable="surface", units="1"),
    ),
    statics=("land_sea_mask",),
    latitude=(-80, -40, 0, 40, 80),
    longitude=tuple(range(0, 360, 45)),
    step_hours=6,
)
STATISTICS = Statistics(*np.array([[0.2, -0.1, 0], [1.5, 1, 2], [0.5, 1, 1.5]]), *np.array([[0.5], [2]]))
MODEL = {
    **{"width": 16, "heads": 2, "depths": [1, 1, 1], "window": 6, "patch": 2, "history": 2, "ffn": "swiglu"},
    **{"harmonics_degree": 2, "time_periods": 2, "time_period_hours": [12, 100], "rope": True},
    **{"masked_seams": "none", "dropout": 0.25, "drop_path": 0.25, "drop_path_group": 2, "noise_channels": 0},
}
TRAINING = {
    **{"loss": "rmse", "members": 1, "rollout": [1, 1], "length": "3 epochs", "period": None, "batch": 4},
    **{"optimiser": "muon", "learning_rate": 1e-2, "final_learning_rate": 1e-3, "warmup_steps": 3},
    **{"weight_decay": 1.0, "muon_momentum": 0.9, "adam_betas": [0.8, 0.9], "gradient_clip": 1.5},
    **{"variable_weights": {"field": 2}, "surface_weight": 0.5, "seed": 0, "precision": "float32"},
    **{"validations": 2, "validation_starts": 2, "validation_leads": 2},
}


def create_settings(**overrides):
    model = {name: overrides.pop(name) for name in ModelSettings.model_fields if name in overrides}
    return RunConfig.model_validate({"model": MODEL | model, "training": TRAINING | overrides})


def draw_noise(label, *shape):
    """Return normal noise seeded by `label`. NumPy guarantees that RandomState's stream never changes."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(label.encode())).randn(*shape)).float()


def create_checkpoint(settings, task=TASK, statistics=STATISTICS):
    """Return a checkpoint whose weights are seeded by their names, independently of the initialisation."""
    with torch.random.fork_rng([]):
        weights = Forecaster(settings.model, task, statistics).network.state_dict()
    for name, weight in weights.items():
        scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5
        weight.copy_(draw_noise(name, *weight.shape) * scale + ("norm" in name and name.endswith("weight")))
    return Checkpoint(settings, task, statistics, np.ones((1, *SHAPE), np.float32), weights, {})


def write_run(checkpoint, run_directory):
    checkpoint.save(run_directory)
    (run_directory / CURVES_FILE).touch()
    finalise_run(run_directory, {}, checkpoint.cost)
    return run_directory


def write_frames(path, times):
    """Write one frame of noise for each of `times` to a store at `path`, and return its array."""
    state = create_store(path, "state", TASK, "time", {"time": times})
    for index, frame in enumerate(draw_noise("frames", len(times), len(TASK.channels), *SHAPE)):
        state.write(index, frame.numpy())
    return state


def write_dataset(directory):
    """Write a prepared weather dataset with one bad training frame, and return its dataset path."""
    times = np.datetime64("2001-01-01", "s") + np.arange(52) * np.timedelta64(6, "h")
    state, static = write_frames(directory / FIELDS_STORE, times), draw_noise("static", 1, *SHAPE).numpy()
    arrays = {"times": times, "good": np.arange(len(times)) != 9, "static": static}
    write_arrays(directory / "arrays.npz", {}, **arrays, **vars(STATISTICS))
    days = {"train": (1, 5), "validation": (6, 8), "test": (9, 13)}
    record = {
        "task": TASK.to_dict(),
        "periods": {split: [f"2001-01-{day:02}" for day in ends] for split, ends in days.items()},
        "climatology": write_climatology(directory / "climatology.zarr", state, TASK, times, np.arange(8), 1),
    }
    write_record(directory / "dataset.json", FORMAT, record | {"simulated": True, "store": FIELDS_STORE})
    return directory / "dataset.json"


def write_raw_weather(directory):
    """Write raw files with non-standard names, units and axes, one frame with NaN, and a GRIB mask."""
    random, frame_count, (height, width) = np.random.RandomState(0), 64, (9, 12)
    phase = np.deg2rad(np.arange(width) * 30) + 0.3 * np.arange(frame_count)[:, None, None, None]
    wave = (
        np.sin(phase) + np.linspace(1, 0, height)[:, None] + 0.1 * random.randn(frame_count, 3, height, width)
    )
    wave[20, 0, 3, 3] = np.nan
    fields = {
        "u": (("time", "level", "lat", "lon"), 20 * wave[:, :2], {"units": "knots"}),
        "msl": (("time", "lat", "lon"), 1000 + 30 * wave[:, 2], {"units": "hPa"}),
    }
    axes = {
        "time": np.datetime64("2001-01-01", "ns") + np.arange(frame_count) * np.timedelta64(6, "h"),
        "level": ("level", [850, 500], {"units": "hPa"}),
        "lat": np.linspace(90, -90, height),
        "lon": np.arange(width) * 30 - 180,
    }
    directory.mkdir()
    xr.Dataset(fields, axes).to_netcdf(directory / "fields.nc")
    message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
    keys = {"shortName": "lsm", "Nj": height, "Ni": width, "bitsPerValue": 24}
    ends = {"latitudeOfFirst": 90, "latitudeOfLast": -90, "longitudeOfFirst": 0, "longitudeOfLast": 330}
    keys |= {f"{name}GridPointInDegrees": degrees for name, degrees in ends.items()}
    keys |= {"jDirectionIncrementInDegrees": 22.5, "iDirectionIncrementInDegrees": 30}
    for name, value in keys.items():
        eccodes.codes_set(message, name, value)
    eccodes.codes_set_values(message, random.rand(height, width).ravel())
    (directory / "mask.grib").write_bytes(eccodes.codes_get_message(message))
    eccodes.codes_release(message)


def write_trajectories(directory):
    """Write and index noise in The Well's format, and return the dataset path."""
    random = np.random.RandomState(0)
    shapes = {"t0": {"pressure": (2, 8, 5, 8), "density": (2, 5, 8)}, "t1": {"v": (2, 8, 5, 8, 2)}, "t2": {}}
    for split in ("train", "valid", "test"):
        (directory / "data" / split).mkdir(parents=True)
        with h5py.File(directory / "data" / split / "noise.hdf5", "w") as file:
            file.attrs["n_trajectories"] = 2
            file.update({"dimensions/time": range(8), "dimensions/x": range(5), "dimensions/y": range(8)})
            file["dimensions"].attrs["spatial_dims"] = ["x", "y"]
            for order, fields in shapes.items():
                file.create_group(f"{order}_fields").attrs["field_names"] = list(fields)
                for name, shape in fields.items():
                    values = file.create_dataset(f"{order}_fields/{name}", data=1 + random.rand(*shape))
                    values.attrs.update(sample_varying=True, time_varying=len(shape) > 3, dim_varying=[1, 1])
    index_trajectories(directory, ["density"], dataset_path := directory / "index" / "trajectories.json")
    return dataset_path
