"""The one decoding loop, the searches that it runs, and the distribution that is sampled."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from raydialog.config.settings import SamplingSettings
from raydialog.errors import InputError
from raydialog.policies import kernels
from raydialog.policies.kernels import sampling as kernel
from raydialog.policies.output import log_of, softmax_
from raydialog.rollouts import Rollouts
from raydialog.sequences import Integers, Sequences

_MASKS = 1 << 16
if TYPE_CHECKING:
    from raydialog.policies.policy import Encoded, Policy

MOST_BEAMS, MOST_SAMPLES = 256, 1024
# Asking a GPU which rows have ended stalls it, and ended rows cost it little.
_GPU_CHECKS_EVERY = 8


class LogitsFilter:
    """Applies min-p, the random mask, top-k and top-p, in that order, to tempered logits."""

    def __init__(
        self, settings: SamplingSettings, is_end: Bool[Tensor, " token"], seed: int
    ) -> None:
        self.settings, self._is_end, vocabulary = settings, is_end, len(is_end)
        self.excludes = any([settings.min_p, settings.mask, settings.top_k, settings.top_p < 1])
        if settings.mask:
            # Each draw's mask is a window on one row of random bits, so it can be had again
            # from the draw's key without storing a vocabulary's worth of bits for each token.
            bits = np.random.default_rng(seed).random(vocabulary + _MASKS - 1) < settings.mask
            self._masks = torch.from_numpy(bits).to(is_end.device).unfold(0, vocabulary, 1)

    @staticmethod
    def mask_keys(
        seed: int, responses: int, limit: int, turn: int = 0
    ) -> Int[np.ndarray, "response position"]:
        """Which mask each draw uses."""
        return np.random.default_rng([seed, 1, turn]).integers(_MASKS, size=(responses, limit))

    def __call__(
        self,
        logits: Float[Tensor, "row vocabulary"],
        keys: Int[Tensor, " row"],
        sampled: Int[Tensor, " row"] | None = None,
    ) -> Float[Tensor, "row vocabulary"]:
        """The logits, with -inf outside the support.

        Rounding or newer weights can push a token that was `sampled` just outside; it is kept.
        """
        settings, filtered = self.settings, logits
        if settings.min_p:
            least = logits.amax(dim=1, keepdim=True) + math.log(settings.min_p)
            filtered = _without(filtered, logits < least)
        if settings.mask:
            filtered = _without(filtered, self._hidden(filtered, keys))
        if settings.top_k and settings.top_k < logits.shape[1]:
            filtered = _without(filtered, filtered < filtered.topk(settings.top_k).values[:, -1:])
        if settings.top_p < 1:
            filtered = _without(filtered, filtered < _nucleus_floor(filtered, settings.top_p))
        if sampled is not None and filtered is not logits:
            filtered.scatter_(1, sampled[:, None], logits.gather(1, sampled[:, None]))
        return filtered

    def _hidden(self, logits: Tensor, keys: Tensor) -> Bool[Tensor, "row vocabulary"]:
        """The tokens to hide. End tokens are spared, and so is a row that would have none left."""
        hidden = self._masks[keys] & ~self._is_end
        return hidden & (~hidden & (logits > -math.inf)).any(dim=1, keepdim=True)


def _without(logits: Tensor, excluded: Tensor) -> Tensor:
    return logits.masked_fill(excluded, -math.inf)


def _nucleus_floor(logits: Tensor, mass: float) -> Float[Tensor, "row 1"]:
    """The least logit among the fewest likeliest tokens that hold `mass`."""
    logits = logits.float()
    # NumPy's vectorised sort is many times faster than torch's on a CPU.
    rising = torch.from_numpy(np.sort(logits.numpy())) if logits.is_cpu else logits.sort().values
    outside = (rising.softmax(dim=1).cumsum(dim=1) <= 1 - mass).sum(dim=1, keepdim=True)
    return rising.gather(1, outside.clamp_max(logits.shape[1] - 1))


@dataclass(frozen=True)
class Decoding:
    """How to write replies: greedily, unless there are several beams or `sampling` is given."""

    beams: int = 1
    sampling: SamplingSettings | None = None
    count: int = 1
    """Responses for each context: the best beams, or separate samples."""
    seed: int | None = None
    turn: int = 0
    """Each turn of a conversation has its own random numbers under one seed."""

    def __post_init__(self) -> None:
        if not (1 <= self.beams <= MOST_BEAMS and 1 <= self.count <= MOST_SAMPLES):
            raise InputError(f"beams number from 1 to {MOST_BEAMS}, and samples to {MOST_SAMPLES}")
        if self.sampling and self.beams > 1:
            raise InputError("choose either beam search or sampling")
        if not self.sampling and self.count > self.beams:
            raise InputError(f"{self.count} responses need that many beams, or sampling")


@dataclass(frozen=True)
class Generated:
    """Responses that a policy has written. Only sampled ones have the two arrays."""

    responses: Sequences
    log_probs: Float[np.ndarray, " token"] | None = None
    """Each token's log-probability under the distribution that it was drawn from."""
    mask_keys: Int[np.ndarray, " token"] | None = None

    def as_rollouts(self, contexts: Sequences, ends: list[int], seed: int) -> Rollouts:
        assert self.log_probs is not None and self.mask_keys is not None
        tokens = self.responses.tokens
        drawn, finished = np.ones(len(tokens), bool), np.isin(tokens[self.responses.lasts], ends)
        return Rollouts(
            contexts, self.responses, drawn, self.log_probs, finished, seed, self.mask_keys
        )


