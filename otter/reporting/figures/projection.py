"""The Robinson projection of a global grid, centred on 0°E, on a sphere of radius 1."""

from collections.abc import Sequence

import numpy as np
from contourpy import contour_generator
from matplotlib.path import Path
from pyproj import Proj

ROBINSON = Proj("+proj=robin +R=1")
WIDTH, HEIGHT = 2 * ROBINSON(180, 0)[0], 2 * ROBINSON(0, 90)[1]
RASTER_SHAPE = 208, 410  # about one pixel for each of a panel's in a PNG file


def project_line(longitude: np.ndarray, latitude: np.ndarray) -> Path:
    return Path(np.column_stack(ROBINSON(longitude, latitude)))


def create_outline() -> Path:
    latitude = np.linspace(-90, 90, 37)
    return project_line(np.repeat([180, -180, 180], [37, 37, 1]), np.r_[latitude, -latitude, -90])


def create_coastlines(land: np.ndarray, latitude: Sequence[float], longitude: Sequence[float]) -> Path:
    """Return the 0.5 contour of the land-sea mask `land` (H, W), cut at the antimeridian."""
    east = np.unique(np.r_[-180, (np.array(longitude) + 180) % 360 - 180, 180])
    centred = np.array([np.interp(east, longitude, row, period=360) for row in land])
    lines = contour_generator(east, latitude, centred).lines(0.5)
    return Path.make_compound_path(*(project_line(*np.asarray(line).T) for line in lines))


def find_pixel_cells(latitude: Sequence[float], longitude: Sequence[float]) -> np.ndarray:
    """Return the flat index of the grid point nearest to each pixel of RASTER_SHAPE, from the south.

    A pixel outside the outline has the index of the point on the outline's edge in its row.
    """
    y, x = ((np.arange(count) + 0.5) / count - 0.5 for count in RASTER_SHAPE)
    north = ROBINSON(np.zeros_like(y), y * HEIGHT, inverse=True)[1]
    # The projection is linear in longitude along each parallel.
    east = (180 * x * WIDTH / ROBINSON(np.full_like(north, 180), north)[0][:, None]).clip(-180, 180)
    rows = np.abs(north[:, None] - latitude).argmin(1)
    edges = (np.array(longitude) + np.r_[longitude[1:], longitude[0] + 360]) / 2  # each cell's eastern one
    columns = np.searchsorted(edges, (east - edges[-1]) % 360 + edges[-1] - 360)
    return np.asarray(rows[:, None] * len(longitude) + columns)
