"""Which columns of a row hold which parts of a conversation."""

import re
from dataclasses import dataclass
from functools import lru_cache

from raydialog.config.data import ColumnSettings
from raydialog.data.readers.turns import SPEAKER_KEYS, TEXT_KEYS, Keys
from raydialog.errors import InputError

Names = tuple[str, ...]
"""Lower-cased columns, of which the first that has a value in a row is read."""

MESSAGES = ("turns", "messages", "conversations", "conversation", "dialogue", "dialog")
# A file that has both holds a model's output under `response`, and the real reply beside it.
_RESPONSE = ("reference", "response", "reply", "completion")
_GROUP = ("dialogue_id", "dialog_id", "conversation_id", "conv_id")
# These group a file's rows only where each row is one message.
_CHAT = ("chat_id", "session_id", "thread_id", "ticket_id")
_ORDER = ("turn", "turn_id", "turn_index", "timestamp", "created_at", "sent_at", "time")
HEADINGS = (
    *("context", "prompt", "turns", "messages", "conversations"),
    *("instruction", "chosen", "speaker", "role"),
)
"""A table's header is its first line that names one of these, so a title may stand above it."""


@dataclass(frozen=True)
class Layout:
    """The columns of one kind of row. Those that it lacks are empty."""

    messages: Names = ()
    """A whole conversation, of which each of the assistant's turns is taught."""
    context: Names = ()
    """What comes before the reply, of which nothing is taught."""
    passage: Names = ()
    """Text that the user's question is about, as in Alpaca and Dolly."""
    history: Names = ()
    response: Names = ()
    chosen: Names = ()
    system: Names = ()
    tools: Names = ()
    group: Names = ()
    label: Names = ()
    weight: Names = ()
    speaker: Names = ()
    """Only a row that is one message has this and the next two."""
    text: Names = ()
    order: Names = ()
    keys: Keys = Keys()  # noqa: RUF009 (immutable)

    @property
    def spoken(self) -> Names:
        """The columns whose text becomes the context, and so reaches a reward in that form."""
        return self.messages + self.context + self.passage + self.history + self.system + self.text

    @property
    def used(self) -> Names:
        return (
            *(self.spoken + self.response[:1] + self.chosen + self.group),
            *(self.speaker + self.order[:1]),
        )


@lru_cache(maxsize=256)
def layout_of(names: Names, given: ColumnSettings) -> Layout:
    """The layout of rows that have these lower-cased columns."""
    chosen = {part: name.strip().lower() for part, name in given if name}
    plain = {re.sub("[ -]", "_", name): name for name in names if name not in chosen.values()}

    def find(*aliases: str, part: str = "") -> Names:
        if part not in chosen:
            return tuple(plain[alias] for alias in aliases if alias in plain)
        if chosen[part] not in names:
            raise InputError(
                f"data.columns.{part}={getattr(given, part)}: no such column among "
                f"{list(names)!r:.200}"
            )
        return (chosen[part],)

    # The speaker and the text are keys of each turn, whether a turn is a row or is inside one.
    speaker = (chosen["speaker"], *SPEAKER_KEYS) if "speaker" in chosen else SPEAKER_KEYS
    text = (chosen["text"], *TEXT_KEYS) if "text" in chosen else TEXT_KEYS
    common = {
        "system": find("system", "system_prompt", part="system"),
        "tools": find("tools"),
        "group": find(*_GROUP, part="dialogue_id"),
        "label": find("label", "kto_tag"),
        "weight": find("weight"),
    }
    keys = Keys(speaker, text)
    messages = find(*MESSAGES, part="messages")
    context = find("context", "prompt", part="context")
    response = find(*_RESPONSE, part="response")
    preferred = () if response else find("chosen")
    is_pair = context and (response or "context" in chosen) and "messages" not in chosen
    if messages and not is_pair:
        return Layout(messages[:1], response=response, chosen=preferred, keys=keys, **common)
    passage: Names = ()
    if "context" not in chosen:
        asked = find("prompt", "instruction") or (find("question") if context else ())
        if asked[:1] == ("instruction",):
            response, passage = response or find("output"), find("input")
        if asked:
            # TRL shows a model the prompt alone, and hands a `context` beside it to the reward.
            is_for_reward = asked[0] == "prompt" and not (response or preferred)
            context, passage = asked[:1], passage + (() if is_for_reward else find("context"))
    if context or preferred:
        history = find("history")
        return Layout((), context, passage, history, response, preferred, keys=keys, **common)
    speakers, texts = find(*SPEAKER_KEYS, part="speaker"), find(*TEXT_KEYS, part="text")
    if not (speakers and texts):
        raise InputError(
            f"expected 'turns', 'messages', 'prompt', or 'context' and 'response', but found "
            f"{list(names)!r:.200}; name the columns with data.columns.context and "
            "data.columns.response, data.columns.messages, or for a row for each message, "
            "data.columns.speaker, .text and .dialogue_id"
        )
    if not (group := common["group"] or find(*_CHAT)):
        raise InputError(
            "each row is one message, but no column says of which conversation; "
            "name it with data.columns.dialogue_id"
        )
    common |= {"group": group, "label": (), "weight": ()}  # Those mark the message alone.
    keys = Keys((speakers[0], "speaker"), (texts[0], "text"))
    return Layout(speaker=speakers[:1], text=texts[:1], order=find(*_ORDER), keys=keys, **common)
