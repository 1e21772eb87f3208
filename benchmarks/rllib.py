"""Tokens sampled and trained on a second, by RLlib's PPO and by our own loop.

    python -m benchmarks.rllib [--seconds 10]

Each runs in this process with every core, from the same weights: on Frames, those of one epoch of
MLE. Evaluation, start-up and the first two seconds are not timed.
"""

import argparse
import tempfile
from contextlib import closing
from typing import Any

import torch

from benchmarks.machine import hardware
from raydialog.config.keys import validate
from raydialog.config.loading import load_experiment
from raydialog.config.resolve import Resolver
from raydialog.config.settings import Settings
from raydialog.distributed.connection import connected
from raydialog.distributed.rllib.trainer import RllibTrainer
from raydialog.storage import Location
from raydialog.training.learner import Learner
from raydialog.training.task import Tasks
from raydialog.training.trainer import PolicyGradientTrainer
from raydialog.training.trial import Trial
from raydialog.training.workers import LocalWorkers

WARM_UP_SECONDS = 2
CPUS = torch.get_num_threads()
TASKS = Tasks()
UNBROKEN = {
    "loss.pretrain_epochs": 0,
    "train.epochs": 10**6,
    "train.evaluate_every": 10**9,
    "train.evaluate_pairs": 16,
    "train.test_pairs": 16,
    "train.device": "cpu",
    "train.precision": "float32",
}


def open_trial(values: dict[str, Any], folder: Location) -> closing[Trial]:
    task = TASKS.of(settings := Resolver()(validate(Settings, values)))
    workers, learner = LocalWorkers(settings, task, CPUS), Learner(settings, task, CPUS)
    ours = PolicyGradientTrainer(settings, task.corpus.train, workers, learner)
    trainer = RllibTrainer(settings, task, ours, CPUS) if settings.rllib else ours
    return closing(Trial(settings, task, folder, trainer, workers, CPUS))


def compare(config: str, seconds: float, scratch: Location) -> None:
    given = dict(load_experiment(config, search=False).given)
    theirs = given | UNBROKEN
    ours = {key: value for key, value in theirs.items() if not key.startswith("rllib.")}
    if "loss.pretrain_epochs" in given:
        with open_trial(ours | {"loss.alpha": 0, "train.epochs": 1}, scratch / "start") as trial:
            trial.advance()
        ours["train.start_from"] = theirs["train.start_from"] = str(scratch / "start" / "model")
    ours |= {"loss.mle": 0, "loss.alpha": 1, "train.learning_rate": given["rllib.options.lr"]}
    passes = given["rllib.options.num_epochs"]
    ppo = {"loss.estimator": "value_baseline", "loss.clip": 0.3, "loss.passes": passes}
    methods = {"RLlib's PPO": theirs, "our PPO": ours | ppo, "our default estimator": ours}
    for name, values in methods.items():
        with open_trial(values, scratch / name) as trial:
            while not trial.totals.step:  # A trained start is evaluated first.
                trial.advance(WARM_UP_SECONDS)
            before = trial.totals
            trial.advance(seconds)
        tokens, pairs, spent, sampling = (
            getattr(trial.totals, column) - getattr(before, column)
            for column in ("sampled_tokens", "train_pairs", "train_seconds", "sample_seconds")
        )
        print(
            f"{config}, {name}: {tokens / spent:,.0f} tokens/s, {tokens / pairs:.1f} tokens a "
            f"response, {sampling / spent:.0%} of the time sampling"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="to time each for")
    seconds = parser.parse_args().seconds
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch, connected():
        for config in ("toy_rllib", "frames_rllib"):
            compare(config, seconds, Location.of(scratch) / config)


if __name__ == "__main__":
    main()
