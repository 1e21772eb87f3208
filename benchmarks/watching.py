"""What recording and showing each step costs.

python -m benchmarks.watching cost       its share of the CPU time of two epochs of `frames`
python -m benchmarks.watching million    the driver's memory over a million steps

Further arguments are settings. In a terminal, `cost` includes the live view.
"""

import logging
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from rich.live import Live

from benchmarks.machine import hardware, own_peak_gb
from raydialog import api
from raydialog.config.loading import load_experiment
from raydialog.storage import write_parquet
from raydialog.sweeps import state
from raydialog.sweeps.progress import Progress
from raydialog.sweeps.run import run_sweep
from raydialog.sweeps.runner import SweepContext
from raydialog.sweeps.state import TrialReport
from raydialog.sweeps.watching.feed import TrackerFeed
from raydialog.sweeps.watching.gathering import gather_steps
from raydialog.sweeps.watching.live import LiveView
from raydialog.training import step_log

METRICS = """reward reward_std frac_reward_zero_std kl entropy clip_ratio length truncated loss
    policy_loss mle_loss grad_norm learning_rate seconds"""
TRIALS, FILES, STEPS_IN_A_FILE = 10, 100, 1000


def cost(*overrides: str) -> None:
    from raydialog.training import trainer

    seconds: Counter[str] = Counter()

    def timed(owner: Any, name: str, part: str, clock: Callable[[], float]) -> None:
        original = getattr(owner, name)

        def wrapper(*arguments: Any) -> Any:
            began = clock()
            result = original(*arguments)
            seconds[part] += clock() - began  # type: ignore[assignment]
            return result

        setattr(owner, name, wrapper)

    # These two run on several threads, and the others on one.
    timed(trainer.PolicyGradientTrainer, "step", "training", time.process_time)
    timed(state, "gather_steps", "steps.parquet", time.process_time)
    for owner, name, part in [
        (trainer, "loss_metrics", "metrics and samples"),
        (step_log.StepLog, "add", "metrics and samples"),
        (step_log.StepLog, "news", "metrics and samples"),
        (step_log.StepLog, "write", "the trial's files and TensorBoard"),
        (Progress, "report", "progress"),
        (Live, "refresh", "the live view"),
        (TrackerFeed, "_work", "feeding the trackers"),
    ]:
        timed(owner, name, part, time.thread_time)
    with tempfile.TemporaryDirectory() as out:
        given = ["train.epochs=2", "actors.samplers=0", *overrides]
        api.run("frames", given, out, search=False, live=True)
    training = seconds.pop("training")
    print(f"{hardware()}\ntraining steps: {training:.1f} s of CPU")
    for part, spent in [*seconds.items(), ("in all", seconds.total())]:
        print(f"{part}: {spent:.3f} s, {spent / training:.2%}")
    children = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"other processes, such as the trackers' clients: {children:.1f} s")


class _DoneError(Exception):
    """Ends the sweep before its report, which has a benchmark of its own."""


def million(*overrides: str) -> None:
    """The driver is the real one. In place of trials, random rows are written and reported."""

    def run(sweep: SweepContext, progress: Progress) -> None:
        progress.watchers.append(LiveView("", progress).report)
        names, random, made = list(progress.state.records), np.random.default_rng(0), 0
        for before in range(0, FILES * STEPS_IN_A_FILE, STEPS_IN_A_FILE):
            for name in names:
                values = random.random((STEPS_IN_A_FILE, len(METRICS.split()))).tolist()
                rows = [
                    {"step": step, **dict(zip(METRICS.split(), row, strict=True))}
                    for step, row in enumerate(values, before + 1)
                ]
                file = sweep.out / name / step_log.FOLDER / f"after-{before:09}.parquet"
                write_parquet(file, step_log.as_table(rows))
                progress.report(TrialReport(name, "running", rows[-1]["step"], [], steps=rows))
            if (made := made + len(names) * STEPS_IN_A_FILE) in (10**4, 10**5, 5 * 10**5, 10**6):
                began = time.process_time()
                gather_steps(sweep.out, names)
                spent, peak = time.process_time() - began, own_peak_gb() * 1000
                print(
                    f"{made:,} steps: peak {peak:.0f} MB; steps.parquet took {spent:.1f} s of CPU"
                )
        raise _DoneError

    logging.disable()
    seeds = f"seed={','.join(map(str, range(TRIALS)))}"
    given = [seeds, "loss.alpha=0.1", "reward.kind=overlap", "train.epochs=2000", *overrides]
    backend: Any = SimpleNamespace(is_needed=bool, check=bool, draw=None, run=run)
    with tempfile.TemporaryDirectory() as out, suppress(_DoneError):
        run_sweep(load_experiment("demo", given, search=True), out, backend)


if __name__ == "__main__":
    {"cost": cost, "million": million}[sys.argv[1]](*sys.argv[2:])
