import pickle
import subprocess
import sys

import numpy as np
import pytest

from raydialog.config.data import DataSettings
from raydialog.data.example import Example, Message
from raydialog.data.prepare import prepare
from raydialog.errors import InputError


@pytest.mark.parametrize("tokens", ["words", "bpe"])
@pytest.mark.parametrize("limit", [1, 7, 99])
def test_a_batch_equals_encoding_its_text(tokens, limit):
    corpus = prepare(DataSettings(tokens=tokens, max_context=limit, max_response=limit))
    split, tokenizer = corpus.valid, corpus.tokenizer
    pairs = np.random.default_rng(0).permutation(len(split))
    batch = split.batch(pairs)
    assert list(batch.contexts) == list(
        tokenizer.encode_contexts([each.messages for each in split.examples(pairs)], limit)
    )
    references = tokenizer.encode_responses(split.references(pairs), limit)
    assert list(batch.references) == list(references)
    assert split.contexts(pairs) == [
        [turn.content for turn in turns]
        for turns in [each.messages for each in split.examples(pairs)]
    ]


def test_a_corpus_travels_as_read_only_buffers():
    corpus, buffers = prepare(DataSettings()), []
    rest = pickle.dumps(corpus, protocol=5, buffer_callback=buffers.append)
    copy = pickle.loads(rest, buffers=[bytes(buffer) for buffer in buffers])
    assert len(rest) < 20_000 < len(corpus.train.arrays.text)
    assert not copy.train.arrays.tokens.flags.writeable
    pairs = np.array([5, 0, len(copy.train) - 1])
    assert list(copy.train.batch(pairs).contexts) == list(corpus.train.batch(pairs).contexts)
    assert copy.train.examples(pairs) == corpus.train.examples(pairs)
    assert copy.word_counts() == corpus.word_counts()


def test_workers_import_no_heavy_library():
    heavy = "{'torch', 'pandas', 'datasets', 'transformers'}"
    code = f"import sys, raydialog.data.corpus; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_an_unknown_split_is_refused():
    with pytest.raises(InputError, match="no split 'tokenizer'"):
        prepare(DataSettings()).split("tokenizer")


@pytest.fixture
def long_split(write_rows, tmp_path):
    for name in ("train", "valid", "test"):
        write_rows([{"turns": [f"{name} {n:05}" for n in range(4000)]}], f"{name}.jsonl")
    return prepare(DataSettings(path=str(tmp_path))).valid


def test_the_contexts_of_one_dialogue_share_their_strings(long_split):
    late, early, again = long_split.contexts([2, 0, 2])
    assert late == again == [f"valid {n:05}" for n in range(5)]
    assert early == late[:1] and early[0] is late[0] and late is not again


def test_an_example_has_its_roles_and_its_reference(long_split):
    said = [f"valid {n:05}" for n in range(4)]
    messages = list(map(Message, ["user", "assistant", "user"], said, strict=False))
    assert long_split.examples([1]) == [Example(messages, reference=said[3])]


def test_linked_rows_are_one_conversation_in_given_splits(write_rows, tmp_path):
    rows = [
        {"context": "a", "response": "b", "dialogue_id": "x"},
        {"context": ["one", "two", "three"], "response": "four"},
        {"turns": ["e", "f", "g", "h"]},
        {"context": "c", "response": "d", "dialogue_id": "x"},
        {"context": "one", "response": "two"},
    ]
    for name in ("train", "valid", "test"):
        write_rows(rows, f"{name}.jsonl")
    conversations = prepare(DataSettings(path=str(tmp_path))).test.conversations
    assert conversations.tolist() == [0, 1, 2, 2, 0, 1]
    assert conversations.dtype == np.int64
