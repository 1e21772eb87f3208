"""A pretrained model's tokeniser, and how its replies begin and end."""

import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import tokenizers

from raydialog.config.data import DataSettings
from raydialog.data.example import Message, Tools
from raydialog.data.tokenizers.template import PLAIN, PROBE, ChatTemplate, with_arguments
from raydialog.data.tokenizers.vocabulary import FILE
from raydialog.errors import InputError
from raydialog.huggingface import (
    auto_config,
    auto_tokenizer,
    base_of,
    loading,
    on_disk,
    saved_files,
    window_of,
)
from raydialog.sequences import Sequences

log = logging.getLogger(__name__)

KIND, FORMAT = "pretrained", 2
_TEMPLATE = "chat_template.jinja"
_FILES = (FILE, "tokenizer.json", "tokenizer_config.json", _TEMPLATE)
_ASKED = [Message("user", "a")]


class SubwordTokenizer:
    """A pretrained model's `Tokenizer`. Special tokens' names in a user's text are only text.

    Only prompts need transformers, so a scorer, which decodes, starts without it.
    """

    markers: tuple[int, ...] = ()

    def __init__(self, files: Mapping[str, bytes], today: datetime | None = None) -> None:
        self._files, self._today = _migrated({n: files[n] for n in _FILES if n in files}), today
        facts = json.loads(self._files[FILE])
        self._causal, self._window = facts["causal"], facts["window"]
        self._opening: list[int] = facts["opening"]
        """What stands between the prompt and a reply's text, such as BART's start token."""
        self._space: str = facts["space"]
        self.size: int = facts["size"]
        self.start: int = facts["end"]
        self.end: int = facts["end"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._files, self._today)

    @classmethod
    def read(
        cls, name: str, arguments: Mapping[str, Any] | None = None, base: str | None = None
    ) -> "SubwordTokenizer":
        """Read a model's or an adapter's. `arguments` become the defaults of its template."""
        base = base or base_of(name)
        with on_disk(base or name, weights=False) as folder:
            config = auto_config(folder)
        tokenizer = _tokenizer_of(name, base)
        with loading(name):
            source = tokenizer.get_chat_template() if tokenizer.chat_template else None
            source = source or plain_template(tokenizer)
            tokenizer.chat_template = with_arguments(source, arguments or {}, name)
            files, template = saved_files(tokenizer.save_pretrained), ChatTemplate(tokenizer)
            opening, closing = _around_a_reply(template, name)
            prompt = template.tokens([*_ASKED, Message("assistant", "a"), *_ASKED])

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        added = tokenizer.added_tokens_decoder
        # A chat model ends its turn with the template's token, which may not be its end of text.
        ends = [token for token in encode(closing.strip())[:1] if token in added]
        end = ends[0] if ends and ends[0] != tokenizer.unk_token_id else tokenizer.eos_token_id
        if end is None:
            raise InputError(f"{name} can't write replies: its tokeniser has no end token")
        first, space = encode(opening.rstrip(" ")), opening[len(opening.rstrip(" ")) :]
        if config.is_encoder_decoder:
            first, space = tokenizer.convert_tokens_to_ids(_added_around(tokenizer)[0]), ""
        # No text gives a special token, and some tokenisers have more than their model does.
        specials = {number for number in added if added[number].special} - {tokenizer.unk_token_id}
        used = (set(tokenizer.get_vocab().values()) - specials) | {end, *prompt, *first}
        facts = {
            "format": FORMAT,
            "kind": KIND,
            "causal": not config.is_encoder_decoder,
            "window": window_of(config.to_dict()),
            "size": max(used) + 1,
            "end": end,
            "opening": first,
            "space": space,
        }
        return cls(files | {FILE: json.dumps(facts).encode()})

    def on_day(self, today: datetime) -> "SubwordTokenizer":
        return SubwordTokenizer(self._files, today)

    @cached_property
    def template(self) -> ChatTemplate:
        with tempfile.TemporaryDirectory() as folder:
            for name in self._files.keys() - {FILE}:
                Path(folder, name).write_bytes(self._files[name])
            return ChatTemplate(auto_tokenizer(folder), self._today)

    def room(self, max_response: int) -> int | None:
        if self._window is None or not self._causal:
            return self._window
        return self._window - max_response

    def within_window(self, data: DataSettings) -> DataSettings:
        least, room = len(self.template.tokens(_ASKED)), self.room(data.max_response)
        if room is not None and (room < least or data.max_response > self._window):
            raise InputError(
                f"data.max_response is {data.max_response}, which leaves no room for a context "
                f"in this model's window of {self._window} tokens"
            )
        if data.max_context < least:
            raise InputError(
                f"data.max_context is {data.max_context}, but this model's prompt needs {least}"
            )
        if room is None or room >= data.max_context:
            return data
        log.warning("Prompts are limited to %d tokens, to fit a window of %d", room, self._window)
        return data.model_copy(update={"max_context": room})

    def tokens(self) -> list[str]:
        return [self._backend.id_to_token(number) or "" for number in range(self.size)]

    def encode_turns(self, turns: Sequence[Message]) -> Sequences:
        return Sequences.of(self._continuations([self._space + turn.content for turn in turns]))

    def encode_contexts(
        self, contexts: Sequence[Sequence[Message]], limit: int, tools: Sequence[Tools] = ()
    ) -> Sequences:
        offered = zip(contexts, tools or [None] * len(contexts), strict=True)
        return Sequences.of(self.template.fit(*each, limit).tokens for each in offered)

    def encode_responses(self, texts: Sequence[str], limit: int) -> Sequences:
        rows = (self._continuations if self._causal else self._encode)(
            [self._space + text for text in texts]
        )
        # The opening closes the model's thoughts, which a reference may do for itself.
        openings = ([] if "</think>" in text else self._opening for text in texts)
        pairs = zip(openings, rows, strict=True)
        return Sequences.of([*opening, *row, self.end][:limit] for opening, row in pairs)

    def decode(self, sequences: Sequences) -> list[str]:
        opening, texts = self._opening, []
        for row in sequences:
            start = len(opening) if row[: len(opening)] == opening else 0
            kept = row[start : -1 if row[-1:] == [self.end] else None]
            texts.append(self._backend.decode(kept, skip_special_tokens=True).strip())
        return texts

    def spelled(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    def writes_as(self, stored: Mapping[str, bytes]) -> bool:
        """Whether a tokeniser of format 1 gave a prompt and a reply the tokens that this does."""
        facts, tokens = json.loads(stored[FILE]), self.template.tokens(_ASKED)
        if facts["format"] != 1 or self._opening or facts["end"] != self.end:
            return False
        preamble, cue = facts["prompt"]["preamble"], facts["prompt"]["cue"]
        return tokens[: len(preamble)] == preamble and tokens[-len(cue) :] == cue

    @cached_property
    def _backend(self) -> Any:
        try:
            backend = tokenizers.Tokenizer.from_buffer(self._files["tokenizer.json"])
        except KeyError, ValueError:
            raise InputError("the model's tokenizer.json is missing or damaged") from None
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        return backend

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode texts as in the middle of a prompt: many tokenisers put a space before a text."""
        line, *rows = self._encode(["\n" + text for text in ["", *texts]])
        return [row[len(line) :] if row[: len(line)] == line else row for row in rows]


def plain_template(tokenizer: Any) -> str:
    """A chat template for a model that has none, with `User:` and `Assistant:` lines."""
    before, after = _added_around(tokenizer)
    return "".join([*before, PLAIN, *after])


def _added_around(tokenizer: Any) -> tuple[list[str], list[str]]:
    """The special tokens that a tokeniser puts before a text, and those after it."""
    encoding = tokenizer.backend_tokenizer.encode("a")
    # Some tokenisers are saved with padding turned on.
    tokens = list(compress(encoding.tokens, encoding.attention_mask))
    added = list(compress(encoding.special_tokens_mask, encoding.attention_mask))
    return tokens[: added.index(0)], tokens[len(added) - added[::-1].index(0) :]


def _tokenizer_of(name: str, base: str | None) -> Any:
    try:
        with on_disk(name, weights=False) as folder:
            tokenizer = auto_tokenizer(folder)
    except InputError:
        if base is None:
            raise
        return _tokenizer_of(base, None)  # peft saves no tokeniser beside an adapter.
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"{name}: its tokeniser has no form in the `tokenizers` library")
    return tokenizer


def _around_a_reply(template: ChatTemplate, name: str) -> tuple[str, str]:
    """What the template writes between the prompt and a reply's text, and after that text."""
    answered = [*_ASKED, Message("assistant", PROBE)]
    prompt = template.text(_ASKED)
    before, found, closing = template.text(answered, cue=False).partition(PROBE)
    if not found or PROBE not in template.text([Message("user", PROBE)]):
        raise InputError(f"{name}: its chat template doesn't write the messages' text")
    if not closing.strip():  # The next speaker's token ends the turn.
        closing = template.text([*answered, *_ASKED]).partition(PROBE)[2]
    if before.startswith(prompt):
        return before[len(prompt) :], closing
    # Some templates always ask for thoughts, and write none in a finished turn.
    return "\n</think>\n\n" if prompt.rstrip().endswith("<think>") else "", closing


def _migrated(files: dict[str, bytes]) -> dict[str, bytes]:
    """Format 1 kept the template's pieces as tokens, and its plain template knew two speakers."""
    facts = json.loads(files[FILE])
    if facts["format"] > 1:
        return files
    space = facts.pop("prompt")["system_space"] if facts["causal"] else ""
    facts = {key: facts[key] for key in ("kind", "causal", "window", "size", "end")}
    facts |= {"format": FORMAT, "opening": [], "space": space}
    template = files[_TEMPLATE].replace(
        b"('User: ' if message['role'] == 'user' else 'Assistant: ')",
        b"(message['role'] | capitalize) + ': '",
    )
    return files | {FILE: json.dumps(facts).encode(), _TEMPLATE: template}
