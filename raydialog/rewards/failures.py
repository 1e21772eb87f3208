"""Scoring with a reward that may fail: retrying, and isolating the responses that it fails on."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from raydialog.cancellation import sleep_unless_cancelled
from raydialog.errors import InputError, ServiceError

log = logging.getLogger(__name__)

PAUSES = (0.2, 1.0)
"""The seconds before each retry of a whole call."""
MAX_FAILURE_FRACTION = 0.2
MIN_TOLERATED_FAILURES = 4
"""In a small batch, rare failures would often exceed `MAX_FAILURE_FRACTION` by chance."""
_SEARCH_TIMEOUT_SECONDS = 60
"""How long to bisect while no call succeeds. Each call may last as long as the reward's timeout."""
_MIN_FAILURES_FOR_TIMEOUT = 3
"""Until so many disjoint calls have failed, one or two responses may explain every failure."""


@dataclass(frozen=True)
class ScoreResult:
    """A reward's scores of some responses, with NaN where it gave none."""

    values: np.ndarray
    trusted: np.ndarray
    errors: dict[int, InputError]
    """The error of each response that the reward failed on, by index."""


def get_max_failure_count(batch_size: int) -> int:
    """Return how many of `batch_size` responses or conversations may fail before a trial stops."""
    return max(math.floor(MAX_FAILURE_FRACTION * batch_size), MIN_TOLERATED_FAILURES)


def score_with_retries(
    score: Callable[[slice], ScoreResult], response_count: int, max_failure_count: int
) -> ScoreResult:
    """Score `response_count` responses with `score`, which takes a slice and may raise.

    A call that fails on every attempt is bisected to isolate the responses that cause it. With
    more than `max_failure_count` of those, the reward is broken, and the first error is raised.
    """
    values, trusted = np.full(response_count, np.nan), np.ones(response_count, bool)
    errors: dict[range, InputError] = {}
    """Disjoint ranges, each with at least one response that fails."""
    has_succeeded = False

    def try_scoring(rows: range) -> bool:
        nonlocal has_succeeded
        errors.pop(rows, None)
        try:
            result = score(span := slice(rows.start, rows.stop))
        except ServiceError:  # No response is the cause.
            raise
        except InputError as error:
            errors[rows] = error
            return False
        values[span], trusted[span], has_succeeded = result.values, result.trusted, True
        errors.update({rows[index : index + 1]: error for index, error in result.errors.items()})
        return True

    def raise_if_broken(deadline: float = math.inf) -> None:
        is_hopeless = not has_succeeded and len(errors) >= _MIN_FAILURES_FOR_TIMEOUT
        if len(errors) > max_failure_count or (is_hopeless and time.monotonic() > deadline):
            raise errors[min(errors, key=lambda rows: rows.start)]

    all_rows, pauses = range(response_count), deque(PAUSES)
    while not (is_scored := try_scoring(all_rows)) and pauses:
        sleep_unless_cancelled(pauses.popleft())
    # Breadth first, so that a reward that works on most responses soon has a success.
    failing_ranges, isolated_ranges = deque([] if is_scored else [all_rows]), []
    deadline = time.monotonic() + _SEARCH_TIMEOUT_SECONDS
    while failing_ranges:
        raise_if_broken(deadline)
        if len(rows := failing_ranges.popleft()) == 1:
            isolated_ranges.append(rows)
            continue
        del errors[rows]
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        failing_ranges += [half for half in halves if not try_scoring(half)]
    # An outage that ended during the search must not be attributed to the responses tried first.
    for rows in isolated_ranges:
        try_scoring(rows)
    raise_if_broken()
    errors_by_index = {rows.start: error for rows, error in errors.items()}
    if errors:
        first_error = errors_by_index[min(errors_by_index)]
        log.info("No score for %d of %d responses: %s", len(errors), response_count, first_error)
    return ScoreResult(values, trusted, errors_by_index)
