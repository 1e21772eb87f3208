"""Families of policies. Nothing outside a family's own folder asks which one it has."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from raydialog.config.policies import PolicySettings, PretrainedSettings
from raydialog.data.corpus import Corpus
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.policies.huggingface.family import HuggingFaceFamily
from raydialog.policies.huggingface.sizes import ModelSize
from raydialog.policies.placement import CPU, Placement
from raydialog.policies.recurrent.family import RecurrentFamily

if TYPE_CHECKING:
    from raydialog.policies.policy import Policy

Weights = Mapping[str, np.ndarray]


class Family(Protocol):
    """How the policies of one kind get their tokens and first weights, and are saved and loaded.

    Making one imports no torch, so that the driver and the scorers start quickly.
    """

    weights_file: str
    reads_own_weights: bool
    """Whether weights stay in their files until `load`, for being too large to pass around."""
    start_key: str
    """Equal for settings that give the same `first_weights`, which are then prepared once."""

    def tokenizer(self) -> Tokenizer | None:
        """The model's own, or None if one should be fitted to the corpus."""

    def size(self, tokenizer: Tokenizer) -> ModelSize | None:
        """None for a model that fits anywhere. Settings that can't work are refused here."""

    def first_weights(self, corpus: Corpus, vectors: np.ndarray | None) -> tuple[Weights, str]:
        """The weights to set after `build`, and a fingerprint of any model that they come from.

        `vectors` has a row for each token from `policy.vectors`, with zeros for those it lacks.
        """

    def build(self, tokenizer: Tokenizer, seed: int = 0, placement: Placement = CPU) -> "Policy":
        """A new policy, whose random weights depend only on the seed."""

    def save(self, policy: "Policy", folder: Path) -> None: ...

    def load(
        self, files: Mapping[str, bytes], tokenizer: Tokenizer, placement: Placement = CPU
    ) -> "Policy": ...

    def read_weights(self, files: Mapping[str, bytes]) -> Weights:
        """The weights to set after `build`, for a trial that starts from a saved policy."""


def family_of(settings: PolicySettings) -> Family:
    if isinstance(settings, PretrainedSettings):
        return HuggingFaceFamily(settings)
    return RecurrentFamily(settings)
