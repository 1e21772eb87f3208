import math

import numpy as np
import pytest
from scipy import stats

from raydialog.rewards.feedback.agreement import HeldOut, accuracy, correlation


def test_accuracy_counts_a_tie_as_half():
    chosen, rejected = np.array([2.0, 2, 1, 1]), np.array([1.0, 1, 1, 2])
    found = accuracy("f", "p", chosen, rejected, np.arange(4))
    # With a row to a conversation, the jackknife gives Student's interval.
    assert found.value == 0.625
    assert found.margin == pytest.approx(stats.t.ppf(0.975, 3) * stats.sem([1, 1, 0.5, 0]))


def test_a_correlations_margin_is_that_of_leaving_out_each_conversation():
    chance = np.random.default_rng(0)
    scores, noise = chance.normal(size=(2, 40))
    ratings, conversations = scores + noise, chance.permutation(np.arange(40) % 7) * 3
    rests = (conversations != each for each in set(conversations))
    values = [stats.pearsonr(scores[rest], ratings[rest]).statistic for rest in rests]
    found = correlation("f", "p", scores, ratings, conversations)
    assert found.value == pytest.approx(stats.pearsonr(scores, ratings).statistic)
    assert found.margin == pytest.approx(stats.t.ppf(0.975, 6) * math.sqrt(6 * np.var(values)))


def test_files_count_equally_in_the_mean_and_a_constant_has_no_correlation():
    def of(file, *chosen):
        return accuracy(file, "p", np.array(chosen), np.zeros(len(chosen)), np.arange(len(chosen)))

    flat = correlation("c", "p", np.ones(3), np.arange(3.0), np.arange(3))
    found = HeldOut([of("a", 1, -1), of("b", 1, 1, 1, 1), flat], {}).as_plain_data()
    assert [(mean["value"], mean["rows"]) for mean in found["means"]] == [(0.75, 6)]
    assert found["files"][2]["value"] is None
