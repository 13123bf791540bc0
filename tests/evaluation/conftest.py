import numpy as np
import pandas as pd
import pytest
import xarray as xr

from otter.config.dataset import Selection, SplitSettings
from otter.config.load import load_config
from otter.config.report import QUANTILES, ScoringProtocol
from otter.core.jobs import DataSource, ScoreJob
from otter.data.prepare.frames import fill_slice, index_source, join_slices
from otter.data.prepare.summary import summarise_frames
from otter.data.weather import WeatherDataset
from otter.runtime.files import write_record


@pytest.fixture(scope="session")
def create_job_factory(tmp_path_factory):
    """A function that prepares `fields` with `split`, and returns a factory of score jobs on that dataset."""

    def prepare_dataset(fields, split):
        directory = tmp_path_factory.mktemp("prepared")
        fields.to_netcdf(directory / "fields.nc")
        source, index_path = (
            DataSource(location=str(directory / "fields.nc"), attempts=1),
            directory / "index.npz",
        )
        dataset_path, deviation_path = (
            directory / "data/dataset.json",
            directory / "deviation/climatology_std.json",
        )
        index_source(source, Selection(), index_path)
        fill_slice(source, index_path, 1, 1, directory / "slice.json", 1)
        join_slices(index_path, directory / "moments.npz")
        summarise_frames(directory / "moments.npz", SplitSettings(split=split), dataset_path, False, 1)

        write_record(directory / "run" / "cost.json", 1, {"run": "run"})

        def create_job(system, **scoring):
            """The run directory of "base" and "crps" has no weights: tests patch the loading."""
            protocol = load_config("local", {"scoring": scoring}).scoring.extract_section(ScoringProtocol)
            options = {"runs": (directory / "run",) if system in ("base", "crps") else (), "members": 1}
            if system == "crps":
                if not deviation_path.exists():
                    WeatherDataset(dataset_path).write_deviation(deviation_path, 1)
                options |= {"members": 5, "quantiles": QUANTILES, "deviation": deviation_path}
            return ScoreJob(system=system, dataset_path=dataset_path, history=4, protocol=protocol, **options)

        return create_job

    return prepare_dataset


@pytest.fixture(scope="session")
def weather():
    """Forty days of a drifting wave with noise, as a truth in WeatherBench 2's layout."""
    rng = np.random.default_rng(0)
    axes = {
        "time": pd.date_range("2021-01-01", periods=160, freq="6h"),
        "level": [500, 850],
        "longitude": np.arange(0, 360, 22.5),
        "latitude": np.linspace(-90, 90, 10),
    }
    wave = np.sin(np.deg2rad(axes["longitude"])[:, None] - 0.3 * np.arange(160)[:, None, None, None])
    noise = wave + 0.3 * rng.standard_normal((3, 160, 2, 16, 10))
    surface = ("time", "longitude", "latitude")
    fields = {
        "geopotential": (
            tuple(axes),
            np.array([55_000, 14_000])[:, None, None] + 900 * noise[0],
            {"units": "m**2 s**-2"},
        ),
        "temperature": (tuple(axes), 260 + 8 * noise[1], {"units": "K"}),
        "mean_sea_level_pressure": (surface, 101_000 + 900 * noise[2, :, 0], {"units": "Pa"}),
    }
    return xr.Dataset(fields, axes).astype("float32", keep_attrs=True)


@pytest.fixture(scope="session")
def create_job(create_job_factory, weather):
    periods = {"train": ["2021-01-01", "2021-01-25"], "validation": ["2021-01-26", "2021-01-30"]}
    return create_job_factory(weather, periods | {"test": ["2021-01-31", "2021-02-09"]})
