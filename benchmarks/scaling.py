"""Time and peak memory of each command and Python entry point, on an input and ten times that.

    python -m benchmarks.scaling [NAME ...]

The inputs are synthetic, with a 50,000-word vocabulary and contexts of 400 tokens. Each figure is
of a whole process, imports included, and the cache starts empty. Names choose cases, which may
need the output of `train`, `tune`, `study make` or a fit.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import chdir
from pathlib import Path

import numpy as np

from benchmarks.machine import hardware, watch
from benchmarks.sweep import TINY
from raydialog.evaluation.study import QUESTIONS, read_key

WORDS = 70_000
CONFIG = """
data: {path: dialogues.jsonl, max_context: 400, max_response: 16}
reward: {vectors: vectors.txt}
train: {batch_size: 16, max_steps: %d, evaluate_pairs: %d, test_pairs: %d}
"""
TINY_ENCODER = "cross-encoder/ms-marco-TinyBERT-L2-v2"
MODEL = "trained/seed=0/model"
CONTEXTS = "[json.loads(row)['context'] for row in open('contexts.jsonl')]"


def cases(scale: int) -> dict[str, str]:
    """Arguments for `raydialog`, or Python, by name."""
    tiny = f"{TINY} train.max_steps=2 seed={','.join(map(str, range(2 * scale)))}"
    talks = f"loss.pretrain_epochs=0 train.max_steps={2 * scale} train.evaluate_pairs={8 * scale}"
    talks += f" train.test_pairs={8 * scale}"
    return {
        "data": "data dialogues.jsonl --max-context 400 --max-response 16",
        "train": "train config.yaml --out trained",
        "raydialog.train": "raydialog.train('config.yaml', ['actors.samplers=0'], 'here')",
        "generate": f"generate {MODEL} contexts.jsonl",
        "generate --beams 5": f"generate {MODEL} contexts.jsonl --beams 5",
        "raydialog.load": f"list(raydialog.load('{MODEL}').replies({CONTEXTS}))",
        "chat": f"chat {MODEL}",
        "evaluate MODEL": f"evaluate {MODEL}",
        "evaluate FILE": "evaluate first.jsonl",
        "audit": f"audit config.yaml --pairs {100 * scale}",
        "study make": f"study make first.jsonl second.jsonl --contexts {100 * scale} --out study",
        "study score": "study score study",
        "tune": f"tune {tiny} --out swept",
        "raydialog.sweep": f"raydialog.sweep('demo', {tiny.split()[1:]}, 'swept-here')",
        "report": "report swept",
        "raydialog.load_results": "raydialog.load_results('swept')",
        "cluster plan": f"cluster plan {tiny} --measured swept",
        "adem fit": "adem fit ratings.jsonl --out adem",
        "adem score": "adem score adem contexts.jsonl",
        "reward-model fit": f"reward-model fit ratings.jsonl --model {TINY_ENCODER} --out fitted",
        "reward-model score": "reward-model score fitted contexts.jsonl",
        "train booking": f"train booking {talks} --out talked",
    }


def write_inputs(scale: int) -> None:
    generator = np.random.default_rng(scale)

    def text(length: int) -> str:
        common, rare = generator.zipf(1.3, length) % WORDS, generator.integers(WORDS, size=length)
        return " ".join(f"w{n}" for n in np.where(generator.random(length) < 0.3, common, rare))

    def turns(count: int) -> list[str]:
        return [text(12 if place % 2 else 110) for place in range(count)]

    def rows(count: int, length: int) -> Iterator[dict[str, object]]:
        for _ in range(count):
            yield {"context": turns(length), "reference": text(12), "response": text(12)}

    def write(name: str, items: Iterable[object]) -> None:
        Path(name).write_text("".join(json.dumps(item) + "\n" for item in items))

    write("dialogues.jsonl", ({"turns": turns(12)} for _ in range(250 * scale)))
    write("contexts.jsonl", rows(40 * scale, 7))
    write("first.jsonl", first := list(rows(1000 * scale, 3)))
    write("second.jsonl", (row | {"response": text(12)} for row in first))
    rated = ({"context": text(8), "reference": text(3), "response": text(3)} for _ in first[::20])
    write("ratings.jsonl", (row | {"score": 1 + place % 5} for place, row in enumerate(rated)))
    table = np.column_stack([np.arange(WORDS), generator.normal(size=(WORDS, 20))])
    np.savetxt("vectors.txt", table, ["w%d", *["%.3f"] * 20])
    Path("chat.txt").write_text("".join(text(20) + "\n" for _ in range(10 * scale)))
    Path("config.yaml").write_text(CONFIG % (2 * scale, 10 * scale, 10 * scale))


def answer_the_study() -> None:
    key = read_key(Path("study"))
    Path("study/answers").mkdir(exist_ok=True)
    for page, items in key.pages.items():
        answers = {question: ["A"] * len(items) for question in QUESTIONS}
        saved = {"format": 1, "study": key.study, "page": page, "answers": answers}
        Path(f"study/answers/{page}.json").write_text(json.dumps(saved))


def run(name: str, case: str) -> str:
    if name == "study score":
        answer_the_study()
    in_python = name.startswith("raydialog.")
    arguments = ["-c", f"import json, raydialog; {case}"]
    arguments = arguments if in_python else ["-m", "raydialog", *shlex.split(case)]
    with Path("chat.txt").open() as lines, Path("log").open("w") as log:
        try:
            usage = watch([sys.executable, *arguments], stdin=lines, stderr=log)
        except subprocess.CalledProcessError:
            sys.exit(Path("log").read_text())
    return f"{usage.seconds:.1f} s | {usage.peak_gb:.2f} GB"


def quickest(*arguments: str) -> float:
    def once() -> float:
        began = time.perf_counter()
        command = [sys.executable, "-m", "raydialog", *arguments]
        subprocess.run(command, capture_output=True, check=False)
        return time.perf_counter() - began

    return min(once() for _ in range(3))


def main() -> None:
    print(hardware())
    for arguments in ["--help"], ["configs"], ["train", "demo", "loss.alhpa=1"]:
        print(f"{' '.join(arguments)}: {quickest(*arguments):.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAYDIALOG_CACHE"] = f"{scratch}/cache"
        folders = {scale: Path(scratch, str(scale)) for scale in (1, 10)}
        for scale, folder in folders.items():
            folder.mkdir()
            with chdir(folder):
                write_inputs(scale)
        for name in sys.argv[1:] or cases(1):
            found = []
            for scale, folder in folders.items():
                with chdir(folder):
                    found.append(run(name, cases(scale)[name]))
            print(f"| `{name}` | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
