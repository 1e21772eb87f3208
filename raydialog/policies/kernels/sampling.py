"""Softmax, drawing and ranking, over a vocabulary."""

import numpy as np

from raydialog.policies.kernels.arithmetic import (
    F,
    exp,
    from_bits,
    inlined,
    kernel,
    largest,
    to_bits,
)

_BLOCK = 128


@kernel
def softmax(logits: np.ndarray) -> None:
    """Replace each row with its softmax."""
    for index in range(len(logits)):
        softmax_row(logits[index])


@inlined
def softmax_row(row: np.ndarray) -> None:
    top, total = largest(row), F(0)
    for token in range(len(row)):
        row[token] = exp(row[token] - top)
        total += row[token]
    scale = F(1) / total
    for token in range(len(row)):
        row[token] *= scale


@kernel
def bf16_softmax(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """As `softmax`, for bf16 held as int16. Gives the targets' entries before they are rounded."""
    chosen, row = np.empty(len(logits), F), np.empty(logits.shape[1], F)
    for index in range(len(logits)):
        bits = logits[index]
        for token in range(len(row)):
            row[token] = from_bits(np.int32(np.int32(bits[token]) << np.int32(16)))
        chosen[index] = rounded_softmax(bits, row, targets[index])
    return chosen


@inlined
def rounded_softmax(out: np.ndarray, row: np.ndarray, target: int) -> F:
    """Put the row's softmax into `out` as bf16, and give the target's entry as it was."""
    softmax_row(row)
    for token in range(len(row)):
        out[token] = (to_bits(row[token]) + 0x8000) >> 16
    return row[target]


@kernel
def draw(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """For each row, the token at which the cumulative sum passes its uniform number."""
    tokens = np.zeros(len(probabilities), np.int64)
    for index in range(len(probabilities)):
        row, left, start = probabilities[index], np.float64(uniform[index]), 0
        while start + _BLOCK < len(row):  # Whole blocks are summed a vector at a time.
            block, total = row[start : start + _BLOCK], F(0)
            for token in range(_BLOCK):
                total += block[token]
            if total > left:
                break
            left, start = left - total, start + _BLOCK
        token = start
        while token < len(row) - 1 and row[token] <= left:
            left, token = left - row[token], token + 1
        while token and not row[token]:  # Rounding can run past the last possible token.
            token -= 1
        tokens[index] = token
    return tokens


@kernel
def likeliest(logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `count` highest log-probabilities, highest first, and their tokens."""
    best = np.full((len(logits), count), -np.inf, F)
    tokens = np.zeros(best.shape, np.int64)
    for index in range(len(logits)):
        row, top, found = logits[index], best[index], tokens[index]
        for start in range(0, len(row), _BLOCK):
            block, least, any_higher = row[start : start + _BLOCK], top[-1], False
            for token in range(len(block)):  # Most blocks have none, and this loop vectorises.
                any_higher |= block[token] > least
            for token in range(len(block) if any_higher else 0):
                _insert(top, found, block[token], start + token)
        highest, total = top[0], F(0)
        for token in range(len(row)):
            total += exp(row[token] - highest)
        top -= highest + np.log(total)
    return best, tokens


@inlined
def _insert(values: np.ndarray, tokens: np.ndarray, value: F, token: int) -> None:
    """Insert a value into a falling list, whose last drops out."""
    place = len(values) - 1
    if value > values[place]:
        while place and value > values[place - 1]:
            values[place], tokens[place] = values[place - 1], tokens[place - 1]
            place -= 1
        values[place], tokens[place] = value, token
