"""Rewards that only count words."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from raydialog.data.corpora.synthetic import TARGET
from raydialog.data.example import Example
from raydialog.data.words import words
from raydialog.rewards.reward import references_of

Words = Sequence[str]


@dataclass(frozen=True)
class LexicalReward:
    rule: Callable[[Words, Words], float]
    """Gives a score from the reference's words and the response's."""

    def __call__(self, examples: Sequence[Example], responses: Sequence[str]) -> list[float]:
        references = references_of(examples)
        split = {text: words(text) for text in {*references}}  # A group shares its reference.
        return list(
            map(self.rule, map(split.__getitem__, references), map(words, responses), strict=True)
        )


def overlap(reference: Words, response: Words, order: int = 1) -> float:
    """The F1 of shared runs of words. One counts no more often than the reference has it."""
    theirs, ours = (
        Counter(zip(*(text[start:] for start in range(order)), strict=False))
        for text in (reference, response)
    )
    shared = (ours & theirs).total()
    return 2 * shared / (theirs.total() + ours.total()) if shared else 0.0


def length(reference: Words, response: Words, target: int | None = None) -> float:
    """1 at the target length, and 1/2 at half or twice that."""
    shorter, longer = sorted([len(response), target or max(len(reference), 1)])
    return shorter / longer


def repetition(reference: Words, response: Words) -> float:
    """Minus the share of bigrams that are one word twice or came earlier in the response."""
    if len(response) < 2:
        return len(response) - 1.0
    fresh = {(first, second) for first, second in pairwise(response) if first != second}
    return len(fresh) / (len(response) - 1) - 1


class Diversity:
    """The mean rarity of the response's words, from 0 to 1.

    Distinct-n would make a reply's score depend on its batch, so this rewards what raises it. A
    repeated word counts once and an unknown one not at all, so neither stutter nor gibberish wins.
    """

    def __init__(self, counts: Mapping[str, int]) -> None:
        total = max(sum(counts.values()), 2)
        self._rarity = {word: 1 - math.log(count, total) for word, count in counts.items()}

    def __call__(self, reference: Words, response: Words) -> float:
        rarities = (self._rarity.get(word, 0.0) for word in dict.fromkeys(response))
        return sum(rarities) / max(len(response), 1)


class Specificity:
    """The sum of each bigram's surprise less the corpus's mean, over the reference's length.

    So the training replies score about 0, and stock phrases below it. A bigram that no training
    reply has earns nothing, so that gibberish doesn't win, and a repeated one is as bad as any.
    An empty response gets the minimum: the score of `max_length` of the most frequent bigram.
    """

    def __init__(self, replies: Iterable[Words], max_length: int) -> None:
        self._max_length = max_length
        counts = Counter(bigram for reply in replies for bigram in pairwise(["", *reply]))
        # Smoothed, or a slip that was made once would be worth more than a rare phrase.
        logs = {bigram: math.log(count + 3) for bigram, count in counts.items()}
        mean = sum(counts[bigram] * log for bigram, log in logs.items()) / max(counts.total(), 1)
        self._gains = {bigram: mean - log for bigram, log in logs.items()}
        self._least = min(self._gains.values(), default=0.0)

    def __call__(self, reference: Words, response: Words) -> float:
        distinct = dict.fromkeys(pairwise(["", *response]))
        total = sum(self._gains.get(bigram, 0.0) for bigram in distinct)
        repeat_count = len(response) - len(distinct) if response else self._max_length
        return (total + self._least * repeat_count) / max(len(reference), 1)


def toy_reward(examples: Sequence[Example], responses: Sequence[str]) -> list[int]:
    """1 for each word that is the target, among as many words as the context has."""
    return [
        words(response)[: len(words(" ".join(example.context)))].count(TARGET)
        for example, response in zip(examples, responses, strict=True)
    ]
