"""The demo's data: all 82 + 5 channels as smooth functions of the barotropic model's three fields."""

from itertools import islice
from pathlib import Path

import numpy as np
import xarray as xr

from otter.config.dataset import Simulation
from otter.config.variables import GRAVITY, VARIABLES
from otter.data.io.grid import Grid
from otter.data.io.writer import create_series_arrays
from otter.data.synthetic.barotropic import SPEED, Atmosphere, Basis, compute_jets
from otter.runtime.files import write_atomically

GRID = Grid.from_name("48x24")
START_TIME = np.datetime64("2000-01-01T00", "s")
CHUNK = 40
LEVELS = np.array([50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000])
# A standard atmosphere on these levels, and each level's sensitivity to the flow and the heat.
_PRESSURE = LEVELS[:, None].astype(np.float32)
_HEIGHT = np.where(
    _PRESSURE > 226, 44331 * (1 - (_PRESSURE / 1013.25) ** 0.1903), 11000 + 6342 * np.log(226.3 / _PRESSURE)
)
_TEMPERATURE = np.maximum(288.15 - 0.0065 * _HEIGHT, 216.65)
_FLOW = 0.3 + 0.7 * np.exp(-(np.log(_PRESSURE / 250) ** 2))
_HEAT = 12 + 26 * np.tanh((_PRESSURE - 280) / 200)
_THICKNESS = 0.25 * np.sin(np.pi * _PRESSURE / 1100) * np.log(1050 / _PRESSURE)


def compute_static_fields(basis: Basis, terrain: np.ndarray) -> dict[str, np.ndarray]:
    height, east, north = terrain @ basis.value, terrain @ basis.east, terrain @ basis.north
    land, slope = 1 / (1 + np.exp(-6 * (height - 0.5))), np.hypot(east, north)
    return {
        "land_sea_mask": land,
        "geopotential_at_surface": GRAVITY * 900 * land * height.clip(0),
        "angle_of_sub_gridscale_orography": land * np.arctan2(north, np.abs(east)),
        "anisotropy_of_sub_gridscale_orography": land * np.exp(-slope / 6),
        "slope_of_sub_gridscale_orography": land * slope / 400,
    }


def compute_weather_fields(
    basis: Basis, states: np.ndarray, times: np.ndarray, statics: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return each variable as (times, levels or 1, points)."""
    value, east, north = (
        (states @ matrix).astype(np.float32).transpose(1, 0, 2)[:, :, None]
        for matrix in (basis.value, basis.east, basis.north)
    )
    (psi, heat, moisture), sine = value, np.sin(basis.latitude).astype(np.float32)
    u, v = -SPEED * north[0], SPEED * east[0]
    # f psi in m2 s-2: the geopotential that balances the flow. Heat accounts for most of the jets' part.
    balance = 68400 * sine * (psi - 0.85 * compute_jets(basis.latitude).astype(np.float32)) + 1500
    ascent = (u * east[1] + v * north[1]) / 10  # warm air rises where it advances
    hours = (times - START_TIME)[:, None, None] / np.timedelta64(1, "h")
    diurnal = np.cos(2 * np.pi * (hours - 15) / 24 + basis.longitude) * np.cos(basis.latitude)
    land, height = statics["land_sea_mask"], statics["geopotential_at_surface"] / GRAVITY
    drag = 0.25 - 0.08 * land
    return {
        "geopotential": GRAVITY * _HEIGHT + 0.7 * _FLOW * balance + 12000 * _THICKNESS * heat,
        "temperature": _TEMPERATURE + _HEAT * heat + 4e-4 * _FLOW * balance,
        "specific_humidity": (2.5e-6 + 0.008 * (_PRESSURE / 1000) ** 3.5)
        * np.exp(1.2 * heat + 0.6 * moisture),
        "vertical_velocity": 0.1 * np.sin(np.pi * _PRESSURE / 1100) * ascent,
        "u_component_of_wind": _FLOW * u - 25 * _THICKNESS * sine * north[1],
        "v_component_of_wind": _FLOW * v + 25 * _THICKNESS * sine * east[1],
        "2m_temperature": 288 + 38 * heat - 0.0065 * height + (0.5 + 4 * land) * diurnal,
        "mean_sea_level_pressure": 101325 + 0.25 * balance - 900 * heat,
        # Friction turns the wind towards low pressure.
        "10m_u_component_of_wind": drag * (u - 0.4 * sine * v),
        "10m_v_component_of_wind": drag * (v + 0.4 * sine * u),
    }


def write_simulation(settings: Simulation, path: Path) -> None:
    """Write a zarr store with the layout of WeatherBench 2's regridded ERA5."""
    atmosphere = Atmosphere(settings.seed)
    basis = Basis.from_grid(np.deg2rad(GRID.latitude), np.deg2rad(GRID.longitude))
    statics = compute_static_fields(basis, atmosphere.terrain)
    times = START_TIME + np.arange(settings.frames) * np.timedelta64(6, "h")
    plane, shape = ("longitude", "latitude"), GRID.shape[::-1]
    fields = {name: values.reshape(shape).astype(np.float32) for name, values in statics.items()}
    skeleton = xr.Dataset(
        {name: (plane, values, {"units": VARIABLES[name].units}) for name, values in fields.items()},
        {"time": times, "level": LEVELS, "longitude": list(GRID.longitude), "latitude": list(GRID.latitude)},
        {"source": "Simulated by otter's barotropic model. Not real weather."},
    )
    names = [name for name, variable in VARIABLES.items() if variable.in_paper and name not in statics]
    frames = atmosphere.iterate_frames(settings.frames)
    with write_atomically(path) as store, create_series_arrays(store, skeleton, names, CHUNK) as arrays:
        for first in range(0, len(times), CHUNK):
            states, chunk = np.stack(list(islice(frames, CHUNK))), slice(first, first + CHUNK)
            for name, values in compute_weather_fields(basis, states, times[chunk], statics).items():
                arrays[name][chunk] = values.reshape(len(states), *arrays[name].shape[1:])
