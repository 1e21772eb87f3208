"""The folder, environment and processes of a Ray that we start, all of which end with us.

Run as a module, this is the watchdog that ends those processes if their driver is killed. Left
alone, a learner would go on writing for some seconds, and Ray's agents would stay a minute.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

LOOPBACK_ONLY = {
    # Despite its name, this is what puts every listener on 127.0.0.1 on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}
NO_TPUS = {"TPU": 0}
"""Resources for every node. Ray asks a metadata address about any TPU that it finds."""


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables for a while."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace one of Ray's names for a while. It raises if this version of Ray has no such name."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def ray_folder() -> Iterator[Path]:
    """A temporary folder for Ray: short because its sockets go in it, and private for its logs."""
    folder = tempfile.mkdtemp(prefix="raydialog-", dir="/tmp" if os.name == "posix" else None)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def object_store_bytes(nodes: int = 1) -> int:
    """Each node's object store. It is shared memory that costs nothing until it is used."""
    return max(100 << 20, min(4 << 30, psutil.virtual_memory().total // 4 // nodes))


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def watched(folder: Path) -> Iterator[None]:
    command = [sys.executable, "-m", __name__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.communicate(b"\n")  # Not just closed: a fork of ours may hold the pipe too.


def processes_of(driver: psutil.Process, folder: Path) -> set[psutil.Process]:
    """The driver's descendants that belong to the Ray in this folder. It may have others."""
    found = set()
    with suppress(psutil.Error):
        for child in driver.children():
            with suppress(psutil.Error):
                arguments = child.cmdline()
                if any(f"{folder}/" in argument for argument in arguments):
                    found |= {child, *child.children(recursive=True)}
    return found


def _watch(folder: Path) -> None:
    driver = psutil.Process().parent()
    known: set[psutil.Process] = set()
    (waiting := threading.Thread(target=sys.stdin.readline)).start()
    while driver and waiting.is_alive():
        # Once the driver has gone, nothing says whose they were.
        known = {process for process in known if process.is_running()}
        known |= processes_of(driver, folder)
        waiting.join(1)
    kill(known)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))
