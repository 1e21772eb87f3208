import numpy as np
import pytest

from raydialog.config.loading import load_experiment
from raydialog.rewards.lexical import toy_reward
from raydialog.sequences import Sequences
from tests.enumeration import token_log_probs
from tests.tiny import asked, open_trial, run_trial

BEST_RETURN = 5.5
TOY = load_experiment("toy")


def toy(overrides):
    return load_experiment("toy", overrides, search=False).settings


def test_only_as_many_words_as_the_context_has_can_earn():
    responses = ["w0 w0 w0 w0", "w1 w0 w1 w0", "w0", ""]
    assert toy_reward(*asked([["w7 w8 w9"]] * 4, [""] * 4, responses)) == [3, 1, 1, 0]


def test_ideal_references_do_not_give_the_answer_away(tmp_path):
    trial = open_trial(toy({"data.path": "toy-20-ideal"}), tmp_path)
    trial.close()
    every_token = Sequences.of([range(20)])
    log_probs = token_log_probs(
        trial.trainer.learner.policy, every_token, every_token, [0]
    ).detach()
    assert np.allclose(log_probs.exp(), 1 / 20)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in TOY.search["seed"][1:])]
)
@pytest.mark.parametrize("estimator", TOY.search["loss.estimator"])
def test_each_estimator_solves_the_small_task(tmp_path, estimator, seed):
    settings = toy({"loss.estimator": estimator, "seed": seed, "train.max_steps": 60})
    assert run_trial(settings, tmp_path).rows[-1]["sampled_reward"] >= 0.95 * BEST_RETURN
