"""Overrides discard nothing silently, and an unknown key gets a useful error."""

import re

import pytest

import raydialog
from raydialog.config.keys import known_keys
from raydialog.config.loading import SHIPPED, load_experiment
from raydialog.config.settings import Settings
from raydialog.config.trl_names import TRL_EQUIVALENTS
from raydialog.errors import InputError

CALLABLE = {"reward.kind": "sum", "reward.parts.logged.kind": "callable"}
"""The overrides that `rewards=[logged]` stands for."""


def test_python_rewards_are_added_to_the_parts_of_a_config():
    config = {"reward.parts": {"norepeat": {"kind": "repetition", "weight": 2}}}
    config |= {"reward.parts.logged": {"weight": 0.5, "timeout": 5}}
    experiment = load_experiment(config, CALLABLE)
    parts = experiment.settings.reward.parts
    assert {name: part.weight for name, part in parts.items()} == {"norepeat": 2, "logged": 0.5}
    assert parts["logged"].timeout == 5 and not experiment.unread


def test_python_rewards_replace_a_shipped_reward():
    assert list(load_experiment("frames_best", CALLABLE).settings.reward.parts) == ["logged"]


@pytest.mark.parametrize("argument", ["config", "overrides"])
def test_misspelt_part_is_refused_with_the_defined_names(tmp_path, argument):
    arguments = {"config": {}, argument: {"reward.parts.loged.weight": 0.5}}
    with pytest.raises(InputError, match=r"loged is not defined; reward\.parts has logged;"):
        raydialog.train(**arguments, out=tmp_path, rewards={"logged": len})


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ({"reward.kind": "overlap"}, CALLABLE, ["reward.kind=overlap"]),
        ({"reward": {"kind": "overlap", "order": 2}}, ["reward.kind=length"], ["reward.order"]),
        ({"reward.vectors": "glove"}, ["reward.function=a.py:f"], ["reward.vectors"]),
        (
            {"policy.width": 8, "train.learning_rate": 0.1},
            ["policy.model=any"],
            ["policy.width", "train.learning_rate"],
        ),
    ],
)
def test_values_that_cannot_apply_are_named(config, overrides, expected):
    assert list(load_experiment(config, overrides).unread) == expected


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ({"policy.lora": 8, "train.learning_rate": 1e-5}, "policy.model=any"),
        ({"reward.function": "a.py:f", "reward.weight": 2}, "reward.kind=function"),
        ({"reward.kind": "overlap", "reward.order": 2}, "reward.kind=Overlap"),
    ],
)
def test_values_that_still_apply_are_retained(config, override):
    assert load_experiment(config, [override]).given.items() >= config.items()


def test_conflicting_arguments_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"loss\.alpha is given twice"):
        load_experiment({"loss": {"alpha": 1}, "loss.alpha": 2})
    with pytest.raises(InputError, match="give either partner="):
        raydialog.train({}, ["partner.function=a.py:f"], tmp_path, partner=len)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("loss.beta", "; TRL's beta is loss.kl here"),
        ("train.num_generations", "; TRL's num_generations is loss.group here"),
        ("max_completion_length", "; TRL's max_completion_length is data.max_response here"),
        ("loss.epsilon_high", "; TRL's epsilon_high is not supported"),
        ("train.vllm_mode", "; TRL's vllm_mode is not supported"),
        ("train.warmup_step", "; did you mean train.warmup_steps?"),
        ("checks.a.wieght", "; did you mean checks.a.weight?"),
        ("train.colour", ""),
    ],
)
def test_unknown_key_gets_only_correct_advice(key, advice):
    with pytest.raises(InputError) as raised:
        load_experiment({"checks.a.kind": "length"}, {key: 1})
    assert str(raised.value) == f"there is no setting {key}{advice}"


def test_trl_equivalents_exist_and_are_documented():
    page = (SHIPPED.parent / "docs/trl.md").read_text()
    rows = [set(re.findall(r"`(.+?)`", line)) for line in page.splitlines() if line[:1] == "|"]
    for name, key in TRL_EQUIVALENTS.items():
        assert key.replace(".NAME", "") in {*known_keys(Settings), "--out"}
        assert any({name, key} <= row for row in rows), name
