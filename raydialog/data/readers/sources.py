"""Finding a user's corpus: one file, a folder of splits, or a data set on the Hugging Face hub."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from raydialog import fingerprints
from raydialog.config.data import HUB_PREFIX, ColumnSettings
from raydialog.data.example import Dialogue
from raydialog.data.readers.layouts import dialogues_in, read_dialogues
from raydialog.data.readers.records import ROW_FORMATS, Record, format_of
from raydialog.data.readers.turns import to_json
from raydialog.errors import InputError
from raydialog.storage import cache_folder, replacing

Parts = Mapping[str, Iterable[Dialogue]]
"""Dialogues by the name of their split. A corpus that has no splits gives them all as `train`."""
log = logging.getLogger(__name__)

FORMATS = (*ROW_FORMATS, ".txt")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev", "eval"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# DailyDialog keeps its labels beside the text, in files of the same shape.
_LABELS = ("dialogues_act", "dialogues_emotion", "dialogues_topic")


@dataclass(frozen=True)
class Source:
    """A corpus that has been found but not yet read."""

    name: str
    read: Callable[[Counter[str]], Parts]
    """Reads it, and counts what it leaves out under a plural noun such as "empty turns"."""
    files: tuple[Path, ...] = ()
    """Every file that `read` depends on."""
    version: str = ""
    """Text that changes with whatever else `read` depends on."""
    synthetic: bool = False


def split_named(name: str) -> str | None:
    """The split that a name such as `chats_dev-01.csv` stands for."""
    found = [_SPLIT_WORDS[w] for w in re.findall("[a-z]+", name.lower()) if w in _SPLIT_WORDS]
    return found[-1] if found else None


def own_source(name: str, path: Path, columns: ColumnSettings) -> Source:
    if path.is_dir():
        return _source(name, _files_by_split(path), columns)
    if format_of(path) not in FORMATS or not path.is_file():
        raise InputError(f"{name}: expected a folder or a file ending in {', '.join(FORMATS)}")
    return _source(name, {"train": [path]}, columns)


def _source(name: str, files: Mapping[str, list[Path]], columns: ColumnSettings) -> Source:
    def read(skipped: Counter[str]) -> Parts:
        return {
            split: chain.from_iterable(read_dialogues(path, skipped, columns) for path in paths)
            for split, paths in files.items()
        }

    return Source(name, read, tuple(chain.from_iterable(files.values())))


def holds_splits(path: Path) -> bool:
    return any(_is_data(file) and split_named(file.name) for file in path.glob("*"))


def _is_data(path: Path) -> bool:
    ignored = path.name.startswith((".", "~$", *_LABELS))
    return not ignored and format_of(path) in FORMATS and path.is_file()


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Sort a folder's files into splits, by their own names or those of their folders."""
    # A copy of a hub data set keeps its files under data/.
    nested = [] if holds_splits(folder) else folder.glob("data/*")
    found = {path: split_named(path.name) for path in [*folder.glob("*"), *nested]}
    for inner in folder.glob("[!.]*"):
        if split := split_named(inner.name):
            found |= dict.fromkeys(inner.glob("*"), split)
    files: dict[str, list[Path]] = {}
    for path in sorted(filter(_is_data, found)):
        files.setdefault(found[path] or "not used", []).append(path)
    listing = {
        split: ", ".join(str(path.relative_to(folder)) for path in paths)
        for split, paths in files.items()
    }
    files.pop("not used", None)
    if not files:
        raise InputError(
            f"{folder}: no file here is named for a split, as train.jsonl or valid.csv is; "
            "rename the files, or give the path of one"
        )
    for split, paths in files.items():
        if len({(format_of(path), path.suffix.lower()) for path in paths}) > 1:
            raise InputError(
                f"{folder}: the {split} split is there in several formats "
                f"({listing[split]:.200}); keep one"
            )
    log.info("%s: %s", folder, "; ".join(f"{k}: {names:.200}" for k, names in listing.items()))
    return files


def hub_source(name: str, columns: ColumnSettings) -> Source:
    """Find a hub data set, named as `hf:OWNER/NAME` or `hf:OWNER/NAME:CONFIG`."""
    import datasets

    repository, _, config = name.removeprefix(HUB_PREFIX).partition(":")
    try:
        loaded = datasets.load_dataset(repository, config or None)
    except Exception as error:  # The network, the hub and each file format raise their own kinds.
        cause = " ".join(str(error).split())
        raise InputError(f"{name}: couldn't load this data set ({cause:.300})") from None
    chosen = _splits_among(name, list(loaded))

    def read(skipped: Counter[str]) -> Parts:
        for theirs in loaded.keys() - chosen.values():
            skipped[f"rows of the split {theirs!r}"] += len(loaded[theirs])
        return {
            ours: dialogues_in(_records(loaded[theirs], f"{name}, {theirs}"), skipped, columns)
            for ours, theirs in chosen.items()
        }

    files = [Path(file["filename"]) for split in loaded.values() for file in split.cache_files]
    return Source(name, read, tuple(files), json.dumps(list(loaded)))


def store_rows(data: Any) -> Path:
    """Write rows from Python, or a mapping of splits to rows, as a folder in the cache.

    The folder is named by its content, so the same rows always have the same `data.path`.
    """
    given = {str(name): data[name] for name in data} if isinstance(data, Mapping) else {"": data}
    chosen, files = _splits_among("data", list(given)), {}
    for theirs in given.keys() - chosen.values():
        log.warning("data: the split %r is not used", theirs)
    for ours, theirs in chosen.items():
        rows = given[theirs]
        rows = rows.to_dict("records") if hasattr(rows, "iterrows") else rows  # A DataFrame.
        if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
            raise InputError(f"data should be a Dataset or a list of rows, not {rows!r:.60}")
        records = _records(rows, f"data, {ours}" if theirs else "data")
        files[f"{ours}.jsonl"] = "".join(to_json(dict(r.row)) + "\n" for r in records).encode()
    parts = (part for name in sorted(files) for part in (name.encode(), files[name]))
    folder = cache_folder() / "rows" / fingerprints.of_parts(parts)[:16]
    for name, content in files.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)
    return folder


def _splits_among(name: str, given: Sequence[str]) -> dict[str, str]:
    """For each of our splits, the one of a data set's that stands for it."""
    chosen: dict[str, str] = {}
    for theirs in given:
        ours = split_named(theirs) or ("train" if len(given) == 1 else None)
        if ours in chosen:
            raise InputError(
                f"{name}: both {chosen[ours]!r} and {theirs!r} could be the {ours} split; "
                "save the ones you want as files in a folder"
            )
        if ours:
            chosen[ours] = theirs
    if not chosen:
        raise InputError(f"{name}: none of {list(given)} is a train split")
    return chosen


def _records(rows: Iterable[Any], where: str) -> Iterator[Record]:
    return (Record.of(row, f"{where}, row {number}") for number, row in enumerate(rows, 1))
