import re
import shutil

import pytest

from raydialog.analysis.summary import as_plain_data, summary
from raydialog.analysis.verdict import analyse

CLEAR = {0: [3, 3.1, 3.2], 0.1: [2.1, 2.0, 2.2], 1: [1.5, 4, 4]}
FAILED = {"status": "failed", "error": "out of memory"}


def said(*outs, by=None):
    return " ".join(summary(analyse(outs, by)).split())


def seeds(count=3, **means):
    return [{key: mean + n * mean / 100 for key, mean in means.items()} for n in range(count)]


def test_the_summary_names_the_winner_its_size_and_its_model(sweep_of):
    out = sweep_of(CLEAR, synthetic=True)
    text = said(out)
    # Deviation 0.1, so the interval is 4.303 x 0.1 / sqrt(3).
    assert "* 0.1 3 10 2.100 ± 0.248" in text
    assert "α = 0.1 beats its control on NLL" in text and "NLL -1.000 ± 0.248" in text
    assert "synthetic" in text and "seed 1's, from step 10 of 10" in text
    assert text.endswith(f"Best model: {out / 'a0.1-s1' / 'model'}")


def test_validation_chooses_and_only_the_test_split_judges(sweep_of):
    lucky = [{"nll": 2, "test": {"nll": 3 + n / 10}} for n in (-1, 0, 1)]
    verdict = as_plain_data(analyse([sweep_of({0: [3, 3, 3], 1: lucky})]))
    assert verdict["best"] == {"label": "α = 1", "values": {"loss.alpha": 1}}
    assert verdict["winner"] is None
    assert [test["verdict"] for test in verdict["comparisons"]] == ["within noise"]


def test_the_answer_leads_with_the_reward_and_then_its_price(sweep_of):
    control = seeds(nll=2, distinct2=0.1, sampled_reward=1, bleu2=5)
    out = sweep_of({0: control, 1: seeds(nll=4, distinct2=0.5, sampled_reward=2, bleu2=5)})
    assert as_plain_data(analyse([out]))["answer"][:4] == [
        "With α = 1, the reward rose: sampled reward +1.010 ± 0.025 against its control, "
        "on the test split.",
        "What that cost: NLL +2.020 ± 0.050.",
        "Clearly better: distinct-2 +0.404 ± 0.010.",
        "No clear change: BLEU-2 +0.00 ± 0.00.",
    ]
    assert "No winner: the best NLL on validation is a control's" in said(out)


def test_one_seed_gives_no_verdict_between_settings(sweep_of):
    text = said(sweep_of({0: [3], 1: [2]}))
    assert "No verdict: with one seed" in text and "±" not in text and "noise" not in text


@pytest.mark.parametrize("missing", [FAILED, {"nll": 2.6, "status": "running"}])
@pytest.mark.parametrize("thin", [0, 0.1])
def test_a_setting_that_is_not_ranked_gives_no_false_headline(sweep_of, missing, thin):
    trials = {0: seeds(5, nll=2.6), 0.1: seeds(5, nll=3.2)}
    trials[thin][2:] = [missing] * 3
    verdict = as_plain_data(analyse([sweep_of(trials)]))
    assert verdict["answer"][0].startswith("No verdict")
    assert verdict["winner"] is None and not verdict["comparisons"]


def test_a_pair_has_one_verdict_and_each_searched_key_its_effect(simulated):
    grid = {"policy.vectors": [None, "bert"], "loss.alpha": [0, 0.1], "seed": range(5)}
    out = simulated(grid, lambda v: 0.49 * bool(v["policy.vectors"]) - v["loss.alpha"])
    verdict = as_plain_data(analyse([out]))
    pairs = [
        (frozenset([test["setting"]["label"], test["rival"]["label"]]), test["metric"])
        for test in verdict["comparisons"]
    ]
    assert len(set(pairs)) == len(pairs)
    assert verdict["best"]["values"] == {"policy.vectors": "bert", "loss.alpha": 0}
    (effect,) = (each for each in verdict["answer"] if "Changing only policy.vectors" in each)
    assert re.search(r"NLL -0\.[45]\d+ ± .*, clearly better", effect)


