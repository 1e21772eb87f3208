"""A decoder-only model as a policy, which runs a context once however many responses it gets.

The model is given a batch's tokens as one sequence with no padding, and their positions. Everything
but attention treats each token alone, and the attention here decides what each of them sees. So
contexts that begin alike, as with one system prompt, share those tokens too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface

from raydialog.policies.huggingface.layers import masked_attention
from raydialog.policies.huggingface.products import Products, hashed
from raydialog.policies.huggingface.transformer import GrowingLayer, Transformer, standardised
from raydialog.policies.policy import Decoder, Dropout, Encoded, no_dropout
from raydialog.sequences import Integers, Sequences, positions_within

ATTENTION = "raydialog_packed"
_FLAT_SHARE = 0.6
"""Rows are causal, so a fused kernel skips nearly half of their pairs of tokens."""
_MOST_FLAT_TOKENS = 2048
"""One row needs a mask, whose size is the square of its length."""
States = Float[Tensor, "row head slot width"]


@dataclass(frozen=True)
class Grid:
    """Tokens laid out in rows, for attention. An empty slot repeats the first token."""

    sources: Int[Tensor, "row slot"]
    places: Int[Tensor, " token"]

    @classmethod
    def of(cls, rows: Integers, slots: Integers, height: int, device: torch.device) -> "Grid":
        sources = np.zeros((height, slots.max() + 1), np.int64)
        sources[rows, slots] = np.arange(len(rows))
        places = rows * sources.shape[1] + slots
        return cls(torch.from_numpy(sources).to(device), torch.from_numpy(places).to(device))

    @classmethod
    def shared(cls, sequences: Sequences, device: torch.device) -> tuple["Grid", Integers]:
        """A grid in which rows that begin alike share those tokens, and which tokens it needs."""
        originals = sequences.originals()
        needed, sources = np.unique(originals, return_inverse=True)
        table = np.zeros((len(sequences), sequences.lengths.max()), np.int64)
        table[sequences.rows, sequences.positions] = sources
        places = (sequences.rows * table.shape[1] + sequences.positions)[needed]
        return cls(torch.from_numpy(table).to(device), torch.from_numpy(places).to(device)), needed

    def spread(self, values: Float[Tensor, "token ..."]) -> Float[Tensor, "row slot ..."]:
        return values.index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)

    def spread_states(self, states: Float[Tensor, "1 head token width"]) -> States:
        return self.spread(states[0].transpose(0, 1)).transpose(1, 2)

    def gather(self, values: Float[Tensor, "row slot ..."]) -> Float[Tensor, "token ..."]:
        return values.flatten(0, 1).index_select(0, self.places)

    def earlier(self) -> Bool[Tensor, "token token"]:
        """For each token, those of its row up to and including it."""
        width, count = self.sources.shape[1], len(self.places)
        slots, tokens = self.places % width, torch.arange(count, device=self.places.device)
        return (self.sources[self.places // width][:, slots] == tokens) & (slots <= slots[:, None])

    def sums(self, values: Int[Tensor, " token"]) -> Int[Tensor, " token"]:
        """The sum along each token's row, up to and including it."""
        return self.gather(self.spread(values).cumsum(dim=1))


@dataclass
class Packing:
    """How one forward pass attends."""

    grid: Grid
    sees: Bool[Tensor, "row 1 slot key"] | None
    """None for each slot to see its own row up to itself."""
    with_past: Callable[[int, States, States], tuple[States, ...]]
    """From a layer's number and its new keys and values, all that its queries may attend to."""
    prefixes: Int[Tensor, " token"]
    """For each token, a hash of all the tokens up to it."""
    layers: dict[nn.Module, int] = field(default_factory=dict)
    """The number of each layer met so far. With activation checkpointing, each comes twice."""
    _masks: dict[int, Tensor] = field(default_factory=dict)

    def mask(self, repeats: int, dtype: torch.dtype) -> Float[Tensor, "row 1 repeats*slot key"]:
        """`sees` as a term of the attention's logits, made once for all the layers."""
        assert self.sees is not None
        if repeats not in self._masks:
            mask = torch.where(self.sees, 0.0, -torch.inf).to(dtype)
            self._masks[repeats] = mask.repeat(1, 1, repeats, 1)
        return self._masks[repeats]


