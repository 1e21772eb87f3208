import ast
import html
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import raydialog
from raydialog.analysis.rerun import format_rerun_command, read_stored_settings
from raydialog.analysis.results import TRIALS, Manifest
from raydialog.analysis.sweeps import Sweep, read_sweeps
from raydialog.api import plan_run
from raydialog.config.keys import flatten, validate
from raydialog.config.loading import load_experiment, shipped_configs
from raydialog.config.resolve import unused_keys
from raydialog.config.settings import Settings
from raydialog.storage import Location

JUDGE = {"reward.kind": "judge", "reward.url": "http://localhost:1/v1", "reward.model": "m"}
CUSTOM_CONFIGS = [
    {"loss.alpha": 0.1, "train.epochs": 20},
    {"reward.vectors": "glove", "data.path": "my chats.jsonl", "train.learning_rate": 1e-5},
    {"reward.function": "it's mine.py:score", "loss.mle": 0, "loss.kl": 0.02, "seed": 7},
    {"reward.kind": "sum", "reward.parts.a.kind": "length", "reward.parts.a.weight": -1},
    {"policy.model": "some/model", "policy.lora": 4, "policy.lora_targets": "q,v"},
    {"policy.model": "some/model", "policy.template.enable_thinking": False, "loss.alpha": 0},
    {"partner.function": "user.py:reply", "partner.held_out.rude.kind": "traveller"},
    JUDGE | {"reward.rubric": "Fair, kind; $(and) 'brief' [0-10], kind=callable"},
    {"rllib.algorithm": "PPO", "rllib.options.gamma": 0.9},
]
SMALL_RUN = {"policy.width": 16, "policy.embedding": 16, "loss.alpha": 0.5, "seed": 3}
SMALL_RUN |= {"train.max_steps": 4, "train.batch_size": 8, "actors.samplers": 0}


def load_settings(config, overrides=()):
    """Return the settings that `train` is asked for, before any file is read."""
    return validate(Settings, load_experiment(config, overrides, search=False).given)


def get_used_values(settings):
    unused = unused_keys(settings)
    return {key: value for key, value in flatten(settings.model_dump()) if key not in unused}


def parse_shell_command(command):
    return load_settings({}, shlex.split(command)[2:-2])


def read_rerun_command(output_directory):
    page = (output_directory / "report/index.html").read_text()
    return html.unescape(re.search(r'<pre class="rerun">(.*?)</pre>', page)[1])


def read_weights(output_directory):
    (file,) = output_directory.glob("*/model/model.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize("config", [*shipped_configs(), *CUSTOM_CONFIGS], ids=str)
def test_command_restores_every_used_setting(config):
    if isinstance(config, str):
        settings = load_settings(config, ["reward.path=adem"] * config.startswith("twitter"))
    else:
        settings = validate(Settings, config)
    restored = parse_shell_command(format_rerun_command(settings))
    assert get_used_values(restored) == get_used_values(settings)


def test_command_pins_the_defaults_that_differ_for_a_pretrained_policy():
    config = {"policy.model": "some/model", "reward.function": "mine.py:score"}
    arguments = set(shlex.split(format_rerun_command(validate(Settings, config))))
    assert arguments > {
        *("train.batch_size=56", "train.max_grad_norm=null", "data.max_context=99"),
        *("train.epochs=20", "loss.alpha=0.1", "loss.mle=1", "loss.group=1", "train.select=nll"),
    }


def test_command_for_rllib_has_no_key_that_rllib_rejects():
    command = format_rerun_command(validate(Settings, {"rllib.algorithm": "PPO"}))
    assert not re.search("train.learning_rate|loss.group|loss.estimator", command)


def test_command_for_an_old_sweep_keeps_its_splits(tmp_path):
    stored = {"data": {"path": "chats.jsonl"}, "train": {"evaluate_pairs": 128}}
    (tmp_path / TRIALS).write_text(json.dumps({"trials": {"seed=0": stored}}))
    sweep = Sweep(Location.of(tmp_path), Manifest(format=2, name="old", corpus="chats"), "old")
    command = format_rerun_command(read_stored_settings(sweep, "seed=0"))
    assert {"data.split_version=1", "train.test_pairs=128"} < set(shlex.split(command))


def test_command_for_a_released_lora_run_plans_its_stored_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "released/2", tmp_path / "copy"))
    stored = read_stored_settings(read_sweeps(["lora"])[0], "seed=0")
    arguments = shlex.split(format_rerun_command(stored))[2:-2]
    planned = json.loads(plan_run({}, arguments, "again", search=False).format_json())["settings"]
    expected = get_used_values(stored) | {"data.path": str(Path("chats.jsonl").absolute())}
    assert {key: planned[key] for key in expected} == expected


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not on PATH")
def test_control_characters_are_escaped_and_restored_by_the_shell():
    rubric = "Be \x1b[31mkind\x07!\r\n\tIt's \\n, é, \u202e and \x9b1."
    command = format_rerun_command(validate(Settings, JUDGE | {"reward.rubric": rubric}))
    assert command.isprintable()
    output = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"])
    assert f"reward.rubric={rubric}" in output.decode().split("\0")


@pytest.mark.parametrize(
    "values", [{"reward.rubric": "NUL \0: Ellipsis"}, {"data.columns.text": "text, raw"}]
)
def test_value_that_cannot_be_an_argument_gets_a_python_call(values):
    settings = validate(Settings, JUDGE | {"reward.rubric": "Kind"} | values)
    command = format_rerun_command(settings)
    config, overrides, _ = map(ast.literal_eval, ast.parse(command, mode="eval").body.args)
    assert command.isprintable() and load_settings(config, overrides) == settings


def test_python_call_has_a_placeholder_for_each_function():
    config = {"reward.kind": "sum", "reward.parts.right.kind": "callable"}
    call = format_rerun_command(validate(Settings, config | {"checks.c.kind": "callable"}))
    assert call.startswith("raydialog.train({}, {") and "'checks.c.function': ..." in call
    assert call.endswith("rewards={'right': ...})")


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not on PATH")
def test_shell_command_of_the_page_trains_the_same_weights(dialogues, tmp_path):
    config = SMALL_RUN | {"data.path": dialogues, "data.split_version": 1, "reward.kind": "overlap"}
    raydialog.train(config, out=tmp_path / "first")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-c", read_rerun_command(tmp_path / "first")]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert read_weights(tmp_path / "runs/again") == read_weights(tmp_path / "first")


def test_python_call_of_the_page_trains_the_same_weights(dialogues, tmp_path, monkeypatch):
    def count_characters(contexts, references, responses):
        return [len(response) for response in responses]

    overrides = SMALL_RUN | {"data.path": dialogues, "reward.parts.count_characters.weight": -0.5}
    raydialog.train({}, overrides, tmp_path / "first", rewards=count_characters)
    call = read_rerun_command(tmp_path / "first").replace("...", "function")
    monkeypatch.chdir(tmp_path)
    eval(call, {"raydialog": raydialog, "function": count_characters})
    assert read_weights(tmp_path / "runs/again") == read_weights(tmp_path / "first")
