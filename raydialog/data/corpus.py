"""A tokenised corpus, held in a few flat arrays so that processes can share it without copies."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raydialog import fingerprints
from raydialog.data import cuts
from raydialog.data.example import ROLES, SPLITS, Dialogue, Example, Message
from raydialog.data.hashing import Words, hash_turns
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.data.trained_on import TrainedOn
from raydialog.errors import InputError
from raydialog.sequences import Integers, Sequences

_CHUNK = 8192
"""Turns tokenised at a time, which bounds the Python objects alive at once."""


@dataclass(frozen=True)
class Batch:
    """The tokens of some examples."""

    contexts: Sequences
    references: Sequences


@dataclass(frozen=True, eq=False)
class Arrays:
    """Turn i is text[text_offsets[i] : text_offsets[i + 1]], and likewise for the other streams.

    Pair i replies with turn replies[i] to the turns from firsts[i] up to that one, and is part
    of the conversation numbered conversations[i]. Without a reference, that turn is empty.
    """

    text: NDArray[np.uint8]
    text_offsets: Integers
    tokens: NDArray[np.int32]
    """A system message has none here, and no other turn has any among the `instructions`."""
    token_offsets: Integers
    instructions: NDArray[np.int32]
    instruction_offsets: Integers
    roles: NDArray[np.uint8]
    turn_hashes: NDArray[np.uint64]
    firsts: Integers
    replies: Integers
    conversations: Integers
    references: NDArray[np.int32]
    reference_offsets: Integers
    is_text: NDArray[np.uint8]
    json_text: NDArray[np.uint8]
    """The distinct values that the next three arrays have the numbers of. The first is empty."""
    json_offsets: Integers
    fields: Integers
    """Those of each turn."""
    columns: Integers
    tools: Integers

    @classmethod
    def of(
        cls,
        dialogues: Sequence[Dialogue],
        tokenizer: Tokenizer,
        max_response: int,
        split_version: int,
    ) -> "Arrays":
        """Tokenise dialogues whose `group` names their conversation, as `complete_splits` sets."""
        turns = [turn for dialogue in dialogues for turn in dialogue.turns]
        starts = _offsets([[len(dialogue.turns) for dialogue in dialogues]])[:-1]
        counts = [len(dialogue.replies) for dialogue in dialogues]
        firsts = np.repeat(starts, counts)
        replies = firsts + np.array([place for each in dialogues for place in each.replies], int)
        references = [turns[reply].content.strip() for reply in replies.tolist()]
        roles = np.array([ROLES.index(turn.role) for turn in turns], np.uint8)
        groups: dict[str | None, int] = {}
        values = {"": 0}

        def numbered(known: dict[Any, int], items: Iterable[Any]) -> Integers:
            return np.fromiter((known.setdefault(item, len(known)) for item in items), np.int64)

        def turn_tokens(chosen: NDArray[np.bool_]) -> tuple[NDArray[np.int32], Integers]:
            tokens, offsets = _stream(list(compress(turns, chosen)), tokenizer.encode_turns)
            return tokens, offsets[_offsets([chosen])]

        fields = numbered(values, (turn.fields for turn in turns))
        columns = numbered(values, (dialogue.columns for dialogue in dialogues))
        tools = numbered(values, (dialogue.tools for dialogue in dialogues))
        # Only a chat template sees the spaces around a turn.
        texts = (turn.content if tokenizer.template else turn.content.strip() for turn in turns)
        return cls(
            *_bytes(texts),
            *turn_tokens(roles != ROLES.index("system")),
            *turn_tokens(roles == ROLES.index("system")),
            roles,
            hash_turns(turns, split_version),
            firsts,
            replies,
            np.repeat(numbered(groups, (dialogue.group for dialogue in dialogues)), counts),
            *_stream(references, lambda chunk: tokenizer.encode_responses(chunk, max_response)),
            np.repeat(np.array([dialogue.is_text for dialogue in dialogues], np.uint8), counts),
            *_bytes(values),
            fields,
            np.repeat(columns, counts),
            np.repeat(tools, counts),
        )


@dataclass(frozen=True, eq=False)
class Split:
    """A compact table of examples. Each is a pair of a context and its reply, numbered from 0."""

    arrays: Arrays = field(repr=False)
    tokenizer: Tokenizer
    max_context: int
    room: int | None = None
    """The longest prompt that the model's window holds."""
    may_stretch: bool = False
    """Whether a prompt that can't be cut to `max_context` may use that room."""
    split_version: int = field(kw_only=True)
    """The version of its conversations' grouping and of `arrays.turn_hashes`."""

    def __len__(self) -> int:
        return len(self.arrays.replies)

    @property
    def conversations(self) -> Integers:
        """For each pair, the number of its conversation, from 0. Linked rows are one."""
        return self.arrays.conversations

    @property
    def has_references(self) -> bool:
        """All of a corpus's pairs have a reference, or none has."""
        offsets, reply = self.arrays.text_offsets, self.arrays.replies[0]
        return bool(offsets[reply + 1] > offsets[reply])

    @cached_property
    def instruction_lengths(self) -> Integers:
        offsets = self.arrays.instruction_offsets
        return offsets[self.arrays.replies] - offsets[self.arrays.firsts]

    @cached_property
    def longest_prompt(self) -> int:
        """The most tokens that a context may have. A small model's instructions come on top."""
        if self.tokenizer.template is None:
            return self.max_context + int(self.instruction_lengths.max())
        return (self.room or 2**62) if self.may_stretch else self.max_context

    @cached_property
    def cut_prompts(self) -> NDArray[np.bool_]:
        return cuts.cut_prompts(self)

    @property
    def cut_references(self) -> NDArray[np.bool_]:
        return self.arrays.references[self.arrays.reference_offsets[1:] - 1] != self.tokenizer.end

    def batch(self, pairs: ArrayLike) -> Batch:
        arrays, pairs = self.arrays, np.asarray(pairs, np.int64)
        starts, ends = arrays.reference_offsets[:-1][pairs], arrays.reference_offsets[1:][pairs]
        contexts = self._prompts(pairs) if self.tokenizer.template else self._newest_tokens(pairs)
        return Batch(contexts, Sequences.slices(arrays.references, starts, ends - starts))

    def examples(self, pairs: ArrayLike) -> list[Example]:
        """The examples with these numbers. Those of one dialogue share its messages."""
        arrays, pairs = self.arrays, np.asarray(pairs, np.int64)
        spans = list(self._spans(pairs))
        last_replies = dict(sorted(spans))
        dialogues = {first: self._messages(first, last + 1) for first, last in last_replies.items()}
        rest = (each[pairs].tolist() for each in (arrays.columns, arrays.tools, arrays.is_text))
        return [
            Example(
                dialogues[first][: reply - first],
                dialogues[first][reply - first].content.strip() or None,
                self.json_value(columns) or {},
                self.json_value(tools),
                bool(is_text),
            )
            for (first, reply), columns, tools, is_text in zip(spans, *rest, strict=True)
        ]

    def first_pairs(self, pairs: ArrayLike) -> Integers:
        """For each pair, the first of its dialogue, whose context is that dialogue's opening."""
        return np.searchsorted(self.arrays.firsts, self.arrays.firsts[np.asarray(pairs, np.int64)])

    def dialogues(self) -> list[Example]:
        """An example for each dialogue, whose messages are all of its turns."""
        starts, pairs = np.unique(self.arrays.firsts, return_index=True)
        spans = pairwise([*starts.tolist(), len(self.arrays.roles)])
        examples = zip(self.examples(pairs), spans, strict=True)
        return [replace(each, messages=self._messages(*span)) for each, span in examples]

    def contexts(self, pairs: ArrayLike) -> list[list[str]]:
        """The text of each pair's earlier turns."""
        return [example.context for example in self.examples(pairs)]

    def references(self, pairs: ArrayLike) -> list[str]:
        return [self._texts(reply, reply + 1)[0].strip() for _, reply in self._spans(pairs)]

    def get_turn_hashes(self, version: int) -> Words:
        """Return each turn's hash in `version`, which a model's record may need."""
        if version == self.split_version:
            return self.arrays.turn_hashes
        return hash_turns(self._messages(0, len(self.arrays.roles)), version)

    def json_value(self, number: int) -> Any:
        return json.loads(self._json(number)) if number else None

    def _newest_tokens(self, pairs: Integers) -> Sequences:
        """What the tokeniser's `encode_contexts` gives a small model, without tokenising again."""
        arrays, firsts = self.arrays, self.arrays.firsts[pairs]
        ends = arrays.token_offsets[arrays.replies[pairs]]
        starts = np.maximum(arrays.token_offsets[firsts], ends - self.max_context)
        newest = Sequences.slices(arrays.tokens, starts, ends - starts)
        if not len(arrays.instructions):
            return newest
        starts, lengths = arrays.instruction_offsets[firsts], self.instruction_lengths[pairs]
        return Sequences.slices(arrays.instructions, starts, lengths).followed_by(newest)

    def _prompts(self, pairs: Integers) -> Sequences:
        examples = self.examples(pairs)
        contexts, tools = [each.messages for each in examples], [each.tools for each in examples]
        prompts = self.tokenizer.encode_contexts(contexts, self.max_context, tools)
        cuts.check_lengths(prompts, contexts, self.longest_prompt, self.room)
        return prompts

    def _messages(self, first: int, stop: int) -> list[Message]:
        roles, fields = (self.arrays.roles[first:stop], self.arrays.fields[first:stop])
        said = zip(roles.tolist(), self._texts(first, stop), fields.tolist(), strict=True)
        return [Message(ROLES[role], text, self._json(n) if n else "") for role, text, n in said]

    def _spans(self, pairs: ArrayLike) -> Iterable[tuple[int, int]]:
        pairs = np.asarray(pairs, np.int64)
        firsts, replies = self.arrays.firsts[pairs], self.arrays.replies[pairs]
        return zip(firsts.tolist(), replies.tolist(), strict=True)

    def _texts(self, first: int, stop: int) -> list[str]:
        text, offsets = self.arrays.text.data, self.arrays.text_offsets[first : stop + 1].tolist()
        return [str(text[start:end], "utf-8") for start, end in pairwise(offsets)]

    def _json(self, number: int) -> str:
        start, stop = self.arrays.json_offsets[number : number + 2]
        return str(self.arrays.json_text.data[start:stop], "utf-8")


