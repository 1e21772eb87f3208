import json

import numpy as np
import pytest
from typer.testing import CliRunner

from raydialog.cli.main import app
from raydialog.errors import InputError
from raydialog.rewards.adem import fitting, reward


class Letters:
    """An encoder that counts letters."""

    def __init__(self, name):
        pass

    def replies(self, texts):
        return np.array([[text.count(c) for c in "abcdefgh"] for text in texts], np.float32)

    def contexts(self, contexts):
        return self.replies([" ".join(turns) for turns in contexts])


@pytest.fixture
def ratings(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "open_encoder", Letters)
    monkeypatch.setattr(reward, "open_encoder", Letters)
    rows = [
        {"context": f"cafe {n}", "reference": "a bed", "response": response, "score": score}
        for n in range(50)
        for response, score in [("a faded badge", 9), ("he had", 2)]
    ]
    path = tmp_path / "ratings.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def adem(*arguments):
    result = CliRunner().invoke(app, ["adem", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ([], ("network", 4, True)),
        (["--plain"], ("bilinear", 1, False)),
        (["--members", "2", "--no-harden"], ("network", 2, False)),
    ],
)
def test_fit_then_score(ratings, tmp_path, options, recipe):
    shown = adem("fit", ratings, "--out", tmp_path / "out", "--scale", 0, 10, *options)
    assert all(word in shown for word in ["Spearman", "length", "cosine", "synthetic"])
    stored = json.loads((tmp_path / "out/adem.json").read_text())["recipe"]
    assert (stored["scorer"], stored["members"], stored["hardened"]) == recipe
    scores = list(map(float, adem("score", tmp_path / "out", ratings).splitlines()))
    assert scores == pytest.approx([9, 2] * 50, abs=1)


def test_a_refused_fit_leaves_no_folder(ratings, tmp_path):
    with pytest.raises(InputError, match="off the scale"):
        adem("fit", ratings, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_out_that_cannot_be_written_is_refused_before_the_fit(ratings, monkeypatch):
    monkeypatch.delattr(fitting, "fit")
    with pytest.raises(InputError, match="can't write to"):
        adem("fit", ratings, "--out", ratings / "out", "--scale", 0, 10)


@pytest.mark.parametrize("name", ["adem.json", "adem.safetensors"])
def test_a_file_in_the_way_is_refused_before_the_ratings_are_read(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} exists already"):
        adem("fit", tmp_path / "no-such-ratings.jsonl", "--out", tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_fit_that_appears_during_another_is_kept(ratings, tmp_path, monkeypatch):
    def fit_while_another_is_saved(*arguments, fit=fitting.fit):
        (tmp_path / "adem.json").write_text("the other")
        return fit(*arguments)

    monkeypatch.setattr(fitting, "fit", fit_while_another_is_saved)
    with pytest.raises(InputError, match="exists already"):
        adem("fit", ratings, "--out", tmp_path, "--scale", 0, 10, "--plain")
    assert (tmp_path / "adem.json").read_text() == "the other"
    assert not (tmp_path / "adem.safetensors").exists()


def test_escape_codes_in_a_file_name_are_spelt_out(ratings, tmp_path):
    renamed = ratings.rename(tmp_path / "\x1b[2J.jsonl")
    shown = adem("fit", renamed, "--out", tmp_path / "out", "--scale", 0, 10, "--plain")
    assert r"\x1b[2J.jsonl" in shown and "\x1b" not in shown
