"""Peak memory on the CPU, with Ray and the driver, beside the estimate that a trial makes.

    python -m benchmarks.memory [frames_gpt2] [1.2B] [checkpoint]

Each model trains for two steps, and is then resumed for a third. The 1.2B Llama has random weights
and LoRA. `checkpoint` is what saving `frames_gpt2` adds to the peak of the learner's process alone.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import random_models
from benchmarks.machine import hardware, own_peak_gb, watch
from raydialog.config.loading import load_experiment
from raydialog.config.settings import Settings
from raydialog.storage import Location
from raydialog.training import memory
from raydialog.training.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from raydialog.training.learner import Learner
from raydialog.training.task import Tasks
from raydialog.training.trainer import PolicyGradientTrainer, Totals
from raydialog.training.workers import LocalWorkers


def settings_of(overrides: list[str]) -> Settings:
    return load_experiment("frames_gpt2", [*overrides, "train.device=cpu"], search=False).settings


def measure(name: str, scratch: Path) -> None:
    overrides = ["train.evaluate_pairs=16", "train.test_pairs=16"]
    if name == "1.2B":
        overrides = [
            f"policy.model={random_models.save_llama(scratch / 'model', name)}",
            f"data.path={random_models.write_dialogues(scratch / 'chats.jsonl', 200, 2)}",
            *("policy.lora=16", "data.max_response=8", "train.evaluate_pairs=2"),
            "train.test_pairs=2",
        ]
    settings = settings_of(overrides)
    estimate = memory.workload_here(settings, Tasks().of(settings)).bytes / 1e9
    command = [sys.executable, "-m", "raydialog", "train", "frames_gpt2", *overrides]
    command += ["train.device=cpu", "--out", str(scratch / "out")]
    for label, steps in ("new", 2), ("resumed", 3):
        peak = watch([*command, f"train.max_steps={steps}"], longest_pause=0.2).peak_gb
        print(f"{name}, {label}: peak {peak:.2f} GB, estimated {estimate:.2f}", flush=True)


def measure_checkpoint(scratch: Path) -> None:
    task = Tasks().of(settings := settings_of([]))
    workers, learner = LocalWorkers(settings, task, 2), Learner(settings, task, 2)
    trainer = PolicyGradientTrainer(settings, task.corpus.train, workers, learner)
    for step in range(2):
        trainer.step(Totals(step))
    before, folder = own_peak_gb(), Location.of(scratch)
    save_checkpoint(folder, Checkpoint(2, trainer.state_dict(), {}))
    saved = load_checkpoint(folder)
    assert saved
    trainer.load_state_dict(saved.arrays)
    print(f"checkpoint: peak {before:.2f} GB before, {own_peak_gb():.2f} once saved and loaded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["frames_gpt2", "1.2B", "checkpoint"])
    cases = parser.parse_args().cases
    print(hardware(), flush=True)
    # The checkpoint goes first, while this process's peak is still its own.
    for name in sorted(cases, key="checkpoint".__ne__):
        with tempfile.TemporaryDirectory() as scratch:
            if name == "checkpoint":
                measure_checkpoint(Path(scratch))
            else:
                measure(name, Path(scratch))


if __name__ == "__main__":
    main()
