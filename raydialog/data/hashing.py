"""Turns as 64-bit words, and conversations as rows of such words.

Model directories store these hashes, so the output of a released version must never change.
"""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

import numpy as np
import regex
from numpy.typing import NDArray

from raydialog.data.example import Message

# A word is a turn's hash, with these flags in its lowest three bits.
REPLY, NEW_ROW, NEW_CONVERSATION = 1, 2, 4
HASH_MASK = 2**64 - 8
SYSTEM = 8
"""The bit of a version 2 hash that is set for a system message, and for no other turn."""
WORD_BYTES = 8

Words = NDArray[np.uint64]
Row = bytes
"""The little-endian words of a dialogue's turns."""
Conversation = tuple[Row, ...]
"""The distinct rows of a conversation, sorted."""

_IGNORABLE = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]+")
_PUNCTUATION_RUN = regex.compile(r"[\p{P}`\u2212]+")
_DASH = regex.compile(r"[\p{Pd}\u2212]")
_NOT_ARITHMETIC = regex.compile(r"[^-*/%.:]")
_PROSE_MARKS = regex.compile(r"[\p{Terminal_Punctuation}\p{Quotation_Mark}`]")
_MIN_NOTATION_LENGTH = 4
"""A run of this many brackets, dashes or similar marks is notation, such as code or Morse."""


def normalize_text(text: str) -> str:
    """Remove differences of letter case, Unicode form, spacing and punctuation from `text`.

    Symbols such as `+` and `$` remain, and so does punctuation that is content: an operator or
    decimal point between digits, a run of notation, or all of a text that has nothing else.
    """
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())
    squeezed = _IGNORABLE.sub("", folded)
    return _PUNCTUATION_RUN.sub(_normalize_punctuation, squeezed) or squeezed


def _normalize_punctuation(match: regex.Match[str]) -> str:
    text, (start, end), run = match.string, match.span(), match[0]
    if text[start - 1 : start].isdecimal() and text[end : end + 1].isdecimal():
        return _NOT_ARITHMETIC.sub("", _DASH.sub("-", run))
    if len(run) < _MIN_NOTATION_LENGTH:
        return ""
    notation = _PROSE_MARKS.sub("", _DASH.sub("-", run))
    return notation if len(notation) >= _MIN_NOTATION_LENGTH else ""


def hash_turns(turns: Iterable[Message], version: int) -> Words:
    """Hash each turn. Version 1 ignores letter case and spacing; 2 applies `normalize_text`."""

    @lru_cache(maxsize=1024)  # System prompts and growing contexts repeat their text.
    def hash_turn(text: str, is_system: bool) -> bytes:
        normalized = "".join(text.casefold().split()) if version == 1 else normalize_text(text)
        digest = hashlib.blake2b(normalized.encode(), digest_size=WORD_BYTES).digest()
        if version == 1:
            return digest
        return bytes([digest[0] & ~SYSTEM | SYSTEM * is_system]) + digest[1:]

    digests = b"".join(hash_turn(turn.content, turn.role == "system") for turn in turns)
    return np.frombuffer(digests, "<u8") & np.uint64(HASH_MASK)


def add_flags(hashes: Words, row_starts: NDArray[np.int64], replies: NDArray[np.int64]) -> Words:
    """Return `hashes` with flags on the turns at the indices `row_starts` and `replies`."""
    words = hashes.astype("<u8")
    words[replies] |= REPLY
    words[row_starts] |= NEW_ROW
    return words


def split_rows(words: Words) -> list[Row]:
    starts = np.flatnonzero(words & NEW_ROW).tolist()
    return [words[start:stop].tobytes() for start, stop in pairwise([*starts, len(words)])]


def group_rows(rows: Iterable[Row], labels: Iterable[int]) -> dict[int, Conversation]:
    """Collect `rows` into one conversation for each of their `labels`, in ascending order."""
    rows_by_label = defaultdict(list)
    for row, label in zip(rows, labels, strict=True):
        rows_by_label[label].append(row)
    return {label: tuple(sorted(set(rows_by_label[label]))) for label in sorted(rows_by_label)}


def unpack_row(row: Row) -> list[int]:
    return np.frombuffer(row, "<u8").tolist()


def get_context(row: Row) -> Row:
    """Return the turns of `row` that precede its last reply."""
    offset = len(row) - WORD_BYTES
    while offset > 0 and not row[offset] & REPLY:
        offset -= WORD_BYTES
    return row[:offset]
