import json

import numpy as np
import pytest

from raydialog.config.data import DataSettings
from raydialog.data.example import SPLITS
from raydialog.data.prepare import prepare


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="chats.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    return write


@pytest.fixture
def pairs_in():
    """Prepares a corpus, and gives each split's pairs as (*context, reference)."""

    def read(path):
        corpus = prepare(DataSettings(path=str(path)))
        found = {}
        for name in SPLITS:
            split = corpus.split(name)
            every = np.arange(len(split))
            pairs = zip(split.contexts(every), split.references(every), strict=True)
            found[name] = [(*context, reference) for context, reference in pairs]
        return found

    return read
