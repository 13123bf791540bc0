"""First-order conservative regridding, with WeatherBench 2's cell edges.

The overlap of two cells is a latitude factor times a longitude factor, so regridding is two sparse products.
"""

import numpy as np
from scipy.sparse import block_diag, csr_array

from otter.data.io.grid import Grid, as_slice


def _compute_overlap(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the (target cells, source cells) overlap lengths, given both sets of ascending edges."""
    return (np.minimum.outer(target[1:], source[1:]) - np.maximum.outer(target[:-1], source[:-1])).clip(0)


def _compute_latitude_edges(latitude: tuple[float, ...]) -> np.ndarray:
    """Return the sines of the cell edges, whose differences are proportional to area."""
    centres = np.array(latitude)
    return np.sin(np.deg2rad([-90, *(centres[1:] + centres[:-1]) / 2, 90]))


def _compute_longitude_edges(longitude: tuple[float, ...]) -> np.ndarray:
    centres = np.array([longitude[-1] - 360, *longitude, longitude[0] + 360])
    return (centres[1:] + centres[:-1]) / 2


def _compute_weights(overlap: np.ndarray, indices: np.ndarray, size: int) -> csr_array:
    """Return rows that sum to 1, with columns in the file's order, so that no field is flipped or rolled."""
    weights = np.zeros((len(overlap), size), np.float32)
    fractions = overlap / overlap.sum(1, keepdims=True)
    weights[:, indices] = np.where(fractions > 1e-9, fractions, 0)  # a shared edge is no overlap
    return csr_array(weights)


def _compute_row_weights(count: int, first: float, target: Grid, nearest: bool) -> csr_array:
    """Return the (target columns, `count`) weights of a row of even steps from the longitude `first`."""
    width = len(target.longitude)
    if nearest:
        points = np.round((np.array(target.longitude) - first) * count / 360).astype(int) % count
        return csr_array((np.ones(width, np.float32), (np.arange(width), points)), (width, count))
    # In units of the row's step, its cell n spans n to n + 1. Both sets of edges cut the circle into pieces.
    edges = (_compute_longitude_edges(target.longitude) - first) * count / 360 + 0.5
    cuts = np.union1d(edges, np.arange(np.ceil(edges[0]), edges[-1]))
    centres = (cuts[1:] + cuts[:-1]) / 2
    columns = (np.searchsorted(edges, centres) - 1).clip(0, width - 1)
    fractions = np.diff(cuts) / np.diff(edges)[columns]
    used = fractions > 1e-9  # a shared edge is no overlap
    indices = columns[used], np.floor(centres[used]).astype(int) % count
    return csr_array((fractions[used].astype(np.float32), indices), (width, count))


class Regridder:
    """Maps `source`, in any order, to the ordered `target`. Data already on `target` is copied exactly.

    With `crop`, so is data that only has extra rows to the north or south. A reduced grid is then
    sampled at the nearest points, which weights its values by their areas and does not smooth them.
    """

    def __init__(self, source: Grid, target: Grid, crop: bool = False) -> None:
        self.source, self.target = source, target
        band = target.find_band_in(source) if crop or source.matches(target) else None
        self.passes_through = band is not None and not source.rows
        if source.rows:
            blocks = [_compute_row_weights(*row, target, band is not None) for row in source.rows]
            self.columns = csr_array(block_diag(blocks, "csr"))
            edges = map(_compute_latitude_edges, (source.ordered.latitude, target.latitude))
            overlap = _compute_overlap(*edges) if band is None else np.eye(source.shape[0])[band]
            self.rows = _compute_weights(overlap, source.row_order, source.shape[0])
            return
        if band is not None:
            row_indices = source.row_order[band]
            self._flip = -1 if row_indices[0] > row_indices[-1] else 1
            self._selection = as_slice(row_indices[:: self._flip]), as_slice(source.column_order)
            return
        rows = _compute_overlap(*map(_compute_latitude_edges, (source.ordered.latitude, target.latitude)))
        old, new = map(_compute_longitude_edges, (source.ordered.longitude, target.longitude))
        columns = np.sum([_compute_overlap(old + shift, new) for shift in (-360, 0, 360)], axis=0)
        self.rows = _compute_weights(rows, source.row_order, source.shape[0])
        self.columns = _compute_weights(columns, source.column_order, source.shape[1])

    def __call__(self, fields: np.ndarray, skip_nan: bool = False) -> np.ndarray:
        """Map `fields` (..., source H, source W) to float32 (..., H, W).

        A NaN propagates to the cells that it overlaps. With `skip_nan`, they get the mean of the valid part.
        """
        fields = np.asarray(fields, np.float32)
        if self.passes_through:
            return fields[..., self._selection[0], :][..., :: self._flip, :][..., self._selection[1]]
        result = np.empty((*fields.shape[:-2], *self.target.shape), np.float32)
        if not self.source.rows and fields.ndim > 2 and fields.shape[-2] * fields.shape[-1] <= 2**14:
            result[...] = self._regrid_batch(fields.reshape(-1, *self.source.shape)).reshape(result.shape)
        else:
            for index in np.ndindex(fields.shape[:-2]):
                result[index] = self._regrid_field(fields[index])
        if skip_nan:
            for index in map(tuple, np.argwhere(np.isnan(result).any((-2, -1)))):
                valid = ~np.isnan(fields[index])
                with np.errstate(invalid="ignore"):
                    result[index] = self(np.where(valid, fields[index], 0)) / self(valid)
        return result

    def _regrid_field(self, field: np.ndarray) -> np.ndarray:
        if self.source.rows:
            return self.rows @ (self.columns @ field.ravel()).reshape(self.source.shape[0], -1)
        # The slow axis goes first: whole rows are summed, and only the smaller result is transposed.
        if field.strides[0] < field.strides[1]:
            return self.rows @ (self.columns @ field.T).T
        return (self.columns @ (self.rows @ field).T).T

    def _regrid_batch(self, fields: np.ndarray) -> np.ndarray:
        """Regrid small `fields` together, since a SciPy call costs more than their arithmetic."""
        (count, height, width), (new_height, new_width) = fields.shape, self.target.shape
        rows = (self.rows @ fields.transpose(1, 2, 0).reshape(height, -1)).reshape(new_height, width, count)
        regridded = self.columns @ rows.transpose(1, 0, 2).reshape(width, -1)
        return regridded.reshape(new_width, new_height, count).T
