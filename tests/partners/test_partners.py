"""Partners as users bring them: functions, models and endpoints, and how they fail."""

import json
import logging
import re
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import raydialog
from raydialog import InputError, Turn
from raydialog.config.loading import load_experiment
from raydialog.data.example import Example
from raydialog.data.readers.turns import as_messages
from raydialog.training.task import Tasks
from tests.endpoints import JsonHandler, serving
from tests.tiny import tiny_values

ROWS = [{"prompt": f"w{n % 7} w{n % 5} number {n}", "goal": f"w{n % 2}"} for n in range(300)]
SMALL = {
    "policy": {"width": 16, "embedding": 16},
    "data.max_response": 3,
    "partner.max_turns": 3,
    "train": {"batch_size": 16, "max_steps": 4, "learning_rate": 0.03, "precision": "float32"},
    "actors.samplers": 0,
}
TALK = [
    {"role": "system", "content": "secret"},
    {"role": "user", "content": "w1"},
    {"role": "assistant", "content": "w2"},
]
CONVERSATION = Example(as_messages(TALK), columns={"goal": "w0"})


def partner_of(dialogues, callables=None, **partner):
    values = tiny_values(dialogues, reward__kind="repetition") | {"partner": partner}
    return Tasks(callables).of(load_experiment(values).settings).partners.training


def likes(word):
    return lambda messages: Turn("w5", reward=messages[-1]["content"].split().count(word))


def test_the_verdict_says_to_which_held_out_partner_the_gain_carries_over(tmp_path):
    held_out = {
        f"partner.held_out.{n}.function": likes(w) for n, w in [("alike", "w1"), ("other", "w2")]
    }
    longer = {"train.max_steps": 1, "loss.alpha": 1}
    start = raydialog.train(SMALL, longer, tmp_path / "start", data=ROWS, partner=likes("w9"))
    given = held_out | {
        "train.max_steps": 30,
        "train.start_from": start.best_model,
        "data.max_response": 1,
    }
    outcome = raydialog.train(SMALL, given, tmp_path / "out", data=ROWS, partner=likes("w1"))
    said = " ".join(outcome.summary.split())
    assert "The reward rose" in said and "gain carries over to the held-out partner alike" in said
    assert "The gain does not carry over to the held-out partner other" in said
    assert re.search(
        r"After training \(seed 0, step \d+\), a conversation that earned 3.000: user", said
    )
    last = outcome.results.iloc[-1]
    assert (last["turns"], last["reward"], last["partner/other"] < 0.5) == (3, 3, True)
    assert "a conversation that earned 3.000" in (tmp_path / "out/report/index.html").read_text()
    with pytest.raises(InputError, match="a held-out partner must play no part"):
        selected = given | {"train.select": "partner/alike"}
        raydialog.train(SMALL, selected, tmp_path / "no", data=ROWS, partner=likes("w1"))


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_function_in_a_file_gets_the_messages_a_generator_and_the_columns(tmp_path, keyword):
    (tmp_path / "own.py").write_text(
        "import raydialog\n"
        f"{keyword} user(messages, rng, **columns):\n"
        "    said = ' '.join([*(m['content'] for m in messages), columns['goal']])\n"
        "    return raydialog.Turn(said, rng.random(), done=True)\n"
    )
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    partner = partner_of(data, function=f"{tmp_path}/own.py:user")
    first, second = partner.answer([CONVERSATION] * 2, seed=1)
    assert (first.text, first.done) == ("secret w1 w2 w0", True) and first.reward != second.reward
    assert partner.answer([CONVERSATION] * 2, seed=1) == [first, second]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError: .*own.py line \d"),
        ("return 7", "returned 7, and not text, None or a raydialog.Turn"),
        ("return raydialog.Turn('a', float('nan'))", "returned .*nan"),
        ("time.sleep(60)", "gave no answer in 1 s"),
        ("os._exit(3)", "ended its process"),
    ],
)
def test_a_failing_function_is_retried_then_named_and_nothing_is_lost(tmp_path, fault, message):
    def write(body):
        (tmp_path / "own.py").write_text(
            "import os, pathlib, raydialog, time\n"
            "def user(messages, rng):\n"
            f"    calls = pathlib.Path({str(tmp_path / 'calls')!r})\n"
            "    with calls.open('a') as file:\n"
            "        file.write('.')\n"
            f"    if calls.stat().st_size == 40 or calls.stat().st_size > 450:\n        {body}\n"
            "    return raydialog.Turn('w5', rng.random())\n"
        )

    def train(out, *overrides):
        given = {"partner.function": f"{tmp_path}/own.py:user", "partner.timeout": 1}
        given |= {"train.evaluate_pairs": 2} | dict(overrides)
        raydialog.train(SMALL, given, tmp_path / out, data=ROWS)
        return (tmp_path / out / "seed=0/last/model.safetensors").read_bytes()

    write(fault)
    with pytest.raises(InputError, match=rf"partner .*own.py:user {message}.*, 3 times in a row$"):
        train("out")
    (checkpoint,) = (tmp_path / "out/seed=0/checkpoints").iterdir()
    assert checkpoint.name.startswith(("step-000000001", "step-000000002"))
    write("pass")
    with pytest.raises(InputError, match="whose partner has changed") as error:
        train("out")
    acceptance = re.search(r"(train\.accept_edit)=(\w+)", str(error.value)).groups()
    assert train("out", acceptance) == train("undisturbed")


