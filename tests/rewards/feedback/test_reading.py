import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydialog.errors import InputError
from raydialog.evaluation.study import make_study
from raydialog.rewards.feedback.reading import read_feedback, read_replies


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def fifty(tmp_path, row):
    """Fifty such rows, each with its number in place of every #."""
    rows = (json.loads(json.dumps(row).replace("#", str(number))) for number in range(50))
    return written(tmp_path / "rows.jsonl", rows)


def said(reply):
    return [(turn.role, turn.content) for turn in reply.turns]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q#", "chosen": "good", "rejected": "bad"},
        {"Instruction": "Q#", "Chosen": "good", "Rejected": "bad", "score": 3},
        {"prompt": [user("Q#")], "chosen": [assistant("good")], "rejected": [assistant("bad")]},
        {"chosen": [user("Q#"), assistant("good")], "rejected": [user("Q#"), assistant("bad")]},
        {
            "prompt": "Q#",
            "messages": [user("Q#"), assistant("good")],
            "chosen": [user("Q#"), assistant("good")],
            "rejected": [user("Q#"), assistant("bad")],
        },
        {
            "chosen": "\n\nHuman: Q#\n\nAssistant: good",
            "rejected": "\n\nHuman: Q#\n\nAssistant: bad",
        },
        {
            "conversations": [{"from": "human", "value": "Q#"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
)
def test_each_layout_of_a_preference(tmp_path, row):
    found = read_feedback([fifty(tmp_path, row)])[7]
    expected = [[("user", "Q7"), ("assistant", text)] for text in ("good", "bad")]
    assert list(map(said, found.replies)) == expected and found.rating is None


@pytest.mark.parametrize(
    ("row", "reply", "rating"),
    [
        ({"context": ["Q"], "output": "A", "reference": "R", "s_output": 4.5}, "A", 4.5),
        ({"messages": [user("Q"), assistant("A")], "rating": "2"}, "A", 2),
        ({"messages": [user("Q")], "response": "A", "score": -1}, "A", -1),
        ({"prompt": "Q", "completion": "A", "label": False}, "A", 0),
        ({"prompt": "Q", "response": "", "score": 1}, "", 1),
    ],
)
def test_each_layout_of_a_rating(tmp_path, row, reply, rating):
    others = ({"prompt": f"Q{n}", "response": "A", "score": n} for n in range(50))
    found = read_feedback([written(tmp_path / "rows.jsonl", [row, *others])])[0]
    assert said(found.replies[0]) == [("user", "Q"), ("assistant", reply)]
    assert found.rating == rating


@given(st.lists(st.lists(st.text('ab ,;"\n', max_size=6).map(str.strip), min_size=2, max_size=2)))
def test_a_spreadsheet_gives_every_row_its_own_replies(tmp_path_factory, pairs):
    path, pairs = tmp_path_factory.getbasetemp() / "pairs.csv", [["a", "b"], *pairs]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Prompt", "Chosen", "Rejected"], *(["Q", *pair] for pair in pairs)]
        csv.writer(file, delimiter=";").writerows(rows)
    expected = [[[("user", "Q"), ("assistant", text)] for text in pair] for pair in pairs]
    assert [list(map(said, row)) for row in read_replies(path)] == expected


def test_a_studys_votes_are_preferences_and_its_ties_are_not(tmp_path):
    files = [
        written(tmp_path / name, ({"context": f"Room {n}?", "response": name} for n in range(52)))
        for name in ("first", "second")
    ]
    make_study(*files, study := tmp_path / "study", contexts=52, per_page=52, raters=1)
    key = json.loads((study / "key.json").read_text())
    ((page, items),) = key["pages"].items()
    firsts = [item["first"] for item in items]
    seconds = [{"A": "B", "B": "A"}[side] for side in firsts]
    answers = {"relevance": ["tie", *firsts[1:]], "diversity": seconds}
    saved = {"format": 1, "study": key["study"], "page": page, "answers": answers}
    (study / "answers/one.json").write_text(json.dumps(saved))

    def chosen(question):
        return [row.replies[0].turns[-1].content for row in read_feedback([study], question)]

    assert (chosen("relevance"), chosen("diversity")) == (["first"] * 51, ["second"] * 52)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q#", "chosen": "A"}, "line 1.*no 'rejected'"),
        ({"prompt": "Q#", "response": "A"}, "line 1: no 'score'"),
        ({"prompt": "Q#", "response": "A", "score": "high"}, "line 1, 'score': expected a number"),
        ({"prompt": "Q#", "response": "A", "score": 3}, "every rating is 3"),
        ({"chosen": "A#", "rejected": "B"}, "line 1"),
        ({"prompt": "Q", "chosen": "A#", "rejected": "B"}, "too few preferences: 50, of 1 diff"),
    ],
)
def test_bad_feedback_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl.*({message})"):
        read_feedback([fifty(tmp_path, row)])
