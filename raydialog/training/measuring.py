"""Measuring a policy on some pairs: its likelihoods, its responses and their rewards."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from jaxtyping import Float

from raydialog.config.settings import SamplingSettings
from raydialog.data.corpus import Split
from raydialog.data.example import Example
from raydialog.data.words import words
from raydialog.evaluation.metrics import TRUNCATED, Bigram, Words, text_metrics, without_references
from raydialog.policies.decoding import Decoding
from raydialog.policies.policy import Policy
from raydialog.rewards.reward import Scores
from raydialog.rollouts import Rollouts
from raydialog.sequences import Integers, Sequences
from raydialog.training.memory import EVALUATED_TOKENS, longest_context
from raydialog.training.schedule import Stream
from raydialog.training.threads import compute_pool

Score = Callable[[Sequence[Example], Sequences], Scores]
_SCORED_AT_ONCE = 1024


@dataclass(frozen=True)
class Measurement:
    """A policy's likelihoods and responses on some pairs."""

    nll: Float[np.ndarray, " pair"] | None
    """Each reference's NLL, summed over its tokens. None if the data has no references."""
    tokens: Integers
    greedy: Sequences
    sampled: Sequence[Rollouts]
    """In the batches that they were drawn in, with no rewards."""
    responses: list[Words]
    references: list[Words]

    @property
    def sampled_responses(self) -> Sequences:
        return Sequences.joined([each.responses for each in self.sampled])

    def metrics(self, seen_bigrams: Set[Bigram]) -> dict[str, float]:
        metrics = text_metrics(self.responses, self.references, seen_bigrams)
        if self.nll is None:
            return without_references(metrics)
        return {"nll": float(self.nll.sum() / self.tokens.sum()), **metrics}

    def rewards(
        self, examples: Callable[[Integers], Sequence[Example]], score: Score, names: Sequence[str]
    ) -> dict[str, Float[np.ndarray, " pair"]]:
        """Score the greedy and the sampled responses. `examples` takes their indices."""
        both = self.greedy, self.sampled_responses
        greedy, sampled = (scored(examples, score, responses) for responses in both)
        is_finished = np.concatenate([rollouts.finished for rollouts in self.sampled])
        return by_metric(greedy, sampled, names) | {TRUNCATED: 1.0 - is_finished}


def scored(
    examples: Callable[[Integers], Sequence[Example]], score: Score, responses: Sequences
) -> list[Scores]:
    """A stretch at a time, since each example of a long dialogue lists all its earlier turns."""
    stretches = np.array_split(np.arange(len(responses)), -(-len(responses) // _SCORED_AT_ONCE))
    return [score(examples(rows), responses.take(rows)) for rows in stretches]


def by_metric(
    greedy: Sequence[Scores], sampled: Sequence[Scores], names: Sequence[str]
) -> dict[str, np.ndarray]:
    """The scores under their metrics' names, with NaN where there is none."""
    totals = {"reward": total(greedy), "sampled_reward": total(sampled)}
    parts = {f"reward/{name}": total(greedy, slice(n, n + 1)) for n, name in enumerate(names)}
    return totals | (parts if len(parts) > 1 else {})


def total(scores: Sequence[Scores], parts: slice = slice(None)) -> np.ndarray:
    values = np.concatenate([each.parts[:, parts] for each in scores], dtype=float).sum(axis=1)
    known = np.concatenate([each.applies[:, parts] for each in scores]).any(axis=1)
    return np.where(known, values, np.nan)


def spaced(pairs: Integers, most: int | None) -> Integers:
    """At most so many of the pairs, evenly spaced."""
    count = min(len(pairs), most or len(pairs))
    return pairs[np.arange(count) * len(pairs) // max(count, 1)]


def measure(
    policy: Policy,
    split: Split,
    pairs: Integers,
    limit: int,
    cpus: int,
    sampling: SamplingSettings | None = None,
    stream: tuple[Stream, int] = (Stream.VALIDATION, 0),
) -> Measurement:
    """Find each reference's NLL and a greedy response, and with `sampling` a sampled one too.

    By default every trial and evaluation samples with the same random numbers.
    """

    @torch.inference_mode()
    def run(some: Integers) -> tuple[np.ndarray, Integers, Sequences, list[Rollouts]]:
        batch = split.batch(some)
        encoded = policy.encode(batch.contexts)
        nll = np.zeros(0)
        if split.has_references:
            log_probs = policy.log_probs(encoded, batch.references).cpu().numpy()
            nll = -np.add.reduceat(log_probs, batch.references.starts, dtype=float)
        greedy, sampled = policy.generate(encoded, limit, Decoding()).responses, []
        if sampling:
            seed = stream[0].seed(stream[1], int(some[0]))
            drawn = policy.generate(encoded, limit, Decoding(sampling=sampling, seed=seed))
            sampled = [drawn.as_rollouts(batch.contexts, policy.ends, seed)]
        return nll, batch.references.lengths, greedy, sampled

    cut = batches(policy, pairs, tokens_each=0 if policy.small else longest_context(split) + limit)
    with compute_pool(policy, cpus) as pool:
        nlls, tokens, greedy, sampled = zip(*pool.map(run, cut), strict=True)
    responses = Sequences.joined(greedy)
    return Measurement(
        np.concatenate(nlls) if split.has_references else None,
        np.concatenate(tokens),
        responses,
        list(chain.from_iterable(sampled)),
        [words(text) for text in split.tokenizer.decode(responses)],
        [words(text) for text in split.references(pairs)],
    )


def mean_nll(policy: Policy, split: Split, pairs: Integers, cpus: int) -> float:
    @torch.inference_mode()
    def run(some: Integers) -> float:
        batch = split.batch(some)
        encoded = policy.encode(batch.contexts)
        return -float(policy.log_probs(encoded, batch.references).sum())

    cut = batches(policy, pairs, tokens_each=0 if policy.small else longest_context(split))
    with compute_pool(policy, cpus) as pool:
        total = sum(pool.map(run, cut))
    return total / len(split.batch(pairs).references.tokens)


def batches(
    policy: Policy, items: Integers, rows_each: int = 1, tokens_each: int = 0
) -> list[Integers]:
    """Cut items into equal batches, small enough for a CPU's cache or large enough for a GPU."""
    rows = (160 if policy.small else 16) * (1 if policy.device.type == "cpu" else 8)
    if tokens_each and not policy.small:
        rows = min(rows, EVALUATED_TOKENS // tokens_each)
    return np.array_split(items, -(-len(items) // max(1, rows // rows_each)))
