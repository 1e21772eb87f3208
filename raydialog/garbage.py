"""Pausing Python's garbage collector, and deciding what becomes of freed memory."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def without_collection() -> Iterator[None]:
    """For work that makes millions of lasting objects, which it would search again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """From now on, reuse freed blocks of up to 32 MB. Each fresh page would cost a fault."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # Larger would fragment the heap.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Give back to the system what has been freed so far."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
