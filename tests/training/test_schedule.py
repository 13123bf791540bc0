from collections import Counter

import pytest

from otter.config.load import load_config
from otter.experiment.resolve import resolve_experiment
from otter.training.schedule import Schedule
from tests import tiny

RUNS = resolve_experiment(load_config("paper")).runs


def test_pretraining_warms_up_then_follows_a_cosine():
    schedule = Schedule(RUNS["base"].config.training, windows=60_000)
    assert schedule.steps == 75_000
    rates = [schedule.get_learning_rate(step) for step in (0, 249, 499, 37_750, 74_999)]
    assert rates == pytest.approx([4e-7, 1e-4, 2e-4, 1.01e-4, 2e-6], rel=1e-4)
    assert sum(map(schedule.validates_after, range(75_000))) == 20
    assert schedule.validates_after(74_999)


def test_rft_rises_from_4_to_12_steps_in_equal_fractions():
    schedule = Schedule(RUNS["otter_lr5e-06"].config.training, windows=18_000)
    leads = [schedule.get_lead_count(step) for step in range(schedule.steps)]
    assert leads == sorted(leads)
    assert Counter(leads) == dict.fromkeys(range(4, 13), 2000)
    assert (schedule.get_learning_rate(0), schedule.get_learning_rate(17_999)) == pytest.approx((5e-6, 1e-9))


def test_each_epoch_visits_every_window_once_in_a_new_order():
    schedule = Schedule(tiny.create_settings(length="2 epochs").training, windows=10)
    visited = [window for step in range(schedule.steps) for window in schedule.get_sample_indices(step)]
    assert sorted(visited[:10]) == sorted(visited[10:]) == list(range(10))
    assert visited[:10] != visited[10:]


def test_the_late_decay_holds_the_peak_for_half_the_run():
    schedule = Schedule(RUNS["plus"].config.training, windows=93_750)
    assert schedule.steps == 75_000
    rates = [schedule.get_learning_rate(step) for step in (249, 499, 20_000, 37_749, 56_374, 74_999)]
    assert rates == pytest.approx([1e-4, 2e-4, 2e-4, 2e-4, 1.01e-4, 2e-6], rel=1e-4)


@pytest.mark.parametrize(
    ("rollout", "start", "counts"),
    [
        ([1, 3], 0.8, {1: 80, 2: 10, 3: 10}),
        ([2, 2], 0.5, {2: 100}),
        ([1, 4], 0, dict.fromkeys((1, 2, 3, 4), 25)),
    ],
)
def test_rollout_from_delays_the_longer_rollouts(rollout, start, counts):
    training = tiny.create_settings(length="100 steps", rollout=rollout, rollout_from=start).training
    leads = list(map(Schedule(training, 10).get_lead_count, range(100)))
    assert leads == sorted(leads) and Counter(leads) == counts
    assert training.mean_leads == pytest.approx(sum(leads) / 100)


@pytest.mark.parametrize(("warmup_steps", "peak_step"), [(66, 65), (67, 24), (100, 24), (500, 24)])
def test_every_run_reaches_its_peak_and_ends_at_the_final_rate(warmup_steps, peak_step, caplog):
    branch = {"optimiser": "adamw", "learning_rate": 0.1, "warmup_steps": warmup_steps, "weight_decay": 0}
    settings = {"length": "4 epochs", "warmup_steps": warmup_steps, "noise_branch": branch}
    training = tiny.create_settings({"noise_channels": 4}, **settings).training
    schedule = Schedule(training, windows=100)
    for group, peak in ((None, 0.01), (training.noise_branch, 0.1)):
        rates = [schedule.get_learning_rate(step, group) for step in (peak_step - 1, peak_step, 99)]
        assert rates[0] < peak and rates[1:] == pytest.approx([peak, 2e-6])
    schedule.log_shortened_warmups()
    assert caplog.text.count("steps, so it is reduced to 25") == 2 * (warmup_steps > 66)
