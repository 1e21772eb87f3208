"""A resumed sweep keeps its stored defaults, whichever release wrote it."""

import json
import shutil
from pathlib import Path

import pytest

import raydialog
from raydialog.analysis.results import FORMAT
from raydialog.config import defaults
from raydialog.config.keys import flatten
from raydialog.errors import InputError
from raydialog.sweeps import run
from tests.planning import get_plan, pick_values
from tests.tiny import tiny_values

RELEASED_KEYS = (
    *("loss.alpha", "loss.mle", "loss.kl", "loss.estimator", "loss.group", "train.epochs"),
    *("train.select", "train.test_pairs", "data.split_version", "reward.on_error"),
)
RELEASED_VALUES = [0.1, 1, 0, "moving_average", 1, 20, "nll", 128, 1, "skip"]
PRETRAINED = {"policy.model": "base", "data.path": "chats.jsonl", "reward.kind": "overlap"}


@pytest.fixture(autouse=True)
def released_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "released/2", tmp_path / "copy"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture
def store_sweep(monkeypatch):
    """A function that starts a sweep, and interrupts it once its settings are stored."""

    def interrupt(*_):
        raise KeyboardInterrupt

    def store(config, overrides=(), out="out"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(run, "_run_here", interrupt)
            patch.setattr("raydialog.distributed.backend.run", interrupt)
            raydialog.sweep(config, overrides, out)
        return json.loads(Path(out, "sweep.json").read_text())

    return store


def edit_stored_settings(out, **sections):
    """Update sections of a format 2 sweep's settings, as another command would have stored them."""
    manifest, trials = (json.loads(Path(out, n).read_text()) for n in ("sweep.json", "trials.json"))
    for settings in (manifest["settings"], *trials["trials"].values()):
        for name, values in sections.items():
            settings[name] = values if "kind" in values else settings[name] | values
    Path(out, "sweep.json").write_text(json.dumps(manifest))
    Path(out, "trials.json").write_text(json.dumps(trials))


def test_released_sweep_keeps_its_defaults_after_it_is_rewritten(store_sweep):
    released_scales = json.loads(Path("lora/sweep.json").read_text())["trials"][0]["scales"]
    for _ in range(2):
        manifest = store_sweep("lora.yaml", out="lora")
        assert manifest["format"] == FORMAT
        assert pick_values(dict(flatten(manifest["settings"])), *RELEASED_KEYS) == RELEASED_VALUES
        assert manifest["trials"][0]["scales"]["data"] == released_scales["data"]

    plan = get_plan("lora.yaml", {"loss.alpha": [0, 0.1], "seed": [1, 0]}, "lora")
    assert pick_values(plan["settings"], "seed", *RELEASED_KEYS) == [1, *RELEASED_VALUES]
    assert pick_values(plan["control_settings"], *RELEASED_KEYS) == [0, *RELEASED_VALUES[1:]]


@pytest.mark.parametrize(
    ("config", "vectors", "epoch_count"),
    [
        ({}, "google-bert/bert-base-uncased", 20),
        ("demo", "sentence-transformers/all-MiniLM-L6-v2", 3),
    ],
)
def test_released_pretrained_sweep_keeps_its_semantic_reward(config, vectors, epoch_count):
    reward = {"kind": "semantic", "weight": 1.0, "vectors": vectors}
    edit_stored_settings(
        "lora", reward=reward, train={"epochs": epoch_count, "evaluate_every": None}
    )
    overrides = {"policy": {"model": "base", "lora": 2}, "data.path": "chats.jsonl", "seed": 0}
    overrides |= {"train": {"precision": "float32", "device": "cpu"}} | (
        {"loss.alpha": 0.1} if config else {}
    )
    settings = get_plan(config, overrides, "lora")["settings"]
    keys = ("reward.vectors", "train.epochs", "train.evaluate_every", "loss.alpha", "loss.group")
    assert pick_values(settings, *keys) == [vectors, epoch_count, None, 0.1, 1]


def test_released_sweep_does_not_gain_a_value_that_it_ignored():
    config = Path("lora.yaml").read_text().replace("policy.lora: 2\npolicy.model: base", "")
    Path("other.yaml").write_text(f"{config}train.learning_rate: 0.5")
    for out, expected in [("lora", 2e-4), ("new", 0.5)]:
        settings = get_plan("other.yaml", ["policy.model=base", "policy.lora=2"], out)["settings"]
        assert settings["train.learning_rate"] == expected


def test_extended_sweep_keeps_its_evaluation_interval(store_sweep):
    store_sweep(PRETRAINED, {"train.max_steps": 100})
    plan = get_plan(PRETRAINED, {"train.max_steps": 1000, "seed": [1, 0]})
    assert [plan["step_count"], plan["settings"]["train.evaluate_every"]] == [1000, 10]


def test_changed_default_does_not_change_a_stored_sweep(store_sweep, monkeypatch):
    stored_weight = store_sweep(PRETRAINED)["settings"]["loss"]["kl"]
    monkeypatch.setattr(defaults, "PRETRAINED_KL_WEIGHT", stored_weight + 1)
    assert get_plan(PRETRAINED)["settings"]["loss.kl"] == stored_weight
    assert get_plan(PRETRAINED, out="new")["settings"]["loss.kl"] == stored_weight + 1


def test_omitting_an_explicit_value_is_another_experiment(store_sweep):
    store_sweep(PRETRAINED, {"loss.mle": 1})
    with pytest.raises(InputError, match=r"other settings \(loss.mle was 1.0, now"):
        get_plan(PRETRAINED)


def test_sweep_with_a_control_resumes_without_its_trials_file(store_sweep):
    search = {"loss.alpha": [0, 1]}
    assert store_sweep(PRETRAINED, search)["select"] == "sampled_reward"
    expected = get_plan(PRETRAINED, search)
    Path("out/trials.json").unlink()
    assert get_plan(PRETRAINED, search) == expected


def test_held_out_partner_can_be_removed_but_not_added(dialogues):
    config = tiny_values(dialogues, partner__kind="traveller", partner__max_turns=2)
    del config["reward.kind"]
    held_out = {"partner.held_out.other.kind": "traveller"}
    raydialog.train(config, held_out | {"train.max_steps": 1}, "out")
    outcome = raydialog.train(config, {"train.max_steps": 2}, "out")
    assert outcome.results.step.tolist() == [1, 2]
    with pytest.raises(InputError, match="other settings"):
        get_plan(config, held_out)


def test_saved_model_passes_on_its_split_version():
    config = {"train.start_from": "tuned/alpha=0,seed=0/model", "data.path": "chats.jsonl"}
    assert get_plan(config)["settings"]["data.split_version"] == 1
    assert get_plan(config, {"data.split_version": 2})["settings"]["data.split_version"] == 2
    shutil.copy("chats.jsonl", "other.jsonl")
    assert get_plan(config, {"data.path": "other.jsonl"})["settings"]["data.split_version"] == 2
