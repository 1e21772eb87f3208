import json

from typer.testing import CliRunner

from raydialog.cli.main import app


def run(*arguments):
    return CliRunner().invoke(app, ["study", *map(str, arguments)], catch_exceptions=False).stdout


def test_a_study_from_two_files_to_its_table(tmp_path):
    for name in "ab":
        rows = (json.dumps({"context": f"Room {n}?", "response": name}) for n in range(8))
        same = json.dumps({"context": "Thanks.", "response": "Bye."})
        (tmp_path / name).write_text("\n".join([*rows, same]))
    out = tmp_path / "study"
    made = run("make", tmp_path / "a", tmp_path / "b", "--out", out, "--raters", 1)
    assert "not rated: 1 of 9 pairs. Contexts drawn: 8.\nPages: 1" in made

    key = json.loads((out / "key.json").read_text())
    ((page, items),) = key["pages"].items()
    answers = {"relevance": [item["first"] for item in items], "diversity": ["A"] * 8}
    saved = {"format": 1, "study": key["study"], "page": page, "answers": answers}
    (out / "answers" / "one.json").write_text(json.dumps(saved))

    text = " ".join(run("score", out).split())
    assert "relevance 8 (100%) 0 (0%) 0 (0%) – 8:0 0.008 the first is better" in text
    # A rater who always picks side A favours neither file.
    assert "diversity 4 (50%) 4 (50%) 0 (0%) – 4:4 1.000 no clear difference" in text
    assert "not rated: 1 of 9 pairs" in text
    counts = json.loads(run("score", out, "--json"))
    assert (counts["relevance"]["wins"], counts["identical"], counts["shared"]) == (8, 1, 9)


def test_escape_codes_and_stray_bytes_in_names_are_spelt_out(tmp_path):
    files = [tmp_path / "a\x1b[2J", tmp_path / "b\udcff"]
    for number, file in enumerate(files):
        file.write_text(json.dumps({"context": "Hi", "response": f"Room {number}"}))
    out = tmp_path / "\x1b[2J"
    made = run("make", *files, "--out", out)
    assert made.count(r"\x1b[2J") == 3

    study = json.loads((out / "key.json").read_text())["study"]
    answers = {"relevance": ["A"], "diversity": ["B"]}
    saved = {"format": 1, "study": study, "page": "set-1-rater-1", "answers": answers}
    (out / "answers" / "one.json").write_text(json.dumps(saved))
    assert "\x1b" not in made + run("score", out) + run("score", out, "--json")
