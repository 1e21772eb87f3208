"""The semantic reward of Parthasarathi et al. (2021)."""

from collections.abc import Mapping, Sequence

import numpy as np

from raydialog.data.example import Example
from raydialog.data.words import words
from raydialog.rewards.reward import references_of


class SemanticReward:
    """Minus the L2 distance between the mean word vectors of the response and the reference.

    An unknown word adds nothing to a mean. A reference with no known word stands for the corpus's
    average word, which keeps its rewards on the usual scale. A response with no known word is
    given a distance that no other response can exceed.
    """

    def __init__(self, counts: Mapping[str, int], vectors: np.ndarray) -> None:
        """`vectors` has a row for each word of `counts`, in order: zeros if it is unknown."""
        known = [word for word, row in zip(counts, vectors, strict=True) if row.any()]
        self._rows = {word: row for row, word in enumerate(known)}
        self._table = vectors[vectors.any(axis=1)]
        shares = np.array([counts[word] for word in known], np.float32)
        self._centre = np.einsum("w,wd->d", shares / shares.sum(), self._table)
        # Every mean lies in the ball around the centre that holds every word. The margin covers
        # rounding.
        self._radius = 1.001 * max(float(np.linalg.norm(row - self._centre)) for row in self._table)

    def __call__(self, examples: Sequence[Example], responses: Sequence[str]) -> np.ndarray:
        targets, _ = self._means(references_of(examples))
        means, empty = self._means(responses)
        return -(np.linalg.norm(means - targets, axis=1) + self._radius * empty)

    def _means(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each text's mean vector, and whether the centre stands in for it."""
        means = np.empty((len(texts), len(self._centre)), np.float32)
        sizes = np.empty(len(texts), np.float32)
        # One text at a time: a matrix product would round differently beside other texts.
        for index, text in enumerate(texts):
            rows = [row for row in map(self._rows.get, words(text)) if row is not None]
            sizes[index] = len(rows)
            np.add.reduce(self._table.take(rows, axis=0), out=means[index])
        means /= np.maximum(sizes, 1)[:, None]
        means[sizes == 0] = self._centre
        return means, sizes == 0
