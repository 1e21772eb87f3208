"""Conversations that a partner refuses or fails on are left out and counted, up to a bound."""

from dataclasses import replace

import numpy as np
import pytest

import raydialog
from raydialog import InputError, Turn
from raydialog.errors import ServiceError
from raydialog.partners.partner import raise_if_broken
from raydialog.partners.traveller import Traveller
from tests.endpoints import JsonHandler, serving
from tests.partners.test_partners import CONVERSATION, ROWS, SMALL, partner_of
from tests.training.test_conversations import PARTNER, play
from tests.training.test_learner import Bench


@pytest.mark.parametrize(
    ("batch_size", "group_size", "max_failure_count"), [(100, 1, 20), (8, 1, 4), (16, 8, 8)]
)
def test_bound_on_failures(batch_size, group_size, max_failure_count):
    errors = [InputError("refused")] * max_failure_count
    raise_if_broken(errors, batch_size, group_size)
    with pytest.raises(InputError, match="refused"):
        raise_if_broken([*errors, errors[0]], batch_size, group_size)


def test_outage_stops_even_a_batch_of_one():
    raise_if_broken([InputError("refused")], 1)
    with pytest.raises(ServiceError):
        raise_if_broken([ServiceError("unavailable")], 1)


class RefusingPartner(Traveller):
    """Refuses the second reply of the first conversation."""

    def answer(self, conversations, seed):
        turns = [Turn("w1", reward=1, notes={"seen": 1})] * len(conversations)
        if any(message.role == "assistant" for message in conversations[0].messages[:-1]):
            turns[0] = InputError("refused")
        return turns


@pytest.fixture
def bench(dialogues):
    def count_messages(completions):
        return list(map(len, completions))

    options = PARTNER | {"reward__kind": "callable", "partner__max_turns": 2}
    callables = {"partner": lambda messages: "w1", "callable": count_messages}
    bench = Bench(dialogues, callables, **options, policy__uniform=True)
    partners = replace(bench.task.partners, training=RefusingPartner())
    bench.task = replace(bench.task, partners=partners)
    return bench


def test_refused_conversation_is_failed_and_unscored(bench):
    sampled = play(bench, np.arange(3))
    assert [conversation.is_refused for conversation in sampled.conversations] == [1, 0, 0]
    assert sampled.conversations[0].as_dict()["notes"] == {}
    scores = bench.scorer.score_conversations(sampled.conversations)
    assert scores.failed.tolist() == (~scores.scored).tolist() == [True, False, False]
    assert scores.parts.tolist() == [[0, 0], [4, 2], [4, 2]]
    rollouts = bench.scorer.add_rewards([], sampled)
    assert rollouts.scored.tolist() == [False, True, True] and rollouts.failures.tolist() == [1]


def test_consecutive_refusals_stop_training_with_batches_of_one(bench):
    sampled = play(bench, np.arange(1))
    for _ in range(20):
        assert bench.scorer.add_rewards([], sampled).failures.tolist() == [1]
    with pytest.raises(InputError, match="refused"):
        bench.scorer.add_rewards([], sampled)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: "\ud83d", "is half of a character"),
        (lambda: Turn("w1", 10**400), "with finite numbers"),
    ],
)
def test_function_fails_on_one_conversation_with_the_cause(dialogues, fail, message):
    def answer(messages):
        return fail() if messages[0]["content"] == "secret" else "w1"

    partner = partner_of(dialogues, {"partner": answer}, kind="callable")
    other_conversation = replace(CONVERSATION, messages=CONVERSATION.messages[1:])
    error, turn = partner.answer([CONVERSATION, other_conversation], 0)
    assert message in str(error) and turn == Turn("w1")


class FilteringHandler(JsonHandler):
    """Refuses about one opening in 14, and the first that it is sent."""

    def do_POST(self):
        opening = self.received()["messages"][0]["content"]
        self.server.requests.append(opening)
        number = int(opening.split()[-1])
        if number % 25 == 0 or opening == self.server.requests[0]:
            self.send(400, {"error": {"code": "content_filter"}})
        else:
            text = "" if number % 30 == 1 else "Thanks. [END]"
            self.send(200, {"choices": [{"message": {"content": text}}]})


def test_trial_with_small_batches_finishes_and_counts_refusals(monkeypatch, tmp_path):
    with serving(FilteringHandler, monkeypatch) as server:
        overrides = {"partner.url": server.url, "partner.model": "m", "reward.kind": "repetition"}
        overrides |= {"train.batch_size": 2, "train.max_steps": 24, "loss.group": 2}
        outcome = raydialog.train(SMALL, overrides, tmp_path, data=ROWS[:60])
    failure_count = outcome.results.failed_scores.max()
    assert outcome.results.step.max() == 24 and 0 < failure_count < 24
    assert f"failed on {failure_count} training samples" in " ".join(outcome.summary.split())
