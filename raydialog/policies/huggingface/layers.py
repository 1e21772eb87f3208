"""Faster layers for transformers, which compute the same functions from the same weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from raydialog.policies import kernels
from raydialog.policies.huggingface.products import product
from raydialog.policies.kernels import sampling as kernel
from raydialog.policies.onednn import linear, shifted_product
from raydialog.policies.output import Layer, OutputLayer

_WORDS = 2048
_UNFUSED_SCORES = range(1 << 17, 1 << 23)
_HAS_MATRIX_UNIT = torch.cpu.get_capabilities().get("amx_bf16")


def speed_up(model: nn.Module) -> None:
    """Swap the faster layers into a model."""
    faster = {nn.Linear: FastLinear, Conv1D: FastConv1D}
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):  # Which makes eight passes over its input.
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif _is_plain_rms_norm(child):
                setattr(parent, name, FusedRmsNorm(child))
            child.__class__ = faster.get(type(child), type(child))


class FusedRmsNorm(nn.Module):
    """One kernel on a GPU, where transformers' own takes eight."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self._epsilon = norm.weight, norm.variance_epsilon

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        return torch.rms_norm(hidden_states.to(weight.dtype), weight.shape, weight, self._epsilon)


def _is_plain_rms_norm(layer: Any) -> bool:
    """Whether it has the code of Llama's, which most models copy."""
    ours, llamas = (getattr(each.forward, "__code__", None) for each in (layer, LlamaRMSNorm))
    parts = ("co_code", "co_names", "co_consts")
    return all(getattr(ours, part, None) == getattr(llamas, part) for part in parts)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return product(linear, input, self.weight, self.bias)


class FastConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return product(linear, x, self.weight.T, self.bias)


def masked_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """torch's fused attention, but for a middling number of scores on a CPU in bf16.

    Its products are MKL's, which take three times as long there without Intel's matrix unit.
    """
    scores = math.prod(queries.shape[:3]) * keys.shape[2]
    is_slow = queries.is_cpu and queries.dtype == torch.bfloat16 and not _HAS_MATRIX_UNIT
    if not is_slow or scores not in _UNFUSED_SCORES:
        return nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    # No softmax notices what all the keys have in common, but it would cost bf16 scores their bits.
    keys = (keys - keys.detach().mean(dim=2, keepdim=True)) * (scale or keys.shape[3] ** -0.5)
    return (queries @ keys.mT).add_(mask).softmax(dim=3) @ values


@dataclass(frozen=True)
class LogitsTransform:
    """What a model does after its output layer: cap x tanh(scale x logits / cap) + shift."""

    scale: float = 1.0
    cap: float | None = None
    shift: Float[Tensor, " vocabulary"] | None = None

    def after_scaling(self, logits: Tensor) -> Tensor:
        """The rest of the transform. The scale is cheaper to apply to the features."""
        if self.cap:
            logits = logits.float().div_(self.cap).tanh_().mul_(self.cap)
        return logits if self.shift is None else logits.add_(self.shift.to(logits.device))


class LargeOutputLayer(OutputLayer):
    """A large output layer. In bf16 it shifts each row's logits, which no softmax notices."""

    least_chunk = 512

    def __init__(
        self, layer: nn.Linear, dtype: torch.dtype, transform: LogitsTransform | None = None
    ) -> None:
        super().__init__(layer, dtype)
        self._transform = transform or LogitsTransform()

    def add_gradients(self, errors: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if not errors.is_cpu or errors.dtype == torch.float32:
            return super().add_gradients(errors, pairs)
        # Whole, the product and its float32 copy would each be a fresh matrix of the layer's size.
        for start in range(0, errors.shape[1] if pairs else 0, _WORDS):
            words = slice(start, start + _WORDS)
            some = [(total[words], inputs) for total, inputs in pairs]
            super().add_gradients(errors[:, words].contiguous(), some)

    def _softmax(
        self, features: Tensor, targets: Tensor, temperature: float, reshape: Layer | None
    ) -> tuple[Tensor, Tensor]:
        is_bf16 = self.weight.dtype == torch.bfloat16 and not self._transform.cap
        if reshape or not (is_bf16 and kernels.serve(features)):
            return super()._softmax(features, targets, temperature, reshape)
        logits = self.logits(features, temperature)
        chosen = kernel.bf16_softmax(logits.view(torch.int16).numpy(), targets.numpy())
        return logits, torch.from_numpy(chosen)

    def before_transform(self, errors: Tensor, features: Tensor) -> Tensor:
        if not (cap := self._transform.cap):
            return errors
        squashed = self._product(features.to(self.weight.dtype)).float().div_(cap).tanh_()
        return errors.mul_(squashed.square_().neg_().add_(1))

    @cached_property
    def _typical_word(self) -> Float[Tensor, "width 1"]:
        return self.weight[::64].mean(dim=0)[:, None]

    def _untempered(self, features: Tensor) -> Tensor:
        return self._transform.after_scaling(self._product(features))

    def _product(self, features: Tensor) -> Tensor:
        if self.weight.dtype == torch.float32:
            return linear(features, self.weight, self.bias)
        if self._transform.cap:  # A cap would notice the shift.
            return super()._untempered(features)
        # GPT-2's logits lie near -50, where bf16's steps are a quarter of a nat.
        logits = shifted_product(features, self.weight, -features @ self._typical_word)
        return logits if self.bias is None else logits.add_(self.bias)


def output_of(model: Any) -> Any:
    """A model's output layer, or the copy of it that an adapter trains in its place."""
    layer = model.get_output_embeddings()
    return layer.modules_to_save["default"] if hasattr(layer, "modules_to_save") else layer
