"""The copying LSTM. The plain one is held to the benchmark's baseline in test_learner.py."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import raydialog
from raydialog.errors import InputError
from raydialog.sequences import Sequences
from tests.enumeration import small_policy
from tests.tiny import run_trial, tiny_settings, write_dialogues


def plain_nll(policy, context, reference):
    table = policy.embedding.weight
    words = table[context]
    memory, state = policy.encoder(functional.pad(words, (0, 1), value=1.0))
    states, _ = policy.writer(table[[policy.start, *reference[:-1]]], state)
    shares = (states @ memory.T).softmax(dim=1)
    both = torch.cat([states, shares @ memory], dim=1)
    gate = functional.softplus(policy.copy_gate(both))
    features = policy.combine(both).tanh() + gate * (shares @ words)
    logits = features @ table.T + policy.output.bias
    return functional.cross_entropy(logits, torch.tensor(reference), reduction="sum")


def test_copying_has_the_loss_and_gradients_of_its_plain_twin():
    policy = small_policy(9, kind="copying")
    contexts, references = [[2, 3], [4, 5, 6, 7, 2], [8]], [[3, 0], [7, 7, 5, 0], [0]]
    encoded = policy.encode(Sequences.of(contexts))
    ours = -policy.log_probs(encoded, Sequences.of(references)).sum()
    plain = sum(plain_nll(policy, *pair) for pair in zip(contexts, references, strict=True))
    torch.testing.assert_close(ours, plain)
    found, expected = (torch.autograd.grad(x, list(policy.parameters())) for x in (ours, plain))
    for gradient, replica in zip(found, expected, strict=True):
        torch.testing.assert_close(gradient.to_dense(), replica, rtol=1e-3, atol=1e-4)


def test_copying_learns_to_repeat_rare_words_and_stays_tied_when_saved(tmp_path):
    path = write_dialogues(tmp_path / "d.jsonl", words=300, dialogues=300, longest=1)
    sizes = {"policy__width": 32, "policy__embedding": 32, "train__learning_rate": 0.01}
    nll = {}
    for copying in False, True:
        settings = tiny_settings(path, policy__copying=copying, loss__alpha=0, **sizes)
        nll[copying] = min(row["nll"] for row in run_trial(settings, tmp_path / str(copying)).rows)
    assert nll[True] < nll[False] / 2
    model = raydialog.load(tmp_path / "True/model")
    assert model.policy.output.weight is model.policy.embedding.weight
    assert np.isclose(model.evaluate(model.corpus(), "valid")["nll"], nll[True])


@pytest.mark.parametrize("other", [{"kind": "hred"}, {"width": 16}, {"uniform": True}])
def test_a_policy_that_cannot_be_tied_is_refused(dialogues, other):
    shape = {"copying": True, "width": 8} | other
    with pytest.raises(InputError, match=r"policy\.copying needs"):
        tiny_settings(dialogues, **{f"policy__{key}": value for key, value in shape.items()})
