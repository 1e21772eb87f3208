"""Frozen encoders, which turn a whole reply or context into one vector."""

import hashlib
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from raydialog.config.card import CARD
from raydialog.data.example import Message
from raydialog.data.readers.turns import as_messages
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.policies.model_folder import ModelFolder
from raydialog.rewards.reward import Contexts
from raydialog.storage import portable_name, user_path

CONTEXT_TOKENS = 96
MEMORY_BYTES = 128 << 20


class Encoder(Protocol):
    """Turns texts into vectors that don't depend on the others in the call. It can be pickled."""

    def replies(self, texts: Sequence[str], /) -> Float[np.ndarray, "reply width"]: ...

    def contexts(self, contexts: Contexts, /) -> Float[np.ndarray, "context width"]: ...


def open_encoder(name: str) -> Encoder:
    """The encoder that a setting or an ADEM folder names."""
    if os.path.exists(user_path(name) / CARD):  # noqa: PTH110 (never raises)
        return PolicyEncoder(ModelFolder.read(name))
    return PretrainedEncoder(portable_name(name))


def cosines(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The cosine between each pair of matching rows."""
    norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return (ours * theirs).sum(axis=1) / np.maximum(norms, 1e-12)


class PretrainedEncoder:
    """The mean of a Hugging Face encoder's last layer, at unit length. Loaded on first use."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getstate__(self) -> dict[str, str]:
        return {"name": self.name}

    @cached_property
    def _model(self) -> Any:
        from raydialog.rewards.models.text_model import TextModel

        return TextModel(self.name)

    def replies(self, texts: Sequence[str]) -> np.ndarray:
        return self._model.run(_pooled, texts)

    def contexts(self, contexts: Contexts) -> np.ndarray:
        texts = [" ".join(turns) for turns in contexts]
        return self._model.run(_pooled, texts, newest=CONTEXT_TOKENS)


def _pooled(outputs: Any, mask: Any) -> Any:
    sums = (outputs.last_hidden_state * mask[..., None]).sum(1)
    return sums / sums.norm(dim=1, keepdim=True).clamp(min=1e-12)


class Remembered:
    """An encoder's method that encodes each input once, and forgets the least recently used."""

    def __init__(self, encode: Callable[[Any], np.ndarray]) -> None:
        self._encode = encode
        self._vectors: OrderedDict[bytes, np.ndarray] = OrderedDict()

    def __call__(self, inputs: Sequence[Any]) -> np.ndarray:
        keys = [hashlib.sha256(repr(item).encode()).digest() for item in inputs]
        new = {
            key: item for key, item in zip(keys, inputs, strict=True) if key not in self._vectors
        }
        if new:
            # Copied, or one remembered row would keep its whole batch alive.
            rows = map(np.copy, self._encode(list(new.values())))
            self._vectors.update(zip(new, rows, strict=True))
        vectors = np.stack([self._vectors[key] for key in keys])
        for key in keys:
            self._vectors.move_to_end(key)
        while len(self._vectors) * vectors[0].nbytes > MEMORY_BYTES:
            self._vectors.popitem(last=False)
        return vectors


class RememberingEncoder:
    """An `Encoder` that keeps its latest vectors in memory."""

    def __init__(self, encoder: Encoder) -> None:
        self.replies, self.contexts = Remembered(encoder.replies), Remembered(encoder.contexts)


class PolicyEncoder:
    """The policy's vector for a context, at unit length. A reply is a context of one turn."""

    def __init__(self, saved: ModelFolder) -> None:
        self._saved = saved

    def __getstate__(self) -> dict[str, ModelFolder]:
        return {"_saved": self._saved}

    @cached_property
    def _model(self) -> tuple[Tokenizer, Any]:
        tokenizer = self._saved.tokenizer()
        return tokenizer, self._saved.policy(tokenizer)

    def replies(self, texts: Sequence[str]) -> np.ndarray:
        return self._encode([Message("assistant", text)] for text in texts)

    def contexts(self, contexts: Sequence[Sequence[str]]) -> np.ndarray:
        return self._encode(map(as_messages, contexts))

    def _encode(self, contexts: Iterable[Sequence[Message]]) -> np.ndarray:
        import torch  # Here, so that other rewards' scorers start without it.

        (tokenizer, policy), limit = self._model, self._saved.card.data.max_context
        # One at a time: a matrix product would round differently beside others.
        alone = (tokenizer.encode_contexts([turns], limit) for turns in contexts)
        with torch.inference_mode():
            vectors = torch.cat([policy.summary(policy.encode(tokens)) for tokens in alone])
            return torch.nn.functional.normalize(vectors.float()).numpy()
