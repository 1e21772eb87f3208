import json
import math
from pathlib import Path

import numpy as np
import pytest

import raydialog
from raydialog.errors import InputError
from raydialog.sweeps.drift import describe_shift
from raydialog.training.learner import Learner
from tests.endpoints import JsonHandler, serving
from tests.tiny import tiny_values, train_here


class ConstantJudge(JsonHandler):
    def do_GET(self):
        self.send(200, {})

    def do_POST(self):
        self.server.requests.append(self.received())
        message = {"role": "assistant", "content": json.dumps({"score": self.server.score})}
        self.send(200, {"choices": [{"message": message, "finish_reason": "stop"}]})


def test_shift_is_found_beside_noise_and_missing_scores():
    generator = np.random.default_rng(0)
    baseline, current = generator.normal(size=(2, 32)).tolist()
    assert describe_shift(baseline, current) is None
    shifted = [math.nan, *(score + 0.1 for score in baseline[1:])]
    assert "31 fixed responses by +0.1," in describe_shift(baseline, shifted)


def test_noise_and_rounding_are_not_drift():
    runs = np.random.default_rng(0).integers(11, size=(2000, 2, 32)).tolist()
    assert sum(describe_shift(*run) is not None for run in runs) <= 6
    scores = np.linspace(0, 1, 32)
    assert describe_shift(scores, scores + 1e-7) is None


@pytest.mark.parametrize(("max_steps", "has_new_url"), [(4, False), (4, True), (2, True)])
def test_sweep_is_not_resumed_with_another_judge(
    dialogues, tmp_path, monkeypatch, max_steps, has_new_url
):
    with (
        serving(ConstantJudge, monkeypatch) as first,
        serving(ConstantJudge, monkeypatch) as second,
    ):

        def train(server, max_steps):
            judge = {"kind": "judge", "url": server.url, "model": "m", "rubric": "Be brief."}
            options = {f"reward__{key}": value for key, value in judge.items()}
            return train_here(dialogues, tmp_path / "out", **options, train__max_steps=max_steps)

        first.score = 3
        stored = train(first, 2).results
        first.score = second.score = 7
        with pytest.raises(InputError, match=r"reward judge changed its mean .* by \+4, from 3"):
            train(second if has_new_url else first, max_steps)
        assert raydialog.load_results(tmp_path / "out").equals(stored)
        second.score = 3
        assert train(second, 4).results.step.max() == 4


def test_reward_that_drifts_during_a_run_gets_no_verdict(dialogues, tmp_path, monkeypatch):
    (offset_path := tmp_path / "offset").write_text("0")
    update = Learner.update

    def update_and_drift(*arguments):
        offset_path.write_text("5")
        return update(*arguments)

    def score_length(completions, **_):
        return [len(str(text)) % 3 + int(Path(offset_path).read_text()) for text in completions]

    monkeypatch.setattr(Learner, "update", update_and_drift)
    settings = tiny_values(dialogues, actors__samplers=0, train__max_steps=2)
    del settings["reward.kind"]
    raydialog.train(settings, out=tmp_path / "out", rewards=[score_length])
    (record,) = json.loads((tmp_path / "out/sweep.json").read_text())["trials"]
    assert (
        "reward score_length changed its mean score of 32 fixed responses by +5"
        in record["reward_drift"]
    )
