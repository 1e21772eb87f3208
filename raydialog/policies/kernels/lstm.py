"""An LSTM's passes over time. Gates are in torch's order: input, forget, new, output.

`words[position, row]` names a row of `table`, which has that input's share of the gates, or is -1
for padding. At each position the real rows come first. `hidden` and `cells` have one more position
than `words`: the first state. `gates` has a row for each real token.
"""

import numpy as np

from raydialog.policies.kernels.arithmetic import (
    F,
    add_scaled,
    copy,
    inlined,
    kernel,
    sigmoid,
    tanh,
)
from raydialog.policies.kernels.matmul import add_product


@kernel
def forward(
    table: np.ndarray,
    weight_transposed: np.ndarray,
    words: np.ndarray,
    gates: np.ndarray,
    hidden: np.ndarray,
    cells: np.ndarray,
) -> None:
    """Fills `gates` with their activations, and the states after the first."""
    start = 0
    for step in range(len(words)):
        live = int(np.count_nonzero(words[step] >= 0))
        now = gates[start : start + live]
        for row in range(live):
            copy(now[row], table[words[step, row]])
        add_product(now, hidden[step, :live], weight_transposed)
        for row in range(live):
            _cell(now[row], cells[step, row], cells[step + 1, row], hidden[step + 1, row])
        start += live


@kernel
def backward(
    grad_table: np.ndarray,
    weight: np.ndarray,
    words: np.ndarray,
    gates: np.ndarray,
    grad_hidden: np.ndarray,
    cells: np.ndarray,
    grad_cell: np.ndarray,
) -> None:
    """Replaces `gates` with their gradients before activation, adds to `grad_table` and
    `grad_hidden`, and takes `grad_cell` from the last cell's gradient to the first's."""
    stop, squashed = len(gates), np.empty(grad_cell.shape[1], F)
    for step in range(len(words) - 1, -1, -1):
        live = int(np.count_nonzero(words[step] >= 0))
        now = gates[stop - live : stop]
        for row in range(live):
            before, after = cells[step, row], cells[step + 1, row]
            _cell_back(
                now[row], before, after, grad_hidden[step + 1, row], grad_cell[row], squashed
            )
            add_scaled(grad_table[words[step, row]], F(1), now[row])
        add_product(grad_hidden[step, :live], now, weight)
        stop -= live


@kernel
def advance(gates: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One step's hidden states and cells, from its whole gates before activation."""
    hidden, after = np.empty_like(before), np.empty_like(before)
    for row in range(len(gates)):
        _cell(gates[row], before[row], after[row], hidden[row])
    return hidden, after


@inlined
def _four(gates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    width = len(gates) // 4
    return gates[:width], gates[width : 2 * width], gates[2 * width : 3 * width], gates[3 * width :]


@inlined
def _cell(gates: np.ndarray, before: np.ndarray, after: np.ndarray, hidden: np.ndarray) -> None:
    enter, keep, new, show = _four(gates)
    for gate in (enter, keep, show):
        for unit in range(len(gate)):
            gate[unit] = sigmoid(gate[unit])
    for unit in range(len(new)):
        new[unit] = tanh(new[unit])
    for unit in range(len(new)):
        after[unit] = keep[unit] * before[unit] + enter[unit] * new[unit]
    for unit in range(len(new)):
        hidden[unit] = show[unit] * tanh(after[unit])


@inlined
def _cell_back(
    gates: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    grad_hidden: np.ndarray,
    grad_cell: np.ndarray,
    squashed: np.ndarray,
) -> None:
    """One cell's backward step, in several loops, as a single one would not be vectorised."""
    enter, keep, new, show = _four(gates)
    for unit in range(len(new)):
        squashed[unit] = tanh(after[unit])
    for unit in range(len(new)):
        o, t = show[unit], squashed[unit]
        grad_cell[unit] += grad_hidden[unit] * o * (F(1) - t * t)
        show[unit] = grad_hidden[unit] * t * o * (F(1) - o)
    for unit in range(len(new)):
        i, g, grad = enter[unit], new[unit], grad_cell[unit]
        enter[unit], new[unit] = grad * g * i * (F(1) - i), grad * i * (F(1) - g * g)
    for unit in range(len(new)):
        f, grad = keep[unit], grad_cell[unit]
        keep[unit], grad_cell[unit] = grad * before[unit] * f * (F(1) - f), grad * f
