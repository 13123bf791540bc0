import itertools

import pytest
import torch
from scipy import stats

from otter.model.randomness import RandomState, derive_member_keys, hash_int32

TOKENS, WIDTH = 512, 256


def create_mask(step=0, sample=0, member=0, lead=0, layer=0, site="ffn", rate=0.1):
    state = RandomState(
        hash_int32(step), derive_member_keys(torch.tensor([sample]), range(member, member + 1)), lead=lead
    )
    return state.create_dropout(rate, layer, site)(torch.ones(1, TOKENS, WIDTH))[0]


def assert_independent(rows):
    """Correlations between independent rows, times the square root of their length, are standard normal."""
    first, second = torch.triu_indices(len(rows), len(rows), 1)
    z = torch.corrcoef(rows)[first, second] * rows.shape[1] ** 0.5
    assert z.abs().max() < 6
    assert z.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("rate", [0.1, 0.2, 0.5])
def test_dropout_zeroes_the_requested_fraction(rate):
    assert 1 - create_mask(rate=rate).mean() == pytest.approx(rate, abs=0.005)


def test_channels_and_tokens_are_independent():
    assert_independent(create_mask(rate=0.5))
    assert_independent(create_mask(rate=0.5).T)
    counts = create_mask().sum(1)
    assert counts.var() == pytest.approx(WIDTH * 0.1 * 0.9, rel=0.2)


def test_steps_samples_members_leads_layers_and_sites_are_independent():
    combinations = itertools.product([0, 1], [0, 1], [0, 1], [0, 1], [0, 1], ["ffn", "attention"])
    assert_independent(torch.stack([create_mask(*combination).flatten() for combination in combinations]))


def test_drop_path_skips_a_tenth_independently_by_group_lead_and_layer():
    no_samples = torch.zeros(0)
    combinations = list(itertools.product(range(3), range(3), range(4)))
    keep_flags = torch.tensor(
        [
            [
                RandomState(hash_int32(step), no_samples, g, lead).keeps_layer(0.1, layer)
                for step in range(2000)
            ]
            for g, lead, layer in combinations
        ]
    ).float()
    assert keep_flags.mean() == pytest.approx(0.9, abs=0.005)
    assert_independent(keep_flags)
    assert all(RandomState(step, no_samples).keeps_layer(0.9, 0) for step in range(20))


def test_noise_is_standard_normal():
    noise = RandomState(0, derive_member_keys(torch.arange(1000), range(2))).generate_noise(32)
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.001
    assert_independent(noise.T)
