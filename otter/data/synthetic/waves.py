"""Linear acoustics on [-1, 1] squared, with walls on the low sides and open high sides.

    dp/dt + K (du/dx + dv/dy) = 0,    du/dt + (dp/dx) / rho = 0,    dv/dt + (dp/dy) / rho = 0

Pressure is stored at the cell centres and velocity on the faces, with leapfrog time steps. The scheme is
second-order accurate, and it conserves energy at any contrast in density.
"""

import math
from collections.abc import Iterator

import numpy as np

BULK_MODULUS = 4.0
COURANT = 0.65  # leapfrog is stable up to 1 / sqrt(2)


def compute_sound_speed(density: np.ndarray) -> np.ndarray:
    return np.sqrt(BULK_MODULUS / density)


def propagate_waves(density: np.ndarray, pressure: np.ndarray, interval: float) -> Iterator[np.ndarray]:
    """From (X, Y) fields at rest, yield cell-centred pressure and velocity (3, X, Y) every `interval`."""
    width = 2 / len(density)  # cells are square
    steps = math.ceil(interval * compute_sound_speed(density.min()) / (COURANT * width))
    rate = interval / steps / width
    p = pressure.astype(np.float64)
    # One view per axis, with that axis first. The velocity on a wall's face, at index 0, stays 0.
    views = (p, p.T)
    faces = np.zeros((len(p) + 1, p.shape[1])), np.zeros((len(p), p.shape[1] + 1)).T
    mobilities = [rate / (rho[1:] + rho[:-1]) for rho in (density, density.T)]  # for half a step
    # An open face obeys u = p / (rho c), with p the mean of its cell's values before and after the step.
    outflow = np.zeros_like(p)
    for edge, rho in zip((outflow, outflow.T), (density, density.T)):
        edge[-1] += rate * compute_sound_speed(rho[-1]) / 2

    def update_velocities() -> None:
        for view, u, mobility in zip(views, faces, mobilities):
            u[1:-1] -= mobility * (view[1:] - view[:-1])

    def centre_velocities() -> Iterator[np.ndarray]:
        for view, u, rho in zip(views, faces, (density, density.T)):
            mean = (u[1:] + u[:-1]) / 2
            mean[-1] += view[-1] / (2 * rho[-1] * compute_sound_speed(rho[-1]))
            yield mean

    yield np.stack([p, 0 * p, 0 * p])
    multiplier, divisor = 1 - outflow, 1 + outflow
    while True:
        for _ in range(steps):
            update_velocities()
            p *= multiplier
            p -= rate * BULK_MODULUS * (np.diff(faces[0], axis=0) + np.diff(faces[1], axis=0).T)
            p /= divisor
            update_velocities()
        u, v = centre_velocities()
        yield np.stack([p, u, v.T])
