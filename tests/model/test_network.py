import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import sph_harm_y
from torch.utils.flop_counter import FlopCounterMode

from otter.config.load import load_config
from otter.core.task import Statistics
from otter.data.synthetic.noise import create_random_batch, create_synthetic_task
from otter.model.encoding import Clock, compute_spherical_harmonics
from otter.model.forecaster import Forecaster
from otter.model.tiling import Tiling
from tests import tiny

CPU = torch.device("cpu")


def test_paper_preset_has_the_papers_size():
    with torch.device("meta"):
        network = Forecaster(load_config("paper").model, *create_synthetic_task((121, 240), 82, 5)).network
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e9, 2) == 1.41
    assert len(network.select_layers()) == 48
    assert (network.tiling.tokens, network.tiling.padded) == ((60, 120), (121, 240))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(2, 21), st.integers(2, 21), st.integers(1, 3), st.sampled_from([2, 3, None]))
def test_any_grid_is_padded_and_cropped(height, width, patch, window):
    forecaster = tiny.create_forecaster(
        tiny.create_settings({"patch": patch, "window": window}), (height, width)
    )
    batch, tiling = create_random_batch(forecaster.task, 1, 2, 0, CPU), forecaster.network.tiling
    assert next(forecaster.rollout(batch, 1)).shape == (1, 1, 3, height, width)
    assert torch.equal(tiling.crop(tiling.pad(batch.static)), batch.static)


def test_padding_wraps_longitude_and_repeats_edge_rows():
    padded = Tiling((3, 5), patch=2, window=4, levels=0).pad(torch.arange(15).view(3, 5))
    assert padded[0].tolist() == [4, 0, 1, 2, 3, 4, 0, 1]
    assert padded[:, 1].tolist() == [0, 0, 0, 0, 5, 10, 10, 10, 10]


@pytest.mark.parametrize(("shape", "window"), [((121, 240), 15), ((73, 144), 9), ((91, 180), 12)])
def test_automatic_window_minimises_padding(shape, window):
    assert (
        Tiling.from_settings(tiny.create_settings({"window": None, "depths": [1] * 5}).model, shape).window
        == window
    )


@pytest.mark.parametrize("seams", ["none", "poles", "all"])
def test_attention_does_not_cross_a_masked_seam(seams):
    model = {"masked_seams": seams, "window": 4, "depths": [1]}
    stage = tiny.create_forecaster(tiny.create_settings(model), (33, 32)).network.stages[0]
    x = torch.randn(1, 16, 16, 16, requires_grad=True)
    stage(x.flatten(1, 2), None, None, torch.float32)[0, 0].square().sum().backward()
    receptive_field = x.grad[0].abs().sum(-1) > 0
    assert receptive_field[8:].any() == (seams == "none")
    assert receptive_field[:, 8:].any() == (seams != "all")


def test_flop_count_matches_torch():
    network = tiny.create_forecaster(
        tiny.create_settings({"harmonics_degree": None, "depths": [1] * 5}), (17, 32)
    ).network
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as count,
    ):
        network(torch.randn(1, network.embed.in_channels, 17, 32))
    assert network.count_flops(network.select_layers()) == count.get_total_flops()


def test_harmonics_are_orthonormal():
    sines, weights = np.polynomial.legendre.leggauss(24)
    basis = compute_spherical_harmonics(np.rad2deg(np.arcsin(sines)), np.arange(48) * 7.5, 20)
    gram = np.einsum("hwi,hwj,h->ij", basis, basis, weights * 2 * np.pi / 48, optimize=True)
    np.testing.assert_allclose(gram, np.eye(441), atol=1e-10)


@pytest.mark.parametrize("degree", [0, 1, 64])
def test_harmonics_match_scipy(degree):
    latitude = np.array([-90, -89.25, -30, 0, 0.75, 61, 90])
    basis = compute_spherical_harmonics(latitude, np.zeros(1), degree)[:, 0]
    for n in range(degree + 1):
        orders = np.arange(n + 1)
        expected = sph_harm_y(n, orders, np.deg2rad(90 - latitude)[:, None], 0).real
        expected *= np.where(orders, 2**0.5, 1)
        np.testing.assert_allclose(basis[:, n * (n + 1) + orders], expected, atol=1e-10)


def test_time_features_keep_their_phase_after_forty_years():
    hours = torch.tensor([41 * 8760 + 0.75], dtype=torch.float64)
    task, _ = create_synthetic_task((9, 16), 1, 0)
    features = Clock(load_config("paper").model, task, seasons=True)(hours).flatten()
    assert features.shape == (32,)
    assert features[[0, 16, 31]].tolist() == pytest.approx([1, 0, 1], abs=1e-6)


def test_rollout_feeds_its_output_back_and_advances_the_clock():
    forecaster = tiny.create_forecaster(tiny.create_settings())
    batch = create_random_batch(forecaster.task, 2, 2, 0, CPU)
    first, second = forecaster.rollout(batch, 2)
    next_batch = type(batch)(
        torch.cat([batch.history[:, 1:], first], 1), batch.static, batch.hours + 6, batch.target
    )
    assert torch.equal(next(forecaster.rollout(next_batch, 1)), second)


def test_a_tiny_std_normalises_to_one():
    """Humidity at 50 hPa, whose std is smaller than a typical epsilon."""
    task, _ = create_synthetic_task((9, 16), 1, 0)
    moments = Statistics(np.array([2.7e-6]), np.array([3.6e-7]), np.ones(1), np.zeros(0), np.ones(0))
    forecaster, z = Forecaster(tiny.create_settings().model, task, moments), torch.randn(1, 9, 16)
    torch.testing.assert_close(forecaster.normalise(2.7e-6 + 3.6e-7 * z), z, atol=1e-5, rtol=0)
    torch.testing.assert_close(forecaster.denormalise(z), 2.7e-6 + 3.6e-7 * z, atol=1e-12, rtol=0)
