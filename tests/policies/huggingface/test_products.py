"""The learner's reuse of the sampler's products, against computing them again."""

import numpy as np
import pytest
import torch

from raydialog.config.settings import SamplingSettings
from raydialog.policies.decoding import Decoding
from raydialog.policies.flat import flatten_gradients, replica, trained_parameters
from raydialog.policies.huggingface import layers
from raydialog.policies.huggingface.products import Products, hashed
from raydialog.policies.huggingface.sizes import ModelSize
from raydialog.sequences import Sequences
from tests.tiny import run_trial
from tests.tiny_pretrained import pretrained_settings, save_tiny, tiny_policy

CONTEXTS = Sequences.of([[5, 6, 7, 8], [5, 6, 9], [6, 5, 7, 8, 2]])
ROWS = np.arange(3).repeat(3)


@pytest.fixture
def products_computed(monkeypatch):
    """The number of tokens in each product of a linear layer."""
    counts, linear = [], layers.linear

    def counting(inputs, weight, bias):
        counts.append(inputs.shape[-2])
        return linear(inputs, weight, bias)

    monkeypatch.setattr(layers, "linear", counting)
    return counts


def sampled(policy):
    sampler, how = replica(policy), Decoding(sampling=SamplingSettings(), count=3, seed=0)
    with torch.inference_mode(), sampler.keeping_products():
        return sampler.generate(sampler.encode(CONTEXTS), 6, how).responses


def gradient_of(policy, responses):
    gradient = flatten_gradients(policy)
    log_probs = policy.log_probs(policy.encode(CONTEXTS), responses, ROWS)
    (log_probs * torch.linspace(-1, 1, len(log_probs))).sum().backward()
    return gradient


@pytest.mark.parametrize("room", [1000, 30, 3])
@pytest.mark.parametrize(("kind", "lora"), [("gpt2", None), ("llama", None), ("llama", 2)])
def test_the_gradient_is_the_same(tmp_path, monkeypatch, products_computed, kind, lora, room):
    monkeypatch.setattr(ModelSize, "reused_tokens", room)
    policy = tiny_policy(save_tiny(tmp_path, kind), lora=lora)
    for parameter in trained_parameters(policy):  # Adapters begin as zeros.
        parameter.detach().add_(torch.randn_like(parameter) / 20)
    responses = sampled(policy)
    products_computed.clear()
    found, with_reuse = gradient_of(policy, responses), sum(products_computed)
    policy.forget_products()
    products_computed.clear()
    expected, without = gradient_of(policy, responses), sum(products_computed)
    assert (found - expected).norm() < 1e-5 * expected.norm()
    if room == 1000:  # Only the output layer is left.
        assert with_reuse == len(responses.tokens)
    else:
        assert (with_reuse < without) == (room == 30)


def test_responses_that_were_not_sampled_reuse_only_what_they_share(tmp_path):
    policy = tiny_policy(save_tiny(tmp_path, "llama"))
    others = Sequences.of([[*row[:2], 3, *row[2:]] for row in sampled(policy)][::-1])
    found = gradient_of(policy, others)
    policy.forget_products()
    expected = gradient_of(policy, others)
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("recipe", [{"loss__passes": 2, "loss__kl": 0.1}, {"loss__alternate": 1}])
def test_a_trial_never_reuses_the_products_of_older_weights(
    dialogues, tmp_path, monkeypatch, recipe
):
    recipe = recipe | {"train__max_steps": 4, "train__learning_rate": 0.01}
    settings = pretrained_settings(dialogues, save_tiny(tmp_path / "base", "llama"), **recipe)
    errors, reuse = [], Products._reuse

    def checking(self, rows, missing, number, linear, *operands):
        found = reuse(self, rows, missing, number, linear, *operands)
        errors.append((found - linear(*operands)).abs().max().item())
        return found

    # Two whole runs can't be compared: Adam turns the rounding of a gradient of 0 into a step.
    monkeypatch.setattr(Products, "_reuse", checking)
    run_trial(settings, tmp_path / "trial")
    assert errors and max(errors) < 1e-4


def test_different_prefixes_have_different_hashes():
    every = torch.cartesian_prod(*[torch.arange(8)] * 6)
    hashes = hashed(every, torch.arange(6)).cumsum(dim=1)
    assert len(hashes.unique()) == sum(8**length for length in range(1, 7))
