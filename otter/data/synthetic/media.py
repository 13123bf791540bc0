"""Random media and initial pressures, generated as in The Well's three acoustic datasets."""

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter

from otter.config.tasks import CELLS

CORRIDOR, WALL = 3, 1e6 + 3  # densities


def compute_cell_centres(cells: int) -> np.ndarray:
    return (np.arange(cells) + 0.5) * 2 / cells - 1


def _create_mesh(cells: int) -> list[np.ndarray]:
    return list(np.meshgrid(compute_cell_centres(cells), compute_cell_centres(cells), indexing="ij"))


def _sample_smooth_density(random: Generator, cells: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Sample a density from one of four distributions, for the box from `low` to `high`."""
    x, y = _create_mesh(cells)
    a, b, c, d = random.uniform(1, 7, 4)
    match random.integers(4):
        case 0:
            return np.full_like(x, a)
        case 1:
            s, t = (((axis - lo) / (hi - lo)).clip(0, 1) for axis, lo, hi in zip((x, y), low, high))
            return (1 - s) * ((1 - t) * a + t * b) + s * ((1 - t) * c + t * d)
        case 2:
            east, north = random.uniform(low, high)
            return b + (a - b) * np.exp(-((x - east) ** 2 + (y - north) ** 2) / random.uniform(0.1, 5))
    # Larger cells each average several cells of the published grid, so their noise is weaker.
    scale = cells / CELLS
    return a + gaussian_filter(random.normal(0, scale, x.shape), scale * random.uniform(5, 10))


def _sample_discontinuous_density(random: Generator, cells: int) -> np.ndarray:
    axis, boundary = random.integers(2), random.uniform(-0.8, 0.8)
    corner, cut = np.ones(2), np.arange(2) == axis
    below = _sample_smooth_density(random, cells, -corner, np.where(cut, boundary, 1))
    above = _sample_smooth_density(random, cells, np.where(cut, boundary, -1), corner)
    return np.where(_create_mesh(cells)[axis] < boundary, below, above)


def _add_inclusions(random: Generator, density: np.ndarray) -> np.ndarray:
    """Add random ellipses to `density` in place, and return their mask."""
    x, y = _create_mesh(len(density))
    solid = np.zeros(density.shape, bool)
    for _ in range(random.integers(15)):
        east, north = random.uniform(-0.95, 0.95, 2)
        rotated = (x - east + 1j * (y - north)) * np.exp(1j * random.uniform(-np.pi / 4, np.pi / 4))
        length, width = random.uniform(0.05, 0.6, 2)
        inside = np.hypot(rotated.real / length, rotated.imag / width) <= 0.5
        density[inside] = np.exp(random.uniform(-1, 10))
        solid |= inside
    return solid


def _sample_maze(random: Generator, cells: int) -> np.ndarray:
    """Return the wall mask of a depth-first maze, with an opening on two sides."""
    size = 2 * random.integers(3, min(8, (cells - 1) // 2) + 1) + 1
    solid = np.ones((size, size), bool)
    solid[1, 1] = solid[1, 0] = solid[-2, -1] = False
    path = [(1, 1)]
    while path:
        i, j = path[-1]
        neighbours = [(i + 2, j), (i - 2, j), (i, j + 2), (i, j - 2)]
        if unvisited := [cell for cell in neighbours if min(cell) > 0 and max(cell) < size and solid[cell]]:
            k, m = unvisited[random.integers(len(unvisited))]
            solid[k, m] = solid[(i + k) // 2, (j + m) // 2] = False
            path.append((k, m))
        else:
            path.pop()
    nearest = ((np.arange(cells) + 0.5) * size / cells).astype(int)
    return solid[np.ix_(nearest, nearest)]


def _render_ring(cells: int, centre: np.ndarray, radius: float, width: float, height: float) -> np.ndarray:
    """Return the mean of a pressure ring in each cell, since it can be thinner than a coarse cell."""
    samples = -(-CELLS // cells)
    x, y = (compute_cell_centres(cells * samples) - coordinate for coordinate in centre)
    offset = (np.sqrt(x[:, None] ** 2 + y**2) - radius) / width
    inside, ring = np.abs(offset) <= 1, np.zeros_like(offset)
    ring[inside] = height + np.cos(np.pi * offset[inside])
    return ring.reshape(cells, samples, cells, samples).mean((1, 3))


def sample_scene(variant: str, cells: int, random: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a random density and initial pressure, both (X, Y)."""
    uniform, pressure = random.uniform, np.zeros((cells, cells))
    if variant == "maze":
        solid = _sample_maze(random, cells)
        density = np.where(solid, WALL, CORRIDOR)
        for _ in range(random.integers(1, 6)):
            centre = compute_cell_centres(cells)[random.choice(np.argwhere(~solid))]
            pressure += _render_ring(cells, centre, uniform(0.01, 0.04), uniform(0.01, 0.02), uniform(3, 5))
    else:
        density = _sample_discontinuous_density(random, cells)
        solid = _add_inclusions(random, density) if variant == "inclusions" else np.zeros_like(density, bool)
        for _ in range(random.integers(1, 4)):
            centre, width = uniform(-0.95, 0.95, 2), uniform(0.05, 0.15)
            pressure += _render_ring(cells, centre, uniform(width + 0.01, 0.3), width, uniform(0.5, 2))
    return density, np.where(solid, 0, pressure)
