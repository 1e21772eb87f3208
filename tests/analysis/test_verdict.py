import numpy as np
import pytest

from benchmarks.report import NOISE
from benchmarks.verdict import CASES, NOISE_REWARD, REAL_REWARD, measure_rates, real_verdicts
from raydialog.analysis.summary import as_plain_data
from raydialog.analysis.verdict import analyse


def gain(verdict):
    return verdict.between(verdict.best, verdict.controls[verdict.best])[verdict.metric]


QUICK_CELLS = [
    ("Frozen control, greedy", 1),
    ("Seeds differ much", 3),
    ("Two settings and no control", 3),
    ("One of 31 has 40% of the pairs", 1),
    ("Binary, 50%, 10 conversations", 1),
    ("Binary, 10%, 24 conversations", 10),
    ("Unscored: the model's lowest 30%", 1),
    ("Unscored: the baseline's highest 30%", 1),
]


@pytest.mark.parametrize(("case", "seed_count"), QUICK_CELLS)
def test_false_win_rate_holds_with_checkpoint_selection(case, seed_count):
    run_count = 150 if seed_count == 10 else 400
    assert measure_rates(CASES[case], seed_count, 0, run_count).win <= 0.035


@pytest.mark.slow
@pytest.mark.parametrize(("seed_count", "max_rate"), [(2, 0.05), (3, 0.035), (10, 0.035)])
@pytest.mark.parametrize("case", list(CASES)[:7])
def test_false_win_rate_holds_for_each_sweep_design(case, seed_count, max_rate):
    assert measure_rates(CASES[case], seed_count, 0, 600).win <= max_rate


@pytest.mark.parametrize("seed_count", [1, 3])
def test_true_gain_is_found_on_24_conversations(seed_count):
    assert measure_rates(CASES["24 conversations of 2 to 8 pairs"], seed_count, 1.5, 30).win >= 0.9


@pytest.mark.parametrize("alphas", [[0, 0.01, 0.1, 1, 10, 100], [0.01, 0.1, 1, 10, 100]])
def test_a_large_gain_is_found_with_or_without_a_control(simulated, alphas):
    grid, rng = {"loss.alpha": alphas, "seed": range(5)}, np.random.default_rng(0)
    for _ in range(20):
        out = simulated(grid, lambda values: 10 * NOISE * (values["loss.alpha"] == 0.1), rng=rng)
        assert analyse([out]).verdicts[0].winner.label == "α = 0.1"


def test_pairing_finds_a_gain_that_is_small_beside_the_spread_of_seeds(sweep_of):
    (verdict,) = analyse([sweep_of({0: [2, 3, 4], 1: [1.9, 2.89, 3.91]})]).verdicts
    assert verdict.winner.label == "α = 1"
    assert gain(verdict).difference.mean == pytest.approx(-0.1)
    assert gain(verdict).improvement == pytest.approx(6 / 9)


def test_the_best_setting_pays_for_the_others_that_were_tried(sweep_of):
    # Differences of 0.1, 0.08 and 0.12 give t = 8.66 and p = 0.013.
    pair = {0: [2, 2, 2], 1: [1.9, 1.92, 1.88]}
    assert analyse([sweep_of(pair)]).verdicts[0].winner
    (verdict,) = analyse([sweep_of(pair | {a: [2.1, 1.9, 2] for a in (2, 3, 4)})]).verdicts
    assert gain(verdict).corrected_p == pytest.approx(4 * 0.01307, rel=1e-3)
    assert verdict.winner is None


def test_one_seed_wins_nothing(sweep_of):
    assert analyse([sweep_of({0: [9], 1: [1]})]).verdicts[0].winner is None


def test_a_control_that_was_stopped_early_is_no_rival(sweep_of):
    stopped = [{"nll": nll, "status": "stopped"} for nll in (9, 9.1, 9.2)]
    assert analyse([sweep_of({0: stopped, 1: [1, 1.1, 1.3]})]).verdicts[0].winner is None


def test_each_setting_meets_the_control_that_shares_its_other_values(simulated):
    grid = {"loss.alpha": [0, 1], "dropout": [0, 0.5], "seed": range(5)}
    (verdict,) = analyse([simulated(grid, lambda values: values["dropout"])]).verdicts
    assert {(c.setting.label, c.rival.label) for c in verdict.comparisons if c.family} == {
        ("α = 1, dropout = 0", "α = 0, dropout = 0"),
        ("α = 1, dropout = 0.5", "α = 0, dropout = 0.5"),
    }


def test_a_sweep_borrows_the_control_of_another_on_the_same_data_only(sweep_of):
    plain = sweep_of({0: [2, 3, 4]}, "plain", fingerprints={"data": "x"})
    tuned = sweep_of({1: [1, 2.1, 3]}, "tuned", fingerprints={"data": "x"})
    assert analyse([plain, tuned]).verdicts[0].winner.label == "α = 1 in tuned"
    elsewhere = sweep_of({1: [1, 2.1, 3]}, "elsewhere", fingerprints={"data": "y"})
    assert [verdict.winner for verdict in analyse([plain, elsewhere]).verdicts] == [None, None]


def test_rewards_on_different_scales_are_not_compared(sweep_of):
    outs = [
        sweep_of({alpha: [{"nll": 2, "reward": alpha}] * 2}, name, settings={"reward": {"v": name}})
        for alpha, name in enumerate(["bert", "glove"])
    ]
    assert [c.metric for c in analyse(outs).verdicts[0].comparisons] == ["nll"]


@pytest.mark.parametrize(
    ("key", "values", "by"),
    [
        ("reward.weight", [1, 10], "reward"),
        ("data.vocabulary", [8, 300], "nll"),
        ("sampling.temperature", [0.5, 1], "sampled_reward"),
    ],
)
def test_a_metric_on_different_scales_has_no_winner(simulated, key, values, by):
    out = simulated({key: values, "seed": range(5)}, lambda chosen: chosen[key] == values[0])
    verdict = as_plain_data(analyse([out], by))
    assert verdict["winner"] is None and not verdict["comparisons"]
    assert "not on one scale" in " ".join(verdict["notes"])
    assert analyse([out], "bleu2").verdicts[0].comparisons


@pytest.mark.slow
def test_in_real_sweeps_a_real_reward_wins_and_noise_does_not(tmp_path):
    (real,) = real_verdicts(tmp_path, "question", REAL_REWARD, [3])
    assert real.winner.values["loss.alpha"] == 1
    (null,) = real_verdicts(tmp_path, "salt_0", NOISE_REWARD.format(salt=0), [3])
    assert null.winner is None
