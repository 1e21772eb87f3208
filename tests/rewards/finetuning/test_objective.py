import math
import random

import pytest
import torch

from raydialog.data.example import Dialogue, Message
from raydialog.rewards.feedback.reading import Feedback
from raydialog.rewards.finetuning import objective
from raydialog.rewards.finetuning.objective import Target


def rating(context, reply, value, file="file"):
    turns = Message("user", context), Message("assistant", reply)
    return Feedback(file, (Dialogue(turns, (1,)),), value)


def test_the_loss_of_a_rating_a_preference_and_a_contrast():
    a, b, c = sequences = [(1,), (2,), (3,)]
    step = [
        Target("rating", (a,), 0.5),
        Target("preference", (a, b)),
        Target("contrast", (b, c), 1),
    ]
    scores = torch.tensor([2.0, 1.0, 0.75])
    rated = (2 - 0.5) ** 2
    preferred = math.log(1 + math.exp(1 - 2)) + objective.CENTRING * (2 + 1) ** 2
    expected = (rated + preferred) / 2 + objective.CONTRAST_WEIGHT * (1 - (1 - 0.75))
    assert objective.loss(scores, sequences, step, step).item() == pytest.approx(expected)
    parts = (objective.loss(scores, sequences, [target], step).item() for target in step)
    assert sum(parts) == pytest.approx(expected)


def test_each_file_is_put_on_one_scale():
    values = [("kind", 4), ("kind", 5), ("harsh", 0), ("harsh", 60)]
    rows = objective.standardised([rating("Q", "A", value, file) for file, value in values])
    assert [row.rating for row in rows] == [-1, 1, -1, 1]


def test_an_epoch_has_every_row_once_and_corrupts_only_good_replies():
    rows = [rating(f"Q{n % 30}", f"this is reply {n}", n / 30 - 1) for n in range(60)]
    rows += [rating("Many", f"bad {n}", -2 - n) for n in range(30)]

    def tokenize(reply):
        return tuple(turn.content for turn in reply.turns)

    steps = objective.epoch(objective.by_context(rows), tokenize, 4, True, random.Random(0))
    groups = [group for step in steps for group in step]
    targets = [target for group in groups for target in group.targets]
    assert sorted(t.value for t in targets if t.kind == "rating") == sorted(r.rating for r in rows)
    assert max(len(group.sequences) for group in groups) == objective.MOST_REPLIES
    reals = {target.sequences[0] for target in targets if target.kind == "contrast"}
    assert reals and reals <= {tokenize(row.replies[0]) for row in rows[30:60]}


def test_nonsense_must_lose_by_more_than_a_reply_to_another_context():
    rows = [rating(f"Question {n}", f"this is reply {n}", 1) for n in range(200)]
    tokenize = lambda reply: tuple(turn.content for turn in reply.turns)  # noqa: E731
    steps = objective.epoch(objective.by_context(rows), tokenize, 4, True, random.Random(0))
    targets = (target for step in steps for group in step for target in group.targets)
    margins = {t.sequences[1][-1]: t.value for t in targets if t.kind == "contrast"}
    fluent = {row.replies[0].turns[-1].content for row in rows}
    salads = [text for text in margins if "question" in text and "reply" in text]
    assert {margins[text] for text in fluent & margins.keys()} == {1}
    assert {margins[text] for text in salads} == {3}
