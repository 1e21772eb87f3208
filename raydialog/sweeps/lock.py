"""Choosing a sweep's folder, and being its only driver."""

import logging
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from raydialog.analysis.results import RESULTS
from raydialog.errors import InputError
from raydialog.storage import Location, reason

log = logging.getLogger(__name__)

CLAIM = ".driver"
_BEAT_SECONDS = 3.0


def resolve_out(out: str | os.PathLike[str]) -> Location:
    """Locate --out. A job's unpacked folder is deleted after it, so there it is under home."""
    where = os.fspath(out)
    unpacked = "working_dir_files" in Path.cwd().parts
    if unpacked and "://" not in where and not where.startswith(("/", "~")):
        return Location.of(Path.home() / "raydialog" / where)
    folder = Location.of(where)
    if "/" not in folder.path.rstrip("/"):
        raise InputError(f"--out {where} is a whole bucket or disk; name a folder in it")
    return folder


@contextmanager
def claimed(out: Location) -> Iterator[str]:
    """Lock the folder, and give a mark that a node finds in `out / CLAIM` if it shares `out`."""
    mark = uuid.uuid4().hex
    with ExitStack() as stack:
        try:
            _check_claim_is_ours(out)
            stack.enter_context((_locked if out.is_local else _leased)(out, mark))
        except OSError as error:
            raise InputError(f"--out {out} can't be written to: {reason(error)}") from None
        yield mark


def is_shared(out: Location, mark: str) -> bool:
    return _holder(out).startswith(mark)


def why_unusable(out: Location, mark: str) -> str | None:
    """What stops this node from saving in the driver's folder, if anything does."""
    if not is_shared(out, mark):
        return (
            f"doesn't see {out}; with several nodes, --out must be a folder that they all mount, "
            "or an s3:// or gs:// URI"
        )
    probe = out / f"{CLAIM}-{uuid.uuid4().hex}"
    try:
        probe.write(b"")
        probe.delete()
    except OSError as error:
        return f"can't write to {out}: {reason(error)}; check its user or role"
    return None


def _check_claim_is_ours(out: Location) -> None:
    for name, ours in ((CLAIM, rb"[0-9a-f]{32}( [\d.]+)?"), (".lock", rb"\s*")):
        with suppress(FileNotFoundError):
            if not re.fullmatch(ours, (out / name).read()):
                raise InputError(f"{out} has a {name} that is not from a sweep; give another --out")


def _holder(out: Location) -> str:
    try:
        return (out / CLAIM).read().decode()
    except FileNotFoundError:
        return ""


def _in_use(out: Location) -> InputError:
    return InputError(f"another sweep is running in {out}; wait for it, or give another --out")


@contextmanager
def _locked(out: Location, mark: str) -> Iterator[None]:
    folder = Path(out.path)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise _in_use(out) from None
    with lock:
        try:
            (out / CLAIM).write(mark.encode())
            yield
        finally:
            (out / CLAIM).delete()
            if not (out / RESULTS).exists():  # The input was refused: leave nothing behind.
                (out / ".lock").delete()
                with suppress(OSError):
                    for path in made:
                        path.rmdir()


@contextmanager
def _leased(out: Location, mark: str) -> Iterator[None]:
    """Claim a folder in an object store, which has no locks, by rewriting a file while alive."""
    if holder := _holder(out):
        log.info("Checking that the last driver of %s has gone", out)
        time.sleep(4 * _BEAT_SECONDS)
        if _holder(out) not in (holder, ""):
            raise _in_use(out)
    (out / CLAIM).write(mark.encode())
    time.sleep(1)  # Of two drivers that start together, the later writer stays.
    if not is_shared(out, mark):
        raise _in_use(out)
    released = threading.Event()

    def beat() -> None:
        while not released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                (out / CLAIM).write(f"{mark} {time.time()}".encode())

    (heart := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        (out / CLAIM).delete()
