"""What a reward model is trained on: rows of feedback as tokens, in batches, and their loss."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean, pstdev
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from raydialog.data.example import Dialogue, Message
from raydialog.rewards.feedback.hardening import GENERIC_TO_LEARN, corruptions, word_salads
from raydialog.rewards.feedback.holding_out import respelt
from raydialog.rewards.feedback.reading import Feedback
from raydialog.rewards.models.reward_model import Tokens

Tokenize = Callable[[Dialogue], Tokens]
MOST_REPLIES = 12
"""A context with more replies than this is split, as a group must fit in memory at once."""
SORTED_STEPS = 32
"""Groups are sorted by length within this many steps, so that a batch has little padding."""
CENTRING = 0.01
"""Preferences fix only the differences of scores, so this keeps their mean near 0."""
CORRUPTED_SHARE = 0.5
CORRUPTION_WEIGHTS = {"unrelated": 4, "word-salad": 4, "context-copying": 2}
"""The corruptions that are hardest to tell are drawn this much more often than the others."""
CONTRAST_WEIGHT = 0.5
MARGINS = {"unrelated": 1.0, "generic": 1.0, "context-copying": 2.0, "overlong": 2.0}
NONSENSE_MARGIN = 3.0
"""In deviations of the ratings. One below a context's best reply is still an average reply."""


class Target(NamedTuple):
    """A standardised rating of a sequence, or that a sequence should outscore another."""

    kind: Literal["rating", "preference", "contrast"]
    sequences: tuple[Tokens, ...]
    value: float = 0.0
    """The rating, or the margin by which a contrast's first sequence should win."""


@dataclass
class Group:
    """Targets about one context. A reply that several share is run through the model once."""

    targets: list[Target] = field(default_factory=list)

    @property
    def sequences(self) -> list[Tokens]:
        return list(dict.fromkeys(each for target in self.targets for each in target.sequences))

    @property
    def width(self) -> int:
        return max(map(len, self.sequences))


def loss(
    scores: Float[Tensor, " sequence"],
    sequences: Sequence[Tokens],
    targets: Sequence[Target],
    step: Sequence[Target],
) -> Tensor:
    """These targets' part of the loss of a step, given the scores of their sequences.

    That is the mean over the step's ratings, of squared error, and its preferences, of Bradley and
    Terry's loss; plus a weighted mean over its contrasts, of a hinge loss.
    """
    place = {tokens: row for row, tokens in enumerate(sequences)}
    sides = [[place[target.sequences[side]] for target in targets] for side in (0, -1)]
    first, last = scores[torch.tensor(sides, device=scores.device)]
    values = scores.new_tensor([target.value for target in targets])
    losses = {
        "rating": (first - values) ** 2,
        "preference": torch.nn.functional.softplus(last - first) + CENTRING * (first + last) ** 2,
        "contrast": (values - first + last).relu(),
    }
    contrasts = sum(target.kind == "contrast" for target in step)
    weights = dict.fromkeys(losses, 1 / (len(step) - contrasts))
    weights["contrast"] = CONTRAST_WEIGHT / max(contrasts, 1)
    chosen = [[weights[kind] * (target.kind == kind) for target in targets] for kind in losses]
    return (torch.stack(list(losses.values())) * scores.new_tensor(chosen)).sum()


def standardised(rows: Sequence[Feedback]) -> list[Feedback]:
    """The rows with each file's ratings at mean 0 and deviation 1, as raters and scales differ."""
    ratings = defaultdict(list)
    for row in rows:
        if row.rating is not None:
            ratings[row.file].append(row.rating)
    mean = {file: fmean(values) for file, values in ratings.items()}
    spread = {file: pstdev(values) or 1 for file, values in ratings.items()}
    return [
        row
        if row.rating is None
        else replace(row, rating=(row.rating - mean[row.file]) / spread[row.file])
        for row in rows
    ]


def by_context(rows: Iterable[Feedback]) -> list[list[Feedback]]:
    """The rows in runs that have one file and context, and a bounded number of replies."""
    runs: defaultdict[object, list[list[Feedback]]] = defaultdict(lambda: [[]])
    for row in rows:
        some = runs[row.file, row.replies[0].turns[:-1]]
        if len({reply for each in (*some[-1], row) for reply in each.replies}) > MOST_REPLIES:
            some.append([])
        some[-1].append(row)
    return [run for some in runs.values() for run in some]


def best_reply(rows: Sequence[Feedback]) -> Dialogue | None:
    """The reply that did best in these standardised rows, unless even it is below average."""
    merits = defaultdict(list)
    for row in rows:
        for reply, merit in zip(row.replies, [1, -1] if row.rating is None else [row.rating]):  # noqa: B905
            merits[reply].append(merit)
    best = max(merits, key=lambda reply: fmean(merits[reply]))
    return best if fmean(merits[best]) >= 0 and best.turns[-1].content.strip() else None


def contrasts(
    contexts: Sequence[Sequence[Feedback]], generic: Sequence[str]
) -> Iterator[tuple[int, str, Dialogue, str]]:
    """For every corruption of a context's best reply: the context's place, the kind of
    corruption, the real reply and the corrupted text.
    """
    by_file = defaultdict(list)
    for place, rows in enumerate(contexts):
        if best := best_reply(rows):
            # Spelt like the corruptions, so that capitals don't give those away.
            by_file[rows[0].file].append((place, saying(best, respelt(best.turns[-1].content))))
    for reals in by_file.values():
        texts = ([turn.content for turn in real.turns] for _, real in reals)
        replies = [(turns[:-1], turns[-1]) for turns in texts]
        for row, kind, text in chain(corruptions(replies, generic), word_salads(replies)):
            yield reals[row][0], kind, reals[row][1], text


def saying(reply: Dialogue, text: str) -> Dialogue:
    return replace(reply, turns=(*reply.turns[:-1], Message("assistant", text)))


def epoch(
    contexts: Sequence[Sequence[Feedback]],
    tokenize: Tokenize,
    size: int,
    hardened: bool,
    chance: random.Random,
) -> list[list[Group]]:
    """One pass over the contexts, as steps of `size` groups. Each pass has new corruptions."""
    contexts = chance.sample(contexts, len(contexts))
    groups = [Group([_target(row, tokenize) for row in rows]) for rows in contexts]
    choices = defaultdict[int, list[tuple[str, Dialogue, str]]](list)
    for place, kind, real, text in contrasts(contexts, GENERIC_TO_LEARN) if hardened else ():
        choices[place] += [(kind, real, text)] * CORRUPTION_WEIGHTS.get(kind, 1)
    for place, drawn in choices.items():
        if chance.random() < CORRUPTED_SHARE:
            kind, real, text = chance.choice(drawn)
            sequences = tokenize(real), tokenize(saying(real, text))
            margin = MARGINS.get(kind, NONSENSE_MARGIN)
            groups[place].targets.append(Target("contrast", sequences, margin))
    steps = []
    for start in range(0, len(groups), size * SORTED_STEPS):
        alike = sorted(groups[start : start + size * SORTED_STEPS], key=lambda group: group.width)
        steps += [alike[first : first + size] for first in range(0, len(alike), size)]
    return chance.sample(steps, len(steps))


def _target(row: Feedback, tokenize: Tokenize) -> Target:
    sequences = tuple(map(tokenize, row.replies))
    if row.rating is None:
        return Target("preference", sequences)
    return Target("rating", sequences, row.rating)
