"""Seeded property tests of split version 2."""

import random
import unicodedata
from collections import Counter

import pytest

from raydialog.config.data import DataSettings
from raydialog.data import matching
from raydialog.data.example import SPLITS, Message
from raydialog.data.hashing import hash_turns, normalize_text
from raydialog.data.prepare import prepare
from raydialog.data.readers.layouts import dialogues_in
from raydialog.data.readers.records import Record
from raydialog.data.splitting import complete_splits
from raydialog.data.trained_on import TrainedOn

SYSTEM_PROMPTS = ["", "Be brief.", "You are a patient tutor.", "Answer in the style of a pirate."]
SPELLINGS = [
    str.upper,
    lambda text: text.rstrip(".?"),
    lambda text: text.replace(" ", "  ").replace(",", " ,"),
    lambda text: f"“{text}”!",
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.translate({code: code + 0xFEE0 for code in range(0x21, 0x7F)}),
]


def generate_sentence(generator, word_count=6):
    words = ["".join(generator.choices("bcdéfghio", k=4)) for _ in range(word_count)]
    return f"{words[0]}, {' '.join(words[1:])}{generator.choice('.?')}"


def build_messages(turns, system=""):
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def build_rows(layout, turns, source, system=""):
    """Return the rows of one conversation, each with its true identity in the column `source`."""
    if layout == "prompts":
        rows = [{"prompt": build_messages(turns[:1], system)}]
    elif layout == "completions":
        rows = [{"prompt": turns[0], "completion": turns[1], "system": system}]
    elif layout == "chats":
        rows = [{"messages": build_messages(turns, system)}]
    else:
        rows = [
            {"prompt": build_messages(turns[:index], system), "completion": turns[index]}
            for index in range(1, len(turns), 2)
        ]
    return [row | {"source": source} for row in rows]


def generate_rows(layout, seed, count=120):
    """Return rows with one to eight near-duplicates of each of `count` conversations."""
    generator, rows = random.Random(seed), []
    for source in range(count):
        turns = [generate_sentence(generator, generator.randint(2, 8)) for _ in range(4)]
        for _ in range(generator.randint(1, 8)):
            variant = [generator.choice(SPELLINGS)(turn) for turn in turns]
            if layout == "completions":
                variant[1] = generate_sentence(generator)
            rows += build_rows(layout, variant, source, generator.choice(SYSTEM_PROMPTS))
    generator.shuffle(rows)
    return rows


@pytest.fixture
def prepare_rows(write_rows):
    return lambda rows, **settings: prepare(DataSettings(path=str(write_rows(rows)), **settings))


def get_assignments(corpus):
    """Map each `source` to the set of its (split, conversation) pairs."""
    assignments = {}
    for name, split in zip(SPLITS, corpus.splits, strict=True):
        for example, number in zip(
            split.examples(range(len(split))), split.conversations, strict=True
        ):
            assignments.setdefault(example.columns["source"], set()).add((name, int(number)))
    return assignments


def get_split_names(corpus):
    return {source: {name for name, _ in a} for source, a in get_assignments(corpus).items()}


def assert_one_conversation_per_source(corpus, source_count):
    assignments = get_assignments(corpus).values()
    assert all(len(assignment) == 1 for assignment in assignments)
    assert len(set().union(*assignments)) == source_count
    assert len(corpus.train) > len(corpus.valid) + len(corpus.test)
    assert not any(corpus.trained_on.covers(split).any() for split in corpus.splits[1:])
    assert not corpus.has_ungrouped_rows


LAYOUTS = pytest.mark.parametrize("layout", ["prompts", "completions", "chats", "growing"])


@LAYOUTS
@pytest.mark.parametrize("seed", range(2))
def test_near_duplicates_are_one_conversation(prepare_rows, layout, seed):
    assert_one_conversation_per_source(prepare_rows(generate_rows(layout, seed)), 120)


