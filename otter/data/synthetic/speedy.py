"""The preset `gcm`'s data: the general circulation model SPEEDY at T31, from the package `jcm`."""

import shutil
import warnings
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from otter.config.dataset import Simulation
from otter.config.variables import GRAVITY, VARIABLES
from otter.data.io.writer import create_series_arrays
from otter.data.synthetic.atmosphere import START_TIME
from otter.runtime.errors import OtterError

JCM_VERSION = "3.0.0"  # another version would simulate different data under the same key
LEVELS = np.array([250, 500, 700, 850])
NAMES = {
    "geopotential": "geopotential",
    "temperature": "temperature",
    "specific_humidity": "specific_humidity",
    "u_component_of_wind": "u_wind",
    "v_component_of_wind": "v_wind",
}
STEP = np.timedelta64(6, "h")
CHUNK = 40  # frames between two checkpoints
SPIN_UP_CHUNKS = 9  # from rest; the jets and the moisture equilibrate in about two months
REFERENCE_HPA = 1000  # of SPEEDY's surface pressure
LAPSE_RATE, GAS_CONSTANT = 0.0065, 287.0  # K/m and J/kg/K


def check_jcm_version() -> str:
    if JCM_VERSION not in (package.version for package in metadata.distributions(name="jcm")):
        raise OtterError(
            f"SPEEDY needs jcm {JCM_VERSION}. In a checkout, run: .venv/bin/pip install -e '.[gcm]'. "
            f"Elsewhere: pip install jcm=={JCM_VERSION}"
        )
    return f"jcm {JCM_VERSION} is installed."


def interpolate_to_levels(
    fields: dict[str, np.ndarray], sigma: np.ndarray, surface_hpa: np.ndarray
) -> dict[str, np.ndarray]:
    """Interpolate `fields` (T, sigma from the top down, X, Y) to (T, LEVELS, X, Y), linearly in log pressure.

    Below the lowest layer, wind and humidity are constant, and the air is a hydrostatic column
    with the standard lapse rate.
    """
    target_sigma = LEVELS[:, None, None] / surface_hpa[:, None]
    position = np.interp(np.log(target_sigma), np.log(sigma), np.arange(len(sigma)))
    upper = position.astype(int).clip(max=len(sigma) - 2)
    levels = {}
    for name, values in fields.items():
        above, below = (np.take_along_axis(values, upper + n, axis=1) for n in (0, 1))
        levels[name] = above + (position - upper) * (below - above)
    exponent = GAS_CONSTANT * LAPSE_RATE / GRAVITY
    warming = levels["temperature"] * ((target_sigma / sigma[-1]).clip(1) ** exponent - 1)
    levels["temperature"] += warming
    levels["geopotential"] -= GRAVITY * warming / LAPSE_RATE
    # Spectral ringing gives negative values in dry air.
    levels["specific_humidity"] = levels["specific_humidity"].clip(0)
    return levels


class Speedy:
    """Eight layers over the Earth's orography, with climatological sea temperatures and no diurnal cycle."""

    def __init__(self, seed: int) -> None:
        from jcm.forcing import ForcingData
        from jcm.model import Model
        from jcm.physics.speedy.speedy_coords import get_speedy_coords
        from jcm.terrain import TerrainData

        self.coords, boundaries = get_speedy_coords(), files("jcm") / "data/bc/t30/clim"
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.terrain = TerrainData.from_file(boundaries / "terrain.nc", coords=self.coords)
            self.forcing = ForcingData.from_file(boundaries / "forcing.nc", coords=self.coords)
        start = START_TIME - (SPIN_UP_CHUNKS * CHUNK + 1) * STEP
        self.model = Model(coords=self.coords, terrain=self.terrain, start_time=str(start))
        self.model.bootstrap_state(self.model.initial_state(random_seed=seed))

    @property
    def frame_count(self) -> int:
        """The number of simulated frames; negative during the spin-up."""
        seconds = int(self.model.run_state.step) * int(self.model.dt_si.m)
        return int(np.timedelta64(seconds, "s") // STEP) - SPIN_UP_CHUNKS * CHUNK

    def simulate_chunk(self) -> dict[str, np.ndarray]:
        """Simulate the next CHUNK frames, and return them on pressure levels."""
        state: Any = self.model.resume(self.forcing, save_interval=0.25, total_time=CHUNK / 4).dynamics
        fields = {name: np.asarray(getattr(state, jcm_name)) for name, jcm_name in NAMES.items()}
        if not all(np.isfinite(values).all() for values in fields.values()):
            raise OtterError("SPEEDY became unstable. Choose another dataset.simulation.seed.")
        surface = REFERENCE_HPA * np.asarray(state.normalized_surface_pressure)
        return interpolate_to_levels(fields, np.asarray(self.coords.vertical.centers), surface)

    def create_skeleton(self, frames: int) -> xr.Dataset:
        grid, plane = self.coords.horizontal, ("longitude", "latitude")
        statics = {"land_sea_mask": self.terrain.fmask, "geopotential_at_surface": self.terrain.phis0}
        return xr.Dataset(
            {name: (plane, np.asarray(x), {"units": VARIABLES[name].units}) for name, x in statics.items()},
            {
                "time": START_TIME + np.arange(frames) * STEP,
                "level": LEVELS,
                "longitude": np.rad2deg(np.asarray(grid.longitudes, float)).round(4),
                "latitude": np.rad2deg(np.asarray(grid.latitudes, float)),
            },
            {"source": "Simulated by SPEEDY, from the package jcm. Not real weather."},
        )


def write_speedy(settings: Simulation, path: Path) -> None:
    """Write a zarr store on SPEEDY's Gaussian grid. An interrupted run resumes from `*.unfinished`."""
    from jcm.checkpoint import load_checkpoint, save_checkpoint

    speedy, work_directory = Speedy(settings.seed), path.with_suffix(".unfinished")
    store, checkpoint = work_directory / "record.zarr", work_directory / "state.msgpack"
    if checkpoint.exists() and store.exists():
        load_checkpoint(speedy.model, checkpoint)
    else:
        shutil.rmtree(work_directory, ignore_errors=True)
        work_directory.mkdir(parents=True)
    offsets = range(speedy.frame_count, settings.frames, CHUNK)
    elapsed = SPIN_UP_CHUNKS * CHUNK + offsets.start  # in frames, of which a day has 4
    total_days = (elapsed + len(offsets) * CHUNK) // 4
    with (
        create_series_arrays(store, speedy.create_skeleton(settings.frames), list(NAMES), CHUNK) as arrays,
        tqdm(desc="SPEEDY", total=total_days, initial=elapsed // 4, unit="day") as progress,
    ):
        for first in offsets:
            fields = speedy.simulate_chunk()
            for name in NAMES if first >= 0 else ():
                arrays[name][first : first + CHUNK] = fields[name][: settings.frames - first]
            save_checkpoint(speedy.model, checkpoint)
            progress.update(CHUNK // 4)
    store.rename(path)
    shutil.rmtree(work_directory)
