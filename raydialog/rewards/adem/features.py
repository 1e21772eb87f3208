"""What ADEM reads of a reply: three vectors and a few measures. Vectors are cached on disk."""

import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from raydialog import fingerprints
from raydialog.data.words import words
from raydialog.rewards.adem.ratings import Exchange
from raydialog.rewards.lexical import overlap, repetition
from raydialog.rewards.models.encoders import Encoder, cosines
from raydialog.rewards.reward import Contexts
from raydialog.rewards.vectors.table import cached_vectors

MEASURES = 18
COUNTED_TURNS = 3
log = logging.getLogger(__name__)

CHUNK = 512
SECONDS_BETWEEN_REPORTS = 10
PROBES = ("where shall we meet?", "i missed the 7:15 train, so don't wait for me!")


@dataclass(frozen=True)
class Features:
    context: Float[Tensor, "exchange width"]
    reference: Float[Tensor, "exchange width"]
    response: Float[Tensor, "exchange width"]
    measures: Float[Tensor, "exchange measure"]

    @property
    def lengths(self) -> np.ndarray:
        """The responses' lengths in words."""
        return self.measures[:, 0].numpy()

    @property
    def context_cosines(self) -> np.ndarray:
        return cosines(self.context.numpy(), self.response.numpy())

    def __len__(self) -> int:
        return len(self.response)

    def __getitem__(self, rows: Tensor | list[int]) -> "Features":
        return Features(*(tensor[rows] for tensor in vars(self).values()))


def features_of(
    exchanges: Sequence[Exchange],
    encoder: Encoder,
    responses: Callable[[Sequence[str]], np.ndarray] | None = None,
) -> Features:
    """Encode exchanges. If given, `responses` encodes those, to keep them out of a cache."""
    reference = encoder.replies([exchange.reference for exchange in exchanges])
    last = encoder.replies([_last_turn(exchange) for exchange in exchanges])
    context = encoder.contexts([e.context for e in exchanges])
    response = (responses or encoder.replies)([exchange.response for exchange in exchanges])
    pairs = [(context, response), (reference, response), (last, response), (context, reference)]
    split = cache(words)  # Most texts are in several exchanges.
    counts = [_counts(exchange, split) for exchange in exchanges]
    measures = np.column_stack([counts, *(cosines(*pair) for pair in pairs)])
    arrays = context, reference, response, measures
    return Features(*(torch.as_tensor(array, dtype=torch.float32) for array in arrays))


def _last_turn(exchange: Exchange) -> str:
    return exchange.context[-1] if exchange.context else ""


def _counts(exchange: Exchange, split: Callable[[str], list[str]]) -> list[float]:
    response, reference = split(exchange.response), split(exchange.reference)
    last, context = split(_last_turn(exchange)), split(" ".join(exchange.context[-COUNTED_TURNS:]))
    size, bigrams = max(len(response), 1), set(pairwise(response))
    return [
        len(response),
        math.log1p(len(response)),
        math.log1p(len(reference)),
        len(set(response)) / size,
        repetition([], response),
        overlap(reference, response),
        overlap(last, response),
        len(set(response) & set(context)) / size,
        len(bigrams & set(pairwise(context))) / size,
        len(bigrams & set(pairwise(reference))) / size,
        "?" in response,
        "?" in last,
        sum(word in ".!?" for word in response),
        math.log1p(sum(map(len, response)) / size),
    ]


def probe(encoder: Encoder) -> np.ndarray:
    """A few vectors by which to recognise an encoder, whatever it is called."""
    return np.concatenate([encoder.replies(PROBES), encoder.contexts([PROBES])])


class StoredEncoder:
    """An `Encoder` whose vectors are kept on disk, so that ratings are encoded only once."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._name = fingerprints.of_bytes(probe(encoder).tobytes())

    def replies(self, texts: Sequence[str]) -> np.ndarray:
        return self._stored("replies", self._encoder.replies, texts)

    def contexts(self, contexts: Contexts) -> np.ndarray:
        return self._stored("contexts", self._encoder.contexts, contexts)

    def _stored(
        self, what: str, encode: Callable[[Any], np.ndarray], inputs: Sequence[Any]
    ) -> np.ndarray:
        def compute(keys: list[str]) -> np.ndarray:
            chunks, reported = [], time.monotonic()
            for start in range(0, len(keys), CHUNK):
                if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                    log.info(f"Encoded {start:,} of {len(keys):,} {what}")
                    reported = time.monotonic()
                chunks.append(encode([json.loads(key) for key in keys[start : start + CHUNK]]))
            return np.concatenate(chunks)

        keys = [json.dumps(item) for item in inputs]
        vectors = cached_vectors(f"{what}-{self._name}", keys, compute)
        return np.stack([vectors[key] for key in keys])
