import numpy as np
import pytest
import torch

from raydialog.config.keys import validate
from raydialog.config.settings import Settings
from raydialog.errors import DivergedError
from raydialog.training.schedule import Schedule
from raydialog.training.workers import Sampler
from tests.tiny import open_trial, run_trial, tiny_settings, untimed

VARIANTS = [
    {},
    {"train__lag": 2, "policy__dropout": 0.2, "sampling__mask": 0.2},
    {"loss__estimator": "grpo", "loss__group": 3, "loss__kl": 0.1, "loss__pretrain_epochs": 1},
    {"loss__clip": 0.2, "loss__passes": 2, "loss__entropy": 0.01, "train__lag": 1},
]


def assert_same(one, other):
    assert torch.equal(one.trainer.learner.weights, other.trainer.learner.weights)
    assert untimed(one.rows) == untimed(other.rows)


@pytest.mark.parametrize("overrides", VARIANTS)
def test_a_run_broken_at_every_step_equals_an_unbroken_one(dialogues, tmp_path, overrides):
    whole = run_trial(tiny_settings(dialogues, **overrides), tmp_path / "whole")
    settings = tiny_settings(dialogues, train__checkpoint_seconds=1e-9, **overrides)
    while True:
        trial = open_trial(settings, tmp_path / "broken")
        began = trial.totals.step
        # The second step is made only so that the first is saved; it is lost.
        while not trial.finished and trial.totals.step < began + 2:
            trial.advance(seconds=0)
        trial.close()
        if trial.finished:
            break
    assert_same(whole, trial)


@pytest.mark.parametrize("overrides", VARIANTS[:2])
def test_a_run_that_is_extended_equals_a_long_one(dialogues, tmp_path, overrides):
    run_trial(tiny_settings(dialogues, train__epochs=1, **overrides), tmp_path / "extended")
    settings = tiny_settings(dialogues, **overrides)
    assert_same(run_trial(settings, tmp_path / "extended"), run_trial(settings, tmp_path / "long"))


def test_the_number_of_cores_changes_nothing(dialogues, tmp_path):
    settings = tiny_settings(dialogues)
    assert_same(run_trial(settings, tmp_path / "1", cpus=1), run_trial(settings, tmp_path / "4", 4))


def test_another_seed_is_another_run(dialogues, tmp_path):
    rows = [run_trial(tiny_settings(dialogues, seed=s), tmp_path / str(s)).rows for s in (0, 1)]
    assert rows[0][-1]["nll"] != rows[1][-1]["nll"]


def test_alpha_zero_spends_nothing_on_sampling(dialogues, tmp_path, monkeypatch):
    monkeypatch.delattr(Sampler, "sample")
    last = run_trial(tiny_settings(dialogues, loss__alpha=0), tmp_path).rows[-1]
    assert last["sampled_tokens"] == last["sample_seconds"] == last["score_seconds"] == 0


def test_a_run_that_ends_mid_epoch_ends_with_an_evaluation(dialogues, tmp_path):
    rows = run_trial(tiny_settings(dialogues, train__max_steps=2), tmp_path).rows
    assert [row["step"] for row in rows] == [2]
    assert 0 < rows[0]["epoch"] < 1
    assert rows[0]["best"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"loss__estimator": "moving_average"},
        {"loss__estimator": "moving_average", "train__lag": 2},
        {"loss__estimator": "self_critical"},
        {"loss__estimator": "leave_one_out", "loss__group": 3},
        {"loss__estimator": "grpo", "loss__group": 3, "loss__clip": 0.2, "loss__passes": 2},
    ],
)
def test_the_reward_rises_on_its_own(dialogues, tmp_path, overrides):
    reward = {"reward__kind": "length", "reward__target": 8}
    settings = tiny_settings(
        dialogues, loss__mle=0, train__epochs=6, train__learning_rate=0.02, **reward, **overrides
    )
    rows = run_trial(settings, tmp_path).rows
    assert rows[-1]["train_reward"] > rows[0]["train_reward"] + 0.2


def test_the_kl_term_holds_the_policy_near_its_start(dialogues, tmp_path):
    def drift(kl):
        reward = {"reward__kind": "length", "reward__target": 8}
        settings = tiny_settings(dialogues, loss__mle=0, loss__kl=kl, train__epochs=5, **reward)
        return run_trial(settings, tmp_path / str(kl)).rows[-1]["kl"]

    assert 0 < drift(10) < drift(1e-6) / 5


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(dialogues, tmp_path):
    trial = open_trial(tiny_settings(dialogues, loss__alpha=1e38, reward__weight=1e30), tmp_path)
    with pytest.raises(DivergedError):
        trial.advance()
    trial.close()
    assert trial.trainer.learner.weights.isfinite().all()


def test_each_epoch_has_every_pair_once_in_a_new_order():
    schedule = Schedule(validate(Settings, {"train.batch_size": 16}), pairs=50)
    epochs = [np.concatenate([schedule.at(s).pairs for s in range(n, n + 4)]) for n in (0, 4)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(50))
    assert epochs[0].tolist() != epochs[1].tolist()


def test_the_sampled_reward_is_sampled_as_in_training(dialogues, tmp_path):
    # With one token to choose from, a sample is the greedy reply.
    row = run_trial(tiny_settings(dialogues, sampling__top_k=1), tmp_path).rows[-1]
    assert row["sampled_reward"] == row["reward"]
