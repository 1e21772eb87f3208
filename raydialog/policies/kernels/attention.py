"""Dot-product attention. A query reads its context's memory where it lies, without padding."""

import numpy as np

from raydialog.policies.kernels.arithmetic import F, inlined, kernel
from raydialog.policies.kernels.matmul import add_product
from raydialog.policies.kernels.sampling import softmax_row


@kernel
def forward(
    queries: np.ndarray, contexts: np.ndarray, memory: np.ndarray, firsts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What each query attends to, and with what weights."""
    attended, weights = np.zeros_like(queries), np.empty((len(queries), memory.shape[1]), F)
    for index in range(len(queries)):
        keys = memory[contexts[index], firsts[contexts[index]] :]
        shares = weights[index, : len(keys)]
        _dots(shares, keys, queries[index])
        softmax_row(shares)
        add_product(attended[index : index + 1], shares.reshape(1, -1), keys)
    return attended, weights


@kernel
def backward(
    grad_attended: np.ndarray,
    weights: np.ndarray,
    queries: np.ndarray,
    contexts: np.ndarray,
    memory: np.ndarray,
    firsts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the queries and of the memory."""
    grad_queries, grad_memory = np.zeros_like(queries), np.zeros_like(memory)
    for index in range(len(queries)):
        context, query, grad_sum = contexts[index], queries[index], grad_attended[index]
        keys, grad_keys = (
            memory[context, firsts[context] :],
            grad_memory[context, firsts[context] :],
        )
        shares, grad_scores = weights[index, : len(keys)], np.empty(len(keys), F)
        _dots(grad_scores, keys, grad_sum)
        mean = _dot(shares, grad_scores)
        for token in range(len(keys)):
            grad_scores[token] = shares[token] * (grad_scores[token] - mean)
        add_product(grad_queries[index : index + 1], grad_scores.reshape(1, -1), keys)
        for token in range(len(keys)):
            grad_key, share, grad_score = grad_keys[token], shares[token], grad_scores[token]
            for j in range(len(grad_key)):
                grad_key[j] += share * grad_sum[j] + grad_score * query[j]
    return grad_queries, grad_memory


@inlined
def _dots(out: np.ndarray, rows: np.ndarray, vector: np.ndarray) -> None:
    for index in range(len(rows)):
        out[index] = _dot(rows[index], vector)


@inlined
def _dot(left: np.ndarray, right: np.ndarray) -> F:
    total = F(0)
    for j in range(len(left)):
        total += left[j] * right[j]
    return total
