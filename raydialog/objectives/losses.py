"""The losses, as pure functions of log-probabilities."""

from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float
from torch import Tensor

if TYPE_CHECKING:
    from raydialog.config.settings import LossSettings

Tokens = Float[Tensor, " token"]
Metrics = dict[str, float]
"""Sums over tokens, so that those of several micro-batches can be added."""
MOST_IMPORTANCE = 2.0


def mle_loss(log_probs: Tokens, weight: float, batch_tokens: int) -> Float[Tensor, ""]:
    """The weighted negative log-likelihood of some references, as a share of their batch's mean."""
    return -log_probs.sum() * (weight / batch_tokens)


def policy_loss(
    log_probs: Tokens,
    old_log_probs: Tokens,
    ref_log_probs: Tokens | None,
    advantages: Tokens,
    settings: "LossSettings",
    divisor: int,
    on_policy: bool,
) -> tuple[Float[Tensor, ""], Metrics]:
    """The policy-gradient loss of some drawn tokens, with its KL and entropy terms.

    `old_log_probs` are the sampler's, and `on_policy` says that it had the very weights that gave
    `log_probs`. `ref_log_probs` are the reference policy's, or None for no KL term. `divisor`
    counts the whole batch's tokens or responses, so that its micro-batches' losses add up.
    """
    metrics = {}
    if settings.clip:
        total = clipped_surrogate(log_probs, old_log_probs, advantages, settings.clip)
        clipped = is_clipped(log_probs, old_log_probs, advantages, settings.clip)
        metrics["clip_ratio"] = float(clipped.sum())
    elif on_policy:
        total = policy_gradient(log_probs, advantages)
    else:
        total = policy_gradient(log_probs, advantages * importance(log_probs, old_log_probs))
    if ref_log_probs is not None:
        kl = compute_kl_penalty(log_probs, log_probs if on_policy else old_log_probs, ref_log_probs)
        total, metrics["kl"] = total + settings.kl * kl, float(kl.detach().sum())
    if settings.entropy:
        total = total + settings.entropy * negative_entropy(log_probs)
    return total.sum() / divisor, metrics


def policy_gradient(log_probs: Tokens, advantages: Tokens) -> Tokens:
    """REINFORCE (Williams 1992), for tokens sampled from these very weights."""
    return -advantages.detach() * log_probs


def importance(log_probs: Tokens, old_log_probs: Tokens) -> Tokens:
    """How much likelier a token is now than when it was sampled, capped (Espeholt et al. 2018)."""
    return (log_probs.detach() - old_log_probs).exp().clamp_max(MOST_IMPORTANCE)


def clipped_surrogate(
    log_probs: Tokens, old_log_probs: Tokens, advantages: Tokens, clip: float
) -> Tokens:
    """PPO (Schulman et al. 2017): no gain from moving a token's probability beyond 1 ± clip."""
    ratio, advantages = (log_probs - old_log_probs).exp(), advantages.detach()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def is_clipped(
    log_probs: Tokens, old_log_probs: Tokens, advantages: Tokens, clip: float
) -> Bool[Tensor, " token"]:
    """Whether a token has moved so far, the way its advantage asks, that it gets no gradient."""
    change = (log_probs.detach() - old_log_probs).exp() - 1
    return change * advantages.sign() > clip


def kl_estimate(log_probs: Tokens, ref_log_probs: Tokens) -> Tokens:
    """An unbiased estimate of KL(policy || reference) that is never negative (Schulman 2020)."""
    # The cap keeps one token that the policy has all but given up from swamping a batch.
    log_ratio = (ref_log_probs.detach() - log_probs).clamp_max(10)
    return log_ratio.exp() - log_ratio - 1


def compute_kl_penalty(log_probs: Tokens, old_log_probs: Tokens, ref_log_probs: Tokens) -> Tokens:
    """Estimate KL(policy || reference) and its gradient at each token's prefix, without bias.

    The tokens were sampled with `old_log_probs`. The value and the gradient are those of
    `kl_estimate` times the differentiable importance ratio. Without that ratio, the expected
    gradient would be that of KL(reference || policy).
    """
    detached = log_probs.detach()
    ratio = (detached - old_log_probs.detach()).exp()
    # The closed form of the gradient, which the cap in `kl_estimate` would otherwise reverse.
    surrogate = (detached - ref_log_probs.detach()) * (log_probs - detached)
    return ratio * (kl_estimate(detached, ref_log_probs) + surrogate)


def negative_entropy(log_probs: Tokens) -> Tokens:
    """A surrogate whose expected gradient, E[log p x grad log p], is that of minus the entropy."""
    return log_probs.detach() * log_probs


def one_step_targets(rewards: Tokens, values: Tokens, last: Bool[Tensor, " token"]) -> Tokens:
    """What a critic's Q-values are fitted to: the reward, plus the next state's value if any."""
    return (rewards + values.roll(-1).masked_fill(last, 0)).detach()
