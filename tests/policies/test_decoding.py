from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from raydialog.config.settings import SamplingSettings
from raydialog.policies.decoding import Beams, Greedy, Sampled, decode
from raydialog.sequences import Sequences
from tests.enumeration import (
    END,
    beam_scores,
    every_response,
    response_log_probs,
    small_policy,
    token_log_probs,
)

contexts_in = st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=9), min_size=1, max_size=7)
kinds = st.sampled_from(["lstm", "hred", "copying"])


def run(policy, contexts, search):
    decode(policy, policy.encode(Sequences.of(contexts)), search)
    return search.result().responses


def greedy(policy, contexts, limit):
    return run(policy, contexts, Greedy(policy, np.arange(len(contexts)), limit))


@given(contexts=contexts_in, seed=st.integers(0, 99), limit=st.integers(1, 40), kind=kinds)
def test_greedy_takes_the_likeliest_token_whatever_its_neighbours(contexts, seed, limit, kind):
    policy = small_policy(6, seed, kind)
    responses = greedy(policy, contexts, limit)
    rows = np.arange(len(contexts))
    features = policy.features(policy.encode(Sequences.of(contexts)), responses, rows)
    assert policy.output(features).argmax(dim=1).tolist() == responses.tokens.tolist()
    assert list(responses) == [next(iter(greedy(policy, [one], limit))) for one in contexts]
    for response in responses:
        assert END not in response[:-1]
        assert response[-1] == END or len(response) == limit


@given(contexts=contexts_in, seed=st.integers(0, 99), kind=kinds)
def test_a_sample_carries_the_log_probabilities_of_teacher_forcing(contexts, seed, kind):
    policy, rows = small_policy(6, seed, kind), np.arange(len(contexts)).repeat(2)
    search = Sampled(policy, rows, 40, SamplingSettings(), seed)
    responses = run(policy, contexts, search)
    forced = token_log_probs(policy, Sequences.of(contexts), responses, rows)
    np.testing.assert_allclose(search.result().log_probs, forced.detach(), atol=1e-3)


def test_responses_are_sampled_as_often_as_they_are_likely():
    policy, context, draws = small_policy(), [1, 2, 3], 20_000
    everything = every_response(4, 3)
    exact = response_log_probs(policy, context, everything).detach().double().exp().numpy()
    assert exact.sum() == pytest.approx(1)
    search = Sampled(policy, np.zeros(draws, int), 3, SamplingSettings(), seed=0)
    counts = Counter(map(tuple, run(policy, [context], search)))
    observed = [counts[tuple(response)] for response in everything]
    assert sum(observed) == draws
    assert stats.chisquare(observed, draws * exact / exact.sum()).pvalue > 0.01


@pytest.mark.parametrize("kind", ["lstm", "hred"])
@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_is_exhaustive_search(kind, seed):
    policy, contexts = small_policy(4, seed, kind), [[1, 2], [3, 3, 2, 1, 2], [2]]
    everything = every_response(4, 4)
    width = len(everything)
    search = Beams(policy, len(contexts), 4, width, width)
    found = list(run(policy, contexts, search))
    for row, context in enumerate(contexts):
        exact = response_log_probs(policy, context, everything).detach().numpy()
        order = np.argsort(-exact)
        assert found[row * width :][:20] == list(everything.take(order[:20]))
        assert sorted(found[row * width :][:width]) == sorted(everything)
        np.testing.assert_allclose(beam_scores(search)[row], exact[order], atol=1e-4)


@given(contexts=contexts_in, seed=st.integers(0, 99), kind=kinds)
def test_a_beam_of_one_is_greedy(contexts, seed, kind):
    policy = small_policy(6, seed, kind)
    found = run(policy, contexts, Beams(policy, len(contexts), 12, 1, 1))
    assert list(found) == list(greedy(policy, contexts, 12))


@given(contexts=contexts_in, seed=st.integers(0, 99), width=st.integers(2, 8))
def test_beams_are_distinct_ranked_and_truly_scored(contexts, seed, width):
    policy = small_policy(6, seed)
    search = Beams(policy, len(contexts), 7, width, width)
    found = run(policy, contexts, search)
    for row, (context, scores) in enumerate(zip(contexts, beam_scores(search), strict=True)):
        beams = found.take(row * width + np.arange(width))
        assert len(set(map(tuple, beams))) == width
        assert (np.diff(scores) <= 0).all()
        with torch.no_grad():
            np.testing.assert_allclose(
                scores, response_log_probs(policy, context, beams), atol=1e-3
            )


@given(contexts=contexts_in, seed=st.integers(0, 99), count=st.integers(1, 3), kind=kinds)
def test_giving_up_on_hopeless_beams_changes_none_of_the_best(contexts, seed, count, kind):
    policy, width = small_policy(6, seed, kind), 4
    some, every = (
        run(policy, contexts, Beams(policy, len(contexts), 9, width, wanted))
        for wanted in (count, width)
    )
    assert list(some) == [beam for place, beam in enumerate(every) if place % width < count]