def attend(
    layer: nn.Module,
    queries: Float[Tensor, "1 head token width"],
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None = None,
    *,
    packing: Packing,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "1 token head width"], None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("its attention has a cap or sinks")
    queries, keys, values = (
        packing.grid.spread_states(states.to(values.dtype)) for states in (queries, keys, values)
    )
    number = packing.layers.setdefault(layer, len(packing.layers))
    keys, values = packing.with_past(number, keys, values)
    if packing.sees is None:
        attended = nn.functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scaling, enable_gqa=True
        )
    else:
        # Heads that share their keys go in as further slots: fused kernels take no mask otherwise.
        shape, sharing = queries.shape, queries.shape[1] // keys.shape[1]
        slots = queries.reshape(shape[0], keys.shape[1], -1, shape[3])
        mask = packing.mask(sharing, values.dtype)
        attended = masked_attention(slots, keys, values, mask, scaling)
        attended = attended.reshape(*shape[:3], -1)
    return packing.grid.gather(attended.transpose(1, 2))[None], None


AttentionInterface.register(ATTENTION, attend)


class Causal(Transformer):
    """A decoder-only model, such as GPT-2 or Llama."""

    reads_on = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._products = Products()

    def keeping_products(self) -> AbstractContextManager[None]:
        # With bf16 or a GPU, the learner's forward pass is a small part of a step.
        is_worthwhile = self.device.type == "cpu" and self.precision == torch.float32
        return self._products.keeping(self.size.reused_tokens * is_worthwhile)

    def forget_products(self) -> None:
        self._products.forget()

    def encode(self, contexts: Sequences) -> Encoded:
        """The last features, the tokens, which are real, and each layer's keys and values."""
        past: dict[int, tuple[States, ...]] = {}

        grid, needed = Grid.shared(contexts, self.device)
        tokens, positions = (self.tensor(a[needed]) for a in (contexts.tokens, contexts.positions))
        # Rows repeat the tokens that they share, so where those are many, one row is less work.
        count, (height, width) = len(needed), grid.sources.shape
        is_less_work = count**2 < height * width**2 * _FLAT_SHARE
        is_flat = self.device.type == "cpu" and is_less_work and count <= _MOST_FLAT_TOKENS

        def keep(layer: int, *both: States) -> tuple[States, ...]:
            past.setdefault(layer, tuple(map(grid.spread_states, both)) if is_flat else both)
            return both

        packing = Packing(grid, None, keep, grid.sums(hashed(tokens, positions)))
        if is_flat:
            one_row = Grid.of(np.zeros(count, np.int64), np.arange(count), 1, self.device)
            packing = replace(packing, grid=one_row, sees=grid.earlier()[None, None])
        features = self.run_packed(tokens, positions, packing)
        lasts = grid.sources.gather(1, self.tensor(contexts.lengths - 1)[:, None])[:, 0]
        layers = chain.from_iterable(past.values())
        return features.index_select(0, lasts), *self.padded(contexts), *layers

    def encode_after(
        self, contexts: Sequences, earlier: Sequences, encoded: Encoded, rows: Integers
    ) -> Encoded:
        # The last token is always read again, as its features are needed.
        kept = np.minimum(contexts.shared_lengths(earlier.take(rows)), contexts.lengths - 1)
        new = Sequences.slices(contexts.tokens, contexts.starts + kept, contexts.lengths - kept)
        width, slots = encoded[1].shape[1], np.arange(contexts.lengths.max())
        # Where each slot of a whole context is, among the earlier slots followed by the new ones.
        later = (slots - kept[:, None]).clip(max=new.lengths.max() - 1)
        sources = self.tensor(np.where(later < 0, slots, width + later))[:, None, :, None]
        past: list[Tensor] = []

        def keep(*both: States) -> None:
            past.extend(each.take_along_dim(sources, dim=2) for each in both)

        seen = self.tensor(np.arange(width) < kept[:, None])
        features = self._read_on(encoded, self.tensor(rows), seen, new, keep)
        return features.index_select(0, self.tensor(new.lasts)), *self.padded(contexts), *past

    def summary(self, encoded: Encoded) -> Float[Tensor, "context width"]:
        return standardised(encoded[0])

    def features(
        self, encoded: Encoded, responses: Sequences, rows: Integers, dropout: Dropout = no_dropout
    ) -> Float[Tensor, "token width"]:
        contexts = self.tensor(rows)
        firsts, _, real = (state.index_select(0, contexts) for state in encoded[:3])
        later = responses.positions > 0
        if not later.any():
            return firsts
        # The inputs are the tokens that have another after them.
        inputs = Sequences(responses.tokens[np.roll(later, -1)], responses.lengths - 1)
        rest = self._read_on(encoded, contexts, real, inputs)
        order = np.where(later, len(firsts) + np.cumsum(later) - 1, responses.rows)
        return torch.cat([firsts, rest]).index_select(0, self.tensor(order))

    def _read_on(
        self,
        encoded: Encoded,
        rows: Int[Tensor, " row"],
        seen: Bool[Tensor, "row slot"],
        inputs: Sequences,
        keep: Callable[[States, States], None] = lambda keys, values: None,
    ) -> Float[Tensor, "token width"]:
        """The features of tokens that follow the `seen` slots of these rows of the contexts."""

        def with_context(layer: int, keys: States, values: States) -> tuple[States, States]:
            past = (state.index_select(0, rows) for state in encoded[3 + 2 * layer :][:2])
            both = torch.cat([next(past), keys], dim=2), torch.cat([next(past), values], dim=2)
            keep(*both)
            return both

        grid = Grid.of(inputs.rows, inputs.positions, len(inputs), self.device)
        height, slots = grid.sources.shape
        own = seen.new_ones(slots, slots).tril().expand(height, -1, -1)
        sees = torch.cat([seen[:, None].expand(-1, slots, -1), own], dim=2)[:, None]
        tokens, owners = self.tensor(inputs.tokens), self.tensor(inputs.rows)
        positions = seen.sum(dim=1)[owners] + self.tensor(inputs.positions)
        prefixes = _hash_of(encoded[1][rows], seen)[owners] + grid.sums(hashed(tokens, positions))
        return self.run_packed(tokens, positions, Packing(grid, sees, with_context, prefixes))

    def cached_decoder(self, encoded: Encoded, rows: Tensor) -> Decoder:
        return _CausalDecoder(self, encoded, rows)

    def run_packed(
        self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"], packing: Packing
    ) -> Float[Tensor, "token width"]:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        # Attention also keeps each row's keys and values, at about a tenth of a token's cost.
        keys = packing.grid.sources if packing.sees is None else packing.sees[:, 0, 0]
        kept = len(tokens) + keys.numel() // 10
        # A checkpointed block must do the same both times that it runs.
        is_checkpointed = self.checkpoints(kept)
        with nullcontext() if is_checkpointed else self._products.reading(packing.prefixes):
            return self.run(kept, **inputs, use_cache=False, packing=packing)[0]


