"""Running a command while watching its processes' memory, and naming the hardware."""

import platform
import resource
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_gb: float
    """Of the whole process tree, with shared pages counted once."""
    busy: float
    """The share of all the machine's cores that was in use."""


def watch(command: list[str], longest_pause: float = 4, **options: Any) -> Usage:
    """The options are Popen's."""
    began, peak = time.perf_counter(), 0
    psutil.cpu_percent()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, **options)
    while process.poll() is None:
        with suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            sizes = (each.memory_full_info() for each in tree)
            peak = max(peak, sum(getattr(size, "pss", size.rss) for size in sizes))
        with suppress(psutil.TimeoutExpired):
            # Often at first, for short commands; then seldom, as looking takes time from a core.
            process.wait(timeout=min(longest_pause, 0.05 + (time.perf_counter() - began) / 12))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Usage(time.perf_counter() - began, peak / 1e9, psutil.cpu_percent() / 100)


def own_peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def hardware() -> str:
    import torch

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    said = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = said.get("model name", platform.processor())
    if "cpu family" in said:  # A virtual machine may give only the brand.
        name += f", family {said['cpu family']} model {said['model']}"
    bf16 = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "no bf16"
    kind = f"{torch.backends.cpu.get_cpu_capability()}, {bf16}"
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    cores = f"{torch.get_num_threads()} cores of {name}"
    return f"{cores} ({kind}){gpu}; torch {torch.__version__}"
