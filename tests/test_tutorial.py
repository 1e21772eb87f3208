import re
import shlex
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

import raydialog
from raydialog.cli.main import app
from raydialog.config.loading import load_experiment
from raydialog.terminal import printable
from tests.tiny_pretrained import chat_tokenizer, save_tiny

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


def test_the_ported_script_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tmp_path / load_experiment("tutorial").settings.policy.model
    save_tiny(model, "llama", chat_tokenizer(), max_position_embeddings=256)
    shared, _, ours = re.findall(
        r"```python\n(.*?)```", TUTORIAL.with_stem("trl").read_text(), re.S
    )
    # At the page's learning rate, the tiny stand-in's reward changes by less than its noise.
    exec(shared + ours.replace("2e-4", "2e-2"), names := {})
    results = names["outcome"].results
    assert {"reward/correct", "reward/brief"} < set(results) and len(results) > 1
    assert results.sampled_reward.iloc[-1] > results.sampled_reward.iloc[0]
    assert "the starting model" in " ".join(names["outcome"].summary.split())


def test_the_page_on_conversations_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tmp_path / load_experiment("tutorial").settings.policy.model
    save_tiny(model, "llama", chat_tokenizer(), max_position_embeddings=256)
    page = TUTORIAL.with_stem("conversations").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    assert {"partner/terse", "turns"} < set(names["outcome"].results)
    # The tiny stand-in never earns this reward, so there is no gain to test for transfer.
    summary = " ".join(names["outcome"].summary.split())
    assert "partner/terse" in summary.partition("Test split")[2]
    assert "did not improve on the start" in summary


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    # A folder of the model's name stands in for the hub's.
    model = load_experiment("tutorial").settings.policy.model
    tokenizer = chat_tokenizer()
    tokenizer.eos_token = "<|im_end|>"
    save_tiny(tmp_path / model, "llama", tokenizer, max_position_embeddings=256)

    outputs, names = [], {}
    for language, code in re.findall(r"```(bash|python)\n(.*?)```", TUTORIAL.read_text(), re.S):
        if language == "python":
            exec(code, names)
            outputs.append(capsys.readouterr().out)
        elif code.startswith("raydialog "):
            code = code.replace("$(cat rules.txt)", Path("rules.txt").read_text())
            result = CliRunner().invoke(app, shlex.split(code)[1:], "My toaster smells odd.\n")
            assert result.exit_code == 0, result.exception
            outputs.append(result.stdout)
        else:
            subprocess.run(["bash", "-ec", code], check=True)

    assert raydialog.load_results("runs/mine").step.tolist() == [0, 10, 20]
    chat, ours, plain = outputs[-3:]
    assert ours.strip()
    assert ours == plain
    assert chat.strip() == printable(ours)
