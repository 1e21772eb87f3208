"""How long a user of a chat model waits: for the first step, the end, an export and a first reply.

    python -m benchmarks.waits [command] [Python] [job] [--conversations 100 10000]

SmolLM2-135M-Instruct takes one small step of GRPO with LoRA, between evaluations on two pairs, so
nearly all the time is overhead. The conversations are synthetic, with a system prompt, and are new
to the cache. A job goes to a local cluster that has yet to start a worker.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import random_models
from benchmarks.machine import hardware
from benchmarks.pretrained import CHAT
from raydialog.distributed.cluster.local import Shape, local_cluster

SMALL = ["train.max_steps=1", "train.batch_size=1", "data.max_response=4"]
SMALL += ["train.evaluate_pairs=2", "train.test_pairs=2"]
RAYDIALOG = [sys.executable, "-m", "raydialog"]


def run(command: list[str], **environment: str) -> tuple[float, float]:
    """When it began, and how long it took."""
    began = time.time()
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return began, time.time() - began


def time_training(interface: str, data: str, out: Path) -> str:
    overrides = [*CHAT, *SMALL, f"data.path={data}"]
    command = [*RAYDIALOG, "train", "frames_gpt2", *overrides, "--out", str(out)]
    if interface == "Python":
        code = f"import raydialog; raydialog.train('frames_gpt2', {overrides}, {str(out)!r})"
        command = [sys.executable, "-c", code]
    if interface == "job":
        with local_cluster(Shape(workers=1, cpus=2)) as cluster:
            submit = [str(Path(sys.executable).with_name("ray")), "job", "submit", "--"]
            began, seconds = run([*submit, *command], **cluster.environment)
    else:
        began, seconds = run(command)
    # The start's evaluation ends with a checkpoint, and then the first step begins.
    first = min(out.glob("*/checkpoints/*")).stat().st_mtime - began
    return f"the first step after {first:.0f} s, the end after {seconds:.0f}"


def time_first_reply(model: Path) -> float:
    began, pipe = time.time(), subprocess.PIPE
    with subprocess.Popen([*RAYDIALOG, "chat", model], stdin=pipe, stdout=pipe, text=True) as chat:
        assert chat.stdin and chat.stdout
        print("Hello!", file=chat.stdin, flush=True)
        chat.stdout.readline()
        return time.time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interfaces", nargs="*", default=["command", "Python", "job"])
    parser.add_argument("--conversations", type=int, nargs="+", default=[100, 10_000])
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for count in arguments.conversations:
            data = random_models.write_dialogues(Path(scratch, f"{count}.jsonl"), count, 4, 20)
            for interface in arguments.interfaces:
                out = Path(scratch, f"{interface}-{count}")
                os.environ["RAYDIALOG_CACHE"] = f"{out}-cache"
                said = time_training(interface, data, out)
                print(f"{interface}, {count:,} conversations: {said}", flush=True)
        model = out / "seed=0" / "last"
        print(f"chat: the first reply after {time_first_reply(model):.0f} s")
        _, seconds = run([*RAYDIALOG, "export", str(model), "--out", f"{scratch}/exported"])
        print(f"export: {seconds:.0f} s")


if __name__ == "__main__":
    main()
