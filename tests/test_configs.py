"""The configs for the first paper's task, for a few steps each on the real corpora."""

import pytest

import raydialog
from raydialog.config.loading import load_experiment

BERT = "google-bert/bert-base-uncased"
QUICK = {
    "train.max_steps": 2,
    "train.evaluate_every": 1,
    "train.evaluate_pairs": 8,
    "train.test_pairs": 8,
    "actors.samplers": 0,
}


@pytest.mark.parametrize(
    "name", ["frames", "frames_embeddings", "frames_init", "multiwoz", "multiwoz_exploration"]
)
def test_the_last_point_of_the_search_samples_and_changes_its_weights(name, real_data, tmp_path):
    # Encoding a whole vocabulary with BERT takes minutes, so GloVe stands in for any vectors.
    glove = str(real_data / "vectors" / "glove-100d-top10k.txt.gz")
    point = load_experiment(name).grid()[-1]
    point = {key: glove if value == BERT else value for key, value in point.items()}
    outcome = raydialog.train(name, point | QUICK | {"reward.vectors": glove}, tmp_path)
    assert not outcome.failed
    assert outcome.results.sampled_tokens.min() > 0
    assert outcome.results.weights.nunique() == 2


def test_our_own_recipe_samples_and_changes_its_weights(real_data, tmp_path):
    results = raydialog.train("frames_best", QUICK | {"loss.pretrain_epochs": 0}, tmp_path).results
    assert results.sampled_tokens.min() > 0
    assert results.weights.nunique() == 2
    assert "reward/specificity" in results


# Our own recipe begins with MLE alone.
@pytest.mark.parametrize(("name", "alpha"), [("frames", 0.1), ("frames_best", 0)])
def test_a_recipe_trains(name, alpha, real_data, tmp_path):
    overrides = QUICK | {"train.max_steps": 24, "train.evaluate_every": 8, "loss.alpha": alpha}
    if name == "frames":
        overrides["reward.vectors"] = str(real_data / "vectors" / "glove-100d-top10k.txt.gz")
    results = raydialog.train(name, overrides, tmp_path).results
    assert results.nll.iloc[-1] < results.nll.iloc[0] - 0.1
