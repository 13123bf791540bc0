"""The formulas, against brute force in float64 and against answers known by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from otter.core.task import Channel
from otter.evaluation import scorer
from otter.evaluation.layout import Layout, compute_row_areas, select_headline
from otter.evaluation.metrics import merge_parts

REGIONS = {"global": (-90, 90), "tropics": (-20, 20)}
LATITUDE = np.linspace(-90, 90, 10)


def create_layout(members, channels, width, anomalies=False):
    return Layout(
        channels=[Channel(variable=f"v{index}", units="1") for index in range(channels)],
        latitude=LATITUDE,
        longitude=np.arange(width) * 360 / width,
        regions=REGIONS,
        lead_hours=[6],
        spectrum_hours=[6],
        members=members,
        anomalies=anomalies,
    )


def score_arrays(directory, forecast, truth, climatology=None):
    """Return the totals of one lead. `forecast` is (start, member, channel, 10, W)."""
    fields = [
        f if f is None else torch.tensor(f, dtype=torch.float32) for f in (forecast, truth, climatology)
    ]
    layout = create_layout(*forecast.shape[1:3], forecast.shape[-1], climatology is not None)
    scorer.write_part(
        directory, layout, np.arange(len(truth)).astype("M8[D]"), [[fields]], torch.device("cpu")
    )
    return merge_parts([directory])


def compute_area_mean(field, region):
    """Average over starts and `region`, with each row's area from a fine quadrature of the cosine."""
    fine = np.arange(-90 + 0.005, 90, 0.01)
    area = np.bincount(np.abs(fine[:, None] - LATITUDE).argmin(1), np.cos(np.deg2rad(fine)))
    area *= np.abs(LATITUDE) <= REGIONS[region][1]
    return np.average(field.mean((0, -1)), axis=-1, weights=area)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    members=st.sampled_from([1, 2, 3, 5, 9, 70]),
    starts=st.integers(1, 3),
    block=st.sampled_from([1, 500, 10**6]),
    scale=st.sampled_from([(0, 1), (2e5, 50), (3e-6, 1e-8)]),  # also as large as z50, and as small as q50
    seed=st.integers(0, 99),
)
@pytest.mark.slow
def test_metrics_equal_brute_force(tmp_path_factory, members, starts, block, scale, seed):
    samples = np.random.default_rng(seed).standard_normal((starts, members + 2, 3, 10, 8))
    samples = (scale[0] + scale[1] * samples).astype("f4").astype(float)
    x, y, climatology = samples[:, 2:], samples[:, 0], samples[:, 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(scorer.BLOCK_VALUES, "cpu", block)
        actual = score_arrays(tmp_path_factory.mktemp("part"), x, y, climatology).metrics
    error, predicted, observed = x.mean(1) - y, x.mean(1) - climatology, y - climatology
    pairs = np.abs(x[:, :, None] - x[:, None]).sum((1, 2)) / (2 * members * max(1, members - 1))
    for index, region in enumerate(REGIONS):
        mse = compute_area_mean(error**2, region)
        expected = {
            "rmse": np.sqrt(mse),
            "mae": compute_area_mean(np.abs(error), region),
            "bias": compute_area_mean(error, region),
            "crps": compute_area_mean(np.abs(x - y[:, None]).mean(1) - pairs, region),
            "acc": compute_area_mean(predicted * observed, region)
            / np.sqrt(compute_area_mean(predicted**2, region) * compute_area_mean(observed**2, region)),
        }
        if members > 1:
            variance = compute_area_mean(x.var(1, ddof=1), region)
            expected |= {
                "spread": variance**0.5,
                "spread_skill": (variance / (mse - variance / members)) ** 0.5,
            }
        assert actual.keys() == {*expected, "acc_per_start"}
        for name, values in expected.items():
            unit = 1 if name in ("acc", "spread_skill") else scale[1]
            np.testing.assert_allclose(actual[name][0, :, index], values, 2e-5, 1e-6 * unit, err_msg=name)


def test_an_error_of_two_everywhere_has_an_rmse_of_two(tmp_path):
    actual = score_arrays(tmp_path, np.full((1, 1, 1, 10, 8), 2), np.zeros((1, 1, 10, 8))).metrics
    np.testing.assert_allclose(actual["rmse"], 2, 1e-7)


def test_rmse_takes_the_root_after_the_time_mean(tmp_path):
    forecast = np.array([1, 3]).reshape(2, 1, 1, 1, 1) * np.ones((10, 8))
    np.testing.assert_allclose(
        score_arrays(tmp_path, forecast, 0 * forecast[:, 0]).metrics["rmse"], 5**0.5, 1e-7
    )


def test_spread_is_averaged_as_variance(tmp_path):
    forecast = np.array([[-1, 0, 1], [-3, 0, 3]]).reshape(2, 3, 1, 1, 1) * np.ones((10, 8))
    np.testing.assert_allclose(
        score_arrays(tmp_path, forecast, 0 * forecast[:, 0]).metrics["spread"], 5**0.5, 1e-7
    )


def test_the_two_accs_pool_starts_differently(tmp_path):
    truth = np.array([1, 2]).reshape(2, 1, 1, 1) * np.ones((10, 8))
    forecast = truth[:, None] * np.array([1, -1]).reshape(2, 1, 1, 1, 1)
    actual = score_arrays(tmp_path, forecast, truth, 0 * truth).metrics
    np.testing.assert_allclose(
        [actual["acc"][0, 0, 0], actual["acc_per_start"][0, 0, 0]], [-3 / 5, 0], atol=1e-7
    )


def test_a_small_perfect_ensemble_is_calibrated(tmp_path):
    samples = np.random.default_rng(0).standard_normal((40, 4, 1, 10, 200))
    totals = score_arrays(tmp_path, samples[:, 1:], samples[:, 0])
    assert totals.metrics["spread_skill"][0, 0, 0] == pytest.approx(1, abs=0.015)  # 0.87 if not debiased
    np.testing.assert_allclose(totals.ranks[0, 0, 0], 1 / 4, atol=0.01)


def test_ranks_count_the_members_below_the_truth(tmp_path):
    samples = np.random.default_rng(1).standard_normal((2, 5, 2, 10, 8)).astype("f4") + 0.4
    samples[:, 0] -= 0.8
    ranks, below = (
        score_arrays(tmp_path, samples[:, 1:], samples[:, 0]).ranks,
        (samples[:, 1:] < samples[:, :1]).sum(1),
    )
    for index, region in enumerate(REGIONS):
        expected = np.stack([compute_area_mean(below == rank, region) for rank in range(5)], 1)
        np.testing.assert_allclose(ranks[0, :, index], expected, atol=1e-6)


def test_ties_are_shared_among_their_ranks(tmp_path):
    forecast = np.array([-1, 0, 0, 1]).reshape(1, 4, 1, 1, 1) * np.ones((10, 2000))
    ranks = score_arrays(tmp_path, forecast, np.zeros((1, 1, 10, 2000))).ranks[0, 0, 0]
    np.testing.assert_allclose(ranks, [0, 1 / 3, 1 / 3, 1 / 3, 0], atol=0.015)


def test_the_spectrum_of_a_wave(tmp_path):
    longitude = np.arange(16) * np.pi / 8
    forecast, truth = (np.ones((2, 1, 10, 1)) * f for f in (5 + 2 * np.cos(3 * longitude), np.sin(longitude)))
    circumference = compute_area_mean(
        2 * np.pi * 6367.5e3 * np.cos(np.deg2rad(LATITUDE))[None, :, None], "global"
    )
    spectra = score_arrays(tmp_path, forecast[:, None], truth).spectra[0, :, 0, 0] / circumference
    np.testing.assert_allclose(spectra, [[25, 0, 0, 2, 0, 0, 0, 0, 0], [0, 0.5, *[0] * 7]], atol=1e-5)


def test_nan_in_one_start_propagates_to_the_metric(tmp_path):
    forecast = np.ones((2, 2, 2, 10, 8))
    forecast[1, 0, 1, 4, 4] = np.nan
    rmse = score_arrays(tmp_path, forecast, np.zeros((2, 2, 10, 8))).metrics["rmse"][0, :, 0]
    np.testing.assert_array_equal(rmse, [1, np.nan])


def test_only_a_global_grid_reaches_the_poles():
    assert compute_row_areas(np.linspace(-87.1875, 87.1875, 32)).sum() == pytest.approx(2)
    assert compute_row_areas(np.array([5.0, 15, 25])).sum() == pytest.approx(0.5)


def test_headline_falls_back_to_evenly_spaced_channels():
    channels = [Channel(variable="vorticity", level=level, units="s-1") for level in range(1, 21)]
    assert select_headline(channels, {"Z500": "geopotential_500", "Vo7": "vorticity_7"}) == {"Vo7": 6}
    assert list(select_headline(channels, {"Z500": "geopotential_500"}).values()) == [0, 3, 6, 9, 12, 15, 18]


def test_scoring_never_synchronises_with_the_host():
    """Tensors on the meta device have no values, so any host synchronisation fails there."""
    meta_scorer = scorer.Scorer(create_layout(5, 3, 8, anomalies=True), torch.device("meta"))
    fields = torch.empty(2, 5, 3, 10, 8, device="meta")
    assert meta_scorer.score_lead(0, fields, fields[:, 0], fields[:, 1]).shape == (2, 3, 2, 8)
