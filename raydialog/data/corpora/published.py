"""Readers for Frames and MultiWOZ, from their zips or unpacked."""

import json
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from raydialog.data.example import SPLITS, Dialogue
from raydialog.data.readers.limits import check_size
from raydialog.data.readers.records import open_text, reading
from raydialog.data.readers.sources import Parts, Source, split_named
from raydialog.data.readers.turns import as_dialogue
from raydialog.errors import InputError

_HELD_OUT_USERS = {"U260BGVS6": "valid", "U21RP4FCY": "test"}
_LISTS = {"valid": "valListFile", "test": "testListFile"}


@dataclass(frozen=True)
class CorpusFile:
    """A file on disk or, with `inner`, a file in the zip there."""

    file: Path
    inner: str = ""

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.file.as_posix(), self.inner)

    def text(self) -> str:
        with _opening(self.file):
            if not self.inner:
                with open_text(self.file) as file:
                    return file.read()
            with zipfile.ZipFile(self.file) as archive, archive.open(self.inner) as member:
                listed = archive.getinfo(self.inner)
                check_size(self.path, listed.compress_size, listed.file_size)
                return member.read(listed.file_size).decode("utf-8-sig")

    def json(self, keys: Collection[str]) -> Any:
        """Parse the file. To save memory, an object that has any of `keys` keeps only those."""

        def pruned(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: fields[key] for key in keys if key in fields} or fields

        try:
            with reading(self.file):
                return json.loads(self.text(), object_hook=pruned)
        except json.JSONDecodeError as error:
            raise _damaged(self.file, error) from None


def corpus_files(path: Path) -> list[CorpusFile]:
    """What is in a zip, or in a folder and the folders directly inside it; or the file itself."""
    if path.is_dir():
        files = [*path.glob("*"), *path.glob("*/*")]
        return [CorpusFile(file) for file in sorted(files) if file.is_file()]
    if path.suffix.lower() != ".zip":
        return [CorpusFile(path)]
    with _opening(path), zipfile.ZipFile(path) as archive:
        return [
            CorpusFile(path, name) for name in sorted(archive.namelist()) if "__MACOSX" not in name
        ]


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        with reading(path):
            yield
    except zipfile.BadZipFile as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path}: truncated or damaged ({error}); download it again")


def frames_source(name: str, path: Path) -> Source | None:
    """Frames, if `path` is frames.json, a zip of it, or a folder that holds either."""
    places = [path]
    if path.is_dir():
        places += [zipped for zipped in sorted(path.glob("*.zip")) if _may_be_frames(zipped)]
    for place in places:
        for member in corpus_files(place):
            if member.path.name.lower() == "frames.json":
                return Source(name, lambda skipped: _read_frames(member, skipped), (member.file,))  # noqa: B023
    return None


def _may_be_frames(path: Path) -> bool:
    return "frames" in path.name.lower() or path.name == "original_data.zip"


def _read_frames(member: CorpusFile, skipped: Counter[str]) -> Parts:
    splits: dict[str, list[Dialogue]] = {name: [] for name in SPLITS}
    rows = member.json(keys=("user_id", "turns", "author", "text"))
    try:
        for row in rows:
            split = _HELD_OUT_USERS.get(row["user_id"], "train")
            splits[split].append(as_dialogue(row["turns"], skipped))
    except (KeyError, TypeError, InputError) as error:
        raise InputError(f"{member.path}: not in the layout of Frames ({error})") from None
    return splits


def multiwoz_source(name: str, path: Path) -> Source | None:
    """MultiWOZ, if `path` is a zip or folder of one release, or the data.json in such a folder."""
    found = corpus_files(path)
    if path.name == "data.json":
        found += map(CorpusFile, sorted(path.parent.glob("*ListFile*")))
    shards = [member for member in found if _is_shard(member)]
    for data in found:
        if data.path.name != "data.json":
            continue
        beside = {m.path.stem: m for m in found if m.path.parent == data.path.parent}
        lists = {split: beside[stem] for split, stem in _LISTS.items() if stem in beside}
        if len(lists) == 1:
            raise InputError(f"{data.path}: needs both valListFile and testListFile beside it")
        if lists:
            return _listed_source(name, data, lists)
    if not shards or not (path.is_dir() or shards[0].inner):
        return None
    files = tuple(dict.fromkeys(shard.file for shard in shards))
    return Source(name, lambda skipped: _read_shards(shards, skipped), files, "multiwoz")


def _is_shard(member: CorpusFile) -> bool:
    return member.path.match("dialogues_[0-9][0-9][0-9].json") and bool(_shard_split(member))


def _shard_split(member: CorpusFile) -> str:
    return split_named(member.path.parent.name) or ""


def _listed_source(name: str, data: CorpusFile, lists: dict[str, CorpusFile]) -> Source:
    """Releases 2.0 and 2.1: one file of dialogues, and two lists of ids."""

    def read(skipped: Counter[str]) -> Parts:
        split_of = {key: split for split, ids in lists.items() for key in ids.text().split()}
        rows = data.json(keys=("log", "text"))
        splits: dict[str, list[Dialogue]] = {}
        try:
            for key, row in rows.items():
                dialogue = as_dialogue([turn["text"] for turn in row["log"]], skipped)
                splits.setdefault(split_of.get(key, "train"), []).append(dialogue)
        except (KeyError, TypeError, AttributeError, InputError) as error:
            raise _wrong_layout(data, error) from None
        skipped["listed ids that data.json lacks"] += len(split_of.keys() - rows.keys())
        return splits

    return Source(name, read, tuple(dict.fromkeys(m.file for m in (data, *lists.values()))))


def _read_shards(shards: list[CorpusFile], skipped: Counter[str]) -> Parts:
    """Release 2.2: a folder of numbered files for each split."""
    splits: dict[str, list[Dialogue]] = {}
    for shard in shards:
        rows = shard.json(keys=("turns", "speaker", "utterance", "text"))
        try:
            dialogues = [as_dialogue(row["turns"], skipped) for row in rows]
        except (KeyError, TypeError, InputError) as error:
            raise _wrong_layout(shard, error) from None
        splits.setdefault(_shard_split(shard), []).extend(dialogues)
    return splits


def _wrong_layout(member: CorpusFile, error: Exception) -> InputError:
    return InputError(f"{member.path}: not in the layout of MultiWOZ ({error})")
