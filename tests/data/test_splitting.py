import random
import re
from collections import Counter

import pytest

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.data.readers.layouts import dialogues_in
from raydialog.data.readers.records import Record
from raydialog.data.readers.turns import as_dialogue
from raydialog.data.splitting import complete_splits
from raydialog.errors import InputError
from tests.tiny import write_dialogues


def chat(n):
    return [f"<{n}> turn {place}." for place in range(6)]


def split(conversations):
    splits, *_ = complete_splits({"train": [as_dialogue(c, Counter()) for c in conversations]}, 2)
    return {name: {d.turns[-1].content for d in dialogues} for name, dialogues in splits.items()}


def test_order_and_new_dialogues_move_nothing():
    before, after = split(map(chat, range(500))), split(map(chat, reversed(range(1000))))
    assert all(before[name] <= after[name] for name in before)
    assert 70 < len(after["valid"]) < 130 and 70 < len(after["test"]) < 130


@pytest.mark.parametrize("copies", [2, 9])
def test_copies_stay_together(copies):
    found = split([chat(n) for _ in range(copies) for n in range(100)])
    assert sum(map(len, found.values())) == 100


@pytest.mark.parametrize("count", range(3, 12))
def test_a_tiny_corpus_has_no_empty_split(count):
    for start in range(20):
        assert all(split(map(chat, range(start, start + count))).values())


def test_too_few_dialogues_are_refused():
    with pytest.raises(InputError, match="at least 3 different dialogues, and there are only 2"):
        split([chat(1), chat(2), chat(1)])


ROWS = {
    "history": (True, lambda n, turns: {"context": turns}),
    "joined": (True, lambda n, turns: {"context": "\n".join(turns)}),
    "ids": (True, lambda n, turns: {"Dialogue ID": n, "context": turns[-1]}),
    "labelled": (True, lambda n, turns: {"context": " | ".join(f"A: {t}" for t in turns)}),
    "window": (False, lambda n, turns: {"context": turns[-2:]}),
}


@pytest.mark.parametrize("layout", ROWS)
@pytest.mark.parametrize("opening", [[], ["hi", "hello, how can I help?"]])
def test_the_rows_of_one_dialogue_stay_together(write_rows, pairs_in, layout, opening):
    shuffled, row = ROWS[layout]
    chats = [opening + chat(n) for n in range(100)]
    rows = [
        {**row(n, turns[:place]), "response": turns[place]}
        for n, turns in enumerate(chats)
        for place in range(1, len(turns), 2)
    ]
    if shuffled:
        random.Random(0).shuffle(rows)
    found = pairs_in(write_rows(rows)).values()
    owners = [{pair[-1].split()[0] for pair in pairs} - {"hello,"} for pairs in found]
    assert sum(map(len, owners)) == 100
    assert min(map(len, owners)) >= 4


def test_several_replies_to_one_context_stay_together(write_rows, pairs_in):
    rows = [
        {"context": f"what shall we say to {n}?", "response": f"r{n} {k}"}
        for n in range(50)
        for k in range(6)
    ]
    found = pairs_in(write_rows(rows)).values()
    assert sum(len({context for context, _ in pairs}) for pairs in found) == 50


def split_rows(rows):
    """The rows of context and response in each split, and the notices."""
    dialogues = list(dialogues_in((Record.of(row, "row") for row in rows), Counter()))
    splits, notices, _ = complete_splits({"train": dialogues}, 2)
    found = {name: [tuple(t.content for t in d.turns) for d in splits[name]] for name in splits}
    return {name: sorted(pairs) for name, pairs in found.items()}, " ".join(notices)


def rows_of(chats, context=lambda turns: turns):
    return [
        {"context": context(turns[:place]), "response": turns[place]}
        for turns in chats
        for place in range(1, len(turns), 2)
    ]


def long_chat(n):
    return [f"Turn {place} of chat{n}." for place in range(10)]


def conversations_in(splits):
    """How many of the long chats have rows in each split."""
    return [len(set(re.findall(r"chat\d+", str(pairs)))) for pairs in splits.values()]


WINDOWS = {
    "two turns": lambda turns: turns[-2:],
    "three turns": lambda turns: turns[-3:],
    "joined": lambda turns: " ".join(turns[-3:]),
    "separated": lambda turns: "</s>".join(turns[-3:]),
    "labelled": lambda turns: "Be brief. " + "".join(f"A: {t}\n" for t in turns[-3:]) + "B:",
    "words": lambda turns: " ".join(" ".join(turns).split()[-11:]),
}


