"""What a tokeniser is, and how one is fitted and loaded."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Protocol

from raydialog.config.data import DataSettings
from raydialog.data.example import Message, Tools
from raydialog.data.tokenizers import pretrained
from raydialog.data.tokenizers.template import ChatTemplate
from raydialog.data.tokenizers.vocabulary import FILE, FORMAT, BpeTokenizer, WordTokenizer
from raydialog.errors import InputError
from raydialog.sequences import Sequences


class Tokenizer(Protocol):
    """Turns text into a policy's tokens and back."""

    size: int
    start: int
    """The decoder's first input."""
    end: int
    markers: tuple[int, ...]
    """The tokens that open a turn."""

    @property
    def template(self) -> ChatTemplate | None:
        """What writes a pretrained model's prompts. A small model reads turns one after another."""

    def on_day(self, today: datetime) -> "Tokenizer":
        """The same tokeniser, for which it is always this day."""

    def room(self, max_response: int) -> int | None:
        """The longest prompt that the model's window can hold, if it has one."""

    def within_window(self, data: DataSettings) -> DataSettings:
        """The settings, with a shorter `max_context` if the model has no room for theirs."""

    def tokens(self) -> list[str]:
        """Every token's text, by id."""

    def encode_turns(self, turns: Sequence[Message]) -> Sequences:
        """Each turn's tokens, uncut, without whatever a template would write around them."""

    def encode_contexts(
        self, contexts: Sequence[Sequence[Message]], limit: int, tools: Sequence[Tools] = ()
    ) -> Sequences:
        """Each context's instructions and newest turns, as the policy reads them. None is empty."""

    def encode_responses(self, texts: Sequence[str], limit: int) -> Sequences:
        """Each text's tokens and the end token, which a text cut at the limit doesn't get."""

    def decode(self, sequences: Sequences) -> list[str]:
        """Text for reading, without the special tokens."""

    def spelled(self, tokens: Sequence[int]) -> str:
        """Text that shows every token, the special ones too."""

    def files(self) -> dict[str, bytes]:
        """The files that `load_tokenizer` needs, by name."""


def fit_tokenizer(counts: Mapping[str, int], settings: DataSettings) -> Tokenizer:
    """Fit a tokeniser to how often each word occurs in the training split."""
    if settings.tokens == "bpe":
        return BpeTokenizer.fit(counts, settings.vocabulary or 5_000)
    return WordTokenizer.fit(counts, settings.vocabulary or 50_000)


def load_tokenizer(files: Mapping[str, bytes]) -> Tokenizer:
    """Load the tokeniser from a model folder's files, ignoring the others."""
    try:
        content = json.loads(files[FILE])
        is_pretrained = content.get("kind") == pretrained.KIND
        if content["format"] > (pretrained.FORMAT if is_pretrained else FORMAT):
            raise InputError(f"{FILE} has format {content['format']!r}; upgrade raydialog")
        if is_pretrained:
            return pretrained.SubwordTokenizer(files)
        if content["kind"] == "bpe":
            return BpeTokenizer(content["entries"], content["merges"])
        return WordTokenizer(content["entries"])
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise InputError(f"{FILE} is missing or damaged") from error
