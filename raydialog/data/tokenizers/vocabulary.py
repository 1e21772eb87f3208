"""The two tokenisers that are fitted to a corpus: whole words, and byte-pair pieces of words."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, Self

import tokenizers

from raydialog.config.data import DataSettings
from raydialog.data.example import Message, Tools
from raydialog.data.words import join_words, words
from raydialog.errors import InputError
from raydialog.sequences import Sequences

FILE = "vocabulary.json"
FORMAT = 1
# No text can turn into one of these, because `words` splits the brackets off.
SPECIALS = ("<unk>", "<bos>", "<eos>", "<user>", "<system>")
UNKNOWN, START, END, USER, ASSISTANT = range(len(SPECIALS))


class Vocabulary(ABC):
    """The special tokens, then a corpus's tokens from the most frequent down."""

    start = START
    end = END
    markers: tuple[int, ...] = (USER, ASSISTANT)
    template = None

    def __init__(self, entries: Sequence[str]) -> None:
        self._tokens = [*SPECIALS, *entries]
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        self.size = len(self._tokens)

    def on_day(self, today: datetime) -> Self:
        return self

    def room(self, max_response: int) -> None:
        return None

    def within_window(self, data: DataSettings) -> DataSettings:
        return data

    def tokens(self) -> list[str]:
        return list(self._tokens)

    def encode_turns(self, turns: Sequence[Message]) -> Sequences:
        return Sequences.of(self._marked(turn) for turn in turns)

    def encode_contexts(
        self, contexts: Sequence[Sequence[Message]], limit: int, tools: Sequence[Tools] = ()
    ) -> Sequences:
        return Sequences.of(self._context(turns, limit) or [USER] for turns in contexts)

    def encode_responses(self, texts: Sequence[str], limit: int) -> Sequences:
        return Sequences.of([*self._encode(words(text)), END][:limit] for text in texts)

    def decode(self, sequences: Sequences) -> list[str]:
        kept = ([self._tokens[token] for token in row if token > ASSISTANT] for row in sequences)
        return [join_words(self._words(tokens)) for tokens in kept]

    def spelled(self, tokens: Sequence[int]) -> str:
        return " ".join(self._tokens[token] for token in tokens)

    def files(self) -> dict[str, bytes]:
        content = {"format": FORMAT, "entries": self._tokens[len(SPECIALS) :], **self._details()}
        return {FILE: json.dumps(content, ensure_ascii=False).encode()}

    def _context(self, turns: Sequence[Message], limit: int) -> list[int]:
        """All of the instructions, and then the newest `limit` tokens of the other turns."""
        tokens: list[int] = []
        for turn in reversed(turns):
            if len(tokens) < limit and turn.role != "system":
                tokens = self._marked(turn) + tokens
        instructions = (self._marked(turn) for turn in turns if turn.role == "system")
        return [*chain.from_iterable(instructions), *tokens[-limit:]]

    def _marked(self, turn: Message) -> list[int]:
        marker = USER if turn.role in ("user", "tool") else ASSISTANT
        return [marker, *self._encode(words(turn.content))]

    @abstractmethod
    def _encode(self, words: list[str]) -> list[int]: ...

    @abstractmethod
    def _words(self, tokens: list[str]) -> list[str]: ...

    @abstractmethod
    def _details(self) -> dict[str, Any]: ...


class WordTokenizer(Vocabulary):
    @classmethod
    def fit(cls, counts: Mapping[str, int], size: int) -> "WordTokenizer":
        _check_room(size, needed=1)
        return cls(_by_frequency(counts)[: size - len(SPECIALS)])

    def _encode(self, words: list[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in words]

    def _words(self, tokens: list[str]) -> list[str]:
        return tokens

    def _details(self) -> dict[str, Any]:
        return {"kind": "words"}


class BpeTokenizer(Vocabulary):
    """Byte-level pieces that never cross a word, so that a few thousand cover any script."""

    def __init__(self, entries: Sequence[str], merges: Sequence[Sequence[str]]) -> None:
        super().__init__(entries)
        self._merges = [(left, right) for left, right in merges]
        model = tokenizers.models.BPE(self._ids, self._merges, unk_token=SPECIALS[UNKNOWN])
        self._pieces = _byte_level(model)

    @classmethod
    def fit(cls, counts: Mapping[str, int], size: int) -> "BpeTokenizer":
        pieces = _byte_level(tokenizers.models.BPE())
        room = max(size - len(SPECIALS), 0)
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=room, show_progress=False)
        pieces.train_from_iterator((f"{word} " * n for word, n in counts.items()), trainer)
        _check_room(size, needed=pieces.get_vocab_size())
        uses = Counter(dict.fromkeys(pieces.get_vocab(), 0))
        for word, count in counts.items():
            for piece in pieces.encode(word).tokens:
                uses[piece] += count
        return cls(_by_frequency(uses), json.loads(pieces.to_str())["model"]["merges"])

    def _encode(self, words: list[str]) -> list[int]:
        return self._pieces.encode(" ".join(words)).ids

    def _words(self, tokens: list[str]) -> list[str]:
        return words(self._pieces.decoder.decode(tokens))

    def _details(self) -> dict[str, Any]:
        return {"kind": "bpe", "merges": self._merges}


def _byte_level(model: Any) -> Any:
    pieces: Any = tokenizers.Tokenizer(model)
    steps = tokenizers.pre_tokenizers
    pieces.pre_tokenizer = steps.Sequence(
        [steps.WhitespaceSplit(), steps.ByteLevel(add_prefix_space=True, use_regex=False)]
    )
    pieces.decoder = tokenizers.decoders.ByteLevel()
    return pieces


def _by_frequency(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda token: (-counts[token], token))


def _check_room(size: int, needed: int) -> None:
    if size < (least := needed + len(SPECIALS)):
        raise InputError(f"data.vocabulary is {size}, but this corpus needs at least {least}")
