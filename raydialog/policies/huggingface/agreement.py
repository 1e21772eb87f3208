"""Choosing the fastest way to run a model that gives what the model's own forward pass does."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from raydialog.data.corpus import Batch
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.policies.huggingface.causal import ATTENTION, Causal
from raydialog.policies.huggingface.encoder_decoder import EncoderDecoder
from raydialog.policies.huggingface.layers import (
    FastLinear,
    LogitsTransform,
    output_of,
    speed_up,
)
from raydialog.policies.huggingface.plain import PlainCausal
from raydialog.policies.huggingface.transformer import Transformer
from raydialog.sequences import Sequences

_TOLERANCE = 0.01


class UnsupportedError(Exception):
    """Why a model can't be a policy."""


@torch.no_grad()
def fastest_policy(model: Any, adapters: Any, tokenizer: Tokenizer) -> Transformer:
    """The first of the ways to run this model that agrees with it on an example."""
    batch = _example(tokenizer)
    with _in_float32(model):
        transform = _logits_transform(model)
        pairs = zip(batch.contexts, batch.references, strict=True)
        expected = torch.cat([_own_logits(model, *pair) for pair in pairs]).log_softmax(dim=1)
    speed_up(model)
    if adapters:
        from raydialog.policies.huggingface.lora import fuse_adapters  # peft takes seconds.

        fuse_adapters(model)
    for policy in _candidates(model, adapters, tokenizer.end, transform):
        with _in_float32(model):
            problem = _disagreement(policy, batch, expected)
        if not problem:
            return policy
    raise UnsupportedError(problem)


@torch.no_grad()
def plain_policy(model: Any, adapters: Any, tokenizer: Tokenizer) -> Transformer:
    """A policy that calls each of the model's layers once for a batch, whatever is in it."""
    kind = EncoderDecoder if model.config.is_encoder_decoder else PlainCausal
    model.set_attn_implementation(_own_attention(model))
    return kind(model, adapters, tokenizer.end, _logits_transform(model))


def _candidates(
    model: Any, adapters: Any, end: int, transform: LogitsTransform
) -> Iterator[Transformer]:
    is_causal = not model.config.is_encoder_decoder
    if is_causal and model.is_backend_compatible():
        model.set_attn_implementation(ATTENTION)
        yield Causal(model, adapters, end, transform)
    if is_causal:
        model.set_attn_implementation(_own_attention(model))
    policy = (PlainCausal if is_causal else EncoderDecoder)(model, adapters, end, transform)
    yield policy
    policy.has_cache = False
    yield policy


def _own_attention(model: Any) -> str:
    """torch's fused attention drops a cap without a word, and a short example wouldn't show it."""
    has_cap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not has_cap else "eager"


def _example(tokenizer: Tokenizer) -> Batch:
    """A small batch of ordinary text. On arbitrary tokens, a model can magnify rounding."""
    text = "We would like to book a room by the sea for two nights"
    tokens = np.resize(tokenizer.encode_responses([text], 12).tokens, 12).tolist()
    return Batch(Sequences.of([tokens[:7], tokens[:3]]), Sequences.of([tokens[7:9], tokens[3:6]]))


def _logits_transform(model: Any) -> LogitsTransform:
    """Find what the model does after its output layer, by putting known logits in its place."""
    layer = output_of(model)
    if type(layer) not in (nn.Linear, FastLinear):
        raise UnsupportedError("its output layer is not a linear one")
    ramp = torch.linspace(-100, 100, layer.out_features, device=layer.weight.device)
    given = torch.stack([*(torch.full_like(ramp, value) for value in (0, 1, 1e6, 2e6)), ramp])
    with layer.register_forward_hook(lambda *_: given[None].clone()):
        found = _own_logits(model, [3], [4] * len(given))
    _, one, large, larger = (found[:4, 0] - found[0, 0]).tolist()
    cap = large if large == larger else None
    scale = cap * math.atanh(one / cap) if cap and abs(one) < cap else large / 1e6
    scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-5) else scale
    transform = LogitsTransform(scale, cap, found[0] if found[0].any() else None)
    is_known = found.shape == given.shape and torch.allclose(
        transform.after_scaling(ramp * scale), found[-1], atol=1e-3
    )
    if not is_known or (scale != 1 and layer.bias is not None):
        raise UnsupportedError("it does more than scale, cap and shift its output layer's logits")
    return transform


def _disagreement(policy: Transformer, batch: Batch, expected: Tensor) -> str | None:
    """How the policy differs from its model, in teacher forcing or in decoding, if it does."""
    *_, last = batch.references
    try:
        encoded = policy.encode(batch.contexts)
        forced = policy.features(encoded, batch.references, np.arange(2))
        decoder = policy.decoder(encoded, policy.tensor(np.arange(2)))
        stepped = [decoder.step(None)[1:], decoder.step(policy.tensor(np.full(2, last[0])))[1:]]
        decoder.keep(policy.tensor(np.array([1])))
        stepped.append(decoder.step(policy.tensor(np.array(last[1:2]))))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever a model that we don't know makes of our inputs.
        return str(error).partition("\n")[0] or type(error).__name__
    found = policy.output_layer().logits(torch.cat([forced, *stepped])).log_softmax(dim=1)
    agrees = torch.allclose(found, torch.cat([expected, expected[-len(last) :]]), atol=_TOLERANCE)
    return None if agrees else "what it predicts for a token depends on later tokens or on padding"


def _own_logits(model: Any, context: list[int], response: list[int]) -> Float[Tensor, "token word"]:
    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id
        inputs = {"input_ids": context, "decoder_input_ids": [start, *response[:-1]]}
    else:
        inputs = {"input_ids": context + response[:-1]}
    tensors = {name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}
    return model(**tensors, use_cache=False).logits[0, -len(response) :]


def _in_float32(model: Any) -> AbstractContextManager[Any]:
    """Compute in float32, as bf16's rounding would hide a small error."""
    return _Upcasting() if model.dtype == torch.bfloat16 else nullcontext()


class _Upcasting(TorchFunctionMode):
    """Turns bf16 tensors into float32 as each is used, so that no whole model is ever copied."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def upcast(values: Any) -> Any:
            return tree_map_only(
                Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t, values
            )

        # These only look at a weight, or pick from it.
        if function.__name__ in ("embedding", "__get__", "__len__", "numel"):
            found = function(*args, **kwargs or {})
            return torch.float32 if found is torch.bfloat16 else upcast(found)
        return function(*upcast(args), **upcast(kwargs or {}))
