"""How far a policy has moved from the reference policy, in nats for a whole reply."""

from collections.abc import Sequence

import torch

from raydialog.config.settings import SamplingSettings
from raydialog.policies.policy import Policy
from raydialog.rollouts import Rollouts
from raydialog.training.threads import compute_pool


def reply_kl(
    policy: Policy, reference: Policy, batches: Sequence[Rollouts], temperature: float, cpus: int
) -> float:
    """The mean over the policy's rollouts of their tokens' summed log-ratios.

    Both are read at the temperature of sampling, but over all tokens: kept to the few that top-k
    allows, two policies can look alike however far apart they are.
    """
    sampling = SamplingSettings(temperature=temperature)

    @torch.inference_mode()
    def summed(rollouts: Rollouts) -> float:
        now, then = (
            each.drawn_log_probs(each.encode(rollouts.segments.contexts), rollouts, sampling)
            for each in (policy, reference)
        )
        return float((now.log_probs - then.log_probs).double().sum())

    with compute_pool(policy, cpus) as pool:
        return sum(pool.map(summed, batches)) / sum(map(len, batches))
