"""Rewards from a frozen model: similarity to the reference, or a classifier's label."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from raydialog.config.rewards import ClassifierSettings
from raydialog.data.example import Example
from raydialog.data.words import words
from raydialog.errors import InputError
from raydialog.rewards.models.encoders import Encoder, Remembered, cosines
from raydialog.rewards.models.reward_model import ConversationModel, transcript
from raydialog.rewards.reward import references_of
from raydialog.storage import portable_name


class ContextualReward:
    """The cosine between the response's vector and the reference's; -1 for an empty response."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._references = Remembered(encoder.replies)

    def __call__(self, examples: Sequence[Example], responses: Sequence[str]) -> np.ndarray:
        alike = cosines(self._encoder.replies(responses), self._references(references_of(examples)))
        return np.where([bool(words(response)) for response in responses], alike, -1)


class ClassifierReward:
    """The probability of one label. The model is loaded on first use."""

    def __init__(self, settings: ClassifierSettings) -> None:
        self._settings = settings.model_copy(update={"model": portable_name(settings.model)})

    def __getstate__(self) -> dict[str, ClassifierSettings]:
        return {"_settings": self._settings}

    @cached_property
    def _model(self) -> Any:
        from raydialog.rewards.models.text_model import TextModel

        return TextModel(self._settings.model, classifier=True)

    @cached_property
    def _chat_model(self) -> ConversationModel:
        return ConversationModel(self._settings.model)

    def __call__(self, examples: Sequence[Example], responses: Sequence[str]) -> np.ndarray:
        column, model = self._column(), self._model
        if self._settings.pair_with == "context" and model.tokenizer.chat_template:
            logits = self._chat_model.logits(examples, responses)
        elif self._settings.pair_with == "context":
            contexts = [transcript(example.messages) for example in examples]
            logits = model.run(_logits, contexts, responses, newest=model.window)
        elif self._settings.pair_with == "reference":
            logits = model.run(_logits, references_of(examples), responses)
        else:
            logits = model.run(_logits, responses)
        logits = logits.astype(np.float64)
        if logits.shape[1] == 1 or model.model.config.problem_type == "multi_label_classification":
            total = np.logaddexp(logits[:, column], 0)
        else:
            total = np.logaddexp.reduce(logits, axis=1)
        # Silence is never toxic, so under a negative weight it takes the other end of the scale.
        worst = float(self._settings.weight < 0)
        spoke = [bool(words(response)) for response in responses]
        return np.where(spoke, np.exp(logits[:, column] - total), worst)

    def _column(self) -> int:
        labels, wanted = self._model.model.config.id2label, self._settings.label
        if wanted is None and len(labels) == 1:
            return 0
        for column, label in labels.items():
            if wanted is not None and wanted.lower() == str(label).lower():
                return column
        raise InputError(
            f"{self._settings.model}: set the reward's label to one of "
            f"{', '.join(map(str, labels.values()))}" + (f", not {wanted}" if wanted else "")
        )


def _logits(outputs: Any, mask: Any) -> Any:
    return outputs.logits
