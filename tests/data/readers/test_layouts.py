import csv
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from raydialog.data.readers.layouts import read_dialogues
from raydialog.errors import InputError

REPLIES = ["NA", "null", "007", "1e3", "TRUE", "one\ntwo", "<eos>", 'say "hi", 你好', "=1+1"]
PAIRS = [(f"question {n}", reply) for n, reply in enumerate(REPLIES)]


def read(path):
    skipped = Counter()
    dialogues = list(read_dialogues(path, skipped))
    return [
        [turn.content for turn in d.turns[: r + 1]] for d in dialogues for r in d.replies
    ], skipped


def test_every_layout_gives_the_same_corpus(tmp_path, write_rows, pairs_in):
    def turns(keys, speakers):
        return [
            [dict(zip(keys, turn, strict=True)) for turn in zip(speakers, pair, strict=True)]
            for pair in PAIRS
        ]

    ours = [{"turns": t} for t in turns(("speaker", "text"), ("user", "system"))]
    chat = [{"messages": t} for t in turns(("role", "content"), ("user", "assistant"))]
    columns = [{"context": context, "response": reply} for context, reply in PAIRS]
    for name, rows in {"ours": ours, "chat": chat, "columns": columns}.items():
        write_rows(rows, f"{name}.jsonl")
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
        parquet.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    for name, dialect in {"a.csv": "excel", "a.tsv": "excel-tab"}.items():
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, dialect).writerows([("context", "response"), *PAIRS])
    first, *others = map(pairs_in, tmp_path.iterdir())
    assert sorted(pair for pairs in first.values() for pair in pairs) == PAIRS
    assert others == [first] * 10


def test_empty_turns_repeated_speakers_and_a_leading_prompt(write_rows):
    script = ["system:be kind", "user:hi", "user:hello?", "system: ", "system:yes", "system:go on"]
    turns = [dict(zip(("speaker", "text"), line.split(":"), strict=True)) for line in script]
    pairs, skipped = read(write_rows([{"turns": turns}]))
    assert pairs == [
        ["be kind", "hi", "hello?", "yes"],
        ["be kind", "hi", "hello?", "yes", "go on"],
    ]
    assert skipped == {"empty turns": 1}


def test_columns_train_on_the_response_alone(write_rows):
    rows = [
        {"context": ["a", "b", "c"], "response": 0},
        {"context": "a", "response": None},
        {"context": "", "response": "b"},
    ]
    assert read(write_rows(rows))[0] == [["a", "b", "c", "0"]]


@pytest.mark.parametrize(
    "text",
    [
        "a __eou__ b __eou__ c __eou__ d __eou__\n\ne __eou__ f\n",
        "\ufeff\r\na\r\nb\r\nc\r\nd\r\n \r\n\r\ne\r\nf",
    ],
)
def test_text_files(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read(tmp_path / "a.txt") == ([["a", "b"], ["a", "b", "c", "d"], ["e", "f"]], {})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "response": "b"}, "line 2: expected 'turns'.*'question'"),
        ({"turns": "a b"}, "line 2, 'turns': expected a list"),
        ({"turns": [{"speaker": "A", "text": "a"}]}, "line 2, 'turns': turn 1: the speaker 'a'"),
    ],
)
def test_a_bad_row_is_named(write_rows, row, message):
    with pytest.raises(InputError, match=message):
        read(write_rows([{"turns": ["a", "b"]}, row]))


def test_real_dailydialog_and_twitter(real_data):
    path = real_data / "formats/dailydialog/dialogues_validation.txt"
    lines = path.read_text(encoding="utf-8").splitlines()
    expected = [[turn.strip() for turn in line.split("__eou__")[:-1]] for line in lines]
    assert [[turn.content for turn in d.turns] for d in read_dialogues(path, Counter())] == expected
    assert len(list(read_dialogues(real_data / "twitter/conversations.txt", Counter()))) == 1_925