@LAYOUTS
def test_added_rows_and_edited_system_prompts_move_no_conversation(prepare_rows, layout):
    rows = generate_rows(layout, seed=2)
    subset = [row for row in rows if row["source"] < 80]
    expected = get_split_names(prepare_rows(subset[: None if layout == "growing" else 200]))
    actual = get_split_names(prepare_rows(rows[::-1]))
    assert {source: actual[source] for source in expected} == expected
    for row in rows:
        for message in row.get("messages") or row["prompt"]:
            if isinstance(message, dict) and message["role"] == "system":
                message["content"] += " Always."
    edited = [row | {"system": "Another instruction."} for row in rows]
    assert get_split_names(prepare_rows(edited)) == actual


@pytest.mark.parametrize("layout", ["chats", "growing"])
@pytest.mark.parametrize("has_personas", [False, True])
@pytest.mark.parametrize("opening", [["Hi"], ["Hi", "Hello"], ["Hello, I need help with a thing."]])
def test_a_shared_opening_does_not_merge_conversations(prepare_rows, layout, has_personas, opening):
    generator, rows = random.Random(3), []
    for source in range(100):
        turns = [*opening, *(generate_sentence(generator) for _ in range(6 - len(opening)))]
        rows += build_rows(layout, turns, source, f"You are agent {source}." * has_personas)
    corpus = prepare_rows(rows)
    assert sum(len(set(split.conversations)) for split in corpus.splits) in (100, 101)
    assert all(len(set(split.conversations)) >= 4 for split in corpus.splits)


def test_one_greeting_with_many_replies_is_many_conversations(prepare_rows):
    generator = random.Random(4)
    turns = (["Hi", generate_sentence(generator)] for _ in range(100))
    rows = [row for n, pair in enumerate(turns) for row in build_rows("completions", pair, n)]
    assert_one_conversation_per_source(prepare_rows(rows), 100)


@pytest.mark.parametrize("layout", ["prompts", "completions"])
@pytest.mark.parametrize("requests", [["Go."], ["Please summarise the text above.", "Translate."]])
def test_tasks_in_the_system_prompt_are_split_by_task(prepare_rows, layout, requests):
    def build_corpus(template):
        generator, rows = random.Random(5), []
        for source in range(100):
            task = generate_sentence(generator)
            for request in requests:
                turns = [request, generate_sentence(generator)]
                for spelling in (task, task.upper().rstrip(".?")):
                    rows += build_rows(layout, turns, source, template.format(spelling))
        return prepare_rows(rows)

    corpus = build_corpus("Your task: {} Be brief.")
    assert_one_conversation_per_source(corpus, 100)
    assert corpus.trained_on.covers(corpus.train).all()
    edited = build_corpus("You are an expert. Your task: {} Be very brief.")
    assert get_split_names(edited) == get_split_names(corpus)


@pytest.mark.parametrize("seed", range(3))
def test_versions_that_coverage_would_match_stay_in_one_split(prepare_rows, seed):
    generator, rows = random.Random(seed), []
    for source in range(150):
        turns = [generate_sentence(generator) for _ in range(8)]
        edited = [generate_sentence(generator), *turns[1:]]
        versions = [turns[2:], turns[:4], edited, [*turns, "Thanks.", "Goodbye."]]
        for version in (turns, *generator.sample(versions, 2)):
            rows += build_rows("chats", version, source)
    assert_one_conversation_per_source(prepare_rows(rows), 150)


@pytest.mark.parametrize("layout", ["prompts", "completions"])
def test_coverage_of_supplied_splits_ignores_punctuation_and_system_prompts(
    write_rows, tmp_path, layout
):
    rows = generate_rows(layout, seed=6, count=60)
    write_rows([row for row in rows if row["source"] < 30], "train.jsonl")
    other_rows = [row | {"system": "A new instruction."} for row in rows]
    for row in other_rows if layout == "completions" else ():
        row["completion"] += " And more."
    for name in ("valid", "test"):
        write_rows(other_rows, f"{name}.jsonl")
    corpus = prepare(DataSettings(path=str(tmp_path)))
    expected = [e.columns["source"] < 30 for e in corpus.test.examples(range(len(rows)))]
    assert corpus.trained_on.covers(corpus.test).tolist() == expected
    assert len(set(corpus.test.conversations)) == 60