@dataclass(frozen=True, eq=False)
class Corpus:
    """The three splits of a data set, with the tokeniser that they were encoded by."""

    name: str
    synthetic: bool
    max_response: int
    tokenizer: Tokenizer
    train: Split
    valid: Split
    test: Split
    counts_json: bytes = field(repr=False)
    """The word counts, kept as text because most processes that get a corpus never need them."""
    columns: tuple[str, ...] = ()
    """The names of the columns that its examples carry to the reward."""
    unused_columns: tuple[str, ...] = ()
    """Those of them that played no part in reading it."""
    has_ungrouped_rows: bool = False
    """Whether its splits were made from conversation fragments that could not be regrouped."""

    @property
    def splits(self) -> tuple[Split, Split, Split]:
        return self.train, self.valid, self.test

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the dialogues, their splits, the tokeniser and the limits."""
        return self.fingerprint_with(self.tokenizer.files())

    def fingerprint_with(self, tokenizer_files: Mapping[str, bytes]) -> str:
        """The fingerprint, had the tokeniser been stored as these files."""
        parts: list[Any] = []
        for arrays in (split.arrays for split in self.splits):
            from_user = (arrays.roles == ROLES.index("user")).view(np.uint8)
            hashed = (arrays.text, arrays.text_offsets, from_user, arrays.firsts, arrays.replies)
            parts += [each.data for each in hashed]
        parts += [content for _, content in sorted(tokenizer_files.items())]
        parts += [part for split in self.splits for part in _beyond_two_speakers(split)]
        whole = f"{fingerprints.of_parts(parts)} {self.train.max_context} {self.max_response}"
        return fingerprints.of_parts([whole.encode()])[:16]

    @property
    def columns_fingerprint(self) -> str:
        arrays = [split.arrays for split in self.splits]
        return fingerprints.of_parts(part.data for a in arrays for part in (a.json_text, a.columns))

    @property
    def label(self) -> str:
        return self.name + " (synthetic)" * self.synthetic

    @property
    def trained_on(self) -> TrainedOn:
        """The record of the training split's conversations, to store with a model."""
        return TrainedOn.of(self.train)

    def split(self, name: str) -> Split:
        if name not in SPLITS:
            raise InputError(f"there is no split {name!r}; choose from {', '.join(SPLITS)}")
        return getattr(self, name)

    def word_counts(self) -> dict[str, int]:
        """How often each word occurs in all the splits, most frequent first."""
        return json.loads(self.counts_json)


