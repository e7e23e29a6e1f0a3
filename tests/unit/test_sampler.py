from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.errors import RequestError
from workers.messages import Sampling
from workers.sampling.adjustments import Bias, penalized_ids
from workers.sampling.sampler import Sampler, largest, logprob, pick_together

DRAWS = 400


def sampler_of(sampling, choice=0, prompt=()):
    return Sampler(sampling, choice, Bias(sampling), penalized_ids(sampling, prompt))


def logits_of(size, seed, spread=3):
    return (spread * np.random.default_rng(seed).standard_normal(size)).astype(np.float32)


def distribution(logits, sampling):
    """Sort everything, then cut, as the textbook does."""
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / sampling.temperature)
    before = np.cumsum(weights) - weights
    weights *= (before < sampling.top_p * weights.sum()) & (weights >= sampling.min_p)
    chances = np.zeros(len(logits))
    chances[order] = weights / weights.sum()
    return chances


@settings(max_examples=60)
@given(
    st.sampled_from([5, 300, 5000, 50_021]),
    st.integers(0, 99),
    st.builds(
        Sampling,
        temperature=st.sampled_from([0.3, 1, 1.7]),
        top_p=st.sampled_from([1, 1, 0.5, 0.95]),
        top_k=st.sampled_from([0, 0, 2, 40, 3000]),
        min_p=st.sampled_from([0, 0, 0.05, 1]),
    ),
)
def test_evenly_spaced_draws_give_each_token_its_share(size, seed, sampling):
    logits, sampler, counts = logits_of(size, seed), sampler_of(sampling), np.zeros(size)
    for draw in (np.arange(DRAWS) + 0.5) / DRAWS:
        sampler.draw = float(draw)
        counts[sampler.pick(logits.copy())] += 1
    chances = distribution(logits, sampling)
    assert np.abs(counts - DRAWS * chances).max() <= 1.1
    assert not counts[chances == 0].any()


@given(st.sampled_from([1, 7, 4096, 250_003]), st.sampled_from([1, 20, 1000]), st.integers(0, 9))
def test_largest_finds_what_a_full_sort_finds(size, count, seed):
    logits = logits_of(size, seed)
    assert list(logits[largest(logits, count)]) == list(np.sort(logits)[::-1][:count])


@pytest.mark.parametrize("size", [300, 50_021])
def test_rows_picked_together_get_what_each_would_get_alone(size):
    samplers = [sampler_of(Sampling(temperature=2, top_k=40, top_p=0.9, seed=seed)) for seed in range(9)]
    rows = np.stack([logits_of(size, seed) for seed in range(9)])
    alone = [sampler.pick(row.copy()) for sampler, row in zip(samplers, rows, strict=True)]
    rows[4, 7], alone[4] = np.nan, -1
    assert pick_together(samplers, rows) == alone


@pytest.mark.parametrize("size", [300, 50_021])
def test_tokens_with_equal_scores_get_equal_shares(size):
    samplers, rows = [sampler_of(Sampling(top_k=8)) for _ in range(DRAWS)], np.full((DRAWS, size), -99, np.float32)
    rows[:, [3, 150, 151, 299]], rows[:, [0, 77]] = 0, np.log(2)
    for place, sampler in enumerate(samplers):
        sampler.draw = (place + 0.5) / DRAWS
    assert Counter(pick_together(samplers, rows)) == {0: 100, 77: 100, 3: 50, 150: 50, 151: 50, 299: 50}


def greedy(logits, prompt=(), generated=(), banned=(), allowed=None, **fields):
    sampler = sampler_of(Sampling(temperature=0, **fields), 0, prompt)
    for token in generated:
        sampler.record(token)
    return sampler.pick(np.array(logits, np.float32), banned, allowed and np.array(allowed))


def test_presence_and_frequency_count_the_reply_only():
    assert greedy([3, 2.5, 0], prompt=[0], presence_penalty=1) == 0
    assert greedy([3, 2.5, 0], generated=[0], presence_penalty=1) == 1
    assert greedy([3, 2.5, 0], generated=[0], frequency_penalty=0.3) == 0
    assert greedy([3, 2.5, 0], generated=[0, 0], frequency_penalty=0.3) == 1


def test_repetition_penalty_counts_the_prompt_and_lowers_either_sign():
    assert greedy([3, 2, 0], prompt=[0], repetition_penalty=2) == 1
    assert greedy([-2, -3, -9], generated=[0], repetition_penalty=2) == 1


def test_bias_bans_and_grammar():
    assert greedy([3, 2, 0], logit_bias={2: 4}) == 2
    assert greedy([300, 2, 0], logit_bias={0: -100}) == 1
    assert greedy([3, 2, 0], banned=[0, 1]) == 2
    assert greedy([3, 2, 0], banned=[2], allowed=[2]) == 2


@given(
    st.lists(st.integers(0, 499), max_size=60), st.lists(st.integers(0, 499), max_size=300), st.sampled_from([3, 400])
)
def test_adjustments_follow_their_formulas_however_many_tokens_they_touch(prompt, generated, biased):
    bias = {token * 7 % 500: token % 5 - 2.0 for token in range(60, 60 + biased)}
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=1.5, logit_bias=bias)
    sampler, logits, counts = sampler_of(sampling, 0, prompt), logits_of(512, 0), Counter(generated)
    expected = [logit + bias.get(token, 0) for token, logit in enumerate(logits)]
    for token in {*prompt, *generated}:
        expected[token] *= 1.5 if expected[token] < 0 else 1 / 1.5
        expected[token] -= 0.5 * (token in counts) + 0.25 * counts[token]
    for token in generated:
        sampler.record(token)
    sampler.adjust(logits, ())
    assert logits == pytest.approx(expected, abs=1e-4)


def test_a_seed_fixes_each_choice_its_own_draws():
    def tokens(seed, choice):
        sampler, picked = sampler_of(Sampling(seed=seed), choice), []
        for _ in range(12):
            picked.append(sampler.pick(np.zeros(1000, np.float32)))
            sampler.record(picked[-1])
        return tuple(picked)

    assert tokens(1, 0) == tokens(1, 0)
    assert len({tokens(1, 0), tokens(1, 1), tokens(2, 0), tokens(-1, 0), tokens(None, 0), tokens(None, 0)}) == 6


def test_logits_that_are_not_numbers_fail_the_request():
    with pytest.raises(RequestError, match="not numbers"):
        greedy([1, np.nan, 0])


def test_logprobs_are_normalised_and_ordered():
    entry = logprob(np.log(np.array([1, 5, 2], np.float32)), 2, 2, [b"a", b"b", b"c"])
    assert entry[:2] == (b"c", pytest.approx(np.log(2 / 8)))
    assert entry.top == ((b"b", pytest.approx(np.log(5 / 8))), (b"c", pytest.approx(np.log(2 / 8))))