@pytest.mark.parametrize(("record_version", "split_version"), [(1, 2), (2, 1)])
def test_a_record_covers_a_corpus_of_the_other_version(prepare_rows, record_version, split_version):
    generator = random.Random(7)
    chats = [[generate_sentence(generator) for _ in range(4)] for _ in range(100)]
    rows = [row for n, chat in enumerate(chats) for row in build_rows("chats", chat, n, "Be kind.")]
    original = prepare_rows(rows, split_version=record_version)
    corpus, split_names = prepare_rows(rows, split_version=split_version), get_split_names(original)
    examples = corpus.test.examples(range(len(corpus.test)))
    expected = [split_names[example.columns["source"]] == {"train"} for example in examples]
    assert any(expected) and not all(expected)
    assert original.trained_on.covers(corpus.test).tolist() == expected
    union = TrainedOn.from_bytes((original.trained_on | corpus.trained_on).to_bytes())
    assert union == original.trained_on | corpus.trained_on
    assert union.covers(corpus.test).tolist() == expected and union.covers(corpus.train).all()


def test_named_corpora_ignore_the_split_version():
    old, new = (prepare(DataSettings(path="demo", split_version=version)) for version in (1, 2))
    assert old.fingerprint == new.fingerprint and old.trained_on == new.trained_on
    assert old.test.conversations.tolist() == new.test.conversations.tolist()


def test_comparisons_grow_linearly_when_every_conversation_shares_turns(monkeypatch):
    calls, is_match = [], matching._is_match
    monkeypatch.setattr(matching, "_is_match", lambda *args: calls.append(0) or is_match(*args))
    rows = [
        {"turns": ["Hello there.", "Hi.", f"Question {n // 5}", f"Answer {n}", f"{n}?", f"{n}!!"]}
        for n in range(1000)
    ]
    dialogues = list(dialogues_in((Record.of(row, "row") for row in rows), Counter()))
    complete_splits({"train": dialogues}, 2)
    assert 0 < len(calls) <= 12 * len(rows)


def test_normalization_keeps_punctuation_that_is_content():
    texts = [
        *("2 + 3", "2 - 3", "2 * 3", "2 / 3", "23", "2.3", "2:3", "2 * -3", "$23"),
        *("Balanced? (()(", "Balanced? (())", "???", "...", "I 💚 it", "I 💔 it"),
    ]
    assert len(set(map(normalize_text, texts))) == len(texts)
    assert normalize_text("What’s 1,000 − 2.5?") == normalize_text("whats 1000-2.5")
    assert normalize_text("ﬁne, STRASSE\u200b。") == normalize_text("Fine Straße")


def test_version_2_hashes_are_fixed_because_model_directories_store_them():
    turns = [Message("user", "Hello,  World"), Message("system", "hello world!")]
    assert hash_turns(turns, 2).tolist() == [0x5E644672268C4E60, 0x5E644672268C4E60 | 8]


def test_conversations_with_several_openings_are_not_held_out_more_often():
    generator, rows = random.Random(0), []
    for source in range(400):
        prompt, reply = generate_sentence(generator), generate_sentence(generator)
        rows += [
            {"messages": build_messages([f"{prompt} {ending}", reply]), "dialogue_id": source}
            for ending in ("now", "please", "today", "thanks")
        ]
    records = (Record.of(row, "row") for row in rows)
    splits = complete_splits({"train": list(dialogues_in(records, Counter()))}, version=2).dialogues
    assert len(splits["train"]) / len(rows) == pytest.approx(0.8, abs=0.06)
