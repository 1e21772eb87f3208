"""Estimators: from rewards to advantages, the weights on the drawn tokens' log-probabilities.

To add one, write its function and give it a line in `ESTIMATORS`, whose keys are the values of
`loss.estimator`. This file uses NumPy alone, so that settings are checked without importing torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from raydialog.rollouts import Rollouts

if TYPE_CHECKING:
    from raydialog.config.settings import LossSettings

Advantages = Float[np.ndarray, " drawn"]
"""A float32 number for each drawn token, laid out like `Rollouts.actions`."""
RecentMean = Float[np.ndarray, " part"] | None
"""The mean return of the last batches, from each part of the reward. None at the first batch."""
Groups = Float[np.ndarray, "context response"]
"""The returns, with a row for each group. They stay in float64 until they are centred."""
BASELINE_BATCHES = 20
GRPO_EPSILON = 1e-4
"""TRL's, which is added to a group's standard deviation."""
MIN_ORDINARY_RETURN = 1e-3
"""If no return in a batch has this magnitude, `GRPO_EPSILON` is relative to the largest one."""
RELATIVE_ROUNDING_ERROR = 1e-13
"""A smaller deviation, relative to the returns, is float64 rounding and must not be amplified."""


@dataclass(frozen=True)
class Estimator:
    """A way to compute advantages, and what it needs from the sampler and the learner."""

    advantages: Callable[[Rollouts, "LossSettings", RecentMean], Advantages]
    """The loss ignores the advantages of a rollout that is not trusted, but they must be finite."""
    least_group: int = 1
    """The smallest `loss.group` that it works with."""
    needs_greedy: bool = False
    """Whether a greedy response to each context must be written and scored too."""
    with_critic: Callable[[Any, Any, Any], Any] | None = None
    """If given, a critic is trained, and this turns (advantages, Q, V) into the final ones."""


def reinforce(rollouts: Rollouts, loss: "LossSettings", recent: RecentMean) -> Advantages:
    """The return itself, with no baseline (Williams 1992)."""
    return _compute_returns(rollouts, loss).astype(np.float32)


def moving_average(rollouts: Rollouts, loss: "LossSettings", recent: RecentMean) -> Advantages:
    """The return less the mean of the last 20 batches (Parthasarathi et al. 2021, appendix A)."""
    if recent is None:  # The first batch only starts the baseline.
        return np.zeros(len(rollouts.rewards), np.float32)
    rewards, actions = rollouts.rewards.copy(), rollouts.actions
    # With a reward for each token, the score so far is already every later token's baseline.
    rewards[actions.starts if loss.per_token else actions.lasts] -= recent
    return returns_to_go(rewards.sum(axis=1), actions.lengths).astype(np.float32)


def self_critical(rollouts: Rollouts, loss: "LossSettings", recent: RecentMean) -> Advantages:
    """The return less that of the greedy response to the same context (Rennie et al. 2017)."""
    actions = rollouts.actions
    baselines = rollouts.greedy_rewards[actions.rows // rollouts.group]
    if loss.per_token:
        baselines[actions.positions > 0] = 0
    return np.nan_to_num(_compute_returns(rollouts, loss) - baselines).astype(np.float32)


def within_groups(
    compare: Callable[[Groups], Groups],
) -> Callable[[Rollouts, "LossSettings", RecentMean], Advantages]:
    """Make an estimator from a function that compares the returns in each group.

    `compare` gets NaN for a score that is not trusted, and must leave it out of the others' result.
    """

    def advantages(rollouts: Rollouts, loss: "LossSettings", recent: RecentMean) -> Advantages:
        # Compare at each turn of a conversation or, with a reward for each token, each position.
        actions, to_go = rollouts.actions, _compute_returns(rollouts, loss)
        rows, turns = actions.rows, 0 * actions.rows if rollouts.turns is None else rollouts.turns
        positions = actions.positions if loss.per_token else turns
        returns = np.zeros((positions.max() + 1, len(rollouts)))
        if not loss.per_token:
            # One that has ended still stands for its outcome. With 0, going on would seem a gain.
            returns[:] = to_go[actions.lasts]
        returns[positions, rows] = to_go
        returns[:, ~rollouts.trusted] = np.nan
        compared = compare(returns.reshape(-1, rollouts.group)).reshape(returns.shape)
        return np.nan_to_num(compared[positions, rows]).astype(np.float32)

    return advantages


def leave_one_out(returns: Groups) -> Groups:
    """Each return less the mean of the others in its group (Ahmadian et al. 2024)."""
    others = _others(returns)
    return _centred(returns) * (others + 1) / others


def group_relative(returns: Groups) -> Groups:
    """GRPO (Shao et al. 2024): each return less its group's mean, in standard deviations."""
    magnitudes = np.nan_to_num(np.abs(returns, dtype=np.float64)).max(axis=1, keepdims=True)
    scale = magnitudes.max() if 0 < magnitudes.max() < MIN_ORDINARY_RETURN else 1.0
    epsilons = np.maximum(GRPO_EPSILON * scale, RELATIVE_ROUNDING_ERROR * magnitudes)
    # Dividing by a power of two is exact, and keeps the squares within float32's range.
    units = np.exp2(np.frexp(epsilons)[1], dtype=np.float64)
    centred = _centred(returns / units)
    deviation = np.sqrt(np.square(centred).sum(axis=1, keepdims=True) / _others(returns))
    return centred / (deviation + (epsilons / units).astype(np.float32))


