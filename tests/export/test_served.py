"""SmolLM2, trained, exported and served on loopback by `transformers serve`."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest

import raydialog
from raydialog.terminal import printable
from tests.distributed.running import RAYDIALOG, Command, listening
from tests.training.test_chat_models import SMOL

pytestmark = pytest.mark.slow
QUESTIONS = ["What is the capital of France?", "And of Côte d'Ivoire? 🙂"]
SYSTEM = "Answer in one short sentence."
MOST_TOKENS = 24


@contextmanager
def served(folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    program = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder.name]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    server = Command([*program, "--host", "127.0.0.1", "--port", port], folder.parent, offline)
    try:
        assert server.until(lambda: listening([server.process])) == {"127.0.0.1"}
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.process.kill()
        server.process.wait()


def command(*arguments, typed=()):
    options = {"input": "\n".join(typed), "capture_output": True, "encoding": "utf-8"}
    done = subprocess.run([*RAYDIALOG, *map(str, arguments)], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_served_model_replies_as_chat_does(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rows = [{"prompt": f"Say {n}.", "response": f"Ahoy, matey! It be {n}."} for n in range(40)]
    given = {"policy.model": SMOL, "policy.lora": 4, "data.max_response": MOST_TOKENS}
    given |= {"loss.alpha": 0, "loss.mle": 1, "reward.kind": "overlap", "actors.samplers": 0}
    given |= {"train.max_steps": 4, "train.batch_size": 2, "train.evaluate_pairs": 2}
    given |= {"train.test_pairs": 2}
    raydialog.train(given, {"train.learning_rate": 0.003}, tmp_path / "out", data=rows)
    command("export", trained := tmp_path / "out/seed=0/last", "--out", tmp_path / "plain")

    with served(tmp_path / "plain") as url:
        create = openai.OpenAI(base_url=url, api_key="none").chat.completions.create
        for system in ("", SYSTEM):
            messages, replies = [{"role": "system", "content": system}] * bool(system), []
            for question in QUESTIONS:
                messages.append({"role": "user", "content": question})
                answer = create(model="plain", messages=messages, max_tokens=MOST_TOKENS)
                replies.append(answer.choices[0].message.content.strip())
                messages.append({"role": "assistant", "content": replies[-1]})
            chatted = command("chat", trained, "--system", system, typed=QUESTIONS)
            assert chatted == "".join(f"{printable(reply)}\n" for reply in replies)
    # The adapters are in it: the model that it started from says something else.
    assert raydialog.load(SMOL).reply(messages[:2]) != replies[0]
