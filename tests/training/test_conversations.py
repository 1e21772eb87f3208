"""Whole conversations in the real sampler, scorer and learner, against plain twins."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from raydialog import Turn
from raydialog.policies.flat import flatten_weights
from raydialog.rollouts import Rollouts
from raydialog.sequences import Sequences
from raydialog.training.conversations import as_rollouts
from raydialog.training.scoring import Unscored
from raydialog.training.task import Tasks
from raydialog.training.workers import Request, Sampler
from tests.data.tokenizers.test_template import shipped
from tests.enumeration import token_log_probs
from tests.tiny import write_dialogues
from tests.tiny_pretrained import (
    CHATML,
    chat_tokenizer,
    plain_log_probs,
    plain_model,
    pretrained_settings,
    save_tiny,
)
from tests.training.test_learner import Bench, relative_error

PARTNER = {"partner__kind": "callable", "reward__kind": "none"}


def game(messages):
    """Silence ends it at once. A first word earns a little, and matching it then earns more."""
    replies = [each["content"] for each in messages if each["role"] == "assistant"]
    if not replies[-1]:
        return Turn(reward=0.3)
    if len(replies) == 1:
        return Turn(replies[0], reward=0.5 if replies[0] == "w0" else -0.2)
    return Turn(reward=2.0 * (replies[0] == replies[1]))


def chatter(messages, rng):
    return rng.choice(["w1 w2", "w3", "w4 w5 w6", "w7", None])


def play(bench, pairs, seed=0):
    request = Request(bench.split.examples(pairs), None, seed)
    return Sampler(bench.settings, bench.task, 1).sample(request, bench.learner.weights)


@pytest.mark.parametrize(
    ("estimator", "group"),
    [
        *[(name, 1) for name in ("reinforce", "moving_average", "self_critical", "value_baseline")],
        ("leave_one_out", 2),
    ],
)
def test_the_expected_gradient_of_a_two_turn_game_is_the_exact_one(tmp_path, estimator, group):
    options = {"loss__estimator": estimator, "loss__group": group, "loss__average": "responses"}
    options |= {"data__max_response": 1, "partner__max_turns": 2, "policy__uniform": True}
    path = write_dialogues(tmp_path / "d.jsonl", words=2, longest=4)
    bench = Bench(path, {"partner": game}, **PARTNER, **options)
    policy, first = bench.learner.policy, np.zeros(1, int)
    generator = torch.Generator().manual_seed(0)
    critics = [bench.learner.critics.replicas.weights] if bench.learner.critics else []
    for weights in (bench.learner.weights, *critics):
        weights += 0.2 * torch.randn(len(weights), generator=generator)
    sampled = play(bench, np.zeros(2000, int))
    every = list({str([r.tokens for r in c.replies]): c for c in sampled.conversations}.values())

    def probability(conversation):
        contexts = Sequences.of(reply.context for reply in conversation.replies)
        replies = Sequences.of(reply.tokens for reply in conversation.replies)
        return token_log_probs(policy, contexts, replies, range(len(replies))).sum().exp()

    chances = torch.stack(list(map(probability, every)))
    assert len(every) == 5 + 2 * 7 and chances.sum().item() == pytest.approx(1)
    expected_return = chances @ torch.tensor([sum(each.rewards) for each in every])
    exact = torch.autograd.grad(-expected_return, list(policy.parameters()))
    exact = torch.cat([each.to_dense().flatten() for each in exact])

    bench.set_baseline(0.25)
    mean = torch.zeros_like(exact)
    for members in product(range(len(every)), repeat=group):
        played = [every[member] for member in members]
        one = Unscored(
            as_rollouts(played, group, policy, 0), played, sampled.greedy_conversations[:1]
        )
        rollouts = bench.scorer.add_rewards(bench.split.examples(first), one)
        mean += chances[list(members)].prod().item() * bench.gradient(first, rollouts)
    assert relative_error(mean, exact) < 1e-4


def test_a_group_compares_what_is_still_to_come_at_each_turn(dialogues):
    bench = Bench(dialogues, loss__estimator="leave_one_out", loss__group=2)
    rollouts = bench.written([0], [[5, 6, 7], [8]], [[1, 0, 4], [2]], group=2)
    work = bench.work(np.zeros(1, int), replace(rollouts, turns=np.array([0, 1, 1, 0])))
    # 5 against 2 at the first turn, and at the second, the 4 that remain against that same 2.
    assert work.advantages.tolist() == [3, 2, 2, -3]


@pytest.mark.parametrize("kind", ["lstm", "hred"])
def test_a_small_learner_scores_tokens_as_they_were_drawn(dialogues, kind):
    options = {"sampling__mask": 0.3, "sampling__temperature": 0.7, "loss__group": 3}
    bench = Bench(dialogues, {"partner": chatter}, **PARTNER, **options, policy__kind=kind)
    sampled, policy = play(bench, np.arange(5)), bench.learner.policy
    scored = bench.scorer.add_rewards(bench.split.examples(np.arange(5)), sampled)
    assert scored.turns.max() > 3 and scored.restarts.lengths.max() == 24  # Some were cut.
    some, _ = Rollouts.from_arrays(scored.arrays()).take(np.array([3, 1]))
    found = policy.drawn_log_probs(
        policy.encode(some.segments.contexts), some, bench.settings.sampling
    )
    np.testing.assert_allclose(found.log_probs.detach(), some.log_probs, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "template", "limit", "restarts"),
    [
        ("llama", CHATML, 400, "some"),
        ("llama", CHATML, 50, "some"),
        ("llama", shipped("qwen3"), 400, "all"),  # It writes the newest turn unlike older ones.
        ("t5", CHATML, 400, "all"),
    ],
    ids=["whole", "cut", "rewritten", "encoder-decoder"],
)
def test_a_pretrained_learner_trains_each_reply_in_its_own_context(
    dialogues, tmp_path, kind, template, limit, restarts
):
    model = save_tiny(tmp_path, kind, chat_tokenizer(template), max_position_embeddings=512)
    options = {"data__max_context": limit, "data__max_response": 3, "loss__group": 6}
    settings = pretrained_settings(dialogues, model, **PARTNER, **options, sampling__temperature=1)
    task = Tasks({"partner": chatter}).of(settings)
    policy = task.starting_policy(settings)
    request = Request(task.corpus.train.examples(np.arange(3)), None, 0)
    played = Sampler(settings, task, 1).sample(request, flatten_weights(policy)).conversations
    if restarts == "some":
        # A random model seldom ends a reply, or spells it as the tokeniser would.
        played = [*played[:-6], *[as_the_template_writes(played[-1], task, limit)] * 6]
    rollouts, theirs = as_rollouts(played, 6, policy, 0), plain_model(model)
    later_turns = sum(len(each.replies) - 1 for each in played)
    assert (len(rollouts.restarts) == later_turns) == (restarts == "all")
    assert rollouts.drawn.all() == (restarts == "all")

    replies = [reply for each in played for reply in each.replies]
    expected = torch.cat([plain_log_probs(theirs, each.context, each.tokens) for each in replies])
    encoded = policy.encode(rollouts.segments.contexts)
    found = policy.drawn_log_probs(encoded, rollouts, settings.sampling).log_probs
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    as_drawn = rollouts.actions.rows < 12
    np.testing.assert_allclose(found.detach()[as_drawn], rollouts.log_probs[as_drawn], atol=1e-4)


def as_the_template_writes(conversation, task, limit):
    """A conversation of four turns from this one's opening, whose replies end properly."""
    tokenizer, reply = task.corpus.tokenizer, conversation.replies[0]
    tokens = tokenizer.encode_responses(["w1"], 9).tokens.tolist()
    opening = conversation.opening.messages
    exchange = [
        opening[0]._replace(role="assistant", content="w1"),
        opening[0]._replace(content="a"),
    ]
    contexts = tokenizer.encode_contexts([[*opening, *exchange * n] for n in range(4)], limit)
    zeros = {
        "log_probs": np.zeros(len(tokens), np.float32),
        "mask_keys": np.zeros(len(tokens), int),
    }
    return replace(
        conversation, replies=[replace(reply, context=c, tokens=tokens, **zeros) for c in contexts]
    )


