import csv
import json
from itertools import compress

import pytest

from raydialog.errors import InputError
from raydialog.rewards.adem.ratings import Contrast, Exchange, placed, read_ratings, thinned

ROWS = [
    {"context": f"question {n // 2}", "reference": "yes", "response": f"no {n}", "score": n % 5 + 1}
    for n in range(100)
]


def read(folder, rows, scale=(1, 5)):
    path = folder / "ratings.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_ratings([path], scale)


def test_only_corruptions_that_need_encoding_are_thinned_and_each_kind_keeps_its_weight():
    real, corrupted = (Exchange.of(["hello"], "hi", text) for text in ("a b c", "c b a"))
    pairs = [Contrast(kind, real, corrupted) for kind in ("reversed", "unrelated") * 8]
    kept = [(pair.kind, pair.weight) for pair in thinned(pairs, most_words=6)]
    assert kept == [("unrelated", 1)] * 8 + [("reversed", 4)] * 2
    assert len(thinned(pairs, most_words=24)) == 16


def test_a_context_lies_in_one_fifth_however_it_is_spelt(tmp_path):
    respelt = [row | {"context": [row["context"].upper() + " "]} for row in ROWS]
    ratings = read(tmp_path, ROWS + respelt)
    fifths = (compress(ratings, placed(ratings)[1] == fifth) for fifth in range(5))
    contexts = [{rating.exchange.context for rating in fifth} for fifth in fifths]
    assert list(map(len, contexts)) == [10] * 5
    assert len(set().union(*contexts)) == 50


def test_a_spreadsheet_with_the_public_sets_names_reads_the_same(tmp_path):
    with (tmp_path / "r.csv").open("w", encoding="utf-8-sig", newline="") as file:
        header = ["Context", "Reference", "Output", "S_Output"]
        csv.writer(file, delimiter=";").writerows([header, *(row.values() for row in ROWS)])
    ours, theirs = read_ratings([tmp_path / "r.csv"], (1, 5)), read(tmp_path, ROWS)
    assert [(r.exchange, r.score) for r in ours] == [(r.exchange, r.score) for r in theirs]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0] | {"score": 6}], "line 1: the rating 6 is off the scale of 1 to 5"),
        ([ROWS[0] | {"score": None}], "line 1, 'score': expected a number"),
        ([ROWS[0] | {"score": float("nan")}], "line 1, 'score': expected a number"),
        ([{"context": "a", "reference": "b", "response": "c"}], "line 1: no 'score'"),
        (ROWS[:98], "too few ratings: 98, of 49 different contexts"),
        ([], "too few ratings: 0"),
        ([row | {"score": 3} for row in ROWS], "every rating is 3"),
    ],
)
def test_bad_ratings_are_named(tmp_path, rows, message):
    with pytest.raises(InputError, match=f"ratings.jsonl.*{message}"):
        read(tmp_path, rows)


def test_another_scale(tmp_path):
    assert read(tmp_path, [*ROWS, ROWS[0] | {"score": 0}], (0, 10))[-1].score == 0
    with pytest.raises(InputError, match="the lowest rating, then the highest"):
        read(tmp_path, ROWS, (5, 1))
