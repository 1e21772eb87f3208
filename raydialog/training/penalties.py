"""`on_error=minimum`: rewards for rollouts that a reward failed on, so that failing never pays."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from raydialog.rollouts import Rollouts


def assign_minimum_rewards(
    rollouts: Rollouts, penalised: Bool[np.ndarray, " rollout"], per_token: bool
) -> Rollouts:
    """Give each `penalised` rollout the lowest trusted return in its group, or else in the batch.

    Estimators compare returns at each turn or, with `per_token`, at each token, so the minimum is
    taken at each of those stages. Without any trusted rollout, nothing changes.
    """
    if not penalised.any() or not rollouts.trusted.any():
        return rollouts
    actions = rollouts.actions
    stage_ends = np.arange(len(actions.tokens)) if per_token else rollouts.reply_ends
    rows = actions.rows[stage_ends]
    stages = np.arange(len(rows)) - np.searchsorted(rows, rows)
    stage_counts = np.bincount(rows)
    stage_rewards = np.zeros((len(rollouts), stage_counts.max(), rollouts.rewards.shape[1]))
    stage_rewards[rows, stages] = rollouts.rewards[stage_ends]
    returns = stage_rewards[:, ::-1].cumsum(axis=1)[:, ::-1]
    if not per_token:  # As in the estimators, an ended conversation stands for its last reward.
        last_stages = np.minimum(np.arange(stage_counts.max()), stage_counts[:, None] - 1)
        returns = np.take_along_axis(returns, last_stages[:, :, None], axis=1)

    rewards, groups = rollouts.rewards.copy(), np.arange(len(rollouts)) // rollouts.group
    for row in np.flatnonzero(penalised):
        peers = rollouts.trusted & (groups == groups[row])
        peer_returns = returns[peers if peers.any() else rollouts.trusted, : stage_counts[row]]
        lowest = peer_returns[peer_returns.sum(axis=2).argmin(axis=0), np.arange(stage_counts[row])]
        rewards[stage_ends[rows == row]] = -np.diff(lowest, axis=0, append=0)
    return replace(
        rollouts,
        rewards=rewards,
        scored=rollouts.scored | penalised,
        trusted=rollouts.trusted | penalised,
    )
