from itertools import product
from math import log

import pytest

from raydialog.rewards.lexical import (
    Diversity,
    LexicalReward,
    Specificity,
    length,
    overlap,
    repetition,
)
from tests.tiny import asked


def score(rule, reference, *responses):
    return LexicalReward(rule)(
        *asked([[]] * len(responses), [reference] * len(responses), responses)
    )


def test_overlap_counts_a_word_as_often_as_the_reference_has_it():
    # 2 * 2 shared / (4 + 2);  2 * 1 / (4 + 4)
    assert score(overlap, "a room for two", "Two room", "two two two two", "") == [2 / 3, 0.25, 0]


def test_length_is_a_ratio_to_the_reference_or_a_target():
    assert score(length, "a b", "a", "x y", "a b c d", "") == [0.5, 1, 0.5, 0]
    assert length(["a"], ["a"], target=4) == 0.25


def test_repetition_counts_stutters_and_loops():
    # a-b, b-a, then both again: 2 of 4 repeat
    assert score(repetition, "", "a b c", "a b a b a", "a a", "a", "") == [0, -0.5, -1, 0, -1]


def test_diversity_pays_for_rare_words_but_not_for_repeats_or_gibberish():
    # of 100 words, rarity is 1 - log(count) / log(100): 1 for a count of 1, 1/2 for 10
    rule = Diversity({"the": 89, "sea": 10, "fjord": 1})
    scores = score(rule, "", "sea fjord", "fjord fjord", "xq fjord", "")
    assert scores == pytest.approx([0.75, 0.5, 0.5, 0])


def test_overlap_can_count_runs_of_words():
    # a-b and b-c of the reference's 3 bigrams, among the response's 4
    assert overlap([*"abcd"], [*"abcab"], order=2) == 2 * 2 / (3 + 4)
    assert overlap(["a"], ["a"], order=2) == 0


def test_specificity_pays_for_rare_phrases_and_charges_for_stock_ones_and_loops():
    # start-ok is seen 5 times, start-a and a-fjord once each; 3 is added to each count
    rule = Specificity([["ok"]] * 5 + [["a", "fjord"]], max_length=6)
    mean = (5 * log(8) + 2 * log(4)) / 7
    stock, rare = mean - log(8), mean - log(4)
    scores = score(rule, "two words", "ok", "a fjord", "xq zq", "a fjord a fjord", "")
    assert scores == pytest.approx([stock / 2, 2 * rare / 2, 0, (2 * rare + stock) / 2, 3 * stock])
    assert 5 * scores[0] + scores[1] == pytest.approx(0)


def test_specificity_scores_no_response_below_an_empty_one():
    rule = Specificity([["ok", "ok"]] * 5 + [["a", "fjord"]], max_length=4)
    responses = [r for count in range(1, 5) for r in product(["ok", "a", "xq"], repeat=count)]
    for reference in (["one"], ["word"] * 20):
        assert rule(reference, []) <= min(rule(reference, response) for response in responses) < 0
