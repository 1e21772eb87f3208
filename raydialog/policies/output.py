"""The output layer, where most of the time goes: its logits, log-probabilities and gradients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from raydialog.policies import kernels
from raydialog.policies.kernels import sampling as kernel

Layer = Callable[[Tensor], Tensor]
Reshape = Callable[[slice, Tensor], Tensor]
"""Sets to -inf the logits, for a slice of the tokens, of whatever could not have been sampled."""

# A chunk's logits stay in a CPU's cache between the product and the softmax.
_CHUNK_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}
KEPT_PROBABILITIES = {"cpu": 1 << 25, "cuda": 1 << 28}
"""The most that wait for the backward pass. Any others are computed again there."""


def softmax_(logits: Float[Tensor, "row vocabulary"]) -> Float[Tensor, "row vocabulary"]:
    """The softmax of each row, which may overwrite the logits."""
    if not kernels.serve(logits) or logits.dtype != torch.float32:
        return logits.softmax(dim=1)
    kernel.softmax(logits.numpy())
    return logits


def log_of(probabilities: Tensor) -> Tensor:
    """The logarithm, but never below -87, so that it is finite where a probability underflowed."""
    return probabilities.float().clamp_min(torch.finfo(torch.float32).tiny).log()


@dataclass(frozen=True)
class Distributions:
    """Some tokens' whole distributions, a chunk at a time, as all at once would take gigabytes."""

    spans: list[slice]
    kept: list[Tensor]
    """Those of the first spans."""
    compute: Callable[[slice], Tensor]

    def __iter__(self) -> Iterator[Float[Tensor, "chunk vocabulary"]]:
        return chain(self.kept, map(self.compute, self.spans[len(self.kept) :]))

    def used_up(self) -> Iterator[tuple[slice, Float[Tensor, "chunk vocabulary"]]]:
        """Each span with its chunk, which is then the caller's to change."""
        for span in self.spans:
            yield span, self.kept.pop(0) if self.kept else self.compute(span)


@dataclass(frozen=True)
class Predictions:
    """What the output layer makes of some tokens."""

    log_probs: Float[Tensor, " token"]
    probabilities: Distributions
    layer: "OutputLayer"

    def expectation(self, table: Float[Tensor, "vocabulary width"]) -> Float[Tensor, "token width"]:
        """The mean row of the table under each token's distribution. Call it before backward."""
        table = table.detach().to(self.layer.weight.dtype)
        return torch.cat([self.layer.weighted_rows(chunk, table) for chunk in self.probabilities])


