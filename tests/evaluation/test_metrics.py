import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydialog.errors import InputError
from raydialog.evaluation.metrics import bigrams, direction, text_metrics


def split(*texts):
    return [text.split() for text in texts]


def test_diversity_counts_ngrams_over_the_whole_set():
    responses = split("a b b", "a b b", "c a b d")
    metrics = text_metrics(responses, responses, seen_bigrams={("a", "b"), ("x", "y")})
    assert metrics["distinct1"] == 4 / 10
    # ab bb | ab bb | ca ab bd: seven bigrams, four distinct, of which only ab was seen.
    assert metrics["distinct2"] == 4 / 7
    assert metrics["unseen_bigrams"] == 3 / 4
    assert metrics["word_repeats"] == 2 / 7
    assert metrics["length"] == 10 / 3
    assert metrics["distinct_responses"] == 2 / 3


def test_bleu2_is_the_mean_of_clipped_sentence_scores_with_a_brevity_penalty():
    responses = split("a b a b", "a b", "b a")
    references = split("a b c", "a b c d", "a b")
    # Clipped to 2/4 words and 1/3 bigrams; exact but half as long; no shared bigram.
    expected = [math.sqrt(2 / 4 * 1 / 3), math.exp(1 - 4 / 2), 0]
    assert text_metrics(responses, references)["bleu2"] == pytest.approx(100 * sum(expected) / 3)


def test_bleu_takes_the_response_as_the_hypothesis():
    # Every n-gram matches, so only the brevity penalty is left.
    metrics = text_metrics(split("a b c d"), split("a b c d e f"))
    assert metrics["bleu"] == pytest.approx(100 * math.exp(1 - 6 / 4))


def test_empty_responses_score_nothing():
    metrics = text_metrics([[], []], split("a b", "c"), seen_bigrams=set())
    assert metrics.pop("distinct_responses") == 1 / 2
    assert set(metrics.values()) == {0}


def test_unseen_bigrams_is_unknown_without_the_training_replies():
    assert math.isnan(text_metrics(split("a b"), split("a b"))["unseen_bigrams"])


def test_bigrams_never_cross_replies():
    assert bigrams(split("a b", "c", "d e")) == {("a", "b"), ("d", "e")}


replies = st.lists(st.sampled_from("abc"), max_size=6)


@given(st.lists(st.tuples(replies, replies), min_size=1, max_size=6))
def test_the_order_of_rows_is_irrelevant(rows):
    forward = text_metrics(*zip(*rows, strict=True), set())
    assert forward == pytest.approx(text_metrics(*zip(*rows[::-1], strict=True), set()))


def test_each_metric_has_its_own_way_up():
    assert [direction(name) for name in ("nll", "bleu2", "reward/adem")] == [-1, 1, 1]


def test_length_has_no_direction():
    with pytest.raises(InputError, match="can't rank by 'length'"):
        direction("length")
