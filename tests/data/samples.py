"""Small weather files, and the data jobs run in-process."""

from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import eccodes
import numpy as np
import xarray as xr

from otter.config.dataset import Selection, SplitSettings
from otter.config.load import load_config
from otter.config.tasks import WEATHER
from otter.core.jobs import DataSource
from otter.data.opening import open_dataset
from otter.data.prepare.export import export_regridded
from otter.data.prepare.frames import fill_slice, index_source, join_slices
from otter.data.prepare.summary import summarise_frames
from otter.data.synthetic.atmosphere import write_simulation
from otter.pipeline.jobs import build_data_source, count_slices
from otter.pipeline.plan import Plan
from otter.runtime.source import Source

STEP = np.timedelta64(6, "h")
LATITUDE, LONGITUDE = np.linspace(-90, 90, 7), np.arange(12) * 30.0
W, T2M, MSL = "vertical_velocity", "2m_temperature", "mean_sea_level_pressure"


def create_weather(frames=60, first="2020-01-01", seed=0, step=STEP):
    """Return three variables on a 12x7 grid: a fixed pattern with a warm north, plus noise."""
    generator = np.random.default_rng(seed)
    plane = ("latitude", "longitude")

    def draw_noise(*shape):
        return generator.standard_normal((frames, *shape, 7, 12), np.float32)

    pattern = (LATITUDE[:, None] / 4 + 8 * np.sin(np.deg2rad(LONGITUDE))).astype(np.float32)
    return xr.Dataset(
        {
            W: (("time", "level", *plane), 0.1 * draw_noise(2), {"units": "Pa s**-1"}),
            T2M: (("time", *plane), 280 + pattern + draw_noise(), {"units": "K"}),
            MSL: (("time", *plane), 101000 + 200 * draw_noise(), {"units": "Pa"}),
        },
        {
            "time": np.datetime64(first, "s") + step * np.arange(frames),
            "level": [500, 850],
            "latitude": LATITUDE,
            "longitude": LONGITUDE,
        },
    )


def stack_channels(data):
    """Return `data` as (time, C, H, W), in otter's channel order."""
    return np.concatenate([data[W].values, data[T2M].values[:, None], data[MSL].values[:, None]], 1)


def save_dataset(data, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    data.to_zarr(path, zarr_format=2) if path.suffix == ".zarr" else data.to_netcdf(path)
    return path


def run_regrid(directory, *inputs, grid="12x7", **options):
    """Return the output of `otter regrid` for `inputs`, which are files or datasets."""
    files = [
        save_dataset(x, directory / f"in{n}.nc") if isinstance(x, xr.Dataset) else x
        for n, x in enumerate(inputs)
    ]
    export_regridded([str(file) for file in files], directory / "out.nc", grid, overwrite=True, **options)
    return xr.load_dataset(directory / "out.nc")


class DataPlan(NamedTuple):
    source: DataSource
    frames: Path  # the directory of the prepared frames
    dataset_path: Path
    key: str
    slice_count: int
    is_simulated: bool


def plan_dataset(directory, data, preset="local", source=None, **settings):
    """Return the config and the data jobs' plan, whose artifacts are begun in `directory`/store/`preset`."""
    overrides = {"data": data and str(data), "source": source, "dataset": settings}
    config = load_config(preset, overrides | {"cluster": {"scratch": str(directory / "store")}})
    directory.mkdir(parents=True, exist_ok=True)
    with chdir(directory):
        plan = Plan(config, get_source=lambda stage: Source("test"))
        frames, dataset_path = plan.directories[plan.artifacts.frames], plan.get_dataset_path(WEATHER)
        plan.store.begin([frames / "moments.npz", dataset_path])
    key, is_simulated = plan.artifacts.datasets[WEATHER].key, plan.is_simulated(WEATHER)
    return config, DataPlan(
        build_data_source(plan), frames, dataset_path, key, count_slices(plan), is_simulated
    )


def prepare_dataset(directory, data, preset="local", **settings):
    """Run the data jobs on `data`, and return the dataset and its report."""
    if isinstance(data, xr.Dataset):
        data = save_dataset(data, directory / "weather.nc")
    config, plan = plan_dataset(directory, data, preset, **settings)
    index, moments = plan.frames / "index.npz", plan.frames / "moments.npz"
    if plan.is_simulated:
        write_simulation(config.dataset.simulation, Path(plan.source.location))
    index_source(plan.source, config.dataset.extract_section(Selection), index)
    for number in range(plan.slice_count, 0, -1):
        fill_slice(plan.source, index, number, plan.slice_count, plan.frames / "slice.json", 2)
    join_slices(index, moments)
    split_settings = config.dataset.extract_section(SplitSettings)
    summarise_frames(moments, split_settings, plan.dataset_path, plan.is_simulated, 2)
    return open_dataset(plan.dataset_path), plan.dataset_path.with_name("data_report.md").read_text()


def write_grib(path, *messages, edition=2):
    """Write `messages`, each of which is (values from north to south, ecCodes keys)."""
    with path.open("wb") as file:
        for values, keys in messages:
            handle = eccodes.codes_grib_new_from_samples(
                f"regular_ll_{'pl' if 'level' in keys else 'sfc'}_grib{edition}"
            )
            defaults = {
                "Ni": 12,
                "Nj": 7,
                "iDirectionIncrementInDegrees": 30,
                "jDirectionIncrementInDegrees": 30,
                "latitudeOfFirstGridPointInDegrees": 90,
                "latitudeOfLastGridPointInDegrees": -90,
                "longitudeOfFirstGridPointInDegrees": 0,
                "longitudeOfLastGridPointInDegrees": 330,
                "dataDate": 20200101,
                "dataTime": 0,
                "bitsPerValue": 24,
            }
            for key, value in (defaults | keys).items():
                eccodes.codes_set(handle, key, value)
            eccodes.codes_set_values(handle, np.ravel(values).astype(float))
            eccodes.codes_write(handle, file)
            eccodes.codes_release(handle)
    return path
