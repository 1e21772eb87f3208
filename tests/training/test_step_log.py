"""The metrics of each step, and the files that hold each step once."""

import json
import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raydialog.objectives.losses import is_clipped
from raydialog.storage import Location, read_parquet
from raydialog.training import step_log
from raydialog.training.learner import UpdateInputs
from raydialog.training.schedule import Schedule
from raydialog.training.step_metrics import rollout_metrics
from raydialog.training.task import Tasks
from raydialog.training.trainer import Totals
from tests.tiny import open_trainer, open_trial, rollouts_of, run_trial, tiny_settings

GRPO = {"loss__estimator": "grpo", "loss__group": 3}


def logged_steps(trial):
    tables = [read_parquet(file) for _, file in step_log.step_files(Location.of(trial))]
    return pa.concat_tables(tables, promote_options="default").to_pylist()


def test_the_metrics_of_two_groups():
    rollouts = rollouts_of([[5], [5, 6], [7], [5, 6, 7, 8]], [1, 1, 0, 4], group=2)
    rollouts = replace(
        rollouts,
        rewards=np.hstack([rollouts.rewards, -rollouts.rewards / 2]),
        log_probs=np.array([-1, -1, -2, 0, -1, -1, -1, -5], np.float32),
        finished=np.array([True, True, True, False]),
    )
    # The first part's deviations from 1.5 square to 0.25, 0.25, 2.25 and 6.25.
    assert rollout_metrics(rollouts, ["good", "bad"]) == {
        **{"reward": 0.75, "reward/good": 1.5, "reward/bad": -0.75},
        **{"reward_std": 0.75, "reward_std/good": 1.5, "reward_std/bad": 0.75},
        **{"frac_reward_zero_std": 0.5, "entropy": 12 / 8, "length": 2, "truncated": 0.25},
    }


def test_a_rollout_without_a_score_is_in_no_reward():
    rollouts = rollouts_of([[5]] * 4, [1, 0, 2, 3], group=2)
    found = rollout_metrics(replace(rollouts, scored=np.array([1, 0, 1, 1], bool)), ["only"])
    assert (found["reward"], found["frac_reward_zero_std"]) == (2, 0.5)
    nothing = rollout_metrics(replace(rollouts, scored=np.zeros(4, bool)), ["only"])
    assert nothing.keys() == {"entropy", "length", "truncated"}


def test_a_token_is_clipped_only_the_way_that_its_advantage_asks():
    now, advantages = torch.tensor([1.5, 1.1, 0.5, 0.5, 2]).log(), torch.tensor([1, 1, -1, 1, 0])
    assert is_clipped(now, torch.zeros(5), advantages, 0.2).tolist() == [1, 0, 1, 0, 0]


def test_the_loss_and_the_norm_are_those_of_the_whole_batch(dialogues):
    settings = tiny_settings(dialogues, loss__alpha=0, loss__mle=2, train__max_grad_norm=1e-3)
    task = Tasks().of(settings)
    (trainer, _), (twin, _) = open_trainer(settings, task), open_trainer(settings, task)
    step = Schedule(settings, len(task.corpus.train)).at(0)
    batch, policy = task.corpus.train.batch(step.pairs), twin.policy
    with torch.no_grad():
        nll = -policy.log_probs(policy.encode(batch.contexts), batch.references).mean().item()
    twin.learner.add_gradients(UpdateInputs(step, batch))
    norm = twin.learner.accumulator.replicas.gradient().norm().item()
    expected = {"loss": 2 * nll, "mle_loss": nll, "grad_norm": norm, "learning_rate": 4e-3}
    assert trainer.step(Totals()).logged == pytest.approx(expected, rel=1e-4)


def test_the_steps_add_up_to_the_evaluations(dialogues, tmp_path):
    loss = {"loss__kl": 0.1, "loss__clip": 0.01, "loss__passes": 2, "loss__pretrain_epochs": 1}
    first, last = run_trial(tiny_settings(dialogues, **GRPO, **loss), tmp_path).rows
    steps = logged_steps(tmp_path)
    before, after = steps[: first["step"]], steps[first["step"] :]
    assert all(row["reward"] is None and row["mle_loss"] > 0 for row in before)
    assert np.mean([row["reward"] for row in after]) == pytest.approx(last["train_reward"])
    assert np.mean([row["kl"] for row in after]) == pytest.approx(last["kl"])
    assert math.fsum(row["seconds"] for row in steps) == pytest.approx(last["train_seconds"])
    for row in after:
        assert 0 < row["clip_ratio"] <= 0.5  # The first of the two passes clips nothing.
        assert row["loss"] == pytest.approx(row["mle_loss"] + 0.5 * row["policy_loss"])


def test_a_trial_that_loses_steps_has_each_once(dialogues, tmp_path):
    settings = tiny_settings(dialogues, train__evaluate_every=3, **GRPO)
    last = run_trial(settings, tmp_path / "whole").totals.step
    broken = open_trial(settings, tmp_path / "broken")
    while broken.totals.step < 7:
        broken.advance(seconds=0)
    broken.step_log.write(1.0)  # As if it were killed between this and its checkpoint.
    broken.close()
    max((tmp_path / "broken" / "checkpoints").iterdir()).write_bytes(b"damaged")
    run_trial(settings, tmp_path / "broken")

    whole, found = (
        [row | {"seconds": 0} for row in logged_steps(tmp_path / name)]
        for name in ("whole", "broken")
    )
    assert found == whole and [row["step"] for row in found] == list(range(1, last + 1))
    events = EventAccumulator(str(tmp_path / "broken")).Reload().Scalars("train/reward")
    assert [event.step for event in events] == list(range(1, last + 1))
    assert [event.value for event in events] == pytest.approx([row["reward"] for row in whole])


def test_a_bounded_sample_of_rollouts_is_kept_with_its_rewards(dialogues, tmp_path, monkeypatch):
    monkeypatch.setattr(step_log, "MOST_SAMPLES", 4)
    settings = tiny_settings(dialogues, reward__kind="length", reward__target=8, **GRPO)
    run_trial(settings, tmp_path)
    groups = [json.loads(row["rollouts"]) for row in logged_steps(tmp_path) if row["rollouts"]]
    assert [len(group) for group in groups] == [3] * 4
    task = Tasks().of(settings)
    (example,) = task.corpus.train.examples(
        Schedule(settings, len(task.corpus.train)).at(0).pairs[:1]
    )
    for sample in groups[0]:
        *prompt, reply = (message["content"] for message in sample["messages"])
        assert prompt == example.context
        assert sample["reward"] == pytest.approx(task.reward.score([example], [reply]).total[0])
