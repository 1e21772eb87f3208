"""Pre-training, alternation, and starting from a saved model."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from raydialog.config.resolve import resumable_keys
from raydialog.errors import InputError
from raydialog.training.schedule import Schedule
from raydialog.training.scoring import Scorer
from raydialog.training.task import Tasks
from tests.tiny import run_trial, tiny_settings, write_dialogues

HRED = {"policy__kind": "hred", "loss__estimator": "value_baseline"}


def steps_that_sampled(rows):
    counts = [0, *(row["sampled_tokens"] for row in rows)]
    return [after > before for before, after in pairwise(counts)]


@pytest.mark.parametrize("lag", [0, 1])
def test_pretraining_is_followed_by_turns_that_start_with_the_reward(dialogues, tmp_path, lag):
    loss = {"loss__pretrain_epochs": 1, "loss__alternate": 2, "loss__mle": 0}
    train = {"train__evaluate_every": 1, "train__batch_size": 40, "train__epochs": 3}
    rows = run_trial(
        tiny_settings(dialogues, train__lag=lag, **HRED, **loss, **train), tmp_path
    ).rows
    assert rows[2]["epoch"] == 1
    assert steps_that_sampled(rows) == [False] * 3 + [True, True, False, False, True, True]


def test_pretraining_is_plain_mle(dialogues, tmp_path):
    schedules = {"loss__alpha": 0}, {"loss__pretrain_epochs": 2, "loss__mle": 0, "loss__kl": 1}
    plain, pretrained = (
        run_trial(tiny_settings(dialogues, **HRED, **schedule), tmp_path / str(number))
        for number, schedule in enumerate(schedules)
    )
    assert torch.equal(plain.trainer.learner.weights, pretrained.trainer.learner.weights)


def test_the_tuning_rate_takes_over_when_pretraining_ends(dialogues, tmp_path):
    schedule = {"loss__pretrain_epochs": 1, "train__tuning_rate": 1e-12}
    plain, slowed = (
        run_trial(tiny_settings(dialogues, **changes), tmp_path / str(number)).rows
        for number, changes in enumerate([{"loss__alpha": 0}, schedule])
    )
    assert plain[0]["nll"] == slowed[0]["nll"] == pytest.approx(slowed[1]["nll"])
    assert plain[0]["nll"] != pytest.approx(plain[1]["nll"])


@pytest.mark.parametrize("loss", [{"loss__per_token": True}, {"loss__estimator": "reinforce"}])
def test_a_discount_that_would_reward_brevity_is_refused(dialogues, loss):
    with pytest.raises(InputError, match=r"loss\.discount needs"):
        tiny_settings(dialogues, loss__discount=0.5, **loss)


def test_the_kl_is_to_the_model_that_pretraining_left(dialogues, tmp_path):
    loss = {"loss__pretrain_epochs": 1, "loss__kl": 0.1, "train__evaluate_every": 1}
    rows = run_trial(tiny_settings(dialogues, **HRED, **loss), tmp_path).rows
    first, *later = (row["kl"] for row in rows if "kl" in row)
    assert first == pytest.approx(0, abs=1e-7) and min(later) > 1e-6


@pytest.fixture(scope="module")
def saved(dialogues, tmp_path_factory):
    """The folder and the results of an HRED with BPE tokens."""
    folder = tmp_path_factory.mktemp("saved")
    settings = tiny_settings(dialogues, policy__kind="hred", data__tokens="bpe", loss__alpha=0)
    (best,) = (row for row in run_trial(settings, folder).rows if row["best"])
    return str(folder / "model"), best


def starting_from(folder, path, **overrides):
    return tiny_settings(path, train__start_from=folder, **HRED | overrides)


def test_a_saved_model_is_evaluated_before_it_is_trained(dialogues, saved, tmp_path):
    folder, best = saved
    settings = starting_from(folder, dialogues, loss__estimator="actor_critic", seed=1)
    first, second, _ = run_trial(settings, tmp_path).rows
    assert settings.policy.kind == "hred" and first["step"] == 0
    for metric in "nll", "distinct2", "sampled_reward":
        assert first[metric] == best[metric]
    assert second["nll"] != first["nll"]


def test_a_saved_model_keeps_its_tokens_on_another_corpus(saved, tmp_path):
    other = write_dialogues(tmp_path / "other.jsonl", words=30)
    trial = run_trial(starting_from(saved[0], other, train__max_steps=1), tmp_path / "out")
    vocabulary = (tmp_path / "out/model/vocabulary.json").read_text()
    assert trial.finished and "w11" in vocabulary and "w29" not in vocabulary


def test_settings_may_not_contradict_a_saved_model(dialogues, saved):
    with pytest.raises(InputError, match=r"policy\.width is 8, but 16"):
        starting_from(saved[0], dialogues, policy__width=8)


def test_the_semantic_reward_scores_words_when_the_tokens_are_pieces(dialogues, tmp_path):
    vectors = tmp_path / "vectors.txt"
    vectors.write_text("".join(f"w{number} {number} 0\n" for number in range(12)))
    data = {"data__tokens": "bpe", "data__vocabulary": 18, "data__max_response": 20}
    reward = {"reward__kind": "semantic", "reward__vectors": str(vectors)}
    settings = tiny_settings(dialogues, **HRED, **data, **reward)
    task = Tasks().of(settings)
    response = task.corpus.tokenizer.encode_responses(["w10 w2"], 20)
    assert len(response.tokens) > 3
    (reference,) = task.corpus.train.references([0])
    mean = np.mean([int(word[1:]) for word in reference.split()])
    scores = Scorer(task).score(task.corpus.train.examples([0]), response)
    assert scores.total == pytest.approx([-abs(mean - (10 + 2) / 2)])
    assert run_trial(settings, tmp_path / "out").rows[-1]["train_reward"] < 0


@pytest.mark.parametrize("name", ["constant", "linear", "cosine"])
def test_the_learning_rate_follows_the_scheduler_of_transformers(dialogues, name):
    import transformers

    options = {"train__lr_schedule": name, "train__warmup_steps": 3, "train__max_steps": 10}
    schedule = Schedule(settings := tiny_settings(dialogues, **options), 999)
    optimiser = torch.optim.SGD([torch.zeros(1)], 1)
    theirs = transformers.get_scheduler(name.replace("ant", "ant_with_warmup"), optimiser, 3, 10)
    expected = [settings.train.learning_rate * theirs.lr_lambdas[0](step) for step in range(10)]
    assert [schedule.at(step).learning_rate for step in range(10)] == pytest.approx(expected)
    assert ("train.max_steps" in resumable_keys(settings)) == (name == "constant")
