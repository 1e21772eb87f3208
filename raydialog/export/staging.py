"""Moving a model's files into an output directory, so that a killed export can be run again."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from raydialog.errors import InputError
from raydialog.storage import Location

STAGING_DIRECTORY = ".raydialog-export.partial"
_JOURNAL = "journal.json"
"""The identity of each file, written before the first one is moved."""


def check_is_empty(output_directory: Path) -> None:
    """Refuse an `output_directory` with any visible file that no killed export left there."""
    leftovers = _find_leftovers(output_directory)
    is_file = os.path.isfile(output_directory)  # noqa: PTH113 (never raises)
    if is_file or any(file not in leftovers for file in output_directory.glob("[!.]*")):
        raise InputError(
            f"{output_directory} is not an empty folder, and nothing is overwritten; give another"
        )


@contextmanager
def stage_files(output_directory: Path) -> Iterator[Path]:
    """Yield a directory to write to, and then move its files into `output_directory`.

    It is inside `output_directory`, which may be a mount point or the clone of a repository.
    """
    staging_directory = output_directory / STAGING_DIRECTORY
    model_directory = staging_directory / "model"
    staging_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging_directory / "lock", blocking=False).acquire()
    except Timeout:
        raise InputError(f"another export is writing to {output_directory}") from None
    try:
        with lock:
            _remove_leftovers(output_directory)
            shutil.rmtree(model_directory, ignore_errors=True)
            model_directory.mkdir()
            yield model_directory
            check_is_empty(output_directory)
            _move_files(model_directory, output_directory)
    except BaseException:
        _remove_leftovers(output_directory)
        raise
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _move_files(model_directory: Path, output_directory: Path) -> None:
    # config.json is last, because no program loads a directory that lacks it.
    files = sorted(model_directory.iterdir(), key=lambda file: file.name == "config.json")
    for file in files:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    journal = {file.name: _get_identity(file) for file in files}
    Location.of(model_directory.parent / _JOURNAL).write(json.dumps(journal).encode())
    for file in files:
        file.replace(output_directory / file.name)


def _find_leftovers(output_directory: Path) -> list[Path]:
    """Return the files that an unfinished export moved, and that nobody has modified since."""
    with suppress(OSError, ValueError):
        journal = json.loads((output_directory / STAGING_DIRECTORY / _JOURNAL).read_bytes())
        files = output_directory.iterdir()
        return [f for f in files if f.name in journal and journal[f.name] == _get_identity(f)]
    return []


def _remove_leftovers(output_directory: Path) -> None:
    for file in _find_leftovers(output_directory):
        file.unlink()


def _get_identity(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]