class OutputLayer:
    """A layer's current weights in the precision of its products. Make one for each update."""

    least_chunk = 128

    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        self.layer = layer
        self.weight = layer.weight.detach().to(dtype)
        self.bias = None if layer.bias is None else layer.bias.detach()

    def logits(
        self, features: Float[Tensor, "row width"], temperature: float = 1.0
    ) -> Float[Tensor, "row vocabulary"]:
        logits = self._untempered(features.to(self.weight.dtype))
        return logits if temperature == 1 else logits.div_(temperature)

    def predict(
        self,
        features: Float[Tensor, "token width"],
        targets: Int[Tensor, " token"],
        temperature: float = 1.0,
        reshape: Reshape | None = None,
    ) -> Predictions:
        """The targets' log-probabilities, differentiable once in the features and the layer."""
        inputs, spans = features.detach(), self.spans(len(targets))

        @torch.no_grad()
        def softmax(span: slice) -> tuple[Tensor, Tensor]:
            shaped = partial(reshape, span) if reshape else None
            return self._softmax(inputs[span], targets[span], temperature, shaped)

        most = KEPT_PROBABILITIES[self.weight.device.type] if torch.is_grad_enabled() else 0
        dtype, kept, chosen = self.weight.dtype, [], []
        for span in spans:
            chunk, picked = softmax(span)
            chosen.append(picked)
            kept += [chunk.to(dtype)] if span.stop * len(self.weight) <= most else []
        chunks = Distributions(spans, kept, lambda span: softmax(span)[0].to(dtype))
        weight, bias = self.layer.weight, self.layer.bias
        found = torch.cat(chosen), targets, temperature, chunks
        return Predictions(_LogProbs.apply(features, weight, bias, self, *found), chunks, self)

    def spans(self, tokens: int) -> list[slice]:
        size = max(self.least_chunk, _CHUNK_LOGITS[self.weight.device.type] // len(self.weight))
        size = -(-tokens // -(-tokens // size))
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def weighted_rows(
        self, shares: Float[Tensor, "token vocabulary"], table: Float[Tensor, "vocabulary width"]
    ) -> Float[Tensor, "token width"]:
        return (shares @ table).float()

    def add_gradients(self, errors: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """total += errors' @ inputs, for each total and inputs."""
        for total, inputs in pairs:
            if total.dtype == errors.dtype:
                total.addmm_(errors.T, inputs)
            else:
                total.add_(errors.T @ inputs)

    def before_transform(self, errors: Tensor, features: Tensor) -> Tensor:
        """Carry a gradient in the logits back through whatever follows the layer's product."""
        return errors

    def _untempered(self, features: Tensor) -> Tensor:
        logits = features @ self.weight.T
        return logits if self.bias is None else logits.add_(self.bias)

    def _softmax(
        self, features: Tensor, targets: Tensor, temperature: float, reshape: Layer | None
    ) -> tuple[Float[Tensor, "token vocabulary"], Float[Tensor, " token"]]:
        """All the probabilities, and the targets'."""
        logits = self.logits(features, temperature)
        # In float32, as the sampler's are: bf16 rounds any probability above 0.998 to 1.
        probabilities = softmax_((reshape(logits) if reshape else logits).float())
        return probabilities, probabilities.gather(1, targets[:, None])[:, 0]


class _LogProbs(torch.autograd.Function):
    """Joins the probabilities, softmax((features W' + b) / temperature), to autograd.

    The gradient in the logits is g (onehot - p). Each token's g is put on the narrow side of the
    products, so the probabilities are used as the softmax left them.
    """

    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: OutputLayer,
        chosen: Tensor,
        targets: Tensor,
        temperature: float,
        chunks: Distributions,
    ) -> Tensor:
        context.save_for_backward(features, targets, chosen)
        context.layer, context.temperature, context.chunks = layer, temperature, chunks
        return log_of(chosen)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (features, targets, chosen), layer = context.saved_tensors, context.layer
        dtype, (_, weight_needed, bias_needed) = layer.weight.dtype, context.needs_input_grad[:3]
        scale = gradient[:, None] / -context.temperature
        # Adding to the weight's `grad`, if it has one, spares making so large a matrix each time.
        grad_weight = held = layer.layer.weight.grad
        if weight_needed and held is None:
            grad_weight = torch.zeros_like(layer.layer.weight)
        grad_bias = torch.zeros_like(layer.layer.bias) if bias_needed else None
        wanted = [] if grad_weight is None else [(grad_weight, (features * scale).to(dtype))]
        wanted += [] if grad_bias is None else [(grad_bias[:, None], scale.to(dtype))]
        grad_feature, missed = [], (chosen - 1).to(dtype)
        for span, errors in context.chunks.used_up():
            # In bf16, `scatter_` would copy all of it twice.
            errors[torch.arange(len(errors), device=errors.device), targets[span]] = missed[span]
            errors = layer.before_transform(errors, features[span])
            grad_feature.append(layer.weighted_rows(errors, layer.weight))
            layer.add_gradients(errors, [(total, inputs[span]) for total, inputs in wanted])
        grad_features = (torch.cat(grad_feature) * scale).to(features.dtype)
        return grad_features, grad_weight if held is None else None, grad_bias, *[None] * 5
