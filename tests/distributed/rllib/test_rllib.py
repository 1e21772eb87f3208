"""Trials that RLlib trains, always on a Ray that raydialog has started."""

from contextlib import closing

import pytest
import torch

import raydialog
from raydialog.config.loading import load_experiment
from raydialog.distributed.connection import connected
from raydialog.distributed.rllib.trainer import RllibTrainer
from raydialog.errors import InputError
from raydialog.storage import Location
from raydialog.training.task import Tasks
from raydialog.training.trial import Trial
from tests.tiny import open_trainer, run_trial, tiny_settings, untimed


@pytest.fixture(scope="module", autouse=True)
def embedded_ray():
    with connected():
        yield


def open_trial(settings, folder):
    task = Tasks().of(settings)
    pretrainer, workers = open_trainer(settings, task, 1)
    trainer = RllibTrainer(settings, task, pretrainer, 1)
    return closing(Trial(settings, task, Location.of(folder), trainer, workers, 1))


def finish(trial):
    while not trial.finished:
        trial.advance()
    return trial.rows


def small(dialogues, **overrides):
    options = {"train_batch_size_per_learner": 128, "minibatch_size": 64, "num_epochs": 1}
    given = {f"rllib__options__{key}": value for key, value in options.items()}
    return tiny_settings(dialogues, loss__alpha=1, **given, **overrides)


@pytest.mark.parametrize("algorithm", ["PPO", "APPO", "IMPALA"])
def test_each_algorithm_learns_the_toy_task(tmp_path, algorithm):
    steps = 60 if algorithm == "APPO" else 20  # Its learning thread may fall behind its sampling.
    overrides = {"rllib.algorithm": algorithm, "train.max_steps": steps, "rllib.options.lr": 0.01}
    overrides["train.evaluate_every"] = steps
    with open_trial(
        load_experiment("toy_rllib", overrides, search=False).settings, tmp_path
    ) as trial:
        (row,) = finish(trial)
    # Random tokens score about 0.25, and the best is 5.5.
    assert row["sampled_reward"] > 3
    assert steps * 32 <= row["train_pairs"] < steps * 32 + 100
    assert raydialog.load(tmp_path / "model").reply("w1 w2 w3").startswith("w0 w0 w0")


def test_a_seed_decides_the_run_even_beside_another(dialogues, tmp_path):
    with (
        open_trial(small(dialogues), tmp_path / "first") as first,
        open_trial(small(dialogues, seed=1), tmp_path / "other") as other,
    ):
        while not first.finished:
            first.advance(seconds=0)
            other.advance(seconds=0)
    with open_trial(small(dialogues), tmp_path / "alone") as alone:
        assert untimed(finish(alone)) == untimed(first.rows) != untimed(other.rows)


def test_rllib_goes_on_from_our_own_pretraining(dialogues, tmp_path):
    settings = small(dialogues, loss__pretrain_epochs=1, rllib__options__lr=0)
    with open_trial(settings, tmp_path / "rllib") as trial:
        pretrained, after = finish(trial)
        sampling = trial.trainer.algorithm.env_runner.module.policy
        assert torch.equal(sampling.output.weight, trial.trainer.policy.output.weight)
    ours = run_trial(tiny_settings(dialogues, loss__alpha=0, train__epochs=1), tmp_path / "ours")
    assert untimed([pretrained]) == untimed(ours.rows)
    assert after["sampled_tokens"] > 0 and after["nll"] == pretrained["nll"]


def test_a_checkpoint_holds_the_weights_values_and_optimiser(dialogues, tmp_path):
    with open_trial(small(dialogues, train__epochs=1), tmp_path) as trial:
        rows, saved = finish(trial), trial.trainer.state_dict()
    assert saved["rllib/adam.0.step"] > 0 and saved["rllib/kl"] != pytest.approx(0.2)
    with open_trial(small(dialogues), tmp_path) as trial:
        assert all(
            (saved[name] == array).all() for name, array in trial.trainer.state_dict().items()
        )
        assert [row["step"] for row in finish(trial)] == [rows[0]["step"], 2 * rows[0]["step"]]
        assert trial.trainer.state_dict()["rllib/adam.0.step"] > saved["rllib/adam.0.step"]
    assert {file.suffix for file in (tmp_path / "checkpoints").iterdir()} == {".safetensors"}


def test_a_failing_reward_is_named(dialogues, tmp_path):
    # It passes the check on references that comes first, and fails only on what is sampled.
    (tmp_path / "mine.py").write_text(
        "def score(contexts, references, responses):\n"
        "    return [0 if text and '<' not in text else float('nan') for text in responses]\n"
    )
    settings = small(
        dialogues, reward__kind="function", reward__function=f"{tmp_path}/mine.py:score"
    )
    with (
        open_trial(settings, tmp_path / "out") as trial,
        pytest.raises(InputError, match=r"mine\.py"),
    ):
        trial.advance()


@pytest.mark.slow
def test_ppo_solves_the_toy_task_in_a_sweep(tmp_path):
    outcome = raydialog.sweep("toy_rllib", {"seed": [0, 1], "actors.cpus": 1}, tmp_path)
    last = outcome.results.query("epoch == 3")
    assert list(last["reward"]) == [5.5, 5.5] and (last["sampled_reward"] > 5.4).all()
    assert raydialog.load(outcome.best_model).reply("w1 w2 w3").startswith("w0 w0 w0")
