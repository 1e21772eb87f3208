"""A GRU over unpadded sequences whose inputs have already been projected.

torch's own GRU has no fused CPU kernel: it records a dozen operations a step for autograd, and
multiplies each step's weight gradient separately. This one has a backward pass of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from raydialog.policies.recurrent.layers import Linear, add_product, product
from raydialog.sequences import Integers, positions_within


class Gru(nn.Module):
    """torch.nn.GRU's equations, with gates in its order: reset, update, new."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.input = Linear(inputs, 3 * width)
        self.hidden = Linear(width, 3 * width)

    def stepper(self) -> Callable[[Tensor, Tensor], Tensor]:
        """From `self.input`'s gates and a state to the next state, without a gradient."""
        recurrent = self.hidden.frozen()
        return lambda gates, hidden: _cell(gates, recurrent(hidden), hidden)[0]

    def run(
        self, gates: Float[Tensor, "token 3*width"], lengths: Integers, first: Tensor | None = None
    ) -> Float[Tensor, "token width"]:
        """The state after each token, for sequences of these lengths that follow one another."""
        layout = _ByStep.of(lengths, gates.device)
        return self._run(gates, layout, first).index_select(0, layout.places)

    def last(self, gates: Tensor, lengths: Integers) -> Float[Tensor, "sequence width"]:
        layout = _ByStep.of(lengths, gates.device)
        ends = torch.from_numpy(np.cumsum(lengths) - 1).to(gates.device)
        return self._run(gates, layout, None).index_select(0, layout.places[ends])

    def _run(self, gates: Tensor, layout: "_ByStep", first: Tensor | None) -> Tensor:
        if first is None:
            first = gates.new_zeros(len(layout.order), self.hidden.in_features)
        gates, first = gates.index_select(0, layout.tokens), first.index_select(0, layout.order)
        return _Recurrence.apply(gates, first, self.hidden.weight, self.hidden.bias, layout.sizes)


@dataclass(frozen=True)
class _ByStep:
    """Every sequence's first token, longest sequence first, then every second token, and so on."""

    order: Tensor
    sizes: list[int]
    tokens: Tensor
    places: Tensor

    @classmethod
    def of(cls, lengths: Integers, device: torch.device) -> "_ByStep":
        order, positions = np.argsort(-lengths, kind="stable"), positions_within(lengths)
        sizes = np.bincount(positions)
        places = (np.cumsum(sizes) - sizes)[positions] + np.repeat(np.argsort(order), lengths)
        arrays = order, np.argsort(places), places
        order_there, tokens, places_there = (torch.from_numpy(a).to(device) for a in arrays)
        return cls(order_there, sizes.tolist(), tokens, places_there)


def _cell(gates: Tensor, recurrent: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The next state, and the candidate in it. Leaves the two gates at the start of `recurrent`."""
    width = hidden.shape[1]
    recurrent[:, : 2 * width].add_(gates[:, : 2 * width]).sigmoid_()
    reset, update, carried = recurrent.split(width, dim=1)
    new = torch.addcmul(gates[:, 2 * width :], reset, carried).tanh_()
    return torch.lerp(new, hidden, update), new


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, gates: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]
    ) -> Tensor:
        recurrent, transposed = bias.repeat(len(gates), 1), weight.T.contiguous()
        before, after, candidates = [], [], []
        for step, out in zip(gates.split(sizes), recurrent.split(sizes), strict=True):
            before.append(hidden[: len(step)])
            hidden, new = _cell(step, add_product(out, before[-1], transposed), before[-1])
            after.append(hidden)
            candidates.append(new)
        context.save_for_backward(weight)
        context.steps = sizes, recurrent, before, candidates
        return torch.cat(after)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), (sizes, recurrent, before, new) = context.saved_tensors, context.steps
        before, new = torch.cat(before), torch.cat(new)
        reset, update, carried = recurrent.chunk(3, dim=1)
        # How each state moves with its recurrent terms is known for all steps at once, which
        # leaves three operations in the loop.
        grad_new = (1 - update) * (1 - new * new)
        grad_carried = grad_new * reset
        grad_reset = grad_carried * carried * (1 - reset)
        grad_update = (before - new) * update * (1 - update)
        grad_recurrent = torch.stack([grad_reset, grad_update, grad_carried], dim=1)

        gradient, grad_first = (
            gradient.clone(memory_format=torch.contiguous_format),
            before.new_zeros(sizes[0], before.shape[1]),
        )
        grad_states = gradient.split(sizes)
        steps = zip(
            [grad_first, *grad_states], grad_states, grad_recurrent.split(sizes),
            update.split(sizes), strict=False,
        )  # fmt: skip
        for earlier, grad_state, terms, kept in reversed(list(steps)):
            terms = terms.mul_(grad_state[:, None]).flatten(1)
            add_product(earlier[: len(terms)].addcmul_(grad_state, kept), terms, weight)
        grad_recurrent = grad_recurrent.flatten(1)
        grad_gates = torch.cat(
            [grad_recurrent[:, : 2 * before.shape[1]], grad_new * gradient], dim=1
        )
        return (
            grad_gates,
            grad_first,
            product(grad_recurrent.T, before),
            grad_recurrent.sum(dim=0),
            None,
        )
