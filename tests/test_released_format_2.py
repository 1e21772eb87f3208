"""tests/released/2 holds what 0.3.0 stored. It is never regenerated: it must always open.

`expected.json` has that release's results, including those of the same runs left to finish. Paths
were made relative. The text and the ratings are invented, and the study's answers are random. The
sharded sample is an archive, as a vector needs over 8 million numbers (here zeros) to be sharded.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import raydialog
from raydialog.cli.main import app

RELEASED = Path(__file__).parent / "released" / "2"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def work_in_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_resumed(stored, results, expected_rows):
    for trial, expected in expected_rows.items():
        actual = results[results.trial == trial]
        columns = ["step", "nll", "sampled_reward"]
        np.testing.assert_allclose(actual[columns], expected, rtol=1e-4, atol=1e-6)
        # Timings are equal only if those steps were not trained again.
        seconds = stored[stored.trial == trial].train_seconds.tolist()
        assert actual.train_seconds.tolist()[: len(seconds)] == seconds


def test_interrupted_sweep_reports_and_resumes_to_the_released_results():
    stored = raydialog.load_results("tuned")
    assert "No verdict yet" in run_command("report", "tuned")
    outcome = raydialog.sweep("tuned.yaml", out="tuned")
    assert_resumed(stored, outcome.results, EXPECTED["tuned_rows"])
    comparisons = json.loads(run_command("report", "tuned", "--json"))["comparisons"]
    (reward,) = (row for row in comparisons if row["metric"] == "sampled_reward")
    assert reward["difference"] == pytest.approx(0.007, abs=5e-4)


def test_interrupted_lora_run_resumes_with_the_released_defaults():
    stored = raydialog.load_results("lora")
    assert_resumed(stored, raydialog.train("lora.yaml", out="lora").results, EXPECTED["lora_rows"])


def test_lora_model_gives_the_same_replies_and_metrics():
    model = raydialog.load("lora/seed=0/last")
    for row in EXPECTED["lora"]["replies"]:
        assert model.reply(row["context"]) == row["reply"]
    metrics = json.loads(run_command("evaluate", "lora/seed=0/last", "--json"))
    assert metrics == pytest.approx(EXPECTED["lora"]["metrics"], rel=1e-4)


def test_sharded_checkpoint_resumes():
    shutil.unpack_archive("sharded.tar.xz", filter="data")
    assert len(list(Path("sharded/out/seed=0/checkpoints").glob("*-shard-*"))) == 6
    stored = raydialog.load_results("sharded/out")
    outcome = raydialog.train("sharded.yaml", {"train.max_steps": 3}, "sharded/out")
    assert_resumed(stored, outcome.results, EXPECTED["sharded_rows"])


def test_reward_model_fit_gives_the_same_scores_and_is_not_fitted_again():
    weights = Path("reward-model/fit/model.safetensors").read_bytes()
    record = json.loads((record_path := Path("reward-model/fit/fit.json")).read_text())
    record["recipe"]["model"] = str(Path(record["recipe"]["model"]).absolute())  # As it was stored.
    record_path.write_text(json.dumps(record))
    options = "--epochs 4 --batch-size 4 --learning-rate 0.01 --no-harden"
    paths = "reward-model/ratings.jsonl --out reward-model/fit --model reward-model/encoder"
    assert "32 ratings" in run_command("reward-model", "fit", *paths.split(), *options.split())
    assert Path("reward-model/fit/model.safetensors").read_bytes() == weights
    output = run_command("reward-model", "score", "reward-model/fit", "reward-model/replies.jsonl")
    assert list(map(float, output.split())) == pytest.approx(EXPECTED["reward_model"], abs=2e-4)


def test_study_gives_the_same_counts():
    assert json.loads(run_command("study", "score", "study", "--json")) == EXPECTED["study"]
