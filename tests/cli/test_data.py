import json

import pytest
from typer.testing import CliRunner

from raydialog.cli.main import app


@pytest.fixture
def folder(tmp_path):
    splits = {
        "train": ["a b c", "a b a b", "c", "b c"],
        "valid": ["a z", "a b"],
        "test": ["a", "b"],
    }
    for name, turns in splits.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"turns": turns}))
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(app, ["data", *map(str, arguments)], catch_exceptions=False).stdout


def test_counts(folder):
    found = json.loads(run(folder, "--json", "--max-response", 4))
    assert (found["train"]["dialogues"], found["train"]["pairs"]) == (1, 2)
    assert found["valid"]["unknown"] == 1 / 4
    # With markers the contexts have 4 and 4 + 5 + 2 tokens: ab bc, then ab bc and ab ba ab.
    assert found["train"]["contexts"] == {
        "mean_length": 7.5,
        "longest": 11,
        "cut": 0,
        "unique_bigrams": 3,
        "bigrams": 7,
    }
    # The first reference loses its end token to the limit: ab ba ab, then bc.
    assert found["train"]["references"] == {
        "mean_length": 3.5,
        "longest": 4,
        "cut": 0.5,
        "unique_bigrams": 3,
        "bigrams": 4,
    }


def test_samples_are_shown_as_text(folder):
    (folder / "train.jsonl").write_text(json.dumps({"turns": ["[red]é", "\x1b[2Jb\nc"]}))
    assert "user       '[red]é'\nreference  '\\x1b[2Jb\\nc'\n" in run(folder)
    assert "[red]" not in run(folder, "--samples", 0)


def test_demo_is_labelled():
    assert run("demo").startswith("demo (synthetic)\n")


def test_held_out_pairs_that_are_in_train_are_counted(folder):
    (folder / "test.jsonl").write_text((folder / "train.jsonl").read_text())
    found = json.loads(run(folder, "--json"))
    assert [found[name]["in_train"] for name in ("train", "valid", "test")] == [2, 0, 2]
    assert "pairs that are in train 2 0 2" in " ".join(run(folder).split())
