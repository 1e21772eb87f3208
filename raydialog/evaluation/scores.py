"""Means of scores where some responses have none, because the reward returned None or failed.

An unscored response counts as the lowest observed score. Leaving it out would let a model raise
its mean by making its worst responses unscorable.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from raydialog.evaluation.metrics import MINIMUM, SECOND_OPINIONS, UNSCORED

ScoreArray = Float[np.ndarray, " response"]
"""NaN marks a response without a score."""


def is_score_metric(name: str) -> bool:
    """Return whether `name` is the column of a reward, a part, a check or a held-out partner."""
    return name in ("reward", "sampled_reward") or name.startswith(("reward/", *SECOND_OPINIONS))


def compute_known_mean(values: ScoreArray, weights: np.ndarray | None = None) -> float:
    """Return the weighted mean of the `values` that are not NaN, or NaN if there are none."""
    is_known = ~np.isnan(values)
    if not is_known.any():
        return math.nan
    known_weights = None if weights is None else weights[is_known]
    return float(np.average(values[is_known], weights=known_weights))


def summarise_scores(values_by_metric: Mapping[str, ScoreArray]) -> dict[str, float]:
    """Return each metric's mean, and each score metric's unscored fraction and minimum."""
    row = {}
    for name, values in values_by_metric.items():
        if not is_score_metric(name):
            row[name] = compute_known_mean(values)
            continue
        is_unscored, minimum = np.isnan(values), float(np.fmin.reduce(values))
        imputed = np.where(is_unscored, minimum, values)
        row[name] = float(imputed.mean())
        row |= {UNSCORED + name: float(is_unscored.mean()), MINIMUM + name: minimum}
        if name == "sampled_reward":
            row["sampled_reward_error"] = float(imputed.std() / math.sqrt(len(imputed)))
    return row


def apply_common_minimum(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return `rows` with every unscored response counted as the lowest score in any of them."""
    updated_rows = [dict(row) for row in rows]
    for column in {column for row in rows for column in row if column.startswith(MINIMUM)}:
        name = column.removeprefix(MINIMUM)
        measured_rows = [row for row in updated_rows if row.get(UNSCORED + name) is not None]
        minimum = float(np.fmin.reduce([row[column] for row in measured_rows], initial=math.nan))
        for row in measured_rows:
            if (unscored_fraction := row[UNSCORED + name]) == 1:
                row[name] = minimum
            else:
                row[name] += unscored_fraction * (minimum - row[column])
            row[column] = minimum
    return updated_rows


def has_unscored_training_samples(rows: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether a trial's `rows` show that its reward left any training sample unscored."""
    return any(row.get("scored") not in (None, 1) or row.get("failed_scores") for row in rows)


def lacks_score_statistics(columns: Mapping[str, Any]) -> bool:
    """Return whether a row or test table is from format 1 or 2, which hid unscored responses."""
    return "reward" in columns and columns.get(UNSCORED + "reward") is None
