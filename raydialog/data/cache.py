"""The cache of tokenised corpora: one Arrow file for each, with least-recently-used eviction."""

import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from raydialog import fingerprints
from raydialog.data.corpus import Arrays
from raydialog.errors import InputError
from raydialog.storage import cache_folder, replacing

_LIMIT_VARIABLE = "RAYDIALOG_CORPUS_CACHE_GB"
_DEFAULT_LIMIT_GB = 10


@dataclass(frozen=True)
class Entry:
    splits: list[Arrays]
    tokenizer_files: dict[str, bytes]
    """Empty when the tokeniser was supplied, not fitted."""
    counts_json: bytes
    notices: list[str]
    columns: dict[str, bool]
    """For each column that examples carry, whether reading left it unused."""
    has_ungrouped_rows: bool


def load_or_build_entry(key: str, build: Callable[[], Entry]) -> Entry:
    """Return the entry for `key`. Among concurrent callers, only one calls `build`."""
    path, max_bytes = cache_folder() / "corpora" / f"{key}.arrow", _get_max_bytes()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _get_lock(path):
            if entry := _read_entry(path):
                with suppress(OSError):  # In a shared cache, the file may be another user's.
                    os.utime(path)
            else:
                _write_entry(path, entry := build())
            _evict_entries(path, max_bytes)
            return entry
    except OSError as error:
        raise InputError(
            f"can't use the cache in {path.parent} ({error.strerror or error}); "
            "set RAYDIALOG_CACHE to a writable directory"
        ) from None


def _get_max_bytes() -> float:
    text, gigabytes = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB, math.nan
    with suppress(ValueError):
        gigabytes = float(text)
    if not gigabytes >= 0:
        raise InputError(f"{_LIMIT_VARIABLE} must be a non-negative number of GB, got {text!r}")
    return gigabytes * 1e9


def _get_lock(path: Path, blocking: bool = True) -> FileLock:
    return FileLock(path.with_suffix(".lock"), blocking=blocking)


def _evict_entries(current_path: Path, max_bytes: float) -> None:
    """Delete the least recently used entries beside `current_path` until all fit in `max_bytes`.

    An entry that is being read or written is locked, and is skipped. Readers copy an entry into
    memory, so none depends on its file afterwards.
    """
    statistics = {}
    for path in current_path.parent.glob("*.arrow"):
        with suppress(FileNotFoundError):  # Another process has evicted it.
            statistics[path] = path.stat()
    total_bytes = sum(stat.st_size for stat in statistics.values())
    for path in sorted(statistics.keys() - {current_path}, key=lambda p: statistics[p].st_mtime_ns):
        if total_bytes <= max_bytes:
            return
        # filelock's Timeout is an OSError. Deleting a lock file could admit two holders.
        with suppress(OSError), _get_lock(path, blocking=False):
            path.unlink(missing_ok=True)
            total_bytes -= statistics[path].st_size
            path.with_suffix(".sha256").unlink(missing_ok=True)


def _write_entry(path: Path, entry: Entry) -> None:
    columns = {
        field.name: _build_column([getattr(split, field.name) for split in entry.splits])
        for field in fields(Arrays)
    }
    metadata = {
        "tokenizer": json.dumps({n: text.decode() for n, text in entry.tokenizer_files.items()}),
        "counts": entry.counts_json,
        "columns": json.dumps(entry.columns),
        "notices": json.dumps(entry.notices),
        "has_ungrouped_rows": json.dumps(entry.has_ungrouped_rows),
    }
    table = pa.table(columns, metadata=metadata)
    with replacing(path) as partial, pa.ipc.new_file(partial, table.schema) as writer:
        writer.write_table(table)
    with replacing(path.with_suffix(".sha256")) as partial:
        partial.write_text(fingerprints.of_path(path))


def _read_entry(path: Path) -> Entry | None:
    """Read the entry at `path`, or return None if it is missing or damaged."""
    with suppress(FileNotFoundError):
        content = path.read_bytes()
        if fingerprints.of_bytes(content).encode() == path.with_suffix(".sha256").read_bytes():
            return _parse_entry(pa.ipc.open_file(content).read_all())
    return None


def _build_column(rows: list[np.ndarray]) -> pa.ChunkedArray:
    return pa.chunked_array(pa.LargeListArray.from_arrays([0, len(row)], row) for row in rows)


def _view_as_numpy(array: pa.Array) -> np.ndarray:
    return np.from_dlpack(array)  # `to_numpy` would import pandas.


def _parse_entry(table: pa.Table) -> Entry:
    metadata = table.schema.metadata
    splits = [
        Arrays(**{name: _view_as_numpy(table[name][row].values) for name in table.column_names})
        for row in range(len(table))
    ]
    files = {name: text.encode() for name, text in json.loads(metadata[b"tokenizer"]).items()}
    keys = b"notices", b"columns", b"has_ungrouped_rows"
    return Entry(splits, files, metadata[b"counts"], *(json.loads(metadata[key]) for key in keys))
