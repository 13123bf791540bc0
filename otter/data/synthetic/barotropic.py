"""A barotropic atmosphere on a rotating sphere that carries two tracers. Spectral, in real harmonics.

    d(q)/dt = -J(psi, q + f + mountains) + stirring - (q - jets) / 12 days,   q = (laplacian - 1 / L^2) psi
    d(c)/dt = -J(psi, c) - (c - equilibrium) / 6 days,                        c = heat, moisture

Lengths are in Earth radii and times in days. The stirring is red noise at planetary scales, a substitute
for baroclinic instability: it keeps the flow unsteady, and limits its predictability.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import sph_legendre_p

TRUNCATION = 15
SPEED = 6.371e6 / 86400  # one Earth radius per day, in m/s
STEP_DAYS, STEPS_PER_FRAME, SPIN_UP_FRAMES = 0.125, 2, 80
DEFORMATION = 12.0  # 1 / L^2: slows the longest Rossby waves to the speeds seen on Earth
STIRRING, STIRRING_DAYS = 0.35, 6.0
DRIFT = 0.55  # radians per day: the stirring moves east, as storms do
DEGREE, ORDER = np.array([(n, m) for n in range(TRUNCATION + 1) for m in range(-n, n + 1)]).T
LAPLACIAN = -DEGREE * (DEGREE + 1.0)


def compute_jets(latitude: np.ndarray) -> np.ndarray:
    """Return the stream function of westerlies that reach 30 m/s in middle latitudes."""
    sine = np.sin(latitude)
    return -sine * (0.3 + 0.4 * sine**2 - 0.24 * sine**4)


@dataclass(frozen=True)
class Basis:
    """Orthonormal harmonics (coefficients, points) and their gradients, on a (longitude, latitude) grid."""

    latitude: np.ndarray  # (points,) radians
    longitude: np.ndarray
    value: np.ndarray
    east: np.ndarray
    north: np.ndarray

    @classmethod
    def from_grid(cls, latitude: np.ndarray, longitude: np.ndarray) -> Self:
        lon, lat = (axis.ravel() for axis in np.meshgrid(longitude, latitude, indexing="ij"))
        order = np.abs(ORDER)[:, None]
        legendre, slope = sph_legendre_p(DEGREE[:, None], order, np.pi / 2 - lat, diff_n=1)
        phase = order * lon - np.pi / 2 * (ORDER < 0)[:, None]
        norm = np.where(order, np.sqrt(2), 1)
        east = -norm * order * legendre * np.sin(phase) / np.cos(lat)
        return cls(lat, lon, norm * legendre * np.cos(phase), east, -norm * slope * np.cos(phase))


class Atmosphere:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        # 48 x 24 Gaussian points integrate the quadratic terms exactly.
        sines, weights = np.polynomial.legendre.leggauss(24)
        self.basis = basis = Basis.from_grid(np.arcsin(sines), np.arange(48) * 2 * np.pi / 48)
        self.analysis = (basis.value * np.tile(weights, 48) * 2 * np.pi / 48).T
        lat = basis.latitude
        self.terrain = self._sample_noise(2, 7)
        self.terrain /= (self.terrain @ basis.value).std()
        mountains = (self.terrain @ basis.value).clip(0)
        self._planetary_vorticity = (4 * np.pi * np.sin(lat) * (1 + 0.02 * mountains)) @ self.analysis
        heat, moisture = np.cos(lat) ** 2 - 2 / 3, np.cos(3 * lat) ** 2 * np.cos(lat) - 0.4
        self._equilibrium = np.stack([compute_jets(lat), heat, moisture]) @ self.analysis
        self._equilibrium[0] *= LAPLACIAN - DEFORMATION
        self._relaxation = np.array([[1 / 12], [1 / 6], [1 / 6]])
        self._diffusion = 1.5 * (LAPLACIAN / LAPLACIAN[-1]) ** 3
        self._gradient = np.concatenate([basis.east, basis.north], 1).astype(np.float32)
        self._analysis = self.analysis.astype(np.float32)

    def _sample_noise(self, min_degree: int, max_degree: int) -> np.ndarray:
        return self._random.standard_normal(len(DEGREE)) * ((min_degree <= DEGREE) & (max_degree >= DEGREE))

    def compute_advection(self, psi: np.ndarray, tracers: np.ndarray) -> np.ndarray:
        """Return -J(psi, c) for each row c of the coefficients `tracers`."""
        east, north = np.split(np.vstack([psi, tracers]).astype(np.float32) @ self._gradient, 2, axis=1)
        return (north[0] * east[1:] - east[0] * north[1:]) @ self._analysis

    def _compute_tendency(self, state: np.ndarray, stirring: np.ndarray) -> np.ndarray:
        tracers = state.copy()
        tracers[0] += self._planetary_vorticity
        tendency = self.compute_advection(state[0] / (LAPLACIAN - DEFORMATION), tracers)
        tendency = tendency - (self._relaxation + self._diffusion) * (state - self._equilibrium)
        tendency[0] += stirring
        return tendency

    def iterate_frames(self, count: int, spin_up: int = SPIN_UP_FRAMES) -> Iterator[np.ndarray]:
        """Yield 6-hourly coefficients (3, harmonics) of stream function, heat and moisture."""
        state, stirring = self._equilibrium.copy(), self._sample_noise(4, 8)
        decay = np.exp(-STEP_DAYS / STIRRING_DAYS)
        angle, partner = ORDER * DRIFT * STEP_DAYS, np.arange(len(ORDER)) - 2 * ORDER
        for frame in range(-spin_up, count):
            for _ in range(STEPS_PER_FRAME):
                stirring = np.cos(angle) * stirring - np.sin(angle) * stirring[partner]
                stirring = decay * stirring + np.sqrt(1 - decay**2) * self._sample_noise(4, 8)
                force = STIRRING * stirring * (ORDER != 0)
                k1 = self._compute_tendency(state, force)
                k2 = self._compute_tendency(state + STEP_DAYS / 2 * k1, force)
                k3 = self._compute_tendency(state + STEP_DAYS / 2 * k2, force)
                k4 = self._compute_tendency(state + STEP_DAYS * k3, force)
                state = state + STEP_DAYS / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            if frame >= 0:
                yield np.vstack([state[0] / (LAPLACIAN - DEFORMATION), state[1:]])
