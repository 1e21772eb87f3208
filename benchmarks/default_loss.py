"""Measure how `loss.mle` and `loss.kl` trade a chat model's reward against its language.

    python -m benchmarks.default_loss [KEY=VALUE ...] --out DIR [--seeds N] [--processes N]

Each run trains LoRA adapters of SmolLM2-135M-Instruct by GRPO on the tutorial's reward, with
synthetic logs of which half break the reward's rule. The table has each run's chosen model on
validation. The same command resumes.
"""

import argparse
import itertools
import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd

import raydialog
from raydialog.config.loading import parse_overrides

WEIGHTS = [(0, 0), (0.2, 0), (1, 0), (0, 0.1)]
"""Pairs of `loss.mle` and `loss.kl`."""
METRICS = ["sampled_reward", "sampled_reward_error", "nll", "bleu2", "distinct_responses"]
SETTINGS = {
    "policy.model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "policy.lora": 8,
    "data.max_response": 16,
    "train.batch_size": 4,
    "train.max_steps": 20,
    "train.evaluate_every": 20,
    "train.evaluate_pairs": 32,
    "train.test_pairs": 1,
    "actors.cpus": 1,
}
SYSTEM_PROMPT = "You are the repair desk. Reply in about eight words, and end with a question."
OPENINGS = ["My", "Help, my", "Hello. The", "I think the", "Our new", "Since Monday the"]
DEVICES = "lamp kettle printer router oven phone fridge radio fan heater drill camera".split()  # noqa: SIM905
ENDINGS = ["", " Please help.", " I need it today."]
REPLIES_BY_FAULT = {
    "won't turn on": ("Is the {} plugged in?", "Check that the {} is plugged in and try again."),
    "makes a noise": ("What does the {} sound like?", "A part of the {} may have come loose."),
    "gets very hot": ("Is the {} near a wall?", "Switch the {} off and let it cool for an hour."),
    "arrived broken": ("When did the {} arrive?", "We will replace the {} free of charge."),
    "keeps stopping": ("How long does the {} run?", "The {} needs a service, so bring it in."),
    "smells odd": ("When did the {} start to smell?", "Unplug the {} now and open a window."),
}


def score_brief_question(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """The tutorial's reward: 1 for ending in a question mark, and up to 1 for about eight words."""
    texts = [completion[0]["content"] for completion in completions]
    return [text.endswith("?") + 1 / (1 + abs(len(text.split()) - 8) / 8) for text in texts]


def write_support_logs(path: Path) -> Path:
    """Write 1,296 chats. A random half of the replies are statements, which break the rule."""
    combinations = itertools.product(REPLIES_BY_FAULT.items(), OPENINGS, DEVICES, ENDINGS)
    generator = random.Random(0)
    with path.open("w") as file:
        for (fault, replies), opening, device, ending in combinations:
            messages = [
                {"role": "system", "content": SYSTEM_PROMPT},
                {"role": "user", "content": f"{opening} {device} {fault}.{ending}"},
                {"role": "assistant", "content": generator.choice(replies).format(device)},
            ]
            print(json.dumps({"messages": messages}), file=file)
    return path


def run_trial(
    settings: dict[str, object], directory: Path, point: tuple[int, float, float]
) -> None:
    seed, mle, kl = point
    name = f"mle={mle},kl={kl},seed={seed}"
    if not (result_path := directory / f"{name}.json").exists():
        overrides = {"seed": seed, "loss.mle": mle, "loss.kl": kl}
        outcome = raydialog.train(
            settings, overrides, directory / name, rewards=[score_brief_question]
        )
        outcome.results.assign(mle=mle, kl=kl).to_json(result_path, orient="records")


def format_table(directory: Path) -> str:
    rows = pd.concat(map(pd.read_json, directory.glob("mle=*.json")))
    groups = rows[rows.best].groupby(["mle", "kl"])
    table = groups[METRICS].mean().assign(seeds=groups.size())
    start = rows[rows.step == 0][[*METRICS, "reference_reward"]].mean()
    return f"{table.round(3).to_string()}\nThe starting model: {start.round(3).to_dict()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    (directory := arguments.out).mkdir(parents=True, exist_ok=True)
    settings = SETTINGS | {"data.path": str(write_support_logs(directory / "support.jsonl"))}
    settings |= parse_overrides(arguments.overrides)
    points = [(seed, mle, kl) for seed in range(arguments.seeds) for mle, kl in WEIGHTS]
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(run_trial, settings, directory), points))
    print(format_table(directory))


if __name__ == "__main__":
    main()
