"""A chat template at work: from messages to the prompt that a pretrained model reads."""

import json
import re
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from os.path import commonprefix
from typing import Any

from raydialog.data.example import Message, Tools
from raydialog.data.readers.turns import from_json
from raydialog.errors import InputError

PLAIN = (
    "{% for message in messages %}"
    "{{ (message['role'] | capitalize) + ': ' + message['content'] + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""The template of a model that has none."""
PROBE = "Probe0probe"
"""Text that no template writes or changes, to find where one puts a message."""
_OURS = "{#- as in training #}"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Prompt:
    """The tokens that a model reads before it replies."""

    tokens: list[int]
    is_cut: bool
    messages: Sequence[Message] | None
    """Those that it is made of, or None if it begins in the middle of one."""


class ChatTemplate:
    """Makes every prompt with `apply_chat_template`, of as many whole turns as fit."""

    def __init__(self, tokenizer: Any, today: datetime | None = None) -> None:
        """With `today`, a template that writes the date always writes that one."""
        self._tokenizer, self._source = tokenizer, tokenizer.chat_template
        self.is_plain = isinstance(self._source, str) and PLAIN in self._source
        # Only special tokens are kept out of users' text, as templates look for <think> in it.
        tokenizer.chat_control_tokens = []
        self._today, self._lock = today, threading.Lock()

    def text(self, messages: Sequence[Message], tools: Tools = None, cue: bool = True) -> str:
        """What the template writes. With `cue`, that ends by asking for the assistant's turn."""
        return self._apply(messages, tools, add_generation_prompt=cue, tokenize=False)

    def tokens(
        self, messages: Sequence[Message], tools: Tools = None, cue: bool = True
    ) -> list[int]:
        options = {"sanitize_control_tokens": True, "return_dict": False}
        return self._apply(messages, tools, add_generation_prompt=cue, **options)

    def fit(
        self, messages: Sequence[Message], tools: Tools, limit: int, cue: bool = True
    ) -> Prompt:
        """The prompt without as many of the oldest turns as it takes to fit the limit.

        The instructions and the user's last turn always stay, so the result may be over it.
        """
        instructions = [place for place, turn in enumerate(messages) if turn.role == "system"]

        def newest(start: int) -> list[Message]:
            return [messages[place] for place in instructions if place < start] + [
                *messages[start:]
            ]

        tokens_from = cache(lambda start: self.tokens(newest(start), tools, cue))
        # With nothing to keep but lines of text, as much of a turn stays as there is room for.
        by_token = self.is_plain and not instructions
        if by_token:
            limit -= len(self._encode("\n"))
        oldest = max(len(messages) - limit, 1)  # A turn takes at least a token.
        starts = [p for p in range(oldest, len(messages)) if by_token or messages[p].role == "user"]
        if not by_token and all(turn.role == "system" for turn in messages[: min(starts or [0])]):
            starts = starts[1:]
        if (oldest == 1 and len(tokens_from(0)) <= limit) or not (starts or by_token):
            return Prompt(tokens_from(0), False, messages)
        place = bisect_left(starts, True, key=lambda start: len(tokens_from(start)) <= limit)
        if by_token and messages:
            before = starts[place - 1] if place else oldest - 1
            if cut := self._without_first_tokens(tokens_from(before), messages[before], limit):
                return Prompt(cut, True, None)
        start = starts[min(place, len(starts) - 1)] if starts else 0
        return Prompt(tokens_from(start), start > 0, newest(start))

    def check_writes(self, role: str) -> None:
        """Refuse a template that would leave out the system's or a tool's messages."""
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        messages = [Message("system", PROBE), Message("user", "a")]
        if role == "tool":
            calling = Message("assistant", "", json.dumps({"tool_calls": [call]}))
            result = Message("tool", PROBE, json.dumps({"tool_call_id": call["id"], "name": "f"}))
            messages = [messages[1], calling, result]
        if PROBE not in self.text(messages):
            raise InputError(
                f"the model's chat template leaves out {role} messages, and the data has them"
            )

    def _without_first_tokens(self, tokens: list[int], first: Message, limit: int) -> list[int]:
        """A prompt with the beginning of its first turn's text cut, or nothing if all must go."""
        probes = [self.tokens([Message(first.role, text)]) for text in ("a", "I")]
        head, excess = len(commonprefix(probes)), len(tokens) - limit  # noqa: RUF071
        is_left = excess < len(self._encode("\n " + first.content)) - len(self._encode("\n"))
        return tokens[:head] + tokens[head + excess :] if is_left else []

    def _encode(self, text: str) -> list[int]:
        with self._lock:
            return self._tokenizer.encode(text, add_special_tokens=False)

    def _apply(self, messages: Sequence[Message], tools: Tools, **options: Any) -> Any:
        given = [message.as_dict() for message in messages]
        with self._lock:
            source = self._tokenizer.get_chat_template(None, tools)
            if today := self._today:
                source = _NOW.sub(lambda call: json.dumps(today.strftime(call[2])), source)
            options |= {"tools": tools, "chat_template": source}
            try:
                return self._tokenizer.apply_chat_template(given, **options)
            except Exception:  # A template is a program, and may raise anything.
                given = _regular(given)
            try:
                return self._tokenizer.apply_chat_template(given, **options)
            except Exception as error:
                roles = ", ".join(message.role for message in messages[:8])
                raise InputError(
                    f"the model's chat template refuses a conversation of {roles}: "
                    + str(error).strip().partition("\n")[0][:200]
                ) from None


def with_arguments(source: str, arguments: Mapping[str, Any], name: str) -> str:
    """The template with these as its defaults, so that it writes the same wherever it is used."""
    for key in arguments:
        if not re.search(rf"\b{re.escape(key)}\b", source) or not key.isidentifier():
            raise InputError(f"policy.template.{key}: the chat template of {name} doesn't read it")
    if "enable_thinking" in source and _OURS not in source:
        arguments = {"enable_thinking": False, **arguments}
    lines = (
        f"{_OURS}{{%- set {key} = {key} if {key} is defined else {value!r} %}}"
        for key, value in arguments.items()
    )
    # The newline is the one that Jinja removes after a tag, so the template's own first one stays.
    return "".join(line + "\n" for line in lines) + source


def _regular(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same conversation as the strictest templates want it.

    The user speaks first, nobody speaks twice in a row, and a call's arguments are an object.
    """
    regular: list[dict[str, Any]] = []
    for message in messages:
        for call in message.get("tool_calls") or ():
            if isinstance(function := isinstance(call, dict) and call.get("function"), dict):
                function["arguments"] = from_json(function.get("arguments") or {})
        last = regular[-1] if regular else {"role": None}
        if message["role"] == "assistant" and all(each["role"] == "system" for each in regular):
            regular.append({"role": "user", "content": ""})
        if message["role"] == last["role"] != "tool" and "tool_calls" not in last:
            last |= message | {"content": f"{last['content']}\n\n{message['content']}".strip()}
        else:
            regular.append(message)
    is_asked = any(message["role"] == "user" for message in regular)
    return regular if is_asked else [*regular, {"role": "user", "content": ""}]
