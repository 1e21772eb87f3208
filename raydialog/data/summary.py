"""Counts that show what was understood of a corpus."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raydialog.data.corpus import Batch, Split
from raydialog.data.cuts import estimate_lengths
from raydialog.data.example import Message
from raydialog.data.tokenizers.template import ChatTemplate
from raydialog.data.tokenizers.vocabulary import ASSISTANT, UNKNOWN
from raydialog.sequences import Sequences

_MOST_WRITTEN = 1000


@dataclass(frozen=True)
class Side:
    """The contexts of a split, or its references, in tokens as a model sees them."""

    mean_length: float
    longest: int
    cut: float
    """The share that lose tokens to the limit."""
    unique_bigrams: int | None = None
    bigrams: int | None = None
    """Counted only in a vocabulary of our own, as is the share of unknown tokens."""


@dataclass(frozen=True)
class SplitSummary:
    dialogues: int
    pairs: int
    unknown: float | None
    """The share of the turns' tokens that the vocabulary lacks."""
    contexts: Side
    references: Side | None


@dataclass(frozen=True)
class Sample:
    """A pair as the model gets it."""

    prompt: str
    """The exact text that a pretrained model reads. For a small one, the turns before any cut."""
    reference: str | None
    trained: str | None
    """The tokens that MLE teaches after the prompt, spelled out."""
    messages: Sequence[Message]


def summarise(split: Split) -> SplitSummary:
    arrays, unknown = split.arrays, None
    if template := split.tokenizer.template:
        contexts = _prompts(split, template)
        lengths = np.diff(arrays.reference_offsets)
        references = Side(float(lengths.mean()), int(lengths.max()), split.cut_references.mean())
    else:
        contexts = _side((batch.contexts for batch in _batches(split)), split.cut_prompts)
        references = _side((batch.references for batch in _batches(split)), split.cut_references)
        tokens = np.concatenate([arrays.tokens, arrays.instructions])
        unknown = int((tokens == UNKNOWN).sum()) / max(len(tokens) - len(arrays.roles), 1)
    counts = len(np.unique(arrays.firsts)), len(split)
    return SplitSummary(*counts, unknown, contexts, references if split.has_references else None)


def sample_pairs(split: Split, count: int) -> list[Sample]:
    """So many pairs, spread over the split."""
    count, tokenizer, samples = min(count, len(split)), split.tokenizer, []
    for pair in (place * len(split) // count for place in range(count)):
        (example,), batch = split.examples([pair]), split.batch([pair])
        prompt = "\n".join(f"{turn.role}: {turn.content}" for turn in example.messages)
        if template := tokenizer.template:
            kept = template.fit(example.messages, example.tools, split.max_context).messages
            prompt = (
                template.text(kept, example.tools)
                if kept
                else tokenizer.spelled(batch.contexts.tokens.tolist())
            )
        trained = example.reference and tokenizer.spelled(batch.references.tokens.tolist())
        samples.append(Sample(prompt, example.reference, trained, example.messages))
    return samples


def _prompts(split: Split, template: ChatTemplate) -> Side:
    """A chat model's prompts, from an even sample of a large split and its longest."""
    count = min(len(split), _MOST_WRITTEN)
    lengths = split.batch(np.arange(count) * len(split) // count).contexts.lengths
    longest = np.argsort(estimate_lengths(split, template, split.arrays.firsts)[0])[-20:]
    most = max(lengths.max(), split.batch(longest).contexts.lengths.max())
    return Side(float(lengths.mean()), int(most), float(split.cut_prompts.mean()))


def _batches(split: Split, size: int = 16_384) -> Iterator[Batch]:
    for start in range(0, len(split), size):
        yield split.batch(np.arange(start, min(start + size, len(split))))


def _side(chunks: Iterable[Sequences], cut: np.ndarray) -> Side:
    lengths, unique, total = [], [], 0
    for chunk in chunks:
        # A bigram never includes a marker or the end token, so it stays within one turn.
        is_text = (chunk.tokens > ASSISTANT) | (chunk.tokens == UNKNOWN)
        kept = is_text[:-1] & is_text[1:] & (chunk.positions[1:] > 0)
        unique.append(np.unique((chunk.tokens[:-1] << 32 | chunk.tokens[1:])[kept]))
        total += int(kept.sum())
        lengths.append(chunk.lengths)
    every, distinct = np.concatenate(lengths), len(np.unique(np.concatenate(unique)))
    return Side(float(every.mean()), int(every.max()), float(cut.mean()), distinct, total)
