import pickle
import subprocess
import sys

import numpy as np
import pytest
from pydantic import TypeAdapter

from raydialog.config.rewards import RewardSettings
from raydialog.errors import InputError
from raydialog.rewards.build import build_reward
from tests.tiny import asked

settings = TypeAdapter(RewardSettings).validate_python


@pytest.fixture
def vectors(tmp_path, corpus):
    path = tmp_path / "vectors.txt"
    path.write_text("".join(f"{w} {len(w)} 1\n" for w in corpus.word_counts()))
    return path


def test_a_sum_weights_and_names_its_parts(corpus):
    parts = {"same": {"kind": "overlap", "weight": 2}, "short": {"kind": "length", "target": 8}}
    chosen = settings({"kind": "sum", "parts": parts})
    reward = build_reward(chosen, corpus)
    assert reward.names == ("same", "short")
    assert reward.weights == (2, 1)
    scores = reward.score(*asked([[]], ["a b"], ["a c"]))
    # 2 * overlap of 1/2;  2 words of 8
    assert scores.parts.tolist() == [[1, 0.25]]
    assert scores.parts.dtype == np.float64
    assert (scores.total.tolist(), scores.trusted.tolist()) == ([1.25], [True])
    assert reward.score([], []).parts.shape == (0, 2)


def test_a_scorer_needs_neither_torch_nor_the_file_nor_writable_arrays(corpus, vectors):
    reward = build_reward(settings({"vectors": str(vectors)}), corpus)
    vectors.unlink()
    buffers = []
    sent = pickle.dumps(reward, protocol=5, buffer_callback=buffers.append)
    scorer = (
        "import pickle, sys; sent, buffers = pickle.load(sys.stdin.buffer);"
        "reward = pickle.loads(sent, buffers=buffers);"
        "from raydialog.data.example import Example; import raydialog.training.workers;"
        "print(reward.score([Example([], 'the')], ['hotel']).total, 'torch' in sys.modules)"
    )
    message = pickle.dumps((sent, [bytes(buffer) for buffer in buffers]))
    assert subprocess.check_output([sys.executable, "-c", scorer], input=message).split() == [
        b"[-2.]",  # (5, 1) from (3, 1)
        b"False",
    ]


def test_the_fingerprint_follows_a_vector_file_s_content_not_its_place(corpus, vectors):
    def fingerprint(path):
        return build_reward(settings({"vectors": str(path)}), corpus).fingerprint

    first = fingerprint(vectors)
    moved = vectors.rename(vectors.with_name("moved.txt"))
    assert fingerprint(moved) == first
    moved.write_text(moved.read_text().replace(" 1\n", " 2\n"))
    assert fingerprint(moved) != first


def test_a_broken_part_is_found_while_building(corpus, tmp_path):
    (tmp_path / "own.py").write_text("def score(*examples): return None")
    parts = {"polite": {"kind": "function", "function": f"{tmp_path}/own.py:score"}}
    with pytest.raises(InputError, match=r"reward polite \(.*own.py:score\) returned None"):
        build_reward(settings({"kind": "sum", "parts": parts}), corpus)


def test_every_kind_survives_pickling(corpus, bert, save_bert):
    classifier = save_bert("BertForSequenceClassification", num_labels=1)
    parts = {kind: {"kind": kind} for kind in ["overlap", "length", "repetition", "diversity"]}
    parts["semantic"] = {"vectors": bert}
    parts["contextual"] = {"kind": "contextual", "encoder": bert}
    parts["classifier"] = {"kind": "classifier", "model": classifier}
    reward = build_reward(settings({"kind": "sum", "parts": parts}), corpus)
    examples = asked([[], []], ["the hotel leaves monday"] * 2, ["the train leaves", ""])
    spoken, silent = reward.score(*examples).parts
    assert (spoken > silent).all()
    assert pickle.loads(pickle.dumps(reward)).score(*examples).parts[0].tolist() == spoken.tolist()