def test_a_partner_that_now_answers_otherwise_does_not_resume(tmp_path):
    raydialog.train(SMALL, out=tmp_path, data=ROWS, partner=lambda messages: "w1")
    with pytest.raises(InputError, match="whose partner has changed"):
        raydialog.train(SMALL, out=tmp_path, data=ROWS, partner=lambda messages: "w2")


def test_a_partner_whose_data_file_has_changed_does_not_resume(tmp_path):
    def reads(messages):
        return (tmp_path / "says.txt").read_text()

    (tmp_path / "says.txt").write_text("w1")
    raydialog.train(SMALL, out=tmp_path / "out", data=ROWS, partner=reads)
    (tmp_path / "says.txt").write_text("w2")
    with pytest.raises(InputError, match="whose partner has changed"):
        raydialog.train(SMALL, out=tmp_path / "out", data=ROWS, partner=reads)


def test_a_callable_that_hangs_is_left_behind(dialogues):
    with pytest.raises(InputError, match=r"partner <lambda> gave no answer in 0.1 s.*, 3 times"):
        partner_of(dialogues, {"partner": lambda m: time.sleep(1)}, kind="callable", timeout=0.1)


def test_a_model_of_ours_answers_from_the_users_side(tmp_path, dialogues):
    values = tiny_values(dialogues, loss__alpha=0, actors__samplers=0, train__learning_rate=0.05)
    folder = raydialog.train(
        values | {"train.epochs": 20, "train.select": "bleu2", "data.split_version": 1},
        out=tmp_path,
    ).best_model
    partner = partner_of(dialogues, model=folder, instructions="want {goal}", temperature=0)
    roles = zip(["system", "assistant", "user"], ["want w0", "w1", "w2 w3 w4 w5"], strict=True)
    expected = raydialog.load(folder).reply([{"role": r, "content": text} for r, text in roles])
    conversation = replace(
        CONVERSATION, messages=as_messages([*TALK[:2], TALK[2] | {"content": "w2 w3 w4 w5"}])
    )
    assert expected and partner.answer([conversation], 0) == [Turn(expected)]


class Handler(JsonHandler):
    def do_POST(self):
        server, request = self.server, self.received()
        with server.lock:
            server.requests.append(request)
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
            status = server.statuses.pop() if server.statuses else 200
        time.sleep(0.02)
        with server.lock:
            server.busy -= 1
        answer = {"choices": [{"message": {"role": "assistant", "content": "Thanks. [END]"}}]}
        refusal = {"error": {"message": f"Bad key {self.headers['Authorization']}"}}
        self.send(status, {200: answer, 202: {}}.get(status, refusal))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    with serving(Handler, monkeypatch) as server:
        server.lock, server.statuses = threading.Lock(), []
        server.busy = server.most_busy = 0
        yield server


def test_an_endpoint_is_asked_a_few_at_a_time_and_again_after_a_failure(server, dialogues):
    partner = partner_of(
        dialogues, url=server.url, model="m", instructions="want {goal}", concurrency=3
    )
    server.statuses += [429, 202]
    assert partner.answer([CONVERSATION] * 9, 0) == [Turn("Thanks.", done=True)] * 9
    assert (len(server.requests), server.most_busy) == (1 + 9 + 2, 3)
    seen = [(turn["role"], turn["content"]) for turn in server.requests[-1]["messages"]]
    assert seen == [("system", "want w0"), ("assistant", "w1"), ("user", "w2")]


def test_an_endpoints_key_reaches_no_message_or_file(server, tmp_path, caplog):
    caplog.set_level(logging.INFO, "raydialog")
    given = [
        f"partner.url={server.url}",
        "partner.model=m",
        "partner.api_key_env=OPENAI_API_KEY",
        "partner.instructions=Be brief, or go.",
    ]
    raydialog.train(SMALL, [*given, "reward.kind=repetition"], tmp_path, data=ROWS[:30])
    assert not any(
        b"sk-private" in f.read_bytes() for f in Path(tmp_path).rglob("*") if f.is_file()
    )
    server.statuses += [401]
    with pytest.raises(InputError, match=r"partner m: .* failed: .*Bad key Bearer \.\.\.") as error:
        raydialog.train(SMALL, [*given, "reward.kind=repetition"], tmp_path, data=ROWS[:30])
    assert "sk-private" not in f"{error.value}{caplog.text}"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["partner.model=m"], "nothing gives a reward"),
        (["partner.kind=traveller", "reward.kind=overlap"], "overlap needs a reference"),
        (["partner.kind=endpoint", "partner.model=m"], "needs its url"),
        (["partner.url=http://me:key@host/v1", "partner.model=m"], "that api_key_env names"),
        (["partner.max_turns=3"], "partner.kind must be set"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_experiment({}, overrides)


def test_the_traveller_books_only_its_own_citys_hotel(dialogues):
    replies = ["How about the Pine Lodge?", "The Blue Tile or the Pine Lodge?", "Which month?"]
    asked = [
        Example(
            as_messages(
                [{"role": "user", "content": "To Oslo."}, {"role": "assistant", "content": r}]
            )
        )
        for r in replies
    ]
    turns = partner_of(dialogues, kind="traveller").answer(asked, 0)
    assert [(turn.reward, turn.done) for turn in turns] == [(1, True), (0, True), (-0.2, False)]