@pytest.mark.parametrize("copies", [1, 6])
@pytest.mark.parametrize("window", WINDOWS)
def test_windows_of_recent_turns_stay_together_in_any_order(window, copies):
    rows = rows_of(map(long_chat, range(100)), WINDOWS[window]) * copies
    in_order, _ = split_rows(rows)
    random.Random(0).shuffle(rows)
    assert split_rows(rows)[0] == in_order
    assert sum(conversations_in(in_order)) == 100
    assert min(conversations_in(in_order)) >= 4


@pytest.mark.parametrize("prompt", ["What shall we say to chat{}?", "chat{}?"])
@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize("replies", [5, 30])
def test_many_replies_to_one_prompt_stay_together_in_any_order(prompt, ids, replies):
    rows = [
        {"context": prompt.format(n), "response": f"reply {k}", "dialogue_id": f"{n} {k}" * ids}
        for n in range(50)
        for k in range(replies)
    ]
    random.Random(0).shuffle(rows)
    assert sum(conversations_in(split_rows(rows)[0])) == 50


@pytest.mark.parametrize(
    "replies", [["yes", "no"], ["A", "B", "C", "D"], ["4"], ["agree with all of the statement"]]
)
@pytest.mark.parametrize("whole", [False, True])
def test_short_replies_that_the_prompts_name_link_nothing(replies, whole):
    pairs = [(f"{' or '.join(replies)}: item {n}?", replies[n % len(replies)]) for n in range(300)]
    rows = [{"turns": [c, r]} if whole else {"context": c, "response": r} for c, r in pairs]
    assert "of 300 dialogues" in split_rows(rows)[1]


@pytest.mark.parametrize("window", [lambda turns: turns, WINDOWS["three turns"]])
def test_a_long_greeting_does_not_make_a_corpus_one_lump(window):
    chats = [["Hello, I could do with some help.", *long_chat(n)[1:]] for n in range(100)]
    splits, notices = split_rows(rows_of(chats, window))
    assert "of 100 dialogues" in notices and sum(conversations_in(splits)) == 100


def test_stock_exchanges_do_not_chain_conversations_that_have_ids():
    # Each conversation has an exchange in common with the next.
    rows = [
        {"context": f"stock question {n + k}", "response": f"answer {n + k}", "dialogue_id": n}
        for n in range(100)
        for k in range(2)
    ]
    assert "of 100 dialogues" in split_rows(rows)[1]


def test_rows_that_may_lack_earlier_turns_are_told_to_have_an_id():
    chats = list(map(long_chat, range(20)))
    assert "add a dialogue_id" in split_rows(rows_of(chats, lambda turns: turns[-1]))[1]
    assert "dialogue_id" not in split_rows(rows_of(chats))[1]
    assert "dialogue_id" not in split_rows([{"turns": turns[:2]} for turns in chats])[1]


def test_whole_dialogues_keep_the_splits_that_stored_sweeps_have(tmp_path):
    path = write_dialogues(tmp_path / "dialogues.jsonl", dialogues=600)
    assert prepare(DataSettings(path=str(path), split_version=1)).fingerprint == "ff057ac2732955d7"


@pytest.mark.parametrize("step", [1, -1])
def test_rows_in_order_are_linked_even_by_replies_that_many_conversations_have(
    write_rows, pairs_in, step
):
    asked = "what can i do for you?", "for how many nights?"
    chats = [[f"<{n}> hi", asked[0], f"<{n}> a", asked[1], f"<{n}> b", "ok"] for n in range(100)]
    rows = [
        {"context": turns[max(0, place - 2) : place], "response": turns[place]}
        for turns in chats
        for place in (1, 3, 5)
    ]
    found = pairs_in(write_rows(rows[::step])).values()
    assert sum(len({pair[-2].split()[0] for pair in pairs}) for pairs in found) == 100


def test_labels_do_not_chain_the_single_exchanges_of_a_file_of_dialogues():
    quiz = [[f"Question {n}: a, b or c?", "abc"[n % 3]] for n in range(300)]
    splits, *_ = complete_splits(
        {"train": [as_dialogue(c, Counter()) for c in [*quiz, chat(0)]]}, 2
    )
    assert min(map(len, splits.values())) > 15
