import math

import numpy as np
import pytest
import torch

from raydialog.config.settings import LossSettings
from raydialog.objectives import losses
from tests.enumeration import every_response


def test_importance_is_capped_and_has_no_gradient():
    now = torch.tensor([0.1, 0.9]).log().requires_grad_()
    found = losses.importance(now, torch.tensor([0.2, 0.1]).log())
    assert found.tolist() == pytest.approx([0.5, 2])  # 9 is capped.
    assert not found.requires_grad


def test_ppo_stops_pushing_a_token_that_has_moved_far_enough():
    now = torch.tensor([1.5, 1.1, 0.5, 0.5]).log().requires_grad_()
    advantages = torch.tensor([1.0, 1.0, -1.0, 1.0])
    losses.clipped_surrogate(now, torch.zeros(4), advantages, clip=0.2).sum().backward()
    # Clipped; -ratio x advantage; clipped; and moved the wrong way, so not clipped.
    assert now.grad.tolist() == pytest.approx([0, -1.1, 0, -0.5])


def test_the_kl_estimate_averages_to_the_divergence():
    p, q = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.2, 0.3, 0.5])
    exact = 0.7 * math.log(0.7 / 0.2) + 0.2 * math.log(0.2 / 0.3) + 0.1 * math.log(0.1 / 0.5)
    estimates = losses.kl_estimate(p.log(), q.log())
    assert (p * estimates).sum().item() == pytest.approx(exact)
    assert (estimates >= 0).all()


@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.parametrize("clip", [None, 0.2])
def test_kl_term_has_gradient_of_kl_from_policy_to_reference(on_policy, clip):
    responses = every_response(vocabulary=4, limit=3)
    prefixes = [tuple(tokens[:length]) for tokens in responses for length in range(len(tokens))]
    states = [sorted(set(prefixes)).index(prefix) for prefix in prefixes]
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, max(states) + 1, 4, generator=generator).double().requires_grad_()
    policy, reference, sampler = logits.log_softmax(dim=2)[:, states]
    reference, sampler = reference.detach(), (policy if on_policy else sampler).detach()
    sampled = np.arange(len(states)), responses.tokens
    rows = torch.tensor(responses.rows)
    response_log_probs = torch.zeros(len(responses)).double().index_add(0, rows, sampler[sampled])
    weights = response_log_probs.exp()[rows]

    settings = LossSettings(kl=0.3, clip=clip)
    token_losses = [
        losses.policy_loss(*token[:, None], torch.zeros(1), settings, 1, on_policy)[0]
        for token in torch.stack([policy[sampled], sampler[sampled], reference[sampled]], dim=1)
    ]
    mean_loss = weights @ torch.stack(token_losses)
    exact_loss = 0.3 * weights @ (policy.exp() * (policy - reference)).sum(dim=1)

    (actual,) = torch.autograd.grad(mean_loss, logits, retain_graph=True)
    (expected,) = torch.autograd.grad(exact_loss, logits)
    assert expected.abs().max() > 0.05
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(mean_loss, exact_loss)


def test_kl_term_raises_a_token_far_below_the_reference_with_a_bounded_gradient():
    log_probs = torch.tensor([-20.0], requires_grad=True)
    losses.compute_kl_penalty(log_probs, log_probs, torch.tensor([-1.0])).backward()
    assert log_probs.grad.item() == pytest.approx(-20 + 1)


def test_the_entropy_term_has_the_entropys_gradient_on_average():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    log_probs = logits.log_softmax(0)
    expected = (log_probs.exp().detach() * losses.negative_entropy(log_probs)).sum()
    (found,) = torch.autograd.grad(expected, logits, retain_graph=True)
    (exact,) = torch.autograd.grad((log_probs.exp() * log_probs).sum(), logits)
    torch.testing.assert_close(found, exact)


def test_the_policy_loss_adds_its_terms_and_reports_the_kl():
    log_probs, reference = torch.tensor([0.5, 0.25]).log(), torch.tensor([0.25, 0.25]).log()
    settings, advantages = LossSettings(kl=0.1, entropy=0.2), torch.tensor([1.0, -2.0])
    loss, metrics = losses.policy_loss(
        log_probs, log_probs, reference, advantages, settings, 4, True
    )
    ln2 = math.log(2)
    # Advantage x -log p is ln 2 - 4 ln 2. The KL is 1/2 + ln 2 - 1, and (log p)^2 sums to 5 ln^2 2.
    assert metrics == {"kl": pytest.approx(ln2 - 0.5)}
    assert loss.item() == pytest.approx((-3 * ln2 + 0.1 * (ln2 - 0.5) + 0.2 * 5 * ln2**2) / 4)


def test_nothing_is_bootstrapped_past_the_end():
    rewards, values = torch.tensor([0.0, 1, 0, 2]), torch.tensor([10.0, 20, 30, 40])
    last = torch.tensor([False, True, False, True])
    assert losses.one_step_targets(rewards, values, last).tolist() == [0 + 20, 1, 0 + 40, 2]
