"""Split version 2: groups near-duplicate dialogues, and derives each group's split key."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raydialog.data.example import Dialogue
from raydialog.data.hashing import (
    HASH_MASK,
    WORD_BYTES,
    Conversation,
    Row,
    add_flags,
    get_context,
    group_rows,
    hash_turns,
    normalize_text,
    split_rows,
)
from raydialog.data.linking import STOCK, Links, find_conversations, join_labels
from raydialog.data.matching import (
    Sizes,
    get_max_group_size,
    is_greeting,
    match_contexts,
    match_within_corpus,
)
from raydialog.data.system_prompts import remove_incidental_system_prompts, separate_system_prompt

_VERSION = 2
_MAX_MATCHING_ROUNDS = 3
"""Merging makes shared phrases rarer, so matching is repeated, at most this many times."""


@dataclass(frozen=True)
class Grouping:
    """The conversations of a list of dialogues. Each field has one element for each dialogue."""

    labels: list[int]
    dialogues: list[Dialogue]
    """Without the system messages that are no part of their identity."""
    rows: list[Row]
    """The hashes of `dialogues`."""

    @classmethod
    def from_dialogues(cls, dialogues: Sequence[Dialogue]) -> "Grouping":
        full_rows, sizes = _hash_dialogues(dialogues)
        rows = remove_incidental_system_prompts(full_rows)
        reduced = [
            dialogue if len(row) == len(full_row) else remove_system_messages(dialogue)
            for dialogue, row, full_row in zip(dialogues, rows, full_rows, strict=True)
        ]
        merger = _Merger(rows, _link_task_rows(find_conversations(reduced), rows))
        merger.merge(partial(match_contexts, sizes=sizes), is_certain=True)
        merger.merge(partial(_match_shared_contexts, sizes, _find_rows_with_ids(dialogues, rows)))
        merger.merge(partial(_match_openings, sizes, _count_system_prompts(rows, full_rows, sizes)))
        for _ in range(_MAX_MATCHING_ROUNDS):
            if not merger.merge(partial(match_within_corpus, sizes=sizes)):
                break
        return cls(merger.labels, reduced, rows)

    def compute_split_keys(self) -> dict[int, bytes]:
        """Return a digest for each label: of the shortest opening that no other conversation has.

        So a conversation keeps its key when turns, replies or near-duplicates are added to it.
        """
        rows = self._remove_task_template()
        keys: dict[int, bytes] = {}
        shared_row_keys = defaultdict(list)
        pending = {(label, row, b"") for label, row in zip(self.labels, rows, strict=True)}
        offset = 0
        while pending:
            extended = [(label, row, _extend_key(key, row, offset)) for label, row, key in pending]
            holder_counts = Counter(key for _, key in {(label, key) for label, _, key in extended})
            unique: dict[int, bytes] = {}
            for label, row, key in extended:
                if holder_counts[key] == 1:
                    # The first bytes decide the split, so their minimum would favour valid.
                    unique[label] = min(key, unique.get(label, key), key=lambda key: key[::-1])
                elif offset >= len(row):
                    shared_row_keys[label].append(key)
            keys |= unique
            pending = {item for item in extended if item[0] not in unique and offset < len(item[1])}
            offset += WORD_BYTES
        # A conversation whose every row occurs in others is identified by the set of its rows.
        for label in shared_row_keys.keys() - keys.keys():
            keys[label] = hashlib.blake2b(b"".join(sorted(shared_row_keys[label]))).digest()
        return keys

    def _remove_task_template(self) -> list[Row]:
        """Return `rows`, with each task row's system prompt hashed without the tasks' template.

        The template is the words that begin or end most tasks, so editing it changes no key.
        """
        tasks = {
            index: " ".join(turn.content for turn in dialogue.turns if turn.role == "system")
            for index, dialogue in enumerate(self.dialogues)
            if any(turn.role == "system" for turn in dialogue.turns)
        }
        words = {text: tuple(filter(_has_content, text.split())) for text in set(tasks.values())}
        for _ in ("prefix", "suffix"):
            template = _find_common_prefix(list(words.values()))
            words = {
                text: task[len(template) * (task[: len(template)] == template) :][::-1]
                for text, task in words.items()
            }
        rows = list(self.rows)
        for index, text in tasks.items():
            task = normalize_text(" ".join(words[text])).encode()
            digest = hashlib.blake2b(task, digest_size=WORD_BYTES).digest()
            rows[index] = digest + separate_system_prompt(rows[index])[1]
        return rows


def remove_system_messages(dialogue: Dialogue) -> Dialogue:
    indices = [index for index, turn in enumerate(dialogue.turns) if turn.role != "system"]
    if len(indices) == len(dialogue.turns):
        return dialogue
    new_indices = {old: new for new, old in enumerate(indices)}
    return replace(
        dialogue,
        turns=tuple(dialogue.turns[index] for index in indices),
        replies=tuple(new_indices[index] for index in dialogue.replies),
    )


class _Merger:
    """Merges labelled rows into larger conversations, one matching rule at a time."""

    def __init__(self, rows: Sequence[Row], labels: list[int]) -> None:
        self._rows, self.labels = rows, labels
        self._group()

    def merge(
        self, match: Callable[[Sequence[Conversation]], Links], is_certain: bool = False
    ) -> bool:
        """Apply the links that `match` finds, and return whether any conversations were merged.

        Unless `is_certain`, links are dropped where they would form a disproportionate group.
        """
        count = len(self._conversations)
        merged = join_labels(range(count), match(self._conversations))
        if not is_certain:
            sizes, max_size = Counter(merged), get_max_group_size(count)
            merged = [new if sizes[new] <= max_size else old for old, new in enumerate(merged)]
        if len(set(merged)) == count:
            return False
        self.labels = [merged[label] for label in self.labels]
        self._group()
        return True

    def _group(self) -> None:
        """Number the conversations by their content, so that no link depends on the row order."""
        conversations = group_rows(self._rows, self.labels)
        ordered = sorted(conversations, key=conversations.__getitem__)
        indices = {label: index for index, label in enumerate(ordered)}
        self.labels = [indices[label] for label in self.labels]
        self._conversations = [conversations[label] for label in ordered]


def _hash_dialogues(dialogues: Sequence[Dialogue]) -> tuple[list[Row], Sizes]:
    """Return a row for each of `dialogues`, and the greatest size of each repeated turn."""
    turns = [turn for dialogue in dialogues for turn in dialogue.turns]
    starts = np.cumsum([0, *(len(dialogue.turns) for dialogue in dialogues)])[:-1]
    replies = [s + r for s, d in zip(starts.tolist(), dialogues, strict=True) for r in d.replies]
    hashes = hash_turns(turns, _VERSION)
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[inverse] > 1)
    sizes: dict[int, int] = {}
    for index, turn_hash in zip(repeated.tolist(), hashes[repeated].tolist(), strict=True):
        sizes[turn_hash] = max(sizes.get(turn_hash, 0), len(turns[index].content.encode()))
    return split_rows(add_flags(hashes, starts, np.array(replies))), sizes


def _link_task_rows(labels: Sequence[int], rows: Sequence[Row]) -> list[int]:
    """Return `labels` after joining the task rows that have the same system prompt."""
    labels_by_task = defaultdict(list)
    for label, row in zip(labels, rows, strict=True):
        if task := separate_system_prompt(row)[0]:
            labels_by_task[task].append(label)
    joined = join_labels(range(max(labels) + 1), labels_by_task.values())
    return [joined[label] for label in labels]


def _find_rows_with_ids(dialogues: Sequence[Dialogue], rows: Sequence[Row]) -> set[Row]:
    """Return the rows that share their id with a row that has another context."""
    contexts_by_id = defaultdict(set)
    for dialogue, row in zip(dialogues, rows, strict=True):
        if dialogue.group:
            contexts_by_id[dialogue.group].add(get_context(row))
    pairs = zip(dialogues, rows, strict=True)
    return {row for d, row in pairs if d.group and len(contexts_by_id[d.group]) > 1}


def _match_shared_contexts(
    sizes: Sizes, excluded_rows: set[Row], conversations: Sequence[Conversation]
) -> Iterator[list[int]]:
    """Link the few conversations that have one context, although some of them have others too."""
    holders = defaultdict(list)
    context_counts = []
    for index, conversation in enumerate(conversations):
        contexts = {get_context(row) for row in conversation if row not in excluded_rows}
        context_counts.append(len(contexts))
        for context in contexts:
            holders[context].append(index)
    for context, indices in holders.items():
        if 1 < len(indices) <= STOCK:
            multi_context_count = sum(context_counts[index] > 1 for index in indices)
            if multi_context_count <= 1 or not is_greeting(context, sizes):
                yield indices


def _count_system_prompts(
    rows: Sequence[Row], full_rows: Sequence[Row], sizes: Sizes
) -> Counter[Row]:
    """Count the distinct system prompts in `full_rows` for each repeated first turn of `rows`."""
    variants = {
        (row[:WORD_BYTES], separate_system_prompt(full_row)[0])
        for row, full_row in zip(rows, full_rows, strict=True)
        if _get_hash(row[:WORD_BYTES]) in sizes
    }
    return Counter(opening for opening, _ in variants)


def _match_openings(
    sizes: Sizes, system_prompt_counts: Counter[Row], conversations: Sequence[Conversation]
) -> Iterator[list[int]]:
    """Link conversations with the same first turn, unless it is a greeting or a stock phrase."""
    holders = defaultdict(list)
    for index, conversation in enumerate(conversations):
        openings = {row[:WORD_BYTES] for row in conversation}
        if len(openings) == 1 and (opening := openings.pop()) in system_prompt_counts:
            holders[opening].append(index)
    for opening, indices in holders.items():
        is_rare = len(indices) <= STOCK * system_prompt_counts[opening]
        if is_rare and not is_greeting(opening, sizes):
            yield indices


def _get_hash(word: bytes) -> int:
    return int.from_bytes(word, "little") & HASH_MASK


def _extend_key(key: bytes, row: Row, offset: int) -> bytes:
    """Hash `key` with the turn at byte `offset` of `row`, ignoring that turn's flags."""
    turn_hash = _get_hash(row[offset : offset + WORD_BYTES])
    return hashlib.blake2b(key + turn_hash.to_bytes(WORD_BYTES), digest_size=16).digest()


def _has_content(word: str) -> bool:
    return any(map(str.isalnum, word))


def _find_common_prefix(sequences: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the longest prefix of all `sequences` but the first and last tenth, when sorted."""
    if len(sequences) < 2:
        return ()
    ordered, margin = sorted(sequences), len(sequences) // 10
    extremes = [list(ordered[margin]), list(ordered[-1 - margin])]
    return tuple(os.path.commonprefix(extremes))  # noqa: RUF071 (these are not paths)
