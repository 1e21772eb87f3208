"""Pairs trained a second against plain PyTorch, over the epoch after the first.

    python -m benchmarks.headline [CONFIG] [key=value ...] [options]

raydialog trains for two epochs through its command. The baseline then trains on the second
epoch's batches, from the weights that raydialog had after the first, so that both sample replies
of the same lengths.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from benchmarks.machine import hardware, watch
from benchmarks.plain import PlainSeq2Seq, PlainTrainer
from benchmarks.plain_hred import PlainActorCritic, PlainHred
from raydialog import load_results
from raydialog.config.loading import load_experiment
from raydialog.config.settings import Settings
from raydialog.policies.flat import flatten_weights
from raydialog.policies.placement import choose_device
from raydialog.sequences import Integers, Sequences
from raydialog.training.schedule import Schedule
from raydialog.training.scoring import Scorer
from raydialog.training.task import Task, Tasks

WARM_UP_STEPS = 2


def time_raydialog(config: str, overrides: list[str], out: Path) -> float:
    command = [sys.executable, "-m", "raydialog", "train", config, *overrides, "--out", str(out)]
    usage = watch(command)
    first, second = load_results(out).iloc[-2:].itertuples()
    pairs, seconds = (
        second.train_pairs - first.train_pairs,
        second.train_seconds - first.train_seconds,
    )
    tokens = (second.sampled_tokens - first.sampled_tokens) / pairs
    print(
        f"raydialog {' '.join(overrides)}: {pairs / seconds:.1f} pairs/s, "
        f"{tokens:.1f} sampled tokens a pair, NLL {second.nll:.3f}, "
        f"peak {usage.peak_gb:.2f} GB with Ray and the driver"
    )
    return pairs / seconds


def time_sweep(config: str, overrides: list[str], out: Path) -> float:
    """From starting the command to its end, report included."""
    usage = watch([sys.executable, "-m", "raydialog.tune", config, *overrides, "--out", str(out)])
    pairs = load_results(out).groupby("trial").train_pairs.max()
    print(
        f"a sweep of {len(pairs)} trials, {' '.join(overrides)}: {pairs.sum() / usage.seconds:.1f} "
        f"pairs/s over {usage.seconds:.0f} s, peak {usage.peak_gb:.2f} GB"
    )
    return pairs.sum() / usage.seconds


def weights_before_the_last_epoch(
    settings: Settings, task: Task, out: Path
) -> dict[str, np.ndarray]:
    policy = task.starting_policy(settings)
    earlier = safetensors.numpy.load_file(min(out.glob("*/checkpoints/*.safetensors")))
    flatten_weights(policy).copy_(torch.tensor(earlier["learner/weights"]))
    return policy.trained_weights()


def time_plain(
    settings: Settings, task: Task, weights: dict[str, np.ndarray], steps: int | None
) -> float:
    corpus = task.corpus
    device, tokenizer = choose_device(settings.train.device), corpus.tokenizer
    trainer: PlainTrainer | PlainActorCritic
    if (settings.policy.kind, settings.loss.estimator) == ("hred", "advantage_actor_critic"):
        trainer = PlainActorCritic(PlainHred(weights, tokenizer).to(device), settings)
    else:
        model = PlainSeq2Seq(weights, tokenizer.start, tokenizer.end)
        trainer = PlainTrainer(model.to(device), settings)
    scorer = Scorer(task)
    schedule = Schedule(settings, len(corpus.train))
    epoch = settings.train.evaluate_every or schedule.epoch_steps

    def score(pairs: Integers, responses: Sequences) -> np.ndarray:
        return scorer.score(corpus.train.examples(pairs), responses).total

    seconds = trained = tokens = 0.0
    for step in range(epoch - WARM_UP_STEPS, epoch + (steps or epoch)):
        began, pairs = time.perf_counter(), schedule.at(step).pairs
        sampled = trainer.step(corpus.train.batch(pairs), partial(score, pairs))
        if step >= epoch:
            seconds += time.perf_counter() - began
            trained, tokens = trained + len(pairs), tokens + sampled
    print(
        f"plain PyTorch, {steps or epoch} steps: {trained / seconds:.1f} pairs/s, "
        f"{tokens / trained:.1f} sampled tokens a pair"
    )
    return trained / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="frames")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, help="use stretches of this many, and not epochs")
    parser.add_argument("--plain-steps", type=int, help="time this many, and not a whole epoch")
    parser.add_argument("--also", action="append", default=[], help="another layout to time")
    parser.add_argument("--sweep", metavar="'KEY=VALUE ...'", help="also time `tune` with these")
    arguments = parser.parse_args()
    overrides = [*arguments.overrides, "train.epochs=2", "train.checkpoint_seconds=1e9"]
    if steps := arguments.steps:
        overrides += [f"train.evaluate_every={steps}", f"train.max_steps={2 * steps}"]
    settings = load_experiment(arguments.config, overrides, search=False).settings
    task = Tasks().of(settings)
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        layouts = [[], *(also.split(",") for also in arguments.also)]
        rates = [
            time_raydialog(arguments.config, overrides + layout, Path(scratch, str(number)))
            for number, layout in enumerate(layouts)
        ]
        weights = weights_before_the_last_epoch(settings, task, Path(scratch, "0"))
        plain = time_plain(settings, task, weights, arguments.plain_steps)
        if arguments.sweep is not None:
            changes = [*arguments.overrides, *arguments.sweep.split()]
            swept = time_sweep(arguments.config, changes, Path(scratch, "sweep"))
            print(f"the sweep: {swept / rates[0]:.0%} of the trial's rate")
    for layout, rate in zip(layouts, rates, strict=True):
        print(f"{' '.join(layout) or 'as configured'}: {rate / plain:.1f}x plain PyTorch")


if __name__ == "__main__":
    main()
