"""Corrupted replies, which a fit learns to score below real ones. Their labels are synthetic."""

import random
from collections.abc import Iterator, Sequence

import numpy as np

from raydialog.data.words import join_words, words
from raydialog.rewards.audit import corrupt, outranks

# None is among the audit's own, so that passing the audit takes more than remembering these.
GENERIC_TO_LEARN = (
    "yes.", "no.", "maybe.", "sure!", "cool", "wow!", "lol", "hmm...", "really?", "what?",
    "me too.", "me neither.", "i agree.", "of course.", "all right.", "good for you.",
    "no idea.", "i have no idea.", "i can't say.", "i guess so.", "i hope so.", "who knows?",
    "that is great!", "that is true.", "that's too bad.", "how nice!", "very interesting.",
    "thanks!", "thanks a lot.", "you're welcome.", "i am sorry.", "sorry to hear that.",
    "tell me more.", "how about you?", "what do you think?", "i don't understand.",
    "i don't think so.", "i know what you mean.", "yeah, you are right.", "that sounds fun.",
    "well, it depends.", "oh, okay. good to know.", "have a nice day!", "haha, yes, i love it.",
    "i do not know what you are talking about.", "that is a good idea, i like that.",
)  # fmt: skip


def corruptions(
    replies: Sequence[tuple[Sequence[str], str]], generic: Sequence[str]
) -> Iterator[tuple[int, str, str]]:
    """The row, kind and text of every corruption of these contexts' replies.

    They must be of one file, as an unrelated reply from another would be told by its style.
    """
    contexts, texts = [context for context, _ in replies], [text for _, text in replies]
    for kind, corrupted in corrupt(contexts, texts, generic).items():
        yield from ((row, kind, text) for row, text in enumerate(corrupted) if text is not None)


def word_salads(replies: Sequence[tuple[Sequence[str], str]]) -> Iterator[tuple[int, str, str]]:
    """As `corruptions`, of one kind: scraps of the last turn and of any replies, some repeated.

    This is what a policy comes to write when a reward likes some words wherever they stand.
    """
    chance, texts = random.Random(0), [words(text) for _, text in replies]
    for row, (context, _) in enumerate(replies):
        salad: list[str] = []
        length, last = chance.randint(6, 30), words(" ".join(context[-1:]))
        while len(salad) < length:
            sources = filter(None, [last, salad, *chance.choices(texts, k=2)])
            source = chance.choice(list(sources) or [["."]])
            start = chance.randrange(len(source))
            salad += source[start : start + chance.randint(1, 3)]
        yield row, "word-salad", join_words(salad)


def wins_by_kind(kinds: Sequence[str], real: np.ndarray, corrupted: np.ndarray) -> dict[str, float]:
    """For each kind of corruption, how often the real reply scores higher."""
    won, named = outranks(real, corrupted), np.array(kinds)
    return {kind: float(won[named == kind].mean()) for kind in dict.fromkeys(kinds)}
