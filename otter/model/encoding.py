"""Position and time encodings: spherical harmonics of the token grid, and Fourier features."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from otter.config.run import ModelSettings
from otter.core.task import Task
from otter.model.tiling import Tiling

DAY_HOURS = 24.0
YEAR_HOURS = 365.2425 * DAY_HOURS
# With less training data, the annual phase only identifies individual training dates.
MIN_SEASONAL_HOURS = 2 * 364 * DAY_HOURS


def _compute_legendre(sines: np.ndarray, degree: int) -> np.ndarray:
    """Return (degree, order, H) normalised associated Legendre functions, by the three-term recurrence."""
    # SciPy has these, but importing it takes a tenth of a small job's start-up time.
    table = np.zeros((degree + 1, degree + 1, len(sines)))
    table[0, 0] = (4 * math.pi) ** -0.5
    for n in range(1, degree + 1):
        m = np.arange(n)[:, None]
        lower = np.sqrt(((n - 1) ** 2 - m**2) / abs(4 * (n - 1) ** 2 - 1)) * table[n - 2, :n]
        table[n, :n] = np.sqrt((4 * n**2 - 1) / (n**2 - m**2)) * (sines * table[n - 1, :n] - lower)
        table[n, n] = -np.sqrt((1 + 0.5 / n) * (1 - sines**2)) * table[n - 1, n - 1]
    return table


def compute_spherical_harmonics(latitude: np.ndarray, longitude: np.ndarray, degree: int) -> np.ndarray:
    """Return (H, W, (degree + 1)^2) real orthonormal harmonics, for coordinates in degrees."""
    legendre = _compute_legendre(np.sin(np.deg2rad(latitude)), degree)
    degrees, orders = np.array([(n, m) for n in range(degree + 1) for m in range(-n, n + 1)]).T
    angles = np.deg2rad(longitude)[:, None] * np.abs(orders)
    zonal = np.where(orders < 0, np.sin(angles), np.cos(angles)) * np.where(orders == 0, 1, math.sqrt(2))
    return np.asarray(legendre[degrees, np.abs(orders)].T[:, None] * zonal)


def compute_token_harmonics(task: Task, tiling: Tiling, degree: int, to_poles: bool = False) -> Tensor:
    """Return (N, F) harmonics at the patch centres or, with `to_poles`, on a pole-to-pole grid."""
    rows, columns = (indices.numpy() for indices in tiling.compute_source_indices(torch.device("cpu")))
    edges = np.array(task.latitude)[rows][:: tiling.patch]
    longitude = np.unwrap(np.array(task.longitude)[columns], period=360)
    centres = (edges[:-1] + edges[1:]) / 2, longitude.reshape(-1, tiling.patch).mean(1)
    if to_poles:
        centres = np.linspace(-90, 90, tiling.tokens[0]), np.linspace(0, 360, tiling.tokens[1], False)
    harmonics = torch.tensor(compute_spherical_harmonics(*centres, degree), dtype=torch.float32)
    return harmonics.flatten(0, 1).T.contiguous().T


def compute_fourier_features(tiling: Tiling, count: int, min_period: float, max_period: float) -> Tensor:
    """Return (N, 4 * count) sines and cosines of latitude, then of longitude, on a pole-to-pole grid."""
    rows, columns = np.linspace(-90, 90, tiling.tokens[0]), np.linspace(0, 360, tiling.tokens[1], False)
    periods = np.geomspace(min_period, max_period, count)[:, None]
    angles = (2 * np.pi * axis.ravel() / periods for axis in np.meshgrid(rows, columns, indexing="ij"))
    table = np.concatenate([function(angle) for angle in angles for function in (np.sin, np.cos)])
    return torch.tensor(table, dtype=torch.float32).T


class Clock(nn.Module):
    """The sine and cosine of each period's phase.

    The solar clock uses the local time at each longitude, so that the diurnal cycle is a linear function
    of its features. It omits the annual period unless `seasons` is set.
    """

    frequencies: Tensor  # radians per hour, in float64: float32 loses the phase at 360,000 hours * 2 pi / 3
    phase_offsets: Tensor  # (periods, W or 1) radians

    def __init__(self, model: ModelSettings, task: Task, seasons: bool) -> None:
        super().__init__()
        periods, longitude = np.geomspace(*model.time_period_hours, model.time_periods), np.zeros(1)
        if model.clock == "solar":
            periods = np.array([DAY_HOURS, DAY_HOURS / 2] + [YEAR_HOURS] * seasons)
            longitude = np.deg2rad(task.longitude)
        periods = task.select_calendar_periods(periods)
        offsets = np.outer(DAY_HOURS // periods, longitude)
        self.register_buffer("frequencies", torch.tensor(2 * np.pi / periods), persistent=False)
        self.register_buffer("phase_offsets", torch.tensor(offsets), persistent=False)
        self.channels = 2 * len(periods)

    def forward(self, hours: Tensor) -> Tensor:
        """Map float64 `hours` (B,) to (B, channels, 1, W or 1)."""
        angles = hours[:, None, None] * self.frequencies[:, None] + self.phase_offsets
        return torch.cat([angles.sin(), angles.cos()], dim=1).float()[:, :, None]
