"""Finds which rows of a corpus are parts of one conversation, from their ids and their text.

Stored sweeps resume only on the splits that they began with, so these rules must never change.
"""

import os
import re
import statistics
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from raydialog.data.example import Dialogue, Message

STOCK = 4
"""Text found in more conversations than this is a stock phrase, and doesn't link them."""
GREETING = 20
"""Text of up to this many characters may be a mere greeting."""
_FEW = 0.05
"""The share of a corpus's rows that may be linked by chance."""
_MANY = 0.2
"""The share of a corpus's rows above which links between neighbours are the rule."""
_OVERLAP_WORDS = 3
"""An overlap of fewer words than this, such as "yes" or "4", links nothing."""
_LONG_OVERLAP = 60
"""An overlap of more characters than this is not put down to chance."""
_REACH = 30_000
"""The most characters of a context, and of a reply, that are searched, which keeps time linear."""
# What is written between turns that are joined in one string: User:, </s>, [SEP] or __eou__.
_MARKUP = re.compile(
    r"\b\w+:|[<\[][/|]*[a-z_]+[/|]*[>\]]|\b__[a-z]+__|\b(?:user|assistant|system|speaker)\b"
)

Links = Iterable[list[int]]
"""Each list holds the numbers of rows that belong together."""


class _Row(NamedTuple):
    """A dialogue's text, whatever its letter case and spacing, with its id or an empty string."""

    text: str
    context: str
    """Empty unless the dialogue has just one reply, and so may be a part of a longer one."""
    group: str

    @classmethod
    def of(cls, dialogue: Dialogue) -> "_Row":
        context = plain(dialogue.turns[: dialogue.replies[0]]) if len(dialogue.replies) == 1 else ""
        return cls(plain(dialogue.turns), context, dialogue.group or "")


def plain(turns: Iterable[Message]) -> str:
    """The turns as one lower-cased line, with a single space after each word."""
    return " ".join(" ".join(turn.content for turn in turns).lower().split()) + " "


def find_conversations(dialogues: Sequence[Dialogue]) -> list[int]:
    """A label for each dialogue, shared by the parts of a conversation.

    Rows are linked by their text, whatever their order. Where the file plainly has each
    conversation's rows in order, that links what text alone can't.
    """
    given = [_Row.of(dialogue) for dialogue in dialogues]
    rows = sorted(set(given))
    with_id = Counter(row.group for row in rows)
    # An id that no other row has says nothing about which rows belong together.
    parts = {
        number: row
        for number, row in enumerate(rows)
        if row.context and (not row.group or with_id[row.group] == 1)
    }
    certain, ambiguous = _overlapping(parts)
    labels = join_labels(range(len(rows)), _same_id(rows))
    labels = join_labels(_joined_without_lumps(labels, _continued(rows)), certain)
    labels = _joined_without_lumps(labels, _same_context(parts))
    labels = _joined_without_lumps(labels, ambiguous)
    numbers = {row: number for number, row in enumerate(rows)}
    in_file_order = [numbers[row] for row in given]
    labels = join_labels(labels, _in_sequence(in_file_order, parts))
    return [labels[number] for number in in_file_order]


def group_whole_dialogues(dialogues: Sequence[Dialogue]) -> list[int]:
    """A label for each dialogue of a file of whole dialogues, shared by those to split together."""
    rows = [_Row.of(dialogue) for dialogue in dialogues]
    links = [*_same_id(rows), *_continued(rows)]
    contexts = _contexts_without_id(rows)
    by_short_replies: list[list[int]] = []
    for earlier, later in pairwise(contexts):
        dialogue, context = dialogues[earlier], contexts[later]
        reply = plain([dialogue.turns[dialogue.replies[0]]]).strip()
        if context == contexts[earlier] and len(context) > GREETING:
            links.append([earlier, later])
        elif reply in context:
            is_short = len(reply.split()) < _OVERLAP_WORDS
            (by_short_replies if is_short else links).append([earlier, later])
    # So many are labels, such as "yes" or "B", which would chain unrelated dialogues.
    are_labels = len(by_short_replies) > max(STOCK, _MANY * len(rows))
    return join_labels(range(len(rows)), links if are_labels else links + by_short_replies)


def join_labels(labels: Sequence[int], links: Links) -> list[int]:
    """The labels after linked rows have been given the same one. A label is a row's number."""
    leaders = list(labels)

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    for rows in links:
        for row in rows[1:]:
            leaders[leader(row)] = leader(rows[0])
    return [leader(row) for row in range(len(leaders))]


def _joined_without_lumps(labels: Sequence[int], links: Links) -> list[int]:
    """As `join_labels`, except where the links would chain many conversations into a large lump."""
    joined = join_labels(labels, links)
    sizes = Counter(joined)
    chained = Counter(joined[label] for label, size in Counter(labels).items() if size > 1)
    lumps = {new for new in chained if chained[new] > STOCK and sizes[new] > _FEW * len(labels)}
    return [old if new in lumps else new for old, new in zip(labels, joined, strict=True)]


