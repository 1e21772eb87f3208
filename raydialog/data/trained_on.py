"""A record of the conversations that a model was trained on, which holds hashes and no text."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raydialog.data.hashing import (
    HASH_MASK,
    NEW_CONVERSATION,
    NEW_ROW,
    REPLY,
    WORD_BYTES,
    Conversation,
    Row,
    add_flags,
    group_rows,
    split_rows,
    unpack_row,
)
from raydialog.data.linking import GREETING
from raydialog.data.matching import match_contexts, match_with_training
from raydialog.data.system_prompts import remove_incidental_system_prompts

if TYPE_CHECKING:
    from raydialog.data.corpus import Split

_HEADER_1, _HEADER_2 = b"raydialog trained on 1\n", b"raydialog trained on 2\n"
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class TrainedOn:
    """The conversations of one or more training splits. `a | b` holds those of both.

    Hashes can't be converted, so each split version has its own set and its own matching rules.
    """

    version_1: frozenset[Conversation] = field(default=frozenset(), repr=False)
    version_2: frozenset[Conversation] = field(default=frozenset(), repr=False)

    @classmethod
    def of(cls, split: "Split") -> "TrainedOn":
        rows = _hash_rows(split, split.split_version)[0]
        conversations = frozenset(_group_split_rows(rows, split))
        return cls(conversations) if split.split_version == 1 else cls(version_2=conversations)

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        return TrainedOn(self.version_1 | other.version_1, self.version_2 | other.version_2)

    def to_bytes(self) -> bytes:
        """Serialise as a header, each turn's word, and a checksum. Equal records give equal bytes.

        Header 1 precedes version 1 alone. Header 2 precedes its length, version 1 and version 2.
        """
        section = _serialize(self.version_1)
        if self.version_2:
            length = len(section).to_bytes(WORD_BYTES)
            content = b"".join([_HEADER_2, length, section, _serialize(self.version_2)])
        else:
            content = _HEADER_1 + section
        return content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)

    @classmethod
    def from_bytes(cls, content: bytes) -> "TrainedOn":
        """Read the output of `to_bytes`, and raise ValueError for any other `content`."""
        content, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        is_intact = zlib.crc32(content).to_bytes(_CHECKSUM_BYTES) == checksum
        if not is_intact or not content.startswith((_HEADER_1, _HEADER_2)):
            raise ValueError("not a record of training conversations, or a damaged one")
        body = content[len(_HEADER_1) :]
        if content.startswith(_HEADER_1):
            return cls(_deserialize(body))
        length, sections = int.from_bytes(body[:WORD_BYTES]), body[WORD_BYTES:]
        return cls(_deserialize(sections[:length]), _deserialize(sections[length:]))

    def covers(self, split: "Split") -> NDArray[np.bool_]:
        """For each pair of `split`, return whether that pair or its conversation was trained on.

        A conversation is recognised after turns were added, removed or edited. A greeting or a
        stock phrase that it shares with a training conversation is not enough.
        """
        is_covered = np.zeros(len(split), np.bool_)
        for version, conversations in enumerate((self.version_1, self.version_2), 1):
            if conversations:
                is_covered |= _find_covered_pairs(sorted(conversations), split, version)
        return is_covered


def _serialize(conversations: Iterable[Conversation]) -> bytes:
    return b"".join(
        b"".join([bytes([first_row[0] | NEW_CONVERSATION]), first_row[1:], *other_rows])
        for first_row, *other_rows in sorted(conversations)
    )


def _deserialize(section: bytes) -> frozenset[Conversation]:
    words = np.frombuffer(section, "<u8")
    labels = np.cumsum(words & NEW_CONVERSATION > 0)[words & NEW_ROW > 0]
    rows = split_rows(words & ~np.uint64(NEW_CONVERSATION))
    return frozenset(group_rows(rows, labels.tolist()).values())


def _hash_rows(split: "Split", version: int) -> tuple[list[Row], NDArray[np.uint64]]:
    """Return the rows of `split` in hashes of `version`, and each turn's hash without flags."""
    hashes = split.get_turn_hashes(version)
    return split_rows(add_flags(hashes, split.arrays.firsts, split.arrays.replies)), hashes


def _group_split_rows(rows: Sequence[Row], split: "Split") -> list[Conversation]:
    """Collect the `rows` of `split` into conversations, in the order of their numbers."""
    first_pairs = np.unique(split.arrays.firsts, return_index=True)[1]
    return list(group_rows(rows, split.conversations[first_pairs].tolist()).values())


def _find_covered_pairs(
    training: list[Conversation], split: "Split", version: int
) -> NDArray[np.bool_]:
    rows, hashes = _hash_rows(split, version)
    lengths = np.diff(split.arrays.text_offsets)
    sizes = dict(zip(hashes.tolist(), lengths.tolist(), strict=True))
    if version > 1:
        reduced = iter(remove_incidental_system_prompts([*chain(*training), *rows]))
        # Conversations that differed only in their system prompts become one.
        training = sorted({tuple(sorted(set(islice(reduced, len(c))))) for c in training})
        rows = list(reduced)
        lengths = np.array([sizes[word & HASH_MASK] for word in unpack_row(b"".join(rows))])
    queries = _group_split_rows(rows, split)
    is_covered = np.array(list(match_with_training(training, queries, sizes)), np.bool_)
    if version > 1:
        for indices in match_contexts([*queries, *training], sizes):
            if indices[-1] >= len(queries):
                is_covered[[index for index in indices if index < len(queries)]] = True
    return is_covered[split.conversations] | _find_repeated_pairs(training, rows, lengths)


def _find_repeated_pairs(
    training: Iterable[Conversation], rows: Sequence[Row], lengths: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """For each reply in `rows`, return whether `training` has it after the same whole context.

    `lengths` has each turn's bytes. An opening as short as "hi", "hello" doesn't count in a
    dialogue that then diverges.
    """
    words = np.frombuffer(b"".join(rows), "<u8")
    # Each distinct prefix of turns gets an id, so a context is compared in one step.
    prefix_ids: dict[tuple[int, int], int] = {}
    ids = [0]
    for word in words.tolist():
        parent_id = 0 if word & NEW_ROW else ids[-1]
        ids.append(prefix_ids.setdefault((parent_id, word & HASH_MASK), len(prefix_ids) + 1))
    is_trained = np.zeros(len(prefix_ids) + 1, np.bool_)
    for row in chain.from_iterable(training):
        prefix_id = 0
        for word in unpack_row(row):
            if not (prefix_id := prefix_ids.get((prefix_id, word & HASH_MASK), 0)):
                break
            is_trained[prefix_id] |= word & REPLY > 0
    replies, row_starts = np.flatnonzero(words & REPLY), np.flatnonzero(words & NEW_ROW)
    starts = row_starts[np.searchsorted(row_starts, replies, "right") - 1]
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    is_repeated = is_trained[np.array(ids[1:])[replies]]
    is_long = offsets[replies + 1] - offsets[starts] > GREETING
    last_of_row = np.searchsorted(starts, starts, "right") - 1
    return is_repeated & (is_long | is_repeated[last_of_row])
