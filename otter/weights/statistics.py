"""The upstream means and standard deviations, which the model repositories do not contain."""

import os
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr
from platformdirs import user_cache_path

from otter.config.variables import VARIABLES
from otter.core.task import Channel, Statistics, Task
from otter.data.io.digests import compute_file_digest
from otter.data.io.download import download_file
from otter.data.io.grid import Grid
from otter.data.io.opening import open_lazy_dataset
from otter.data.io.remote import join_url
from otter.runtime.errors import OtterError
from otter.weights.layout import Architecture

COMMIT = "4ba3de3d3d2dad8c41ebfead959e39c00b4bdc4d"
BASE_URL = f"https://raw.githubusercontent.com/cambridge-mlg/otter/{COMMIT}/otter/data/normalisation/stats"
URL_VARIABLE = "OTTER_STATISTICS_URL"  # the environment variable that overrides BASE_URL
SHA256 = {
    "era5_240x121_mean.nc": "c4a6458e5c652ca73b0891aea52d57c6fcba742eae27834cbd82b5defd0ca595",
    "era5_240x121_std.nc": "fac799fa063dde189fe4746aff128291eda6a056ef057e3f9b06ee0c34150892",
}
IN_THOUSANDS = ("geopotential", "geopotential_at_surface", "mean_sea_level_pressure")
MAX_ATTEMPTS, STEP_HOURS = 4, 6


def fetch_statistics(name: str, directory: Path | None) -> list[Path]:
    """Return the files of means and standard deviations: in `directory`, or else downloaded."""
    names = [f"{name}_{moment}.nc" for moment in ("mean", "std")]
    if directory:
        if not all((directory / file).is_file() for file in names):
            raise OtterError(f"The statistics directory {directory} must contain {' and '.join(names)}.")
        return [directory / file for file in names]
    if names[0] not in SHA256:
        raise OtterError(
            f"The model's stats_name is {name}, which otter cannot download. Put {' and '.join(names)} in a "
            "directory, and run `otter import` with --statistics DIRECTORY."
        )
    paths = [user_cache_path("otter") / "statistics" / file for file in names]
    for path in paths:
        if not (path.exists() and is_published(path)):
            url = join_url(os.environ.get(URL_VARIABLE, BASE_URL), path.name)
            download_file(url, path, MAX_ATTEMPTS, partial(_verify_digest, url, SHA256[path.name]))
    return paths


def is_published(path: Path) -> bool:
    return compute_file_digest(path) == SHA256.get(path.name)


def _verify_digest(url: str, expected: str, path: Path) -> None:
    if compute_file_digest(path) != expected:
        raise OtterError(f"{url} is not the authors' file: its SHA-256 should be {expected}.")


def read_statistics(paths: list[Path], architecture: Architecture) -> tuple[Task, Statistics]:
    """Return the task, whose fields are those in the files at `paths`, and its statistics."""
    mean, std = (_read_moments(path, architecture.removed_variables) for path in paths)
    if mean.keys() != std.keys() or not np.isfinite([*mean.values(), *std.values()]).all():
        raise OtterError(f"{paths[0]} and {paths[1]} must give a number for each of the same fields.")
    if min(std.values(), default=0) <= 0:
        raise OtterError(f"{paths[1]} must hold standard deviations above 0.")
    statics = [field for field in mean if VARIABLES[field.variable].kind == "static"]
    channels, grid = [field for field in mean if field not in statics], Grid.from_name(architecture.grid)
    task = Task(
        channels=tuple(channels),
        statics=tuple(field.variable for field in statics),
        latitude=grid.latitude,
        longitude=grid.longitude,
        step_hours=STEP_HOURS,
    )
    # Upstream has no increment std and its network uses none, so the field's std is the placeholder.
    columns = ((mean, channels), (std, channels), (std, channels), (mean, statics), (std, statics))
    return task, Statistics(*(np.array([moment[f] for f in fields], float) for moment, fields in columns))


def _read_moments(path: Path, removed: Collection[str]) -> dict[Channel, float]:
    """Return the values in `path` in otter's channel order and units, without the `removed` variables."""
    try:
        with open_lazy_dataset(str(path)) as dataset:
            file: xr.Dataset = dataset.load()
    except (OSError, ValueError) as error:
        raise OtterError(f"Cannot read {path}: {error}") from None
    names = {*map(str, file.data_vars)} - {*removed}
    for name in sorted(name for name in names if name not in VARIABLES or VARIABLES[name].masked):
        raise OtterError(f"{path}: otter cannot compute a model with the variable {name}.")
    moments = {}
    for variable in (variable for variable in VARIABLES.values() if variable.name in names):
        levels = file["level"].values.astype(int).tolist() if variable.kind == "upper" else [None]
        values = file[variable.name].values.ravel() * (1000 if variable.name in IN_THOUSANDS else 1)
        for level, value in sorted(zip(levels, values.tolist())):
            moments[Channel(variable=variable.name, level=level, units=variable.units)] = value
    return moments
