"""Examples, and the messages and dialogues that they come from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]
ROLES: tuple[Role, ...] = ("assistant", "user", "system", "tool")
"""In the order of the numbers that a corpus stores them as."""
Tools = Sequence[Mapping[str, Any]] | None
"""The JSON schemas of the tools that a conversation offers."""
SPLITS = ("train", "valid", "test")


class Message(NamedTuple):
    """One turn of a conversation. The policy is the assistant, and `system` instructs it."""

    role: Role
    content: str
    fields: str = ""
    """Whatever else a chat template may read, such as `tool_calls`, as a JSON object."""

    def as_dict(self) -> dict[str, Any]:
        """The message as transformers and TRL write it."""
        others = json.loads(self.fields) if self.fields else {}
        return {"role": self.role, "content": self.content, **others}


@dataclass(frozen=True, slots=True)
class Example:
    """One thing for the policy to reply to, as the user brought it."""

    messages: Sequence[Message]
    """The conversation so far, oldest first."""
    reference: str | None = None
    """The reply that the data has, if it has one."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The other columns of its row."""
    tools: Tools = None
    is_text: bool = False
    """Whether its row gave the prompt as one string, and not as messages."""
    later: Sequence[Message] = ()
    """When a whole conversation is scored, all that followed these messages."""

    @property
    def context(self) -> list[str]:
        """The text of each message that has any."""
        return [text for message in self.messages if (text := message.content.strip())]


@dataclass(frozen=True, slots=True)
class Dialogue:
    """A whole conversation as a reader gives it. Each of its replies becomes an example."""

    turns: tuple[Message, ...]
    replies: tuple[int, ...]
    """The places of the turns that a model learns to give."""
    group: str | None = None
    """The id that the rows of one conversation share, in a file with a row for each reply."""
    excerpt: bool = False
    """Whether this is a row of context and response, which may lack the earlier turns."""
    is_prompt: bool = False
    """Whether it asks for a reply and has none."""
    is_text: bool = False
    columns: str = ""
    """The row's other columns, as a JSON object."""
    tools: str = ""
    """As a JSON list."""
    unused: tuple[str, ...] = ()
    """The names of the columns that played no part in reading it."""
