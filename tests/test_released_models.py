"""Models, ADEM fits and a study in format 1 must always give what they gave when it was released.

The samples and `expected.json` were written by that release, and are never regenerated. Their paths
were then made relative. The text and the ratings are invented, and the study's answers are random.
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import raydialog
from raydialog.cli.main import app

RELEASED = Path(__file__).parent / "released" / "1"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("name", ["whole", "lora"])
def test_a_pretrained_model_gives_the_same_replies(name):
    model = raydialog.load(f"pretrained/{name}")
    for row in EXPECTED[name]["replies"]:
        assert model.reply(row["context"]) == row["reply"]


@pytest.mark.parametrize("name", ["whole", "lora"])
def test_a_pretrained_model_gets_the_same_scores(name):
    found = json.loads(run("evaluate", f"pretrained/{name}", "--json"))
    expected = EXPECTED[name]["metrics"]
    assert {metric: found[metric] for metric in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["whole", "lora"])
def test_training_starts_from_the_weights_of_a_pretrained_model(name):
    start = {"train.start_from": f"pretrained/{name}"}
    results = raydialog.train("pretrained/config.yaml", start, "more").results
    assert results.step.tolist() == [0, 1]
    assert results.nll.iloc[0] == pytest.approx(EXPECTED[name]["metrics"]["nll"], rel=1e-4)


@pytest.mark.parametrize("scorer", ["network", "bilinear"])
def test_an_adem_fit_gives_the_same_scores(scorer):
    printed = run("adem", "score", f"adem/{scorer}", "adem/replies.jsonl")
    assert list(map(float, printed.split())) == pytest.approx(EXPECTED[scorer], abs=2e-4)


def test_a_study_gets_the_same_counts_and_none_of_identical_responses():
    found = json.loads(run("study", "score", "study", "--json"))
    assert found == EXPECTED["study"] | {"identical": None, "shared": None}
    assert "doesn't record identical responses" in run("study", "score", "study")


def test_a_pretrained_sweep_goes_on_with_the_prompts_that_it_had():
    before = raydialog.load_results("pretrained/out")
    given = {"policy": {"model": "pretrained/base", "lora": 2}}
    given["train"] = {"evaluate_every": 1, "max_steps": 2}
    after = raydialog.train("pretrained/config.yaml", given, "pretrained/out").results
    assert after.nll.tolist()[:2] == before.nll.tolist()
    assert after.weights.notna().tolist() == [True] * 3  # Its models were recognised by their NLL.
