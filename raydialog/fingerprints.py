"""Short hashes of contents, by which a changed file, corpus or model is noticed.

Sweeps and models store these, so what each function gives for the same input must never change.
"""

import hashlib
import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from raydialog.storage import Location, user_path

Answer = float | str | None
"""What a user's function made of one probe: a number, a text's hash, or None if it is unknown."""
_ROUNDING = {"rel_tol": 1e-4, "abs_tol": 1e-6}
"""How much another processor may change a number."""


def of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def of_texts(*texts: str) -> str:
    return of_bytes(repr(texts).encode())


def of_parts(parts: Iterable[bytes | memoryview]) -> str:
    """A full-length hash of several buffers, which also depends on where each of them ends."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


@dataclass(frozen=True)
class FunctionSnapshot:
    """The code of a user's function and the values that it reads, as hashes."""

    label: str
    hashes: dict[str, str]
    """By the path of a value, such as `config.bonus`, or by the name of a source file."""
    mutable_paths: Sequence[str] = ()
    """The values that calls change, such as counters and caches. They are not compared."""

    def find_edits(self, previous: "FunctionSnapshot") -> list[str]:
        """Return the paths whose values differ from those in `previous`."""
        mutable_paths = {*self.mutable_paths, *previous.mutable_paths}
        paths = {path for path, _ in self.hashes.items() ^ previous.hashes.items()}
        return sorted(path for path in paths if not is_within(path, mutable_paths))


def is_within(path: str, parent_paths: Collection[str]) -> bool:
    """Whether the dotted `path` is one of `parent_paths`, or is below one."""
    return any(f"{path}.".startswith(f"{parent}.") for parent in parent_paths)


@dataclass(frozen=True)
class Fingerprint:
    """The parsed form of a fingerprint. Only one that covers a user's function has every field."""

    content_hash: str
    """Of all inputs, with the functions' code hashed as sweep formats 1 and 2 did."""
    probed_hash: str = ""
    """Of the same, without the functions that the probes identify. Format 2 stored this."""
    probe_results: Sequence[Answer] = ()
    input_hash: str = ""
    """Of all inputs other than the functions."""
    functions: Sequence[FunctionSnapshot] = ()

    def serialize(self) -> str:
        results = [float(f"{r:.7g}") if isinstance(r, float) else r for r in self.probe_results]
        return _FINGERPRINT_JSON.dump_json(replace(self, probe_results=results)).decode()

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        """Parse `serialize`'s JSON, a bare hash, or format 2's `HASH/HASH [RESULTS]`."""
        try:
            if text.startswith("{"):
                return _FINGERPRINT_JSON.validate_json(text)
            hashes, _, results = text.partition(" ")
            content_hash, _, probed_hash = hashes.partition("/")
            return cls(content_hash, probed_hash, list(json.loads(results or "[]")))
        except ValueError, TypeError:  # It is damaged, and so matches no valid fingerprint.
            return cls(text)


_FINGERPRINT_JSON = TypeAdapter(Fingerprint)


def matches(stored: str, new: str, accepted_edits: str | None = None) -> bool:
    """Whether a sweep that has the fingerprint `stored` may resume with `new`.

    `accepted_edits` is `train.accept_edit`. It excuses edited code, but not changed probe results.
    """
    previous, current = Fingerprint.parse(stored), Fingerprint.parse(new)
    if differences(previous.probe_results, current.probe_results):
        return False
    if previous.content_hash == current.content_hash and not previous.functions:
        return True
    is_accepted = get_edit_token(stored) in (accepted_edits or "").split("+")
    return _has_same_inputs(previous, current) and (
        is_accepted or not _describe_edit(previous, current)
    )


def how_changed(stored: str, new: str, accepted_edits: str | None = None) -> str:
    """Explain why `matches` is false, as a remark in brackets. It is empty without functions."""
    previous, current = Fingerprint.parse(stored), Fingerprint.parse(new)
    for old, changed in differences(previous.probe_results, current.probe_results):
        example = (
            f", such as {changed:g} for {old:g}" if type(old) is type(changed) is float else ""
        )
        return f" (it now gives other results on the stored probes{example})"
    if not _has_same_inputs(previous, current):
        return ""
    tokens = "+".join(filter(None, [accepted_edits, get_edit_token(stored)]))
    return (
        f" ({_describe_edit(previous, current)}; if the edit changes no result, as when it only "
        f"repairs a crash, resume with train.accept_edit={tokens})"
    )


def carry_over(stored: str, new: str) -> str:
    """Return `new` to store, with the mutable paths that only the run of `stored` observed."""
    previous, current = Fingerprint.parse(stored), Fingerprint.parse(new)
    if not previous.functions or _describe_edit(previous, current):
        return new
    functions = [
        replace(function, mutable_paths=sorted({*function.mutable_paths, *old.mutable_paths}))
        for function, old in zip(current.functions, previous.functions, strict=True)
    ]
    return replace(current, functions=functions).serialize()


def _has_same_inputs(previous: Fingerprint, current: Fingerprint) -> bool:
    """Whether nothing but the functions' code and values can differ."""
    if previous.functions:
        return previous.input_hash == current.input_hash
    return bool(previous.probed_hash) and previous.probed_hash == current.probed_hash


def _describe_edit(previous: Fingerprint, current: Fingerprint) -> str:
    """Name the functions that were edited, or return "" if none was."""
    if not previous.functions or len(previous.functions) != len(current.functions):
        return "a function's code or values were edited"
    descriptions = []
    for old, function in zip(previous.functions, current.functions, strict=True):
        if paths := function.find_edits(old):
            name = next((path for path in paths if path.endswith("__code__")), paths[0])
            name = name.removesuffix("__code__").rstrip(".") or "the code"
            descriptions.append(f"{name:.60} was edited in {function.label}")
    return ", and ".join(descriptions)


def get_edit_token(stored: str) -> str:
    """Return the value of `train.accept_edit`. Resuming replaces `stored`, so it is valid once."""
    return f"v{of_texts(stored)[:8]}"  # Without the letter, some hashes would parse as numbers.


def differences(one: Sequence[Answer], other: Sequence[Answer]) -> list[tuple[Answer, Answer]]:
    """The pairs of answers that are both known, and differ by more than rounding."""

    def differ(a: Answer, b: Answer) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return not math.isclose(a, b, **_ROUNDING)
        return a is not None and b is not None and a != b

    return [pair for pair in zip(one, other, strict=False) if differ(*pair)]


def of_path(path: Path) -> str:
    """Hash a file's bytes, or the visible files directly inside a folder."""
    if path.is_dir():
        files = [file for file in sorted(path.glob("[!.]*")) if file.is_file()]
        return of_texts(*(file.name + of_path(file) for file in files))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def of_files(files: Iterable[Location]) -> str:
    """As `of_bytes` of the files' contents end to end, without holding any of them whole."""
    digest = hashlib.sha256()
    for piece in (piece for file in files for piece in file.pieces()):
        digest.update(piece)
    return digest.hexdigest()[:16]


def of_model(name: str) -> str:
    """Hash a Hugging Face model: its files if it is a folder, and otherwise its name."""
    folder = user_path(name)
    return of_path(folder) if folder.is_dir() else of_texts(name)