class Search(Protocol):
    """Chooses tokens, and keeps what has been chosen."""

    contexts: Int[Tensor, " row"]
    """The context that each of the first rows answers."""
    limit: int
    temperature: float

    def advance(self, logits: Tensor, position: int, prune: bool) -> tuple[Tensor, Tensor | None]:
        """The next tokens, and the rows that they extend if those are not the same rows again.

        Rows that have ended are dropped when `prune` is true.
        """

    def result(self) -> Generated: ...


@torch.inference_mode()
def decode(policy: "Policy", encoded: "Encoded", search: Search) -> Generated:
    """Write a token at a time, until every row has ended or reached the search's limit."""
    decoder, tokens = policy.decoder(encoded, search.contexts), None
    output, on_cpu = policy.output_layer(), policy.device.type == "cpu"
    for position in range(search.limit):
        logits = output.logits(decoder.step(tokens), search.temperature)
        prune = on_cpu or (position + 1) % _GPU_CHECKS_EVERY == 0
        tokens, rows = search.advance(logits, position, prune)
        if not len(tokens):
            break
        if rows is not None:
            decoder.keep(rows)
    return search.result()


def until_end(tokens: Int[np.ndarray, "response position"], end_tokens: list[int]) -> Sequences:
    """Each row up to and including its first end token, or whole if it has none."""
    ends = np.isin(tokens, end_tokens)
    lengths = np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, tokens.shape[1])
    return Sequences(tokens[np.arange(tokens.shape[1]) < lengths[:, None]], lengths)


class Greedy:
    """One response for each of `contexts`, taking the likeliest token each time."""

    temperature = 1.0

    def __init__(self, policy: "Policy", contexts: Integers, limit: int) -> None:
        self.contexts, self.limit, self._ends = policy.tensor(contexts), limit, policy.ends
        self._is_end = policy.is_end()
        self._live = torch.arange(len(contexts), device=policy.device)
        self._ended = torch.zeros_like(self._live, dtype=torch.bool)
        self._tokens = self._live.new_full((limit, len(contexts)), policy.end)

    def result(self) -> Generated:
        return Generated(until_end(self._tokens.T.cpu().numpy(), self._ends))

    def advance(self, logits: Tensor, position: int, prune: bool) -> tuple[Tensor, Tensor | None]:
        tokens = self._choose(logits, position)
        self._tokens[position, self._live] = tokens
        self._ended |= self._is_end.index_select(0, tokens)
        if not prune or not (ended := self._ended.cpu().numpy()).any():
            return tokens, None
        # Rows from the far end fill the gaps, so that most of the decoder's state stays in place.
        order = np.arange(np.count_nonzero(~ended))
        order[ended[: len(order)]] = len(order) + np.flatnonzero(~ended[len(order) :])
        rows = torch.from_numpy(order).to(tokens.device)
        self._live, self._ended = self._live[rows], self._ended[rows]
        return tokens[rows], rows

    def _choose(self, logits: Tensor, position: int) -> Int[Tensor, " row"]:
        if logits.is_cpu:  # NumPy's is vectorised, and torch's is not.
            return torch.from_numpy(logits.float().numpy().argmax(axis=1))
        return logits.argmax(dim=1)


