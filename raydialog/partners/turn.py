"""A partner's answer. A user's partner imports this in a process of its own, so it stays light."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Turn:
    """What a partner says after one of the policy's replies, and what that reply earned."""

    text: str | None = None
    """None ends the conversation."""
    reward: float = 0.0
    done: bool = False
    """Ends the conversation after this text."""
    notes: Mapping[str, float] = field(default_factory=dict)
    """Facts about the outcome, such as whether there was a deal. The results have their means."""
