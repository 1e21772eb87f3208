"""A small policy's output layer on a CPU, on the thread that calls it."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from raydialog.policies import kernels
from raydialog.policies.kernels import matmul
from raydialog.policies.output import OutputLayer
from raydialog.policies.recurrent import layers
from raydialog.policies.recurrent.layers import Layer


def small_output_layer(layer: nn.Linear, dtype: torch.dtype) -> OutputLayer:
    # torch's bf16 products can use Intel's matrix unit, which the kernels can't.
    has_matrix_unit = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
    if has_matrix_unit or not kernels.serve(layer.weight):
        return OutputLayer(layer, dtype)
    if dtype == torch.bfloat16:
        return Bf16OutputLayer(layer, dtype)
    return Float32OutputLayer(layer, dtype)


class Float32OutputLayer(OutputLayer):
    def weighted_rows(self, shares: Tensor, table: Tensor) -> Tensor:
        return layers.product(shares, table)

    def add_gradients(self, errors: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if not matmul.BEATS_LIBRARY:
            return super().add_gradients(errors, pairs)
        for total, inputs in pairs:
            _add_transposed(total.numpy(), errors.numpy(), inputs.contiguous().numpy())

    @cached_property
    def _frozen(self) -> Layer:
        return layers.frozen(self.weight, self.bias)

    def _untempered(self, features: Tensor) -> Tensor:
        return self._frozen(features)


class Bf16OutputLayer(OutputLayer):
    """Multiplies in bf16, but never rounds logits or sums of gradients to it."""

    bias: Tensor
    least_chunk = 256

    def weighted_rows(self, shares: Tensor, table: Tensor) -> Tensor:
        even = len(table) - len(table) % 2
        total = shares[:, even:].float() @ table[even:].float()
        left = _bits(shares)[:, :even].view(np.int32)
        matmul.accumulate(total.numpy(), left, _paired_rows(table[:even]))
        return total

    def add_gradients(self, errors: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
        paired = _paired_rows(errors)
        for total, inputs in pairs:
            _add_transposed(total.numpy(), paired, _paired_rows(inputs))

    @cached_property
    def _right(self) -> np.ndarray:
        return _paired_columns(self.weight).T.contiguous().numpy()

    def _untempered(self, features: Tensor) -> Tensor:
        logits = self.bias.new_empty(len(features), len(self.bias)).copy_(self.bias)
        matmul.accumulate(logits.numpy(), _paired_columns(features).numpy(), self._right)
        return logits

    def _softmax(
        self, features: Tensor, targets: Tensor, temperature: float, reshape: Layer | None
    ) -> tuple[Tensor, Tensor]:
        if reshape or temperature != 1:
            return super()._softmax(features, targets, temperature, reshape)
        left = _paired_columns(features.bfloat16()).numpy()
        bits, chosen = matmul.bf16_softmax(left, self._right, self.bias.numpy(), targets.numpy())
        return torch.from_numpy(bits).view(torch.bfloat16), torch.from_numpy(chosen)


def _add_transposed(total: np.ndarray, errors: np.ndarray, inputs: np.ndarray) -> None:
    if total.shape[1] == 1:  # A column would leave most of each tile empty.
        matmul.accumulate(total.T, inputs.T, errors)
    else:
        matmul.accumulate(total, errors.T, inputs)


def _bits(matrix: Tensor) -> np.ndarray:
    return matrix.contiguous().view(torch.int16).numpy()


def _paired_rows(matrix: Tensor) -> np.ndarray:
    return matmul.paired_rows(_bits(matrix))


def _paired_columns(matrix: Tensor) -> Tensor:
    even = nn.functional.pad(matrix, (0, 1)) if matrix.shape[1] % 2 else matrix
    return even.contiguous().view(torch.int32)
