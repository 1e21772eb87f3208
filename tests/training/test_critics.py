"""The critics inside the real learner, against enumeration and against the plain baseline."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.plain import padded
from benchmarks.plain_hred import PlainActorCritic, PlainHred, in_plain_layout
from raydialog.training.critics import Critic
from raydialog.training.scoring import Unscored
from tests.enumeration import every_response, response_log_probs
from tests.tiny import run_trial, tiny_settings, untimed, write_dialogues
from tests.training.test_learner import Bench

ESTIMATORS = ["reinforce", "value_baseline", "actor_critic", "advantage_actor_critic"]
TWO_REWARDS = {
    "reward__kind": "sum",
    "reward__parts__shared__kind": "overlap",
    "reward__parts__sized__kind": "length",
    "reward__parts__sized__target": 4,
    "reward__parts__sized__weight": 0.5,
}


@pytest.fixture(scope="module")
def two_words(tmp_path_factory):
    return write_dialogues(tmp_path_factory.mktemp("two") / "d.jsonl", words=2, longest=4)


class Problem(Bench):
    """A learner that is handed its responses."""

    def __init__(self, path, **overrides):
        chosen = {"policy__kind": "hred", "loss__estimator": "advantage_actor_critic"} | overrides
        super().__init__(path, **chosen)
        self.corpus, self.policy = self.task.corpus, self.learner.policy

    @property
    def critics(self):
        return self.learner.critics.replicas.modules[0]

    def scored(self, pairs, responses):
        return self.scorer.add_rewards(
            self.split.examples(pairs), Unscored(self.written(pairs, responses))
        )


class Solved(Problem):
    """With every response to the first pair, its probability, and the true Q-values."""

    def __init__(self, path, limit, **overrides):
        super().__init__(path, data__max_response=limit, train__micro_batches=1, **overrides)
        self.responses = every_response(self.corpus.tokenizer.size, limit, self.policy.end)
        self.pairs = np.zeros(len(self.responses), int)
        self.rollouts = self.scored(self.pairs, self.responses)
        (context,) = self.corpus.train.batch([0]).contexts
        self.probabilities = response_log_probs(self.policy, context, self.responses).exp()

    def true_q_values(self):
        """By the tokens so far: the mean, over the responses that begin so, of what is to come."""
        outcomes = defaultdict(list)
        rewards = np.split(self.rollouts.rewards, self.responses.starts[1:])
        chances = self.probabilities.tolist()
        for tokens, earned, chance in zip(self.responses, rewards, chances, strict=True):
            for at in range(len(tokens)):
                outcomes[*tokens[: at + 1]].append((earned[at:].sum(axis=0), chance))
        return {
            tokens: np.average([gain for gain, _ in some], 0, [chance for _, chance in some])
            for tokens, some in outcomes.items()
        }


def beginnings(responses):
    return [tuple(tokens[: at + 1]) for tokens in responses for at in range(len(tokens))]


@pytest.mark.parametrize("overrides", [{"loss__per_token": True}, TWO_REWARDS])
def test_each_critic_converges_to_the_true_q_values_of_its_reward(two_words, overrides):
    # The default delay is shorter, to follow a moving policy, and settles less closely.
    rates = {"critic__learning_rate": 0.02, "critic__target_rate": 0.2}
    problem = Solved(two_words, 3, critic__penalty=0, critic__width=24, **rates, **overrides)
    batch = problem.corpus.train.batch(problem.pairs)
    for _ in range(400):  # With alpha 0, the policy stays as it is.
        problem.learner.update(problem.work(problem.pairs, problem.rollouts, alpha=0))

    policy, true = problem.policy, problem.true_q_values()
    sides = batch.contexts, batch.references
    conditions = torch.cat([policy.summary(policy.encode(side)) for side in sides], dim=1)
    expected = np.array([true[tokens] for tokens in beginnings(problem.responses)])
    expected -= problem.rollouts.returns.mean(axis=0)
    for critic, wanted in zip(problem.critics, expected.T, strict=True):
        features = critic.features(conditions, problem.responses)
        found = critic.q_values(features, policy.tensor(problem.responses.tokens)).detach().numpy()
        assert np.abs(found - wanted).max() < 0.05 * np.ptp(wanted)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_given_true_q_values_the_expected_gradient_is_exact(
    two_words, monkeypatch, estimator, per_token
):
    loss = {
        "loss__estimator": estimator,
        "loss__per_token": per_token,
        "loss__average": "responses",
    }
    problem, centre = Solved(two_words, 2, critic__width=6, **loss), 0.25
    problem.set_baseline(centre)
    true, size = problem.true_q_values(), problem.corpus.tokenizer.size

    def features(self, conditions, responses):
        """A state's true Q-values, from which the identity picks each action's."""
        states = [tokens[:-1] for tokens in beginnings(responses)]
        rows = [[true[*state, action][0] - centre for action in range(size)] for state in states]
        return torch.tensor(rows, dtype=torch.float32)

    if problem.learner.critics:
        monkeypatch.setattr(Critic, "features", features)
        problem.critics[0].actions.data.copy_(torch.eye(size))
    for response, chance in zip(problem.responses, problem.probabilities.tolist(), strict=True):
        rollouts = problem.scored([0], [response])
        problem.learner.add_gradients(problem.work([0], rollouts, alpha=chance))

    found = problem.learner.accumulator.replicas.gradient().clone()
    expected_return = problem.probabilities @ torch.tensor(problem.rollouts.returns[:, 0]).float()
    exact = torch.autograd.grad(-expected_return, list(problem.policy.parameters()))
    exact = torch.cat([each.to_dense().flatten() for each in exact])
    assert (found - exact).norm() < 1e-5 * exact.norm()


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_both_gradients_are_the_plain_baselines(dialogues, micro_batches):
    problem = Problem(dialogues, train__micro_batches=micro_batches, critic__penalty=0.01)
    learner, generator = problem.learner, torch.Generator().manual_seed(0)
    model = PlainHred(problem.policy.trained_weights(), problem.corpus.tokenizer)
    plain = PlainActorCritic(model, problem.settings)
    weights = learner.critics.replicas.weights
    for ours, theirs in (learner.critics.target_weights, plain.target), (weights, plain.critic):
        weights.copy_(ours.normal_(0, 0.2, generator=generator))
        theirs.load_state_dict(in_plain_layout(problem.critics[0].state_dict()))
    problem.set_baseline(0.125)
    pairs, responses = np.arange(16), problem.split.batch(np.arange(16, 32)).references
    rollouts, batch = problem.scored(pairs, responses), problem.split.batch(pairs)

    learner.add_gradients(problem.work(pairs, rollouts, 1.0, problem.settings.loss.alpha))
    for replicas in learner.accumulator.replicas, learner.critics.replicas:
        replicas.gradient()  # Adds the other replicas' to the first.
    contexts, rewards = model.encode(batch.contexts), rollouts.returns[:, 0] - 0.125
    plain.loss(batch, contexts, padded(responses, "cpu"), torch.tensor(rewards)).backward()
    assert_close(in_plain_layout(gradients(problem.policy)), gradients(model))
    assert_close(in_plain_layout(gradients(problem.critics[0])), gradients(plain.critic))


def test_the_plain_baseline_trains_its_actor_its_critic_and_its_target(dialogues):
    problem, pairs = Problem(dialogues), np.arange(8)
    model = PlainHred(problem.policy.trained_weights(), problem.corpus.tokenizer)
    plain, bias = PlainActorCritic(model, problem.settings), model.output.bias.clone()
    batch = problem.corpus.train.batch(pairs)
    assert plain.step(batch, lambda _: np.linspace(0, 1, 8, dtype=np.float32)) >= len(pairs)
    # The bias gets no gradient if every response ends, as the centred rewards then cancel.
    assert not torch.equal(model.output.bias, bias) and plain.critic.output.weight.any()
    rate = problem.settings.critic.target_rate
    assert_close(plain.target.output.weight, rate * plain.critic.output.weight)


def test_the_target_weights_trail_the_critics(dialogues):
    problem, pairs = Problem(dialogues, critic__target_rate=0.25), np.arange(8)
    critics = problem.learner.critics
    before = critics.replicas.weights.clone()
    rollouts = problem.scored(pairs, problem.split.batch(pairs + 1).references)
    problem.learner.update(problem.work(pairs, rollouts))
    assert not torch.equal(critics.replicas.weights, before)
    assert_close(critics.target_weights, 0.75 * before + 0.25 * critics.replicas.weights)


@pytest.mark.parametrize(
    "overrides", [TWO_REWARDS, {"loss__per_token": True, "train__lag": 2, "loss__kl": 0.1}]
)
def test_a_resumed_run_with_critics_equals_an_unbroken_one(dialogues, tmp_path, overrides):
    chosen = {"policy__kind": "hred", "loss__estimator": "advantage_actor_critic", **overrides}
    run_trial(tiny_settings(dialogues, train__epochs=1, **chosen), tmp_path / "resumed")
    settings = tiny_settings(dialogues, **chosen)
    resumed, whole = (run_trial(settings, tmp_path / name) for name in ("resumed", "whole"))
    assert_close(
        resumed.trainer.learner.state_dict(), whole.trainer.learner.state_dict(), rtol=0, atol=0
    )
    assert untimed(resumed.rows) == untimed(whole.rows)


@pytest.mark.parametrize("kind", ["lstm", "hred"])
def test_two_rewards_with_a_critic_each_raise_their_sum(dialogues, tmp_path, kind):
    loss = {"loss__estimator": "value_baseline", "loss__mle": 0, "loss__group": 2}
    train = {"train__epochs": 12, "train__evaluate_every": 12, "train__micro_batches": 1}
    settings = tiny_settings(dialogues, policy__kind=kind, **loss, **train, **TWO_REWARDS)
    rows = run_trial(settings, tmp_path).rows
    assert rows[-1]["train_reward"] > rows[0]["train_reward"] + 0.1
    assert rows[-1]["reward"] == pytest.approx(rows[-1]["reward/shared"] + rows[-1]["reward/sized"])
