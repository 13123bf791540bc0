"""The solver against theory, and the media against The Well's published statistics."""

from itertools import islice

import numpy as np
import pytest
from scipy import ndimage

from otter.data.synthetic.media import compute_cell_centres, sample_scene
from otter.data.synthetic.waves import BULK_MODULUS, propagate_waves

CELLS = 400
TRANSVERSE_CELLS = 160  # more than a wave from the open boundary crosses in any test
X = compute_cell_centres(CELLS)


def create_pulse(centre):
    return np.exp(-(((X - centre) / 0.05) ** 2))


def simulate_plane_wave(density, centre, time, axis):
    """Return pressure and velocity along `axis`, at the other axis's wall, far from its open boundary."""
    profiles = (density + 0 * X, create_pulse(centre))
    fields = (np.broadcast_to(profile[:, None], (CELLS, TRANSVERSE_CELLS)) for profile in profiles)
    time *= CELLS / TRANSVERSE_CELLS if axis else 1  # the solver's cell width is 2 / the size of axis 0
    _, frame = islice(propagate_waves(*(field.T if axis else field for field in fields), time), 2)
    return frame[[0, 2], 0] if axis else frame[[0, 1], :, 0]


@pytest.mark.parametrize(("density", "axis"), [(1, 0), (6.25, 1)])
def test_pulse_splits_and_travels_at_sound_speed(density, axis):
    speed = np.sqrt(BULK_MODULUS / density)
    pressure, velocity = simulate_plane_wave(density, 0, 0.5 / speed, axis)
    assert pressure == pytest.approx((create_pulse(-0.5) + create_pulse(0.5)) / 2, abs=0.01)
    assert velocity * density * speed == pytest.approx((create_pulse(0.5) - create_pulse(-0.5)) / 2, abs=0.01)
    assert np.average(X[X > 0], weights=pressure[X > 0]) == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize(("left", "right", "axis"), [(1, 4, 0), (4, 1, 1), (3, 1e6, 0)])
def test_interface_reflects_and_transmits_by_impedance(left, right, axis):
    near, far = np.sqrt(BULK_MODULUS * np.array([left, right]))
    pressure, _ = simulate_plane_wave(np.where(X < 0, left, right), -0.2, 0.45 * left / near, axis)
    reflected = (far - near) / (far + near)
    resolved = right < 1e6  # in a maze's wall the pulse is thinner than a cell
    tolerance = 0.001 if resolved else 0.005
    window = (X > -0.45) & (X < 0)
    assert 2 * pressure[window].sum() / create_pulse(0).sum() == pytest.approx(reflected, abs=tolerance)
    if resolved:
        assert 2 * pressure[X > 0].max() == pytest.approx(1 + reflected, rel=0.01)


@pytest.mark.parametrize("axis", [0, 1])
def test_lower_boundary_is_wall_and_upper_is_open(axis):
    assert simulate_plane_wave(4, -0.7, 0.6, axis)[0] == pytest.approx(
        (create_pulse(-0.7) + create_pulse(-0.1)) / 2, abs=0.01
    )
    assert simulate_plane_wave(4, 0.7, 0.6, axis)[0] == pytest.approx(create_pulse(0.1) / 2, abs=0.015)


@pytest.mark.parametrize("variant", ["discontinuous", "inclusions", "maze"])
def test_potential_energy_never_exceeds_initial_value(variant):
    for seed in range(5):
        density, pressure = sample_scene(variant, 32, np.random.default_rng(seed))
        frames = np.array(list(islice(propagate_waves(density, pressure, 0.02), 400)))
        potential = (frames[:, 0] ** 2).sum((1, 2))
        assert potential[1:].max() < potential[0]
        assert np.abs(frames[:, 1:]).max() < 10


@pytest.mark.parametrize(
    ("variant", "density", "speed"),
    [("discontinuous", 3.9587, 1.0843), ("inclusions", 262.54, 1.0110), ("maze", 5.7539e5, 0.49145)],
)
def test_media_have_the_published_means(variant, density, speed):
    """The values are from each dataset's stats.yaml. A few dense inclusions dominate their mean density."""
    densities = np.array([sample_scene(variant, 64, np.random.default_rng(seed))[0] for seed in range(300)])
    assert densities.mean() == pytest.approx(density, rel=0.2 if variant == "inclusions" else 0.04)
    assert np.sqrt(BULK_MODULUS / densities).mean() == pytest.approx(speed, rel=0.04)


def test_maze_is_connected_and_walls_have_zero_initial_pressure():
    density, pressure = sample_scene("maze", 64, np.random.default_rng(1))
    assert ndimage.label(density == 3)[1] == 1
    assert pressure[density == 3].any() and not pressure[density > 3].any()
