"""Gains with missing cells, and intervals over seeds."""

import numpy as np
import pytest

from otter.reporting.gains import MEAN, compute_gain_curves, compute_paper_gain, summarise_seed_gains

SIX_HOURLY, DAILY = range(24, 73, 6), (24, 48, 72)


def build_curves(leads, ratio=1.0):
    """Return errors that grow faster than linearly, so that any mismatch of leads changes a gain."""
    return {(name, hours): np.array([ratio * hours**2]) for name in ("Z500", "T850") for hours in leads}


def compute_gain(model, reference, metric="rmse"):
    return compute_paper_gain(metric, model, reference, (24, 72))[0]


@pytest.mark.parametrize("metric", ["rmse", "crps"])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("variables", [{"Z500"}, {"Z500", "T850"}])
@pytest.mark.parametrize("hours", SIX_HOURLY)
def test_a_missing_value_leaves_both_sides_on_the_same_leads(metric, side, variables, hours):
    sides = [build_curves(SIX_HOURLY, 0.9), build_curves(SIX_HOURLY)]
    for name in variables:
        del sides[side][name, hours]
    assert compute_gain(*sides, metric) == pytest.approx(10)


@pytest.mark.parametrize("leads", [(24, 72), (48, 72), (24, 48), (48,)])
def test_an_incomplete_daily_model_is_compared_on_its_leads(leads):
    assert compute_gain(build_curves(leads, 0.9), build_curves(SIX_HOURLY)) == pytest.approx(10)


def test_a_complete_daily_model_has_the_papers_formula():
    expected = 100 * (1 - 0.9 * np.square(DAILY).mean() / np.square(SIX_HOURLY).mean())
    assert compute_gain(build_curves(DAILY, 0.9), build_curves(SIX_HOURLY)) == pytest.approx(expected)


def test_the_mean_curve_omits_a_lead_that_lacks_a_variable():
    model = build_curves(DAILY, 0.9)
    del model["Z500", 48]
    curves = compute_gain_curves(model, build_curves(DAILY))
    assert {hours: values[0] for (name, hours), values in curves.items() if name == MEAN} == pytest.approx(
        {24: 10, 72: 10}
    )


@pytest.mark.parametrize("seed_count", [2, 3, 8])
def test_the_interval_covers_each_seed_and_their_expected_gain(seed_count):
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        estimates = generator.normal(0, 3, (seed_count, 1))
        row = summarise_seed_gains(np.hstack([estimates, estimates + generator.normal(0, 0.2, 100)]))
        assert row["gain_low"] <= estimates.min() and estimates.max() <= row["gain_high"]
        covered.append(row["gain_low"] < 0 < row["gain_high"])
    assert np.mean(covered) > 0.92