def _hash_of(
    tokens: Int[Tensor, "row slot"], seen: Bool[Tensor, "row slot"]
) -> Int[Tensor, " row"]:
    return (hashed(tokens, seen.cumsum(dim=1) - 1) * seen).sum(dim=1)


class _CausalDecoder(Decoder):
    """A `Decoder` that keeps the keys of a context and all its responses in one masked row.

    So the context's keys are read once a step, and dropping or forking a response moves none.
    """

    def __init__(self, policy: Causal, encoded: Encoded, rows: Tensor) -> None:
        self._policy = policy
        self._firsts, tokens, self._sees, *past = encoded
        self._prefixes = _hash_of(tokens, self._sees)
        self._layers = [GrowingLayer() for _ in past[::2]]
        for layer, keys, values in zip(self._layers, past[::2], past[1::2], strict=True):
            layer.update(keys, values)
        self._contexts = np.arange(len(self._firsts))
        self.keep(rows)

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            return self._firsts.index_select(0, self._policy.tensor(self._contexts))
        positions = self._sees.sum(dim=1)
        self._sees = torch.cat([self._sees, self._own], dim=1)
        self._prefixes = self._prefixes + hashed(tokens, positions)
        sees = self._grid.spread(self._sees)[:, None]
        packing = Packing(self._grid, sees, self._with_past, self._prefixes)
        return self._policy.run_packed(tokens, positions, packing)

    def keep(self, rows: Tensor) -> None:
        self._sees, self._prefixes = self._sees.index_select(0, rows), self._prefixes[rows]
        self._contexts = contexts = self._contexts[rows.cpu().numpy()]
        slots = np.empty_like(contexts)
        slots[np.argsort(contexts, kind="stable")] = positions_within(np.bincount(contexts))
        self._grid = Grid.of(contexts, slots, len(self._firsts), rows.device)
        self._own = nn.functional.one_hot(self._policy.tensor(slots), int(slots.max()) + 1).bool()

    def _with_past(self, layer: int, keys: States, values: States) -> tuple[States, States]:
        return self._layers[layer].update(keys, values)
