"""A model's scores on each held-out conversation, which are what a verdict is tested on."""

from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np
from jaxtyping import Float

from raydialog.evaluation.metrics import (
    MAXIMUM,
    MINIMUM,
    SCORE_STATISTICS,
    SET_METRICS,
    UNSCORED,
    Bigram,
    Counts,
    Words,
    response_metrics,
)
from raydialog.evaluation.scores import ScoreArray, compute_known_mean, is_score_metric
from raydialog.sequences import Integers

Columns = Mapping[str, np.ndarray]
"""A row for each conversation: its `conversation`, `block`, `pairs`, `tokens` and metrics."""

KEYS = ("conversation", "block", "pairs", "tokens")
BLOCKS = 20


def by_conversation(
    conversations: Integers,
    tokens: Integers,
    scores: Mapping[str, ScoreArray],
    responses: Sequence[Words],
    references: Sequence[Words],
    seen_bigrams: Set[Bigram],
    opening_indices: Integers | None = None,
) -> Columns:
    """Turn each pair's scores and texts into a row for each conversation. `nll` is a sum.

    A metric of a whole set, such as distinct-2, has no value for one conversation, so the row has
    the jackknife pseudo-value of the conversation's block. With a partner, `scores` other than
    `nll` have one value for each pair in `opening_indices`, and the column `pairs` counts those.
    """
    ids, rows = np.unique(conversations, return_inverse=True)
    scored_rows = rows if opening_indices is None else rows[opening_indices]
    token_counts, blocks = np.bincount(rows, tokens).astype(int), np.arange(len(ids)) % BLOCKS
    table = dict(zip(KEYS, (ids, blocks, np.bincount(scored_rows), token_counts), strict=True))
    for name, values in scores.items():
        if name == "nll":
            table[name] = np.bincount(rows, values) / token_counts
        else:
            table |= _aggregate_by_row(name, values, scored_rows)
    for name, per_response in response_metrics(responses, references).items():
        table |= _aggregate_by_row(name, np.array(per_response, float), rows)
    pseudo_values = _jackknife(blocks[rows], responses, references, seen_bigrams)
    return table | {name: values[blocks] for name, values in pseudo_values.items()}


def _aggregate_by_row(name: str, values: ScoreArray, rows: Integers) -> dict[str, np.ndarray]:
    """Return each row's mean of the `values` that are not NaN, with a score metric's statistics."""
    known_counts = np.bincount(rows, ~np.isnan(values))
    sums = np.bincount(rows, np.nan_to_num(values))
    columns = {name: sums / np.where(known_counts, known_counts, np.nan)}
    if is_score_metric(name):
        columns[UNSCORED + name] = 1 - known_counts / np.bincount(rows)
        for prefix, reducer in ((MINIMUM, np.fmin), (MAXIMUM, np.fmax)):
            columns[prefix + name] = np.full(len(sums), np.nan)
            reducer.at(columns[prefix + name], rows, values)
    return columns


def _jackknife(
    blocks: Integers, responses: Sequence[Words], references: Sequence[Words], seen: Set[Bigram]
) -> dict[str, Float[np.ndarray, " block"]]:
    whole, without = Counts.of(responses, references), []
    for block in range(blocks.max() + 1):
        rows = np.flatnonzero(blocks == block).tolist()
        part = Counts.of([responses[row] for row in rows], [references[row] for row in rows])
        without.append((whole - part).metrics(seen))
    pseudo_values = {}
    for name, value in whole.metrics(seen).items():
        rest = np.array([metrics[name] for metrics in without])
        # Centred on the whole set's value. Distinct-n falls as a set grows, and the usual centre
        # would take that for a bias.
        pseudo_values[name] = value + (len(rest) - 1) * (rest.mean() - rest)
    return pseudo_values


def overall(table: Columns, peers: Iterable[Columns] = ()) -> dict[str, float]:
    """Return each metric over all the conversations, and each score metric's unscored fraction.

    An unscored response counts as the lowest score in `table` or in `peers`, the tables that it
    will be compared with.
    """
    tables, metrics = [table, *peers], {}
    for name, values in table.items():
        if name in KEYS or name.startswith(SCORE_STATISTICS):
            continue
        if name in SET_METRICS:
            metrics[name] = float(values[np.unique(table["block"], return_index=True)[1]].mean())
            continue
        weights = table["tokens" if name == "nll" else "pairs"]
        if (unscored := table.get(UNSCORED + name)) is not None:
            minimums = [other[MINIMUM + name] for other in tables if MINIMUM + name in other]
            minimum = np.fmin.reduce(np.concatenate(minimums))
            values = np.nan_to_num(values) * (1 - unscored) + minimum * unscored
            metrics[UNSCORED + name] = float(np.average(unscored, weights=weights))
        metrics[name] = compute_known_mean(values, weights)
    return metrics
