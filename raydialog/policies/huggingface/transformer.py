"""What causal and encoder-decoder models have in common as policies."""

import inspect
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import DynamicLayer

from raydialog.policies.decoding import Decoding, Generated
from raydialog.policies.huggingface import sizes
from raydialog.policies.huggingface.layers import LargeOutputLayer, LogitsTransform, output_of
from raydialog.policies.onednn import packing_weights
from raydialog.policies.policy import Decoder, Encoded, Policy
from raydialog.sequences import Sequences

_WANTS_FEATURES = ContextVar("wants_features", default=False)


class _Reached(Exception):
    """Carries the output layer's input out of a model's forward pass."""


def _stop_at_output(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if _WANTS_FEATURES.get():
        raise _Reached(inputs[0])


class Transformer(Policy):
    """Runs the model's own forward pass up to its output layer, and always without dropout."""

    small = False
    has_cache = True
    """False for a model whose cache we can't drive, which rereads a response for each token."""

    def __init__(self, model: Any, adapters: Any, end: int, transform: LogitsTransform) -> None:
        super().__init__()
        self.model, self.end, self._transform = model.eval(), end, transform
        self.adapters, self.size = adapters, sizes.ModelSize.of(model)
        self.output = output_of(model)
        self.output.register_forward_pre_hook(_stop_at_output)
        self.summary_width = self.output.in_features
        self._blocks = sizes.blocks_of(model)
        self.sparse_tables = (
            []
            if adapters
            else [
                module
                for module in model.modules()
                if isinstance(module, nn.Embedding)
                and len(module.weight) == len(self.output.weight)
            ]
        )
        """On a CPU, a dense gradient for these would cost a pass over the table for every call."""
        # transformers is renaming this argument.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self.cache_name = "cache" if is_renamed else "past_key_values"

    @property
    def ends(self) -> list[int]:
        return sorted(self.model.generation_config.eos_token_id)

    def output_layer(self) -> LargeOutputLayer:
        return LargeOutputLayer(self.output, self.precision, self._transform)

    def generate(self, encoded: Encoded, limit: int, how: Decoding) -> Generated:
        with packing_weights(len(encoded[0]) * max(how.count, how.beams)):
            return super().generate(encoded, limit, how)

    def decoder(self, encoded: Encoded, rows: Int[Tensor, " row"]) -> Decoder:
        if self.has_cache:
            return self.cached_decoder(encoded, rows)
        return _RereadingDecoder(self, encoded, rows)

    @abstractmethod
    def cached_decoder(self, encoded: Encoded, rows: Int[Tensor, " row"]) -> Decoder:
        """As `decoder`, for a model that keeps what it has read."""

    def run(self, tokens: int = 0, **inputs: Any) -> Tensor:
        """The features at each position. `tokens` is how many a backward pass would need."""
        token = _WANTS_FEATURES.set(True)
        try:
            with self.computing(tokens):
                self.model(**inputs)
        except _Reached as reached:
            features, scale = reached.args[0].float(), self._transform.scale
            return features if scale == 1 else features * scale
        finally:
            _WANTS_FEATURES.reset(token)
        raise RuntimeError("the model never used its output layer")

    @contextmanager
    def computing(self, tokens: int) -> Iterator[None]:
        """Compute in the policy's precision, and checkpoint activations that would be too large."""
        for table in self.sparse_tables:
            table.sparse = table.weight.is_cpu
        blocks = self._blocks if self.checkpoints(tokens) else []
        # transformers' own checkpointing works only in training mode, which has dropout.
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        try:
            with torch.autocast(self.device.type, torch.bfloat16, self.precision == torch.bfloat16):
                yield
        finally:
            for block in blocks:
                del block.forward

    def checkpoints(self, tokens: int) -> bool:
        """Whether a pass over so many tokens would keep only each block's input."""
        if not torch.is_grad_enabled():
            return False
        device = self.device.type
        capacity = torch.cuda.get_device_properties().total_memory if device == "cuda" else 0
        room = sizes.activation_room(device, capacity)
        return self.size.activation_bytes(tokens, self.precision.itemsize) > room

    def padded(self, sequences: Sequences) -> tuple[Int[Tensor, "row at"], Bool[Tensor, "row at"]]:
        """The tokens, padded on the right, and which are real."""
        real = np.arange(sequences.lengths.max()) < sequences.lengths[:, None]
        tokens = np.full(real.shape, self.end)
        tokens[real] = sequences.tokens
        return self.tensor(tokens), torch.from_numpy(real).to(self.device)


class _RereadingDecoder(Decoder):
    def __init__(self, policy: Transformer, encoded: Encoded, rows: Tensor) -> None:
        self._policy, self._encoded, self._rows = policy, encoded, rows.cpu().numpy()
        self._written = np.zeros((len(rows), 0), np.int64)

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is not None:
            self._written = np.column_stack([self._written, tokens.cpu().numpy()])
        # What predicts the next token doesn't depend on which it is.
        responses = Sequences.of(np.pad(self._written, ((0, 0), (0, 1))).tolist())
        features = self._policy.features(self._encoded, responses, self._rows)
        return features[self._policy.tensor(responses.lasts)]

    def keep(self, rows: Tensor) -> None:
        kept = rows.cpu().numpy()
        self._rows, self._written = self._rows[kept], self._written[kept]


def standardised(states: Float[Tensor, "context width"]) -> Float[Tensor, "context width"]:
    """Normalise states for a critic, which a transformer's largest features would saturate."""
    return nn.functional.layer_norm(states.float(), states.shape[1:])


class GrowingLayer(DynamicLayer):
    """One layer's keys and values, with room to spare so that a new token copies no old ones."""

    keys: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        if not self.buffers or stop > self.buffers[0].shape[2]:
            shapes = ((*new.shape[:2], 2 * stop + 16, new.shape[3]) for new in (keys, values))
            self.buffers = [values.new_empty(shape) for shape in shapes]
            if start:
                self._write(0, self.keys, self.values)
        self._write(start, keys, values)
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self.buffers)
        self.is_initialized = True
        return self.keys, self.values

    def _write(self, start: int, *states: Tensor) -> None:
        for buffer, state in zip(self.buffers, states, strict=True):
            buffer[:, :, start : start + state.shape[2]] = state
