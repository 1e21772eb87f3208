import logging

import pytest

from raydialog.errors import InputError


def rows(*names):
    return [{"turns": ["hi", name]} for name in names]


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "valid.jsonl", "test.jsonl"),
        ("Chats_Train.json", "chats-dev.jsonl", "TEST.jsonl"),
        ("train/a.jsonl", "validation/a.jsonl", "test/a.jsonl"),
        ("data/train-00.jsonl", "data/val-00.jsonl", "data/test-00.jsonl"),
    ],
)
def test_given_splits_are_kept(tmp_path, write_rows, pairs_in, names, caplog):
    caplog.set_level(logging.INFO)
    for name, reply in zip(names, "abc", strict=True):
        write_rows(rows(reply), name)
    write_rows(rows("other"), "notes.jsonl")
    expected = {"train": [("hi", "a")], "valid": [("hi", "b")], "test": [("hi", "c")]}
    assert pairs_in(tmp_path) == expected
    assert "not used: notes.jsonl" in caplog.text


def test_swapping_two_files_is_not_served_from_the_cache(tmp_path, write_rows, pairs_in):
    for order in ("abc", "acb"):
        for name, reply in zip(("train", "valid", "test"), order, strict=True):
            write_rows(rows(reply), f"{name}.jsonl")
        assert pairs_in(tmp_path)["test"] == [("hi", order[2])]


def test_a_missing_split_comes_from_train(tmp_path, write_rows, pairs_in):
    write_rows(rows("a", "b"), "train.jsonl")
    write_rows(rows("c"), "test.jsonl")
    found = pairs_in(tmp_path)
    assert found["test"] == [("hi", "c")]
    assert sorted(found["train"] + found["valid"]) == [("hi", "a"), ("hi", "b")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jsonl"], "no file here is named for a split"),
        (["valid.jsonl", "test.jsonl"], "no train split"),
        (["train.jsonl", "train.json"], "several formats"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, write_rows, pairs_in, names, message):
    for name in names:
        write_rows(rows("a", "b", "c"), name)
    with pytest.raises(InputError, match=message):
        pairs_in(tmp_path)
