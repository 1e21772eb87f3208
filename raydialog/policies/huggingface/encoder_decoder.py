"""An encoder-decoder model, such as T5, as a policy."""

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from raydialog.policies.huggingface.transformer import GrowingLayer, Transformer, standardised
from raydialog.policies.policy import Decoder, Dropout, Encoded, keep_rows, no_dropout
from raydialog.policies.recurrent.layers import decoder_inputs
from raydialog.sequences import Integers, Sequences


class EncoderDecoder(Transformer):
    @property
    def start(self) -> int:
        return self.model.generation_config.decoder_start_token_id

    def encode(self, contexts: Sequences) -> Encoded:
        """Each token's state, and which are real."""
        tokens, real = self.padded(contexts)
        with self.computing(tokens.numel()):
            states = self.model.get_encoder()(input_ids=tokens, attention_mask=real)
        return states.last_hidden_state, real

    def summary(self, encoded: Encoded) -> Float[Tensor, "context width"]:
        memory, real = encoded
        return standardised((memory * real[:, :, None]).sum(dim=1) / real.sum(dim=1, keepdim=True))

    def features(
        self, encoded: Encoded, responses: Sequences, rows: Integers, dropout: Dropout = no_dropout
    ) -> Float[Tensor, "token width"]:
        memory, real = (state.index_select(0, self.tensor(rows)) for state in encoded)
        inputs, written = self.padded(decoder_inputs(responses, self.start))
        return self.run(
            inputs.numel() + real.numel() // 4,  # Each layer keeps the memory's keys and values.
            encoder_outputs=BaseModelOutput(memory),
            attention_mask=real,
            decoder_input_ids=inputs,
            use_cache=False,
        )[written]

    def cached_decoder(self, encoded: Encoded, rows: Tensor) -> Decoder:
        return _CrossDecoder(self, encoded, rows)


class _CrossDecoder(Decoder):
    def __init__(self, policy: EncoderDecoder, encoded: Encoded, rows: Tensor) -> None:
        self._policy = policy
        self._memory, self._real = encoded
        self._own, self._cross = Cache(layer_class_to_replicate=GrowingLayer), DynamicCache()
        self._cache = {policy.cache_name: EncoderDecoderCache(self._own, self._cross)}
        # A context's responses share their first step, which makes the context's keys and values.
        starts = torch.full((len(self._real),), policy.start, device=rows.device)
        self._firsts = self.step(starts).index_select(0, rows)
        self.keep(rows)

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            return self._firsts
        return self._policy.run(
            encoder_outputs=BaseModelOutput(self._memory),
            attention_mask=self._real,
            decoder_input_ids=tokens[:, None],
            use_cache=True,
            **self._cache,
        )[:, 0]

    def keep(self, rows: Tensor) -> None:
        # From now on the model takes only its shape from the memory.
        self._memory = self._memory[:1].expand(len(rows), -1, -1)
        self._real = self._real.index_select(0, rows)
        for layer in self._cross.layers:
            layer.keys, layer.values = keep_rows([layer.keys, layer.values], rows)
        for layer in self._own.layers:
            length = layer.get_seq_length()
            layer.buffers = keep_rows(layer.buffers, rows)
            layer.keys, layer.values = (buffer[:, :, :length] for buffer in layer.buffers)
