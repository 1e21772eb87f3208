"""`--dry-run` prints the plan that a run opens with, and does nothing else."""

import json
import logging
import socket

import pytest
from typer.testing import CliRunner

from raydialog.cli.main import app
from raydialog.errors import InputError


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_dry_run_writes_nothing_and_contacts_nothing(invoke, dialogues, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a socket was opened"))
    judge = "reward.kind=judge reward.url=http://127.0.0.1:1/v1 reward.model=m reward.rubric=Kind"
    search = ("seed=0,1,2", "loss.alpha=0,1", "train.max_steps=5")
    arguments = (f"data.path={dialogues}", *judge.split(), *search, "--dry-run", "--json")
    plan = json.loads(invoke("tune", *arguments))
    assert [plan["trial_count"], plan["step_count"], plan["uses_ray"]] == [6, 5, True]
    assert plan["settings"]["loss.estimator"] == "grpo"
    assert not list(tmp_path.iterdir())


def test_run_opens_with_the_plan_that_dry_run_prints(invoke, dialogues, caplog):
    caplog.set_level(logging.INFO, "raydialog")
    settings = "reward.kind=overlap reward.weight=2 loss.kl=0.5 policy.width=8 train.max_steps=1"
    arguments = ("train", f"data.path={dialogues}", *settings.split())
    plan = invoke(*arguments, "--dry-run")
    for text in (
        "1 x NLL of the references + 0.1 x (policy gradient + 0.5 x KL)",
        "moving_average, 1 response for each context",
        "2 x overlap",
        "the best validation nll",
        "train / valid / test pairs",
        "without Ray",
    ):
        assert text in plan
    invoke(*arguments)
    assert plan.rstrip() in caplog.messages


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "give a config or"), (("demo", "--json"), "needs --dry-run")]
)
def test_incomplete_command_is_refused(invoke, arguments, message):
    with pytest.raises(InputError, match=message):
        invoke("train", *arguments)
