import pickle
import random

import pytest

from raydialog.config.data import DataSettings
from raydialog.data.example import Message
from raydialog.data.hashing import hash_turns
from raydialog.data.prepare import prepare
from raydialog.data.trained_on import TrainedOn
from tests.tiny import write_dialogues

HELLO = ["Hello there, is anybody in?", "Hello, how can I help you today?"]
BYE = ["Thank you, that will be all.", "You are welcome, goodbye."]


def chat(n, turns=6):
    return [f"This is turn {place} of conversation {n}." for place in range(turns)]


@pytest.fixture
def corpus_of(write_rows, tmp_path):
    """A corpus with given splits, whose valid and test splits are the same."""

    def make(train, test, **settings):
        for name, rows in {"train": train, "valid": test, "test": test}.items():
            write_rows([{"turns": r} if isinstance(r, list) else r for r in rows], f"{name}.jsonl")
        return prepare(DataSettings(path=str(tmp_path), **settings))

    return make


def covered(corpus):
    return corpus.trained_on.covers(corpus.test).tolist()


def with_prompt(turns):
    roles = ["system", *["user", "assistant"] * len(turns)]
    texts = ["You are a helpful assistant.", *turns]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


CHANGES = {
    "none": lambda turns: turns,
    "case and spacing": lambda turns: [t.upper().replace(" ", "  ") for t in turns],
    "appended": lambda turns: turns + BYE,
    "prepended": with_prompt,
    "both": lambda turns: with_prompt(turns + BYE),
    "end removed": lambda turns: turns[:-2] or turns,
    "start removed": lambda turns: turns[2:] or turns,
    "reply edited": lambda turns: [turns[0], "Something else.", *turns[2:]],
}


@pytest.mark.parametrize("turns", [2, 4, 10])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_training_conversation_is_covered_and_no_other(corpus_of, change, turns):
    train = [chat(n, turns) for n in range(20)]
    corpus = corpus_of(train, [CHANGES[change](chat(n, turns)) for n in range(10, 30)])
    assert covered(corpus) == (corpus.test.conversations < 10).tolist()


def test_one_branch_of_a_conversation_is_covered_after_turns_were_appended(corpus_of):
    train = [chat(0, 4), chat(0, 4) + chat(1)]
    assert all(covered(corpus_of(train, [chat(0, 4) + BYE])))


def test_rows_of_a_training_dialogue_are_covered(corpus_of):
    rows = [
        {"context": chat(n)[max(place - 3, 0) : place], "response": chat(n)[place]}
        for n in (1, 2)
        for place in (1, 3, 5)
    ]
    assert covered(corpus_of([chat(0), chat(1)], rows)) == [True] * 3 + [False] * 3


@pytest.mark.parametrize("trained", [1, 20])
def test_stock_exchanges_cover_only_the_pair_that_is_the_same(corpus_of, trained):
    train = [HELLO + chat(n, 2) + BYE for n in range(trained)]
    assert covered(corpus_of(train, [HELLO + chat(99, 2) + BYE])) == [True, False, False]


def test_a_short_opening_is_covered_only_as_part_of_a_copy(corpus_of):
    train = [["hi", "hello", *chat(n, 2)] for n in range(9)]
    test = [["hi", "hello", *chat(99, 2)], train[0]]
    assert covered(corpus_of(train, test)) == [False, False, True, True]
    assert covered(corpus_of(train, [["hi", "hello"]])) == [True]


@pytest.mark.parametrize("layout", [list, with_prompt])
def test_the_same_answer_to_another_question_is_not_covered(corpus_of, layout):
    rows = [layout([f"Question number {n} is this?", f"{BYE[1]} {n % 10}"]) for n in range(30)]
    assert not any(covered(corpus_of(rows[:20], rows[20:])))


def test_invented_dialogues_of_few_words_are_not_confused(tmp_path):
    corpus = prepare(DataSettings(path=str(write_dialogues(tmp_path / "dialogues.jsonl"))))
    assert corpus.trained_on.covers(corpus.train).all()
    assert not corpus.trained_on.covers(corpus.valid).any()
    assert not any(covered(corpus))


def test_the_record_ignores_tokens_limits_and_order(corpus_of):
    train = [chat(n) for n in range(9)]
    first = corpus_of(train, [chat(99)]).trained_on
    random.Random(0).shuffle(train)
    second = corpus_of(train, [chat(98)], tokens="bpe", max_context=3, max_response=2).trained_on
    assert first.to_bytes() == second.to_bytes()
    assert b"turn" not in first.to_bytes()


def test_the_hash_of_a_turn_is_fixed_because_model_folders_store_it():
    turns = [Message("user", "Hello,  World"), Message("user", "hello , world")]
    assert hash_turns(turns, 1).tolist() == [0xE4C7459C1AF6C8A8] * 2


def test_a_union_covers_both_and_survives_storage(corpus_of):
    test = [chat(n, 2) for n in range(3)]
    a = corpus_of([chat(0), chat(0, 4)], test).trained_on
    corpus = corpus_of([chat(1)], test)
    both = a | corpus.trained_on
    assert both.covers(corpus.test).tolist() == [True, True, False]
    assert (both | a | both).to_bytes() == both.to_bytes()
    assert TrainedOn.from_bytes(both.to_bytes()) == pickle.loads(pickle.dumps(both)) == both
    assert not TrainedOn.from_bytes(TrainedOn().to_bytes()).covers(corpus.test).any()


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-8], lambda b: b[1:], lambda b: b[:30] + b[38:]]
)
def test_a_damaged_record_is_refused(corpus_of, damage):
    content = corpus_of([chat(0)], [chat(1)]).trained_on.to_bytes()
    with pytest.raises(ValueError, match="damaged"):
        TrainedOn.from_bytes(damage(content))


def test_held_out_pairs_that_are_in_train_are_counted_on_every_run(corpus_of, caplog):
    corpus_of([chat(0)], [chat(1)])
    assert "in train" not in caplog.text
    for _ in range(2):
        corpus_of([chat(0)], [chat(0), chat(1)])
    assert caplog.text.count("3 of 6 valid pairs and 3 of 6 test pairs are also in train") == 2
