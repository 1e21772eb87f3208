import math

import numpy as np
import pytest
from scipy import stats

from raydialog.analysis.statistics import (
    crossed_test,
    estimate,
    holm,
    probability_higher,
    run_sign_flip_test,
    run_t_test,
)


def test_the_interval_is_student_s():
    # Mean 2, deviation 1, and t(0.975, 2) = 4.3027.
    found = estimate([1, 2, 3, math.nan])
    assert (found.mean, found.seeds) == (2, 3)
    assert found.margin == pytest.approx(4.3027 / math.sqrt(3), rel=1e-4)


def test_one_seed_has_no_interval_over_seeds():
    assert math.isnan(estimate([1]).margin)


def test_the_crossed_test_on_a_worked_example():
    # The seeds' means are 2 and 4, and the conversations' 1, 3 and 5. No residual is left, so the
    # variance is 2 / 2 + 4 / 3, and the two parts have 1 and 2 degrees of freedom.
    margin, p = run_t_test(np.array([[0.0, 2, 4], [2, 4, 6]]), np.full(3, 1 / 3))
    critical = (12.7062 * 1 + 4.3027 * 4 / 3) / (7 / 3)
    assert margin == pytest.approx(critical * math.sqrt(7 / 3), rel=1e-4)
    at_p = (stats.t.isf(p / 2, 1) + stats.t.isf(p / 2, 2) * 4 / 3) / math.sqrt(7 / 3)
    assert at_p == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize("count", [2, 3, 10])
def test_with_one_source_of_noise_it_is_scipy_s_paired_test(count):
    these, those = np.random.default_rng(count).normal(size=(2, count)).round(1)
    expected = pytest.approx(stats.ttest_rel(these, those).pvalue, rel=1e-4)
    assert run_t_test((these - those)[None], np.full(count, 1 / count))[1] == expected  # One seed.
    assert run_t_test((these - those)[:, None].repeat(5, axis=1), np.full(5, 0.2))[1] == expected
    share = stats.mannwhitneyu(these, those).statistic / count**2
    assert probability_higher(these, those) == pytest.approx(share)


def test_more_seeds_do_not_hide_the_luck_of_the_conversations():
    luck = np.random.default_rng(0).normal(size=100)
    one, fifty = (crossed_test(np.tile(luck, (seeds, 1)))[0].margin for seeds in (1, 50))
    assert fifty == pytest.approx(one)


def test_identical_runs_do_not_differ():
    assert crossed_test(np.zeros((3, 6)))[1] == 1


@pytest.mark.parametrize("seed", range(3))
def test_sign_flip_test_matches_scipy_permutation_test(seed):
    rng = np.random.default_rng(seed)
    values, shares = rng.normal(0.5, 1, 9), rng.dirichlet(np.full(9, 3))
    expected = stats.permutation_test([values * shares], np.sum, permutation_type="samples")
    assert run_sign_flip_test(values, shares)[1] == pytest.approx(expected.pvalue)


def test_interval_excludes_zero_exactly_if_p_is_significant():
    rng = np.random.default_rng(0)
    for _ in range(300):
        unit_count = int(rng.integers(6, 40))
        differences = rng.normal(0.5, 1, (rng.integers(1, 4), unit_count)).round()
        difference, p = crossed_test(differences, rng.integers(1, 5, unit_count).astype(float))
        assert (abs(difference.mean) > difference.margin + 1e-9) == (p <= 0.05)


@pytest.mark.parametrize("differences", [[1.0] * 5, [1.0] * 9 + [math.nan], [1.0] * 9 + [math.inf]])
def test_too_few_or_non_finite_differences_have_no_p(differences):
    difference, p = crossed_test(np.array([differences]))
    assert math.isnan(p) and math.isnan(difference.margin)


def test_zero_variance_is_not_certainty():
    difference, p = crossed_test(np.ones((1, 6)))
    assert p == 2 / 2**6
    assert difference.margin == pytest.approx(1 - stats.binomtest(6, 6).proportion_ci().low)


def test_few_changed_binary_scores_are_not_significant():
    # The t-test alone gives p = 0.02.
    assert crossed_test(np.array([[1.0] * 5 + [0] * 19]))[1] >= 2 / 2**5


def test_holm_steps_down_and_skips_missing_tests():
    # 3 x 0.01; 2 x 0.03; 1 x 0.04, raised to the 0.06 before it.
    adjusted = holm([0.04, math.nan, 0.01, 0.03])
    assert adjusted == pytest.approx([0.06, math.nan, 0.03, 0.06], nan_ok=True)