def _rows_by(keys: Mapping[int, str]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, key in keys.items():
        rows[key].append(row)
    return rows


def _contexts_without_id(rows: Sequence[_Row]) -> dict[int, str]:
    return {number: row.context for number, row in enumerate(rows) if row.context and not row.group}


def _same_id(rows: Sequence[_Row]) -> Links:
    return _rows_by({number: row.group for number, row in enumerate(rows) if row.group}).values()


def _continued(rows: Sequence[_Row]) -> Links:
    """Links each row to those that continue its context, or its whole text."""
    yield from _same_opening(_contexts_without_id(rows), trivial=GREETING)
    yield from _same_opening({number: row.text for number, row in enumerate(rows)})


def _same_opening(texts: Mapping[int, str], trivial: int = 0) -> Links:
    """The rows that have one text, with those whose text continues it."""
    copies = _rows_by(texts)
    continuations: dict[str, list[int]] = {text: [] for text in copies}
    openings: list[str] = []
    for text in sorted(copies):  # Sorted, a text is followed by all those that start with it.
        while openings and not text.startswith(openings[-1]):
            openings.pop()
        if openings:
            continuations[openings[-1]].append(copies[text][0])
        openings.append(text)
    for text, rows in copies.items():
        linked = continuations[text] or (rows if len(text) > trivial else [])
        if 0 < len(linked) <= STOCK:
            yield rows + continuations[text]


def _same_context(parts: Mapping[int, _Row]) -> Links:
    """The rows that reply to one context, unless it is a greeting."""
    sharing = _rows_by({number: row.context for number, row in parts.items()})
    # Where contexts have several replies as a rule, a short one is a prompt like the others.
    usual = sum(len(rows) > 1 for rows in sharing.values()) > max(STOCK, len(sharing) / 2)
    return [rows for context, rows in sharing.items() if usual or len(context) > GREETING]


def _in_sequence(order: Sequence[int], parts: Mapping[int, _Row]) -> Links:
    """Links each row to the next if that has its reply in its context.

    It does so only if neighbours have far more such links than distant rows, in one direction.
    """
    rows = [number for number in order if number in parts]
    # A row that several conversations have would join them all.
    copies = Counter(rows)
    usual = statistics.median(copies.values() or [1])
    contexts = [" " + _spoken(parts[number].context[-_REACH:]) for number in rows]
    replies = [" " + _spoken(parts[n].text[len(parts[n].context) :][:_REACH]) for n in rows]

    def links(distance: int) -> list[list[int]]:
        return [
            [rows[place], rows[place + distance]]
            for place, reply in enumerate(replies)
            if 0 <= place + distance < len(rows) and reply in contexts[place + distance]
            # A label that every prompt names is in the row's own context too.
            if reply not in contexts[place]
            if max(copies[rows[place]], copies[rows[place + distance]]) <= usual
        ]

    neighbours = max(links(1), links(-1), key=len)
    by_chance = len(links(len(rows) // 2)) + len(links(-(len(rows) // 2)))
    return neighbours if len(neighbours) - by_chance > _MANY * len(rows) else []


class Overlaps(NamedTuple):
    """Where rows end as other rows' contexts begin. All text is words without markup."""

    endings: dict[int, str]
    """For each row that has one, its longest ending with which a context begins."""
    rows_by_context: dict[str, list[int]]
    contexts: list[str]
    """The keys of `rows_by_context`, sorted."""

    def find_range(self, ending: str, allow_equal: bool = False) -> range:
        """Return the indices of the `contexts` that continue `ending`."""
        start = (bisect_left if allow_equal else bisect_right)(self.contexts, ending)
        return range(start, bisect_left(self.contexts, ending + "\U0010ffff"))


def find_overlaps(dialogues: Sequence[Dialogue]) -> Overlaps:
    """Find the overlaps among one-reply `dialogues`, counting an ending that is a whole context."""
    return _search_overlaps(dict(enumerate(map(_Row.of, dialogues))), allow_equal=True)


def _search_overlaps(parts: Mapping[int, _Row], allow_equal: bool = False) -> Overlaps:
    contexts = {number: _spoken(row.context) for number, row in parts.items()}
    # A system prompt that opens every context is no part of the window.
    common = os.path.commonprefix(list(contexts.values()))  # noqa: RUF071 (these are not paths)
    prompt = common[: common.rfind(" ") + 1]
    starting = _rows_by({number: text.removeprefix(prompt) for number, text in contexts.items()})
    ordered, bisect = sorted(starting), bisect_left if allow_equal else bisect_right
    endings = {}
    for number, row in parts.items():
        reply = _spoken(row.text[len(row.context) :])
        for ending in _endings(contexts[number][-_REACH:], reply[:_REACH]):
            ending = ending.removeprefix(prompt)
            index = bisect(ordered, ending)
            if index < len(ordered) and ordered[index].startswith(ending):
                endings[number] = ending
                break
    return Overlaps(endings, starting, ordered)


def _overlapping(parts: Mapping[int, _Row]) -> tuple[Links, Links]:
    """Links each row to those whose context begins as it ends, as windows of recent turns do.

    The links that could be made in only one way come first, and the ambiguous ones second.
    """
    overlaps = _search_overlaps(parts)
    usual = len(overlaps.endings) > _FEW * len(parts)
    certain: list[list[int]] = []
    ambiguous: list[list[int]] = []
    for overlap, earlier in _rows_by(overlaps.endings).items():
        indices = overlaps.find_range(overlap)
        ways = max(len(earlier), len(indices))
        if ways <= STOCK and (usual or len(overlap) > _LONG_OVERLAP):
            later = [overlaps.rows_by_context[overlaps.contexts[index]][0] for index in indices]
            (certain if ways == 1 else ambiguous).append(earlier + later)
    return certain, ambiguous


def _spoken(text: str) -> str:
    """The words alone, each followed by a space, so that it doesn't matter how turns are joined."""
    return "".join(map(_without_markup, text.split()))


@lru_cache(maxsize=2**16)
def _without_markup(word: str) -> str:
    return "".join(part + " " for part in re.findall(r"\w+", _MARKUP.sub(" ", word)))


def _endings(context: str, reply: str) -> Iterator[str]:
    """The reply with all of its context, then with a word less each time, while enough remain."""
    text, start = context + reply, 0
    for _ in range(min(context.count(" "), text.count(" ") - _OVERLAP_WORDS) + 1):
        yield text[start:]
        start = text.find(" ", start) + 1
