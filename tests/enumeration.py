"""A policy so small that every response that it can write is listed."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

from raydialog.config.policies import RecurrentSettings
from raydialog.policies.families import family_of
from raydialog.sequences import Sequences

END = 0


def small_policy(vocabulary=4, seed=0, kind="lstm"):
    tokenizer = SimpleNamespace(size=vocabulary, start=1, end=END, markers=(1,))
    shape = {"copying": True, "embedding": 8} if kind == "copying" else {"kind": kind}
    settings = RecurrentSettings(**{"width": 8, "embedding": 6} | shape)
    policy = family_of(settings).build(tokenizer, seed)
    with torch.no_grad():  # So that what it writes depends strongly on what came before.
        for parameter in policy.parameters():
            parameter *= 3
    return policy


def every_response(vocabulary, limit, end=END):
    others = [token for token in range(vocabulary) if token != end]
    ended = [[*body, end] for n in range(limit) for body in itertools.product(others, repeat=n)]
    return Sequences.of([*ended, *itertools.product(others, repeat=limit)])


def token_log_probs(policy, contexts, responses, rows):
    """By teacher forcing and a plain softmax."""
    features = policy.features(policy.encode(contexts), responses, np.asarray(rows))
    log_probs = policy.output(features).log_softmax(dim=1)
    return log_probs[np.arange(len(responses.tokens)), responses.tokens]


def response_log_probs(policy, context, responses):
    tokens = token_log_probs(policy, Sequences.of([context]), responses, [0] * len(responses))
    return torch.zeros(len(responses)).index_add(0, torch.tensor(responses.rows), tokens)


def beam_scores(search):
    """The log-probabilities by which a search that keeps all its beams has ranked them."""
    return search._scores.view(-1, search._width).numpy()
