import json

import pytest
import safetensors.numpy

import raydialog
from tests.distributed.running import RAYDIALOG, descendants, listening, write_config
from tests.tiny import run_trial, tiny_settings
from tests.tiny_pretrained import pretrained_settings, pretrained_values, save_tiny

RECIPE = {"loss__estimator": "advantage_actor_critic", "loss__kl": 0.1, "train__batch_size": 8}


def final_weights(trial):
    return safetensors.numpy.load_file(max(trial.glob("checkpoints/*")))["learner/weights"]


def test_two_learners_make_one_learners_updates_even_if_one_dies(dialogues, tmp_path, start):
    recipe = RECIPE | {"train__epochs": 4}
    # The same four micro-batches as two learners have, since other rounding can flip a sample.
    settings = tiny_settings(dialogues, **recipe, train__micro_batches=4)
    alone = run_trial(settings, tmp_path / "alone")
    layout = {"actors__learners": 2, "actors__samplers": 0, "actors__extra_cpus": 0}
    config = write_config(tmp_path, dialogues, **recipe, **layout)
    sweep = start(*RAYDIALOG, "train", config, "--out", "two")
    trial = tmp_path / "two" / "seed=0"

    sweep.until(lambda: list(trial.glob("checkpoints/step-*")), pause=0.01)
    (follower,) = descendants(sweep.process.pid, "FollowerActor")
    follower.suspend()  # So that the trial can't finish while its listeners are looked at.
    assert listening(descendants(sweep.process.pid)) == {"127.0.0.1"}
    follower.kill()

    assert "goes on from its checkpoint" in sweep.finish()
    assert final_weights(trial) == pytest.approx(final_weights(tmp_path / "alone"), abs=1e-4)
    found = raydialog.load_results(tmp_path / "two")
    for column in ("nll", "kl"):
        assert found[column].tolist() == pytest.approx([r[column] for r in alone.rows], rel=1e-3)


SHARDED = {
    "loss__estimator": "grpo",
    "loss__group": 2,
    "loss__kl": 0.1,
    # Without it, a group with equal rewards has only rounding for a gradient, which Adam scales up.
    "loss__entropy": 0.1,
    "train__batch_size": 5,
    "train__micro_batches": 3,  # So that one learner's last micro-batch has no example.
    "train__evaluate_every": 4,
    "train__learning_rate": 1e-3,
    "train__weight_decay": 0.1,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_sharded_learners_match_one_after_a_kill_and_one_goes_on_from_them(
    dialogues, tmp_path, start, kind
):
    model = save_tiny(tmp_path / "base", kind)

    def alone(folder, steps):
        settings = pretrained_settings(dialogues, model, **SHARDED, train__max_steps=steps)
        run_trial(settings, folder, cpus=1)
        return final_weights(folder)

    layout = {"actors__learners": 2, "actors__samplers": 0, "actors__extra_cpus": 0}
    values = pretrained_values(dialogues, model, **SHARDED, **layout, train__max_steps=12)
    (config := tmp_path / "sharded.yaml").write_text(json.dumps(values))
    sweep, trial = start(*RAYDIALOG, "train", config, "--out", "two"), tmp_path / "two" / "seed=0"
    sweep.until(lambda: list(trial.glob("checkpoints/step-000000004-*")), pause=0.01)
    (follower,) = descendants(sweep.process.pid, "FollowerActor")
    follower.kill()
    assert "goes on from its checkpoint" in sweep.finish()

    assert final_weights(trial) == pytest.approx(alone(tmp_path / "alone", 12), abs=1e-4)
    assert alone(trial, 16) == pytest.approx(alone(tmp_path / "alone", 16), abs=1e-4)
