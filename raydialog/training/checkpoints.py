"""Checkpoints: one file of small arrays and facts, and shards that hold the large vectors.

A shard is a stretch of a vector, whichever learners held it. So only one is in memory at a time,
and a checkpoint can be resumed by any number of learners.
"""

import json
import logging
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import safetensors.numpy

from raydialog.errors import InputError
from raydialog.storage import Location

log = logging.getLogger(__name__)

FORMAT = 2
LEAST_SHARD, MOST_SHARDS = 1 << 23, 64
"""A vector is cut into shards of this many numbers, or into this many shards if that is fewer."""
_NAME = re.compile(r"step-(\d{9})-(shard-\d+-)?crc-([0-9a-f]{8})\.safetensors")


class LargeVector(Protocol):
    """A vector that is read one of its `spans` at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


Arrays = Mapping[str, Any]
"""By name, NumPy arrays and `LargeVector`s."""


def spans(length: int) -> list[slice]:
    size = max(LEAST_SHARD, -(-length // MOST_SHARDS))
    return [slice(*ends) for ends in pairwise([*range(0, length, size), length])]


@dataclass(frozen=True)
class Checkpoint:
    step: int
    arrays: Arrays
    facts: Mapping[str, Any]
    """The totals, rows and anything else that JSON can hold."""


def save_checkpoint(folder: Location, checkpoint: Checkpoint) -> None:
    """Write the shards, and then the file that lists them. The checkpoint before it is kept."""
    step, arrays, shards, written = checkpoint.step, {}, {}, list[str]()
    for name, array in checkpoint.arrays.items():
        if isinstance(array, np.ndarray):
            arrays[name] = array
            continue
        shards[name] = {"length": len(array), "files": (files := dict[int, str]())}
        for span in spans(len(array)):
            stem = f"step-{step:09}-shard-{len(written):04}"
            written.append(_write(folder, stem, {"values": array[span]}))
            files[span.start] = written[-1]
    facts = json.dumps({"format": FORMAT, "shards": shards, **checkpoint.facts}).encode()
    arrays["facts"] = np.frombuffer(facts, np.uint8)
    written.append(_write(folder, f"step-{step:09}", arrays))
    earlier = [int(found[1]) for found in _newest_first(folder) if int(found[1]) < step]
    for found in filter(None, map(_NAME.fullmatch, folder.names())):
        if found[0] not in written and int(found[1]) not in earlier[:1]:
            (folder / found[0]).delete()


def has_checkpoint(folder: Location) -> bool:
    return bool(_newest_first(folder))


def load_checkpoint(folder: Location) -> Checkpoint | None:
    """The newest checkpoint that is whole, if there is one."""
    for found in _newest_first(folder):
        if not _is_whole(file := folder / found[0]):
            continue
        arrays: dict[str, Any] = safetensors.numpy.load(file.read())
        facts = json.loads(arrays.pop("facts").tobytes())
        if (version := facts.pop("format")) > FORMAT:
            raise InputError(f"{file} has format {version}: upgrade raydialog")
        vectors = {name: _Stored(folder, **each) for name, each in facts.pop("shards", {}).items()}
        if all(_is_whole(folder / name) for v in vectors.values() for name in v.files.values()):
            return Checkpoint(int(found[1]), arrays | vectors, facts)
    return None


@dataclass(frozen=True)
class _Stored:
    folder: Location
    length: int
    files: Mapping[str, str]
    """By where each begins."""

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> np.ndarray:
        return safetensors.numpy.load((self.folder / self.files[str(span.start)]).read())["values"]


def _write(folder: Location, stem: str, arrays: dict[str, np.ndarray]) -> str:
    content = safetensors.numpy.save(arrays)
    (folder / (name := f"{stem}-crc-{zlib.crc32(content):08x}.safetensors")).write(content)
    return name


def _is_whole(file: Location) -> bool:
    found, crc = _NAME.fullmatch(file.name), 0
    if found and file.exists():
        for piece in file.pieces():
            crc = zlib.crc32(piece, crc)
        if crc == int(found[3], 16):
            return True
    log.warning("%s is damaged; going back to the checkpoint before it, if any", file)
    return False


def _newest_first(folder: Location) -> list[re.Match[str]]:
    ours = filter(None, map(_NAME.fullmatch, reversed(folder.names())))
    return [found for found in ours if not found[2]]
