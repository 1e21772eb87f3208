import json
import math
import re

import pytest

from raydialog.errors import InputError
from raydialog.evaluation.study import cohens_kappa, make_study, read_key, score_study


def responses(path, word, numbers=range(12)):
    rows = [{"context": ["Hi", f"Room {n}?"], "response": f"{word} {n}"} for n in numbers]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def files(tmp_path):
    # The second file is in another order, so rows must be matched by their context.
    return (
        responses(tmp_path / "tuned.jsonl", "apple"),
        responses(tmp_path / "plain.jsonl", "pear", reversed(range(12))),
    )


@pytest.fixture
def study(files, tmp_path):
    make_study(*files, tmp_path / "study", contexts=8, per_page=4, raters=2, seed=0)
    return tmp_path / "study"


def shown(page):
    """The (word, number) of responses A and B in each item."""
    found = re.findall(r">(apple|pear) (\d+)<", page.read_text())
    return list(zip(found[::2], found[1::2], strict=True))


def answer(study, page, **likes):
    """A scripted rater, who sees only the page and likes a word for each question."""
    path = study / "pages" / f"{page}.html"
    answers = {
        question: ["A" if a[0] == word else "B" if b[0] == word else word for a, b in shown(path)]
        for question, word in likes.items()
    }
    name = re.search(r'data-study="(\w+)"', path.read_text())[1]
    file = study / "answers" / f"{page}.json"
    file.write_text(json.dumps({"format": 1, "study": name, "page": page, "answers": answers}))
    return file


def score(study):
    return score_study(read_key(study), [study / "answers"])


def test_pages_pair_the_responses_balance_the_sides_and_name_no_file(study):
    pages = sorted((study / "pages").iterdir())
    drawn = [{a[1] for a, _ in shown(page)} for page in pages]
    assert drawn[0] == drawn[1] and drawn[2] == drawn[3] and len(drawn[0] | drawn[2]) == 8
    for page in pages:
        assert all(a[1] == b[1] for a, b in shown(page))
        assert sorted(a[0] for a, _ in shown(page)) == ["apple", "apple", "pear", "pear"]
        assert not re.search('tuned|plain|first"', page.read_text())


def test_a_seed_repeats_the_draw_and_no_seed_does_not(files, tmp_path):
    a, b, c = (make_study(*files, tmp_path / str(n), seed=s) for n, s in enumerate([1, 1, None]))
    assert a == b != c


def test_scripted_answers_are_unblinded_and_each_context_is_tested_once(study):
    for page in read_key(study).pages:
        diversity = "pear" if page.endswith("1") else "tie"
        answer(study, page, relevance="apple", diversity=diversity)
    relevance, diversity = score(study).values()
    assert (relevance.wins, relevance.losses, relevance.ties) == (16, 0, 0)
    assert (diversity.wins, diversity.losses, diversity.ties) == (0, 8, 8)
    # Eight contexts all one way, not sixteen ratings: 2 / 2^8.
    assert relevance.p == diversity.p == pytest.approx(2 / 256)
    assert relevance.kappa is None and diversity.kappa == 0


def test_kappa_of_a_worked_example():
    # They agree on 35 of 50. By chance: 0.5 x 0.6 + 0.5 x 0.4 = 0.5. (0.7 - 0.5) / (1 - 0.5).
    these = [1] * 25 + [-1] * 25
    those = [1] * 20 + [-1] * 5 + [1] * 10 + [-1] * 15
    assert cohens_kappa(these, those) == pytest.approx(0.4)
    assert math.isnan(cohens_kappa([0, 0], [0, 0]))


def test_missing_pages_and_skipped_questions_are_left_out_aloud(study, caplog):
    answer(study, "set-1-rater-1", relevance="apple", diversity=None)
    relevance, diversity = score(study).values()
    assert relevance.wins == 4 and diversity.wins + diversity.losses + diversity.ties == 0
    assert "set-2-rater-2" in caplog.text and "4 of 8 questions" in caplog.text


