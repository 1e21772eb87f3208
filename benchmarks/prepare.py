"""Time and peak memory of preparing a corpus of MultiWOZ's size, and one ten times as large.

The dialogues are synthetic: MultiWOZ's counts and lengths, with words drawn from a Zipf law.
With --model, they are 100,000 chats of six turns under a system prompt, for that chat model.
Each figure comes from a fresh process, and leaves out the imports' time.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.machine import own_peak_gb
from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.data.tokenizers.pretrained import SubwordTokenizer

DIALOGUES, TURNS, WORDS = 10_437, 14, 16
CHATS = 100_000


def write_corpus(path: Path, scale: int) -> None:
    generator = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(DIALOGUES * scale):
            ranks = generator.zipf(1.4, (TURNS, WORDS)) % 1_000_000
            turns = [
                {"speaker": ("user", "system")[place % 2], "text": "w" + " w".join(map(str, row))}
                for place, row in enumerate(ranks.tolist())
            ]
            file.write(json.dumps({"turns": turns}) + "\n")


def write_chats(folder: Path, scale: int) -> None:
    """A file for each 100,000 chats. The system prompt has about 170 tokens."""
    generator, words = np.random.default_rng(0), np.array(sorted(set(map(str, dir(np)))))
    instructions = " ".join(["You are the repair desk, and never promise a refund."] * 14)
    instructions += " Be brief and kind."
    folder.mkdir()
    for part in range(scale):
        with (folder / f"train-{part}.jsonl").open("w") as file:
            for _ in range(CHATS):
                texts = map(" ".join, words[generator.integers(len(words), size=(6, 10))].tolist())
                said = zip(
                    ["system", *["user", "assistant"] * 3], [instructions, *texts], strict=True
                )
                messages = [{"role": role, "content": text} for role, text in said]
                file.write(json.dumps({"messages": messages}) + "\n")


def measure(settings: DataSettings, model: str | None) -> str:
    tokenizer = SubwordTokenizer.read(model) if model else None
    start = time.perf_counter()
    corpus = prepare(settings, tokenizer)
    _ = corpus.fingerprint, [split.cut_prompts for split in corpus.splits]
    seconds = time.perf_counter() - start
    pairs = len(corpus.train) + len(corpus.valid) + len(corpus.test)
    return f"{pairs:>9,} pairs {seconds:7.2f} s {own_peak_gb():6.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--tokens", choices=["words", "bpe"], default="words")
    parser.add_argument("--model", help="a chat model, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYDIALOG_CACHE"] = folder
        for scale in arguments.scales:
            path = Path(folder, f"{scale}.jsonl")
            (write_chats if arguments.model else write_corpus)(path, scale)
            limits = {"max_context": 2048, "max_response": 256} if arguments.model else {}
            settings = DataSettings(path=str(path), tokens=arguments.tokens, **limits)
            for run in ("first", "cached"):
                with ProcessPoolExecutor(1, spawn) as pool:
                    found = pool.submit(measure, settings, arguments.model).result()
                print(f"{scale:>3}x {run:<7}{found}", flush=True)


if __name__ == "__main__":
    main()
