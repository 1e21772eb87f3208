import numpy as np
import pytest
import torch

from raydialog.policies.recurrent.family import embeddings_from
from tests.tiny import open_trial, tiny_settings


def test_embeddings_keep_the_distances_between_vectors_that_fit_their_width():
    generator = np.random.default_rng(0)
    table = generator.normal(size=(30, 3)) @ np.linalg.qr(generator.normal(size=(20, 3)))[0].T + 5
    found = embeddings_from(table, width=3)
    ours, theirs = (np.linalg.norm(each[1:] - each[0], axis=1) for each in (found, table))
    np.testing.assert_allclose(ours / theirs, ours[0] / theirs[0], rtol=1e-4)
    assert found.std() == pytest.approx(1)


def test_words_without_a_vector_keep_their_random_embeddings(dialogues, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(10, 8))
    lines = (f"w{n} {' '.join(map(str, row))}\n" for n, row in enumerate(vectors))
    (file := tmp_path / "vectors.txt").write_text("".join(lines))
    trials = [
        open_trial(tiny_settings(dialogues, policy__vectors=source), tmp_path / "unused")
        for source in (None, str(file))
    ]
    random, started = (trial.trainer.learner.policy.embedding.weight for trial in trials)
    tokens = trials[0]._task.corpus.tokenizer.tokens()
    changed = {
        token for token, a, b in zip(tokens, random, started, strict=True) if not torch.equal(a, b)
    }
    assert changed == {f"w{n}" for n in range(10)}
