"""Training from Python: a dict as the config, rows as the data, and callables as the rewards."""

import itertools
import json
import logging
from pathlib import Path

import datasets
import pytest
from typer.testing import CliRunner

import raydialog
from raydialog.cli.main import app
from tests.tiny_pretrained import chat_tokenizer, save_tiny

ROWS = [{"prompt": f"say w{n % 2} number {n}", "answer": f"w{n % 2}"} for n in range(200)]
SMALL = {
    "policy": {"width": 16, "embedding": 16},
    "data": {"max_response": 3},
    "train": {"batch_size": 16, "max_steps": 4, "learning_rate": 0.03, "precision": "float32"},
    "actors.samplers": 0,
}


def right(completions, answer, **kwargs):
    return [text.split().count(word) for text, word in zip(completions, answer, strict=True)]


def test_prompts_alone_give_plain_rl_and_a_verdict(tmp_path, caplog):
    caplog.set_level(logging.INFO, "raydialog")
    data = datasets.Dataset.from_list([row | {"source": "x"} for row in ROWS])
    longer = {"train.max_steps": 80, "loss.mle": 0.2}
    outcome = raydialog.train(SMALL, longer, tmp_path, data=data, rewards=[right])
    results = outcome.results
    assert results.sampled_reward.iloc[-1] > 1
    assert not {"nll", "bleu2", "train_nll", "unseen_bigrams"} & set(results)
    loss = json.loads((tmp_path / "sweep.json").read_text())["settings"]["loss"]
    assert [loss[key] for key in ("mle", "alpha", "estimator", "group")] == [0, 1, "grpo", 4]
    assert "loss.mle (the data has no references)" in caplog.text
    assert "Cut to fit: 0 prompts" in caplog.text and "no reward names: source" in caplog.text
    page = (tmp_path / "report/index.html").read_text()
    assert "NLL" not in outcome.summary and "nan" not in outcome.summary
    assert "<dt>Reference" not in page

    best = results.query("best").iloc[0]
    found = raydialog.evaluate(outcome.best_model, {"sampling.temperature": 1}, rewards=right)
    assert found["sampled_reward"] == pytest.approx(best.sampled_reward) and "nll" not in found


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "the reward semantic needs a reference"),
        ({"reward.kind": "length"}, "the reward length needs a reference"),
        ({"reward.kind": "repetition", "train.select": "nll"}, "nll: it needs references"),
        ({"reward.kind": "repetition", "loss.alternate": 2}, "has only prompts, and loss.mle"),
    ],
)
def test_what_needs_a_reference_is_refused(tmp_path, overrides, message):
    with pytest.raises(raydialog.InputError, match=message):
        raydialog.train(SMALL, overrides, tmp_path, data=ROWS)


def test_splits_are_kept_and_parts_are_named_and_weighted(tmp_path):
    parts = {"train": ROWS[:50], "validation": ROWS[50:57], "test": ROWS[60:65]}
    data = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    config = SMALL | {"reward.parts.lambda.weight": 3, "reward.kind": "overlap"}
    rewards = [right, lambda completions: [1] * len(completions)]
    outcome = raydialog.train(config, out=tmp_path, data=data, rewards=rewards)
    assert outcome.results["reward/lambda"].tolist() == [3]
    assert [len(split) for split in raydialog.load(outcome.best_model).corpus().splits] == [
        50,
        7,
        5,
    ]


def test_a_run_resumes_with_the_same_function_and_rows_only(tmp_path):
    def run(steps, rows=ROWS, scale=1):
        def scaled(completions, answer):
            return [scale * value for value in right(completions, answer)]

        return raydialog.train(
            SMALL, {"train.max_steps": steps}, tmp_path, data=rows, rewards=scaled
        )

    run(2)
    assert run(4).results.step.tolist() == [2, 4]
    for changes in ({"scale": 2}, {"rows": [row | {"answer": "w5"} for row in ROWS]}):
        with pytest.raises(raydialog.InputError, match="whose reward has changed"):
            run(6, **changes)


def test_a_failed_run_raises(tmp_path):
    calls = itertools.count()

    def picky(completions):
        assert next(calls) < 2, "too many"
        return [0] * len(completions)

    with pytest.raises(
        raydialog.InputError, match=r"seed=0 failed: reward picky raised .*too many"
    ):
        raydialog.train(SMALL, out=tmp_path, data=ROWS, rewards=[picky])


def test_a_plain_hugging_face_model_is_measured_as_a_run_measures_its_start(tmp_path):
    model = save_tiny(tmp_path / "base", "llama", chat_tokenizer(), max_position_embeddings=128)
    config = {"policy.model": model, "train.max_steps": 1, "actors.samplers": 0}
    Path(file := tmp_path / "own.py").write_text("f = lambda completions: map(len, completions)")
    reward = ["reward.kind=function", f"reward.function={file}:f"]
    outcome = raydialog.train(config, reward, tmp_path / "out", data=ROWS)
    card = raydialog.load(outcome.best_model).card
    assert (card.data.max_context, card.data.max_response) == (96, 32)

    command = ["evaluate", model, "--data", card.data.path, *reward, "--json"]
    found = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert found == pytest.approx({name: outcome.results[name].iloc[0] for name in found})
    assert found["sampled_reward"] > 0
