"""Token sequences of different lengths, stored without padding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def positions_within(lengths: Integers) -> Integers:
    """Each item's place in its own run: lengths [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


@dataclass(frozen=True)
class Sequences:
    """Sequences stored end to end: all the tokens of the first, then of the second, and so on."""

    tokens: Integers
    lengths: Integers

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int]]) -> "Sequences":
        rows = list(sequences)
        tokens = np.fromiter(chain.from_iterable(rows), np.int64)
        return cls(tokens, np.array([len(row) for row in rows], dtype=np.int64))

    @classmethod
    def slices(
        cls, stream: NDArray[np.integer], starts: Integers, lengths: Integers
    ) -> "Sequences":
        """The given stretches of a stream of tokens."""
        places = np.repeat(starts, lengths) + positions_within(lengths)
        return cls(stream[places].astype(np.int64), lengths.astype(np.int64))

    @classmethod
    def joined(cls, pieces: Sequence["Sequences"]) -> "Sequences":
        """The sequences of the first piece, then those of the second, and so on."""
        tokens, lengths = [piece.tokens for piece in pieces], [piece.lengths for piece in pieces]
        return cls(np.concatenate(tokens), np.concatenate(lengths))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[list[int]]:
        tokens = self.tokens.tolist()
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            yield tokens[start : start + length]

    @property
    def starts(self) -> Integers:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def rows(self) -> Integers:
        """For each token, the sequence that it belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> Integers:
        """For each token, its place in its sequence."""
        return positions_within(self.lengths)

    @property
    def lasts(self) -> Integers:
        """Where each sequence's last token is."""
        return np.cumsum(self.lengths) - 1

    def places(self, rows: Integers) -> Integers:
        """Where the tokens of these sequences are."""
        lengths = self.lengths[rows]
        return np.repeat(self.starts[rows], lengths) + positions_within(lengths)

    def followed_by(self, others: "Sequences") -> "Sequences":
        """Each sequence with the other's of the same number after it."""
        joined = Sequences(
            np.empty(len(self.tokens) + len(others.tokens), np.int64), self.lengths + others.lengths
        )
        is_first = joined.positions < self.lengths[joined.rows]
        joined.tokens[is_first], joined.tokens[~is_first] = self.tokens, others.tokens
        return joined

    def shared_lengths(self, others: "Sequences") -> Integers:
        """For each sequence, how many tokens it begins with that the other's does too."""
        shorter = np.minimum(self.lengths, others.lengths)
        ours, theirs = (Sequences.slices(s.tokens, s.starts, shorter) for s in (self, others))
        differs = ours.tokens != theirs.tokens
        np.minimum.at(shorter, ours.rows[differs], ours.positions[differs])
        return shorter

    def originals(self) -> Integers:
        """For each token, the place of one that stands for all with the same tokens up to it."""
        rows, starts, originals = list(self), self.starts, np.arange(len(self.tokens))
        order = np.array(sorted(range(len(rows)), key=rows.__getitem__), np.int64)
        # In sorted order, a sequence shares no more with any earlier one than with the last.
        shared = self.take(order[1:]).shared_lengths(self.take(order[:-1]))
        for before, after, length in zip(starts[order], starts[order[1:]], shared, strict=False):
            originals[after : after + length] = originals[before : before + length]
        return originals

    def take(self, rows: Integers) -> "Sequences":
        return Sequences(self.tokens[self.places(rows)], self.lengths[rows])
