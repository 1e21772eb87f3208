import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydialog.evaluation.conversations import by_conversation, overall
from raydialog.evaluation.scores import apply_common_minimum, summarise_scores

NAN = math.nan


def summarise(*scores):
    return summarise_scores({"reward": np.array(scores, float)})


def build_table(conversations, scores, **options):
    texts = [["a"]] * len(conversations)
    tokens, columns = np.ones(len(texts), int), {"reward": np.array(scores, float)}
    return by_conversation(np.array(conversations), tokens, columns, texts, texts, set(), **options)


def test_unscored_response_counts_as_the_lowest_score():
    assert summarise(1, 3, NAN, NAN) == {"reward": 1.5, "unscored/reward": 0.5, "min/reward": 1}


def test_rows_share_the_lowest_score_of_any_evaluation():
    released_row = {"reward": 7.0}
    rows = [summarise(NAN, NAN), summarise(5, NAN), summarise(1, 3), released_row]
    assert [row["reward"] for row in apply_common_minimum(rows)] == [1, (5 + 1) / 2, 2, 7]


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), min_size=1))
def test_losing_scores_never_raises_a_mean(responses):
    complete = [score for score, _ in responses]
    partial = [NAN if is_lost else score for score, is_lost in responses]
    rows = apply_common_minimum([summarise(*complete), summarise(*partial)])
    assert rows[1]["reward"] <= rows[0]["reward"] + 1e-9
    tables = [build_table(np.arange(len(responses)) // 3, scores) for scores in (complete, partial)]
    means = [overall(table, tables)["reward"] for table in tables]
    assert means == pytest.approx([row["reward"] for row in rows])


def test_conversation_row_has_its_scored_mean_and_statistics():
    table = build_table([0, 0, 0, 1], [2, NAN, 4, NAN])
    expected = {
        "reward": [3, NAN],
        "unscored/reward": [1 / 3, 1],
        "min/reward": [2, NAN],
        "max/reward": [4, NAN],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values)


def test_with_a_partner_each_opening_counts_once():
    table = build_table([0, 0, 0, 1], [1, 5], opening_indices=np.array([0, 3]))
    assert overall(table)["reward"] == 3
