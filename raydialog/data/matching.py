"""Recognises versions of one conversation from their hashes, for splitting and for coverage."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain, compress, pairwise

from raydialog.data.hashing import HASH_MASK, REPLY, Conversation, Row, get_context, unpack_row
from raydialog.data.linking import GREETING, STOCK

_MIN_SHARED_FRACTION = 0.75
"""Two conversations match if they share this fraction of the shorter one's turns."""
_MAX_CHANCE_BYTES = 200
"""Rare replies of more bytes than this in total are not shared by chance."""
_MAX_CORPUS_FREQUENCY = 3 * STOCK
"""The number of conversations in a corpus that can have a phrase that is rare in each split."""
_MAX_GROUP_FRACTION = 0.05

Phrase = tuple[int, ...]
"""The hash of a turn, or the hashes of two consecutive turns."""
Sizes = Mapping[int, int]
"""The length in bytes of the turn that has each hash."""


def get_max_group_size(conversation_count: int) -> float:
    """Return how many of `conversation_count` conversations uncertain links may merge."""
    small_corpus_limit = min(_MAX_CORPUS_FREQUENCY, max(conversation_count // 3, 1))
    return max(small_corpus_limit, _MAX_GROUP_FRACTION * conversation_count)


def is_greeting(context: Row, sizes: Sizes) -> bool:
    """Whether `context` is short enough to be a mere greeting. Its turns must be in `sizes`."""
    return sum(sizes[word & HASH_MASK] for word in unpack_row(context)) <= GREETING


def match_contexts(conversations: Sequence[Conversation], sizes: Sizes) -> Iterator[list[int]]:
    """Yield the indices of `conversations` that have the same contexts, whatever their replies.

    A greeting with many different replies is no match. Nor is a context that `sizes` lacks.
    """
    indices_by_contexts = defaultdict(list)
    for index, conversation in enumerate(conversations):
        indices_by_contexts[tuple(sorted(set(map(get_context, conversation))))].append(index)
    max_size = get_max_group_size(len(conversations))
    for contexts, indices in indices_by_contexts.items():
        if len(indices) < 2:
            continue
        context = b"".join(contexts)
        if all(word & HASH_MASK in sizes for word in unpack_row(context)):
            version_count = len({conversations[index] for index in indices})
            if version_count <= max_size or not is_greeting(context, sizes):
                yield indices


def match_with_training(
    training: Sequence[Conversation], queries: Sequence[Conversation], sizes: Sizes
) -> Iterator[bool]:
    """For each of `queries`, yield whether it is a version of a conversation in `training`.

    It is compared only with the few that share most rare phrases with it, so time is linear.
    """
    counts = Counter(chain.from_iterable(map(_get_phrases, queries)))
    holders = defaultdict(list)
    for index, conversation in enumerate(training):
        for phrase in _get_phrases(conversation):
            if 0 < counts.get(phrase, 0) <= STOCK:
                holders[phrase].append(index)
    rare = {phrase: indices for phrase, indices in holders.items() if len(indices) <= STOCK}
    get_content = cache(_Content.from_conversation)
    for query in queries:
        content = _Content.from_conversation(query)
        yield any(
            _is_match(content, get_content(training[index]), phrases, sizes)
            for index, phrases in _find_candidates(_get_phrases(query), rare, STOCK)
        )


def match_within_corpus(conversations: Sequence[Conversation], sizes: Sizes) -> Iterator[list[int]]:
    """Yield index pairs of `conversations` that `match_with_training` could match after a split.

    `sizes` needs only the turns that occur more than once.
    """

    def get_repeated_phrases(conversation: Conversation) -> list[Phrase]:
        return [p for p in _get_phrases(conversation) if p[0] in sizes and p[-1] in sizes]

    holders = defaultdict(list)
    for index, conversation in enumerate(conversations):
        for phrase in get_repeated_phrases(conversation):
            holders[phrase].append(index)
    rare = {
        p: indices for p, indices in holders.items() if 1 < len(indices) <= _MAX_CORPUS_FREQUENCY
    }
    del holders
    get_content = lru_cache(maxsize=2**14)(lambda i: _Content.from_conversation(conversations[i]))
    for index in sorted(set(chain.from_iterable(rare.values()))):
        own_phrases = get_repeated_phrases(conversations[index])
        for other, phrases in _find_candidates(own_phrases, rare, _MAX_CORPUS_FREQUENCY):
            if other != index and _is_match(get_content(index), get_content(other), phrases, sizes):
                yield [index, other]


def _find_candidates(
    phrases: Collection[Phrase], holders: Mapping[Phrase, Sequence[int]], max_count: int
) -> list[tuple[int, list[Phrase]]]:
    """Return the `max_count` indices in `holders` that have most `phrases`, with those phrases."""
    shared = defaultdict(list)
    for phrase in phrases:
        for index in holders.get(phrase, ()):
            shared[index].append(phrase)
    return sorted(shared.items(), key=lambda item: (-len(item[1]), item[0]))[:max_count]


def _get_phrases(conversation: Conversation) -> set[Phrase]:
    phrases: set[Phrase] = set()
    for row in conversation:
        turns = [word & HASH_MASK for word in unpack_row(row)]
        phrases.update(zip(turns), pairwise(turns))
    return phrases


@dataclass(frozen=True)
class _Content:
    """The hashes of a conversation's turns, in the forms that `_is_match` needs."""

    turns: set[tuple[int, int]]
    """Each with the number of its earlier occurrences in its row, so that repeats count."""
    dialogues: list[set[tuple[int, int]]]
    """The same for each row that has several replies, as a conversation may have branches."""
    replies: set[int]
    opening: list[int]

    @classmethod
    def from_conversation(cls, conversation: Conversation) -> "_Content":
        rows = [unpack_row(row) for row in conversation]
        counts = (Counter(word & HASH_MASK for word in row) for row in rows)
        turns = [{(turn, n) for turn in count for n in range(count[turn])} for count in counts]
        is_dialogue = [sum(word & REPLY for word in row) > 1 for row in rows]
        replies = {word & HASH_MASK for row in rows for word in row if word & REPLY}
        opening = [word & HASH_MASK for word in rows[0][:3]]
        return cls(set().union(*turns), list(compress(turns, is_dialogue)), replies, opening)


def _is_match(query: _Content, training: _Content, rare: Sequence[Phrase], sizes: Sizes) -> bool:
    """Whether two conversations that share the phrases `rare` are versions of each other."""
    short, long = sorted([query, training], key=lambda content: len(content.turns))
    if len(query.turns & training.turns) >= max(3, _MIN_SHARED_FRACTION * len(short.turns)):
        return True
    if any(dialogue <= query.turns for dialogue in training.dialogues):
        return True
    rare_turns = {phrase[0] for phrase in rare if len(phrase) == 1}
    # Where a context is one string, a change to any turn in it leaves only the replies in common.
    replies = query.replies & training.replies
    shares_most_replies = len(replies) > min(len(query.replies), len(training.replies)) / 2
    if shares_most_replies and sum(sizes[t] for t in replies & rare_turns) > _MAX_CHANCE_BYTES:
        return True
    if len(short.turns) > 3:
        return False
    # What remains is a single exchange, perhaps after a system prompt.
    if short.opening in (long.opening[:2], long.opening[1:]):
        return True
    same_context = len(long.turns) <= 3 and short.opening[:-1] == long.opening[:-1]
    same_exchange = any(len(phrase) == 2 for phrase in rare)
    return (same_context or same_exchange) and sum(sizes[turn] for turn in rare_turns) > GREETING
