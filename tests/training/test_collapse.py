import pytest

from raydialog.policies.model_folder import ModelFolder
from raydialog.training.collapse import detect_collapse
from tests.tiny import run_trial, tiny_settings


def row(**changes):
    healthy = {"distinct2": 0.2, "distinct_responses": 0.8, "word_repeats": 0.02, "nll": 4.0}
    progress = {"epoch": 3, "sampled_tokens": 100, "sampled_reward": 2.0, "collapsed": False}
    return {**healthy, **progress, "train_nll": 3.0, **changes}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"distinct2": 0.09}, "distinct2 0.2 -> 0.09"),
        ({"distinct_responses": 0.3}, "distinct_responses 0.8 -> 0.3"),
        ({"word_repeats": 0.3}, "word_repeats 0.02 -> 0.3"),
        ({"train_nll": 3.8}, "train_nll 3 -> 3.8"),
    ],
)
def test_each_sign_is_named_beside_the_reward(changes, said):
    now = row(**{"train_nll": 3.1, "sampled_reward": 4.5} | changes)
    assert detect_collapse(now, [row()]) == f"since epoch 3, {said}, sampled_reward 2 -> 4.5"


@pytest.mark.parametrize(
    "changes",
    [
        {"nll": 9.0, "train_nll": 1.0},  # Overfitting.
        {"distinct2": 0.01, "train_nll": 2.9},  # Still learning the references.
        {"distinct2": 0.01, "train_nll": 9.0, "sampled_tokens": 0},  # No reward to game.
        {"distinct2": 0.11, "train_nll": 3.7},  # Within the limits.
    ],
)
def test_what_is_not_a_collapse(changes):
    assert detect_collapse(row(**changes), [row()]) is None


def test_without_an_mle_term_a_worse_fit_alone_is_no_collapse():
    assert detect_collapse(row(train_nll=9.0), [row()], has_mle=False) is None
    assert detect_collapse(row(train_nll=9.0, distinct2=0.01), [row()], has_mle=False)


def test_the_first_evaluation_has_nothing_to_fall_from():
    assert detect_collapse(row(distinct2=0.0), []) is None


def test_the_fall_is_measured_from_the_end_of_pretraining():
    dull = row(epoch=1, nll=3.5, train_nll=3.4, distinct2=0.01, distinct_responses=0.02)
    assert "since epoch 3" in detect_collapse(row(train_nll=3.1, distinct2=0.01), [dull, row()])


def test_a_slow_decline_is_seen():
    decline = [row(train_nll=3 + n / 100, distinct2=0.2 * 0.8**n) for n in range(5)]
    found = [detect_collapse(now, decline[:n]) is not None for n, now in enumerate(decline)]
    assert found == [False] * 4 + [True]  # 0.8^3 = 0.51 and 0.8^4 = 0.41


def test_a_checkpoint_that_games_its_reward_is_never_the_best(dialogues, tmp_path):
    def run(folder, epochs):
        reward = {"reward__kind": "length", "reward__target": 10, "train__select": "sampled_reward"}
        loss = {"loss__pretrain_epochs": 3, "loss__mle": 0, "train__learning_rate": 0.05}
        settings = tiny_settings(dialogues, train__epochs=epochs, **reward, **loss)
        return run_trial(settings, tmp_path / folder).rows

    rows = run("long", 7)
    (best,) = (each for each in rows if each["best"])
    assert rows[-1]["collapsed"] and rows[-1]["sampled_reward"] > best["sampled_reward"]
    assert not best["collapsed"]
    run("short", round(best["epoch"]))
    kept, then = (ModelFolder.read(tmp_path / name / "model") for name in ("long", "short"))
    assert kept.fingerprint == then.fingerprint


def test_replies_may_become_alike_with_a_partner_or_without_references():
    alike, stutter = row(distinct2=0.01, train_nll=3.1), row(word_repeats=0.9, train_nll=3.1)
    assert detect_collapse(alike, [row()]) and not detect_collapse(alike, [row()], has_partner=True)
    assert detect_collapse(stutter, [row()], has_partner=True)
    unfit = {"train_nll": None}
    assert not detect_collapse(alike | unfit, [row(**unfit)]) and detect_collapse(
        stutter | unfit, [row(**unfit)]
    )
