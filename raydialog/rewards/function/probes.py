"""Fingerprints of a user's functions: their code and values, and their results on fixed inputs.

Neither is enough alone. An edit may affect none of the fixed inputs, the probes, and unedited code
may read a file that has changed. Stored sweeps resume only as long as the probes stay the same.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain, cycle, islice

import numpy as np

from raydialog import fingerprints
from raydialog.data.corpus import Corpus
from raydialog.data.example import Example
from raydialog.errors import InputError
from raydialog.fingerprints import Answer
from raydialog.rewards.function.calling import UserFunction
from raydialog.rewards.reward import WeightedRewards
from raydialog.sequences import Sequences

_REWARD_PROBES = 32
_MOST_CHARACTERS = 2000


def fingerprint(
    contents: Sequence[str],
    probe_results: Mapping[int, Sequence[Answer]],
    functions: Mapping[int, UserFunction] | None = None,
) -> str:
    """Combine the hashes in `contents` with the functions' snapshots and `probe_results`.

    Both mappings are keyed by the index of a function's own hash in `contents`.
    """
    content_hash = fingerprints.of_texts(*contents)
    if not probe_results:
        return content_hash

    def hash_without(indices: Collection[int]) -> str:
        hashes = ("" if index in indices else text for index, text in enumerate(contents))
        return fingerprints.of_texts(*hashes)

    results = list(chain.from_iterable(probe_results.values()))
    probed_indices = {
        index for index, row in probe_results.items() if any(results) and set(row) != {None}
    }
    snapshots = [function.take_snapshot() for function in (functions or {}).values()]
    return fingerprints.Fingerprint(
        content_hash, hash_without(probed_indices), results, hash_without(probe_results), snapshots
    ).serialize()


def if_repeatable(ask: Callable[[], list[Answer]]) -> list[Answer]:
    """A function's answers. They are all unknown if it gives others when it is asked again."""
    answers = ask()
    return [None] * len(answers) if fingerprints.differences(answers, ask()) else answers


def examples_of(corpus: Corpus, count: int) -> list[Example]:
    """Up to `count` examples from across the training split."""
    split, count = corpus.train, min(count, len(corpus.train))
    return split.examples(np.arange(count) * len(split) // count)


def get_probe_inputs(corpus: Corpus) -> tuple[list[Example], list[str], Sequences]:
    """Return the examples, replies and reply tokens that a reward is probed with."""
    examples = list(islice(cycle(examples_of(corpus, _REWARD_PROBES)), _REWARD_PROBES))
    replies = _replies(examples, corpus)
    return examples, replies, corpus.tokenizer.encode_responses(replies, corpus.max_response)


def scores_of(reward: WeightedRewards, corpus: Corpus) -> list[Answer]:
    """A reward's scores of the probes: unknown where it failed, and "" where it didn't apply."""
    examples, replies, tokens = get_probe_inputs(corpus)

    def ask() -> list[Answer]:
        with suppress(InputError):  # Finding the probes that it fails on took too long.
            scores = reward.score(examples, replies, tokens, most_missing=1)
            rows = zip(scores.total.tolist(), scores.scored, scores.failed, strict=True)
            return [value if scored else None if failed else "" for value, scored, failed in rows]
        return [None] * len(replies)

    return if_repeatable(ask)


def _replies(examples: Sequence[Example], corpus: Corpus) -> list[str]:
    """Four kinds of reply in turn, so that few rewards give them all the same score.

    They are the example's own, another's, a column such as the right answer, and common words.
    """
    own = [each.reference or each.messages[-1].content for each in examples]
    common, replies = list(corpus.word_counts()), []
    for place, example in enumerate(examples):
        turn, kind = divmod(place, 4)
        values = [str(value) for value in example.columns.values()] or [own[place][:20]]
        kinds = (
            own[place],
            own[place - 1],
            values[turn % len(values)],
            " ".join(common[: 2 << turn]),
        )
        replies.append(kinds[kind][:_MOST_CHARACTERS])
    return replies
