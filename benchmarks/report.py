"""What a large report costs, on a simulated sweep.

python -m benchmarks.report
"""

import itertools
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raydialog.analysis.results import STEPS, Manifest, TrialRecord, write_sweep
from raydialog.storage import Location, write_parquet
from raydialog.training.trial_folder import RESPONSES, write_test_scores

NOISE = 0.02  # standard deviation of a trial's NLL, beside what its seed shares across settings
TESTED = ("nll", "bleu2", "distinct2", "reward", "sampled_reward")
STEP_COLUMNS = (
    *("reward", "reward_std", "reward/right", "reward_std/right", "reward/brief"),
    *("reward_std/brief", "frac_reward_zero_std", "kl", "entropy", "clip_ratio", "length"),
    *("truncated", "loss", "policy_loss", "mle_loss", "critic_loss", "grad_norm"),
    *("learning_rate", "seconds"),
)
# Values of α, learning rates, seeds, and steps of each trial: a million steps in all.
SIZES = (1, 1, 1, 1_000_000), (10, 2, 5, 10_000), (10, 20, 5, 1_000)


def simulate(
    grid: Mapping[str, Sequence[Any]],
    gain: Callable[[Mapping[str, Any]], float] = lambda values: 0.0,
    epochs: int = 8,
    rng: np.random.Generator | None = None,
) -> tuple[Manifest, list[dict[str, Any]]]:
    """A finished sweep of invented curves, in which `gain` lowers a setting's true NLL."""
    rng = rng or np.random.default_rng(0)
    shared = {seed: rng.normal(0, NOISE, 5) for seed in grid["seed"]}
    epoch = np.arange(1, epochs + 1)
    done = epoch / epochs
    trials, rows = [], []
    for index, point in enumerate(itertools.product(*grid.values())):
        values = dict(zip(grid, point, strict=True))
        name = f"trial-{index:04}"
        trials.append(TrialRecord(name=name, values=values, status="finished"))
        luck = shared[values["seed"]] + rng.normal(0, NOISE, 5)
        luck = luck[:, None] + rng.normal(0, NOISE / 4, (5, epochs))
        samples = values.get("loss.alpha") != 0
        curves = {
            "nll": 2.6 + 2 * (done - 0.5) ** 2 + luck[0] - gain(values),
            "bleu2": 6 - 8 * (done - 0.5) ** 2 + 10 * luck[1],
            "distinct2": 0.25 * (1 - np.exp(-3 * done)) * (1 + 3 * luck[2]),
            "reward": -4.4 + 0.4 * done + luck[3],
            "sampled_reward": -4.6 + 0.4 * done + luck[4],
            "unseen_bigrams": 0.1 * done * (1 + 3 * luck[2]),
            "word_repeats": 0.01 * np.exp(-4 * done) * (1 + 3 * luck[1]),
            "length": 11 + 2 * done + 10 * luck[3],
            "train_pairs": 8000 * epoch,
            "train_seconds": 10.0 * epoch,
            "sample_seconds": 6.0 * epoch * samples,
            "score_seconds": 1.0 * epoch * samples,
            "learn_seconds": 9.5 * epoch,
            "wait_seconds": 0.5 * epoch * samples,
        }
        curves |= {"bleu": curves["bleu2"] * 0.7, "distinct1": curves["distinct2"] / 4}
        curves |= {"weights": np.array([f"{name}-{number}" for number in epoch])}
        curves |= {"epoch": epoch, "step": 150 * epoch, "best": epoch == curves["nll"].argmin() + 1}
        for row in zip(*(curve.tolist() for curve in curves.values()), strict=True):
            rows.append(
                {"trial": name, **values, "collapsed": False, **dict(zip(curves, row, strict=True))}
            )
    manifest = Manifest(
        name="simulated",
        corpus="simulated",
        synthetic=True,
        settings={"train": {"epochs": epochs, "lag": 1}, "actors": {"samplers": 1, "scorers": 1}},
        searched=list(grid),
        trials=trials,
    )
    return manifest, rows


def write_simulated(
    out: Location, manifest: Manifest, rows: Sequence[Mapping[str, Any]], conversations: int = 100
) -> None:
    """With test scores for each trial's best row, which scatter about its validation scores."""
    write_sweep(out, manifest, rows)
    rng, numbers = np.random.default_rng(0), np.arange(conversations)
    ones = np.ones(conversations, int)
    keys = {"conversation": numbers, "block": numbers % 20, "pairs": ones, "tokens": ones}
    for row in rows:
        if row["best"]:
            scores = {name: rng.normal(row[name], NOISE, conversations) for name in TESTED}
            write_test_scores(out / row["trial"], {row["weights"]: keys | scores})


def write_steps(out: Location, manifest: Manifest, steps: int) -> None:
    """Invent so many steps of each trial, with every metric that training can record."""
    rng, names = np.random.default_rng(0), [trial.name for trial in manifest.trials]
    step = np.tile(np.arange(1, steps + 1), len(names))
    columns = {name: np.sqrt(step / steps) + rng.normal(0, 0.1, len(step)) for name in STEP_COLUMNS}
    write_parquet(out / STEPS, pa.table({"trial": np.repeat(names, steps), "step": step} | columns))


def size(out: Location) -> None:
    for alphas, rates, seeds, steps in SIZES:
        grid = {
            "loss.alpha": [0, *np.geomspace(0.01, 100, 9).round(3).tolist()][-alphas:],
            "train.learning_rate": np.geomspace(1e-4, 1e-2, rates).round(5).tolist(),
            "seed": range(seeds),
        }
        manifest, rows = simulate(grid, epochs=100)
        write_simulated(out, manifest, rows)
        write_steps(out, manifest, steps)
        line = b'{"context": "Any rooms?", "reference": "Two.", "response": "Yes, we have one."}\n'
        for trial in manifest.trials:
            (out / trial.name / RESPONSES).write(line * 100)
        del rows
        command = [str(Path(sys.executable).with_name("raydialog")), "report", str(out)]
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, capture_output=True)
        took, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        files = [file for file in Path(out.path, "report").rglob("*") if file.is_file()]
        megabytes = {file.name: file.stat().st_size / 1e6 for file in files}
        print(
            f"{len(manifest.trials):,} trials of 100 evaluations and {steps:,} steps: {took:.1f} s "
            f"({cpu:.1f} s of CPU), at most {after.ru_maxrss / 1024:.0f} MB; a page of "
            f"{megabytes['index.html']:.1f} MB, and {sum(megabytes.values()):.1f} MB with its files"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        size(Location.of(folder))
