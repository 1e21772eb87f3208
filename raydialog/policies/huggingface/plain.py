"""Any decoder-only model as a policy, on padded batches as its own forward pass expects them."""

import inspect

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from raydialog.policies.huggingface.transformer import Transformer, standardised
from raydialog.policies.policy import Decoder, Dropout, Encoded, no_dropout
from raydialog.sequences import Integers, Sequences


class PlainCausal(Transformer):
    """Runs each context again for each response, and so assumes only that the model is causal."""

    reads_on = True

    def encode(self, contexts: Sequences) -> Encoded:
        """The tokens, and how many each context has."""
        return self.padded(contexts)[0], self.tensor(contexts.lengths)

    def summary(self, encoded: Encoded) -> Float[Tensor, "context width"]:
        count = len(encoded[0])
        one_token = Sequences(np.full(count, self.end), np.ones(count, np.int64))
        return standardised(self.features(encoded, one_token, np.arange(count)))

    def features(
        self, encoded: Encoded, responses: Sequences, rows: Integers, dropout: Dropout = no_dropout
    ) -> Float[Tensor, "token width"]:
        contexts, lengths = (each.index_select(0, self.tensor(rows)) for each in encoded)
        # All padding comes after the real tokens, which can't see it, so no mask is needed.
        tokens = nn.functional.pad(contexts, (0, int(responses.lengths.max())), value=self.end)
        of_row = self.tensor(responses.rows)
        places = lengths[of_row] + self.tensor(responses.positions)
        tokens[of_row, places] = self.tensor(responses.tokens)
        features = self.run(tokens.numel(), input_ids=tokens[:, :-1], use_cache=False)
        return features[of_row, places - 1]

    def cached_decoder(self, encoded: Encoded, rows: Tensor) -> Decoder:
        return _PlainDecoder(self, encoded, rows)


class _PlainDecoder(Decoder):
    """Pads on the left and keeps the model's own kind of cache, as `generate` does."""

    def __init__(self, policy: PlainCausal, encoded: Encoded, rows: Tensor) -> None:
        self._policy, (tokens, lengths) = policy, encoded
        self._has_positions = "position_ids" in inspect.signature(policy.model.forward).parameters
        self._cache = DynamicCache(config=policy.model.config)
        sources = torch.arange(-tokens.shape[1], 0, device=rows.device) + lengths[:, None]
        self._mask = (sources >= 0).long()
        self._firsts = self._run(tokens.gather(1, sources.clamp_min(0))).index_select(0, rows)
        self.keep(rows)

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            return self._firsts
        self._mask = nn.functional.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None])

    def keep(self, rows: Tensor) -> None:
        self._mask = self._mask.index_select(0, rows)
        self._cache.reorder_cache(rows)

    def _run(self, tokens: Int[Tensor, "row new"]) -> Float[Tensor, "row width"]:
        policy = self._policy
        inputs = {"input_ids": tokens, "attention_mask": self._mask, policy.cache_name: self._cache}
        if self._has_positions:
            positions = (self._mask.cumsum(dim=1) - 1).clamp_min(0)
            inputs["position_ids"] = positions[:, -tokens.shape[1] :]
        return policy.run(**inputs, use_cache=True)[:, -1]
