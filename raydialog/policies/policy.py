"""The policy: a model that scores tokens and writes responses, whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from raydialog.config.settings import SamplingSettings
from raydialog.errors import InputError
from raydialog.policies.decoding import (
    Beams,
    Decoding,
    Generated,
    Greedy,
    LogitsFilter,
    Sampled,
    Search,
    decode,
)
from raydialog.policies.flat import point_at, trained_parameters
from raydialog.policies.output import OutputLayer, Predictions
from raydialog.policies.placement import choose_device, choose_precision
from raydialog.rollouts import Rollouts
from raydialog.sequences import Integers, Sequences

Encoded = tuple[Tensor, ...]
"""What a policy keeps of a batch of contexts, with a row of the first tensor for each context.

Gradients reach the encoder only through these tensors."""
Dropout = Callable[[Tensor], Tensor]


def no_dropout(values: Tensor) -> Tensor:
    return values


def seeded_dropout(rate: float, seed: int, device: torch.device) -> Dropout:
    """Dropout with its own generator: torch's is shared by all threads, so it would not repeat."""
    if not rate:
        return no_dropout
    generator = torch.Generator(device).manual_seed(seed)

    def dropout(values: Tensor) -> Tensor:
        kept = torch.rand(values.shape, generator=generator, device=device).ge_(rate)
        return values * kept.div_(1 - rate)

    return dropout


class Decoder(ABC):
    """The state of some responses that are being written, one row each."""

    @abstractmethod
    def step(self, tokens: Int[Tensor, " row"] | None) -> Float[Tensor, "row width"]:
        """The features that predict the next tokens, given the last ones (None at the start)."""

    @abstractmethod
    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        """Go on with these rows, in this order. A row may be named several times."""


