from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.plain import PAD, padded, unpadded
from benchmarks.plain_hred import PlainHred, in_plain_layout
from raydialog.config.settings import SamplingSettings
from raydialog.policies.decoding import Greedy, Sampled, decode
from raydialog.sequences import Sequences
from tests.enumeration import END, small_policy, token_log_probs

SIZE, MARKER, LIMIT = 6, 1, 7
POLICY = small_policy(SIZE, kind="hred")
PLAIN = PlainHred(
    POLICY.trained_weights(), SimpleNamespace(size=SIZE, start=1, end=END, markers=(MARKER,))
)
# Markers fall anywhere: contexts have empty turns, and oldest turns that have lost their marker.
TOKENS = st.lists(st.integers(0, SIZE - 1), min_size=1, max_size=12)
CONTEXTS = st.lists(TOKENS, min_size=1, max_size=5).map(Sequences.of)


def gradients(model, total):
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(total, parameters)
    return {name: each.to_dense() for name, each in zip(names, found, strict=True)}


@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=5))
def test_teacher_forcing_has_the_plain_twins_values_and_gradients(pairs):
    contexts, responses = map(Sequences.of, zip(*pairs, strict=True))
    found = token_log_probs(POLICY, contexts, responses, range(len(pairs)))
    targets = padded(responses, POLICY.device)
    log_probs = PLAIN.logits(targets, PLAIN.encode(contexts)).log_softmax(dim=2)
    expected = log_probs[targets != PAD].gather(1, POLICY.tensor(responses.tokens)[:, None])[:, 0]
    assert_close(found, expected)
    ours, theirs = gradients(POLICY, found.sum()), gradients(PLAIN, expected.sum())
    assert_close(in_plain_layout(ours), theirs, atol=1e-4, rtol=1e-4)


@given(CONTEXTS)
def test_greedy_decoding_is_the_plain_twins(contexts):
    decode(
        POLICY, POLICY.encode(contexts), search := Greedy(POLICY, np.arange(len(contexts)), LIMIT)
    )
    expected = unpadded(PLAIN.write(PLAIN.encode(contexts), LIMIT, greedy=True))
    assert list(search.result().responses) == list(expected)


@given(CONTEXTS)
def test_sampling_and_teacher_forcing_agree(contexts):
    rows = np.arange(len(contexts)).repeat(3)
    search = Sampled(POLICY, rows, LIMIT, SamplingSettings(), seed=0)
    decode(POLICY, POLICY.encode(contexts), search)
    responses = search.result().responses
    forced = token_log_probs(POLICY, contexts, responses, rows)
    assert_close(torch.tensor(search.result().log_probs), forced)


@given(CONTEXTS, TOKENS)
def test_a_pair_does_not_depend_on_its_neighbours(contexts, response):
    many = Sequences.of([response] * len(contexts))
    together = token_log_probs(POLICY, contexts, many, range(len(contexts)))
    one = Sequences.of([response])
    alone = [token_log_probs(POLICY, Sequences.of([each]), one, [0]) for each in contexts]
    assert_close(together, torch.cat(alone))


def test_the_order_of_turns_matters():
    contexts = Sequences.of([[MARKER, 2, MARKER, 3], [MARKER, 3, MARKER, 2]])
    assert not torch.allclose(*POLICY.summary(POLICY.encode(contexts)), atol=0.01)
