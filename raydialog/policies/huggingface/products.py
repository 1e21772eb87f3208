"""Reusing the sampler's matrix products in the learner's forward pass.

Without a lag, the learner reads the tokens that the sampler has just read, with the same weights.
A token's products depend only on the tokens up to it, so they are kept under a hash of those.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from raydialog.policies import onednn

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From inputs, a weight and a bias to outputs, as torch's `linear`."""

_PASS = ContextVar[Callable[..., Tensor] | None]("pass", default=None)
_MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def hashed(tokens: Int[Tensor, "..."], positions: Int[Tensor, "..."]) -> Int[Tensor, "..."]:
    """64 bits for each token at its position. Their sum over a prefix is that prefix's hash."""
    bits = ((tokens + 1) << 32) + positions
    for mixer in _MIXERS:
        bits = (bits ^ (bits >> 31)) * mixer
    return bits ^ (bits >> 31)


def product(linear: Linear, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A layer's outputs, which are kept or reused if this is within `Products.reading`."""
    return (_PASS.get() or operator.call)(linear, inputs, weight, bias)


class Products:
    """Each linear layer's outputs for the tokens that were read. A policy's replicas share one."""

    def __init__(self) -> None:
        self.forget()

    def __deepcopy__(self, _: Any) -> "Products":
        return self

    def forget(self) -> None:
        self._room = self._used = 0
        self._rows: dict[int, int] = {}
        self._outputs: dict[int, Float[Tensor, "row out"]] = {}

    @contextmanager
    def keeping(self, room: int) -> Iterator[None]:
        """Keep the products of the first `room` tokens that are read within."""
        self.forget()
        self._room = room
        try:
            yield
        finally:
            self._room = 0

    @contextmanager
    def reading(self, prefixes: Int[Tensor, " token"]) -> Iterator[None]:
        """Around one forward pass. Only a pass that takes gradients reuses anything."""
        numbers, treat = count(), self._treatment(prefixes)

        def layer(linear: Linear, inputs: Tensor, *weights: Any) -> Tensor:
            # A layer such as an expert sees only some of the tokens.
            if not treat or inputs.shape[:-1] != (1, len(prefixes)):
                return linear(inputs, *weights)
            return treat(next(numbers), linear, inputs, *weights)

        token = _PASS.set(layer if treat else None)
        try:
            yield
        finally:
            _PASS.reset(token)

    def _treatment(self, prefixes: Int[Tensor, " token"]) -> Callable[..., Tensor] | None:
        if torch.is_grad_enabled() and self._rows:
            rows = torch.tensor([self._rows.get(each, -1) for each in prefixes.tolist()])
            missing = (rows < 0).nonzero()[:, 0]
            if len(missing) < len(rows):
                return partial(self._reuse, rows.clamp_min(0), missing)
        elif (stop := self._used + len(prefixes)) <= self._room:
            start, self._used = self._used, stop
            self._rows.update(zip(prefixes.tolist(), count(start)))
            return partial(self._keep, slice(start, stop))
        return None

    def _keep(self, rows: slice, number: int, linear: Linear, *operands: Any) -> Tensor:
        outputs = linear(*operands)
        if number not in self._outputs:
            self._outputs[number] = outputs.new_empty(self._room, outputs.shape[-1])
        self._outputs[number][rows] = outputs[0]
        return outputs

    def _reuse(
        self, rows: Tensor, missing: Tensor, number: int, linear: Linear, *operands: Any
    ) -> Tensor:
        def outputs(inputs: Tensor, *weights: Any) -> Tensor:
            found = self._outputs[number][None].index_select(1, rows)
            if len(missing):
                found[:, missing] = linear(inputs[:, missing], *weights)
            return found

        return _AsLinear.apply(outputs, *operands)


class _AsLinear(torch.autograd.Function):
    """Gives a linear layer's gradients to outputs that were had in some other way."""

    @staticmethod
    def forward(
        context: Any, outputs: Linear, inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return outputs(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), errors = context.saved_tensors, gradient[0]
        _, needs_inputs, needs_weight, needs_bias = context.needs_input_grad
        return (
            None,
            onednn.linear(gradient, weight.T, None) if needs_inputs else None,
            # Laid out as the weight is, which in GPT-2 is transposed.
            torch.mm(errors.T, inputs[0], out=torch.empty_like(weight)) if needs_weight else None,
            errors.sum(dim=0) if needs_bias else None,
        )
