"""A user's function as a reward, which is called as TRL does it, or with three lists."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from raydialog.data.example import Example, Message
from raydialog.errors import InputError
from raydialog.fingerprints import FunctionSnapshot
from raydialog.rewards.function.host import HOOKS
from raydialog.rewards.reward import TOKENS, checked

Parameters = dict[str, Any] | None
"""What `host.parameters_of` says of a function."""


class UserFunction(Protocol):
    """A user's function, in a process of its own or in ours. It can be pickled."""

    label: str
    """What messages call it, such as "reward mine.py:polite"."""

    def call(self, how: str, arguments: Any = None) -> Any:
        """Pass the function and the arguments to the function of `host.py` that `how` names."""

    def take_snapshot(self) -> FunctionSnapshot:
        """Hash its code and the values that it reads. Call it after the probes."""

    def state(self) -> Mapping[str, str]:
        """Return the argument for `fingerprint`. Call it before the probes."""

    def fingerprint(self, before: Mapping[str, str]) -> str:
        """Return the hash that sweep formats 1 and 2 stored, given the `state` from `before`."""


class UserReward:
    """A `Reward` made of the user's function."""

    def __init__(self, function: UserFunction, columns: Sequence[str]) -> None:
        """`columns` are all those of the corpus. A row that lacks one has None for it."""
        self.function, self._columns = function, columns
        self.name = function.label.removeprefix("reward ")

    @cached_property
    def parameters(self) -> Parameters:
        return self.function.call("parameters_of")

    def __call__(self, examples: Sequence[Example], responses: Sequence[str]) -> list[float | None]:
        arguments: Any
        if parameters := self.parameters:
            arguments = self._keywords(parameters, examples, responses)
        else:
            contexts, references = [e.context for e in examples], [e.reference for e in examples]
            arguments = [contexts, references, list(responses)]
        values = checked(self.name, self.function.call("call_reward", arguments), responses)
        missing = np.isnan(values)
        if missing.any() and not parameters:
            raise InputError(
                f"reward {self.name} returned None for the response "
                f"{responses[int(missing.argmax())][:80]!r}, not one number for each response"
            )
        return [None if gap else value for gap, value in zip(missing, values.tolist(), strict=True)]

    def _keywords(
        self, parameters: dict[str, Any], examples: Sequence[Example], responses: Sequence[str]
    ) -> dict[str, Any]:
        """TRL's arguments. Prompts and completions are strings if the row's prompt was one."""
        offered: dict[str, Any] = {
            name: [each.columns.get(name) for each in examples] for name in (*self._columns, TOKENS)
        }
        offered |= dict.fromkeys(HOOKS)
        offered.setdefault("tools", [each.tools for each in examples])
        offered["prompts"] = [
            each.messages[-1].content if each.is_text else [m.as_dict() for m in each.messages]
            for each in examples
        ]
        offered["completions"] = [
            text
            if each.is_text
            else [m.as_dict() for m in each.later or [Message("assistant", text)]]
            for each, text in zip(examples, responses, strict=True)
        ]
        for name in parameters["required"]:
            if name not in offered:
                has = ", ".join(self._columns) or "none"
                raise InputError(
                    f"reward {self.name} needs {name!r}, which is no column of the data "
                    f"(its other columns: {has:.200})"
                )
        wanted = offered if parameters["takes_any"] else parameters["names"]
        return {name: value for name, value in offered.items() if name in wanted}
