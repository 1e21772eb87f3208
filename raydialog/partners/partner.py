"""What a partner is, and the ones that are made of a user's function."""

import logging
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from raydialog.data.example import Example
from raydialog.data.readers.turns import as_text
from raydialog.errors import InputError, ServiceError
from raydialog.partners.turn import Turn
from raydialog.rewards.failures import get_max_failure_count
from raydialog.rewards.function.calling import UserFunction
from raydialog.terminal import printable

log = logging.getLogger(__name__)

ATTEMPTS = 3


class Partner(ABC):
    """Answers the policy in many conversations at once. It is pickled, and keeps no state.

    A conversation is an `Example` whose messages end with the policy's newest reply.
    """

    gives_rewards = True
    fingerprint = ""
    """Stops matching when the files or the function behind it change."""

    @abstractmethod
    def answer(self, conversations: Sequence[Example], seed: int) -> Sequence[Turn | InputError]:
        """Return the next turn of each conversation, or the error if it failed on that one alone.

        The same `conversations` and `seed` should give the same turns.
        """

    def openings(self, logged: Sequence[Example], seed: int) -> Sequence[Example]:
        """What conversations start from: the data's own messages before its first reply."""
        return logged

    def files(self) -> Mapping[str, bytes]:
        """Whatever a model that was trained against it needs in its folder, by name."""
        return {}


class FunctionPartner(Partner):
    """`f(messages, rng, **columns)`, which is called for each conversation after each reply."""

    def __init__(self, function: UserFunction, columns: Sequence[str]) -> None:
        """`columns` are all those of the corpus. A row that lacks one has None for it."""
        self.function, self._columns = function, columns

    def answer(self, conversations: Sequence[Example], seed: int) -> list[Turn | InputError]:
        seeds = np.random.SeedSequence(seed).generate_state(len(conversations)).tolist()
        calls = [
            {
                "messages": [message.as_dict() for message in each.messages],
                "seed": own_seed,
                "columns": {name: each.columns.get(name) for name in self._columns},
            }
            for each, own_seed in zip(conversations, seeds, strict=True)
        ]
        turns: dict[int, Turn | InputError] = {}
        pending = list(range(len(calls)))
        for attempt in range(1, ATTEMPTS + 1):
            try:
                results = self.function.call("call_partner", [calls[index] for index in pending])
            except InputError as error:  # It timed out, or its process ended.
                if attempt == ATTEMPTS:
                    raise InputError(f"{error}, {ATTEMPTS} times in a row") from None
                log.info("%s; trying again", error)
                continue
            for index, result in zip(pending, results, strict=True):
                try:
                    turns[index] = _parse_turn(result)
                except InputError as error:
                    message = f"{self.function.label} {error}, {attempt} times in a row"
                    turns[index] = InputError(message)
            pending = [index for index in pending if isinstance(turns[index], InputError)]
            if not pending:
                break
        return [turns[index] for index in range(len(calls))]


def raise_if_broken(errors: Sequence[InputError], batch_size: int, group_size: int = 1) -> None:
    """Raise the first of a partner's `errors` if `batch_size` conversations have too many.

    A group shares its opening, so one refused opening accounts for `group_size` errors.
    """
    service_errors = [error for error in errors if isinstance(error, ServiceError)]
    if len(errors) == batch_size and service_errors:
        raise service_errors[0]
    if len(errors) > max(get_max_failure_count(batch_size), group_size):
        raise errors[0]


def _parse_turn(result: Mapping[str, Any]) -> Turn:
    """Return the turn in a `result` of `call_partner`, or raise `InputError` with the reason."""
    if "error" in result:
        raise InputError(f"raised {printable(result['error'])}")
    value = result["value"]  # A `Turn` arrives as its fields.
    fields = value["turn"] if isinstance(value, dict) and "turn" in value else {"text": value}
    with suppress(TypeError, ValueError, AttributeError, OverflowError):
        turn = Turn(**fields)
        numbers = [float(number) for number in (turn.reward, *turn.notes.values())]
        try:
            is_text = isinstance(turn.text, str) and as_text(turn.text).strip()
        except InputError as error:
            raise InputError(f"returned invalid text: {error}") from None
        is_ending = turn.text is None or (turn.done and turn.text == "")
        if (is_text or is_ending) and all(map(_is_finite, numbers)):
            notes = dict(zip(turn.notes, numbers[1:], strict=True))
            return Turn(turn.text or None, numbers[0], bool(turn.done), notes)
    displayed = " ".join(reprlib.repr(value).split())
    raise InputError(
        f"returned {displayed}, and not text, None or a raydialog.Turn with finite numbers"
    )


def _is_finite(number: float) -> bool:
    return math.isfinite(number) and abs(number) <= float(np.finfo(np.float32).max)
