import math
import statistics
from types import SimpleNamespace

import pytest
from ray import tune

from raydialog.distributed.searchers import Asha, OptunaRounds, random_points
from raydialog.distributed.trainable import score_of

LINE = {"x": tune.uniform(0, 10)}


def search(domains, draws, earlier=None, backwards=False, score=lambda x: -((x - 7) ** 2)):
    """The points that Optuna tries, as Tune would drive it."""
    searcher = OptunaRounds(earlier or random_points(domains, 4), dict, domains)
    tried, running = [], []
    while len(tried) < draws:
        point = searcher.suggest(str(len(tried)))
        if point == searcher.FINISHED:
            break
        if point is None:
            number = running.pop(-1 if backwards else 0)
            searcher.on_trial_complete(str(number), {"score": score(tried[number]["x"])})
        else:
            running.append(len(tried))
            tried.append(point)
    return tried


def test_optuna_closes_in_on_the_best():
    tried = [abs(point["x"] - 7) for point in search(LINE, 40)]
    # Uniform draws on 0..10 have a median distance from 7 of 2.5.
    assert statistics.median(tried[20:]) < 1.25


def test_optunas_choices_depend_on_neither_timing_nor_resuming():
    whole = search(LINE, 18)
    assert search(LINE, 18, backwards=True) == whole
    for stopped_at in (4, 6, 12):
        assert search(LINE, 18, earlier=whole[:stopped_at]) == whole


def test_optuna_tries_each_setting_of_a_small_space_once_even_if_some_fail():
    domains = {"x": tune.choice([0, 1, 2, 3, 4, 5])}
    tried = search(domains, 20, score=lambda x: x if x % 2 else math.nan)
    assert sorted(point["x"] for point in tried) == [0, 1, 2, 3, 4, 5]


def test_a_setting_is_judged_by_the_mean_of_its_seeds_and_not_the_luckiest():
    def history(*nlls):
        return [{"nll": nll, "collapsed": nll == 0} for nll in nlls]

    # The best of each is 1 and 5, as the 0 has collapsed; lower is better.
    assert score_of([history(2, 1), history(5, 0)], "nll") == -3
    assert math.isnan(score_of([history(2, 1), []], "nll"))


@pytest.mark.parametrize(
    ("alpha", "score", "catching_up", "decision"),
    [
        (1, 3.0, False, "CONTINUE"),
        (1, 1.0, False, "STOP"),
        (1, math.nan, False, "STOP"),
        (0, 1.0, False, "CONTINUE"),
        (1, 1.0, True, "CONTINUE"),
    ],
)
def test_asha_spares_controls_and_what_it_let_pass_before(alpha, score, catching_up, decision):
    asha = Asha()

    def judged(name, score, **more):
        trial = SimpleNamespace(trial_id=name, config={"settings": {"loss.alpha": alpha}})
        asha.on_trial_add(None, trial)
        result = {"trained_evaluations": 1, "score": score, **more}
        return asha.on_trial_result(None, trial, result)

    judged("first", 2.0)
    assert judged("second", score, catching_up=catching_up) == decision
