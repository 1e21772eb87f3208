"""The linear and embedding layers of the recurrent policies and the critic.

On a CPU with AVX-512, their matrix products run in the kernels, each on the thread that calls it.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from raydialog.policies import kernels, onednn
from raydialog.policies.kernels import matmul as kernel
from raydialog.policies.output import Layer
from raydialog.sequences import Sequences


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """total += left @ right, without a gradient."""
    if not _in_kernel(left):
        return total.addmm_(left, right)
    kernel.accumulate(total.numpy(), left.numpy(), right.contiguous().numpy())
    return total


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, without a gradient."""
    shape = len(left), right.shape[1]
    total = left.new_zeros(shape) if bias is None else left.new_empty(shape).copy_(bias)
    return add_product(total, left, right)


def linear(
    inputs: Float[Tensor, "row in"], weight: Float[Tensor, "out in"], bias: Tensor | None
) -> Float[Tensor, "row out"]:
    return (_Linear.apply if _in_kernel(inputs) else nn.functional.linear)(inputs, weight, bias)


def frozen(weight: Float[Tensor, "out in"], bias: Tensor | None) -> Layer:
    """`linear` for many calls on a few rows, without a gradient."""
    if not _in_kernel(weight):
        return onednn.frozen(weight, bias)
    return partial(product, right=weight.T.contiguous(), bias=bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def frozen(self) -> Layer:
        return frozen(self.weight, self.bias)


def _in_kernel(values: Tensor) -> bool:
    return kernel.BEATS_LIBRARY and kernels.serve(values) and values.dtype == torch.float32


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return product(inputs, weight.T, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        grad_bias = gradient.sum(dim=0) if context.needs_input_grad[2] else None
        return product(gradient, weight), product(gradient.T, inputs), grad_bias


def embed(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
    # On a CPU, a dense gradient would cost a pass over the whole table for every call.
    return nn.functional.embedding(tokens, embedding.weight, sparse=tokens.is_cpu)


def decoder_inputs(responses: Sequences, start: int) -> Sequences:
    """For each token, the one before it."""
    tokens = np.roll(responses.tokens, 1)
    tokens[responses.starts] = start
    return Sequences(tokens, responses.lengths)
