"""What a reward is, and the weighted sum of rewards that a trial is scored with."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from raydialog.data.example import Example
from raydialog.errors import InputError, ServiceError
from raydialog.rewards.failures import ScoreResult, get_max_failure_count, score_with_retries
from raydialog.sequences import Sequences

Contexts = Sequence[Sequence[str]]
"""For each example, the text of its messages."""
TOKENS = "completion_ids"
_CALL_CHARACTERS = 64_000_000
"""The most text in all the contexts of one call. Those of a long dialogue repeat its turns."""


@dataclass(frozen=True)
class PartlyTrusted:
    """What a reward returns when it can tell which of its own scores to doubt."""

    values: Float[np.ndarray, " response"]
    trusted: Bool[np.ndarray, " response"]


class Reward(Protocol):
    """Scores each response as a reply to its example. Higher is better.

    It sees text, whatever the policy's tokens. A score must not depend on the others in the call.
    A score of None says that the reward doesn't apply to that response, and an `InputError` in a
    score's place that it failed on that one alone.
    """

    def __call__(
        self, examples: Sequence[Example], responses: Sequence[str]
    ) -> ArrayLike | Sequence[float | InputError | None] | PartlyTrusted: ...


@dataclass(frozen=True)
class Scores:
    """Each response's score from each part of a reward."""

    parts: Float[np.ndarray, "response part"]
    """The float64 scores, multiplied by their parts' weights; 0 where `applies` is false."""
    applies: Bool[np.ndarray, "response part"]
    trusted: Bool[np.ndarray, " response"]
    """False where the example should get the MLE objective instead."""
    failed: Bool[np.ndarray, " response"]
    """True where a part failed to give its score, in which case none of the others counts."""
    penalised: Bool[np.ndarray, " response"] = field(default_factory=lambda: np.zeros(0, bool))
    """True where the response itself made a part with `on_error=minimum` fail."""

    @property
    def total(self) -> Float[np.ndarray, " response"]:
        return self.parts.sum(axis=1)

    @property
    def scored(self) -> Bool[np.ndarray, " response"]:
        return np.asarray(self.applies.any(axis=1))


@dataclass(frozen=True)
class WeightedRewards:
    """A weighted sum of named rewards, which can be pickled. A single reward is a sum of one."""

    names: tuple[str, ...]
    weights: tuple[float, ...]
    rewards: tuple[Reward, ...]
    fingerprint: str = ""
    """Stops matching when the files or functions behind the rewards change."""
    columns: frozenset[str] | None = None
    """The columns that its functions name as parameters, or None if none is given any."""
    whole: frozenset[int] = frozenset()
    """The parts that score a conversation as a whole. The others score each of its replies."""
    skipped_on_error: frozenset[str] = frozenset()
    """The names of the parts that have `on_error=skip`."""

    def score(
        self,
        examples: Sequence[Example],
        responses: Sequence[str],
        tokens: Sequences | None = None,
        most_missing: float | None = None,
    ) -> Scores:
        """Score the responses. Their `tokens` reach a function as the column `completion_ids`.

        A part's error is raised if it fails on more than the fraction `most_missing` of a call;
        by default, on more than `get_max_failure_count` responses or on all of them.
        """
        if self.columns is not None and tokens is not None:
            pairs = zip(examples, tokens, strict=True)
            examples = [replace(e, columns={**e.columns, TOKENS: ids}) for e, ids in pairs]
        parts = np.zeros((len(responses), len(self.names)))
        trusted, failed = np.ones(len(responses), bool), np.zeros(len(responses), bool)
        penalised = failed.copy()
        for call, part in product(_calls(examples), range(len(self.rewards))):
            response_count = call.stop - call.start
            if most_missing is None:
                max_failure_count = min(get_max_failure_count(response_count), response_count - 1)
            else:
                max_failure_count = math.floor(most_missing * response_count)
            score_slice = partial(self._score_slice, part, examples[call], responses[call])
            result = score_with_retries(score_slice, response_count, max_failure_count)
            parts[call, part] = self.weights[part] * result.values
            trusted[call] &= result.trusted
            failed[call][list(result.errors)] = True
            if self.names[part] not in self.skipped_on_error:
                for index, error in result.errors.items():
                    penalised[call.start + index] |= not isinstance(error, ServiceError)
        applies = ~np.isnan(parts) & ~failed[:, None]
        return Scores(np.where(applies, parts, 0.0), applies, trusted, failed, penalised)

    def _score_slice(
        self, part: int, examples: Sequence[Example], responses: Sequence[str], some: slice
    ) -> ScoreResult:
        values: Any = self.rewards[part](examples[some], responses[some])
        trusted, errors = np.ones(some.stop - some.start, bool), {}
        if isinstance(values, PartlyTrusted):
            values, trusted = values.values, values.trusted
        elif isinstance(values, list):
            errors = {n: value for n, value in enumerate(values) if isinstance(value, InputError)}
            values = [None if n in errors else value for n, value in enumerate(values)]
        return ScoreResult(checked(self.names[part], values, responses[some]), trusted, errors)

    def only(self, parts: Sequence[int]) -> "WeightedRewards":
        """The sum of these parts alone."""
        return WeightedRewards(
            tuple(self.names[part] for part in parts),
            tuple(self.weights[part] for part in parts),
            tuple(self.rewards[part] for part in parts),
            columns=self.columns,
            skipped_on_error=self.skipped_on_error,
        )


def references_of(examples: Sequence[Example]) -> list[str]:
    return [example.reference or "" for example in examples]


def _calls(examples: Sequence[Example]) -> list[slice]:
    """Cut the examples into stretches that fit in memory. An ordinary batch is one stretch."""
    unique = {id(each.messages): each.messages for each in examples}  # A group shares its own.
    sizes = {key: sum(64 + len(turn.content) for turn in said) for key, said in unique.items()}
    calls = np.cumsum([sizes[id(each.messages)] for each in examples]) // _CALL_CHARACTERS
    starts = np.unique(calls, return_index=True)[1].tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(examples)])]


def _convert_integer(value: Any) -> Any:
    """Return an integer `value` as a float, since NumPy has no numeric type beyond 64 bits."""
    if not isinstance(value, int):
        return value
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def checked(name: str, returned: Any, responses: Sequence[str]) -> np.ndarray:
    """Make sure that a reward gave a finite number for each response, or None, here NaN."""
    # A tensor that needs a gradient, or is in bf16 or on a GPU, has no NumPy view.
    plain = returned.tolist() if hasattr(returned, "detach") else returned
    missing = []
    if isinstance(plain, list):
        missing = [place for place, value in enumerate(plain) if value is None]
        plain = [0 if value is None else _convert_integer(value) for value in plain]
    try:
        values = np.asarray(plain)
    except ValueError, TypeError, RuntimeError:
        values = np.asarray(None)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        shown = " ".join(reprlib.repr(returned).split())
        raise InputError(f"reward {name} returned {shown}, not one number for each response")
    if len(values) != len(responses):
        raise InputError(
            f"reward {name} returned {len(values)} scores for {len(responses)} responses"
        )
    values = values.astype(np.float64)
    for bad in np.flatnonzero(~(np.abs(values) <= np.finfo(np.float32).max)).tolist():
        raise InputError(
            f"reward {name} returned {values[bad]} for the response {responses[bad][:80]!r}"
        )
    values[missing] = np.nan
    return values
