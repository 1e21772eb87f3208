"""Metrics of a set of responses, and which way is up for each."""

import math
import operator
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain, pairwise

from sacrebleu.metrics import BLEU

from raydialog.errors import InputError

Words = Sequence[str]
Bigram = tuple[str, str]

# Length is left out: neither longer nor shorter is better. "reward/PART" counts as "reward".
DIRECTIONS = {
    "nll": -1,
    "bleu": 1,
    "bleu2": 1,
    "distinct1": 1,
    "distinct2": 1,
    "distinct_responses": 1,
    "unseen_bigrams": 1,
    "word_repeats": -1,
    "reward": 1,
    "sampled_reward": 1,
    "train_reward": 1,
    "kl": -1,
}
HELD_OUT, CHECK = SECOND_OPINIONS = "partner/", "check/"
"""What the columns of held-out partners and of checks begin with. Neither may choose a model."""
UNSCORED, MINIMUM, MAXIMUM = SCORE_STATISTICS = "unscored/", "min/", "max/"
"""Column prefixes for a score metric's fraction of unscored responses and its extreme scores."""
REFERENCE_REWARD = "reference_reward"
"""The column with the reward of the data's own references."""
TRUNCATED = "truncated"
"""The column with the fraction of sampled responses that reached `data.max_response`."""
MAX_WORD_REPEATS = 0.25
"""Responses with a higher `word_repeats` are degenerate."""
SET_METRICS = (
    *("bleu", "distinct1", "distinct2"),
    *("unseen_bigrams", "word_repeats", "distinct_responses"),
)
"""The metrics that only a whole set of responses has."""
NEED_REFERENCES = ("nll", "bleu", "bleu2", "unseen_bigrams")


def without_references[Value](metrics: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in metrics.items() if name not in NEED_REFERENCES}


def direction(metric: str) -> int:
    """1 if higher is better, -1 if lower is."""
    try:
        return DIRECTIONS["reward" if metric.startswith(("reward/", *SECOND_OPINIONS)) else metric]
    except KeyError:
        raise InputError(f"can't rank by {metric!r}: use one of {', '.join(DIRECTIONS)}") from None


def scales_of(metric: str) -> tuple[str, ...]:
    """What must be the same for two values of the metric to be on one scale."""
    if metric.startswith(CHECK):
        return "data", "checks"
    if "reward" in metric or metric.startswith(HELD_OUT):
        return "data", "reward"
    return ("data", "tokens") if metric in ("nll", "kl") else ("data",)


def bigrams(replies: Iterable[Words]) -> set[Bigram]:
    """Every pair of neighbouring words, never across two replies."""
    return {pair for reply in replies for pair in pairwise(reply)}


@dataclass(frozen=True)
class Counts:
    """What the metrics of a whole set of responses are made from. Sets can be subtracted."""

    words: Counter[str]
    bigrams: Counter[Bigram]
    responses: Counter[tuple[str, ...]]
    bleu: tuple[int, ...]
    """For n from 1 to 4 the n-grams that match, then all n-grams, then both sides' lengths."""

    @classmethod
    def of(cls, responses: Sequence[Words], references: Sequence[Words]) -> "Counts":
        # `force` silences the warning that the text looks tokenised, which it is.
        hypotheses, targets = list(map(" ".join, responses)), list(map(" ".join, references))
        bleu = BLEU(tokenize="none", force=True).corpus_score(hypotheses, [targets])
        return cls(
            Counter(chain.from_iterable(responses)),
            Counter(chain.from_iterable(map(pairwise, responses))),
            Counter(map(tuple, responses)),
            (*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len),
        )

    def __sub__(self, part: "Counts") -> "Counts":
        return Counts(
            self.words - part.words,
            self.bigrams - part.bigrams,
            self.responses - part.responses,
            tuple(map(operator.sub, self.bleu, part.bleu, strict=True)),
        )

    def metrics(self, seen_bigrams: Set[Bigram] | None) -> dict[str, float]:
        """The set's metrics. `seen_bigrams` are those of the training references."""
        matches, totals, lengths = list(self.bleu[:4]), list(self.bleu[4:8]), self.bleu[8:]
        bigrams, all_bigrams = self.bigrams, max(self.bigrams.total(), 1)
        unseen = math.nan if seen_bigrams is None else sum(b not in seen_bigrams for b in bigrams)
        repeats = sum(count for (first, second), count in bigrams.items() if first == second)
        return {
            "bleu": BLEU.compute_bleu(matches, totals, lengths[0], lengths[1], "exp").score,
            "distinct1": len(self.words) / max(self.words.total(), 1),
            "distinct2": len(bigrams) / all_bigrams,
            "unseen_bigrams": unseen / max(len(bigrams), 1),
            "word_repeats": repeats / all_bigrams,
            "distinct_responses": len(self.responses) / max(self.responses.total(), 1),
        }


def response_metrics(
    responses: Sequence[Words], references: Sequence[Words]
) -> dict[str, list[float]]:
    """The metrics that each response has on its own."""
    return {
        "bleu2": [100 * _sentence_bleu2(*row) for row in zip(responses, references, strict=True)],
        "length": [len(response) for response in responses],
    }


def text_metrics(
    responses: Sequence[Words],
    references: Sequence[Words],
    seen_bigrams: Set[Bigram] | None = None,
) -> dict[str, float]:
    """The metrics of docs/analysis.md. `seen_bigrams` are those of the training references."""
    if not responses:
        raise ValueError("there are no responses to score")
    each = response_metrics(responses, references)
    means = {name: statistics.fmean(values) for name, values in each.items()}
    return means | Counts.of(responses, references).metrics(seen_bigrams)


def _sentence_bleu2(response: Words, reference: Words) -> float:
    """Unsmoothed BLEU with weights (0.5, 0.5), so 0 without a shared bigram."""
    shared_pairs = (Counter(pairwise(response)) & Counter(pairwise(reference))).total()
    if not shared_pairs:
        return 0.0
    shared_words = (Counter(response) & Counter(reference)).total()
    length = len(response)
    brevity = math.exp(min(0.0, 1 - len(reference) / length))
    return brevity * math.sqrt(shared_words / length * shared_pairs / (length - 1))
