"""Adam, on the part of the weights that a learner holds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from raydialog.errors import DivergedError

AllReduce = Callable[[Tensor], Tensor]
"""Adds up a tensor over all the learners, in place."""


@dataclass(frozen=True)
class Vector:
    """What one learner holds of a vector that is laid out as `flatten_weights`: all, or shards."""

    length: int
    starts: Sequence[int]
    parts: list[Tensor]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Vector":
        return cls(len(tensor), [0], [tensor])

    @property
    def is_whole(self) -> bool:
        return sum(map(len, self.parts)) == self.length

    def zeros(self) -> "Vector":
        return replace(self, parts=[torch.zeros_like(part) for part in self.parts])

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> np.ndarray:
        """A copy on the host, with zeros for what other learners hold."""
        values = torch.zeros(span.stop - span.start)
        for held, within in self._overlaps(span):
            values[within] = held
        return values.numpy()

    def __setitem__(self, span: slice, values: np.ndarray) -> None:
        for held, within in self._overlaps(span):
            held.copy_(torch.tensor(values[within]))

    def _overlaps(self, span: slice) -> Iterator[tuple[Tensor, slice]]:
        for start, part in zip(self.starts, self.parts, strict=True):
            low, high = max(start, span.start), min(start + len(part), span.stop)
            if low < high:
                yield part[low - start : high - start], slice(low - span.start, high - span.start)


class Optimiser:
    """torch's Adam, behind a check and a limit on the gradient's norm."""

    def __init__(self, weights: Vector, max_norm: float | None, all_reduce: AllReduce) -> None:
        self._weights, self._max_norm, self._all_reduce = weights, max_norm, all_reduce
        self._adam = torch.optim.Adam(weights.parts, fused=True)
        # Made now and not at Adam's first step, so that a checkpoint can be copied into them.
        mean, square = weights.zeros(), weights.zeros()
        self.steps = weights.parts[0].new_zeros(len(weights.parts))
        """How many steps each part has had, which is the same for all."""
        for part, *state in zip(weights.parts, mean.parts, square.parts, self.steps, strict=True):
            self._adam.state[part] = dict(
                zip(("exp_avg", "exp_avg_sq", "step"), state, strict=True)
            )
        self.vectors = {"weights": weights, "mean": mean, "square": square}

    def step(self, gradients: Sequence[Tensor], learning_rate: float) -> float:
        """Update the weights and set the gradients to zero. Gives their norm before clipping."""
        # In pieces: one float32 sum loses the small squares, and CUDA's stops at 2^31 of them.
        size = 1 << (20 if gradients[0].is_cpu else 26)
        pieces = (piece for gradient in gradients for piece in gradient.split(size))
        squares = torch.stack([piece.dot(piece) for piece in pieces]).double().sum()
        norm = math.sqrt(squares if self._weights.is_whole else self._all_reduce(squares))
        if not math.isfinite(norm):
            raise DivergedError
        for part, gradient in zip(self._weights.parts, gradients, strict=True):
            if self._max_norm and norm > self._max_norm:
                gradient *= self._max_norm / norm
            part.grad = gradient
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        for gradient in gradients:
            gradient.zero_()
        return norm
