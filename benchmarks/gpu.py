"""Check the CUDA paths against the CPU's, and time each size of model beside a plain loop.

    python -m benchmarks.gpu [checks lstm hred 1.2B 7.6B] [--device cpu]

It takes under ten minutes, and needs no Ray, data or download: weights and words are random. The
7.6B case needs 20 GB of disk and a GPU of 80 GB, which the plain loop nearly fills.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks import random_models
from benchmarks.headline import time_plain
from benchmarks.machine import hardware
from benchmarks.pretrained import peers_job
from benchmarks.pretrained_peers import run_plain
from raydialog.config.keys import validate
from raydialog.config.resolve import Resolver
from raydialog.config.settings import Settings
from raydialog.training import memory
from raydialog.training.learner import Learner
from raydialog.training.task import Task, Tasks
from raydialog.training.trainer import PolicyGradientTrainer, Totals
from raydialog.training.workers import LocalWorkers

SMALL = {"lstm": {}, "hred": {"policy.kind": "hred", "loss.estimator": "advantage_actor_critic"}}
LARGE: dict[str, dict[str, Any]] = {
    "1.2B": {"train.batch_size": 8},
    "7.6B": {"train.batch_size": 4, "policy.lora": 16, "loss.kl": 0.02},
    "tiny": {"train.batch_size": 4, "policy.lora": 16, "loss.kl": 0.02},
}
GRPO = {"loss.estimator": "grpo", "loss.group": 4, "loss.mle": 0, "loss.alpha": 1}
CPUS = 2


@contextmanager
def printing_peak() -> Iterator[None]:
    gc.collect()
    if not torch.cuda.is_available():
        yield
        return
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    print(f"    peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on the GPU", flush=True)


def train(settings: Settings, task: Task, warm_up: int, steps: int) -> tuple[Totals, Any]:
    """The totals of the timed steps, and a small model's weights as they began."""
    workers, learner = LocalWorkers(settings, task, CPUS), Learner(settings, task, CPUS)
    trainer = PolicyGradientTrainer(settings, task.corpus.train, workers, learner)
    for step in range(warm_up):
        trainer.step(Totals(step))
    weights = learner.policy.trained_weights() if learner.policy.small else {}
    weights = {name: array.copy() for name, array in weights.items()}
    timed = sum((trainer.step(Totals(warm_up + step)).totals for step in range(steps)), Totals())
    trainer.close()
    workers.close()
    print(
        f"raydialog: {timed.train_pairs / timed.train_seconds:.1f} pairs/s, "
        f"{timed.sampled_tokens / timed.train_seconds:.0f} tokens/s, "
        f"{timed.train_seconds / steps * 1000:.1f} ms a step, "
        f"of which sampling takes {timed.sample_seconds / timed.train_seconds:.0%}"
    )
    return timed, weights


def prepared(values: dict[str, Any]) -> tuple[Settings, Task]:
    settings = Resolver()(validate(Settings, values))
    return settings, Tasks().of(settings)


def time_small(name: str, device: str, scratch: Path) -> float:
    """With the sizes of `frames`, after 200 steps, by when replies have its lengths."""
    values = {
        "data.path": random_models.write_dialogues(scratch / "dialogues.jsonl", 1400, 14),
        "reward.vectors": random_models.write_vectors(scratch / "vectors.txt"),
        "train.evaluate_every": 200,
    }
    settings, task = prepared(values | SMALL[name] | {"train.device": device})
    with printing_peak():
        timed, weights = train(settings, task, 200, 60)
    with printing_peak():
        return timed.train_pairs / timed.train_seconds / time_plain(settings, task, weights, 60)


def time_large(name: str, device: str, scratch: Path) -> float:
    """GRPO on replies of 64 tokens, to a system prompt of 170 and one to three turns."""
    values = {
        "data.path": random_models.write_dialogues(scratch / "chats.jsonl", 200, 4, 170),
        "data.max_response": 64,
        "policy.model": random_models.save_llama(scratch / "model", name, device),
        "reward.kind": "length",
    }
    settings, task = prepared(values | GRPO | LARGE[name] | {"train.device": device})
    with printing_peak():
        timed, _ = train(settings, task, 5, 5)
    print(f"    estimated {memory.workload_here(settings, task).bytes / 1e9:.1f} GB")
    job = peers_job(settings, task.corpus.train, 5)
    with printing_peak():
        run_plain(job)
        plain = sum(job.tokens[1:]) / sum(job.seconds[1:])
        print(f"a plain transformers loop: {plain:.0f} tokens/s")
    return timed.sampled_tokens / timed.train_seconds / plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["checks", *SMALL, "1.2B", "7.6B"])
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device here")
    print(hardware(), flush=True)
    for name in arguments.cases:
        print(f"\n{name}", flush=True)
        if name == "checks":
            tests = Path(__file__).parents[1] / "tests" / "test_cuda.py"
            subprocess.run([sys.executable, "-m", "pytest", "-q", str(tests)], check=True)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            time_case = time_small if name in SMALL else time_large
            ratio = time_case(name, arguments.device, Path(scratch))
        print(f"{name}: {ratio:.1f}x the plain loop", flush=True)


if __name__ == "__main__":
    main()
