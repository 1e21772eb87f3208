import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydialog.rewards.vectors.semantic import SemanticReward
from tests.tiny import asked

COUNTS = {"east": 2, "north": 1, "home": 1, "lost": 5}
TABLE = np.array([[7, 1], [1, 9], [1, 1], [0, 0]], np.float32)
REWARD = SemanticReward(COUNTS, TABLE)
texts = st.lists(st.sampled_from([*COUNTS, "other"]), max_size=8).map(" ".join)


def score(reference, response):
    return REWARD(*asked([[]], [reference], [response]))[0]


def test_the_reward_is_minus_the_distance_between_means():
    # mean of (7, 1) and (1, 9) is (4, 5), which is 5 from (1, 1)
    assert score("home", "East north") == -5


def test_an_unknown_word_adds_nothing_to_a_mean():
    assert score("home other", "east lost north other") == -5


def test_a_reference_with_no_known_word_stands_for_the_average_word():
    # (2 * (7, 1) + (1, 9) + (1, 1)) / 4 = (4, 3)
    assert score("lost", "east") == pytest.approx(-np.hypot(3, 2))


@given(texts, texts, st.sampled_from(["", " ", "lost other"]))
def test_no_response_scores_below_one_with_no_known_word(reference, response, silence):
    assert score(reference, silence) <= score(reference, response)
    assert score(reference, silence) < min(score(reference, w) for w in ["east", "north", "home"])


def test_a_score_is_the_same_bits_alone_and_in_a_batch():
    random = np.random.default_rng(0)
    counts = {f"w{'x' * n}": 1 for n in range(50)}
    table = random.normal(size=(50, 768)).astype(np.float32)
    reward = SemanticReward(counts, table)
    said = [" ".join(random.choice(list(counts), n)) for n in range(30)]
    alone = [reward(*asked([[]], [a], [b]))[0] for a, b in zip(said, said[::-1], strict=True)]
    assert reward(*asked([[]] * 30, said, said[::-1])).tolist() == alone
