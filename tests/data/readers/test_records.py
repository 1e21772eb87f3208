import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydialog.data.example import Message
from raydialog.data.readers.records import Record, read_records
from raydialog.errors import InputError

ROWS = [{"context": "a, b", "response": "007"}, {"context": "é\nf", "response": "NA"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'context,response\n"a, b",007\n"é\nf",NA\n'
FILES = {
    "plain.jsonl": LINES,
    "windows.JSONL": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "plain.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "title.csv": "My chats, May\n\n" + CSV + ",\n",
    "index.csv": ',context,response,\n0,"a, b",007,\n1,"é\nf",NA,\n',
    "semicolons.csv": 'sep=;\nContext ; RESPONSE\na, b;007\n"é\nf";NA',
    "tabs.tsv": 'context\tresponse\na, b\t007\n"é\nf"\tNA\n',
}


def texts(path):
    return [{key: row.text(key) for key in ("context", "response")} for row in read_records(path)]


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILES[name].encode()))
    assert texts(tmp_path / name) == texts(tmp_path / f"{name}.gz") == ROWS


def test_parquet(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert texts(tmp_path / "rows.parquet") == ROWS


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r")).map(lambda s: f"x{s}")


@given(st.lists(st.fixed_dictionaries({"context": cells, "response": cells})))
def test_any_text_survives_a_table(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("table") / "rows.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["context", "response"])
        writer.writeheader()
        writer.writerows(rows)
    assert texts(path) == rows


def test_a_cell_may_hold_a_list_of_turns(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text('context\n"[""a"", ""b""]"\n"[\'a\', \'b\']"\n[\'a\' \'b\']\n[laughs] a\n')
    rows = list(read_records(path))
    for row in rows[:3]:
        assert row.turns("context") == [Message("assistant", "a"), Message("user", "b")]
    assert rows[3].turns("context") == [Message("user", "[laughs] a")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": ', "a.jsonl, line 3: not one whole JSON object"),
        ("a.jsonl", b"[1]", "line 1: expected an object"),
        ("a.jsonl", b'{"a": 1, "A": 2}', "line 1: two fields"),
        ("a.jsonl", b"[" * 200_000, "nested too deeply"),
        ("a.json", b'[{"a": 1},\n', "line 2: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "truncated"),
        ("a.csv", "a,b\né,c".encode("utf-16"), "not UTF-8"),
        ("a.csv", b'a,b\n"x\ny",z\n1,2,3', "line 4: 3 cells"),
        ("a.csv", b'a,b\n1,"open\n2,3\n', "line 2: a cell starts with a quote"),
        ("a.csv", b"a,A\n1,2", "two columns are named 'a'"),
        ("a.parquet", b"PAR1 and no more", "not a Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_records(tmp_path / name))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.csv: no such file"):
        list(read_records(tmp_path / "gone.csv"))


def test_getters_name_the_row_and_key():
    row = Record.of({"Score": "4.5", "bad": "nan", "yes": True, "none": None}, "f, line 7")
    assert row.number("rating", "score") == 4.5
    for key in ("bad", "yes", "none"):
        with pytest.raises(InputError, match=f"f, line 7, '{key}': expected a number"):
            row.number(key)
    with pytest.raises(InputError, match="f, line 7: no 'response' or 'output' among"):
        row.text("response", "output")
