"""tests/released/1 holds what format 1 stored. It is never regenerated: it must always open."""

import json
import logging
import shutil
from pathlib import Path

import pytest

import raydialog
from raydialog.analysis.summary import summary
from raydialog.analysis.verdict import analyse
from raydialog.training.learner import Learner


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "released" / "1", tmp_path / "copy"))
    return raydialog.load_results("out")


def test_its_model_scores_what_it_did_but_not_what_it_was_trained_on(stored, caplog):
    model, best = raydialog.load("out/seed=0/model"), stored.query("best").iloc[0]
    with caplog.at_level(logging.WARNING, "raydialog"):
        found = model.evaluate(model.corpus(), "valid")
    assert found == pytest.approx({name: best[name] for name in found}, rel=1e-4)
    assert "there is no telling whether these pairs are held out" in caplog.text


def test_it_goes_on_from_its_checkpoint(stored):
    extended = raydialog.train("config.yaml", {"train.epochs": 3}, "out").results
    assert extended.epoch.tolist() == [1, 2, 3]
    # Timings are the same only if those epochs were not trained again.
    assert extended.train_seconds.tolist()[:2] == stored.train_seconds.tolist()


@pytest.mark.parametrize("lost", [None, "seed=0/checkpoints", "sweep.json", "trials.json"])
def test_its_own_command_keeps_its_rows_and_its_model(stored, monkeypatch, lost):
    monkeypatch.delattr(Learner, "update")
    weights = Path("out/seed=0/model/model.safetensors").read_bytes()
    if lost:
        shutil.move(f"out/{lost}", "elsewhere")
    outcome = raydialog.train("config.yaml", out="out")
    numbers = stored.select_dtypes(["number", "bool"])
    assert outcome.results[numbers.columns].equals(numbers)
    assert Path(outcome.best_model, "model.safetensors").read_bytes() == weights


def test_a_sweep_keeps_its_tables_and_gets_test_scores_from_its_own_command(stored):
    before, said = raydialog.load_results("tuned"), " ".join(summary(analyse(["tuned"])).split())
    assert "* 0 2 0 1.788 ± 0.000" in said and "α = 0 2 1.693 ± 0.000" in said
    # Every trial chose step 0, and a model is never tested against itself.
    assert "With α = 1, training did not improve on the start" in said
    assert analyse(["tuned"]).settings[-1].trials[0].test_scores is None

    after = raydialog.sweep("tuned.yaml", out="tuned")
    assert "With α = 1, training did not improve on the start" in " ".join(after.summary.split())
    assert "sampled_reward" in analyse(["tuned"]).settings[-1].trials[0].tested()
    assert after.results.train_seconds.equals(before.train_seconds)
    # Format 1 sampled for this metric at temperature 1, and the sweep trains at 0.7.
    assert after.results.plain_sampled_reward.equals(before.sampled_reward)
    assert after.results.sampled_reward.notna().tolist() == [True, False, False, True] * 4
    settings = json.loads(Path("tuned/sweep.json").read_text())["settings"]
    assert (settings["train"]["select"], settings["data"]["max_response"]) == ("nll", 99)
    assert raydialog.load("tuned/alpha=1,seed=0/last").card.step == 12