def test_a_search_without_the_reward_has_no_talk_of_a_control(simulated):
    grid = {"train.learning_rate": [0.1, 0.2], "seed": range(5)}
    text = said(simulated(grid, lambda v: 5 * v["train.learning_rate"], {"loss": {"alpha": 0}}))
    assert "control" not in text
    assert "train.learning_rate = 0.2 beats the other settings on NLL" in text


def test_a_small_difference_is_not_shown_as_zero(sweep_of):
    out = sweep_of({0: seeds(nll=2, distinct2=0.01), 1: seeds(nll=2, distinct2=0.0104)})
    assert "distinct-2 +0.000404 ± 0.000010" in said(out, by="distinct2")


def test_failures_and_collapses_are_told_and_offer_no_model(sweep_of):
    failed = {"status": "failed", "error": "loss is \x1b[31mNaN"}
    out = sweep_of({1: [failed, {"nll": 2, "collapsed": True}, {"status": "waiting"}]})
    text = said(out)
    assert r"Failed: a1-s0: loss is \x1b[31mNaN" in text
    assert "collapsed under α = 1 (1 of 3 seeds, from epoch 1)" in text
    assert "Provisional" in text and "Best model" not in text


@pytest.mark.parametrize("harm", ["delete", "zero", "swap"])
def test_a_model_that_is_not_the_one_measured_is_never_named(sweep_of, harm):
    out = sweep_of({1: [2, 3]})
    best, other = out / "a1-s0" / "model", out / "a1-s1" / "model"
    if harm == "delete":
        best.delete()
    elif harm == "zero":
        (best / "model.safetensors").write(bytes(64))
    else:
        shutil.copytree(other.path, best.path, dirs_exist_ok=True)
    assert said(out).endswith(f"Best model: {other}")
    assert "missing, damaged or not the one that was measured" in said(out)


@pytest.mark.parametrize(
    ("sample", "score", "wait", "samplers", "lag", "advice"),
    [
        # Two rounds of 90 + 10 + 60 are under way at once, so 100 seconds become 80.
        (90, 10, 40, 1, 1, "actors.samplers=2 could save about 20%"),
        # Scoring is halved to 49, which is still the slowest stage.
        (4, 98, 90, 1, 2, "actors.scorers=2 could save about 51%"),
        (90, 60, 40, 2, 2, "actors.scorers=2"),
        (150, 10, 40, 2, 1, "actors.samplers=3 with train.lag=2"),
        (50, 10, 2, 1, 1, "The learner is the limit"),
        (30, 10, 40, 1, 0, "Given a free core, train.lag=1 could save"),
        (30, 10, 0, 0, 0, "actors.samplers=1"),
        (0, 0, 0, 1, 1, "Nothing was sampled"),
    ],
)
def test_the_advice_names_the_slow_actor(sweep_of, sample, score, wait, samplers, lag, advice):
    times = {"train": 100, "sample": sample, "score": score, "wait": wait, "learn": 100 - wait}
    trial = {"nll": 2} | {f"{stage}_seconds": spent for stage, spent in times.items()}
    settings = {"actors": {"samplers": samplers, "scorers": 1}, "train": {"lag": lag}}
    assert advice in said(sweep_of({1: [trial]}, settings=settings))


@pytest.mark.parametrize(
    ("score", "advice"), [(1, "own work is the limit"), (20, "train.lag=1 could save about 20%")]
)
def test_a_lag_is_not_said_to_hide_a_pretrained_model_s_sampling(sweep_of, score, advice):
    times = {"train": 100, "sample": 50, "score": score, "wait": 50 + score, "learn": 50 - score}
    trial = {"nll": 2} | {f"{stage}_seconds": spent for stage, spent in times.items()}
    settings = {"policy": {"model": "m"}, "train": {"lag": 0}}
    assert advice in said(sweep_of({1: [trial]}, settings=settings))


def test_a_slow_model_s_pace_is_not_shown_as_zero(sweep_of):
    trial = {"nll": 2, "train_seconds": 200, "train_pairs": 4}
    assert "at 0.02 pairs a second" in said(sweep_of({1: [trial]}))


def test_a_borrowed_control_that_differs_in_more_than_alpha_is_pointed_out(sweep_of):
    plain = sweep_of({0: [3, 3.1]}, "plain", settings={"policy": {"dropout": 0}})
    tuned = sweep_of({1: [2, 2.1]}, "tuned", settings={"policy": {"dropout": 0.2}})
    assert "from their control in policy.dropout as well" in said(plain, tuned)
