from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import raydialog
from raydialog import InputError
from raydialog.config.data import DataSettings
from raydialog.config.rewards import CallableSettings
from raydialog.data.prepare import prepare
from raydialog.rewards import failures
from raydialog.rewards.build import build_reward
from raydialog.rewards.reward import WeightedRewards
from tests.test_api import ROWS, SMALL, right
from tests.tiny import asked

REPLIES = [str(number) for number in range(20)]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(failures, "PAUSES", (0, 0))


def scores(fails):
    def picky(examples, responses):
        if fails(responses):
            raise InputError(f"no: {responses[0]}")
        return list(map(float, responses))

    reward = WeightedRewards(("picky", "one"), (1, 1), (picky, lambda e, r: [1] * len(r)))
    return reward.score(*asked([["a"]] * 20, ["b"] * 20, REPLIES))


def test_a_passing_failure_costs_nothing():
    calls = iter([True, True, False])
    assert scores(lambda _: next(calls)).total.tolist() == list(range(1, 21))


def test_the_replies_that_a_reward_fails_on_get_no_score_from_any_part():
    found = scores(lambda responses: {"3", "17"} & set(responses))
    assert (
        np.flatnonzero(found.failed).tolist() == np.flatnonzero(~found.scored).tolist() == [3, 17]
    )
    assert found.total[2:5].tolist() == [3, 0, 5]


def test_a_reward_that_fails_on_many_is_broken():
    with pytest.raises(InputError, match="no: 0"):
        scores(lambda responses: {"0", "4", "8", "12", "16"} & set(responses))


@pytest.mark.parametrize("response_count", [2, 4, 8])
def test_small_batch_tolerates_failures_unless_all_responses_fail(response_count):
    def score_nonzero(examples, responses):
        if "0" in responses:
            raise InputError("zero")
        return list(map(float, responses))

    reward = WeightedRewards(("nonzero",), (1,), (score_nonzero,))
    examples, responses = asked([["a"]] * response_count, "b" * 8, REPLIES[:response_count])
    assert np.flatnonzero(reward.score(examples, responses).failed).tolist() == [0]
    with pytest.raises(InputError, match="zero"):
        reward.score(examples, ["0"] * response_count)


@pytest.fixture
def slow_clock(monkeypatch):
    """Each reading is 100 seconds after the last, as if every call had timed out."""
    monkeypatch.setattr(failures, "time", SimpleNamespace(monotonic=count(step=100).__next__))


@pytest.mark.parametrize("failing_responses", [{"0"}, {"0", "19"}, {"0", "1", "7", "9"}])
def test_few_slow_failures_do_not_stop_scoring(slow_clock, failing_responses):
    result = scores(lambda responses: failing_responses & set(responses))
    assert set(map(str, np.flatnonzero(result.failed))) == failing_responses


def test_reward_that_always_times_out_is_not_bisected_to_the_end(slow_clock):
    calls = []
    with pytest.raises(InputError, match="no: 0"):
        scores(lambda responses: calls.append(responses) or True)
    assert len(calls) == 3 + 2 + 2


def test_outage_during_bisection_is_attributed_to_no_response():
    call_numbers = count(1)

    def score_after_outage(examples, responses):
        if next(call_numbers) <= 3 + 2 + 2:
            raise InputError("unavailable")
        return list(map(float, responses))

    reward = WeightedRewards(("remote",), (1,), (score_after_outage,))
    result = reward.score(*asked([["a"]] * 4, "bbbb", REPLIES[:4]))
    assert result.total.tolist() == [0, 1, 2, 3] and result.scored.all()


def test_one_failure_among_the_first_tries_does_not_keep_a_run_from_starting(dialogues):
    corpus, seen = prepare(DataSettings(path=str(dialogues))), []

    def picky(contexts, references, responses):
        seen.extend(responses)
        assert seen[0] not in responses
        return [1] * len(responses)

    build_reward(CallableSettings(), corpus, {"callable": picky})
    assert len(set(seen)) == 3


def test_a_run_goes_on_and_counts_what_was_left_out(tmp_path):
    def picky(prompts, completions, answer):
        assert not any(prompt.endswith("5") and len(prompt) > 16 for prompt in prompts)
        return right(completions, answer)

    given = {"train.batch_size": 80, "train.max_steps": 2}
    given |= {"reward.parts.picky.on_error": "skip"}
    outcome = raydialog.train(SMALL, given, tmp_path, data=ROWS, rewards=picky)
    (failed,), (scored,) = outcome.results.failed_scores, outcome.results.scored
    assert failed and scored == pytest.approx(
        1 - failed / (4 * outcome.results.train_pairs[0]), 1e-3
    )
    assert f"failed on {failed} training samples" in outcome.summary


def test_the_verdict_says_when_the_reward_rose_and_a_check_fell(tmp_path):
    def has(word):
        return lambda completions: [text == word for text in completions]

    short = {"data.max_response": 1, "train.max_steps": 1}
    start = raydialog.train(SMALL, short, tmp_path / "start", data=ROWS, rewards=has("w9"))
    checks = {"checks.others.function": lambda completions: [text != "w1" for text in completions]}
    checks |= {"checks.same.function": has("w1"), "checks.flat.function": has("w9")}
    given = short | checks | {"train.max_steps": 30, "train.start_from": start.best_model}
    outcome = raydialog.train(SMALL, given, tmp_path / "out", data=ROWS, rewards=has("w1"))
    said = " ".join(outcome.summary.split())
    assert "The reward rose, but the check others fell" in said and "check same rose" in said
    assert "The check flat did not clearly change" in said
    assert outcome.results["check/same"].tolist() == outcome.results.sampled_reward.tolist()
