"""Splitting feedback by conversation, so that a fit is tested on contexts that it never saw."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Int

from raydialog.data.example import Dialogue
from raydialog.data.linking import find_conversations
from raydialog.data.words import join_words, words
from raydialog.errors import InputError

MIN_CONTEXTS = 50
MIN_CONTEXTS_IN_FILE = 15

_Row = tuple[str, Hashable, float | None]
"""A file, a context and its rating, or None for a preference."""


def respelt(text: str) -> str:
    """The text in lower case, with one way of spacing it."""
    return join_words(words(text))


def split(
    replies: Sequence[Dialogue], files: Sequence[str]
) -> tuple[Int[np.ndarray, " row"], Int[np.ndarray, " row"]]:
    """Number each reply's conversation, and give it a fifth from 0 to 4. Fifth 0 is for testing.

    Feedback has several replies to a context, and several contexts from a conversation, so any
    other split would leak.
    """
    replies = [
        replace(reply, turns=tuple(t._replace(content=respelt(t.content)) for t in reply.turns))
        for reply in replies
    ]
    conversations = find_conversations(replies)
    contexts = (" ".join(turn.content for turn in reply.turns[:-1]) for reply in replies)
    keys = [hashlib.sha256(context.encode()).digest() for context in contexts]
    # Contexts are dealt out file by file, so that even a small file has some in every fifth.
    order = {file: place for place, file in enumerate(dict.fromkeys(files))}
    places: dict[bytes, int] = {}
    fifths: dict[int, int] = {}
    for _, key, conversation in sorted(
        zip(map(order.get, files), keys, conversations, strict=True)
    ):
        fifths.setdefault(conversation, places.setdefault(key, len(places) % 5))
    if len(set(fifths.values())) < 5:
        raise InputError(
            f"{', '.join(order)}: the rows come from {len(fifths)} conversations, "
            "which is too few to hold out a fifth of them"
        )
    return np.array(conversations), np.array([fifths[each] for each in conversations])


def check_enough(paths: Sequence[Path], rows: Sequence[_Row]) -> None:
    """Refuse files with too few contexts to fit and to test, or whose ratings are all the same."""
    for path in paths:
        _need(MIN_CONTEXTS_IN_FILE, [row for row in rows if row[0] == str(path)], str(path))
    _need(MIN_CONTEXTS, rows, ", ".join(map(str, paths)))


def _need(contexts: int, rows: Sequence[_Row], name: str) -> None:
    ratings = {rating for _, _, rating in rows}
    if (found := len({context for _, context, _ in rows})) < contexts:
        raise InputError(
            f"{name}: too few {'preferences' if None in ratings else 'ratings'}: {len(rows)}, "
            f"of {found} different contexts; a fit needs {MIN_CONTEXTS} contexts, "
            f"and {MIN_CONTEXTS_IN_FILE} in each file"
        )
    if len(ratings) == 1 and None not in ratings:
        raise InputError(f"{name}: every rating is {ratings.pop():g}, so there is nothing to fit")
