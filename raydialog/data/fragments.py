"""Detects rows that are fragments of conversations, and that grouping has failed to reassemble."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise
from math import sqrt

import regex

from raydialog.data.example import Dialogue
from raydialog.data.grouping import remove_system_messages
from raydialog.data.linking import GREETING, find_overlaps, plain

_MAX_BROKEN_FRACTION = 0.05
"""The tolerated number of broken links, as a fraction of the number of conversations."""
_MIN_OVERLAP_WORDS = 4
"""Shorter overlaps are common by chance in data that has a small vocabulary."""
_MAX_FOLLOW_UP_FRACTION = 0.1
"""The tolerated fraction of rows that begin as an answer to a missing turn."""
_MAX_CONTINUED_FRACTION = 0.02
"""The tolerated fraction of rows that a neighbour in another conversation continues."""
_MAX_RARE_WORD_FRACTION = 0.02
_MIN_Z_SCORE = 4
_MIN_QUESTION_FRACTION = 0.1
"""In a dialogue, at least this fraction of the replies ask a question. Labels and answers don't."""
_MIN_EVIDENCE_COUNT = 3
"""Fewer broken links, or fewer distinct follow-up words, may be chance or a prompt template."""
_FOLLOW_UP = regex.compile(
    r"\W*(yes|yeah|yep|yup|no|nope|nah|ok|okay|alright|sure|thanks|thank you|great|perfect"
    r"|sounds|that(?:['’]s| is| was| will| would| works| sounds)|actually|oh|ah|lol|haha|well)"
    r"(?![-/\w])(?! or\b)",
    regex.IGNORECASE,
)
_WORD = regex.compile(r"\b\p{L}{4,}\b")
_QUESTION_MARK = regex.compile("[?？؟]")


def has_fragments(dialogues: Sequence[Dialogue], labels: Sequence[int]) -> bool:
    """Whether many of the conversations that `labels` define are parts of other ones.

    Only rows with no id and with one reply, which is a reference, can be evidence.
    """
    indices = [
        index
        for index, dialogue in enumerate(dialogues)
        if not dialogue.group and len(dialogue.replies) == 1 and not dialogue.is_prompt
    ]
    rows = [remove_system_messages(dialogues[index]) for index in indices]
    row_labels = [labels[index] for index in indices]
    # Rows that hold only the last user turn share no turn, so the evidence is their wording.
    if _has_questions(rows) and (
        _count_follow_ups(rows, row_labels) > _MAX_FOLLOW_UP_FRACTION * len(dialogues)
        or _count_continuations(rows, row_labels) > _MAX_CONTINUED_FRACTION * len(dialogues)
    ):
        return True
    max_broken_count = max(_MIN_EVIDENCE_COUNT, _MAX_BROKEN_FRACTION * len(set(labels)))
    return _count_broken_links(rows, row_labels) >= max_broken_count


def _count_broken_links(rows: Sequence[Dialogue], labels: Sequence[int]) -> int:
    """Count the `rows` whose ending begins contexts in other conversations, and none in their own.

    A context continues only one row, so a stock reply counts no more often than it is continued.
    """
    overlaps = find_overlaps(rows)
    context_indices = defaultdict(list)
    for context_index, context in enumerate(overlaps.contexts):
        for row_index in overlaps.rows_by_context[context]:
            context_indices[labels[row_index]].append(context_index)
    labels_by_ending = defaultdict(set)
    for row_index, ending in overlaps.endings.items():
        if len(ending) > GREETING and ending.count(" ") >= _MIN_OVERLAP_WORDS:
            labels_by_ending[ending].add(labels[row_index])
    broken_count = 0
    for ending, ending_labels in labels_by_ending.items():
        continuations = overlaps.find_range(ending, allow_equal=True)
        unlinked_count = sum(
            bisect_left(indices, continuations.start) == bisect_left(indices, continuations.stop)
            for indices in map(context_indices.__getitem__, ending_labels)
        )
        linked_count = len(ending_labels) - unlinked_count
        broken_count += max(min(unlinked_count, len(continuations) - linked_count), 0)
    return broken_count


def _has_questions(rows: Sequence[Dialogue]) -> bool:
    question_count = sum(bool(_QUESTION_MARK.search(_get_reply(row))) for row in rows)
    return question_count >= _MIN_QUESTION_FRACTION * len(rows)


def _count_follow_ups(rows: Sequence[Dialogue], labels: Sequence[int]) -> int:
    """Count the `rows` of conversations in which every row begins as an answer does, in English."""
    follow_up_words, labels_with_opening = set(), set()
    for row, label in zip(rows, labels, strict=True):
        if row.turns[0].role == "user" and (match := _FOLLOW_UP.match(row.turns[0].content)):
            follow_up_words.add(match[1].lower())
        else:
            labels_with_opening.add(label)
    if len(follow_up_words) < _MIN_EVIDENCE_COUNT:
        return 0
    return sum(label not in labels_with_opening for label in labels)


def _count_continuations(rows: Sequence[Dialogue], labels: Sequence[int]) -> int:
    """Count the neighbouring `rows` of different conversations that continue each other.

    A context repeats rare words of the reply before it more often than of the reply after it.
    Sorting by topic raises both counts equally, so only a significant difference is returned.
    """
    frequencies = Counter(chain.from_iterable(_find_words(_get_reply(row)) for row in rows))
    max_frequency = max(_MIN_EVIDENCE_COUNT, _MAX_RARE_WORD_FRACTION * len(rows))

    def get_words(row: Dialogue) -> tuple[set[str], set[str]]:
        """Return the words of the context, and the rare words that the reply adds to them."""
        context_words = _find_words(plain(row.turns[: row.replies[0]]))
        new_words = _find_words(_get_reply(row)) - context_words
        return context_words, {word for word in new_words if frequencies[word] <= max_frequency}

    # Where contexts grow, a conversation's last is longer than the next one's first, which would
    # bias the counts. So only conversations that have a single context take part.
    contexts = (hash(row.turns[: row.replies[0]]) for row in rows)
    context_counts = Counter(label for label, _ in set(zip(labels, contexts, strict=True)))
    forward_count = backward_count = 0
    neighbours = zip(pairwise(labels), pairwise(map(get_words, rows)), strict=True)
    for (label, next_label), ((context, reply), (next_context, next_reply)) in neighbours:
        if label != next_label and context_counts[label] == context_counts[next_label] == 1:
            forward_count += not reply.isdisjoint(next_context)
            backward_count += not next_reply.isdisjoint(context)
    difference = abs(forward_count - backward_count)
    return difference if difference > _MIN_Z_SCORE * sqrt(forward_count + backward_count) else 0


def _get_reply(row: Dialogue) -> str:
    return row.turns[row.replies[0]].content


def _find_words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))
