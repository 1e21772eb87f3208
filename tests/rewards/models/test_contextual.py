import pickle

import numpy as np
import pytest

from raydialog.rewards.models import encoders
from raydialog.rewards.models.encoders import Remembered, open_encoder
from raydialog.rewards.models.scoring import ContextualReward
from tests.tiny import asked


def test_the_reward_is_the_cosine_of_mean_last_layers(bert):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(bert), AutoModel.from_pretrained(bert)
    texts = ["we want a cheap room", "the train is late"]
    means = [model(**tokenizer(t, return_tensors="pt")).last_hidden_state.mean(1) for t in texts]
    scores = ContextualReward(open_encoder(bert))(*asked([[]] * 3, [texts[0]] * 3, [*texts, " "]))
    assert scores == pytest.approx([1, torch.cosine_similarity(*means).item(), -1], abs=1e-5)


@pytest.mark.parametrize(
    "name", [None, pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.slow)]
)
def test_a_restarted_scorer_gives_the_same_bits_whatever_the_neighbours(bert, sentences, name):
    reward = ContextualReward(open_encoder(name or bert))
    fresh = pickle.loads(pickle.dumps(reward))
    together = reward(*asked([[]] * 40, sentences, sentences[::-1])).tolist()
    assert reward(*asked([[]] * 40, sentences, sentences[::-1])).tolist() == together
    alone = [
        fresh(*asked([[]], [a], [b]))[0] for a, b in zip(sentences, sentences[::-1], strict=True)
    ]
    assert alone == together


def test_a_long_context_keeps_its_newest_turns(bert):
    newest = "the room is near the sea " * 20
    vectors = open_encoder(bert).contexts([["monday", newest], ["friday", newest], [newest, "sea"]])
    assert vectors[0].tolist() == vectors[1].tolist() != vectors[2].tolist()


def test_references_are_encoded_once_within_bounded_memory(monkeypatch):
    monkeypatch.setattr(encoders, "MEMORY_BYTES", 16)  # two vectors of one float64
    asked = []
    encode = Remembered(lambda texts: asked.extend(texts) or np.array([[float(t)] for t in texts]))
    assert encode(["1", "2", "1"]).tolist() == [[1], [2], [1]]
    encode(["1", "3"])
    assert encode(["1", "2", "3", "4"]).tolist() == [[1], [2], [3], [4]]
    assert asked == ["1", "2", "3", "2", "4"]
