"""The values and weights that the verdict reads from a model's table of test conversations."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from raydialog.evaluation.conversations import Columns
from raydialog.evaluation.metrics import SET_METRICS, UNSCORED
from raydialog.evaluation.scores import is_score_metric


class ScoreRange(NamedTuple):
    """The lowest and highest observed scores. Both are NaN if no response has a score."""

    low: float = math.nan
    high: float = math.nan


def get_conversation_weights(table: Columns, metric: str) -> Float[np.ndarray, " conversation"]:
    return np.asarray(table["tokens" if metric == "nll" else "pairs"], float)


def get_unit_weights(table: Columns, metric: str) -> Float[np.ndarray, " unit"]:
    """Return the weight of each independent unit: a conversation, or a jackknife block."""
    if metric in SET_METRICS:
        return np.ones(len(np.unique(table["block"])))
    return get_conversation_weights(table, metric)


def get_unscored_fractions(table: Columns, metric: str) -> Float[np.ndarray, " conversation"]:
    return np.where(np.isnan(table[metric]), 1.0, table.get(UNSCORED + metric, 0.0))


def get_unit_values(table: Columns, metric: str, floor: float) -> Float[np.ndarray, " unit"]:
    """Return each unit's value of `metric`, with `floor` as the score of unscored responses."""
    values = np.asarray(table[metric], float)
    if metric in SET_METRICS:
        return values[np.unique(table["block"], return_index=True)[1]]
    if not is_score_metric(metric):
        return values
    unscored = get_unscored_fractions(table, metric)
    return np.where(unscored == 1, floor, values + unscored * (floor - values))