def test_a_partners_token_changes_the_loss_only_through_the_context(dialogues, tmp_path):
    model = save_tiny(tmp_path, "llama", chat_tokenizer(), max_position_embeddings=512)
    settings = pretrained_settings(dialogues, model, **PARTNER, data__max_context=400)
    task = Tasks({"partner": chatter}).of(settings)
    policy = task.starting_policy(settings)
    request = Request(task.corpus.train.examples([0]), None, 0)
    (played,) = Sampler(settings, task, 1).sample(request, flatten_weights(policy)).conversations
    rollouts = as_rollouts([as_the_template_writes(played, task, 400)], 1, policy, 0)
    changed, place = rollouts.responses.tokens.copy(), np.flatnonzero(~rollouts.drawn)[-3]
    changed[place] += 1
    other = replace(rollouts, responses=Sequences(changed, rollouts.responses.lengths))
    before, after = (
        policy.drawn_log_probs(policy.encode(each.contexts), each, settings.sampling).log_probs
        for each in (rollouts, other)
    )
    assert len(before) == rollouts.drawn.sum()
    assert (before != after).tolist() == (rollouts.turns == 3).tolist()


def test_a_function_scores_the_whole_conversation_and_other_rewards_each_reply(dialogues):
    def turns(prompts, completions):
        assert all(each[0]["role"] == "assistant" for each in completions)
        return [10 * len(each) for each in completions]

    def three_lists(contexts, references, responses):
        return list(map(len, contexts))

    parts = {f"reward__parts__{name}__kind": "callable" for name in ("turns", "lists")}
    callables = {"partner": lambda messages: Turn("w1", 0.5), "turns": turns, "lists": three_lists}
    options = PARTNER | {"reward__kind": "sum", "partner__max_turns": 2, "policy__uniform": True}
    bench = Bench(dialogues, callables, **options, **parts)
    rollouts = bench.scorer.add_rewards([], play(bench, [0]))
    assert bench.task.reward_names == ("lists", "turns", "partner")
    assert rollouts.rewards[rollouts.reply_ends].tolist() == [[1, 0, 0.5], [3, 40, 0.5]]
    assert rollouts.returns.tolist() == [[4, 40, 1]]
