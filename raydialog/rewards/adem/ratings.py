"""What ADEM learns from: rated replies, and corruptions of the best ones."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from raydialog.data.example import Dialogue, Message
from raydialog.data.readers.records import Record, read_records
from raydialog.data.readers.turns import as_messages
from raydialog.errors import InputError
from raydialog.rewards.feedback.hardening import corruptions
from raydialog.rewards.feedback.holding_out import check_enough, respelt, split
from raydialog.rewards.feedback.reading import RESPONSE, SCORE

STRANGERS = 8
NEW_TEXTS = ("repeated", "shuffled", "reversed", "overlong")
"""The corruptions that need encoding. The others are texts that the ratings have, or are few."""


@dataclass(frozen=True)
class Exchange:
    """What ADEM rates. It is spelt in one way, so that capitals and spacing never earn a score."""

    context: tuple[str, ...]
    reference: str
    response: str

    @classmethod
    def of(cls, context: Sequence[str], reference: str, response: str) -> "Exchange":
        return cls(tuple(map(respelt, context)), respelt(reference), respelt(response))


@dataclass(frozen=True)
class Rating:
    exchange: Exchange
    score: float
    file: str


def _exchange(record: Record) -> Exchange:
    context = [turn.content for turn in record.turns("context")]
    return Exchange.of(context, record.text("reference"), record.text(*RESPONSE))


def read_exchanges(path: Path) -> list[Exchange]:
    if not (exchanges := list(map(_exchange, read_records(path)))):
        raise InputError(f"{path} has no rows")
    return exchanges


def read_ratings(paths: Sequence[Path], scale: tuple[float, float]) -> list[Rating]:
    low, high = scale
    if not low < high < low + 1e9:
        raise InputError(f"--scale {low:g} {high:g}: give the lowest rating, then the highest")
    ratings = []
    for path in dict.fromkeys(paths):
        for record in read_records(path):
            score = record.number(*SCORE)
            if not low <= score <= high:
                raise InputError(
                    f"{record.where}: the rating {score:g} is off the scale of {low:g} to {high:g};"
                    " if yours is another, give --scale LOW HIGH"
                )
            ratings.append(Rating(_exchange(record), score, str(path)))
    rows = [(rating.file, rating.exchange.context, rating.score) for rating in ratings]
    check_enough(paths, rows)
    return ratings


def placed(ratings: Sequence[Rating]) -> tuple[np.ndarray, np.ndarray]:
    """Each rating's conversation, and its fifth."""
    replies = []
    for exchange in (rating.exchange for rating in ratings):
        turns = (*as_messages(exchange.context), Message("assistant", exchange.response))
        replies.append(Dialogue(turns, (len(turns) - 1,)))
    return split(replies, [rating.file for rating in ratings])


@dataclass(frozen=True)
class Contrast:
    """A real reply and a corruption of it. The label, that the second is worse, is synthetic."""

    kind: str
    real: Exchange
    corrupted: Exchange
    weight: float = 1.0
    """How many pairs it stands for."""

    def against_itself(self) -> "Contrast":
        """The same pair, with the real reply (which the corruption resembles) as reference."""
        real, other = (
            replace(e, reference=self.real.response) for e in (self.real, self.corrupted)
        )
        return replace(self, real=real, corrupted=other)


def contrasts(ratings: Sequence[Rating], generic: Sequence[str]) -> list[Contrast]:
    """Every corruption of each context's best-rated response."""
    return [
        Contrast(kind, reals[row], replace(reals[row], response=text))
        for reals in _best_by_file(ratings)
        for row, kind, text in corruptions([(e.context, e.response) for e in reals], generic)
    ]


def thinned(pairs: Sequence[Contrast], most_words: float) -> list[Contrast]:
    """The pairs, with an even sample of about so many words for each kind that needs encoding.

    Those that are kept take the weight of those left out.
    """
    kept = [pair for pair in pairs if pair.kind not in NEW_TEXTS]
    for kind in NEW_TEXTS:
        alike = [pair for pair in pairs if pair.kind == kind]
        size = sum(len(pair.corrupted.response.split()) for pair in alike)
        some = alike[:: math.ceil(size / most_words) or 1]
        kept += [replace(pair, weight=len(alike) / len(some)) for pair in some]
    return kept


def strangers(ratings: Sequence[Rating]) -> list[Contrast]:
    """More unrelated replies, as a scorer would learn a single one for each context by heart."""
    chance = random.Random(0)
    return [
        Contrast("unrelated", real, replace(real, response=other.response))
        for reals in _best_by_file(ratings)
        for real in reals
        for other in chance.choices(reals, k=STRANGERS)
        if other.response != real.response
    ]


def distinct_exchanges(pairs: Sequence[Contrast]) -> tuple[list[Exchange], list[list[int]]]:
    """Each exchange once, and where each pair's real and corrupted ones are among those."""
    rows: dict[Exchange, int] = {}
    places = [[rows.setdefault(e, len(rows)) for e in (p.real, p.corrupted)] for p in pairs]
    return list(rows), places


def _best_by_file(ratings: Sequence[Rating]) -> list[list[Exchange]]:
    """Each context's best reply, by file.

    A response that is its own reference is passed over, as it would win just by matching.
    """
    best: dict[tuple[str, ...], Rating] = {}
    for rating in ratings:
        exchange = rating.exchange
        better = exchange.context not in best or rating.score > best[exchange.context].score
        if better and exchange.response not in ("", exchange.reference):
            best[exchange.context] = rating
    by_file = defaultdict(list)
    for rating in best.values():
        by_file[rating.file].append(rating.exchange)
    return list(by_file.values())
