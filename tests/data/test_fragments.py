import random

import pytest

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare


@pytest.fixture(scope="module")
def chats():
    return [example.context for example in prepare(DataSettings()).train.dialogues()[:300]]


def cut_windows(chats, length, step=2, has_ids=False):
    return [
        {"context": chat[max(index - length, 0) : index], "response": chat[index]}
        | ({"dialogue_id": number} if has_ids else {})
        for number, chat in enumerate(chats)
        for index in range(1, len(chat), step)
    ]


def shuffle(rows):
    return random.Random(0).sample(rows, len(rows))


def is_flagged(path, **settings):
    return prepare(DataSettings(path=str(path), **settings)).has_ungrouped_rows


@pytest.mark.parametrize(("length", "step"), [(1, 2), (1, 1), (2, 2), (3, 2)])
def test_fragments_are_flagged_unless_they_have_ids(write_rows, chats, caplog, length, step):
    assert not is_flagged(write_rows(shuffle(cut_windows(chats, length, step, has_ids=True))))
    path = write_rows(shuffle(cut_windows(chats, length, step)))
    assert is_flagged(path) and is_flagged(path), "the second call reads the cache"
    assert caplog.text.count("no verdict; add a dialogue_id to each row, or supply") == 2


def test_fragments_are_flagged_in_split_version_1(write_rows, chats):
    assert is_flagged(write_rows(cut_windows(chats, 1)), split_version=1)


def test_a_supplied_test_split_is_not_flagged(write_rows, chats, tmp_path):
    write_rows(cut_windows(chats[:250], 1), "train.jsonl")
    assert is_flagged(tmp_path)
    write_rows(cut_windows(chats[250:], 1), "test.jsonl")
    assert not is_flagged(tmp_path)


def test_ordered_fragments_are_flagged_in_another_language(write_rows, chats):
    rotate = str.maketrans("abcdefghijklmnopqrstuvwxyz", "бвгдежзиклмнопрстуфхцчшщэю")
    encoded = [[turn.lower().translate(rotate) for turn in chat] for chat in chats]
    assert is_flagged(write_rows(cut_windows(encoded, 1)))


ORDINARY_LAYOUTS = {
    "whole chats": lambda chats: [{"turns": chat} for chat in chats],
    "growing contexts": lambda chats: cut_windows(chats, 100),
    "first exchanges": lambda chats: cut_windows([chat[:2] for chat in chats], 1),
    "last replies": lambda chats: [{"context": c[:-1], "response": c[-1]} for c in chats],
    "prompts": lambda chats: [{"prompt": turn} for chat in chats for turn in chat[::2]],
    "labels": lambda chats: [
        {"prompt": turn, "completion": "neutral"} for chat in chats for turn in chat[::2]
    ],
    "template": lambda chats: [{"prompt": f"OK, {c[0]}", "completion": c[1]} for c in chats],
    "small vocabulary": lambda chats: [
        {"turns": [f"w{n % 7} w{n // 7 % 7} w{n // 49}", f"w{n % 7} w1"]} for n in range(400)
    ],
    "squares": lambda chats: [{"prompt": f"{n}", "completion": f"{n * n}?"} for n in range(300)],
}


@pytest.mark.parametrize("layout", ORDINARY_LAYOUTS)
@pytest.mark.parametrize("order", [list, shuffle])
def test_ordinary_data_is_not_flagged(write_rows, chats, layout, order):
    assert not is_flagged(write_rows(order(ORDINARY_LAYOUTS[layout](chats))))


@pytest.mark.parametrize("join", [list, " ".join])
def test_long_contexts_that_end_conversations_are_not_taken_for_continuations(write_rows, join):
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefgh", k=6)) for _ in range(1000)]
    chats = [[" ".join(generator.sample(words, 10)) + "?" for _ in range(8)] for _ in range(120)]
    rows = [row | {"context": join(row["context"])} for row in cut_windows(chats, 100)]
    assert not is_flagged(write_rows(rows))
