"""The ways in which people write a turn, and who its speaker is."""

import json
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from raydialog.data.example import Dialogue, Message, Role
from raydialog.data.readers.limits import LONGEST_TEXT
from raydialog.errors import InputError

SPEAKER_KEYS = ("speaker", "role", "from", "author", "sender")
TEXT_KEYS = ("text", "content", "value", "utterance", "message")
SPEAKERS: dict[str, Role] = {
    **dict.fromkeys(("user", "human", "customer", "client", "visitor", "prompter"), "user"),
    **dict.fromkeys(("assistant", "agent", "bot", "gpt", "model", "wizard", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    "function_call": "assistant",
}
MARKED_BAD = "replies that are marked as bad"
# The keys of the chat formats, whose text must reach a chat template with its spacing as it is.
_VERBATIM = ("content", "value")
_FIELDS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking", "reasoning")


class WrittenTurn(NamedTuple):
    """A message as a file has it, before the whole file has shown what `system` means there."""

    message: Message
    key: str = ""
    """The key that named its speaker. It is empty if the role can be in no doubt."""
    is_taught: bool = True
    """Whether it becomes a reference, if it is the assistant's."""


class Keys(NamedTuple):
    """The lower-cased keys that may hold a turn's speaker and its text."""

    speaker: Sequence[str] = SPEAKER_KEYS
    text: Sequence[str] = TEXT_KEYS


def as_messages(turns: str | Sequence[str | Message | Mapping[str, Any]]) -> list[Message]:
    """Read a context that a caller gives. Bare strings alternate so that the last is the user's."""
    items = [turns] if isinstance(turns, str) else turns
    read = read_turns(items, Counter(), user_parity=(len(items) - 1) % 2)
    return list(dialogue_of(read, system_replies_under([read])).turns)


def as_dialogue(turns: Iterable[str | Mapping[str, Any]], skipped: Counter[str]) -> Dialogue:
    """Read a conversation that stands alone. Bare strings alternate, starting with the user."""
    read = read_turns(turns, skipped)
    return dialogue_of(read, system_replies_under([read]))


def system_replies_under(conversations: Iterable[Sequence[WrittenTurn]]) -> set[str]:
    """The keys under which `system` is the one who replies, as in the task-oriented corpora.

    That is so where no assistant is ever named, and `system` answers the user or is a `speaker`.
    """
    with_assistant, answering = {""}, set()
    for turns in conversations:
        before = None
        for (role, _, _), key, _ in turns:
            if role == "assistant":
                with_assistant.add(key)
            elif role == "system" and (before == "user" or key == "speaker"):
                answering.add(key)
            before = role
    return answering - with_assistant


def dialogue_of(
    turns: Sequence[WrittenTurn], system_replies: Collection[str], **rest: Any
) -> Dialogue:
    messages = tuple(
        Message("assistant", message.content)
        if message.role == "system" and key in system_replies
        else message
        for message, key, _ in turns
    )
    taught = (place for place, turn in enumerate(turns) if place and turn.is_taught)
    return Dialogue(messages, tuple(p for p in taught if messages[p].role == "assistant"), **rest)


def read_turns(
    items: Iterable[Any],
    skipped: Counter[str],
    user_parity: int = 0,
    keys: Keys = Keys(),  # noqa: B008 (immutable)
) -> list[WrittenTurn]:
    """The turns that say something. A bare string is the user's if its place has this parity."""
    turns: list[WrittenTurn] = []
    for place, item in enumerate(items):
        try:
            if isinstance(item, Message):
                found = [WrittenTurn(item)]
            elif isinstance(item, Mapping):
                found = turns_in(item, skipped, keys)
            else:
                role: Role = "user" if place % 2 == user_parity else "assistant"
                found = [WrittenTurn(Message(role, as_text(item).strip()))]
        except InputError as error:
            raise InputError(f"turn {place + 1}: {error}") from None
        turns += said(found, skipped)
    return turns


def said(turns: Iterable[WrittenTurn], skipped: Counter[str]) -> Iterator[WrittenTurn]:
    """Leave out the empty turns. A tool's call or result stays even if it has no text."""
    for turn in turns:
        role, content, fields = turn.message
        if content.strip() or role == "tool" or '"tool_calls"' in fields:
            yield turn
        else:
            skipped["empty turns"] += 1


def turns_in(item: Mapping[str, Any], skipped: Counter[str], keys: Keys) -> list[WrittenTurn]:
    """The turn that an object holds, after any tools' results that are among its parts."""
    given = {str(key).strip().lower(): value for key, value in item.items()}
    key = _key(given, keys.speaker)
    name = str(given[key]).strip().lower()
    if (role := SPEAKERS.get(name)) is None:
        raise InputError(f"the speaker {name!r:.40} is not 'user', 'assistant', 'system' or 'tool'")
    fields = {field: given[field] for field in _FIELDS if given.get(field)}
    if given.get("function_call"):
        fields["tool_calls"] = [_call(given["function_call"])]
    if "tool_calls" in given or "tool_calls" in fields:
        given.setdefault("content", None)
    text_key = _key(given, keys.text)
    content, results = given[text_key], []
    if name == "function_call":
        calls = from_json(content)
        content = None
        fields["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    elif role == "tool" and isinstance(content, Mapping | list) and not _are_parts(content):
        content = to_json(content)
    elif _are_parts(content):
        results = _sort_parts(content, fields, skipped)
    text = str(as_text(content))
    if text_key not in _VERBATIM:
        text = text.strip()
    elif role == "system":
        text = sys.intern(text)  # Most conversations of a file have the same instructions.
    is_taught = True
    if role in ("assistant", "system"):
        if fields.get("tool_calls"):
            skipped["turns that call a tool, which are context and no reference"] += 1
            is_taught = False
        elif truth(given.get("weight")) is False or given.get("label") is False:
            skipped[MARKED_BAD] += 1
            is_taught = False
    message = Message(role, text, to_json(fields) if fields else "")
    turn = WrittenTurn(message, "" if name == "developer" else sys.intern(key), is_taught)
    return [*results, turn] if text.strip() or not results else results


def _sort_parts(
    parts: Sequence[Mapping[str, Any]], fields: dict[str, Any], skipped: Counter[str]
) -> list[WrittenTurn]:
    """Move the tool calls among a turn's parts to its `fields`, and give the tools' results."""
    results = []
    for part in parts:
        if part["type"] == "tool_use":
            call = _call({"name": part.get("name"), "arguments": part.get("input")})
            fields.setdefault("tool_calls", []).append({"id": part.get("id"), **call})
        elif part["type"] == "tool_result":
            answered = to_json({"tool_call_id": part.get("tool_use_id")})
            results.append(WrittenTurn(Message("tool", as_text(part.get("content")), answered)))
        elif _text_of(part) is None:
            skipped["parts of turns that are not text"] += 1
    return results


def _call(function: Any) -> dict[str, Any]:
    if not isinstance(function := from_json(function), Mapping):
        raise InputError(f"expected a tool's name and arguments as JSON, not {function!r:.60}")
    return {"type": "function", "function": function}


def as_text(value: Any) -> str:
    """Text from a cell or JSON value, which may hold a number, nothing, or chat content parts."""
    if isinstance(value, str):
        if len(value) > LONGEST_TEXT:
            raise InputError(f"longer than the limit of {LONGEST_TEXT:,} characters")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{value[error.start]!r} is half of a character") from None
        return value
    if value is None or value != value:  # NaN is how pandas writes an empty cell.
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if _are_parts(value):
        return "\n".join(as_text(text) for part in value if (text := _text_of(part)))
    raise InputError(f"expected text, not {value!r:.60}")


def truth(value: Any) -> bool | None:
    """What a label or weight says, as JSON or a spreadsheet writes it; None if it is neither."""
    if value is None:
        return None
    word = str(value).strip().lower().removesuffix(".0")
    return {"true": True, "1": True, "false": False, "0": False}.get(word)


def to_json(value: Any) -> str:
    """JSON for a value from any source. Arrays become lists, and dates and the like become text."""
    return json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))


def from_json(value: Any) -> Any:
    """What a string of JSON holds. Anything else is given back as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


def _are_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(p, Mapping) and "type" in p for p in value)


def _text_of(part: Mapping[str, Any]) -> Any:
    if part.get("text") is not None or not str(part["type"]).endswith("text"):
        return part.get("text")
    return part.get("value") if part.get("value") is not None else part.get("content")


def _key(given: Mapping[str, Any], keys: Sequence[str]) -> str:
    """The first of the keys that has a value, or failing that, the first that is there at all."""
    for key in keys:
        if given.get(key) is not None:
            return key
    for key in keys:
        if key in given:
            return key
    raise InputError(f"no {keys[0]!r} or {keys[1]!r} among {list(given)!r:.100}")
