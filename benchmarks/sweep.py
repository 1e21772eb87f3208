"""What a sweep costs besides its training.

python -m benchmarks.sweep many      200 tiny trials: the time each adds, and the driver's memory
python -m benchmarks.sweep frames    how busy a short `frames` sweep keeps the cores
python -m benchmarks.sweep shared    what sharing its pre-training saves `frames_best`

Further arguments are settings for the sweep.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import raydialog
from benchmarks.machine import hardware
from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare

TINY = (
    "demo policy.width=16 policy.embedding=8 reward.kind=overlap "
    "train.evaluate_pairs=16 train.test_pairs=16"
)
MANY = f"{TINY} train.max_steps=2 seed={','.join(map(str, range(100)))} loss.alpha=0,0.1"
FRAMES = "frames seed=0 loss.alpha=0,0.01,0.1,1 train.epochs=1"


@dataclass(frozen=True)
class Mark:
    """When an evaluation was reported."""

    seconds: float
    driver_mb: float
    idle_seconds: float


def marks(settings: list[str], out: str) -> Iterator[Mark]:
    """At the start, at each evaluation and at the end."""
    command = [sys.executable, "-m", "raydialog.tune", *settings, "--out", out]
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def now() -> Mark:
        memory, times = 0.0, psutil.cpu_times()
        with suppress(psutil.NoSuchProcess):
            memory = driver.memory_info().rss / 1e6
        return Mark(time.monotonic(), memory, times.idle + getattr(times, "iowait", 0))

    yield now()
    line = ""
    for line in driver.stderr:
        if "  epoch " in line:
            yield now()
    if driver.wait():
        sys.exit(line)
    yield now()


def busy(first: Mark, last: Mark) -> float:
    idle = (last.idle_seconds - first.idle_seconds) / psutil.cpu_count()
    return 1 - idle / (last.seconds - first.seconds)


def time_sharing(*overrides: str) -> None:
    """On a tenth of Frames' dialogues. The saving is the training time that was copied."""
    with tempfile.TemporaryDirectory() as scratch:
        dialogues = prepare(DataSettings(path="frames")).train.dialogues()[::10]
        rows = ({"messages": [turn.as_dict() for turn in each.messages]} for each in dialogues)
        (data := Path(scratch, "tenth.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        settings = ["frames_best", f"data.path={data}", "train.evaluate_every=30", *overrides]
        start, *_, end = marks(settings, out := f"{scratch}/out")
        results = raydialog.load_results(out)
    copied = results[results.epoch == 10].groupby("seed").train_seconds.max().sum()
    trained = results.groupby("trial").train_seconds.max().sum()
    print(hardware())
    for name, seconds in (
        ("the command", end.seconds - start.seconds),
        ("training", trained - copied),
    ):
        print(f"{name}: {seconds:.0f} s, {seconds / (seconds + copied):.0%} of the unshared time")


def main(kind: str, *overrides: str) -> None:
    if kind == "shared":
        return time_sharing(*overrides)
    settings = {"many": MANY, "frames": FRAMES}[kind].split()
    given = {word.partition("=")[0]: word for word in [*settings, *overrides]}
    with tempfile.TemporaryDirectory() as out:
        start, *rows, end = marks(list(given.values()), out)
        results = raydialog.load_results(out)
    trials = results.trial.nunique()
    training = results.groupby("trial").train_seconds.max().sum()
    print(hardware())
    print(
        f"{trials} trials in {end.seconds - start.seconds:.0f} s, {training:.0f} s of it training"
    )
    print(f"cores busy: {busy(start, end):.0%} over the whole command")
    # Start-up and the last trials, which may leave cores free, matter little in a long sweep.
    print(f"cores busy: {busy(rows[0], rows[-2]):.0%} between the first and last trials")
    if kind == "many":
        print(f"a trial adds {np.diff([row.seconds for row in rows]).mean():.2f} s, all included")
        for number in np.linspace(len(rows) // 10, len(rows), 4, dtype=int):
            print(f"driver after {number} trials: {rows[number - 1].driver_mb:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
