from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from raydialog.config.settings import LossSettings
from raydialog.objectives.estimators import (
    ESTIMATORS,
    group_relative,
    leave_one_out,
    recent_mean,
    returns_to_go,
)
from tests.tiny import rollouts_of


def advantages(estimator, rollouts, recent=None, **loss):
    settings = LossSettings(estimator=estimator, group=rollouts.group, **loss)
    mean = None if recent is None else np.float32([recent])
    found = ESTIMATORS[estimator].advantages(rollouts, settings, mean)
    assert found.dtype == np.float32
    return found.tolist()


def test_the_moving_average_forgets_all_but_twenty_batches():
    # The last twenty of 0..24 are 5..24, whose mean is 14.5.
    assert recent_mean([np.float32([n]) for n in range(25)]).item() == 14.5


def test_the_moving_average_uses_earlier_batches_only():
    rollouts = rollouts_of([[5, 6], [7]], [10.0, 0.0])
    assert advantages("moving_average", rollouts) == [0, 0, 0]
    assert advantages("moving_average", rollouts, recent=1.5) == [8.5, 8.5, -1.5]


def test_leave_one_out_compares_each_reply_with_the_rest():
    # 1 - (2 + 6) / 2,  2 - (1 + 6) / 2,  6 - (1 + 2) / 2
    assert leave_one_out(np.float32([[1, 2, 6]])).tolist() == [[-3.0, -1.5, 4.5]]


def test_group_relative_counts_in_standard_deviations():
    # Mean 3, and sample deviation sqrt((4 + 0 + 4) / 2) = 2.
    assert group_relative(np.float32([[1, 3, 5]]))[0] == pytest.approx([-1, 0, 1], abs=1e-4)


def test_self_critical_compares_with_the_greedy_reply():
    rollouts = rollouts_of([[5, 6], [7], [5], [6]], [1.0, 4.0, 0.0, 2.0], group=2)
    rollouts = replace(rollouts, greedy_rewards=np.float32([3, -1]))
    assert advantages("self_critical", rollouts) == [-2, -2, 1, 1, 3]


@pytest.mark.parametrize("compare", [leave_one_out, group_relative])
@pytest.mark.parametrize("reward", [0.1, -4.3, 1234.567])
def test_equal_rewards_give_exactly_no_advantage(compare, reward):
    assert not compare(np.full((2, 7), reward, np.float32)).any()


def test_a_missing_reward_is_in_no_baseline_and_gets_no_advantage():
    rewards = np.float32([[np.nan, 1, 3], [np.nan, np.nan, 5]])
    assert leave_one_out(rewards).tolist() == [[0, 1 - 3, 3 - 1], [0, 0, 0]]
    # Mean 2, and sample deviation sqrt(2).
    expected = [0, -0.7071, 0.7071, 0, 0, 0]
    assert group_relative(rewards).flatten() == pytest.approx(expected, abs=1e-3)


def test_returns_stop_at_the_end_of_each_response():
    # 1 + 2 + 3, 2 + 3, 3 | 4 + 5, 5
    assert returns_to_go(np.arange(1, 6), np.array([3, 2])).tolist() == [6, 5, 3, 9, 5]


def test_a_discount_shrinks_a_reward_for_each_token_that_it_is_away():
    # 1 + 2 / 2 + 3 / 4, 2 + 3 / 2, 3 | 4 + 5 / 2, 5
    found = returns_to_go(np.arange(1, 6), np.array([3, 2]), discount=0.5)
    assert found.tolist() == [2.75, 3.5, 3, 6.5, 5]


def test_per_token_rewards_are_centred_once():
    # The score goes -5, -4.5, -4. The first token is set against the baseline, -4.25, and each
    # later one against the score before it.
    rollouts = rollouts_of([[5, 5, 5]], [[-5, 0.5, 0.5]])
    assert advantages("moving_average", rollouts, -4.25, per_token=True) == [0.25, 1.0, 0.5]


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        # The returns are 3, -2 and -1 for one response, and 2 and nothing more for the other.
        ("leave_one_out", [3 - 2, -2 - 0, -1 - 0, 2 - 3]),
        ("grpo", [0.7071, -0.7071, -0.7071, -0.7071]),
        ("self_critical", [3 - 0.5, -2, -1, 2 - 0.5]),
    ],
)
def test_group_estimators_use_per_token_rewards(estimator, expected):
    rollouts = rollouts_of([[5, 5, 5], [5]], [[5, -1, -1], [2]], group=2)
    rollouts = replace(rollouts, greedy_rewards=np.float32([0.5]))
    assert advantages(estimator, rollouts, per_token=True) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_score_that_is_not_trusted_changes_no_other_advantage(estimator):
    def of(rewards):
        rollouts = rollouts_of([[5]] * len(rewards), rewards, group=len(rewards))
        trusted, greedy = np.arange(len(rewards)) < 3, np.float32([1])
        rollouts = replace(rollouts, trusted=trusted, greedy_rewards=greedy)
        return advantages(estimator, rollouts, recent=0.5)[:3]

    assert of([1.0, 2.0, 4.0, 99.0]) == pytest.approx(of([1.0, 2.0, 4.0]))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_manual_describes_it(estimator):
    assert f"`{estimator}`" in (Path(__file__).parents[2] / "docs" / "methods.md").read_text()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_tokens_that_were_not_drawn_change_no_advantage(estimator):
    def of(responses, drawn):
        rollouts = rollouts_of(responses, [[1, 0, 2], [4]], drawn=drawn, group=2)
        return advantages(estimator, replace(rollouts, greedy_rewards=np.float32([1])), recent=0.5)

    assert of([[5, 6, 9, 9, 7], [5]], [1, 1, 0, 0, 1, 1]) == of([[5, 6, 7], [5]], None)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("value_baseline", 5 - 2), ("actor_critic", 3), ("advantage_actor_critic", 3 - 2)],
)
def test_what_each_estimator_takes_from_a_critic(estimator, expected):
    returns, q_value, value = 5, 3, 2
    assert ESTIMATORS[estimator].with_critic(returns, q_value, value) == expected
