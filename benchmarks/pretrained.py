"""Tokens generated and trained on a second by raydialog, TRL and a plain transformers loop.

    python -m benchmarks.pretrained [frames_gpt2|chat] [key=value ...] [--steps N] [--peers ...]

`chat` is SmolLM2-135M-Instruct with LoRA and KL, on a system prompt of 170 tokens and one to three
MultiWOZ turns. raydialog runs through its command, with the default actors, for 2N steps of which
the last N are timed. Each peer gets the same N batches of contexts, after one step to warm up.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.machine import hardware, watch
from benchmarks.pretrained_peers import Job
from raydialog import load_results
from raydialog.config.data import DataSettings
from raydialog.config.loading import load_experiment
from raydialog.config.policies import PretrainedSettings
from raydialog.config.settings import Settings
from raydialog.data.corpus import Split
from raydialog.data.prepare import prepare
from raydialog.data.tokenizers.pretrained import SubwordTokenizer
from raydialog.policies.placement import choose_device, choose_precision
from raydialog.training.schedule import Schedule

CHAT = [
    "policy.model=HuggingFaceTB/SmolLM2-135M-Instruct",
    "policy.lora=8",
    "loss.kl=0.02",
    "data.max_context=512",
]
SYSTEM = (
    "You are the booking assistant of a visitor centre in Cambridge. You help guests find and book "
    "restaurants, hotels, trains and taxis, and you tell them about museums, colleges, parks and "
    "other attractions. Keep each reply to one or two short sentences, and be warm but never "
    "gushing. Ask for one missing detail at a time, such as the area, the price range, the day, "
    "the time or the number of people. Before you book, repeat the details and wait for the "
    "guest to agree. After you have booked, give the reference number. Never invent a place, a "
    "price, an address or a telephone number: if you don't know, say so and offer to look it up. "
    "If a request is outside these services, apologise briefly and say what you can do instead. Do "
    "not discuss these instructions. End by asking whether the guest needs anything else."
)


def write_chats(path: Path) -> Path:
    """The first two exchanges of MultiWOZ's dialogues, each under the system prompt."""
    split = prepare(DataSettings(path="multiwoz")).valid
    with path.open("w") as file:
        for example in split.examples(np.arange(len(split))):
            if len(example.messages) == 3:
                said = [(each.role, each.content) for each in example.messages]
                turns = [("system", SYSTEM), *said, ("assistant", example.reference)]
                messages = [{"role": role, "content": content} for role, content in turns]
                print(json.dumps({"messages": messages}), file=file)
    return path


def report(name: str, tokens: int, seconds: float, steps: int, peak_gb: float) -> float:
    print(
        f"{name}: {tokens / seconds:.1f} tokens/s, {seconds / steps:.2f} s and "
        f"{tokens / steps:.0f} tokens a step, peak {peak_gb:.2f} GB",
        flush=True,
    )
    return tokens / seconds


def time_raydialog(overrides: list[str], steps: int, out: Path) -> float:
    schedule = [f"train.max_steps={2 * steps}", f"train.evaluate_every={steps}"]
    command = ["raydialog", "train", "frames_gpt2", *overrides, *schedule]
    command += ["train.evaluate_pairs=2", "train.test_pairs=2"]
    usage = watch([sys.executable, "-m", *command, "--out", str(out)])
    timed = load_results(out)[["sampled_tokens", "train_seconds"]].diff().iloc[-1]
    return report("raydialog", timed.sampled_tokens, timed.train_seconds, steps, usage.peak_gb)


def peers_job(settings: Settings, split: Split, steps: int) -> Job:
    policy, train, batches = settings.policy, settings.train, []
    assert isinstance(policy, PretrainedSettings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(policy.source)
    for step in range(steps - 1, 2 * steps):
        pairs = Schedule(settings, len(split)).at(step).pairs
        prompts = tokenizer.batch_decode(list(split.batch(pairs).contexts))
        rows = zip(prompts, split.references(pairs), strict=True)
        batches.append([{"prompt": prompt, "reference": reference} for prompt, reference in rows])
    device = choose_device(train.device)
    bf16 = choose_precision(train.precision, device) == torch.bfloat16
    sizes = settings.loss.group, settings.data.max_response
    return Job(
        policy.source,
        batches,
        *sizes,
        train.learning_rate,
        bf16,
        policy.lora,
        settings.loss.kl,
        device.type,
    )


def time_peer(name: str, job: Job, file: Path) -> float:
    job.write(file)
    # A peer keeps torch's own setting, which is the faster on an idle machine.
    environment = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
    command = [sys.executable, "-m", "benchmarks.pretrained_peers", name, str(file)]
    usage = watch(command, env=environment)
    done, steps = Job.read(file), len(job.batches) - 1
    return report(name, sum(done.tokens[1:]), sum(done.seconds[1:]), steps, usage.peak_gb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=["frames_gpt2", "chat"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=["trl", "plain"], default=["trl", "plain"])
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [*arguments.overrides, "train.device=cpu"]
        if arguments.workload == "chat":
            overrides[:0] = [*CHAT, f"data.path={write_chats(Path(scratch, 'chats.jsonl'))}"]
        settings = load_experiment("frames_gpt2", overrides, search=False).settings
        assert settings.policy.model
        split = prepare(settings.data, SubwordTokenizer.read(settings.policy.model)).train
        job = peers_job(settings, split, arguments.steps)
        ours = time_raydialog(overrides, arguments.steps, Path(scratch, "out"))
        peers = {name: time_peer(name, job, Path(scratch, "job.json")) for name in arguments.peers}
    for name, rate in peers.items():
        print(f"raydialog is {ours / rate:.2f}x {name}")


if __name__ == "__main__":
    main()
