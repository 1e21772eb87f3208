"""What a trial stores when its reward leaves responses unscored, or when it has no reward."""

import json

import numpy as np
import pytest

from raydialog.storage import Location
from raydialog.training.evaluator import Evaluator
from raydialog.training.trial_folder import read_test_scores
from tests.tiny import run_trial, tiny_settings, write_dialogues

REWARD_SOURCE = """
def count_words_with_w1(completions, **kwargs):
    replies = [completion[0]["content"].split() for completion in completions]
    return [len(words) if "w1" in words else None for words in replies]
"""


@pytest.fixture
def dialogues(tmp_path):
    return write_dialogues(tmp_path / "dialogues.jsonl", dialogues=600)


@pytest.fixture
def settings(dialogues, tmp_path):
    (source := tmp_path / "reward.py").write_text(REWARD_SOURCE)
    function = f"{source}:count_words_with_w1"
    return tiny_settings(
        dialogues,
        reward__kind="function",
        reward__function=function,
        train__max_steps=4,
        train__evaluate_every=2,
        train__select="sampled_reward",
        train__watch_collapse=False,
    )


def test_rows_tables_and_responses_record_unscored_responses(settings, tmp_path):
    trial = run_trial(settings, tmp_path / "trial")
    assert all(0 < row["unscored/sampled_reward"] < 1 for row in trial.rows)
    assert len({row["min/sampled_reward"] for row in trial.rows}) == 1
    for table in read_test_scores(Location.of(tmp_path / "trial")).values():
        is_unscored = table["unscored/sampled_reward"] == 1
        assert is_unscored.any()
        assert (np.isnan(table["sampled_reward"]) == is_unscored).all()

    def compute_expected(text):
        return len(text.split()) if "w1" in text.split() else None

    lines = list(map(json.loads, (tmp_path / "trial/responses.jsonl").read_text().splitlines()))
    for line in lines:
        assert line["reward"] == line["parts"]["function"] == compute_expected(line["response"])
        assert line["reference_reward"] == compute_expected(line["reference"])
        assert line["roles"][-1] == "user" and len(line["roles"]) == len(line["context"])
    reference_scores = [line["reference_reward"] for line in lines if line["reference_reward"]]
    assert trial.rows[-1]["reference_reward"] == pytest.approx(np.mean(reference_scores))


@pytest.mark.parametrize("survivor_score", [2.0, 3.0])
def test_model_is_not_chosen_for_its_few_scored_responses(
    settings, tmp_path, monkeypatch, survivor_score
):
    """The first evaluation has one scored response, and the second has four."""
    evaluations = iter([[survivor_score, np.nan, np.nan, np.nan], [2.0, 2.0, 2.0, survivor_score]])
    last_scores = np.ones(4)

    def compute_scores(self, policy, split, pairs, measurement):
        scores = next(evaluations) if split == "valid" else last_scores
        return dict.fromkeys(["reward", "sampled_reward"], np.resize(scores, len(pairs)))

    monkeypatch.setattr(Evaluator, "_compute_scores", compute_scores)
    train = settings.train.model_copy(update={"evaluate_pairs": 4})
    trial = run_trial(settings.model_copy(update={"train": train}), tmp_path / "trial")
    assert [row["best"] for row in trial.rows] == [False, True]


@pytest.mark.parametrize("test_pairs", [None, 3])
def test_validation_limit_does_not_limit_the_test_split(dialogues, tmp_path, test_pairs):
    limits = {"train__evaluate_pairs": 2, "train__test_pairs": test_pairs}
    settings = tiny_settings(dialogues, train__max_steps=1, **limits)
    trial = run_trial(settings, tmp_path)
    expected = test_pairs or len(trial._task.test_pairs)
    assert expected > 2
    for table in read_test_scores(Location.of(tmp_path)).values():
        assert table["pairs"].sum() == expected