class Policy(nn.Module, ABC):
    """The model that is trained. Callers `encode` contexts, then use `log_probs` or `generate`.

    A subclass supplies the layers below the output layer, as the four abstract methods. Its
    family, in `families.py`, builds, saves and loads it.
    """

    output: nn.Linear
    end: int
    """The token that references are taught to end with."""
    summary_width: int
    small: bool = True
    """Whether its operations are too small to be worth sharing between threads."""
    reads_on: bool = False
    """Whether it reads a context as it does its own tokens, so that turns can be one sequence."""
    precision: torch.dtype = torch.float32
    """The type of the large matrix products. The weights that are trained stay in float32."""

    def log_probs(
        self,
        encoded: Encoded,
        responses: Sequences,
        rows: Integers | None = None,
        dropout: Dropout = no_dropout,
    ) -> Float[Tensor, " token"]:
        """The log-probability of each token. Response i answers context `rows[i]`, or else i."""
        rows = np.arange(len(responses)) if rows is None else rows
        features = self.features(encoded, responses, rows, dropout)
        return self.output_layer().predict(features, self.tensor(responses.tokens)).log_probs

    def drawn_log_probs(
        self,
        encoded: Encoded,
        rollouts: Rollouts,
        sampling: SamplingSettings,
        within: Predictions | None = None,
    ) -> Predictions:
        """Predict the rollouts' drawn tokens, under the distribution that sampling would use.

        `encoded` is of the contexts of `rollouts.segments`.

        A reference policy is given the policy's predictions as `within`, and is then limited to the
        tokens that those allow. Otherwise their KL divergence would not be one.
        """
        features = self.features(encoded, rollouts.segments.tokens, rollouts.segments.rows)
        if not rollouts.drawn.all():
            features = features[self.tensor(rollouts.drawn)]
        tokens, keys = self.tensor(rollouts.actions.tokens), self.tensor(rollouts.mask_keys)
        logits_filter = LogitsFilter(sampling, self.is_end(), rollouts.seed)
        allowed = iter(within.probabilities if within else ())

        def filtered(span: slice, logits: Tensor) -> Tensor:
            if within:
                excluded = (next(allowed) == 0).scatter_(1, tokens[span, None], False)
                return logits.masked_fill(excluded, -torch.inf)
            return logits_filter(logits, keys[span], tokens[span])

        return self.output_layer().predict(
            features, tokens, sampling.temperature, filtered if logits_filter.excludes else None
        )

    def generate(self, encoded: Encoded, limit: int, how: Decoding) -> Generated:
        """Write `how.count` responses to each context, of at most `limit` tokens."""
        rows = np.arange(len(encoded[0]))
        search: Search
        if how.sampling:
            search = Sampled(
                self, rows.repeat(how.count), limit, how.sampling, how.seed or 0, how.turn
            )
        elif how.beams > 1:
            search = Beams(self, len(rows), limit, how.beams, how.count)
        else:
            search = Greedy(self, rows, limit)
        return decode(self, encoded, search)

    @abstractmethod
    def encode(self, contexts: Sequences) -> Encoded:
        """Read a batch of contexts, once for all the responses and references that follow them."""

    def encode_after(
        self, contexts: Sequences, earlier: Sequences, encoded: Encoded, rows: Integers
    ) -> Encoded:
        """As `encode`, where context i may begin as `earlier`'s row `rows[i]`, which is `encoded`.

        A policy that can keep its state from one turn to the next reads only what is new.
        """
        return self.encode(contexts)

    @abstractmethod
    def features(
        self, encoded: Encoded, responses: Sequences, rows: Integers, dropout: Dropout = no_dropout
    ) -> Float[Tensor, "token width"]:
        """The features that predict each of `responses.tokens`. Response i answers `rows[i]`."""

    @abstractmethod
    def decoder(self, encoded: Encoded, rows: Int[Tensor, " row"]) -> Decoder:
        """Begin a response to each of the contexts `rows`."""

    @abstractmethod
    def summary(self, encoded: Encoded) -> Float[Tensor, "context width"]:
        """One vector for each context, for a critic."""

    def keeping_products(self) -> AbstractContextManager[None]:
        """What is computed within may be reused by a replica's next passes that take gradients."""
        return nullcontext()

    def forget_products(self) -> None:
        """Call it before the weights change."""

    def output_layer(self) -> OutputLayer:
        """The layer that turns features into log-probabilities. A family may have a faster one."""
        return OutputLayer(self.output, self.precision)

    @property
    def device(self) -> torch.device:
        return self.output.weight.device

    @property
    def is_float32(self) -> bool:
        """Whether all its weights are. A frozen base, or a copy that isn't trained, may be bf16."""
        return all(parameter.dtype == torch.float32 for parameter in self.parameters())

    @property
    def ends(self) -> list[int]:
        """Every token that ends a response."""
        return [self.end]

    def is_end(self) -> Bool[Tensor, " vocabulary"]:
        return self.tensor(np.isin(np.arange(len(self.output.weight)), self.ends))

    def tensor(self, array: np.ndarray) -> Tensor:
        """A copy of the array on the policy's device."""
        return torch.tensor(array).to(self.device, non_blocking=True)

    def place(self, device: str, precision: str) -> Self:
        """Move to `train.device`, and compute in `train.precision`."""
        self.to(choose_device(device))
        self.precision = choose_precision(precision, self.device)
        return self

    def borrow_weights(self, flat: Tensor | None) -> None:
        """Use a learner's vector of weights without copying it, or with None let go of any."""
        size = sum(parameter.numel() for parameter in trained_parameters(self))
        nothing = torch.tensor(torch.nan, device=self.device).expand(size)
        point_at(self, nothing if flat is None else flat.to(self.device))

    def trained_weights(self) -> dict[str, np.ndarray]:
        """The parameters that training changes, by name."""
        named = self.named_parameters()
        return {
            name: value.detach().float().cpu().numpy()
            for name, value in named
            if value.requires_grad
        }

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Set the named parameters, except for their entries that are NaN here."""
        parameters = dict(self.named_parameters())
        for name, array in weights.items():
            if name not in parameters or parameters[name].shape != array.shape:
                raise InputError(f"the weights' {name} doesn't fit this policy and its tokens")
            given = torch.tensor(array, device=self.device)
            parameters[name].copy_(torch.where(given.isnan(), parameters[name], given))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw new layers' weights from this seed, and leave torch's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def keep_rows(states: list[Tensor], rows: Tensor) -> list[Tensor]:
    """Take these rows of each state. On a CPU it is done in place, moving as few as can be."""
    if not rows.is_cpu or len(rows) > len(states[0]):
        return [state.index_select(0, rows) for state in states]
    moved = (rows != torch.arange(len(rows))).nonzero()[:, 0]
    if len(moved):
        sources = rows[moved]
        for state in states:
            state.index_copy_(0, moved, state.index_select(0, sources))
    return [state[: len(rows)] for state in states]
