import pytest

from raydialog.storage import Location
from raydialog.training.pretraining import SharedPretraining
from raydialog.training.step_log import step_files
from raydialog.training.trainer import PolicyGradientTrainer
from tests.tiny import run_trial, tiny_settings, untimed

LATER = {"loss__estimator": "advantage_actor_critic", "loss__kl": 0.1, "train__tuning_rate": 1e-3}
BASE = {"loss__pretrain_epochs": 2, "train__epochs": 3, "policy__dropout": 0.1}


def shared(settings, out, searched=("seed", "loss.alpha")):
    return SharedPretraining.of(settings, searched, Location.of(out))


@pytest.mark.parametrize("order", [1, -1])
def test_a_trial_that_takes_another_s_pretraining_has_the_results_of_its_own(
    dialogues, tmp_path, monkeypatch, order
):
    first, second = (
        tiny_settings(dialogues, **BASE, **own) for own in [{"loss__alpha": 0}, LATER][::order]
    )
    alone = run_trial(second, tmp_path / "alone").rows
    run_trial(first, tmp_path / "first", pretraining=shared(first, tmp_path))
    made, step = [], PolicyGradientTrainer.step
    monkeypatch.setattr(PolicyGradientTrainer, "step", lambda *both: made.append(1) or step(*both))
    rows = run_trial(second, tmp_path / "second", pretraining=shared(second, tmp_path)).rows

    assert untimed(rows) == untimed(alone) and len(made) == rows[-1]["step"] / 3
    for name in ("model/model.safetensors", "responses-before.jsonl", "responses.jsonl"):
        assert (tmp_path / "second" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()
    assert len([*step_files(Location.of(tmp_path / "second"))]) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"loss__pretrain_epochs": 1},
        {"train__learning_rate": 0.1},
        {"reward__order": 2},
    ],
)
def test_what_changes_pretraining_or_its_evaluations_is_not_shared(dialogues, tmp_path, change):
    one, other = (tiny_settings(dialogues, **BASE | own) for own in ({}, change))
    assert shared(one, tmp_path) != shared(other, tmp_path)
    assert shared(one, tmp_path, searched=["seed"]) is None


def test_a_trial_s_own_work_is_never_replaced_but_a_copy_cut_short_is(dialogues, tmp_path):
    settings = tiny_settings(dialogues, **BASE)
    run_trial(settings, tmp_path / "first", pretraining=(kept := shared(settings, tmp_path)))
    (own := tmp_path / "second" / "model" / "model.safetensors").parent.mkdir(parents=True)
    own.write_bytes(b"own")
    kept.take(Location.of(tmp_path / "second"))
    assert own.read_bytes() == b"own"
    (tmp_path / "second" / "unfinished-copy").touch()
    kept.take(Location.of(tmp_path / "second"))
    assert own.stat().st_size > 1000
