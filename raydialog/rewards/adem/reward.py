"""A fitted ADEM as a reward."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from raydialog.data.example import Example
from raydialog.errors import InputError
from raydialog.rewards.adem.features import features_of, probe
from raydialog.rewards.adem.folder import DESCRIPTION, Fitted
from raydialog.rewards.adem.ratings import Exchange
from raydialog.rewards.adem.scorers import Ensemble
from raydialog.rewards.models.encoders import RememberingEncoder, open_encoder
from raydialog.rewards.reward import PartlyTrusted, references_of

ENCODER_TOLERANCE = 1e-3


class AdemReward:
    """The predicted rating, trusted where the ensemble agrees. The folder is read once, here."""

    def __init__(self, folder: Path, max_disagreement: float | None = None) -> None:
        self._folder, self._fitted = str(folder), Fitted.load(folder)
        self._limit = (
            self._fitted.max_disagreement if max_disagreement is None else max_disagreement
        )
        self._encoder = open_encoder(self._fitted.recipe.encoder)
        self._remembering = RememberingEncoder(self._encoder)
        self.fingerprint = self._fitted.fingerprint

    @cached_property
    def _ensemble(self) -> Ensemble:
        """The networks, loaded on first use so that each node checks its copy of the encoder."""
        then, now = self._fitted.arrays["probe"], probe(self._encoder)
        allowed = ENCODER_TOLERANCE * np.linalg.norm(then)
        if then.shape != now.shape or not np.linalg.norm(then - now) <= allowed:
            raise InputError(
                f"{self._folder}: the encoder {self._fitted.recipe.encoder} doesn't match the one "
                "that this ADEM was fitted with; restore it, or fit again"
            )
        try:
            return Ensemble.of(self._fitted)
        except RuntimeError as error:
            raise InputError(f"{self._folder}: the weights don't fit {DESCRIPTION}") from error

    def __call__(self, examples: Sequence[Example], responses: Sequence[str]) -> PartlyTrusted:
        contexts = (example.context for example in examples)
        return self.rate(
            list(map(Exchange.of, contexts, references_of(examples), responses, strict=True))
        )

    def rate(self, exchanges: Sequence[Exchange]) -> PartlyTrusted:
        predicted = self._ensemble.predict(
            features_of(exchanges, self._remembering, self._encoder.replies)
        )
        return PartlyTrusted(predicted.scores, predicted.disagreement <= self._limit)
