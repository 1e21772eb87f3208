import gzip
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.data.readers import limits, turns
from raydialog.data.readers.records import read_records
from raydialog.errors import InputError

TEXT = "a " * 100_000
FILES = {
    "a.jsonl": json.dumps({"turns": [TEXT, "b"]}),
    "a.json": json.dumps([{"turns": [TEXT, "b"]}]),
    "a.csv": f"context,response\n{TEXT},b",
    "a.txt": f"{TEXT}\nb",
    "frames.json": json.dumps([{"user_id": "", "turns": [TEXT, "b"]}]),
}
DIGITS = "9" * 10_000


def refusal(path):
    with pytest.raises(InputError) as caught:
        prepare(DataSettings(path=str(path)))
    message = str(caught.value)
    assert message.startswith(str(path)) and "\n" not in message and len(message) < 400
    return message


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "_SMALL_FILE", 100_000)


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_too_large_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "LARGEST_FILE", 100_000)
    (tmp_path / name).write_text(FILES[name])
    assert "the limit for one file" in refusal(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
def test_a_turn_that_is_too_long_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(turns, "LONGEST_TEXT", 100_000)
    (tmp_path / name).write_text(FILES[name])
    assert "the limit of 100,000 characters" in refusal(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
def test_a_gzipped_file_that_expands_too_much_is_refused(tmp_path, small_limit, name):
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILES[name].encode()))
    assert "100 times its size" in refusal(path)


def test_the_refusal_comes_before_any_row_and_before_the_end_of_the_file(tmp_path):
    rows = gzip.compress(b'{"turns": ["a", "b"]}\n' * 50_000)
    (tmp_path / "a.jsonl.gz").write_bytes(rows * 40 + b"damaged")
    with pytest.raises(InputError, match="more than 32 MB and 100 times"):
        next(read_records(tmp_path / "a.jsonl.gz"))


def test_a_zip_member_that_expands_too_much_is_refused(tmp_path, small_limit):
    with zipfile.ZipFile(tmp_path / "frames.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("frames.json", FILES["frames.json"])
    assert "frames.json: unpacks to more" in refusal(tmp_path / "frames.zip")


@pytest.mark.parametrize(
    "rows",
    [
        [{"context": TEXT * 5, "response": "b"}],
        [{"context": "a " * 500, "response": "b"}] * 1000,
        [{"messages": [{"role": "user", "content": "a " * 500}] * 1000}],
        [{"turns": [None] * 100_000}],
    ],
    ids=["one text", "a repeated text", "a text repeated in a list", "nulls"],
)
def test_a_parquet_file_that_expands_too_much_is_refused(tmp_path, small_limit, rows):
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", compression="zstd")
    assert "100 times its size" in refusal(tmp_path / "a.parquet")


def test_a_delta_coded_parquet_file_that_expands_too_much_is_refused(tmp_path, small_limit):
    table = pa.Table.from_pylist([{"context": "a " * 500, "response": "b"}] * 1000)
    coding = {"use_dictionary": False, "column_encoding": {"context": "DELTA_BYTE_ARRAY"}}
    parquet.write_table(table, tmp_path / "a.parquet", **coding)
    assert "100 times its size" in refusal(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 7},
        {"dictionary_pagesize_limit": 10, "write_batch_size": 2, "data_page_size": 10},
        {"use_dictionary": False, "column_encoding": {"id": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_measuring_a_parquet_file_does_not_depend_on_how_it_was_written(tmp_path, options):
    rows = [{"id": f"{n}", "n": n, "turns": [{"text": f"turn {n}"}, None]} for n in range(50)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", **options)
    assert [record.fields for record in read_records(tmp_path / "a.parquet")] == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"context": "a", "response": N}'),
        ("a.json", '[{"context": "a", "response": N}]'),
        ("frames.json", '[{"user_id": N}]'),
        ("a.csv", 'context,response\n"[""a"", N]",b'),
        ("a.csv", "context,response\n\"['a', N]\",b"),
        ("a.csv", "context,response\n\"['a', 0xN]\",b"),
    ],
)
def test_a_number_of_thousands_of_digits_is_refused(tmp_path, name, content):
    (tmp_path / name).write_text(content.replace("N", DIGITS))
    assert "a number has thousands of digits" in refusal(tmp_path / name)


def test_a_published_corpus_that_is_nested_too_deeply_is_refused(tmp_path):
    (tmp_path / "frames.json").write_text("[" * 200_000)
    assert "nested too deeply" in refusal(tmp_path / "frames.json")
