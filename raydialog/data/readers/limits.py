"""Limits on the size of input, which are checked before it can fill the memory."""

import gzip
from pathlib import Path, PurePath

from raydialog.errors import InputError

LARGEST_FILE = 1_000_000_000
"""The most bytes in one file, once it is unpacked."""
LONGEST_TEXT = 20_000_000
"""The most characters in one turn or cell."""
_EXPANSION = 100
"""How many times larger a file may be once it is unpacked. Real corpora are up to about 30."""
_SMALL_FILE = 32_000_000
"""Up to this many bytes, a file may expand any number of times."""


def check_size(name: PurePath, stored: int, unpacked: int) -> None:
    """Refuses a file that takes `stored` bytes on disk and at least `unpacked` when it is read."""
    if unpacked > LARGEST_FILE:
        raise InputError(
            f"{name}: holds more than {LARGEST_FILE / 1e9:g} GB, the limit for one file; "
            "divide it into several"
        )
    if unpacked > max(_SMALL_FILE, _EXPANSION * stored):
        raise InputError(
            f"{name}: unpacks to more than {_SMALL_FILE / 1e6:g} MB and {_EXPANSION} times its "
            "size, the limit for a compressed file; if that is right, save it as plain text"
        )


def check_file(path: Path) -> None:
    """Refuses a file that is too large. A gzipped one is unpacked in pieces to measure it."""
    stored = path.stat().st_size
    check_size(path, stored, stored)
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            while file.read(2**20):
                check_size(path, stored, file.tell())
