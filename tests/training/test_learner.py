"""The learner's gradients, against the plain baseline's and against exact enumeration."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.plain import PAD, PlainSeq2Seq, padded
from raydialog.objectives.estimators import ESTIMATORS
from raydialog.policies import kernels
from raydialog.policies.decoding import LogitsFilter
from raydialog.rewards.reward import PartlyTrusted, WeightedRewards
from raydialog.sequences import Sequences
from raydialog.training.learner import Learner, UpdateInputs
from raydialog.training.optimiser import Optimiser, Vector
from raydialog.training.schedule import Step, Stream
from raydialog.training.scoring import Scorer
from raydialog.training.task import Tasks
from raydialog.training.workers import Request, Sampler
from tests.enumeration import every_response, response_log_probs, token_log_probs
from tests.tiny import rollouts_of, tiny_settings, write_dialogues

CPU = torch.device("cpu")


class Bench:
    """A learner, with a sampler and a scorer that are called by hand."""

    def __init__(self, path, callables=None, **overrides):
        self.settings = tiny_settings(path, **overrides)
        self.task = Tasks(callables).of(self.settings)
        self.learner = Learner(self.settings, self.task, 2)
        self.split, self.tokenizer = self.task.corpus.train, self.task.corpus.tokenizer
        self.scorer = Scorer(self.task, self.settings.loss.per_token)

    def sample(self, pairs):
        sampler, seed = Sampler(self.settings, self.task, 1), Stream.ROLLOUTS.seed(0, 0)
        request = Request(self.split.examples(pairs), self.split.batch(pairs).contexts, seed)
        return sampler.sample(request, self.learner.weights)

    def rollouts(self, pairs):
        return self.scorer.add_rewards(self.split.examples(pairs), self.sample(pairs))

    def written(self, pairs, responses, rewards=None, **options):
        return rollouts_of(responses, rewards, contexts=self.split.batch(pairs).contexts, **options)

    def set_baseline(self, *means):
        self.learner.load_state_dict(self.learner.state_dict() | {"baseline.00": np.float32(means)})

    def work(self, pairs, rollouts, mle=0.0, alpha=1.0):
        loss, step = (
            self.settings.loss,
            Step(0, pairs, mle, alpha, self.settings.train.learning_rate),
        )
        estimate = ESTIMATORS[loss.estimator].advantages
        advantages = estimate(rollouts, loss, self.learner.recent_mean) if rollouts else None
        return UpdateInputs(step, self.split.batch(pairs), rollouts, advantages)

    def gradient(self, pairs, rollouts, mle=0.0, alpha=1.0):
        self.learner.add_gradients(self.work(pairs, rollouts, mle, alpha))
        gradient = self.learner.accumulator.replicas.gradient()
        found = gradient.clone()
        gradient.zero_()
        return found

    def plain(self):
        weights = self.learner.policy.trained_weights()
        return PlainSeq2Seq(weights, self.tokenizer.start, self.tokenizer.end)


def flat_gradient(plain, policy):
    """The plain model's gradient, in the order and shapes of the policy's parameters."""
    by_name = {name: parameter.grad for name, parameter in plain.named_parameters()}
    weight, bias = by_name["encoder.weight_ih_l0"], by_name["encoder.bias_ih_l0"]
    by_name["encoder.weight_ih_l0"] = torch.cat([weight, bias[:, None]], dim=1)
    return torch.cat([by_name[name].flatten() for name, _ in policy.named_parameters()])


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def long_dialogues(tmp_path_factory):
    return write_dialogues(tmp_path_factory.mktemp("long") / "d.jsonl", words=40, longest=70)


@pytest.fixture(scope="module")
def two_words(tmp_path_factory):
    return write_dialogues(tmp_path_factory.mktemp("two") / "d.jsonl", words=2, longest=4)


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-5), ("bf16", 2e-2)])
@pytest.mark.parametrize("micro_batches", [1, 2, 5])
def test_the_gradient_is_the_plain_baselines(long_dialogues, micro_batches, precision, error):
    limits = {"data__max_context": 50, "data__max_response": 50}
    bench = Bench(
        long_dialogues, train__micro_batches=micro_batches, train__precision=precision, **limits
    )
    pairs = np.arange(16)
    rollouts, batch, plain = bench.rollouts(pairs), bench.split.batch(pairs), bench.plain()
    bench.set_baseline(0.125)
    plain.loss(
        plain.encode(padded(batch.contexts, CPU)),
        padded(batch.references, CPU),
        padded(rollouts.responses, CPU),
        torch.tensor(rollouts.returns[:, 0]) - 0.125,
        alpha=7.0,
    ).backward()
    found = bench.gradient(pairs, rollouts, mle=1.0, alpha=7.0)
    assert relative_error(found, flat_gradient(plain, bench.learner.policy)) < error


def test_the_losses_are_the_plain_baselines(long_dialogues):
    bench = Bench(long_dialogues, data__max_context=50, data__max_response=50)
    pairs, policy, plain = np.arange(16), bench.learner.policy, bench.plain()
    batch, rollouts = bench.split.batch(pairs), bench.rollouts(pairs)
    encoded = plain.encode(padded(batch.contexts, CPU))
    nll = -policy.log_probs(policy.encode(batch.contexts), batch.references).sum()
    torch.testing.assert_close(
        nll, plain.token_losses(padded(batch.references, CPU), encoded).sum()
    )
    responses = padded(rollouts.responses, CPU)
    expected = -plain.token_losses(responses, encoded)[responses != PAD]
    torch.testing.assert_close(torch.tensor(rollouts.log_probs), expected)


@pytest.mark.parametrize(
    ("estimator", "group"),
    [("moving_average", 1), ("reinforce", 1), ("leave_one_out", 4), ("self_critical", 2)],
)
def test_the_mean_sampled_gradient_is_the_exact_one(two_words, estimator, group):
    bench = Bench(
        two_words,
        data__max_response=3,
        loss__estimator=estimator,
        loss__group=group,
        loss__average="responses",
    )
    policy, tokenizer = bench.learner.policy, bench.tokenizer
    everything = every_response(tokenizer.size, 3, tokenizer.end)
    examples = bench.split.examples([0]) * len(everything)
    rewards = torch.tensor(bench.scorer.score(examples, everything).total)
    context = next(iter(bench.split.batch([0]).contexts))
    expected_reward = (response_log_probs(policy, context, everything).exp() * rewards).sum()
    exact = torch.autograd.grad(-expected_reward, list(policy.parameters()))
    exact = torch.cat([each.to_dense().flatten() for each in exact])

    bench.set_baseline(0.25)
    pairs = np.zeros(20_000 // group, int)
    assert relative_error(bench.gradient(pairs, bench.rollouts(pairs)), exact) < 0.08


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0.5, "top_k": 3},
        {"top_p": 0.6},
        {"mask": 0.5},
        {"mask": 0.5, "min_p": 0.5, "temperature": 2},
    ],
)
def test_the_learner_uses_the_distribution_that_was_sampled(dialogues, sampling):
    overrides = {f"sampling__{key}": value for key, value in sampling.items()}
    bench, pairs = Bench(dialogues, loss__group=2, **overrides), np.arange(24)
    rollouts, policy = bench.rollouts(pairs), bench.learner.policy
    some, _ = rollouts.take(np.array([20, 3, 1]))  # As a micro-batch has them.
    found = policy.drawn_log_probs(policy.encode(some.contexts), some, bench.settings.sampling)
    torch.testing.assert_close(found.log_probs, torch.tensor(some.log_probs))


def test_masked_sampling_has_the_gradient_of_the_masked_softmax(dialogues):
    bench, pairs = Bench(dialogues, sampling__mask=0.5, sampling__temperature=0.7), np.arange(8)
    rollouts, policy = bench.rollouts(pairs), bench.learner.policy
    encoded = policy.encode(rollouts.contexts)
    found = policy.drawn_log_probs(encoded, rollouts, bench.settings.sampling)
    hidden = torch.cat([*found.probabilities]) == 0
    assert 0.3 < hidden.float().mean() < 0.6
    logits = policy.output(policy.features(encoded, rollouts.responses, pairs)) / 0.7
    tokens = torch.tensor(rollouts.responses.tokens)
    plain = -torch.nn.functional.cross_entropy(
        logits.masked_fill(hidden, -torch.inf), tokens, reduction="sum"
    )
    (expected,) = torch.autograd.grad(plain, policy.output.weight)
    found.log_probs.sum().backward(inputs=policy.output.weight)
    torch.testing.assert_close(policy.output.weight.grad, expected)


def test_only_drawn_tokens_are_trained_on_and_the_others_are_read(dialogues):
    # Two drawn spans, with two tokens of someone else's between them.
    bench, pairs, tokens = (
        Bench(dialogues, loss__estimator="reinforce"),
        np.arange(1),
        [5, 6, 9, 8, 7],
    )
    rollouts = bench.written(pairs, [tokens], [[1, 0, 2]], drawn=[1, 1, 0, 0, 1])
    policy = bench.learner.policy
    log_probs = token_log_probs(policy, rollouts.contexts, rollouts.responses, [0])
    plain = -(log_probs * torch.tensor([3.0, 2, 0, 0, 2])).sum() / 3
    exact = torch.autograd.grad(plain, list(policy.parameters()))
    exact = torch.cat([each.to_dense().flatten() for each in exact])
    assert relative_error(bench.gradient(pairs, rollouts), exact) < 1e-5


@pytest.mark.parametrize("mle", [0.0, 1.0])
def test_beginning_early_changes_no_number(dialogues, mle):
    early, plain = (
        Bench(dialogues, loss__estimator="reinforce", policy__dropout=0.2) for _ in "ab"
    )
    work = plain.work(np.arange(16), plain.rollouts(np.arange(16)), mle)
    early.learner.begin(work.step, work.batch)
    for bench in early, plain:
        bench.learner.update(work)
    assert torch.equal(early.learner.weights, plain.learner.weights)


@pytest.mark.parametrize("kind", ["lstm", "hred"])
def test_without_the_kernels_torch_gives_the_same_rollouts_and_gradient(
    dialogues, monkeypatch, kind
):
    def run(**overrides):
        bench = Bench(dialogues, policy__kind=kind, loss__estimator="reinforce", **overrides)
        rollouts = bench.rollouts(np.arange(16))
        return list(rollouts.responses), bench.gradient(np.arange(16), rollouts, mle=1.0)

    responses, gradient = run()
    for module in (kernels.attention, kernels.lstm, kernels.matmul, kernels.sampling):
        for name in [name for name, value in vars(module).items() if hasattr(value, "py_func")]:
            monkeypatch.delattr(module, name)
    plain_responses, plain_gradient = run(train__kernels=False)
    assert plain_responses == responses and relative_error(plain_gradient, gradient) < 1e-5


def test_the_end_token_gets_gradient(dialogues):
    bench = Bench(dialogues, loss__estimator="reinforce")
    end = bench.tokenizer.end
    gradient = bench.gradient(np.arange(1), bench.written([0], [[end]], [-1.0]))
    grad_bias = gradient[-bench.tokenizer.size :]
    assert (
        grad_bias[end] > 0.5
    )  # Descent makes the punished end less likely, and all else likelier.
    assert (grad_bias > 0).sum() == 1


def test_an_untrusted_score_sends_its_example_back_to_mle(dialogues):
    bench, pairs = Bench(dialogues, loss__estimator="reinforce"), np.arange(2)
    doubted = bench.written(pairs, [[5, 6], [7]], [10.0, 3.0], trusted=False)
    torch.testing.assert_close(bench.gradient(pairs, doubted), bench.gradient(pairs, None, mle=1.0))


def test_lagged_tokens_carry_their_importance_ratio(dialogues):
    fresh, lagged = (Bench(dialogues, loss__estimator="reinforce", train__lag=n) for n in (0, 1))
    pairs = np.arange(48)
    rollouts = fresh.rollouts(pairs)
    twice_as_likely_then = replace(rollouts, log_probs=rollouts.log_probs + np.float32(np.log(2)))
    found = lagged.gradient(pairs, twice_as_likely_then)
    assert relative_error(found, fresh.gradient(pairs, rollouts) / 2) < 1e-5


def test_dropout_touches_the_mle_term_only(dialogues):
    without, dropping = (
        Bench(dialogues, loss__estimator="reinforce", policy__dropout=rate) for rate in (0, 0.5)
    )
    pairs = np.arange(48)
    rollouts = without.rollouts(pairs)
    assert rollouts.rewards.any()
    assert torch.equal(without.gradient(pairs, rollouts), dropping.gradient(pairs, rollouts))
    assert not torch.equal(*(each.gradient(pairs, None, mle=1.0) for each in (without, dropping)))


def test_the_optimiser_is_adam(dialogues):
    bench, pairs = Bench(dialogues), np.arange(16)
    weights = bench.learner.weights
    copy = weights.clone().requires_grad_()
    adam = torch.optim.Adam([copy], lr=4e-3)
    for _ in range(3):
        copy.grad = bench.gradient(pairs, None, mle=1.0)
        adam.step()
        bench.learner.update(bench.work(pairs, None, mle=1.0, alpha=0.0))
    torch.testing.assert_close(weights, copy.detach())


@pytest.mark.parametrize(
    "estimator", ["moving_average", "leave_one_out", "grpo", "value_baseline", "actor_critic"]
)
def test_an_untrusted_score_changes_nothing_in_the_learner(dialogues, estimator):
    def state_after(doubted_score):
        bench, pairs = Bench(dialogues, loss__estimator=estimator, loss__group=3), np.arange(1)
        trusted = np.array([True, True, False])
        rollouts = bench.written(pairs, [[5, 6], [7], [8]], [1, 2, doubted_score], trusted=trusted)
        for _ in range(3):
            bench.learner.update(bench.work(pairs, rollouts))
        return bench.learner.state_dict()

    torch.testing.assert_close(state_after(0.0), state_after(100.0), rtol=0, atol=0)


def test_an_untrusted_greedy_score_is_no_baseline(dialogues):
    bench, pairs = Bench(dialogues, loss__estimator="self_critical"), np.arange(4)
    answers = iter(
        [
            PartlyTrusted(np.ones(4), np.full(4, True)),
            PartlyTrusted(np.full(4, 9), np.full(4, False)),
        ]
    )
    reward = WeightedRewards(("doubting",), (1.0,), (lambda *_: next(answers),))
    scorer = Scorer(replace(bench.task, reward=reward))
    rollouts = scorer.add_rewards(bench.split.examples(pairs), bench.sample(pairs))
    assert not bench.work(pairs, rollouts).advantages.any()


@pytest.mark.parametrize("sampling", [{"top_k": 6}, {"top_p": 0.8}, {"min_p": 0.2}])
def test_the_kl_under_truncation_is_a_divergence(dialogues, sampling):
    """It is that of the policy from the reference, on the tokens that the policy can draw."""
    overrides = {f"sampling__{key}": value for key, value in sampling.items()}
    bench = Bench(dialogues, loss__kl=1, train__micro_batches=1, **overrides)
    policy, batch = bench.learner.policy, bench.split.batch([0])

    @torch.no_grad()
    def first_logits():
        features = policy.features(policy.encode(batch.contexts), Sequences.of([[5]]), np.arange(1))
        return policy.output(features)

    before = first_logits()[0]
    policy.output.bias.data += torch.randn(len(before), generator=torch.Generator().manual_seed(1))
    logits_filter = LogitsFilter(bench.settings.sampling, policy.is_end(), 0)
    drawn = logits_filter(first_logits(), torch.zeros(1))[0].softmax(0)
    (support,) = drawn.nonzero().T
    assert len(support) > 1
    exact = drawn[support] @ (drawn[support].log() - before[support].log_softmax(0))

    found = 0.0
    for token in support.tolist():
        metrics = bench.learner.add_gradients(bench.work([0], bench.written([0], [[token]])))
        found += drawn[token].item() * metrics["kl"]
    assert found == pytest.approx(exact.item(), rel=1e-3)


def test_the_norm_of_a_large_gradient_is_right():
    # One float32 sum of so many squares loses the small ones.
    optimiser = Optimiser(Vector.whole(torch.zeros(1 << 24)), 1.0, lambda total: total)
    gradient = torch.full((1 << 24,), 0.01)
    gradient[:256] = 100
    optimiser.step([gradient], 0.0)
    clipped = optimiser.vectors["mean"].parts[0].double() / 0.1
    assert clipped.norm().item() == pytest.approx(1, rel=1e-4)


def test_a_reply_with_no_score_enters_no_baseline_and_no_gradient(dialogues):
    options = {"loss__estimator": "grpo", "loss__group": 3, "loss__mle": 0, "loss__entropy": 0.5}
    bench, pairs = Bench(dialogues, **options), np.arange(1)
    scored = np.array([True, True, False])
    gradients = []
    for third, reward in ([5, 6, 2], 0), ([7, 2], 9):
        rollouts = bench.written(pairs, [[5, 2], [6, 2], third], [1, 0, reward], group=3)
        gradients.append(bench.gradient(pairs, replace(rollouts, scored=scored, trusted=scored)))
    without = bench.gradient(pairs, bench.written(pairs, [[5, 2], [6, 2]], [1, 0], group=2))
    assert all(relative_error(gradient, without) < 1e-5 for gradient in gradients)

    bench.learner.update(bench.work(pairs, rollouts))
    before, none = bench.learner.weights.clone(), np.zeros(3, bool)
    bench.learner.update(bench.work(pairs, replace(rollouts, scored=none, trusted=none)))
    assert torch.equal(bench.learner.weights, before)


def test_weight_decay_is_adamws_on_the_matrices(dialogues):
    bench, pairs = Bench(dialogues, train__weight_decay=0.5), np.arange(4)
    ours = dict(bench.learner.policy.named_parameters())
    theirs = [torch.nn.Parameter(each.detach().clone()) for each in ours.values()]
    gradient = bench.gradient(pairs, None, mle=1).split([each.numel() for each in theirs])
    for parameter, piece in zip(theirs, gradient, strict=True):
        parameter.grad = piece.view_as(parameter)
    groups = [{"params": [each], "weight_decay": 0.5 * (each.ndim > 1)} for each in theirs]
    torch.optim.AdamW(groups, bench.settings.train.learning_rate).step()
    bench.learner.update(bench.work(pairs, None, mle=1))
    assert all(map(partial(torch.allclose, atol=1e-6), ours.values(), theirs, strict=True))