def _beyond_two_speakers(split: Split) -> Iterator[bytes]:
    """Whatever else decides a split's prompts.

    Each counts only where it changes a prompt, so that sweeps of format 1, which had none of
    them, resume wherever they would be trained on the same tokens.
    """
    arrays, template = split.arrays, split.tokenizer.template
    has_roles = bool((arrays.roles > ROLES.index("user")).any())
    if template is None:
        spoken = arrays.token_offsets[arrays.replies] - arrays.token_offsets[arrays.firsts]
        if has_roles and (spoken + split.instruction_lengths > split.max_context).any():
            yield arrays.roles.tobytes()
        return
    if has_roles or (not template.is_plain and split.cut_prompts.any()):
        yield arrays.roles.tobytes()
    for numbers in (arrays.fields, arrays.tools):
        if numbers.any():
            values, places = np.unique(numbers, return_inverse=True)
            yield repr([split.json_value(value) for value in values.tolist()]).encode()
            yield places.tobytes()


def _offsets(lengths: Iterable[ArrayLike]) -> Integers:
    return np.cumsum(np.concatenate([[0], *lengths]), dtype=np.int64)


def _bytes(texts: Iterable[str]) -> tuple[NDArray[np.uint8], Integers]:
    content, offsets = bytearray(), array("q", [0])
    for text in texts:
        content += text.encode()
        offsets.append(len(content))
    return np.frombuffer(content, np.uint8), np.array(offsets, np.int64)


def _stream(
    items: Sequence[Any], encode: Callable[[Sequence[Any]], Sequences]
) -> tuple[NDArray[np.int32], Integers]:
    tokens, lengths = [np.zeros(0, np.int32)], []
    for start in range(0, len(items), _CHUNK):
        distinct: dict[Any, int] = {}  # A system prompt is tokenised once, not for every chat.
        rows = [distinct.setdefault(item, len(distinct)) for item in items[start : start + _CHUNK]]
        chunk = encode(list(distinct)).take(np.array(rows))
        tokens.append(chunk.tokens.astype(np.int32))
        lengths.append(chunk.lengths)
    return np.concatenate(tokens), _offsets(lengths)