class Sampled(Greedy):
    """Draws each token with its own random number, so a response doesn't depend on the others."""

    def __init__(
        self,
        policy: "Policy",
        contexts: Integers,
        limit: int,
        settings: SamplingSettings,
        seed: int,
        turn: int = 0,
    ) -> None:
        super().__init__(policy, contexts, limit)
        self.temperature = settings.temperature
        self._filter = LogitsFilter(settings, self._is_end, seed)
        self._keys = policy.tensor(LogitsFilter.mask_keys(seed, len(contexts), limit, turn).T)
        uniform = np.random.default_rng([seed, 2, turn]).random((len(contexts), limit), np.float32)
        self._uniform = policy.tensor(uniform.T)
        self._probabilities = torch.ones(limit, len(contexts), device=policy.device)

    def result(self) -> Generated:
        responses = super().result().responses
        tables = log_of(self._probabilities), self._keys
        places = responses.positions, responses.rows
        return Generated(responses, *(table.cpu().numpy()[places] for table in tables))

    def _choose(self, logits: Tensor, position: int) -> Int[Tensor, " row"]:
        live = self._live
        filtered = self._filter(logits, self._keys[position, live])
        probabilities = softmax_(filtered.float())
        tokens = draw(probabilities, self._uniform[position, live])
        self._probabilities[position, live] = probabilities.gather(1, tokens[:, None])[:, 0]
        return tokens


def draw(
    probabilities: Float[Tensor, "row vocabulary"], uniform: Float[Tensor, " row"]
) -> Int[Tensor, " row"]:
    """Draw a token for each row by inverting the cumulative sum, in far less time than torch."""
    if kernels.serve(probabilities):
        return torch.from_numpy(kernel.draw(probabilities.numpy(), uniform.numpy()))
    sums = probabilities.cumsum(dim=1)
    tokens = torch.searchsorted(sums, uniform[:, None] * sums[:, -1:], right=True)
    return tokens[:, 0].clamp_max_(sums.shape[1] - 1)


class Beams:
    """Keeps the `width` likeliest responses to each context, ended or not.

    An ended response keeps its place until a likelier one pushes it out, but costs no more work.
    Nor does one that has fallen behind `count` ended ones, as its score can only fall further.
    """

    temperature = 1.0

    def __init__(self, policy: "Policy", contexts: int, limit: int, width: int, count: int) -> None:
        self.contexts, self.limit = torch.arange(contexts, device=policy.device), limit
        self._end, self._width, self._count = policy.end, width, count
        self._ends, self._is_end = policy.ends, policy.is_end()
        self._firsts = self.contexts[:, None] * width
        # Slot c * width + b is beam b of context c. `_slots` has the slot of each decoder row.
        self._slots = self._firsts[:, 0]
        self._scores = torch.full((contexts * width,), -math.inf, device=policy.device)
        self._scores[self._slots] = 0
        self._ended = self._scores < 0
        self._tokens = self.contexts.new_full((contexts * width, limit), policy.end)

    def result(self) -> Generated:
        """`count` responses for each context, likeliest first."""
        best = self._tokens.unflatten(0, (-1, self._width))[:, : self._count]
        return Generated(until_end(best.flatten(0, 1).cpu().numpy(), self._ends))

    def advance(self, logits: Tensor, position: int, prune: bool) -> tuple[Tensor, Tensor | None]:
        slots, each = self._slots, min(self._width, logits.shape[1])
        gains = self._scores.new_full((len(self._scores), each), -math.inf)
        offered = slots.new_full(gains.shape, self._end)
        gains[slots], offered[slots] = likeliest(logits.float(), each)
        # An ended response has one continuation: itself, at no cost.
        gains.masked_fill_(self._ended[:, None], -math.inf)[:, 0].masked_fill_(self._ended, 0)
        offered.masked_fill_(self._ended[:, None], self._end)

        candidates = (self._scores[:, None] + gains).view(len(self._firsts), -1)
        scores, chosen = candidates.topk(self._width)
        parents = (self._firsts + chosen // each).flatten()
        tokens = offered[parents, chosen.flatten() % each]
        self._scores, self._tokens = scores.flatten(), self._tokens[parents]
        self._tokens[:, position] = tokens
        ended = self._is_end[tokens].view_as(scores) | scores.isinf()
        self._ended = (ended | (ended.cumsum(dim=1) >= self._count)).flatten()

        row_of = torch.zeros_like(parents)
        row_of[slots] = torch.arange(len(slots), device=slots.device)
        everything = torch.arange(len(parents), device=slots.device)
        self._slots = everything[~self._ended] if prune else everything
        return tokens[self._slots], row_of[parents[self._slots]]


def likeliest(logits: Float[Tensor, "row vocabulary"], count: int) -> tuple[Tensor, Tensor]:
    """Each row's highest log-probabilities, highest first, and their tokens."""
    if not kernels.serve(logits):
        return logits.log_softmax(dim=1).topk(count)
    log_probs, tokens = kernel.likeliest(logits.numpy(), count)
    return torch.from_numpy(log_probs), torch.from_numpy(tokens)