def test_a_copy_counts_once_and_a_contradiction_is_refused(study):
    file = answer(study, "set-1-rater-1", relevance="apple", diversity="tie")
    file.with_name("copy.json").write_text(file.read_text(), encoding="utf-8-sig")
    assert score(study)["relevance"].wins == 4
    answer(study, "set-1-rater-1", relevance="pear", diversity="tie")
    with pytest.raises(InputError, match="answer set-1-rater-1 differently"):
        score(study)


@pytest.mark.parametrize("name", ["a half-done save.json", "the half-done save.json"])
def test_a_half_done_save_beside_the_final_one_changes_nothing(study, name):
    file = answer(study, "set-1-rater-1", relevance="apple", diversity="tie")
    alone, half = score(study), json.loads(file.read_text())
    half["answers"] = {key: [*column[:2], None, None] for key, column in half["answers"].items()}
    file.with_name(name).write_text(json.dumps(half))
    assert score(study) == alone and alone["relevance"].wins == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"study": "other"}, "another study"),
        ({"answers": {"relevance": ["A"]}}, "one entry for each question"),
        ({"answers": {"relevance": ["C"]}}, "is not answers"),
        ({"format": 2}, "format"),
    ],
)
def test_answers_that_do_not_fit_are_refused(study, change, message):
    file = answer(study, "set-1-rater-1", relevance="apple", diversity="tie")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        score(study)


def test_the_key_keeps_the_texts(files, tmp_path):
    key = make_study(*files, tmp_path / "study")
    assert read_key(tmp_path / "study") == key and len(key.drawn) == 12
    for context, first, second in key.drawn:
        room = context[-1].content.strip("Rom ?")
        assert (first, second) == (f"apple {room}", f"pear {room}")


def test_a_key_is_never_overwritten(files, study):
    before = read_key(study)
    with pytest.raises(InputError, match="holds a study already"):
        make_study(*files, study)
    assert read_key(study) == before


def test_a_file_where_a_page_would_go_is_refused_before_any_is_written(files, tmp_path):
    mine = tmp_path / "study/pages/set-1-rater-2.html"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match=r"set-1-rater-2\.html exists already"):
        make_study(*files, tmp_path / "study")
    assert mine.read_text() == "mine"
    assert set((tmp_path / "study").rglob("*")) == {mine.parent, mine}


def test_identical_responses_are_counted_but_never_shown_or_scored(files, tmp_path):
    # Rooms 0 to 4 get the same words from both files, though not the same spaces.
    files[1].write_text(re.sub(r'pear ([0-4])"', r'apple  \1 "', files[1].read_text()))
    make_study(*files, study := tmp_path / "study", raters=1)
    assert (read_key(study).identical, read_key(study).shared) == (5, 12)
    rooms = re.findall(r"Room (\d+)", (study / "pages/set-1-rater-1.html").read_text())
    assert sorted(map(int, rooms)) == [5, 6, 7, 8, 9, 10, 11]
    answer(study, "set-1-rater-1", relevance="apple", diversity="tie")
    relevance, diversity = score(study).values()
    assert (relevance.wins, relevance.losses, relevance.ties, diversity.ties) == (7, 0, 0, 7)


def test_responses_that_differ_only_in_their_line_breaks_are_rated(files, tmp_path):
    files[1].write_text(files[0].read_text().replace("apple 3", r"apple\n3"))
    assert make_study(*files, tmp_path / "study").identical == 11


def test_files_with_nothing_to_compare_are_refused(files, tmp_path):
    elsewhere = responses(tmp_path / "other.jsonl", "pear", range(50, 60))
    with pytest.raises(InputError, match="share no context"):
        make_study(files[0], elsewhere, tmp_path / "study")
    with pytest.raises(InputError, match="the same responses"):
        make_study(files[0], files[0], tmp_path / "study")
    assert not (tmp_path / "study").exists()