def centred_return(rollouts: Rollouts, loss: "LossSettings", recent: RecentMean) -> Advantages:
    """The return of the rewards that a critic learns to predict."""
    rewards = _subtract_mean_return(rollouts, recent).sum(axis=1)
    return returns_to_go(rewards, rollouts.actions.lengths).astype(np.float32)


ESTIMATORS = {
    "moving_average": Estimator(moving_average),
    "reinforce": Estimator(reinforce),
    # These three are from Noseworthy and Angelard-Gontier (2017), section 3.2.
    "value_baseline": Estimator(centred_return, with_critic=lambda returns, q, v: returns - v),
    "actor_critic": Estimator(centred_return, with_critic=lambda returns, q, v: q),
    "advantage_actor_critic": Estimator(centred_return, with_critic=lambda returns, q, v: q - v),
    "leave_one_out": Estimator(within_groups(leave_one_out), least_group=2),
    "grpo": Estimator(within_groups(group_relative), least_group=2),
    "self_critical": Estimator(self_critical, needs_greedy=True),
}


def returns_to_go(
    rewards: Float[np.ndarray, " drawn"], lengths: Int[np.ndarray, " rollout"], discount: float = 1
) -> Float[np.ndarray, " drawn"]:
    """For each token, its own reward plus the discounted ones after it in its rollout: float64."""
    real = np.arange(lengths.max()) < lengths[:, None]
    grid = np.zeros(real.shape)
    grid[real] = rewards
    for position in reversed(range(real.shape[1] - 1)):
        grid[:, position] += discount * grid[:, position + 1]
    return grid[real]


def recent_mean(batch_means: Sequence[Float[np.ndarray, " part"]]) -> RecentMean:
    """Average the last 20 batches' mean returns. A batch with no trusted score has NaN for one."""
    known = [mean for mean in batch_means[-BASELINE_BATCHES:] if not np.isnan(mean).any()]
    return np.mean(known, axis=0) if known else None


def centred_rewards(rollouts: Rollouts, recent: RecentMean) -> Float[np.ndarray, "drawn part"]:
    """Return a critic's float32 rewards: less `recent`, or at first the batch's mean return."""
    return _subtract_mean_return(rollouts, recent).astype(np.float32)


def _compute_returns(rollouts: Rollouts, loss: "LossSettings") -> Float[np.ndarray, " drawn"]:
    return returns_to_go(rollouts.rewards.sum(axis=1), rollouts.actions.lengths, loss.discount)


def _subtract_mean_return(
    rollouts: Rollouts, recent: RecentMean
) -> Float[np.ndarray, "drawn part"]:
    rewards, lasts = rollouts.rewards.copy(), rollouts.actions.lasts
    # It comes off the last token only: taken off each, it would be a reward for length.
    usual = rollouts.mean_return if recent is None else recent
    rewards[lasts] = np.nan_to_num(rewards[lasts] - usual)
    return rewards


def _centred(returns: Groups) -> Groups:
    known = np.isfinite(returns)
    # Taking one return off first makes equal returns give exactly 0, whatever the rounding.
    shifted = returns - np.take_along_axis(returns, known.argmax(axis=1)[:, None], axis=1)
    shifted = shifted.astype(np.float32)  # Which is precise enough without the offset.
    counts = known.sum(axis=1, keepdims=True, dtype=np.float32).clip(1)
    return np.nan_to_num(shifted - np.nansum(shifted, axis=1, keepdims=True) / counts)


def _others(returns: Groups) -> Float[np.ndarray, "context 1"]:
    """How many other trusted returns each one is compared with."""
    return (np.isfinite(returns).sum(axis=1, keepdims=True, dtype=np.float32) - 1).clip(1)
