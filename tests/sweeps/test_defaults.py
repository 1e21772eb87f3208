"""The settings that a run gets where the user sets nothing."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

import raydialog
from raydialog.config.defaults import PRETRAINED_KL_WEIGHT, PRETRAINED_MLE_WEIGHT
from raydialog.config.keys import flatten
from raydialog.config.loading import load_experiment
from raydialog.errors import InputError
from raydialog.sweeps.defaults import apply_sweep_defaults
from raydialog.sweeps.earlier import Earlier
from tests.planning import get_plan, pick_values, write_chats
from tests.tiny_pretrained import chat_tokenizer, save_tiny

SHIPPED = json.loads((Path(__file__).parents[1] / "config/shipped_settings.json").read_text())
"""What 0.3.0 resolved for each shipped config, as its differences from `common`."""
OBJECTIVE = ("loss.alpha", "loss.mle", "loss.kl", "loss.estimator", "loss.group", "train.select")
RL_OBJECTIVE = [1, PRETRAINED_MLE_WEIGHT, PRETRAINED_KL_WEIGHT, "grpo", 4, "sampled_reward"]
REWARD = {"reward.function": "reward.py:score"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return str(write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl"))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, chats):
    model = save_tiny(tmp_path_factory.mktemp("base"), "llama", chat_tokenizer())
    return {"policy.model": model, "data.path": chats}


class SplitWithReferences(list):
    has_references = True


@pytest.mark.parametrize("command", SHIPPED["commands"])
def test_shipped_config_resolves_as_released(command):
    verb, name = command.split()
    recorded, split = SHIPPED["commands"][command], SplitWithReferences(range(5000))
    tasks = SimpleNamespace(corpus=lambda _: SimpleNamespace(train=split, valid=split))
    overrides = ["reward.path=adem"] * name.startswith("twitter")
    experiment = load_experiment(name, overrides, search=verb == "tune")
    experiment = apply_sweep_defaults(experiment, Earlier(), tasks)
    assert {key: list(axis) for key, axis in experiment.search.items()} == recorded["search"]
    for point in experiment.grid():
        expected = SHIPPED["common"] | recorded["shared"] | point
        expected["train.test_pairs"] = expected["train.evaluate_pairs"]
        actual = dict(flatten(experiment.settings_for(point).model_dump(mode="json")))
        assert {key: actual[key] for key in expected} == expected


def test_pretrained_policy_trains_on_its_reward_for_one_epoch(pretrained):
    plan = get_plan(pretrained | REWARD)
    assert pick_values(plan["settings"], *OBJECTIVE) == RL_OBJECTIVE
    assert plan["step_count"] == math.ceil(plan["split_sizes"]["train"] / 8)
    assert 8 <= plan["evaluation_count"] <= 10
    assert pick_values(plan["settings"], "train.evaluate_pairs", "train.test_pairs") == [128, 512]


@pytest.mark.parametrize("key", ["policy.model", "train.start_from"])
def test_pretrained_policy_does_not_inherit_the_lstm_recipe(pretrained, chats, key):
    overrides = {key: pretrained["policy.model"], "data.path": chats, "loss.alpha": 1} | REWARD
    assert (
        get_plan("demo", overrides | {"seed": 0})["settings"]
        == (get_plan(pretrained | REWARD)["settings"])
    )
    del overrides["reward.function"]
    with pytest.raises(InputError, match="a pretrained policy needs a reward"):
        get_plan("demo", overrides)


@pytest.mark.parametrize(("step_count", "evaluation_count"), [(2, 1), (1000, 10)])
def test_max_steps_is_the_length_of_the_run(pretrained, step_count, evaluation_count):
    plan = get_plan(pretrained | REWARD, {"train.max_steps": step_count})
    assert pick_values(plan, "step_count", "evaluation_count") == [step_count, evaluation_count]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [0.1, 1, 0, "moving_average", 1, "nll"]),
        ({"reward.kind": "overlap", "loss.group": 8}, [0.1, 1, 0, "grpo", 8, "nll"]),
        ({"loss.estimator": "leave_one_out"}, [0.1, 1, 0, "leave_one_out", 4, "nll"]),
        (REWARD, [1, 1, 0, "grpo", 4, "sampled_reward"]),
        (REWARD | {"loss.group": 1}, [1, 1, 0, "moving_average", 1, "sampled_reward"]),
        ({"partner.kind": "traveller"}, [1, 1, 0, "grpo", 4, "sampled_reward"]),
    ],
)
def test_recurrent_policy_keeps_mle_beside_a_custom_reward(chats, overrides, expected):
    assert (
        pick_values(get_plan({"data.path": chats}, overrides)["settings"], *OBJECTIVE) == expected
    )


def test_prompts_alone_have_no_mle_term(pretrained, tmp_path):
    prompts = write_chats(tmp_path / "prompts.jsonl", has_references=False)
    plan = get_plan(pretrained | REWARD, {"data.path": prompts, "loss.alpha": [0, 1]})
    for settings in pick_values(plan, "settings", "control_settings"):
        assert pick_values(settings, "loss.mle", "train.select") == [0, "sampled_reward"]


def test_control_is_sft_selected_by_nll(pretrained):
    plan = get_plan(pretrained | REWARD, {"loss.alpha": [0, 1]})
    treatment, control = pick_values(plan, "settings", "control_settings")
    assert pick_values(treatment, *OBJECTIVE) == RL_OBJECTIVE
    assert pick_values(control, "loss.alpha", "loss.mle", "train.select") == [0, 1, "nll"]
    assert control["train.evaluate_every"] == treatment["train.evaluate_every"]

    plan = get_plan(pretrained | REWARD, {"loss.alpha": [0, 1], "train.select": "reward"})
    assert plan["control_settings"]["train.select"] == "reward"


@pytest.mark.parametrize("overrides", [{}, {"reward.kind": "none"}])
def test_plain_sft_has_no_reward(pretrained, chats, overrides):
    for config in (pretrained, {"data.path": chats}):
        settings = get_plan(config, overrides | {"loss.alpha": 0})["settings"]
        assert pick_values(settings, "reward.kind", "loss.mle", "train.select") == [
            "none",
            1,
            "nll",
        ]
    with pytest.raises(InputError, match="there is no reward"):
        get_plan(pretrained, overrides | {"loss.alpha": 0, "train.select": "reward"})


def test_plain_sft_trains_without_a_reward(pretrained):
    overrides = {"loss.alpha": 0, "train.max_steps": 2, "data.max_response": 4}
    results = raydialog.train(pretrained, overrides, "out").results
    assert results.nll.iloc[-1] < results.nll.iloc[0]
    assert "sampled_reward" not in results


def test_held_out_partner_that_cannot_score_is_refused(chats):
    config = {"data.path": chats, "partner.kind": "traveller"}
    config["partner.held_out.other"] = {"model": "some/model"}
    with pytest.raises(InputError, match=r"partner\.held_out\.other would always score 0"):
        get_plan(config)
    assert get_plan(config, {"reward.kind": "repetition"})["trial_count"] == 1


@pytest.mark.parametrize(
    ("overrides", "uses_ray"),
    [
        ({}, False),
        ({"seed": [3]}, False),
        ({"actors.cpus": 1}, False),
        ({"actors.samplers": 1}, True),
        ({"seed": [0, 1]}, True),
    ],
)
def test_one_local_trial_starts_no_ray(chats, overrides, uses_ray):
    assert get_plan({"data.path": chats}, overrides)["uses_ray"] == uses_ray


def test_recurrent_policy_beats_its_references_on_a_custom_reward(chats):
    def says_w3(completions):
        return [float("w3" in completion[0]["content"]) for completion in completions]

    config = {"data": {"path": chats, "max_response": 4}, "policy": {"width": 16, "embedding": 16}}
    config["train"] = {"max_steps": 60, "learning_rate": 0.02, "precision": "float32"}
    results = raydialog.train(config, out="out", rewards=says_w3).results
    best = results.query("best").iloc[0]
    assert best.sampled_reward > 2 * best.reference_reward
