"""Measuring a policy: on validation to choose a model, and on the test split to judge it."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from raydialog.config.settings import Settings
from raydialog.data.example import Example
from raydialog.errors import DivergedError, InputError
from raydialog.evaluation.conversations import Columns, by_conversation
from raydialog.evaluation.metrics import (
    CHECK,
    HELD_OUT,
    REFERENCE_REWARD,
    TRUNCATED,
    without_references,
)
from raydialog.evaluation.scores import ScoreArray, summarise_scores
from raydialog.partners.partner import Partner
from raydialog.policies.decoding import Decoding
from raydialog.policies.flat import replica
from raydialog.policies.policy import Policy
from raydialog.rewards.reward import Scores
from raydialog.rollouts import Rollouts
from raydialog.sequences import Integers
from raydialog.training.collapse import detect_collapse
from raydialog.training.conversations import Conversation, as_rollouts, play
from raydialog.training.measuring import (
    Measurement,
    batches,
    by_metric,
    mean_nll,
    measure,
    scored,
    spaced,
    total,
)
from raydialog.training.reply_kl import reply_kl
from raydialog.training.schedule import Schedule, Stream
from raydialog.training.scoring import Scorer
from raydialog.training.task import Task
from raydialog.training.threads import compute_pool
from raydialog.training.trial_folder import Row
from raydialog.training.workers import Workers

log = logging.getLogger(__name__)

TRAINING_PAIRS = 160
"""How many training pairs are measured for `train_nll`."""
SHOWN_CONVERSATIONS = 6
DIVERGED_NLL = 50
"""Log-probabilities stop at -87, so weights that have blown up may still give a finite loss."""


class Evaluator:
    """Measures a trial's policies, in the precision of their weights, as they would be served."""

    def __init__(self, settings: Settings, task: Task, workers: Workers, cpus: int) -> None:
        self.settings, self._task, self._workers, self._cpus = settings, task, workers, cpus
        self.schedule = Schedule(settings, len(task.corpus.train))
        # Checks are scored here, and never by the workers that training hears from.
        self._checker = task.checks and Scorer(replace(task, reward=task.checks, partners=None))
        self.pairs = spaced(np.arange(len(task.corpus.valid)), settings.train.evaluate_pairs)
        self.responses: dict[int, list[dict[str, Any]]] = {}
        """By step, the greedy responses of the latest validation, with their scores."""
        self._reference_rewards: dict[str, ScoreArray] = {}
        self.played: list[dict[str, Any]] = []
        """With a partner, a few of its sampled conversations."""
        self._played_rollouts: list[Rollouts] = []

    def validate(self, policy: Policy, step: int, reference: Policy | None = None) -> Row:
        """The policy's metrics. With a reference policy, they include `reply_kl`."""
        policy, corpus = _in_float32(policy), self._task.corpus
        found = self._measure(policy, "valid", self.pairs)
        row: Row = found.metrics(self._task.seen_bigrams)
        if corpus.train.has_references:
            if not row["nll"] < DIVERGED_NLL:
                raise DivergedError
            sample = spaced(np.arange(len(corpus.train)), min(TRAINING_PAIRS, len(self.pairs)))
            row["train_nll"] = mean_nll(policy, corpus.train, sample, self._cpus)
        scores = self._compute_scores(policy, "valid", self.pairs, found)
        self.responses = {step: self._describe_responses(found, scores)}
        row |= summarise_scores(scores)
        if reference is not None:
            reference, sampled = _in_float32(reference), found.sampled or self._played_rollouts
            temperature = self.settings.sampling.temperature
            row["reply_kl"] = reply_kl(policy, reference, sampled, temperature, self._cpus)
        return row

    def collapse(self, row: Row, earlier: Sequence[Row]) -> Row:
        """The columns that say whether an evaluation has collapsed since the earlier ones."""
        settings = self.settings
        earlier = [before for before in earlier if self.schedule.evaluates_at(before["step"])]
        kind = settings.loss.mle > 0, settings.partner is not None
        signs = settings.train.watch_collapse and detect_collapse(row, earlier, *kind)
        return {"collapse": signs or None, "collapsed": bool(signs)}

    def test(self, policy: Policy) -> Columns:
        """Score each test conversation, with random numbers that no validation has used."""
        task, policy = self._task, _in_float32(policy)
        pairs, data = spaced(task.test_pairs, self.settings.train.test_pairs), task.corpus.test
        measurement = self._measure(policy, "test", pairs)
        nll = {} if measurement.nll is None else {"nll": measurement.nll}
        table = by_conversation(
            data.conversations[pairs],
            measurement.tokens,
            nll | self._compute_scores(policy, "test", pairs, measurement),
            measurement.responses,
            measurement.references,
            task.seen_bigrams,
            np.unique(data.first_pairs(pairs), return_index=True)[1] if task.partners else None,
        )
        return table if nll else without_references(table)

    def _stream(self, split: str) -> tuple[Stream, int]:
        return (Stream.TEST, self.settings.seed) if split == "test" else (Stream.VALIDATION, 0)

    def _measure(self, policy: Policy, split: str, pairs: Integers) -> Measurement:
        data, limit = self._task.corpus.split(split), self.settings.data.max_response
        has_scorer = self._task.reward_names or self._checker
        sampling = self.settings.sampling if has_scorer and not self._task.partners else None
        return measure(policy, data, pairs, limit, self._cpus, sampling, self._stream(split))

    def _compute_scores(
        self, policy: Policy, split: str, pairs: Integers, measurement: Measurement
    ) -> dict[str, ScoreArray]:
        """Return each metric's value for each of `pairs` or, with a partner, for each opening."""
        data, names = self._task.corpus.split(split), self._task.reward_names
        if self._task.partners:
            return self._play_from(policy, split, np.unique(data.first_pairs(pairs)))

        def get_examples(rows: Integers) -> list[Example]:
            return data.examples(pairs[rows])

        scores = measurement.rewards(get_examples, self._workers.score, names) if names else {}
        if names and data.has_references:
            if split not in self._reference_rewards:
                self._reference_rewards[split] = np.full(len(pairs), np.nan)
                # A reward that only handles the policy's own format must not stop the trial.
                with suppress(InputError):
                    references = data.batch(pairs).references
                    batch_scores = scored(get_examples, self._workers.score, references)
                    self._reference_rewards[split] = total(batch_scores)
            scores[REFERENCE_REWARD] = self._reference_rewards[split]
        if self._checker:
            responses = measurement.sampled_responses
            scores |= self._by_check(scored(get_examples, self._checker.score, responses))
        return scores

    def _describe_responses(
        self, measurement: Measurement, scores: Mapping[str, ScoreArray]
    ) -> list[dict[str, Any]]:
        """Return each greedy response's text, with its reward and parts unless it has none."""
        task = self._task
        texts = task.corpus.tokenizer.decode(measurement.greedy)
        if task.partners or not task.reward_names:
            return [{"response": text} for text in texts]

        names = task.reward_names
        columns = {name: f"reward/{name}" if len(names) > 1 else "reward" for name in names}

        def get_score(metric: str, index: int) -> float | None:
            score = float(scores[metric][index]) if metric in scores else math.nan
            return None if math.isnan(score) else score

        return [
            {
                "response": text,
                "reward": get_score("reward", index),
                REFERENCE_REWARD: get_score(REFERENCE_REWARD, index),
                "parts": {name: get_score(column, index) for name, column in columns.items()},
            }
            for index, text in enumerate(texts)
        ]

    def _by_check(self, scores: Sequence[Scores]) -> dict[str, np.ndarray]:
        names = enumerate(self._task.checks.names if self._task.checks else ())
        return {CHECK + name: total(scores, slice(part, part + 1)) for part, name in names}

    def _play_from(self, policy: Policy, split: str, firsts: Integers) -> dict[str, np.ndarray]:
        """The metrics of a conversation from each opening, with each partner."""
        task, (stream, seed) = self._task, self._stream(split)
        assert task.partners
        longest = task.corpus.train.max_context

        def played(partner: Partner, is_sampled: bool = True) -> tuple[list[Conversation], Scores]:
            @torch.inference_mode()
            def run(some: Integers) -> list[Conversation]:
                sampling = self.settings.sampling if is_sampled else None
                how = Decoding(sampling=sampling, seed=stream.seed(seed, int(some[0])))
                logged = task.corpus.split(split).examples(some)
                return play(policy, partner, logged, self.settings, task.corpus, how)

            with compute_pool(policy, self._cpus) as pool:
                conversations = list(
                    chain.from_iterable(pool.map(run, batches(policy, firsts, 1, longest)))
                )
            return conversations, self._workers.score_conversations(conversations)

        conversations, sampled = played(task.partners.training)
        metrics = by_metric(
            [played(task.partners.training, False)[1]], [sampled], task.reward_names
        )
        metrics["turns"] = np.array([len(each.replies) for each in conversations], float)
        metrics[TRUNCATED] = np.array(
            [_compute_truncated_fraction(conversation, policy) for conversation in conversations]
        )
        for name in sorted({name for each in conversations for name in each.notes}):
            metrics[f"note/{name}"] = np.array([c.notes.get(name, np.nan) for c in conversations])
        for name, partner in task.partners.held_out.items():
            try:
                metrics[HELD_OUT + name] = total([played(partner)[1]])
            except InputError as error:  # Training and the main verdict don't depend on it.
                log.warning("The held-out partner %s has no scores: %s", name, error)
                metrics[HELD_OUT + name] = np.full(len(firsts), np.nan)
        if self._checker:
            metrics |= self._by_check([self._checker.score_conversations(conversations)])
            self._played_rollouts = [
                as_rollouts([conversations[row] for row in rows], 1, policy, seed)
                for rows in batches(policy, np.arange(len(firsts)), 1, longest)
            ]
        self.played = [
            conversations[row].as_dict() | {"reward": float(metrics["sampled_reward"][row])}
            for row in spaced(np.arange(len(firsts)), SHOWN_CONVERSATIONS)
        ]
        return metrics


def _compute_truncated_fraction(conversation: Conversation, policy: Policy) -> float:
    return float(np.mean([reply.tokens[-1] not in policy.ends for reply in conversation.replies]))


def _in_float32(policy: Policy) -> Policy:
    if policy.precision == torch.float32 or not policy.is_float32:
        return policy
    copy = replica(policy)
    copy.precision = torch.float32
    return copy
