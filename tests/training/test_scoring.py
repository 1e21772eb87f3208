"""What the scorer makes of failed rewards, refused conversations and extreme scales."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from raydialog import InputError
from raydialog.config.settings import LossSettings
from raydialog.data.example import Example, Message
from raydialog.errors import ServiceError
from raydialog.objectives.estimators import ESTIMATORS, group_relative
from raydialog.rewards.reward import WeightedRewards
from raydialog.rollouts import Rollouts
from raydialog.training.penalties import assign_minimum_rewards
from raydialog.training.scoring import Scorer, Unscored
from raydialog.training.workers import LocalWorkers
from tests.tiny import rollouts_of, tiny_settings

EXAMPLE = Example([Message("user", "hi")])
FAILING_TOKEN = 9


def create_task(reward):
    """A task whose tokens are digits."""
    tokenizer = SimpleNamespace(decode=lambda rows: ["".join(map(str, row)) for row in rows])
    corpus = SimpleNamespace(tokenizer=tokenizer)
    return SimpleNamespace(corpus=corpus, reward=reward, reward_names=reward.names)


def score_rollouts(score_text, responses, group, per_token=False, **options):
    reward = WeightedRewards(
        ("own",), (1.0,), (lambda examples, texts: list(map(score_text, texts)),), **options
    )
    rollouts = rollouts_of(responses, group=group)
    examples = [EXAMPLE] * len(rollouts.contexts)
    return Scorer(create_task(reward), per_token).add_rewards(examples, Unscored(rollouts))


def compute_advantages(estimator, rollouts, per_token=False):
    loss = LossSettings(estimator=estimator, group=rollouts.group, per_token=per_token)
    return ESTIMATORS[estimator].advantages(rollouts, loss, rollouts.mean_return)


def score_last_digit(text, error_type=InputError):
    if text.endswith(str(FAILING_TOKEN)):
        return error_type("failed")
    return None if text.endswith("0") else -int(text[-1])


@pytest.mark.parametrize(
    ("group", "expected"), [(3, [-1, -3, -3, -8, -8, 0]), (1, [-1, -8, -3, -8, -8, 0])]
)
def test_failed_response_gets_the_minimum_of_its_group_or_batch(group, expected):
    rollouts = score_rollouts(score_last_digit, [[1], [2, 9], [3], [9], [8], [0]], group)
    assert rollouts.returns.flatten().tolist() == expected
    assert rollouts.scored.tolist() == rollouts.trusted.tolist() == [True] * 5 + [False]
    assert rollouts.failures.tolist() == [2]


@pytest.mark.parametrize(
    ("error_type", "skipped"), [(InputError, frozenset({"own"})), (ServiceError, frozenset())]
)
def test_failure_is_skipped_with_on_error_skip_or_in_an_outage(error_type, skipped):
    rollouts = score_rollouts(
        lambda text: score_last_digit(text, error_type),
        [[1], [9], [3]],
        3,
        skipped_on_error=skipped,
    )
    assert rollouts.scored.tolist() == [True, False, True] and rollouts.failures.tolist() == [1]
    assert compute_advantages("leave_one_out", rollouts).tolist() == [2, 0, -2]


def test_failed_prefix_earns_nothing_and_failed_response_gets_the_minimum():
    rollouts = score_rollouts(score_last_digit, [[1, 9, 2], [5, 4], [1, 9]], 3, per_token=True)
    # The others' returns are -2, -1, -1 and -4, 1, so the minima are -4 and -1.
    assert rollouts.rewards.flatten().tolist() == [-1, 0, -1, -5, 1, -3, -1]


def test_failed_conversation_has_no_positive_advantage_at_any_turn():
    rollouts = rollouts_of([[5, 5]] * 3, [[4, 0], [3, 2], [9, 9]], group=3)
    is_scored = np.array([True, True, False])
    rollouts = replace(rollouts, turns=np.array([0, 1] * 3), scored=is_scored, trusted=is_scored)
    rollouts = assign_minimum_rewards(rollouts, ~is_scored, per_token=False)
    assert rollouts.returns.flatten().tolist() == [4, 5, 4]
    assert compute_advantages("leave_one_out", rollouts)[4:].tolist() == [-0.5, -1]


@pytest.mark.parametrize("estimator", [name for name in ESTIMATORS if name != "reinforce"])
def test_large_offset_changes_no_advantage(estimator):
    def compute_with_offset(offset):
        rollouts = score_rollouts(lambda text: offset + int(text) / 8, [[1], [2], [4], [7]], 4)
        rollouts = replace(rollouts, greedy_rewards=np.array([offset + 0.25]))
        return compute_advantages(estimator, Rollouts.from_arrays(rollouts.arrays()))

    assert compute_with_offset(1e7) == pytest.approx(compute_with_offset(0), abs=1e-6)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e30, 10**30])
def test_grpo_advantages_are_independent_of_the_scale(scale):
    rollouts = score_rollouts(lambda text: scale * int(text), [[1], [3], [5]], 3)
    assert compute_advantages("grpo", rollouts) == pytest.approx([-1, 0, 1], abs=1e-3)


def test_grpo_keeps_trl_epsilon_at_ordinary_scales():
    returns = np.array([[0.5, 0.5001, 0.5002], [0, 1e-6, 0], [1, 0, 7]])
    deviations = returns.std(axis=1, ddof=1, keepdims=True)
    expected = (returns - returns.mean(axis=1, keepdims=True)) / (deviations + 1e-4)
    assert group_relative(returns) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e30])
def test_grpo_does_not_amplify_rounding_errors(scale):
    assert abs(group_relative(scale * np.array([[0.1 + 0.2, 0.3, 0.3]]))).max() < 0.01


def test_workers_without_a_reward_create_no_sampler(dialogues):
    workers = LocalWorkers(tiny_settings(dialogues), create_task(WeightedRewards((), (), ())), 1)
    workers.share(policy=None)  # A sampler would fail to copy it.
    scores = workers.score([EXAMPLE], rollouts_of([[1]]).responses)
    workers.close()
    assert scores.parts.shape == (1, 0) and not scores.scored.any()
