"""A trained model in use. Nothing here starts Ray."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from raydialog.config.data import ColumnSettings
from raydialog.config.loading import load_experiment
from raydialog.config.settings import SamplingSettings
from raydialog.data.corpus import Corpus, Split
from raydialog.data.example import Example, Message, Tools
from raydialog.data.prepare import prepare
from raydialog.data.readers.turns import as_messages
from raydialog.errors import InputError
from raydialog.evaluation.scores import summarise_scores
from raydialog.policies.decoding import Decoding
from raydialog.policies.stored import StoredModel
from raydialog.rewards.build import build_reward
from raydialog.rewards.function.callables import Callables
from raydialog.rewards.judge import log_usage
from raydialog.rewards.reward import Scores, WeightedRewards
from raydialog.sequences import Integers, Sequences
from raydialog.storage import Location
from raydialog.training.measuring import batches, measure, spaced
from raydialog.training.schedule import Stream
from raydialog.training.task import reference_bigrams
from raydialog.training.threads import compute_pool

log = logging.getLogger(__name__)

Context = str | Sequence[str | Message | Mapping[str, Any]]
_EVALUATION_KEYS = (
    *("data.path", "data.columns.", "data.max_", "data.split_version"),
    *("reward.", "sampling.", "train.evaluate_pairs"),
)


class Model:
    """A model that has been loaded, to write replies or be evaluated."""

    def __init__(self, folder: str | os.PathLike[str] | Location, device: str = "auto") -> None:
        self.stored = stored = StoredModel.find(folder)
        self.card, self.tokenizer = stored.card, stored.tokenizer
        self.policy = stored.policy(device)
        self._trained_on = stored.folder.trained_on() if stored.folder else None
        self._cpus = torch.get_num_threads()

    def reply(self, turns: Context, decoding: Decoding | None = None, tools: Tools = None) -> str:
        """The response to a conversation: its last turn, or all its turns, oldest first."""
        return next(self.replies([turns], decoding, [tools]))[0]

    def replies(
        self,
        contexts: Sequence[Context],
        decoding: Decoding | None = None,
        tools: Sequence[Tools] = (),
        most_tokens: int | None = None,
    ) -> Iterator[list[str]]:
        """`decoding.count` responses to each context in turn, best first for beam search."""
        chosen = decoding or Decoding()
        seed = np.random.SeedSequence(chosen.seed).generate_state(1)[0]

        def run(some: Integers) -> list[list[str]]:
            turns = [as_messages(contexts[index]) for index in some]
            how = replace(chosen, seed=Stream.ROLLOUTS.seed(seed, some[0]))
            offered = [tools[index] for index in some] if tools else ()
            texts = self.stored.write(self.policy, turns, offered, how, most_tokens)
            return [texts[start : start + how.count] for start in range(0, len(texts), how.count)]

        if contexts:
            pieces = batches(self.policy, np.arange(len(contexts)), max(chosen.beams, chosen.count))
            with compute_pool(self.policy, self._cpus) as pool:
                yield from chain.from_iterable(pool.map(run, pieces))

    def corpus(self, path: str | None = None, **changes: Any) -> Corpus:
        """The corpus that it was trained on, or another, in this model's tokens.

        `changes` are to the other settings under `data`.
        """
        if path:
            changes = {"path": path, "columns": ColumnSettings(), **changes}
        data = self.tokenizer.within_window(self.card.data.model_copy(update=changes))
        return prepare(data, self.tokenizer, may_stretch=True)

    def evaluate(
        self,
        corpus: Corpus,
        split: str,
        reward: WeightedRewards | None = None,
        sampling: SamplingSettings | None = None,
        most: int | None = None,
    ) -> dict[str, float]:
        """The metrics on a split, or on the `most` pairs of it, with those of any reward.

        Whatever the model was trained on is not scored as held out.
        """
        data = corpus.split(split)
        pairs = np.arange(len(data)) if split == "train" else self._held_out(data, split)
        pairs, sampling = spaced(pairs, most), (sampling or SamplingSettings()) if reward else None
        found = measure(self.policy, data, pairs, corpus.max_response, self._cpus, sampling)
        metrics = found.metrics(reference_bigrams(corpus.train))
        if reward is None:
            return metrics

        def score(examples: Sequence[Example], responses: Sequences) -> Scores:
            return reward.score(examples, self.tokenizer.decode(responses), responses)

        rewards = found.rewards(lambda rows: data.examples(pairs[rows]), score, reward.names)
        return metrics | summarise_scores(rewards)

    def _held_out(self, data: Split, name: str) -> Integers:
        if not self.card.knows_its_training:
            log.warning(
                "This model, or one that it started from, was saved without a record of its "
                "training conversations, so there is no telling whether these pairs are held out"
            )
        if self._trained_on is None:
            return np.arange(len(data))
        pairs = np.flatnonzero(~self._trained_on.covers(data))
        if not len(pairs):
            raise InputError(f"the model was trained on every conversation of the {name} split")
        if left_out := len(data) - len(pairs):
            log.warning("Left out %d pairs, from conversations that it was trained on", left_out)
        return pairs


def evaluate_model(
    name: str, overrides: Mapping[str, Any], split: str, callables: Callables | None = None
) -> dict[str, float]:
    """A model's metrics under these settings. It has a reward only if they give one."""
    for key in overrides:
        if not key.startswith(_EVALUATION_KEYS):
            raise InputError(
                f"{key} has no effect here; evaluating reads train.evaluate_pairs and the "
                "settings of the data, the reward and sampling"
            )
    settings, model = load_experiment({}, overrides, search=False).settings, Model(name)
    changes = {
        key: getattr(settings.data, key) for key in settings.data.model_fields_set - {"path"}
    }
    if not model.stored.folder and "data.path" not in overrides:
        raise InputError(f"{name} was not trained here, so give the data to evaluate it on")
    corpus = model.corpus(settings.data.path if "data.path" in overrides else None, **changes)
    log.info("%s, %s: %d pairs", corpus.label, split, len(corpus.split(split)))
    has_reward = any(key.startswith("reward.") for key in overrides)
    reward = build_reward(settings.reward, corpus, callables) if has_reward else None
    metrics = model.evaluate(
        corpus, split, reward, settings.sampling, settings.train.evaluate_pairs
    )
    log_usage(reward.rewards if reward else ())
    return metrics
