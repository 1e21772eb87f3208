"""Starting, building, saving and loading the LSTM and HRED policies."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from raydialog.config.policies import RecurrentSettings
from raydialog.data.corpus import Corpus
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.policies.placement import CPU, Placement

if TYPE_CHECKING:
    from raydialog.policies.policy import Policy


class RecurrentFamily:
    """The `Family` of small models, whose tokens are fitted to the corpus."""

    weights_file = "model.safetensors"
    reads_own_weights = False

    def __init__(self, settings: RecurrentSettings) -> None:
        self._settings = settings
        embeddings = settings.vectors and (settings.vectors, settings.embedding, settings.copying)
        self.start_key = f"{embeddings} {settings.uniform}"

    def tokenizer(self) -> None:
        return None

    def size(self, tokenizer: Tokenizer) -> None:
        return None

    def first_weights(
        self, corpus: Corpus, vectors: np.ndarray | None
    ) -> tuple[dict[str, np.ndarray], str]:
        settings, weights = self._settings, {}
        if not settings.uniform:
            # A bias of log frequencies saves the five epochs that it takes to learn them.
            references = corpus.train.arrays.references
            if not corpus.train.has_references:
                references = np.concatenate([references, corpus.train.arrays.tokens])
            counts = np.bincount(references, minlength=corpus.tokenizer.size) + 0.1
            weights["output.bias"] = np.log(counts / counts.sum()).astype(np.float32)
        if vectors is not None:
            embeddings = embeddings_from(vectors, settings.embedding)
            weights["embedding.weight"] = embeddings * settings.embedding_scale
        return weights, ""

    def build(self, tokenizer: Tokenizer, seed: int = 0, placement: Placement = CPU) -> "Policy":
        from raydialog.policies.policy import seeded
        from raydialog.policies.recurrent.hred import Hred
        from raydialog.policies.recurrent.seq2seq import Seq2Seq

        with seeded(seed):
            policy = {"lstm": Seq2Seq, "hred": Hred}[self._settings.kind](self._settings, tokenizer)
        for parameter in policy.output.parameters() if self._settings.uniform else ():
            parameter.data.zero_()
        return policy.place(placement.device, placement.precision)

    def save(self, policy: "Policy", folder: Path) -> None:
        (folder / self.weights_file).write_bytes(safetensors.numpy.save(policy.trained_weights()))

    def load(
        self, files: Mapping[str, bytes], tokenizer: Tokenizer, placement: Placement = CPU
    ) -> "Policy":
        policy = self.build(tokenizer, placement=placement)
        policy.load_weights(self.read_weights(files))
        return policy

    def read_weights(self, files: Mapping[str, bytes]) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(files[self.weights_file])


def embeddings_from(vectors: np.ndarray, width: int) -> Float[np.ndarray, "token width"]:
    """The vectors' leading principal components, at the unit scale of random embeddings.

    A token without a vector gets NaN, which leaves its embedding random.
    """
    has_vector = vectors.any(axis=1)
    known = vectors[has_vector].astype(np.float64)
    known -= known.mean(axis=0)
    axes = np.linalg.eigh(known.T @ known).eigenvectors[:, ::-1][:, :width]
    # An axis is as good as its negative: fix the choice, so that machines agree.
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    projected = known @ axes
    table = np.full((len(vectors), width), np.nan, np.float32)
    table[has_vector, : axes.shape[1]] = projected / projected.std()
    return table
