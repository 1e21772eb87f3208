import numpy as np
import pytest

from raydialog.config.data import DataSettings
from raydialog.data.corpora.synthetic import TARGET, TOYS
from raydialog.data.prepare import prepare


@pytest.mark.parametrize("name", TOYS)
def test_each_toy_has_its_number_of_tokens_and_its_kind_of_reference(name):
    corpus, (tokens, ideal) = prepare(DataSettings(path=name)), TOYS[name]
    assert corpus.synthetic and corpus.tokenizer.size == tokens
    assert TARGET in corpus.tokenizer.tokens()
    for split in corpus.train, corpus.valid:
        pairs = np.arange(len(split))
        references = [reference.split() for reference in split.references(pairs)]
        lengths = [len(turn.split()) for (turn,) in split.contexts(pairs)]
        assert list(map(len, references)) == lengths and np.mean(lengths) == 5.5
        assert all(set(reference) == {TARGET} for reference in references) == ideal
